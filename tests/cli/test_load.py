from __future__ import annotations

from pathlib import Path

import pytest

from sql_source import pipeline
from tests.servers import PASSWORD


def rows(ran):
    return {name: table["rows_loaded"] for name, table in ran.json["tables"].items()}


def test_it_loads_every_table_into_a_file_named_after_the_database(cli, shop):
    assert "loaded 3,722 rows" in cli("load", shop.url).out
    assert pipeline("shop").dataset()("SELECT count(*) FROM orders").fetchall() == [(1000,)]


def test_a_cursor_loads_only_what_is_new_and_no_file_keeps_the_password(cli, db):
    db.run(
        "CREATE TABLE t (id INT PRIMARY KEY)", "CREATE TABLE other (n INT)", "INSERT INTO t VALUES (1), (2)"
    )
    argv = ["load", db.url, "out.duckdb", "--table", "t", "--incremental", "id", "--pipeline", "p", "--json"]
    assert rows(cli(*argv)) == {"t": 2}
    db.run("INSERT INTO t VALUES (3)")
    assert rows(cli(*argv)) == {"t": 1}
    assert not [f for f in Path().rglob("*") if f.is_file() and PASSWORD.encode() in f.read_bytes()]


def test_the_source_may_come_from_the_settings_and_a_cursor_be_for_one_table(cli, shop, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", shop.url)
    tables = cli("load", "--incremental", "orders=updated_at", "--json").json["tables"]
    assert (tables["orders"]["disposition"], tables["products"]["disposition"]) == ("merge", "replace")


def test_a_scan_merges_the_tables_that_have_a_key(cli, sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY)", "CREATE TABLE loose (n INT)")
    sqlite.run("INSERT INTO t VALUES (1), (2)", "INSERT INTO loose VALUES (1)")
    argv = ["load", sqlite.url, "--changes", "scan", "--on-delete", "archive", "--json"]
    cli(*argv)
    sqlite.run("UPDATE t SET id = 3 WHERE id = 1")
    assert rows(cli(*argv)) == {"t": 1, "loose": 1}
    assert pipeline("source").dataset()("SELECT id FROM t__deleted").fetchall() == [(1,)]
    assert "equals the source" in cli("pipeline", "source", "reconcile").out


def test_the_audit_can_be_turned_off_and_its_warnings_name_flags(cli, shop):
    argv = ["load", shop.url, "out.duckdb", "--table", "orders", "--incremental", "updated_at"]
    cli(*argv)
    cli(*argv, "--pipeline", "other", "--dataset", "shop_dataset")
    shop.run("DELETE FROM orders WHERE id = 1")
    cli(*argv, "--audit-rows", 0, "--strict")
    assert "Set --on-delete keep" in cli(*argv, "--strict", code=1).out


def test_a_backfill_loads_its_range_and_moves_no_mark(cli, shop):
    argv = ["load", shop.url, "--table", "orders", "--incremental", "updated_at", "--json"]
    ((march,),) = shop.rows("SELECT count(*) FROM orders WHERE updated_at LIKE '2025-03%'")
    assert rows(cli(*argv, "--from", "2025-03-01", "--to", "2025-04-01")) == {"orders": march}
    assert rows(cli(*argv)) == {"orders": 1000 - march}


def test_a_dry_run_judges_and_writes_nothing(cli, shop, suite):
    ran = cli("load", shop.url, "--table", "customers", "--suite", suite, "--dry-run", code=1)
    assert "1 check failed" in ran.err
    assert "1 check failed" not in ran.out
    assert sorted(file.name for file in Path().iterdir()) == [".dlt", "emails.json", "shop.db"]


@pytest.mark.parametrize(("on_fail", "loaded"), [("warn", 200), ("quarantine", 197)])
def test_strict_fails_on_what_is_otherwise_tolerated(cli, shop, suite, on_fail, loaded):
    Path("suites").mkdir()
    suite.rename("suites/customers.json")
    argv = ["load", shop.url, "--suite", "suites", "--on-fail", on_fail, "--json"]
    assert rows(cli(*argv))["customers"] == loaded
    assert cli("--strict", *argv, code=1).json["exit_code"] == 1


def test_another_source_is_refused_in_the_words_of_flags(cli, shop):
    cli("load", shop.url, "--table", "orders")
    Path("moved").mkdir()
    Path("shop.db").rename("moved/shop.db")
    argv = ["load", "sqlite:///moved/shop.db", "--table", "orders"]
    assert "run once with --source-moved" in cli(*argv, code=2).err
    assert "1,000 rows" in cli(*argv, "--source-moved").out


def test_it_stays_out_of_a_scripts_pipeline(cli, shop):
    cli("init", "--source", shop.url, "--no-profile", "--no-docs")
    assert "belongs to a script" in cli("load", shop.url, code=2).err
    assert "3,722 rows" in cli("load", shop.url, "--pipeline", "other").out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--table", "ordrs"], "Did you mean 'orders'"),
        (["--table", "orders", "--incremental", "updatd_at"], "Did you mean 'updated_at'"),
        (["--incremental", "ordrs=id"], "not among"),
        (["--from", "2025-01-01"], "--incremental"),
        (["--table", "orders", "--incremental", "updated_at", "--to", "soon"], "is not a time"),
        (["--suite", "missing.json"], "Cannot read the suite"),
        (["--on-fail", "warn"], "--suite"),
        (["--on-delete", "archiv"], "Did you mean 'archive'"),
        (["--changes", "scn"], "Did you mean 'scan'"),
        (["--audit-rows", "many"], "not a whole number"),
        (["out.csv"], "A destination is"),
        (["dukdb"], "Did you mean 'duckdb'"),
    ],
)
def test_bad_input_gets_one_line(cli, shop, argv, message):
    (error,) = [line for line in cli("load", shop.url, *argv, code=2).err.splitlines() if line[0] != "2"]
    assert message in error
