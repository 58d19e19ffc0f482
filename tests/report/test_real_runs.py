"""From real runs to the pages, with no `sql-source docs` between them."""

import pytest

import sql_source as dlt
from sql_source.cli import main, scheduled
from sql_source.core.config import Config
from sql_source.report import archive, site
from tests.report.runs import text
from tests.servers import PASSWORD, postgres_server


@pytest.fixture(autouse=True)
def with_data_docs(project):
    site.build(Config())


def load(url):
    def script():
        pipeline, source = dlt.pipeline("shop"), dlt.sql_database(url)
        source.orders.apply_hints(incremental=dlt.incremental("id"))
        source.orders.expect_column_values_to_be_between("total", 0, on_fail="quarantine")
        source.orders.expect_column_values_to_be_between("total", max_value=99, on_fail="warn")
        return pipeline.run(source)

    return scheduled(script, [])


def fill(db, *totals):
    db.run("CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER)", "CREATE TABLE items (id INTEGER)")
    db.insert("orders", list(enumerate(totals)))


def test_a_server_outage_turns_the_pages_red(monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__RETRIES", "0")
    with postgres_server() as server:
        fill(server.admin, 1, 2)
        assert load(server.admin.url) == 0
        assert "Every table is OK" in text("index")
    assert load(server.admin.url) == load(server.admin.url) == 3

    assert "2 of 2 tables need attention" in text("index")
    page = text("tables/orders*")
    (alert,) = dlt.pipeline("shop").status().tables["orders"].alerts
    assert all(
        words in page for words in (alert.summary, alert.next_step, f"Since {alert.since:%Y-%m-%d %H:%M}")
    )
    assert page.count("UTC Failed") == 1
    assert "Check the host and port" in text("results/*")
    assert not any(PASSWORD in file.read_text("utf-8") for file in archive.SITE.rglob("*.*"))


def test_problems_stand_through_idle_runs_a_drop_and_a_prune(sqlite):
    fill(sqlite, 1, -1, -2, -3, 500)
    load(sqlite.url)
    load(sqlite.url)
    sqlite.run("INSERT INTO orders VALUES (9, -4)", "ALTER TABLE orders ADD COLUMN note TEXT")
    load(sqlite.url)
    sqlite.run("INSERT INTO orders VALUES (10, 1, NULL)")
    load(sqlite.url)
    assert "1 of 2 tables needs attention" in text("index")
    page = text("tables/orders*")
    assert "4 rows in quarantine" in page
    assert "Column note is new." in page
    assert "Warning total must be at most 99. Warns" in page
    assert "Quarantined total must be at least 0. Quarantines rows 4 rows in quarantine" in page
    assert "Last compared whole never" not in page

    assert main(["pipeline", "shop", "drop", "items", "--yes"]) == 0
    assert "1 of 1 table needs attention" in text("index")
    assert main(["pipeline", "shop", "prune", "--older-than", "0s"]) == 0
    assert "1 of 1 table needs attention" in text("index")
    assert "4 rows in quarantine" in text("tables/orders*")
