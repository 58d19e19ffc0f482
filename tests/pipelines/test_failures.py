"""Whatever goes wrong, the old table and state stand, and the next run completes."""

import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import sql_source
from sql_source import DestinationError, SourceError
from sql_source.destinations.duck.store import DuckDbStore
from tests.pipelines.copies import ids, load, pipeline, query, table
from tests.soak import soak

RUN = """
import sys, time, sql_source as dlt
resource = dlt.sql_table(sys.argv[1], "t", write_disposition=sys.argv[2], incremental=dlt.incremental("id"))
if sys.argv[3:]:
    # Short sleeps, since Python misses a signal that comes just before one.
    wait = lambda: print(flush=True) or any(map(time.sleep, [0.1] * 600))
    resource.add_filter(lambda row: row["id"] < 20000 or wait())
dlt.pipeline("copy", dataset_name="data", progress=None).run(resource)
"""
HOLD = "import duckdb, sys; db = duckdb.connect('copy.duckdb'); print(flush=True); sys.stdin.read()"


@pytest.fixture
def grown(postgres):
    """One row has been loaded, and several chunks of rows have come since."""
    postgres.run("CREATE TABLE t AS SELECT 0 AS id, '' AS v")
    load(table(postgres))
    postgres.run("INSERT INTO t SELECT n, repeat(md5(n::text), 8) FROM generate_series(1, 99999) n")
    return postgres


def assert_recovers(source):
    assert ids() == [0]
    assert load(table(source)).rows_loaded == 100_000
    assert query("FROM duckdb_tables() WHERE table_name LIKE '%stage%'") == []


@contextmanager
def python(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", *arguments], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_reader_that_fails_mid_stream(grown, parallel):
    broken = sql_source.sql_table(grown.url, "t", query="SELECT id, v, 1 / (90000 - id) AS x FROM t")
    with pytest.raises(SourceError, match="division by zero"):
        load(broken.parallelize() if parallel else broken, source_moved=True)
    assert_recovers(grown)


def test_a_full_disk(grown):
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))

    with python(RUN, grown.url, "replace", preexec_fn=fill_up) as run:
        assert "DestinationError: t: Could not write" in run.communicate()[1]
    assert_recovers(grown)


def test_a_disk_that_fills_in_a_checkpoint_is_named_as_the_cause(sqlite):
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    sqlite.run(*(f"CREATE TABLE t{n} AS SELECT hex(randomblob(500)) AS v" for n in range(110)))
    script = "import sys, sql_source as dlt; dlt.pipeline('copy').run(dlt.sql_database(sys.argv[1]))"
    with python(script, sqlite.url, preexec_fn=fill_up) as run:
        said = run.communicate()[1]
    assert "checkpoint" in said and "File too large. Free some disk space" in said


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal(grown, sent):
    def heed_interrupts():
        signal.signal(
            signal.SIGINT, signal.SIG_DFL
        )  # a shell turns them off for what it runs in the background

    with python(RUN, grown.url, "replace", "pause", preexec_fn=heed_interrupts) as run:
        run.stdout.readline()
        run.send_signal(sent)
        assert run.wait(30) == -sent
    assert_recovers(grown)


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_few_rounds_of_the_soak(request, project, kind):
    assert soak(request.getfixturevalue(kind), project, rounds=4) > 0


def test_overlapping_processes_repeat_nothing(grown):
    with python(RUN, grown.url, "append") as first, python(RUN, grown.url, "append") as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert ids() == list(range(100_000))


def test_overlapping_threads_repeat_nothing(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1)")
    threads = [threading.Thread(target=load, args=[table(sqlite, "id")]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (ids(), query("SELECT count(*) FROM _sql_source_loads")) == ([1], [(3,)])


def test_a_commit_on_a_state_that_has_moved_reads_again(sqlite, monkeypatch):
    sqlite.run("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1)")
    load(table(sqlite, "id"))
    sqlite.run("INSERT INTO t VALUES (2)")
    commit = DuckDbStore.commit

    def after_a_rival(store, writes, guard):
        monkeypatch.setattr(DuckDbStore, "commit", commit)
        load(table(sqlite, "id"))
        commit(store, writes, guard)

    monkeypatch.setattr(DuckDbStore, "commit", after_a_rival)
    info = pipeline().run([table(sqlite, "id"), table(sqlite, "id").with_name("new")])
    assert (info.tables["t"].rows_loaded, ids(), ids("new")) == (0, [1, 2], [1, 2])


def test_a_check_that_a_rival_made_fail_is_judged_again(sqlite):
    rivals = []

    def let_a_rival_run(chunk, state):
        return not rivals or rivals.pop()().status == "loaded"

    def run():
        return load(table(sqlite, "id").add_check(let_a_rival_run).expect_column_values_to_be_unique("id"))

    sqlite.run("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1)")
    run()
    sqlite.run("INSERT INTO t VALUES (2)")
    rivals.append(run)
    assert (run().status, ids()) == ("loaded", [1, 2])


@pytest.mark.parametrize("spelling", ["parent", "PARENT"])
def test_a_child_does_not_load_without_the_parent_rows_that_its_check_found(sqlite, monkeypatch, spelling):
    def run():
        tables = sql_source.sql_database(sqlite.url)
        tables.child.expect_column_values_to_exist_in("parent_id", spelling, "id")
        pipeline().run(tables)

    def refuse_parent(store, writes, guard):
        if any(write.table.name == "parent" for write in writes):
            raise DestinationError("The parent is refused.")
        commit(store, writes, guard)

    sqlite.run("CREATE TABLE child AS SELECT 1 AS parent_id", "CREATE TABLE parent AS SELECT 1 AS id")
    run()
    sqlite.run("INSERT INTO parent VALUES (2)", "INSERT INTO child VALUES (2)")
    commit = DuckDbStore.commit
    with monkeypatch.context() as patch:
        patch.setattr(DuckDbStore, "commit", refuse_parent)
        patch.setattr("sql_source.pipelines.committer._BATCH_SECONDS", 600)
        with pytest.raises(DestinationError, match="child: Its checks need the new rows of parent"):
            run()
    assert query("SELECT parent_id FROM data.child") == [(1,)]
    run()
    assert query("SELECT parent_id FROM data.child ORDER BY 1") == [(1,), (2,)]


def test_a_locked_file_is_named_after_a_bounded_wait(grown):
    impatient = pipeline(destination=sql_source.destinations.duckdb(lock_timeout=0.3))
    with python(HOLD) as holder:
        holder.stdout.readline()
        with pytest.raises(DestinationError, match=r"copy\.duckdb is locked.*publish=") as failure:
            impatient.run(table(grown))
    assert not failure.value.info.success
    assert_recovers(grown)


def test_the_file_is_released_after_a_failure(grown):
    with pytest.raises(sql_source.CheckFailed) as kept_alive:
        load(table(grown).expect_column_values_to_be_null("id"))
    with python(HOLD) as holder:
        assert holder.stdout.readline() == "\n", kept_alive


def test_a_file_that_is_not_duckdb_is_left_alone(sqlite, project):
    sqlite.run("CREATE TABLE t (id INTEGER)")
    (project / "copy.duckdb").write_text("notes")
    with pytest.raises(DestinationError, match="cannot be opened"):
        load(table(sqlite))
    assert (project / "copy.duckdb").read_text() == "notes"


def test_large_values_are_read_once_under_a_small_memory_limit(postgres, monkeypatch):
    monkeypatch.setenv("LOAD__MEMORY_MB", "16")
    postgres.run("CREATE TABLE t AS SELECT id, repeat(md5(id::text), 32768) FROM generate_series(1, 40) id")
    seen = []
    load(table(postgres).add_filter(lambda row: seen.append(row["id"]) or True))
    assert seen == ids() == list(range(1, 41))


def test_rows_that_need_more_memory_get_it(grown, monkeypatch):
    monkeypatch.setenv("LOAD__MEMORY_MB", "2")
    assert_recovers(grown)
