"""One table on several workers gives the table and the verdicts of a single process."""

import logging
import multiprocessing
import os
import re
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

import sql_source
from sql_source import CheckFailed, ConfigError, SourceError
from sql_source.checks import ChunkEvaluator
from sql_source.sources.files import Folder
from tests.pipelines.copies import copied, load, pipeline, query
from tests.pipelines.gates import numbers
from tests.servers import PASSWORD

ROWS = 400


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",  # Dask serves its health check even with no dashboard
        "scheduler_kwargs": {"dashboard": False},
        "local_directory": str(tmp_path_factory.mktemp("dask")),
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=logging.INFO, **local) as workers,
        Client(workers, timeout=120) as client,
    ):
        yield client


def shared(db, name="t", **options):
    """A resource whose few rows are still worth sharing out."""
    return sql_source.sql_table(db.url, name, chunk_size=50, **options)


def checked(db, *steps):
    factor = 3
    resource = shared(db, incremental=sql_source.incremental("id"))
    for step in steps:
        resource.add_map(step)
    resource.add_map(lambda row: {**row, "Triple": row["n"] * factor})
    resource.add_filter(lambda row: row["id"] % 50)
    resource.expect_column_values_to_be_between("Triple", max_value=1100, on_fail="warn")
    resource.expect_column_values_to_not_be_in_set("n", [7, 399], on_fail="quarantine")
    resource.expect_column_values_to_be_unique("n")
    return resource.expect_column_mean_to_be_between("n", 100, 300)


def outcome(resource, executor=None):
    """All that a user can see of a fresh load."""
    info = load(resource, executor=executor, refresh="drop_data")
    verdicts = [result.to_json_dict() for result in info.validation.results]
    counts = (info.rows_read, info.rows_loaded, info.rows_quarantined, info.unfit_values, info.mark)
    return query("DESCRIBE t"), copied(), counts, verdicts


def leftovers():
    return list(Path().rglob("*.parquet"))


def test_threads(db, threads):
    numbers(db, ROWS)
    meeting = threading.Barrier(2)

    def meet(row):
        if row["id"] in (0, 60):  # in two pieces, so it passes only if they are read at once
            meeting.wait(120)
        return row

    assert outcome(checked(db, meet), threads) == outcome(checked(db))
    assert leftovers() == []


def test_processes_take_lambdas_and_run_the_row_checks(postgres, processes, monkeypatch):
    numbers(postgres, ROWS)
    alone = outcome(checked(postgres))
    evaluate = ChunkEvaluator.evaluate

    def evaluate_nothing_here(evaluator, chunk):
        assert evaluate(evaluator, chunk) is chunk.evaluation
        return chunk.evaluation

    monkeypatch.setattr(ChunkEvaluator, "evaluate", evaluate_nothing_here)
    assert outcome(checked(postgres), processes) == alone


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_workers_share_no_connection_with_us(mysql):
    numbers(mysql, ROWS)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as forked:
        assert outcome(checked(mysql), forked) == outcome(checked(mysql))


def test_dask_with_a_worker_killed_and_no_secret_in_its_logs(postgres, cluster, project):
    numbers(postgres, ROWS)
    fuse = project / "fuse"
    fuse.touch()

    def die_once(row):
        if row["id"] == 222 and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    assert outcome(checked(postgres, die_once), cluster.get_executor()) == outcome(checked(postgres))
    assert (fuse.exists(), leftovers()) == (False, [])
    with pytest.raises(ConfigError, match="ZeroDivisionError"):
        load(shared(postgres).add_filter(lambda row: 1 / row["n"]), executor=cluster.get_executor())
    tasks = cluster.run_on_scheduler(lambda dask_scheduler: repr(dask_scheduler.transition_log))
    logs = repr([tasks, cluster.get_scheduler_logs(), cluster.get_worker_logs(), cluster.get_events()])
    assert "read_piece-" in logs
    assert PASSWORD not in logs


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg"])
@pytest.mark.parametrize("key", [", PRIMARY KEY (id, n)", ""])
def test_postgres_workers_share_one_snapshot(postgres, threads, driver, key):
    numbers(postgres, ROWS, f"id INTEGER, n INTEGER{key}")
    postgres.run("ANALYZE t")
    postgres.url = postgres.url.replace("postgresql", f"postgresql+{driver}")

    def change_all(row):
        if row["id"] == 0:
            postgres.run("UPDATE t SET n = -n", "DELETE FROM t WHERE id > 300")
        return row

    load(shared(postgres).add_map(change_all), executor=threads)
    assert copied() == [(i, i) for i in range(ROWS)]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_max_connections_holds_across_processes_and_tables(postgres, processes, limit):
    numbers(postgres, 150)
    postgres.run("CREATE TABLE u AS TABLE t", "UPDATE u SET n = 1")
    url = postgres.engine.url

    def count_sessions(chunk):
        import sqlalchemy as sa

        ours = "application_name = 'sql-source' AND datname = current_database()"
        deadline = time.monotonic() + 5  # a session that has been closed takes a moment to go
        with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as admin:
            while (
                admin.exec_driver_sql(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}").scalar() > limit
            ):
                assert time.monotonic() < deadline
        return chunk

    source = sql_source.sql_database(postgres.url, chunk_size=40, backend="pyarrow", max_connections=limit)
    for resource in source.parallelize().resources.values():
        resource.add_map(count_sessions)
    info = pipeline().run(source, executor=processes)
    assert [table.rows_loaded for table in info.tables.values()] == [150, 150]


def test_a_type_that_proves_too_narrow_in_one_worker(sqlite, processes):
    numbers(sqlite, ROWS)
    sqlite.run("UPDATE t SET n = 2.5 WHERE id = 390", "UPDATE t SET n = 'none' WHERE id = 100")

    def resource():
        return shared(sqlite).add_map(lambda row: {**row, "seen": repr(row["n"])})

    assert outcome(resource(), processes) == outcome(resource())
    assert copied("n, seen")[1:4] == [(1, "1.0"), (2, "2.0"), (2.5, "2.5")]


def test_values_pass_through_parts_unchanged(postgres, threads):
    postgres.run(
        """CREATE TABLE t AS SELECT i AS id, round(i / 7.0, i / 100) AS exact, ARRAY[i, NULL] AS list,
            make_interval(months => i, secs => 0.000001) AS span, md5(i::text)::uuid AS uuid,
            CASE WHEN i = 9 THEN 'NaN' END::numeric(5, 2) AS unfit, jsonb_build_object('i', i) AS doc,
            '\\x00ff'::bytea AS bytes, TIME '01:02:03.000004' AS clock, 'infinity'::timestamptz AS never
        FROM generate_series(1, 400) i"""
    )
    loads = []
    for executor in (threads, None):
        info = load(shared(postgres), executor=executor)
        loads.append((info.unfit_values, query("DESCRIBE t"), copied("COLUMNS(*)::VARCHAR")))
    assert loads[0] == loads[1]


def test_a_failed_check_stops_the_read_and_loads_nothing(sqlite, threads):
    numbers(sqlite, 2000)
    seen = []
    resource = shared(sqlite).add_filter(lambda row: not seen.append(row))
    with pytest.raises(CheckFailed, match="nothing was loaded"):
        load(resource.expect_column_values_to_not_be_in_set("n", [200]), executor=threads)
    assert len(seen) < 1000
    assert (pipeline().state["tables"], leftovers()) == ({}, [])


def test_parts_travel_through_s3(sqlite, s3, monkeypatch, caplog):
    numbers(sqlite, ROWS)
    monkeypatch.setenv("SOURCES__SQL_DATABASE__SHARED_FOLDER", f"{s3}/parts")
    caplog.set_level(logging.INFO, "werkzeug")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # new, for the AWS variables
        assert outcome(checked(sqlite), pool) == outcome(checked(sqlite))
    assert re.search(r"GET /\S+/parts/\S+\.parquet", caplog.text)
    assert Folder(s3).files() == []


def test_another_destination_and_then_an_increment(sqlite, postgres, threads):
    numbers(sqlite, ROWS)
    copy = pipeline(destination=sql_source.destinations.postgres(postgres.url))
    resource = shared(sqlite, incremental=sql_source.incremental("n"))
    copy.run(resource, executor=threads)
    sqlite.run("UPDATE t SET n = 1000 + id WHERE id % 2 = 0")
    assert copy.run(resource, executor=threads).tables["t"].rows_loaded == ROWS / 2
    assert postgres.rows("SELECT * FROM data.t ORDER BY id") == sqlite.rows("SELECT * FROM t ORDER BY id")


def test_a_shared_folder_that_cannot_be_written(sqlite, threads, monkeypatch):
    numbers(sqlite, ROWS)
    monkeypatch.setenv("SOURCES__SQL_DATABASE__SHARED_FOLDER", "source.db/parts")
    with pytest.raises(
        sql_source.DestinationError, match=r"Could not write to source\.db/parts.*shared_folder"
    ):
        load(shared(sqlite), executor=threads)


def test_what_cannot_be_sent_to_a_process_is_refused(postgres, processes, threads):
    numbers(postgres, ROWS)
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be sent to another process.*ThreadPoolExecutor"):
        load(shared(postgres).add_filter(lambda row: lock), executor=processes)
    with_engine = sql_source.sql_table(postgres.engine, "t", chunk_size=50)
    with pytest.raises(ConfigError, match="Give the credentials as a URL"):
        load(with_engine, executor=processes)
    assert load(with_engine, executor=threads).rows_loaded == ROWS


def test_a_pool_that_loses_a_process_fails_the_table(sqlite):
    numbers(sqlite, ROWS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(SourceError, match="A worker stopped with BrokenProcessPool"):
            load(shared(sqlite).add_filter(lambda row: row["id"] < 300 or os._exit(1)), executor=pool)
        with pytest.raises(ConfigError, match="The executor takes no work"):
            load(shared(sqlite), executor=pool)
    assert pipeline().state["tables"] == {}
