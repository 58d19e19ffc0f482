"""A SQLite file that its application is using, or that needs what only the application has."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from sql_source import SourceError, incremental, sql_table
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Blocked, Changed, Database, Interrupted
from sql_source.sources.sql.dialects.base import Timeouts
from sql_source.sources.sql.reader import Reader
from tests.sources.copies import ask, column_types, copied, load, rows

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) SELECT i FROM n"


def application(file="source.db"):
    """A connection that fails at once if anything is in its way."""
    return closing(sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False))


def reflected(url, **options):
    database = Database.of(url, **options)
    return Reader(database), catalog.select_table(database, catalog.reflect(database, None, ["t"])["t"])


def values(reader, selection):
    return [value for chunk in reader.chunks(selection) for value in chunk.data.column(0).to_pylist()]


def unfit():
    return ask("SELECT column_name, value FROM _sql_source_unfit ORDER BY ALL")[0]


@pytest.mark.parametrize("shape", ["small", "most of the file", "part of the file", "view", "blob", "engine"])
def test_the_application_writes_while_we_map_and_we_keep_one_snapshot(sqlite, reader, shape):
    count = 10 if shape == "small" else 9000
    sqlite.run(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, note {'BLOB' if shape == 'blob' else 'TEXT'})",
        f"INSERT INTO t SELECT i, 0, printf('%.*c', 40, 'x') FROM ({COUNT.format(count)})",
        "CREATE VIEW v AS SELECT * FROM t",
        f"CREATE TABLE other AS SELECT zeroblob({5_000_000 if shape == 'part of the file' else 1})",
    )

    def write(row):
        if row["id"] in (1, count):
            with application() as db:
                db.execute("UPDATE t SET n = n + 1")
        return row

    credentials = sa.create_engine(sqlite.url) if shape == "engine" else sqlite.url
    name = "v" if shape == "view" else "t"
    load(sql_table(credentials, name).add_map(write))
    assert ask(f"SELECT count(DISTINCT id), count(*), max(n) FROM {name}") == [[(count, count, 0)]]
    assert sqlite.rows("SELECT DISTINCT n FROM t") == [(2,)]
    if shape == "engine":
        with credentials.connect() as connection:
            assert connection.exec_driver_sql("SELECT name FROM sqlite_temp_master").all() == []
        credentials.dispose()


def test_a_read_needs_nothing_of_the_file_after_its_first_chunk(sqlite):
    sqlite.run(f"CREATE TABLE t AS SELECT i + 0 AS id FROM ({COUNT.format(400_000)})")
    reader, table = reflected(sqlite.url)
    table = table.retyped({"id": "BIGINT"})
    for selection in (table, table.where(table.column("id") > 0)):
        chunks = reader.chunks(selection)
        first = next(chunks)
        with application() as db:
            db.execute("BEGIN EXCLUSIVE")
            assert sum(chunk.rows_read for chunk in [first, *chunks]) == 400_000


def test_an_engine_that_can_make_no_copy_still_reads(sqlite, caplog):
    sqlite.run("CREATE TABLE t (a BLOB)", "INSERT INTO t VALUES (x'01')")
    engine = sa.create_engine(sqlite.url, poolclass=sa.NullPool)
    sa.event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA query_only = ON"))
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    assert values(*reflected(engine)) == [b"\x01"]
    assert "put the database in WAL mode" in caplog.text


def test_a_locked_file_is_awaited_for_lock_timeout(sqlite):
    sqlite.run("CREATE TABLE t (a INTEGER)", "INSERT INTO t VALUES (1)")
    hasty, table = reflected(sqlite.url, timeouts=Timeouts(lock=0.3))
    with application() as db:
        db.execute("BEGIN EXCLUSIVE")
        started = time.monotonic()
        with pytest.raises(Blocked, match=r"database is locked.*raise lock_timeout"):
            values(hasty, table)
        assert 0.3 <= time.monotonic() - started < 5
        db.execute("INSERT INTO t VALUES (2)")
        committing = threading.Timer(0.5, db.commit)
        committing.start()
        assert values(Reader(Database.of(sqlite.url)), table) == [1, 2]
        committing.join()


@pytest.mark.parametrize(
    "change",
    [
        ["ALTER TABLE t RENAME b TO c"],
        ["ALTER TABLE t DROP b"],
        ["DROP TABLE t", "CREATE TABLE t (a TEXT, b TEXT)"],
        ["DROP TABLE t", "CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT)"],
    ],
)
def test_a_table_that_changed_after_reflection_is_not_read_as_it_was(sqlite, change):
    sqlite.run("CREATE TABLE t (a INTEGER, b TEXT)")
    reader, table = reflected(sqlite.url)
    sqlite.run(*change)
    with pytest.raises(Changed, match="its columns changed"):
        values(reader, table)


def test_a_run_reflects_a_changed_table_again(sqlite):
    sqlite.run("CREATE TABLE t (a INTEGER)", "INSERT INTO t VALUES (1)")

    def migrate(table):
        if "b" not in table.c:
            sqlite.run("DROP TABLE t", "CREATE TABLE t (a TEXT, b INTEGER)", "INSERT INTO t VALUES ('x', 2)")

    assert copied(sqlite.url, table_adapter_callback=migrate, defer_table_reflect=True) == [("x", 2)]


def register(db, _=None):
    db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    db.create_function("double", 1, lambda n: 2 * n, deterministic=True)


@pytest.mark.parametrize("count", [3, 5000])
@pytest.mark.parametrize("ending", ["", "WITHOUT ROWID"])
def test_a_column_with_the_applications_collation_loads(sqlite, reader, ending, count):
    with application() as db:
        register(db)
        db.execute(f"CREATE TABLE t (name TEXT COLLATE backwards PRIMARY KEY, n INTEGER) {ending}")
        db.execute(f"INSERT INTO t SELECT 'n' || i, i FROM ({COUNT.format(count)})")
        db.execute("CREATE VIEW v AS SELECT * FROM t")
    expected = sorted((f"n{n}", n) for n in range(1, count + 1))
    assert copied(sqlite.url, incremental=incremental("n")) == copied(sqlite.url, "v") == expected
    assert copied(sqlite.url, write_disposition="replace") == expected


@pytest.mark.parametrize(
    ("table", "options", "missing"),
    [
        ("sorted", {}, "collation sequence: backwards"),
        ("t", {"incremental": incremental("name", "b")}, "collation sequence: backwards"),
        ("doubled", {}, "function: double"),
        ("generated", {}, "function: double"),
    ],
)
def test_what_needs_the_applications_code_is_refused_until_an_engine_has_it(sqlite, table, options, missing):
    with application() as db:
        register(db)
        db.executescript("""
            CREATE TABLE t (name TEXT COLLATE backwards UNIQUE, n INTEGER);
            INSERT INTO t VALUES ('a', 1), ('b', 2);
            CREATE VIEW sorted AS SELECT name FROM t ORDER BY +name;
            CREATE VIEW doubled AS SELECT double(n) AS n FROM t;
            CREATE TABLE generated (n INTEGER, twice INTEGER AS (double(n)));
            INSERT INTO generated VALUES (1), (2);
        """)
    with pytest.raises(SourceError, match=f"{missing}.*Engine whose connections register it"):
        copied(sqlite.url, table, **options)
    assert copied(sqlite.url, "generated", excluded_columns=["twice"]) == [(1,), (2,)]
    engine = sa.create_engine(sqlite.url, poolclass=sa.NullPool)
    sa.event.listen(engine, "connect", register)
    assert len(copied(engine, table, **options)) == 2


def test_virtual_tables(sqlite, reader):
    sqlite.run(
        "CREATE VIRTUAL TABLE t USING fts5(body)",
        "INSERT INTO t VALUES ('words')",
        "PRAGMA writable_schema = ON",
        "INSERT INTO sqlite_master VALUES ('table', 'u', 'u', 0, 'CREATE VIRTUAL TABLE u USING encoding(a)')",
    )
    assert copied(sqlite.url) == [("words",)]
    with pytest.raises(SourceError, match=r"no such module: encoding\. Only the database's own application"):
        copied(sqlite.url, "u")


def test_advice_goes_by_the_code_and_not_by_a_name_in_the_message(sqlite):
    sqlite.run('CREATE VIEW t AS SELECT * FROM "password is locked"')
    with pytest.raises(SourceError, match=r"no such table: main.password is locked\.$"):
        copied(sqlite.url)


@pytest.fixture
def folder():
    """Unlike pytest's own folders, any user can reach it."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def read_only(folder):
    is_root = os.geteuid() == 0  # whom no permission stops
    folder.chmod(0o555)
    if is_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        folder.chmod(0o755)


@pytest.mark.parametrize("files", [["source.db"], ["source.db", "source.db-wal"]])
def test_a_wal_file_in_a_read_only_folder(folder, files):
    with application() as db:
        db.executescript("""
            PRAGMA journal_mode = WAL; CREATE TABLE t (a INTEGER); INSERT INTO t VALUES (1);
            PRAGMA wal_checkpoint(TRUNCATE); INSERT INTO t VALUES (2);
        """)
        assert values(*reflected("sqlite:///source.db")) == [1, 2]
        for file in files:
            shutil.copy(file, folder)
    with read_only(folder):
        reader, table = reflected(f"sqlite:///{folder}/source.db")
        assert values(reader, table) == [1, 2][: len(files)]
    assert sorted(file.name for file in folder.iterdir()) == files

    # Such a read takes no lock, so it must notice a writer that has more rights.
    with application(folder / "source.db") as db:
        db.execute("UPDATE t SET a = 7")
    with read_only(folder):
        with pytest.raises(Interrupted, match="written to"):
            values(reader, table)
        assert values(reader, table) == [7] * len(files)


def test_a_view_over_an_untyped_column(sqlite, reader):
    sqlite.run(
        "CREATE TABLE t (a, b BLOB, c TEXT)",
        "INSERT INTO t VALUES (7, x'ff', 'x')",
        "CREATE VIEW v AS SELECT a, b, a + 1 AS d FROM t",
    )
    assert copied(sqlite.url, "v") == [(7, b"\xff", 8)]
    assert column_types("v") == {"a": "BIGINT", "b": "BLOB", "d": "BIGINT"}


@pytest.mark.parametrize("declared", ["TEXT", "", "INTEGER", "REAL", "DECIMAL(9,2)", "DATETIME", "JSON"])
def test_invalid_utf8_is_unfit_in_any_column(sqlite, reader, declared):
    sqlite.run(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, a {declared})",
        "INSERT INTO t VALUES (1, CAST(x'3081' AS TEXT))",
    )
    cursor = incremental("a", "2024-01-01") if declared == "DATETIME" else None
    assert copied(sqlite.url, incremental=cursor) == [(1, None)]
    assert unfit() == [("a", r"0\x81")]


@pytest.mark.parametrize("encoding", ["UTF-16le", "UTF-16be"])
def test_invalid_utf16_is_unfit(sqlite, encoding):
    texts = ["", "é😀\uffff", "\ud83dA", "A\udc00"]
    stored = (f"(CAST(x'{text.encode(encoding, 'surrogatepass').hex()}' AS TEXT))" for text in texts)
    sqlite.run(
        f"PRAGMA encoding = '{encoding}'",
        "CREATE TABLE t (a TEXT)",
        *(f"INSERT INTO t VALUES {s}" for s in stored),
    )
    load(sql_table(sqlite.url, "t"))
    assert rows("t") == [("",), ("é😀\uffff",), (None,), (None,)]
    assert unfit() == [("a", r"A\xed\xb0\x80"), ("a", r"\xed\xa0\xbdA")]
