"""Tell what a suite will read of the rows that are loaded already, so that a destination sends no more."""

from __future__ import annotations

from sql_source.checks.check import Check
from sql_source.checks.expectations import is_built_in
from sql_source.checks.expectations.shape import ShapeExpectations
from sql_source.checks.judging.groups import columns_read
from sql_source.checks.judging.judge import fingerprint
from sql_source.checks.subject import Subject
from sql_source.checks.suite import Suite
from sql_source.core.naming import snake_case

# Row checks that take their bounds from the whole table.
_RELATIVE = ("expect_column_value_z_scores_to_be_less_than", "expect_column_values_to_not_be_outliers")


def held_columns(suite: Suite, subject: Subject) -> set[str] | None:
    """The columns that will be read of the held rows, or None if those rows will not even be counted."""
    saved = () if subject.changed else subject.memory.get("verdicts", ())
    reading = [c for c in suite.checks() if _reads_held(c, subject) and fingerprint(c) not in saved]
    if not reading:
        return None
    named = (columns_read(check, subject.schema, subject.result_format) for check in reading)
    return {*subject.schema.key, *(name for name, _ in subject.order)}.union(*named)


def other_columns(suite: Suite, table: str) -> set[str] | None:
    """The names by which another table's columns will be read, or None if any column may be."""
    names = set()
    readers = [check.expectation for check in suite.checks() if table in check.rule.tables]
    for expectation in readers:
        if expectation.type == "expect_column_values_to_exist_in":
            name = str(expectation.kwargs.get("other_column") or expectation.kwargs["column"])
            names |= {name, snake_case(name)}
        elif expectation.type != "expect_table_row_count_to_equal_other_table":
            return None
    return names if all(is_built_in(each.type) for each in suite.expectations) else None


def _reads_held(check: Check, subject: Subject) -> bool:
    kind = check.expectation.type
    if not is_built_in(kind) or subject.schema.name in check.rule.tables:
        return True
    if check.among == "none":
        return kind in _RELATIVE and check.sees_held_rows
    return check.sees_held_rows and not hasattr(ShapeExpectations, kind)
