"""Health, as someone on call meets it: in `status`, in the local record and on Slack."""

import datetime as dt
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
import types
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source.cli import scheduled
from sql_source.core.condition import Routine
from sql_source.core.config import Config
from sql_source.destinations import state as stored_state
from sql_source.destinations.store import Guard
from sql_source.pipelines import routine
from sql_source.pipelines.pipeline import activity
from sql_source.report import health_record
from tests.servers import PASSWORD, free_port, postgres_server
from tests.slack import slack_server


@pytest.fixture
def slack(project, monkeypatch):
    with slack_server(project, monkeypatch) as server:
        yield server


@pytest.fixture
def source(sqlite):
    fill(sqlite)
    return sqlite


def fill(db):
    for table in "ab":
        db.run(
            f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, n INTEGER, v INTEGER)",
            f"INSERT INTO {table} VALUES (1, 1, 1), (2, 2, 2)",
        )


def table(db, limit=None, name="a", **options):
    resource = dlt.sql_table(db.url, name, incremental=dlt.incremental("n"))
    return resource.expect_column_values_to_be_between("v", 0, limit, **options) if limit else resource


def run(data, **options):
    return dlt.pipeline("p").run(data, **options)


def health(name="a"):
    return dlt.pipeline("p").status().tables[name]


def states():
    return {name: each.state for name, each in dlt.pipeline("p").status().tables.items()}


def test_an_outage_is_recorded_and_posted_once_and_so_is_its_end(slack, cli):
    def load():
        return dlt.pipeline("p").run(dlt.sql_database(url))

    with postgres_server() as server:
        fill(server.admin)
        url = server.admin.url
        assert scheduled(load, []) == 0
    assert cli("pipeline", "p", "status", "--json").json["tables"]["a"]["state"] == "ok"
    assert (scheduled(load, []), slack.headlines()) == (3, ["failed"])
    assert "the source could not be read" in slack.text
    first = health()
    assert health_record.read(Config(), "p").tables["a"].problems == first.problems
    assert "Check the host and port" in cli("pipeline", "p", "status", code=1).out
    assert "succeeded" not in cli("pipeline", "p", "info").out
    assert not any(PASSWORD in file.read_text() for file in Path("uncommitted").rglob("*") if file.is_file())

    shutil.rmtree("uncommitted")  # a runner that starts from a fresh folder
    assert (scheduled(load, []), slack.headlines()) == (3, [])
    assert (health().since, health().last_success) == (first.since, first.last_success)
    with postgres_server() as server:
        fill(server.admin)
        dlt.pipeline("p").run(dlt.sql_database(server.admin.url), source_moved=True)
    assert (states(), slack.headlines()) == ({"a": "ok", "b": "ok"}, ["recovered"])
    assert health().since > first.since


def test_a_plain_script_that_makes_its_source_first(source, slack, python):
    Path("plain.py").write_text(
        "import sys, sql_source as dlt\nsource = dlt.sql_database(sys.argv[1])\ndlt.pipeline('p').run(source)"
    )
    python("plain.py", source.url)
    python("plain.py", f"postgresql://me@127.0.0.1:{free_port()}/shop", code=1)
    assert (states(), slack.headlines()) == ({"a": "failed", "b": "failed"}, ["failed"])


def test_only_a_load_is_an_attempt(source, slack, cli):
    dead = f"postgresql://me@127.0.0.1:{free_port()}/shop"
    cli("load", dead, "out.duckdb", "--pipeline", "p", code=3)
    assert "source could not be read" in cli("pipeline", "p", "status", code=1).out
    cli("load", source.url, "out.duckdb", "--pipeline", "p")
    assert slack.headlines() == ["failed", "recovered"]
    cli("load", dead, "out.duckdb", "--pipeline", "p", "--dry-run", code=3)
    cli("pipeline", "p", "reconcile", "--source", dead, code=3)
    cli("pipeline", "p", "status")
    assert "has loaded nothing" in cli("pipeline", "q", "status", code=2).err


def test_a_broken_suite_fails_the_scripts_tables(source):
    def load():
        return dlt.pipeline("p").run(dlt.sql_database(source.url).add_suites("."))

    assert scheduled(load, []) == 0
    Path("a.json").write_text("{")
    assert scheduled(load, []) == 2
    assert "a.json" in health("b").problems[0]
    run(dlt.sql_table(source.url, "a"))
    assert states() == {"a": "ok", "b": "failed"}


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda url: dlt.sql_database(url), 0),
        (lambda url: dlt.sql_database(url).with_resources("a", "b"), 2),
        (lambda url: dlt.sql_database(url, table_names=["a", "b"]), 2),
        (lambda url: [dlt.sql_table(url, "a"), dlt.sql_table(url, "b")], 2),
    ],
)
def test_a_table_that_has_left_the_source_fails_alone(source, slack, make, code):
    def load():
        return dlt.pipeline("p").run(make(source.url))

    assert scheduled(load, []) == 0
    source.run("DROP TABLE b", "INSERT INTO a VALUES (3, 3, 3)")
    shutil.rmtree("uncommitted")
    assert (scheduled(load, []), scheduled(load, []), slack.headlines()) == (code, code, ["failed"])
    assert states() == {"a": "ok", "b": "failed"}
    assert "has left the source" in health("b").problems[0]
    assert len(dlt.pipeline("p").dataset().a.fetchall()) == 3
    with pytest.raises(dlt.ConfigError, match="Did you mean 'a'"):
        dlt.sql_database(source.url)["aa"]
    dlt.pipeline("p").drop("b")
    assert (states(), slack.headlines()) == ({"a": "ok"}, ["recovered"])
    assert list(health_record.read(Config(), "p").tables) == ["a"]
    source.run("INSERT INTO a VALUES (4, 4, 4)")
    assert (scheduled(load, []), states()["a"]) == (code, "ok")  # though the script may still name b
    assert len(dlt.pipeline("p").dataset().a.fetchall()) == 4


def test_a_run_has_succeeded_though_a_table_has_left_its_schema(source, cli):
    run(dlt.sql_database(source.url))
    source.run("DROP TABLE b")
    run(dlt.sql_database(source.url))
    assert states() == {"a": "ok", "b": "failed"}
    assert "UTC, succeeded" in cli("pipeline", "p", "info").out


def test_a_masked_table_does_not_load_in_the_clear_under_a_new_name(source):
    def load():
        tables = dlt.sql_database(source.url)
        tables["b"].add_map(lambda row: row | {"v": 0})
        return dlt.pipeline("p").run(tables)

    load()
    source.run("ALTER TABLE b RENAME TO c")
    assert scheduled(load, []) == 2
    assert states() == {"a": "ok", "b": "failed", "c": "failed"}
    assert "c" not in dlt.pipeline("p").dataset().tables


def test_a_query_or_a_view_has_not_left_the_source(source):
    source.run("CREATE VIEW w AS SELECT * FROM a")
    run([dlt.sql_table(source.url, "q", query="SELECT 1 AS x"), dlt.sql_table(source.url, "w")])
    run(dlt.sql_database(source.url))
    assert set(states().values()) == {"ok"}


def test_a_table_that_was_dropped_by_hand_is_not_ok(source):
    run(table(source))
    with dlt.pipeline("p").sql_client() as client:
        client.execute_sql("DROP TABLE a")
    assert health().state == "failed"
    run(table(source))
    assert health().state == "ok"


def test_a_dataset_that_was_deleted_is_not_ok(source, cli):
    run(table(source))
    Path("p.duckdb").unlink()
    assert "no longer has the table" in cli("pipeline", "p", "status", code=1).out
    run(table(source))
    assert states() == {"a": "ok"}


@pytest.fixture
def script(source, monkeypatch):
    """Run a scheduled script in this process. Its body may use `load("a", ...)`, `URL` and `sys`."""

    def start(body, *argv, name="job.py", code=0):
        Path(name).write_text(
            "import sys, sql_source as dlt\n"
            "def load(*tables): return dlt.pipeline('p').run(dlt.sql_database(URL).with_resources(*tables))\n"
            f"def main(): {body}\n"
        )
        routine._edition.cache_clear()  # as in a new process
        activity.latest = None
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=name))
            patch.setattr(sys, "argv", [name, *argv])
            assert scheduled(runpy.run_path(name, {"URL": source.url})["main"], []) == code
        return {table: [alert.kind for alert in health(table).alerts] for table in "ab"}

    return start


WELL, LEFT_OUT = {"a": [], "b": []}, {"a": [], "b": ["not_loaded"]}


def test_a_table_that_was_taken_out_of_its_script_warns_and_fails_no_more(script, slack):
    script("return load('a', 'b')")
    assert script("raise ValueError", code=2) == {"a": ["script_failure"], "b": ["script_failure"]}
    shutil.rmtree("uncommitted")  # a runner that starts from a fresh folder
    assert script("return load('a')") == LEFT_OUT
    assert "pipeline p drop b" in health("b").problems[0]
    assert slack.headlines()[-1] == "has warnings"  # its failure has ended, but it has not recovered
    assert "no longer loaded" in slack.text
    since = health("b").since
    assert script("raise ValueError", code=2) == LEFT_OUT | {"a": ["script_failure"]}
    assert (script("return load('a')"), health("b").since) == (LEFT_OUT, since)
    assert script("load('a'); return load('b')") == WELL
    assert script("return load('a')") == LEFT_OUT
    dlt.pipeline("p").drop("b")
    assert states() == {"a": "ok"}


def test_a_script_that_ends_between_two_runs_fails_the_tables_of_the_second(script):
    script("load('a'); return load('b')")
    assert script("load('a'); raise ValueError", code=2) == {"a": [], "b": ["script_failure"]}


def test_a_table_that_has_its_own_turn_is_not_left_out(script, source, monkeypatch):
    script("return load('a', 'b')")
    run(dlt.sql_table(source.url, "b"))  # a task or a command has it now
    assert script("return load('a')") == WELL
    script("return load('b')", name="other.py")
    script("return load('a', 'b')")
    assert script("return load('a')") == WELL  # the other script has it too
    dlt.pipeline("p").drop("b")
    script("return load(*sys.argv[1:])", "b")
    assert script("return load(*sys.argv[1:])  # edited", "a") == WELL
    dlt.pipeline("p").drop("b")
    for tables, edit in [("ab", ""), ("a", ""), ("ab", ""), ("a", "# edited")]:
        monkeypatch.setenv("TABLES", tables)
        assert script(f"return load(*__import__('os').environ['TABLES'])  {edit}") == WELL


def test_a_plain_script_is_judged_when_it_exits(source, postgres, python, slack):
    start = f"import sql_source as dlt\np = dlt.pipeline('p', dlt.destinations.postgres({postgres.url!r}))\n"
    for tables in ("ab", "a"):
        Path("plain.py").write_text(f"{start}for t in {tables!r}: p.run(dlt.sql_table({source.url!r}, t))")
        assert "Traceback" not in python("plain.py").err
    shutil.rmtree("uncommitted")
    status = dlt.pipeline("p", dlt.destinations.postgres(postgres.url)).status()
    assert [each.state for each in status.tables.values()] == ["ok", "warning"]


@pytest.mark.parametrize(
    ("loaded_for", "gap", "waiting", "state"),
    [(9, 1, 8, "warning"), (9, 1, 6, "ok"), (60, 30, 40, "ok"), (1, 1, 40, "ok")],
)
def test_a_table_that_waits_far_longer_than_ever_is_left_out(source, loaded_for, gap, waiting, state):
    """The numbers are days."""
    run(dlt.sql_database(source.url))
    with dlt.pipeline("p").open(write=True) as store:
        saved, now = stored_state.read(store, "p")["b"], dt.datetime.now(dt.timezone.utc)
        last = now - dt.timedelta(waiting)
        usual = Routine(last - dt.timedelta(loaded_for), dt.timedelta(gap))
        aged = replace(saved, condition=replace(saved.condition, loaded_at=last, routine=usual))
        store.commit([stored_state.write("p", {"b": aged}, now)], Guard("p", {}))
    run(dlt.sql_table(source.url, "a"))
    assert states() == {"a": "ok", "b": state}
    run(dlt.sql_table(source.url, "b"))
    assert health("b").state == "ok"


def test_a_table_that_never_loaded_can_be_dropped(source, cli):
    with pytest.raises(dlt.CheckFailed):
        run([table(source, 1), table(source, name="b")])
    assert (states(), health().last_success) == ({"a": "failed", "b": "ok"}, None)
    cli("pipeline", "p", "drop", "a", "--yes")
    assert states() == {"b": "ok"}


def test_rows_that_break_a_check_stand_until_they_are_mended(source, slack):
    source.run("INSERT INTO a VALUES (3, 3, 777), (4, 4, 888)")
    run(table(source, 10, on_fail="warn"))
    since = health().since
    for options in ({"on_fail": "warn"}, {}):
        assert "0 of 1 passed" in str(run(table(source, 10, **options)))
        assert (health().since, health().alerts[0].rows) == (since, 2)
    assert slack.headlines() == ["has warnings"]
    assert "777" not in slack.text
    source.run("DELETE FROM a WHERE id = 3")
    run(table(source, 10))
    assert "1 loaded row breaks" in health().problems[0]
    source.run("UPDATE a SET v = 4, n = 5 WHERE id = 4")
    run(table(source, 10))
    assert (health().state, slack.headlines()) == ("ok", ["has warnings", "recovered"])
    assert run(table(source, 1)).success
    assert health().alerts[0].rows == 2


@pytest.mark.parametrize("how", ["merge", "append", {"disposition": "merge", "strategy": "scd2"}])
def test_the_standing_counts_equal_a_recount(source, how):
    chance = random.Random(1)
    for n in range(3, 11):
        key, value = chance.randint(1, 6), chance.choice([1, 20, 20, -1])
        source.run(
            f"DELETE FROM a WHERE id = {chance.randint(1, 9)}", f"REPLACE INTO a VALUES ({key}, {n}, {value})"
        )
        resource = table(source, 10, on_fail="warn").apply_hints(
            on_delete=None if how == "append" else "remove"
        )
        run(
            resource.expect_column_values_to_not_be_in_set("v", [-1], on_fail="quarantine"),
            write_disposition=how,
        )
        data, current = dlt.pipeline("p").dataset(), "AND _dlt_valid_to IS NULL" * isinstance(how, dict)
        ((broken,),) = data(f"SELECT count(*) FROM a WHERE v > 10 {current}").fetchall()
        waiting = len(data.a__quarantine.fetchall()) if "a__quarantine" in data.tables else 0
        found = health()
        assert sum(alert.rows for alert in found.alerts if alert.kind == "broken_check") == broken
        assert found.rows_quarantined == waiting


def test_a_check_whose_column_has_left_does_not_blame_the_rows(source):
    run(table(source, 10, on_fail="warn"))
    source.run("ALTER TABLE a RENAME v TO w", "INSERT INTO a VALUES (3, 3, 3), (0, -999999, 0)")
    (result,) = run(table(source, 10, on_fail="warn")).tables["a"].validation.results
    assert result.finding.count("There is no column") == 1
    assert health().alerts[0].summary == "expect_column_values_to_be_between(v) could not run."


def test_a_count_is_kept_up_without_reading_old_rows(source):
    resource = table(source, 1, on_fail="warn").apply_hints(audit_rows=0)
    run(resource)
    source.run("DELETE FROM a WHERE id = 1")  # with no audit it stays in the copy, and is never read again
    with dlt.pipeline("p").sql_client() as client:
        client.execute_sql("UPDATE a SET v = 50 WHERE id = 1")  # only a scan could see this
    assert run(resource).tables["a"].rows_loaded == 0
    source.run("INSERT INTO a VALUES (3, 3, 3)")
    run(resource)
    assert health().alerts[0].rows == 2
    run(table(source, 2, on_fail="warn").apply_hints(audit_rows=0))
    assert health().alerts[0].rows == 2  # ids 1 and 3


def test_mostly_is_a_share_of_the_whole_table(source):
    resource = table(source, 10, on_fail="warn", mostly=0.6)
    found = []
    for n, value in enumerate([50, 50, 1], start=3):
        source.run(f"INSERT INTO a VALUES ({n}, {n}, {value})")
        run(resource)
        found.append(health().state)
    assert found == ["ok", "warning", "ok"]


@pytest.mark.parametrize(
    ("parent", "column", "change"),
    [
        ("b", "id", "DELETE FROM b WHERE id = 2"),
        ("b", "v", "UPDATE b SET v = 9 WHERE id = 2"),
        ("a", "id", "DELETE FROM a WHERE id = 2"),
    ],
)
def test_a_loaded_row_breaks_its_check_when_its_parent_goes(source, parent, column, change):
    def load():
        run(table(source, name="b"))  # in a run of its own, as in Airflow
        run(table(source).expect_column_values_to_exist_in("v", parent, column))
        return [alert.rows for alert in health().alerts]

    source.run("UPDATE a SET v = 3 - v")
    assert load() == []
    source.run(change)
    assert load() == [1]


def test_an_orphan_is_mended_when_its_parent_arrives(source):
    def load():
        child = table(source).expect_column_values_to_exist_in("v", "b", "id", on_fail="warn")
        run([child, table(source, name="b")])
        return health().state

    source.run("INSERT INTO a VALUES (3, 3, 3)")
    assert (load(), load()) == ("warning", "warning")
    source.run("INSERT INTO b VALUES (3, 3, 3)")
    assert load() == "ok"


def test_quarantine_adds_up_and_a_replay_ends_no_failure(source, slack):
    strict = table(source, 10, on_fail="quarantine")
    for rows in ("(3, 3, 50), (4, 4, 50), (5, 5, 50)", "(6, 6, 99)"):
        source.run(f"INSERT INTO a VALUES {rows}")
        run(strict)
        assert scheduled(lambda: run(strict), ["--strict"]) == 0
    assert (health().rows_quarantined, list(health().quarantine_reasons.values())) == (4, [4])
    assert slack.headlines() == ["quarantined rows"] * 2

    source.run("INSERT INTO a VALUES (7, 7, 70)")
    with pytest.raises(dlt.CheckFailed):
        run(table(source, 10))
    before, lenient = health(), table(source, 80, on_fail="quarantine")
    dlt.pipeline("p").replay_quarantine(lenient)
    dlt.pipeline("p").reconcile(lenient, repair=True)
    run(dlt.sql_table(source.url, "a", incremental=dlt.incremental("n", 1, end_value=3)))
    after = health()
    assert (after.state, after.last_success, after.rows_quarantined) == ("failed", before.last_success, 1)


def test_differences_stand_until_a_repair(source, slack):
    resource = table(source).apply_hints(audit_rows=0)
    run(resource)
    source.run("UPDATE a SET v = 9 WHERE id = 1")
    dlt.pipeline("p").reconcile(resource)
    run(resource)
    dlt.pipeline("p").reconcile(resource, keys_only=True)
    assert "1 changed" in health().problems[0]
    dlt.pipeline("p").reconcile(resource, repair=True)
    assert (health().state, slack.headlines()) == ("ok", ["has warnings", "recovered"])


def test_a_table_that_cannot_be_compared_hides_no_difference_in_another(source):
    run(table(source))
    source.run("UPDATE a SET v = 9")
    with pytest.raises(dlt.ConfigError, match="not loaded yet"):
        dlt.pipeline("p").reconcile([table(source), table(source, name="b")])
    assert [(alert.kind, alert.rows) for alert in health().alerts] == [("differs", 2)]


def test_events_are_posted_once_and_an_empty_table_is_no_problem(source, slack):
    def load():
        return run(dlt.sql_database(source.url))

    load()
    source.run("CREATE TABLE c (id INTEGER)", "ALTER TABLE a RENAME v TO w")
    slack.status = 500
    assert "c: The table is new." in str(load())
    slack.status = 200
    assert (scheduled(load, ["--strict"]), scheduled(load, []), slack.headlines()) == (0, 0, ["changed"])
    assert all(words in slack.text for words in ("Column w is new", "v has left", "The table is new"))
    assert set(states().values()) == {"ok"}


def test_every_run_is_posted_on_request(source, slack, monkeypatch):
    monkeypatch.setenv("SLACK__NOTIFY_ON", "all")
    run(table(source))
    run(table(source))
    assert slack.headlines() == ["passed", "passed"]


def test_a_script_refreshes_the_tables_that_it_is_told_to(source, capsys):
    def load():
        return run([table(source), table(source, name="b")])

    load()
    capsys.readouterr()
    assert scheduled(load, ["--refresh", "b"]) == 0
    assert "loaded 2 rows" in capsys.readouterr().out
    assert scheduled(load, ["--refresh"]) == 0
    assert "loaded 4 rows" in capsys.readouterr().out


STALLED = """
import sys, time
import sql_source as dlt
from sql_source.cli import scheduled

def stall(row):
    open("started", "w").close()
    time.sleep(60)

sys.exit(scheduled(lambda: dlt.pipeline("p").run(dlt.sql_table({url!r}, "a").add_map(stall))))
"""


@contextmanager
def stalled(db):
    Path("stalled.py").write_text(STALLED.format(url=db.url))
    with subprocess.Popen([sys.executable, "stalled.py"], stderr=subprocess.DEVNULL) as child:
        try:
            while not Path("started").exists() and child.poll() is None:
                time.sleep(0.05)
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize(("stop", "words"), [(signal.SIGTERM, "was stopped"), (signal.SIGKILL, "was killed")])
def test_a_run_shows_while_it_holds_the_file_and_after_it_is_stopped(source, slack, cli, stop, words):
    run(dlt.sql_database(source.url))
    with stalled(source) as child:
        assert "has been running for" in cli("pipeline", "p", "status").out
        child.send_signal(stop)
        child.wait(20)
    for shown in (dlt.pipeline("p").status(), health_record.read(Config(), "p")):
        assert (shown.running_since, shown.tables["b"].state) == (None, "ok")
        assert words in shown.tables["a"].problems[0]
    run(dlt.sql_table(source.url, "b"))
    assert (states(), slack.headlines()) == ({"a": "failed", "b": "ok"}, ["failed"])


def test_a_locked_destination_is_a_failure_that_reaches_it_later(source, slack, monkeypatch):
    run(dlt.sql_database(source.url))
    monkeypatch.setenv("DESTINATION__DUCKDB__LOCK_TIMEOUT", "0")
    holder = "import duckdb; db = duckdb.connect('p.duckdb'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        for _ in range(2):
            with suppress(dlt.DestinationError):
                run(dlt.sql_table(source.url, "a"))
        assert "is locked" in health().problems[0]
        child.communicate(b"\n")
    run(dlt.sql_table(source.url, "b"))
    shutil.rmtree("uncommitted")
    assert (states(), slack.headlines()) == ({"a": "failed", "b": "ok"}, ["failed"])


@pytest.mark.parametrize("kind", ["postgres", "mysql", "sqlite", "filesystem"])
def test_every_destination_keeps_health(source, slack, kind, request):
    files = {"sqlite": "out.db", "filesystem": "lake"}
    place = files.get(kind) or request.getfixturevalue(kind).url
    pipeline = dlt.pipeline("p", getattr(dlt.destinations, kind)(place), Path(place).stem)
    pipeline.run(table(source))
    source.run("INSERT INTO a VALUES (3, 3, 3)")
    for _ in range(2):
        with pytest.raises(dlt.CheckFailed):
            pipeline.run(table(source, 2))
        shutil.rmtree("uncommitted")
    assert (pipeline.status().state, slack.headlines()) == ("failed", ["failed"])
    pipeline.run(table(source, 1, on_fail="quarantine"))
    assert [alert.rows for alert in pipeline.status().tables["a"].alerts] == [1, 1]


def test_a_check_that_reads_the_clock_is_counted_in_every_run(source):
    due = time.time() + 2
    resource = table(source).expect_rows_to_satisfy(f"epoch(now()) > {due} OR id = 2", on_fail="warn")
    run(resource)
    assert health().state == "warning" or time.time() > due
    time.sleep(max(due - time.time(), 0))
    run(resource)
    assert health().state == "ok"


def test_the_advice_for_a_quarantine_with_no_key_ends_it(source):
    source.run("CREATE TABLE log AS SELECT * FROM a")
    run(resource := table(source, 1, "log", on_fail="quarantine"))
    source.run("UPDATE log SET v = 0")
    run(resource)
    assert "run: sql-source pipeline p reconcile log --repair" in health("log").problems[0]
    dlt.pipeline("p").reconcile(resource, repair=True)
    assert health("log").state == "ok"


def test_a_table_that_never_loaded_says_how_to_give_it_up(source, cli):
    with pytest.raises(dlt.CheckFailed):
        run([table(source), table(source, 1, "b")])
    assert "run: sql-source pipeline p drop b" in health("b").problems[0]
    cli("pipeline", "p", "drop", "b", "--yes")
    assert states() == {"a": "ok"}
