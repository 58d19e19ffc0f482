"""Work out which columns and rows a suite reads, so that no others are fetched or planned.

DuckDB plans every column of a relation, read or not, and plans a long query in more than linear time. So a
large suite runs in groups of checks, each on a few columns.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sql_source.checks.check import Check
from sql_source.checks.suite import Suite
from sql_source.checks.target import Target
from sql_source.checks.validation.memory import Memory
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema

_MOST_COLUMNS = 50
_MOST_CHECKS = 200
# SQL that reads columns without naming them.
_ANY_COLUMN = re.compile(r"\*|#\d|\bcolumns\s*\(", re.IGNORECASE)


def in_groups(target: Target, checks: Sequence[Check]) -> Iterator[tuple[Target, list[Check]]]:
    """Each group of the checks, with the target narrowed to the columns that they read."""
    schema = target.schema
    if len(target.names) <= _MOST_COLUMNS:
        for start in range(0, len(checks), _MOST_CHECKS):
            yield target, list(checks[start : start + _MOST_CHECKS])
        return
    reads = {check.name: columns_read(check, schema, target.presentation.result_format) for check in checks}
    groups: list[tuple[set[str], list[Check]]] = []
    for check in sorted(checks, key=lambda check: sorted(reads[check.name])):
        columns, members = groups[-1] if groups else (set(), [])
        is_full = len(members) == _MOST_CHECKS or len(columns | reads[check.name]) > _MOST_COLUMNS
        if is_full or not groups:
            groups.append(({*schema.key, *(name for name, _ in target.order)}, []))
        groups[-1][0].update(reads[check.name])
        groups[-1][1].append(check)
    for columns, members in groups:
        yield target.only([name for name in target.names if name in columns] or target.names[:1]), members


def existing_columns(suite: Suite, target: Target) -> set[str] | None:
    """The columns that will be read of the existing rows, or None if those rows will not even be counted."""
    saved = Memory.from_json(target.load.memory).results if target.load and not target.changed else {}
    reading = [c for c in suite.checks() if _reads_existing_rows(c, target) and c.fingerprint not in saved]
    if not reading:
        return None
    named = (columns_read(check, target.schema, target.presentation.result_format) for check in reading)
    return {*target.schema.key, *(name for name, _ in target.order)}.union(*named)


def _reads_existing_rows(check: Check, target: Target) -> bool:
    if check.reads.anything or target.schema.name in check.rule.tables:
        return True
    needs_them = check.reads.existing_rows if check.among == "none" else not check.reads.schema_only
    return needs_them and check.sees_existing_rows


def other_columns(suite: Suite, table: str) -> set[str] | None:
    """The names by which another table's columns will be read, or None if any column may be."""
    names: set[str] = set()
    for check in suite.checks():
        if check.reads.anything or (table in check.rule.tables and table not in check.reads.other_columns):
            return None
        names.update(check.reads.other_columns.get(table, ()))
    return names


def columns_read(check: Check, schema: TableSchema, result_format: str | dict[str, Any]) -> set[str]:
    """The columns that a check reads, with its row condition and its result."""
    reads, form = check.reads, check.result_format(result_format)
    if reads.columns == "none":
        return set()
    sql = check.users_sql
    if (
        reads.anything
        or reads.columns == "any"
        or _ANY_COLUMN.search(sql)
        or schema.name in check.rule.tables
        or form.get("include_unexpected_rows")
    ):
        return set(schema.names)
    words = _words(sql)
    found = {c.name for c in schema.columns if _mentions(words, c.name, c.source_name)} if sql else set()
    for name in (*check.expectation.columns, *(form.get("unexpected_index_column_names") or ())):
        with suppress(ConfigError):  # the check itself reports it
            found.add(schema.column(name).name)
    return found


def _mentions(words: set[str], name: str, source_name: str) -> bool:
    return _words(name) <= words or _words(source_name or name) <= words


@functools.lru_cache(4096)
def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
