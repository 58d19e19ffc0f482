"""No wait for a source is endless: not for a stalled network, nor for a lock, nor after a signal to stop."""

import signal
import subprocess
import sys
import time

import pytest

from sql_source import ConfigError, SourceError, sql_database, sql_table
from tests.pipelines.copies import load, pipeline, query
from tests.pipelines.gates import until
from tests.proxy import proxied
from tests.servers import PASSWORD

ROWS, MID_READ = 2_000, 100_000  # the second is in bytes
DRIVERS = ["postgresql+psycopg2", "postgresql+psycopg", "postgresql+pg8000", "mysql+pymysql"]
LIBRARY = "import sys, sql_source as s; s.pipeline('copy').run(s.sql_table(sys.argv[1], 't'))"
SCHEDULED = """
import sys, sql_source as s
from sql_source.cli import scheduled
sys.exit(scheduled(lambda: s.pipeline('copy').run(s.sql_table(sys.argv[1], 't')), []))
"""


@pytest.fixture
def configure(monkeypatch):
    def set_all(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"SOURCES__SQL_DATABASE__{name.upper()}", str(value))

    return set_all


def filled(db):
    db.run("CREATE TABLE t (id INT PRIMARY KEY, v TEXT)")
    db.insert("t", [(i, "x" * 100) for i in range(ROWS)])
    return db


@pytest.fixture(params=DRIVERS)
def proxy(request):
    db = filled(request.getfixturevalue("mysql" if "mysql" in request.param else "postgres"))
    with proxied(f"{request.param}://{db.url.partition('://')[2]}") as proxy:
        yield proxy


@pytest.mark.parametrize("stall_after", [0, MID_READ], ids=["handshake", "read"])
def test_a_stall_is_logged_and_ends_the_run(proxy, configure, caplog, stall_after):
    configure(read_timeout=0.8, retries=0)
    proxy.stall_after = stall_after
    with pytest.raises(SourceError, match=r"(no answer came for 0.8 s|timed out).*read_timeout") as raised:
        load(sql_table(proxy.url, "t", defer_table_reflect=True))
    assert "Waiting for source" in caplog.text
    assert PASSWORD not in f"{caplog.text} {raised.value}"


@pytest.mark.parametrize("stall_after", [0, MID_READ], ids=["handshake", "read"])
def test_a_stall_that_passes_loses_no_row(postgres, configure, stall_after):
    configure(read_timeout=0.8, max_connections=1)
    with proxied(filled(postgres).url) as proxy:
        proxy.stall_after, proxy.stalls = stall_after, 1
        assert load(sql_table(proxy.url, "t", defer_table_reflect=True)).rows_loaded == ROWS
        assert proxy.has_stalled.is_set()
        postgres.run("SET lock_timeout = '5s'", "ALTER TABLE t ADD w INT")  # the stalled read holds no lock


def test_only_one_table_spends_its_retries_on_a_silent_server(postgres, configure, caplog):
    configure(read_timeout=0.3, retries=2)
    with proxied(postgres.url) as proxy, pytest.raises(SourceError, match="no answer came"):
        proxy.stall_after = 0
        pipeline().run(sql_database(proxy.url, table_names=["a", "b", "c"], defer_table_reflect=True))
    assert caplog.text.count("Trying again") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, progress shows only with each block")
def test_a_slow_network_is_no_stall(proxy, configure):
    configure(read_timeout=0.8, retries=0)
    proxy.pause = 0.007
    assert load(sql_table(proxy.url, "t")).rows_loaded == ROWS


@pytest.mark.parametrize("fast_reader", [True, False])
def test_a_slow_map_is_no_stall_and_holds_no_lock(postgres, configure, fast_reader):
    configure(read_timeout=0.8, retries=0, fast_reader=fast_reader)
    filled(postgres).run(
        f"ALTER DATABASE {postgres.engine.url.database} SET idle_in_transaction_session_timeout = 1000"
    )

    def slow(rows):
        postgres.run("SET lock_timeout = '1s'", "ALTER TABLE t ADD w INT")
        time.sleep(1.3)
        return rows

    assert load(sql_table(postgres.url, "t", backend="pyarrow").add_map(slow)).rows_loaded == ROWS


@pytest.mark.parametrize("whose", ["ours", "the server's"])
def test_a_lock_is_waited_for_and_then_given_up_on(postgres, configure, caplog, whose):
    load(sql_table(filled(postgres).url, "t"))
    configure(retries=1, lock_timeout=0.6 if whose == "ours" else 600)
    if whose != "ours":
        postgres.run(f"ALTER DATABASE {postgres.engine.url.database} SET lock_timeout = 100")
    with postgres.engine.begin() as rival, pytest.raises(SourceError, match=r"holds a lock.*2 attempts"):
        rival.exec_driver_sql("TRUNCATE t")
        load(sql_table(postgres.url, "t"))
    assert "Trying again (1 of 1)" in caplog.text
    assert query("SELECT count(*) FROM t") == [(ROWS,)]


@pytest.mark.parametrize("seconds", [0, -1, "nan", "inf", "soon"])
def test_a_time_out_must_be_a_time(sqlite, configure, seconds):
    configure(read_timeout=seconds)
    with pytest.raises(ConfigError, match="read_timeout"):
        sql_table(sqlite.url, "t")


def stopped(script, url, is_waiting, number):
    """The exit code of a load that is sent a signal while it waits."""
    with subprocess.Popen(
        [sys.executable, "-c", script, url],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            until(is_waiting)
            run.send_signal(number)
            return run.wait(5)
        finally:
            run.kill()


STOPS = [(SCHEDULED, signal.SIGTERM, 143), (SCHEDULED, signal.SIGINT, 130), (LIBRARY, signal.SIGINT, -2)]
each_stop = pytest.mark.parametrize(("script", "number", "code"), STOPS, ids=["term", "int", "library"])


@each_stop
@pytest.mark.parametrize("stall_after", [0, MID_READ], ids=["handshake", "read"])
def test_a_signal_ends_a_stall(postgres, script, number, code, stall_after):
    with proxied(filled(postgres).url) as proxy:
        proxy.stall_after = stall_after
        assert stopped(script, proxy.url, proxy.has_stalled.is_set, number) == code


@each_stop
def test_a_signal_ends_a_wait_for_a_lock_on_the_server_too(postgres, script, number, code):
    def waiters():
        return postgres.rows("SELECT 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")

    with filled(postgres).engine.begin() as rival:
        rival.exec_driver_sql("LOCK TABLE t")
        assert stopped(script, postgres.url, waiters, number) == code
        began = time.monotonic()
        until(lambda: not waiters())
        assert time.monotonic() - began < 10
