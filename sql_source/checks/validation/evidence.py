"""Describe what a row check found: in a sentence, and in Great Expectations' result formats."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from sql_source.checks.rules import Rows
from sql_source.checks.rules.fields import show
from sql_source.checks.rules.table import records
from sql_source.checks.target import NEW, ROW, Target
from sql_source.checks.validation.rows import RowTest
from sql_source.core.chunk import Count
from sql_source.core.duck import names, quote
from sql_source.core.info import count

_EXAMPLES = 3  # rows named in a finding
# A load stores its results, so they hold at most this many rows, and this many characters of a value.
_KEPT_IN_A_LOAD = 1000


def describe(test: RowTest, found: Count) -> tuple[str, dict[str, Any]]:
    """The finding and the result. Only a check with unexpected rows costs a query."""
    target = test.table.target
    form = test.check.result_format(target.presentation.result_format)
    level, partial = form["result_format"], form["partial_unexpected_count"]
    detailed = level in ("SUMMARY", "COMPLETE")
    columns, key = _shown_columns(test), list(target.schema.key)
    index = [target.schema.column(name).name for name in form.get("unexpected_index_column_names") or ()]
    labels = target.presentation.row_labels if detailed and not index else None

    limit = max(partial, _EXAMPLES)
    if level == "COMPLETE":
        limit = found.unexpected if not target.load else _KEPT_IN_A_LOAD
    wanted = target.names if form.get("include_unexpected_rows") else [*key, *columns, *index]
    rows = _first_rows(test, wanted, limit, numbered=bool(labels)) if found.unexpected else []
    finding = finding_of(target, found, rows, columns, whole_table=test.check.among != "none")
    if level == "BOOLEAN_ONLY":
        return finding, {}

    values = [_value(test, {column: row[column] for column in columns}) for row in rows]
    result = _counts(test, found) | {"partial_unexpected_list": values[:partial]}
    if labels:
        places = labels([row["#row"] for row in rows])
    else:
        places = [{name: row[name] for name in ([*columns, *index] if index else key)} for row in rows]
    if index:
        result["unexpected_index_column_names"] = index
    if form.get("include_unexpected_rows"):
        result["unexpected_rows"] = [{name: row[name] for name in wanted} for row in rows[:partial]]
    if detailed and partial:
        result["partial_unexpected_counts"] = _commonest(test, columns, partial) if rows else []
    # A load adds the keys in any format, as Data Docs have no other way to name the rows.
    if (detailed and (index or labels)) or (key and rows and (detailed or target.load)):
        result["partial_unexpected_index_list"] = places[:partial]
    if level == "COMPLETE":
        result["unexpected_list"] = values
        result |= {"unexpected_index_list": places} if index or labels else {}
    if form.get("return_unexpected_index_query", level == "COMPLETE"):
        listed = list(dict.fromkeys([*(index or key), *columns]))
        query = target.presentation.source_query(test.check.expectation, listed)
        result["unexpected_index_query"] = query or _index_query(test, listed)
    if form.get("exclude_unexpected_values"):
        for name in ("partial_unexpected_list", "partial_unexpected_counts", "unexpected_list"):
            result.pop(name, None)
    return finding, result


def finding_of(
    target: Target,
    found: Count,
    rows: list[dict[str, Any]],
    columns: Sequence[str],
    whole_table: bool = False,
) -> str:
    """Such as "2 of 40 new rows are unexpected. First: id=7 (total=-1), id=9 (total=-5)."."""
    of_new = target.existing is not None and not whole_table
    total = count(found.judged, "new row" if of_new else "row")
    if not found.unexpected:
        return f"None of {total} is unexpected." if found.judged else "There were no rows to judge."
    sentence = f"{found.unexpected:,} of {total} {'is' if found.unexpected == 1 else 'are'} unexpected"
    if target.existing is not None and whole_table:
        sentence += f": {found.unexpected - found.old:,} new and {found.old:,} already loaded"
    if not target.is_complete:
        sentence += ", and the read stopped there"

    def example(row: dict[str, Any]) -> str:
        key = " ".join(f"{name}={show(row[name])}" for name in target.schema.key)
        values = " ".join(
            f"{name}={show(row[name])}" for name in columns[:5] if name not in target.schema.key
        )
        return f"{key} ({values})" if key and values else key or values

    examples = ", ".join(filter(None, map(example, rows[:_EXAMPLES])))
    return f"{sentence}. First: {examples}." if examples else f"{sentence}."


def _counts(test: RowTest, found: Count) -> dict[str, Any]:
    def percent(part: int, whole: int) -> float | None:
        return part / whole * 100 if whole else None

    result = {
        "element_count": found.rows,
        "unexpected_count": found.unexpected,
        "unexpected_percent": percent(found.unexpected, found.judged),
    }
    if isinstance(test.check.rule, Rows) and test.check.rule.tests_nulls:
        return result
    return result | {
        "missing_count": found.rows - found.judged,
        "missing_percent": percent(found.rows - found.judged, found.rows),
        "unexpected_percent_total": percent(found.unexpected, found.rows),
        "unexpected_percent_nonmissing": result["unexpected_percent"],
    }


def _shown_columns(test: RowTest) -> list[str]:
    """The rule's columns, or for a free predicate the ones that it mentions."""
    assert isinstance(test.check.rule, Rows)
    if test.check.rule.columns:
        return list(dict.fromkeys(test.table[column].name for column in test.check.rule.columns))
    every = test.table.target.names
    mentioned = [name for name in every if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", test.good)]
    return mentioned or every[:1]


def _value(test: RowTest, row: dict[str, Any]) -> Any:
    """Great Expectations shows one value bare, a pair as a pair, and a list of columns by name."""
    kwargs = test.check.expectation.kwargs
    if "column_A" in kwargs:
        return tuple(row[test.table[kwargs[side]].name] for side in ("column_A", "column_B"))
    return next(iter(row.values())) if "column" in kwargs and len(row) == 1 else row


def _first_rows(test: RowTest, columns: list[str], limit: int, numbered: bool) -> list[dict[str, Any]]:
    """Unexpected rows in the order of the key, so that they are the same however the rows arrived."""
    target = test.table.target
    columns = list(dict.fromkeys([*columns, "#row"] if numbered else columns))
    order = [quote(name) for name in target.schema.key]
    if not order and (target.load or test.check.among == "neighbours"):
        order = [ROW]
    if target.existing is not None and test.check.among != "none":
        order.insert(0, f"{NEW} DESC")
    source = test.numbered if numbered or ROW in order else test.source
    ordering = f"ORDER BY {', '.join(order)}" if order else ""
    rows = records(target.db, columns, f"FROM {source} WHERE {test.bad} {ordering} LIMIT {limit}")
    return rows if not target.load else [{name: _cut(value) for name, value in row.items()} for row in rows]


def _cut(value: Any) -> Any:
    return value[:_KEPT_IN_A_LOAD] if isinstance(value, str | bytes) else value


def _commonest(test: RowTest, columns: list[str], limit: int) -> list[dict[str, Any]]:
    rows = test.table.fetch(
        f"SELECT count(*), {names(columns)} FROM {test.source} WHERE {test.bad} "
        f"GROUP BY {names(columns)} ORDER BY 1 DESC, {names(columns)} LIMIT {limit}"
    )
    return [{"value": row[1] if len(row) == 2 else row[1:], "count": row[0]} for row in rows]


def _index_query(test: RowTest, columns: list[str]) -> str | None:
    """A query that finds the unexpected rows once they are loaded, if SQL alone can find them."""
    target, rule = test.table.target, test.check.rule
    assert isinstance(rule, Rows)
    label, good = target.presentation.label or quote(target.schema.name), test.good
    if rule.among == "all":
        group = ", ".join([test.tested, *(test.table[column].identity for column in rule.columns)])
        good = f"count(*) OVER (PARTITION BY {group}) = 1"
    for other in rule.tables:
        good = good.replace(target.table(other), "".join([*label.rpartition(".")[:2], quote(other)]))
    if any(name in good for name in test.table.scratch.tables):
        return None
    source = (
        f"(SELECT *, row_number() OVER () AS {ROW}, true AS {NEW} FROM {label})" if NEW in good else label
    )
    clause = "WHERE" if rule.among == "none" else "QUALIFY"
    bad = f"{test.tested} AND ({good}) IS NOT TRUE"
    return f"SELECT {names(columns)} FROM {source} {clause} {bad};"
