"""Kill the loader at random moments while the source changes: nothing may be lost or repeated.

One session writes, back-dates and deletes rows. Another alters, reloads and locks the tables, and stalls the
loader's network.
Run it as `python -m tests.soak [ROUNDS] [postgres|mysql]`. It starts servers of its own.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import duckdb
import sqlalchemy as sa

from tests.proxy import proxied
from tests.servers import mysql_server, postgres_server

REPLACED_ROWS = 150_000  # several chunks, so that it is staged in the file
# It loads without end, and says when its imports are done, so that kills fall on real work.
LOADER = f"""
import itertools, logging, sys, sql_source as dlt
logging.disable(logging.WARNING)
source = dlt.sql_database(sys.argv[1], table_names=["merged", "appended", "replaced"])
source.merged.apply_hints(incremental=dlt.incremental("stamp"))
source.merged.expect_column_values_to_be_between("v", 0, on_fail="quarantine")
source.appended.apply_hints(incremental=dlt.incremental("stamp"))
pipeline = dlt.pipeline("soak", dataset_name="data", progress=None)
print(flush=True)
for _ in range(1) if "once" in sys.argv else itertools.count():
    assert pipeline.run(source).tables["replaced"].rows_read == {REPLACED_ROWS}
"""
SETTINGS = {"LOCK_TIMEOUT": "1", "READ_TIMEOUT": "3", "RETRIES": "20"}
TABLES = {
    "postgres": (
        "CREATE TABLE merged (id SERIAL PRIMARY KEY, stamp TIMESTAMPTZ DEFAULT now(), v INT)",
        "CREATE TABLE appended (stamp TIMESTAMPTZ DEFAULT date_trunc('second', now()), v INT)",
    ),
    "mysql": (
        "CREATE TABLE merged (id INT AUTO_INCREMENT PRIMARY KEY, stamp TIMESTAMP(6) DEFAULT now(6), v INT)",
        "CREATE TABLE appended (stamp TIMESTAMP DEFAULT now(), v INT)",
    ),
}
# Changes that no cursor sees.
UNSEEN = (
    "DELETE FROM merged WHERE id = {id}",
    "UPDATE merged SET v = abs(v) + 1 WHERE id = {id}",
    "UPDATE merged SET v = abs(v), stamp = '2020-01-01' WHERE id = {id}",
    "INSERT INTO merged (stamp, v) VALUES ('2020-01-01', {id} - 20)",
    "INSERT INTO appended (stamp, v) VALUES ('2020-01-01', {id})",
)
SHORT_WAIT = {"postgres": "SET lock_timeout = '1s'", "mysql": "SET lock_wait_timeout = 1"}
RETYPE = {"postgres": "ALTER TABLE {} ALTER {} TYPE {}", "mysql": "ALTER TABLE {} MODIFY {} {}"}
LOCK = {"postgres": "LOCK TABLE {}", "mysql": "LOCK TABLES {} WRITE, original READ"}
MICROSECONDS = {"postgres": "extract(epoch FROM stamp) * 1000000", "mysql": "unix_timestamp(stamp) * 1000000"}


def create(database):
    database.run(*TABLES[database.kind], "CREATE TABLE steps (n INT)")
    database.insert("steps", [(n,) for n in range(500)])
    database.run(
        "CREATE TABLE original AS SELECT a.n * 500 + b.n AS n, repeat('x', 64) AS filler "
        f"FROM steps a, steps b WHERE a.n < {REPLACED_ROWS // 500}",
        "CREATE TABLE replaced AS SELECT * FROM original",
    )


def write(database, stop, chance):
    """Commit changes out of the order in which they were stamped, and now and then alter their tables."""
    with database.engine.connect() as late, database.engine.connect() as prompt:
        while not stop.wait(0.01):
            for connection in (late, prompt):
                connection.exec_driver_sql(f"INSERT INTO merged (v) VALUES ({chance.randint(-1, 9)})")
                connection.exec_driver_sql(f"INSERT INTO appended (v) VALUES ({chance.randint(0, 2)})")
            prompt.commit()
            recent = [
                n for (n,) in prompt.exec_driver_sql("SELECT id FROM merged ORDER BY id DESC LIMIT 150")
            ]
            prompt.exec_driver_sql(
                "UPDATE merged SET v = abs(v) + 1, stamp = current_timestamp(6) "
                f"WHERE id = {chance.choice(recent)}"
            )
            if chance.random() < 0.3:
                prompt.exec_driver_sql(chance.choice(UNSEEN).format(id=chance.choice(recent)))
            prompt.commit()
            if chance.random() < 0.02:
                late.commit()
                disturb(database, chance, chance.choice(["merged", "appended"]), "v", ["alter", "lock", None])
        late.commit()


def migrate(database, stop, chance):
    while not stop.wait(chance.uniform(0, 2)):
        disturb(database, chance, "replaced", "n", ["alter", "reload", "lock"])


def disturb(database, chance, table, column, events):
    """Do to a table what a migration does. Like a careful one, it gives up if it cannot get its lock."""
    kind, event = database.kind, chance.choice(events)
    with database.engine.begin() as connection:
        connection.exec_driver_sql(SHORT_WAIT[kind])
        with suppress(sa.exc.OperationalError):
            if event == "alter":
                connection.exec_driver_sql(
                    RETYPE[kind].format(table, column, chance.choice(["INT", "BIGINT"]))
                )
            elif event:
                connection.exec_driver_sql(LOCK[kind].format(table))
            if event == "reload":
                connection.exec_driver_sql(f"TRUNCATE {table}")
                connection.exec_driver_sql(f"INSERT INTO {table} SELECT * FROM original")
            time.sleep(chance.uniform(0, 1.3) if event == "lock" else 0)


def check_whole(file):
    """What a reader finds just after a kill."""
    with duckdb.connect(file, read_only=True) as db:
        tables = {name for (name,) in db.execute("SELECT table_name FROM duckdb_tables()").fetchall()}
        if "replaced" in tables:
            assert (
                db.execute("SELECT count(*), count(DISTINCT n) FROM data.replaced").fetchone()
                == (REPLACED_ROWS,) * 2
            )
        if "merged" in tables:
            assert db.execute("SELECT count(*) = count(DISTINCT id) FROM data.merged").fetchone() == (True,)


def run_loader(proxy, folder, chance, *, is_killed, stalls):
    environment = os.environ | {f"SOURCES__SQL_DATABASE__{name}": value for name, value in SETTINGS.items()}
    proxy.stall_after, proxy.stalls = chance.randint(50_000, 5_000_000), int(stalls)
    command = [sys.executable, "-c", LOADER, proxy.url, "for ever" if is_killed else "once"]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as loader:
        loader.stdout.readline()
        if is_killed:
            time.sleep(chance.uniform(0, 1.5))
            loader.kill()
    proxy.drop_stalled()
    assert loader.returncode == (-signal.SIGKILL if is_killed else 0)


def soak(database, folder, rounds, seed=1):
    """Returns the number of rows that were compared at the end."""
    create(database)
    chance, stop, file = random.Random(seed), threading.Event(), folder / "soak.duckdb"
    with ThreadPoolExecutor(2) as threads, proxied(database.url) as proxy:
        sessions = [threads.submit(work, database, stop, random.Random(seed)) for work in (write, migrate)]
        try:
            for number in range(1, rounds + 1):
                is_killed = bool(number % 10) and number < rounds  # the others must get through a stall
                run_loader(
                    proxy, folder, chance, is_killed=is_killed, stalls=not is_killed or number % 3 == 0
                )
                if file.exists():
                    check_whole(file)
        finally:
            stop.set()
        for session in sessions:
            session.result()
        run_loader(proxy, folder, chance, is_killed=False, stalls=False)
    check_whole(file)
    compared = 0
    with duckdb.connect(file, read_only=True) as db:
        for table, source in (
            ("appended", "appended"),
            ("merged", "merged WHERE v >= 0"),
            ("merged__quarantine", "merged WHERE v < 0"),
        ):
            found = database.rows(f"SELECT {MICROSECONDS[database.kind]}, v FROM {source}")
            expected = Counter((int(stamp), v) for stamp, v in found)
            assert (
                Counter(db.execute(f"SELECT epoch_us(stamp), v FROM data.{table}").fetchall()) == expected
            ), table
            compared += expected.total()
        if db.execute("FROM duckdb_tables() WHERE table_name = 'merged__deleted'").fetchall():
            archived = db.execute("SELECT id FROM data.merged__deleted").fetchall()
            assert len(archived) == len(set(archived) - set(database.rows("SELECT id FROM merged")))
        assert db.execute("FROM duckdb_tables() WHERE table_name LIKE '%stage%'").fetchall() == []
    return compared


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    for name in sys.argv[2:] or ["postgres", "mysql"]:
        start = {"postgres": postgres_server, "mysql": mysql_server}[name]
        with start() as server, server.database() as source, tempfile.TemporaryDirectory() as scratch:
            print(f"{name}, {count} rounds: all {soak(source, Path(scratch), count):,} rows arrived once.")
