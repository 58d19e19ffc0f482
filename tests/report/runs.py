"""Runs to report on, with results from the real checks."""

from __future__ import annotations

import datetime as dt
import html
import re

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.core.health import Alert, PipelineHealth, TableHealth
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.results import OnFail, Validation
from sql_source.explore.validator import Validator
from sql_source.report import archive, health_record

PRIVATE = "ada@private.example"  # a value in a bad row


def validation(bad: str | None = PRIVATE, on_fail: OnFail = "fail", column: str = "email") -> Validation:
    """Two checks on three rows. The second fails unless `bad` is None."""
    suite = Suite("people").expect_table_row_count_to_equal(3)
    suite.expect_column_values_to_be_in_set(column, ["a", "b"], on_fail=on_fail, meta={"notes": "**Why**"})
    return Validator(pa.table({column: ["a", "b", bad]})).validate(suite, "COMPLETE")


def passed(name: str = "orders") -> TableInfo:
    return TableInfo(name, "loaded", "merge", 3, 3, validation=validation(None))


def idle(name: str = "orders") -> TableInfo:
    suite = Suite("people").expect_column_values_to_not_be_null("email")
    results = Validator(pa.table({"email": pa.array([], pa.string())})).validate(suite)
    return TableInfo(name, "loaded", "merge", validation=results)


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


def ago(hours: float) -> dt.datetime:
    return dt.datetime.now(dt.timezone.utc) - dt.timedelta(hours=hours)


def well(name: str = "orders", hours_ago: float = 0) -> TableHealth:
    since = dt.datetime(2025, 1, 1, tzinfo=dt.timezone.utc)
    return TableHealth(name, ok_since=since, last_success=ago(hours_ago), compared_at=ago(hours_ago))


def failing(name: str = "orders", detail: str = PRIVATE) -> TableHealth:
    alert = Alert("load_failed", "failed", ago(2), "The last load failed.", "Run it again.", detail=detail)
    return TableHealth(name, (alert,), last_success=ago(3.5))


def waiting(name: str = "orders", reason: str = "in_set(email)") -> TableHealth:
    alert = Alert("quarantine", "warning", ago(1), "4 rows wait in quarantine.", "Replay them.", 4)
    return TableHealth(name, (alert,), rows_quarantined=4, quarantine_reasons={reason: 4})


def save_health(*tables: TableHealth, name: str = "shop") -> None:
    health = PipelineHealth(name, "shop_data", "shop.duckdb", ago(0), {table.name: table for table in tables})
    health_record.save(Config(), health)


def text(page):
    """The words of the newest page that matches."""
    main = max(archive.SITE.glob(f"{page}.html")).read_text(encoding="utf-8").split("main id=")[1]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", main.split("</main>")[0])).split())
