"""Reading in pieces gives the table that one statement does, and goes on after a kill."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest

import sql_source
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.partitioners import ByKey
from tests.pipelines.copies import copied, ids, load, pipeline, query, table, timestamp
from tests.pipelines.gates import numbers


@pytest.fixture(autouse=True)
def small_pieces(project, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "10")


def piece_sizes(db, key, size, query=None):
    database = Database.of(db.url)
    rows = catalog.select_table(database, catalog.reflect(database, None, ["t"])["t"])
    rows = catalog.select_query(database, "t", query) if query else rows
    partitioner = ByKey(database.dialect, rows, [rows.schema.column(name) for name in key])
    sizes, after = [], None
    with database.connect() as connection:
        while after or not sizes:
            last = partitioner.boundary(connection, after, size)
            sizes.append(connection.scalar(partitioner.piece(after, last).count()))
            after = last
    return sizes


def at_row(number, action):
    """A map that does something, once, on meeting a row."""
    waiting = [action]

    def step(row):
        if row["id"] == number and waiting:
            waiting.pop()()
        return row

    return step


def kept_parts():
    return list(Path(".dlt").rglob("*.parquet"))


def test_pieces_are_even_on_a_skewed_key(db):
    db.run("CREATE TABLE t (id BIGINT PRIMARY KEY)")
    db.insert("t", [(i,) for i in [-(2**63), *range(30), *(2**power for power in range(59, 63))]])
    assert piece_sizes(db, ["id"], 10) == [10, 10, 10, 5]


def test_a_composite_key_with_text_and_nulls(db):
    db.run("CREATE TABLE t (a VARCHAR(9), b INTEGER, id INTEGER)")
    texts = ["", "a", "A", "a ", "é", "O'H%:x", "\\", "😀", None]
    rows = [(a, b, 10 * i + (b or 9)) for i, a in enumerate(texts) for b in (1, 2, 3, None)]
    db.insert("t", rows)
    sizes = piece_sizes(db, ["a", "b"], 2)
    assert (sum(sizes), sizes[0] >= 14, len(sizes) > 5) == (36, True, True)
    load(table(db, key=["a", "b"]))
    assert query("FROM t ORDER BY id") == rows


@pytest.mark.parametrize(
    ("kind", "type_", "values"),
    [
        ("postgres", "real", "0.1|0.2|0.3|NaN|-Infinity"),
        (
            "postgres",
            "timestamptz",
            "infinity|-infinity|0044-03-15 BC|12000-01-01|2024-01-01 00:00:00.000001",
        ),
        ("postgres", "bytea", r"\x00|\xff|\x|\x5c"),
        ("postgres", "interval", "1 month|29 days|-1 second|1 year"),
        ("postgres", "uuid", "|".join(digit * 32 for digit in "0a5f")),
        ("mysql", "FLOAT", "0.1|1.0000001|1.0000002|3"),
        ("mysql", "TIME", "-00:20:00|838:59:59|00:00:01"),
        ("mysql", "TIMESTAMP", "2024-01-01 00:00|2024-01-01 01:00|2024-01-01 02:00"),
        ("mysql", "VARBINARY(4)", "a|A|é|b"),
        ("sqlite", "", "1|a|2024-01-01|B"),
    ],
)
def test_keys_of_awkward_types(request, kind, type_, values):
    db, values = request.getfixturevalue(kind), values.split("|")
    rows = ", ".join(f"('{value}', {n})" for value in values for n in (1, 2))
    db.run(f"CREATE TABLE t (k {type_}, n INTEGER, PRIMARY KEY (k, n))", f"INSERT INTO t VALUES {rows}")
    assert piece_sizes(db, ["k", "n"], 1) == [1] * 2 * len(values) + [0]


@pytest.mark.parametrize("query", [None, "SELECT * FROM t"])
@pytest.mark.parametrize("kind", ["ENUM", "SET"])
def test_pieces_are_even_though_mysql_sorts_labels_one_way_and_compares_them_another(mysql, kind, query):
    mysql.run(f"CREATE TABLE t (k {kind}('m', 'z', '1', 'N'), n INTEGER, PRIMARY KEY (k, n))")
    mysql.run("INSERT INTO t VALUES " + ", ".join(f"({k}, {n})" for k in range(1, 5) for n in range(3)))
    assert piece_sizes(mysql, ["k", "n"], 2, query) == [2] * 6 + [0]


def test_pieces_are_even_on_a_duckdb_enum():
    with duckdb.connect("source.duckdb") as db:
        db.execute("CREATE TABLE t (k ENUM('m', 'z', 'a')); INSERT INTO t VALUES ('m'), ('z'), ('a')")
    assert piece_sizes(SimpleNamespace(url="duckdb:///source.duckdb"), ["k"], 1) == [1, 1, 1, 0]


def test_an_update_behind_the_read_arrives_with_the_next_run(db):
    db.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, at {timestamp(db)})")
    db.insert("t", [(i, "2020-01-01 00:00:00") for i in range(30)])
    if db.kind == "sqlite":
        db.run("PRAGMA journal_mode = WAL")
    # The later stamp is read and the earlier is not. They lie much further apart than the late window.
    updates = [
        f"UPDATE t SET at = '{year}-01-01 00:00:00' WHERE id = {i}" for year, i in ((2021, 0), (2022, 29))
    ]
    load(table(db, "at").add_map(at_row(15, lambda: db.run(*updates))))
    assert copied('id, year("at")')[::29] == [(0, 2020), (29, 2022)]
    assert load(table(db, "at").add_map(lambda row: row)).rows_loaded == 1
    assert copied('id, year("at")')[::29] == [(0, 2021), (29, 2022)]


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_row_order_holds_across_pieces(sqlite, order):
    numbers(sqlite, 35)
    sqlite.run("UPDATE t SET n = id * 11 % 35")
    load(table(sqlite, "n", row_order=order))
    assert [n for (n,) in query("SELECT n FROM t")] == sorted(range(35), reverse=order == "desc")


def test_the_newest_version_of_a_key_wins_under_a_map(sqlite):
    sqlite.run("CREATE TABLE t (serial INTEGER PRIMARY KEY, id INTEGER, version INTEGER)")
    sqlite.insert("t", [(i, i % 15, -i) for i in range(45)])
    load(table(sqlite, "version", key="id").add_map(lambda row: {"id": row["id"], "serial": row["serial"]}))
    assert copied() == [(i, i) for i in range(15)]


def test_a_table_with_no_key_is_cut_by_its_cursor(db):
    db.run("CREATE TABLE t (id INTEGER)")
    db.insert("t", [(i // 3,) for i in range(45)] + [(None,)] * 2)
    seen = []
    assert load(table(db, "id").add_map(at_row(14, lambda: seen.extend(kept_parts())))).rows_loaded == 47
    assert seen
    assert load(table(db, "id").add_map(lambda row: row)).rows_loaded == 0


def test_a_postgres_table_with_no_key_is_read_by_page_in_one_snapshot(postgres):
    numbers(postgres, 1000, "id INTEGER, n INTEGER")
    sizes = []

    def move_every_row(chunk):
        sizes.append(len(chunk))
        postgres.run("UPDATE t SET n = n + 1", "VACUUM t") if len(sizes) == 1 else None
        return chunk

    load(sql_source.sql_table(postgres.url, "t", backend="pyarrow").add_map(move_every_row))
    assert len(sizes) > 3
    assert copied() == [(i, i) for i in range(1000)]


def test_a_page_read_starts_again_when_its_snapshot_is_lost(postgres):
    numbers(postgres, 1000, "id INTEGER, n INTEGER")
    drop_holder = """SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE '%pg_relation_size%' AND pid != pg_backend_pid()"""
    load(table(postgres).add_map(at_row(300, lambda: postgres.run("UPDATE t SET n = n + 1", drop_holder))))
    assert copied() == [(i, i + 1) for i in range(1000)]


SCRIPT = """
import os, signal, sys
import sql_source

SALT = sys.argv[2]
VARIABLES = dict(os.environ)  # a map that read one itself would count as another map in the next run

def step(row):
    print(row["id"], flush=True)
    if str(row["id"]) == VARIABLES.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {**row, "salt": SALT}

table = sql_source.sql_table(sys.argv[1], "t", incremental=sql_source.incremental("n")).add_map(step)
sql_source.pipeline("copy", dataset_name="data", progress=None).run(table)
"""


def run_script(db, salt="a", **variables):
    """Its exit code, and the ids that it read."""
    Path("load.py").write_text(SCRIPT)
    command = [sys.executable, "load.py", db.url, salt]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    return done.returncode, sorted(map(int, done.stdout.split()))


def test_a_killed_load_shows_nothing_and_then_resumes(postgres):
    numbers(postgres, 50)
    assert run_script(postgres, DIE_AT="35")[0] == -signal.SIGKILL
    assert "t" not in pipeline().state["tables"]
    with duckdb.connect("copy.duckdb") as copy:  # nothing was committed, so the dataset may not exist
        assert copy.sql("FROM duckdb_tables() WHERE table_name = 't'").fetchall() == []
    postgres.run("UPDATE t SET n = 1000000 WHERE id = 0", "UPDATE t SET n = 9000000 WHERE id = 49")
    assert run_script(postgres, SOURCES__SQL_DATABASE__PIECE_ROWS="") == (0, list(range(30, 50)))
    assert (ids(), kept_parts()) == (list(range(50)), [])
    assert pipeline().state["tables"]["t"]["mark"] == 49  # so the next run finds the update of row 0


def test_pieces_of_another_map_are_not_resumed(sqlite):
    numbers(sqlite, 50)
    run_script(sqlite, DIE_AT="35")
    assert run_script(sqlite, salt="b") == (0, list(range(50)))
    assert copied("DISTINCT salt") == [("b",)]


def test_a_run_that_overlaps_another_leaves_its_pieces_alone(sqlite):
    numbers(sqlite, 50)

    def overlap():
        before = {part: part.read_bytes() for part in kept_parts()}
        other = pipeline(destination=sql_source.destinations.duckdb("other.duckdb"))
        other.run(table(sqlite).add_map(lambda row: {"id": -row["id"]}))
        assert before and {part: part.read_bytes() for part in kept_parts()} == before

    load(table(sqlite).add_map(at_row(35, overlap)))
    assert ids() == list(range(50))
    assert query("SELECT count(*), min(id) FROM t", "other.duckdb") == [(50, -49)]


def test_a_dry_run_or_a_broken_map_leaves_no_pieces(sqlite):
    numbers(sqlite, 30)
    pipeline().run(table(sqlite), dry_run=True)
    assert kept_parts() == []
    with pytest.raises(sql_source.ConfigError, match="ZeroDivisionError"):
        load(table(sqlite).add_filter(lambda row: 1 / (25 - row["id"])))
    assert kept_parts() == []


def test_extract_in_pieces_then_load(sqlite):
    numbers(sqlite, 30)
    pipeline().extract(table(sqlite, "n"))
    pipeline().load()
    assert (ids(), kept_parts()) == (list(range(30)), [])


def test_an_empty_table_and_a_wrong_size(sqlite, monkeypatch):
    numbers(sqlite, 0)
    load(table(sqlite, "n"))
    assert copied("id, n") == []
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "0")
    with pytest.raises(sql_source.ConfigError, match="piece_rows must be 1 or more"):
        load(table(sqlite))
