from __future__ import annotations

import csv
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sql_source as dlt
from tests.servers import PASSWORD

SCRIPT = """
import sql_source as dlt

def mask(row):
    return {**row, "name": "masked"}

def source():
    tables = dlt.sql_database("sqlite:///shop.db").with_resources("customers")
    tables.customers.apply_hints(incremental=dlt.incremental("updated_at"))
    tables.customers.add_map(mask)
    tables.customers.expect_column_values_to_match_regex("email", "@", on_fail="quarantine")
    return tables

if __name__ == "__main__":
    dlt.pipeline("crm", dlt.destinations.duckdb("data/out.duckdb"), "People", "work").run(source())
"""


@pytest.fixture
def crm(shop):
    """A pipeline that a script has run, with a destination and dataset that no setting names."""
    Path("crm.py").write_text(SCRIPT)
    runpy.run_path("crm.py", run_name="__main__")
    return dlt.pipeline("crm", dlt.destinations.duckdb("data/out.duckdb"), "People", "work")


def edit(old, new):
    assert old in SCRIPT
    Path("crm.py").write_text(SCRIPT.replace(old, new))


def test_show_finds_the_destination_with_no_flags(cli, crm, monkeypatch):
    monkeypatch.chdir("data")
    text = cli("pipeline", "crm", "show").out
    for part in ("dataset people", "197", "updated_at = 2025-", "succeeded", "brown1@example.com"):
        assert part in text
    table = cli("pipeline", "crm", "show", "customers", "--rows", 1, "--json").json["tables"]["customers"]
    assert (table["rows"], table["quarantined"], len(table["sample"])) == (197, 3, 1)
    assert cli("pipeline", "crm", "state").json["tables"]["customers"]["mark"] == table["mark"]


def test_a_fresh_machine_needs_flags_or_settings(cli, crm, monkeypatch):
    shutil.rmtree("uncommitted")
    assert "give --destination and --dataset" in cli("pipeline", "crm", "show", code=2).err
    assert (
        "197" in cli("pipeline", "crm", "show", "--destination", "data/out.duckdb", "--dataset", "people").out
    )
    Path(".dlt/config.toml").write_text(
        'dataset_name = "people"\ndestination.duckdb.credentials = "data/out.duckdb"'
    )
    assert "197" in cli("pipeline", "crm", "show").out


def test_a_copy_of_the_project_does_not_reach_the_original(cli, crm, project, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path_factory.mktemp("copy") / "project"))
    cli("pipeline", "crm", "drop", "--yes")
    monkeypatch.chdir(project)
    assert "customers" in crm.dataset().tables


def test_mistyped_names_get_the_real_ones(cli, crm):
    assert "These have run here: crm." in cli("pipeline", "cmr", "show", code=2).err
    assert "Did you mean 'customers'" in cli("pipeline", "crm", "show", "custmers", code=2).err
    assert "has loaded nothing" in cli("pipeline", "crm", "show", "--dataset", "peple", code=2).err
    assert not Path("cmr.duckdb").exists()


def test_max_age_goes_by_the_last_run_that_succeeded(cli, shop, suite):
    argv = ["load", shop.url, "--table", "customers"]
    cli(*argv, "--suite", suite, code=1)
    assert "Last success:     never" in cli("pipeline", "shop", "info", "--max-age", "1h", code=1).out
    cli(*argv)
    assert cli("pipeline", "shop", "info", "--max-age", "1h", "--json").json["stale"] is False
    assert "No run has succeeded" in cli("pipeline", "shop", "info", "--max-age", "0s", code=1).out
    assert "not an age" in cli("pipeline", "shop", "info", "--max-age", "soon", code=2).err


def test_a_table_that_recent_runs_have_left_out_is_a_warning(cli, crm, shop):
    with crm.sql_client() as client:
        client.execute_sql(
            "UPDATE _sql_source_state SET state = regexp_replace(state, '(read_at\\D+)\\d+', '\\12001')"
        )
    crm.run(dlt.sql_table(shop.url, "products"))
    assert cli("pipeline", "crm", "info", "--max-age", "1h", "--json").json["stale_tables"] == ["customers"]
    cli("pipeline", "crm", "info", "--max-age", "1h", "--strict", code=1)


def test_a_replay_does_not_make_the_copy_fresh(cli, crm):
    before = cli("pipeline", "crm", "info", "--json").json
    cli("pipeline", "crm", "replay", "--script", "crm.py")
    after = cli("pipeline", "crm", "info", "--json").json
    assert after["last_success"] < after["last_run"]["started_at"] != before["last_run"]["started_at"]


def test_drop_asks_first(cli, crm, on_terminal):
    refusal = cli("pipeline", "crm", "drop", code=2).err
    assert "--yes" in refusal and "archives of deleted rows" in refusal
    assert "Nothing was dropped" in on_terminal(["pipeline", "crm", "drop"], [("Drop customers", "")])
    assert "customers" in crm.dataset().tables
    on_terminal(["pipeline", "crm", "drop", "customers"], [("Drop customers", "y")])
    assert not {"customers", "customers__quarantine"} & set(crm.dataset().tables)


def test_an_archive_is_shown_and_purged(cli, crm, shop):
    assert "no archive" in cli("pipeline", "crm", "purge").out
    shop.run("DELETE FROM customers WHERE id = 1")
    runpy.run_path("crm.py", run_name="__main__")
    cli("pipeline", "crm", "prune", "--older-than", "0d")
    assert "customers__deleted\n" in cli("pipeline", "crm", "show", "customers").out
    assert cli("pipeline", "crm", "show", "--json").json["tables"]["customers"]["archived"] == 1
    assert "`purge customers`" in cli("pipeline", "crm", "drop", "customers__deleted", "--yes", code=2).err
    assert "customers__deleted (1 row)" in cli("pipeline", "crm", "purge", code=2).err
    assert cli("pipeline", "crm", "purge", "customers", "--yes", "--json").json["purged"] == ["customers"]
    assert {"customers", "customers__deleted"} & set(crm.dataset().tables) == {"customers"}


def test_reconcile_counts_the_rows_from_before_a_mask(cli, crm, shop):
    shop.run("DELETE FROM customers WHERE id = 1")
    edit('"name": "masked"', '"name": "masked", "country": "masked"')
    script = Path("crm.py")
    script.write_text(script.read_text().replace('"updated_at"))', '"updated_at"), on_delete="keep")'))
    runpy.run_path("crm.py", run_name="__main__")
    found = cli("pipeline", "crm", "reconcile", "--script", "crm.py", "--json", code=1).json
    assert found["tables"]["customers"]["unmasked"] == 1


def test_prune_removes_only_what_is_old_and_keeps_the_last_success(cli, crm, shop):
    crm.run(dlt.sql_table(shop.url, "orders"))
    crm.extract(dlt.sql_table(shop.url, "products"))
    cli("docs")
    nothing = cli("pipeline", "crm", "prune", "--json").json
    assert (nothing["runs"], nothing["results"], nothing["packages"]) == (0, 0, 0)
    pruned = cli("pipeline", "crm", "prune", "--older-than", "0s", "--json").json
    assert (pruned["runs"], pruned["results"], pruned["packages"]) == (1, 2, 1)
    assert list(Path("uncommitted").rglob("results/*")) == list(Path("work").rglob("*.parquet")) == []
    assert crm.dataset()("SELECT count(*) FROM _sql_source_checks").fetchall() == [(0,)]
    assert cli("pipeline", "crm", "info", "--max-age", "1h", "--json").json["tables"] == 2


def test_quarantine_is_shown_and_exported_as_text(cli, sqlite, suite):
    sqlite.run('CREATE TABLE t (email TEXT, n INT, "=h" TEXT)')
    sqlite.insert("t", [("a@b", 1, ""), ("=1+1", -2, "\x1b[2J\nx")])
    cli("load", sqlite.url, "--suite", suite, "--on-fail", "quarantine")
    text = cli("pipeline", "source", "quarantine", "--strict", code=1).out
    assert "1 failed expect_column_values_to_match_regex(email)" in text
    assert r"\x1b[2J\nx" in text
    cli("pipeline", "source", "quarantine", "t", "--output", "bad.csv")
    with Path("bad.csv").open() as file:
        assert [(row["email"], row["n"]) for row in csv.DictReader(file)] == [("'=1+1", "-2")]
    cli("pipeline", "source", "quarantine", "--output", "bad.parquet")
    assert pq.read_table("bad.parquet")["email"].to_pylist() == ["=1+1"]
    assert ".csv or .parquet" in cli("pipeline", "source", "quarantine", "--output", "bad.xls", code=2).err
    assert "Choose a folder" in cli("pipeline", "source", "quarantine", "--output", "no/b.csv", code=3).err


def test_replay_finds_the_script_and_takes_its_new_bounds(cli, shop, python):
    Path("crm.py").write_text(SCRIPT)
    python("crm.py")
    edit('"@"', '"[@.]"')
    assert cli("pipeline", "crm", "replay", "--json").json["tables"]["customers"]["rows_loaded"] == 3
    assert "No rows" in cli("pipeline", "crm", "quarantine").out


def test_reconcile_reports_and_repairs_through_the_map(cli, crm, shop):
    shop.run("DELETE FROM customers WHERE id = 1", "UPDATE customers SET country = 'NO' WHERE id = 2")
    argv = ["pipeline", "crm", "reconcile", "--script", "crm.py"]
    assert "--repair mends it" in cli(*argv, code=1).out
    assert cli(*argv, "--repair", "--json").json["tables"]["customers"]["extra_keys"] == [{"id": 1}]
    assert crm.dataset()("SELECT name, country FROM customers WHERE id < 3").fetchall() == [("masked", "NO")]
    assert "equals the source" in cli(*argv).out


@pytest.mark.parametrize("action", [["replay"], ["reconcile", "--repair"]])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tables.customers.add_map(mask)", "", "was loaded with the map mask"),
        ("tables.customers.expect_", "# ", "was loaded with the check expect_column_values_to_match_regex"),
        ("def source():", "def tables():", "needs a function source()"),
        ("return tables", "return tables.orders", "no table 'orders'"),
        ("return tables", "return []", "no longer gives customers"),
        ("return tables", "return (", "not valid Python at line"),
    ],
)
def test_nothing_is_written_without_the_tables_maps_and_checks(cli, crm, action, old, new, message):
    edit(old, new)
    before = crm.state
    assert message in cli("pipeline", "crm", *action, "--script", "crm.py", code=2).err
    assert crm.state == before


def test_a_fresh_machine_knows_the_tables_maps(cli, crm, shop):
    shutil.rmtree("uncommitted")
    names = ["--pipeline", "crm", "--dataset", "people"]
    assert "belongs to a script" in cli("load", shop.url, "data/out.duckdb", *names, code=2).err
    argv = ["pipeline", "crm", "reconcile", "--destination", "data/out.duckdb", "--dataset", "people"]
    cli(*argv, "--script", "crm.py", "--repair")
    edit("tables.customers.add_map(mask)", "")
    assert "loaded with the map mask" in cli(*argv, "--script", "crm.py", "--repair", code=2).err


def test_a_run_that_was_stopped_between_commits_is_no_success(cli, shop):
    def stop(row):
        raise KeyboardInterrupt

    many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 110000) SELECT i FROM n"
    shop.run(f"CREATE TABLE large AS {many}")  # it gets a commit of its own
    source = dlt.sql_database(shop.url).with_resources("large", "orders")
    source.orders.add_map(stop)
    with pytest.raises(KeyboardInterrupt):
        dlt.pipeline("shop").run(source)
    text = cli("pipeline", "shop", "info", "--max-age", "1h", code=1).out
    assert "1 table not reached" in text and "Last success:     never" in text


def test_tables_from_load_are_replayed_and_repaired_under_their_own_flags(cli, shop, suite):
    argv = ["load", shop.url, "--incremental", "updated_at", "--table"]
    cli(*argv, "customers", "--suite", suite, "--on-fail", "quarantine")
    cli(*argv, "orders", "--from", "2025-06-01")
    shop.run("UPDATE customers SET email = 'none' WHERE id = 1")
    repair = cli("pipeline", "shop", "reconcile", "--repair", "--json").json["repair"]["tables"]
    assert (repair["customers"]["rows_quarantined"], repair["orders"]["rows_loaded"]) == (1, 0)
    suite.write_text(suite.read_text().replace("@", "."))
    assert cli("pipeline", "shop", "replay", "--json").json["tables"]["customers"]["rows_loaded"] == 4


def test_a_password_is_not_kept_so_it_is_asked_for(cli, postgres):
    postgres.run("CREATE TABLE t (id INT PRIMARY KEY)")
    cli("load", postgres.url, "--pipeline", "p")
    assert "--source" in cli("pipeline", "p", "reconcile", code=2).err
    ran = cli("pipeline", "p", "reconcile", "--source", postgres.url)
    assert "equals the source" in ran.out
    assert PASSWORD not in ran.out + ran.err
