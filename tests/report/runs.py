"""Runs to report on, with results from the real checks."""

from __future__ import annotations

import datetime as dt

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.results import OnFail, Validation
from sql_source.explore.validator import Validator

PRIVATE = "ada@private.example"  # a value in a bad row


def validation(bad: str | None = PRIVATE, on_fail: OnFail = "fail", column: str = "email") -> Validation:
    """Two checks on three rows. The second fails unless `bad` is None."""
    suite = Suite("people").expect_table_row_count_to_equal(3)
    suite.expect_column_values_to_be_in_set(column, ["a", "b"], on_fail=on_fail, meta={"notes": "**Why**"})
    return Validator(pa.table({column: ["a", "b", bad]})).validate(suite, "COMPLETE")


def passed(name: str = "orders") -> TableInfo:
    return TableInfo(name, "loaded", "merge", 3, 3, validation=validation(None))


def failed(name: str = "orders", bad: str = PRIVATE, column: str = "email") -> TableInfo:
    return TableInfo(name, rows_read=3, validation=validation(bad, column=column), error=f"It holds {bad}.")


def broken(name: str = "orders") -> TableInfo:
    return TableInfo(name, error=f"The map choked on {PRIVATE}.")


def quarantined(name: str = "orders", disposition: str = "merge") -> TableInfo:
    results = validation(on_fail="quarantine")
    notes = [f"{PRIVATE} is unfit."]
    return TableInfo(name, "loaded", disposition, 3, 2, 1, mark=PRIVATE, validation=results, warnings=notes)


def run(*tables: TableInfo, hours_ago: float = 0, name: str = "shop", error: str | None = None) -> LoadInfo:
    started = dt.datetime.now(dt.timezone.utc) - dt.timedelta(hours=hours_ago)
    return LoadInfo(
        name, "shop_data", "shop.duckdb", "1", started, 0.5, {t.name: t for t in tables}, error=error
    )
