"""Tell which columns a check reads, and run a large suite a few columns at a time.

DuckDB plans every column of a relation, read or not, and plans a long query in more than linear time.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sql_source.checks.check import Check
from sql_source.checks.expectations import is_built_in
from sql_source.checks.subject import Subject
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema

_MOST_COLUMNS = 50
_MOST_CHECKS = 200
# SQL that reads columns without naming them.
_ANY_COLUMN = re.compile(r"\*|#\d|\bcolumns\s*\(", re.IGNORECASE)


def in_groups(subject: Subject, checks: Sequence[Check]) -> Iterator[tuple[Subject, list[Check]]]:
    """Each group of the checks, with the subject narrowed to the columns that they read."""
    schema = subject.schema
    if len(subject.names) <= _MOST_COLUMNS:
        for start in range(0, len(checks), _MOST_CHECKS):
            yield subject, list(checks[start : start + _MOST_CHECKS])
        return
    reads = {check.name: columns_read(check, schema, subject.result_format) for check in checks}
    groups: list[tuple[set[str], list[Check]]] = []
    for check in sorted(checks, key=lambda check: sorted(reads[check.name])):
        columns, members = groups[-1] if groups else (set(), [])
        is_full = len(members) == _MOST_CHECKS or len(columns | reads[check.name]) > _MOST_COLUMNS
        if is_full or not groups:
            groups.append(({*schema.key, *(name for name, _ in subject.order)}, []))
        groups[-1][0].update(reads[check.name])
        groups[-1][1].append(check)
    for columns, members in groups:
        yield subject.only([name for name in subject.names if name in columns] or subject.names[:1]), members


def columns_read(check: Check, schema: TableSchema, result_format: str | dict[str, Any]) -> set[str]:
    """The columns that a check's arguments mention, or all of them if it could read any."""
    kind, kwargs, form = check.expectation.type, check.expectation.kwargs, check.result_format(result_format)
    if kind == "expect_column_to_exist":
        return set()
    sql = " ".join(str(kwargs[name]) for name in ("row_condition", "condition") if name in kwargs)
    is_open = not is_built_in(kind) or any(name.endswith("query") for name in kwargs)
    if (
        is_open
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
