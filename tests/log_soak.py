"""Kill a loader that follows the server's log, while writers insert, update and delete.

Run it as `python -m tests.log_soak postgres|mysql [KILLS]`. It starts a server of its own.
"""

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

from tests.servers import BINARY_LOG, mysql_server, postgres_server

TABLES = {
    "plain": "CREATE TABLE plain (id INT PRIMARY KEY, tag VARCHAR(9) NOT NULL, v INT)",
    "paired": "CREATE TABLE paired (id INT, tag VARCHAR(9), v INT, PRIMARY KEY (tag, id))",
}
# It says when its imports are done, so that kills fall on real work.
LOADER = """
import itertools, logging, sys, sql_source as dlt
logging.disable(logging.WARNING)
source = dlt.sql_database(sys.argv[1], changes="log")
pipeline = dlt.pipeline("soak", dataset_name="data", progress=None)
print(flush=True)
for _ in range(1) if "once" in sys.argv else itertools.count():
    for table in pipeline.run(source).tables.values():
        print("compared" if "compared" in str(table.notes) else "loaded", flush=True)
"""


def write(database, stop, chance):
    """Keys come from a wide range, so that a later change seldom hides one that was missed."""
    with database.engine.connect() as connection:
        while not stop.wait(0.01):
            with suppress(sa.exc.DBAPIError):  # a key that is taken, or a deadlock
                for _ in range(chance.randint(1, 4)):
                    table, key, v = chance.choice([*TABLES]), chance.randrange(10**6), chance.randrange(10**6)
                    near = f"id BETWEEN {key} AND {key + 200}"
                    statements = (
                        *[f"INSERT INTO {table} VALUES ({key}, 'é{key % 7}', {v})"] * 3,
                        f"UPDATE {table} SET v = {v} WHERE {near}",
                        f"UPDATE {table} SET id = id + 1000 WHERE {near}",
                        f"DELETE FROM {table} WHERE {near}",
                    )
                    connection.exec_driver_sql(chance.choice(statements))
                    time.sleep(0.3 * (chance.random() < 0.01))
                if chance.random() < 0.9:
                    connection.commit()
            connection.rollback()


def run_loader(url, folder, lifetime=None):
    """Counts its loads, and apart from them its whole comparisons, which would hide a missed change."""
    command = [sys.executable, "-c", LOADER, url, "once" if lifetime is None else "for ever"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as loader:
        loader.stdout.readline()
        if lifetime is not None:
            time.sleep(lifetime)
            loader.kill()
        loads = Counter(loader.stdout.read().split())
    assert loader.returncode == (0 if lifetime is None else -signal.SIGKILL)
    return loads


def soak(database, folder, kills, seed=1):
    """Returns the number of rows at the end, and the loads of each kind."""
    database.run(*TABLES.values())
    for table in TABLES:
        database.insert(table, [(key, "first", 0) for key in range(0, 10**6, 500)])
    chance, stop = random.Random(seed), threading.Event()
    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(write, database, stop, random.Random(seed + each)) for each in range(3)]
        try:
            loads = sum(
                (run_loader(database.url, folder, chance.uniform(0, 2)) for _ in range(kills)), Counter()
            )
        finally:
            stop.set()
        for writer in writers:
            writer.result()
    loads += run_loader(database.url, folder)
    rows = 0
    with duckdb.connect(folder / "soak.duckdb", read_only=True) as db:
        for table in TABLES:
            expected = sorted(database.rows(f"SELECT id, tag, v FROM {table}"))
            assert sorted(db.execute(f"SELECT id, tag, v FROM data.{table}").fetchall()) == expected, table
            rows += len(expected)
    return rows, loads


if __name__ == "__main__":
    kind, count = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 100
    starting = postgres_server(wal_level="logical") if kind == "postgres" else mysql_server(**BINARY_LOG)
    with starting as server, tempfile.TemporaryDirectory() as scratch:
        server.admin.run("CREATE DATABASE soak")
        found, loads = soak(server.open("soak"), Path(scratch), count)
        if kind == "postgres":
            assert server.admin.rows("SELECT count(*) FROM pg_replication_slots") == [(1,)]
        print(f"{count} kills: all {found:,} rows are equal. {dict(loads)}.")
