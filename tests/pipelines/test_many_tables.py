"""Small tables are judged and checkpointed beside the reading of others, and nothing shows it."""

import threading
from pathlib import Path

import pytest

from sql_source import CheckFailed, sql_database
from tests.pipelines.copies import ids, pipeline, query


def make(db, tables, rows=3):
    values = ", ".join(f"({n})" for n in range(rows))
    for n in range(tables):
        db.run(f"CREATE TABLE t{n:03} (id integer PRIMARY KEY)", f"INSERT INTO t{n:03} VALUES {values}")
    return sql_database(db.url)


def test_one_bad_table_among_many(db):
    source = make(db, 60)
    for name, resource in source.resources.items():
        resource.expect_column_values_to_be_between("id", max_value=1 if name == "t031" else 2)
    with pytest.raises(CheckFailed, match="t031") as failure:
        pipeline().run(source)
    statuses = {name: table.status for name, table in failure.value.info.tables.items()}
    assert list(statuses.items()) == [(n, "failed" if n == "t031" else "loaded") for n in source.resources]
    assert all(ids(name) == [0, 1, 2] for name in ("t000", "t030", "t032", "t059"))
    assert query("SELECT count(*) FROM data._sql_source_state") == [(59,)]


def test_the_users_code_runs_in_order_on_their_own_thread(sqlite):
    calls = []
    source = make(sqlite, 6, rows=1)

    def noting(step):
        return lambda *given: calls.append((step, threading.current_thread())) or given[0]

    for n, resource in enumerate(source.resources.values()):
        resource.add_map(noting(n))
        if n % 2:
            resource.add_check(lambda chunk, state, n=n: bool(noting(n + 0.5)(chunk)), name="hook")
    pipeline().run(source)
    assert calls == [(step, threading.current_thread()) for step in (0, 1, 1.5, 2, 3, 3.5, 4, 5, 5.5)]


def test_an_interrupted_run_leaves_no_thread_and_no_stage(sqlite):
    def interrupt(row):
        raise KeyboardInterrupt

    source, before = make(sqlite, 70), set(threading.enumerate())
    source.t069.add_map(interrupt)  # by then some are committed, however far judging lags
    with pytest.raises(KeyboardInterrupt):
        pipeline().run(source)
    assert set(threading.enumerate()) <= before
    tables = {name for (name,) in query("SELECT table_name FROM duckdb_tables()") if name.startswith("t")}
    assert tables == {name for (name,) in query("SELECT table_name FROM data._sql_source_state")}
    assert not query("FROM duckdb_tables() WHERE table_name LIKE '%stage%'")


def test_replacing_many_tables_uses_their_room_again(sqlite):
    source, sizes = make(sqlite, 200, rows=20), []
    for _ in range(2):
        pipeline().run(source)
        sizes.append(Path("copy.duckdb").stat().st_size)
    assert sizes[1] < 1.6 * sizes[0]
