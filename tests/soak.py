"""Kill the loader at random moments while a writer changes the source: nothing may be lost or repeated.

Run it as `python -m tests.soak [ROUNDS]`. It starts a PostgreSQL server of its own.
"""

import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import duckdb

from tests.servers import postgres_server

# It loads without end, and says when its imports are done, so that kills fall on real work.
LOADER = """
import sys, sql_source as dlt
source = dlt.sql_database(sys.argv[1])
source.merged.apply_hints(incremental=dlt.incremental("stamp"))
source.merged.expect_column_values_to_be_between("v", 0, on_fail="quarantine")
source.appended.apply_hints(incremental=dlt.incremental("stamp"))
pipeline = dlt.pipeline("soak", dataset_name="data", progress=None)
print(flush=True)
pipeline.run(source)
while len(sys.argv) == 2:
    pipeline.run(source)
"""
REPLACED_ROWS = 150_000  # several chunks, so that it is staged in the file
TABLES = (
    "CREATE TABLE merged (id SERIAL PRIMARY KEY, stamp TIMESTAMPTZ DEFAULT now(), v INT)",
    "CREATE TABLE appended (stamp TIMESTAMPTZ DEFAULT date_trunc('second', now()), v INT)",
    f"CREATE TABLE replaced AS SELECT n, repeat(md5(n::text), 2) FROM generate_series(1, {REPLACED_ROWS}) n",
)


def write(database, stop, chance):
    """Commit changes out of the order in which they were stamped."""
    with database.engine.connect() as late, database.engine.connect() as prompt:
        while not stop.wait(0.01):
            for connection in (late, prompt):
                connection.exec_driver_sql(f"INSERT INTO merged (v) VALUES ({chance.randint(-1, 9)})")
                connection.exec_driver_sql(f"INSERT INTO appended (v) VALUES ({chance.randint(0, 2)})")
            recent = f"(SELECT max(id) FROM merged) - {chance.randint(0, 300)}"
            prompt.exec_driver_sql(f"UPDATE merged SET v = abs(v) + 1, stamp = now() WHERE id = {recent}")
            prompt.commit()
            if chance.random() < 0.02:
                late.commit()
        late.commit()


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


def soak(database, folder, rounds, seed=1):
    """Returns the number of rows that were compared at the end."""
    database.run(*TABLES)
    chance, stop, file = random.Random(seed), threading.Event(), folder / "soak.duckdb"
    writer = threading.Thread(target=write, args=(database, stop, random.Random(seed)))
    command = [sys.executable, "-c", LOADER, database.url]
    writer.start()
    try:
        for _ in range(rounds):
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as loader:
                loader.stdout.readline()
                time.sleep(chance.uniform(0, 1.5))
                loader.kill()
            assert loader.returncode == -signal.SIGKILL
            if file.exists():
                check_whole(file)
    finally:
        stop.set()
        writer.join()
    subprocess.run([*command, "once"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    check_whole(file)
    columns = "(extract(epoch FROM stamp) * 1000000)::BIGINT, v"
    compared = 0
    with duckdb.connect(file, read_only=True) as db:
        for table, source in (
            ("appended", "appended"),
            ("merged", "merged WHERE v >= 0"),
            ("merged__quarantine", "merged WHERE v < 0"),
        ):
            expected = Counter(database.rows(f"SELECT {columns} FROM {source}"))
            assert (
                Counter(db.execute(f"SELECT epoch_us(stamp), v FROM data.{table}").fetchall()) == expected
            ), table
            compared += expected.total()
        assert db.execute("FROM duckdb_tables() WHERE table_name LIKE '%stage%'").fetchall() == []
    return compared


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 200
    with postgres_server() as server, server.database() as source, tempfile.TemporaryDirectory() as scratch:
        print(f"{kills} kills: all {soak(source, Path(scratch), kills):,} rows arrived exactly once.")
