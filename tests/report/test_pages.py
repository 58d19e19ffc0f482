"""What the pages say of a table, a run and a profile, and how little a build writes."""

import datetime as dt
import decimal
import re
from contextlib import suppress

import pyarrow as pa
import pytest

import sql_source as dlt
from sql_source.checks import Suite
from sql_source.core.config import Config
from sql_source.core.errors import CheckFailed
from sql_source.explore.data_docs import build_data_docs
from sql_source.report import archive, retention, site
from tests.report.runs import broken, failing, idle, passed, run, save_health, text, waiting, well


def written():
    return {
        file.relative_to(archive.SITE).as_posix(): file.stat().st_mtime_ns
        for file in archive.SITE.rglob("*.*")
    }


def test_the_index_shows_health_and_not_the_last_run():
    archive.save_run(Config(), run(passed(), passed("items"), passed("gone")))
    site.build(Config())
    assert "The condition of 3 tables is unknown" in text("index")
    save_health(failing(), waiting("items"))
    site.build(Config())
    assert "2 of 2 tables need attention" in text("index")
    assert "Rows in quarantine 4" in text("index")
    assert "gone" not in text("index")
    assert "4 rows in quarantine A row may have several reasons. in_set(email) 4 rows" in text(
        "tables/items*"
    )
    assert "no longer has this table" in text("tables/gone*")

    retention.prune(Config(), dt.timedelta())
    assert "2 of 2 tables need attention" in text("index")
    assert "Next step: Run it again." in text("tables/orders*")
    assert not list(archive.SITE.glob("tables/gone*"))


def test_an_idle_run_rewrites_no_page_of_a_table():
    config, tables = Config(), [idle(f"t{n}") for n in range(25)]
    for hours in (2, 1):
        archive.save_run(config, run(*tables, hours_ago=hours))
        save_health(*(well(table.name, hours) for table in tables))
        before = written()
        site.build(config)
    changed = {name for name, _ in written().items() - before.items()}
    result = f"results/{archive.keys(config)[-1]}.html"
    assert changed == {result, "index.html", "history.html", "contents.json", "times.js"}


def test_a_long_history_is_in_pages_that_prune_shortens():
    config, table = Config(), passed()
    for hours in range(105):
        archive.save_run(config, run(table, hours_ago=hours + 0.5))

    def listed(pattern):
        pages = [page.read_text(encoding="utf-8") for page in archive.SITE.glob(pattern)]
        return sorted(set(re.findall(r'results/([^"]+)\.html', "".join(pages))))

    site.build(config)
    assert (len(listed("tables/*.html")), len(listed("tables/*/*.html"))) == (25, 80)
    assert listed("tables/**/*.html") == archive.keys(config)
    assert retention.prune(config, dt.timedelta(hours=50)) == 55
    assert listed("tables/**/*.html") == listed("**/*.html") == archive.keys(config)


def test_a_failure_that_repeats_is_listed_once_and_its_end_is_listed():
    config, down = Config(), "The source is down."
    runs = [
        run(passed()),
        run(idle()),
        run(error=down),
        run(error=down),
        run(broken()),
        run(idle()),
        run(idle()),
    ]
    for info in runs:
        archive.save_run(config, info)
    site.build(config)
    listed = re.findall(r"UTC (Passed|Failed|Nothing new) \d", text("tables/orders*"))
    assert listed == ["Nothing new", "Failed", "Failed", "Nothing new", "Passed"]


def test_a_run_leaves_a_backlog_to_the_docs_command(monkeypatch):
    config = Config()
    site.build(config)
    for _ in range(4):
        archive.save_run(config, run(passed()))
    save_health(failing())
    with monkeypatch.context() as slowly:
        slowly.setattr(site.time, "monotonic", iter(range(0, 10**6, 10)).__next__)
        site.keep_current(config)
    assert "1 of 1 table needs attention" in text("index")
    assert "lacks the latest 3 results" in text("index")
    site.build(config)
    assert "lacks" not in text("index")
    assert len(list(archive.SITE.glob("results/*"))) == 4


@pytest.fixture
def orders(sqlite):
    sqlite.run("CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER)")
    sqlite.insert("orders", [(1, 10), (2, -5), (3, 30)])
    return lambda: dlt.sql_table(sqlite.url, "orders", incremental=dlt.incremental("id"))


def test_the_suite_is_the_one_that_ran_and_no_rows_is_no_pass(orders):
    file = Suite().expect_column_values_to_not_be_null("id", on_fail="warn").save("expectations/orders.json")
    for _ in range(2):
        table = orders().add_suite(file, on_fail="fail")
        dlt.pipeline("p").run(table.expect_column_values_to_be_between("total", -9, on_fail="quarantine"))
    build_data_docs(Config())
    assert re.search(r"Passed id must .* Stops the load .* total must .* Quarantines rows", text("tables/*"))
    assert "2 checks, as run by p" in text("index")
    assert "Checks passed 0 Checks not met 0 With no rows to judge 2" in text("results/*")
    assert "Passed" not in text("results/*")


@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_check_says_quarantined_only_if_rows_were(orders, is_blocked):
    table = orders().expect_column_values_to_be_between("total", 0, on_fail="quarantine")
    with suppress(CheckFailed):
        dlt.pipeline("p").run(table.expect_table_row_count_to_equal(99 if is_blocked else 2))
    site.build(Config())
    for page in ("results/*", "tables/*"):
        assert ("Quarantined" in text(page)) is not is_blocked


def test_a_run_shows_its_deletes_though_another_table_failed(sqlite, orders):
    sqlite.run("CREATE TABLE items (id INTEGER PRIMARY KEY)")
    dlt.pipeline("p").run(orders())
    sqlite.run("DELETE FROM orders WHERE id = 1")
    with pytest.raises(CheckFailed):
        dlt.pipeline("p").run(
            [orders(), dlt.sql_table(sqlite.url, "items").expect_table_row_count_to_equal(1)]
        )
    site.build(Config())
    assert "Rows deleted 1" in text("results/*")
    assert "1 deleted, 1 found by the audit" in text("tables/orders*")


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([1.001, 1.002, 1.003, 1.004], ["1.001 1.004", "Median 1.0025", "Mean 1.0025"]),
        ([decimal.Decimal("1000000.001"), decimal.Decimal("1000000.004")], ["1000000.001 1000000.004"]),
        (pa.array([1.001, 1.004], pa.float32()), ["1.001 1.004"]),
        ([2019, 2024, 2024], ["2019 2024", "2024 2 2019 1", "Median 2024"]),
        ([2**62 + 1, 2**62 + 3], [f"{2**62 + 1} {2**62 + 3}"]),
        ([1e-9, 2e-9, 5e6], ["Median 2e-09"]),
        ([-1.7e308, 0.0, 1.7e308, float("inf")], ["-1.7e+308 1.7e+308"]),
        ([1 / 3, 2 / 3, 9.0, None], ["Null 1 (25%)", "Mean 3.3333 "]),
        (["x" * 300 + "end"], ["x" * 300 + "end 1"]),
        ([dt.datetime(2024, 5, 1, 8, 0, second) for second in (1, 9)], ["08:00:01 2024-05-01 08:00:09"]),
    ],
)
def test_a_profile_shows_values_whole_and_with_no_separators(values, shown):
    archive.save_profile(Config(), dlt.profile(pa.table({"c": values}), name="t"))
    site.build(Config())
    assert [words for words in shown if words not in text("results/*")] == []
