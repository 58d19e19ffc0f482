"""DAGs run by a real Airflow: its scheduler, its API server, and a process for each task.

Airflow has an environment of its own. scripts/test-airflow makes it, and names it in AIRFLOW_VENV.
"""

import json
import os
import signal
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import sqlalchemy as sa

from tests.databases import Database
from tests.pipelines.copies import query
from tests.servers import PASSWORD, free_port, mysql_server

ROOT = Path(__file__).parent.parent
PROGRAM = Path(os.environ.get("AIRFLOW_VENV", "")).resolve() / "bin" / "airflow"
ORDERS = [
    (1, "2023-12-31 23:59:59"),
    (2, "2024-01-01 00:00"),
    (3, "2024-01-02 00:00"),
    (4, "2024-01-03 00:00"),
]
LOAD = """
import sql_source
from sql_source.airflow import connection

sql_source.pipeline("copy", dataset_name="data").run(sql_source.sql_table(connection("shop"), "t"))
"""

pytestmark = pytest.mark.skipif(
    "AIRFLOW_VENV" not in os.environ, reason="Run these with scripts/test-airflow"
)


class Airflow:
    def __init__(self, home, url):
        self.home, self.port = home, free_port()
        self.environment = {
            "PATH": f"{PROGRAM.parent}:{os.defpath}",
            "PYTHONPATH": str(ROOT),
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "tests" / "airflow_dags"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
            "AIRFLOW__CORE__PARALLELISM": "3",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # the default asks DNS
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{self.port}/execution/",
            "AIRFLOW__API_AUTH__JWT_SECRET": "0123456789abcdef" * 4,
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            "AIRFLOW_CONN_SHOP": url.replace("postgresql", "postgres") + "?sslmode=disable&cursor=dictcursor",
            "AIRFLOW_VAR_SHOP_URL": url,
            "DLT_PROJECT_DIR": str(home),
            "SHOP_URL": url,
        }

    def run(self, *arguments):
        done = subprocess.run([PROGRAM, *arguments], env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    @contextmanager
    def serving(self, *arguments):
        with (self.home / f"{arguments[0]}.log").open("w") as log:
            options = {"env": self.environment, "stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen([PROGRAM, *arguments], **options)
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def answers(self):
        with suppress(OSError):
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}/execution/health").close()
            return True

    def rows(self, sql):
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as db:
            return db.execute(sql).fetchall()

    def wait(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert time.monotonic() < deadline, self.logs()[-8000:]
            time.sleep(0.3)

    def tasks(self, dag, runs=1):
        """Each task's id, state and number of tries, once the DAG's runs have ended."""
        ended = f"SELECT 1 FROM dag_run WHERE dag_id = '{dag}' AND state IN ('success', 'failed')"
        self.wait(lambda: len(self.rows(ended)) == runs)
        return self.rows(
            f"SELECT task_id, state, max(try_number) FROM task_instance WHERE dag_id = '{dag}' "
            "GROUP BY run_id, task_id ORDER BY run_id, task_id"
        )

    def ids(self, dag, table="orders"):
        return [row[0] for row in query(f"SELECT id FROM {table} ORDER BY id", self.home / f"{dag}.duckdb")]

    def upstream(self, dag):
        ((text,),) = self.rows(f"SELECT data FROM serialized_dag WHERE dag_id = '{dag}'")
        tasks = [task["__var"] for task in json.loads(text)["dag"]["tasks"]]
        return {
            task["task_id"]: [
                t["task_id"] for t in tasks if task["task_id"] in t.get("downstream_task_ids", ())
            ]
            for task in tasks
        }

    def logs(self):
        return "".join(file.read_text() for file in sorted(self.home.rglob("*.log")))


@pytest.fixture(scope="module")
def airflow(shared_postgres, tmp_path_factory):
    with shared_postgres.database() as db, ExitStack() as services:
        db.run("CREATE TABLE customers AS SELECT 1 AS id", "CREATE TABLE orders (id integer, at timestamp)")
        db.insert("orders", ORDERS)
        airflow = Airflow(tmp_path_factory.mktemp("airflow"), db.url)
        airflow.run("db", "migrate")
        address = ("--host", "127.0.0.1", "--port", str(airflow.port))
        services.enter_context(airflow.serving("api-server", "--apps", "execution", *address))
        airflow.run("dags", "reserialize")
        assert airflow.rows("SELECT stacktrace FROM import_error") == []
        airflow.wait(airflow.answers)
        services.enter_context(airflow.serving("scheduler", "--skip-serve-logs"))
        yield airflow


def test_parsing_opens_no_connection_and_orders_the_tasks(airflow):
    assert airflow.upstream("checked") == {"shop.customers": [], "shop.orders": ["shop.customers"]}
    assert airflow.upstream("shapes") == {
        "shop.notes": [],
        "shop.orders": [],
        "shop.order_lines": ["shop.orders"],
    }


def test_parallel_tasks_take_turns_on_one_file_with_credentials_from_a_connection(airflow):
    assert airflow.tasks("parallel") == [("shop.customers", "success", 1), ("shop.orders", "success", 1)]
    assert (airflow.ids("parallel", "customers"), airflow.ids("parallel")) == ([1], [1, 2, 3, 4])
    assert PASSWORD not in airflow.logs()


def test_each_run_loads_its_interval_and_a_retried_or_cleared_task_repeats_no_row(airflow):
    assert airflow.tasks("daily", runs=2) == [("shop.daily", "success", 2), ("shop.daily", "success", 1)]
    assert airflow.ids("daily") == [2, 3]
    airflow.run("tasks", "clear", "daily", "--yes", "--start-date", "2024-01-02")
    assert airflow.tasks("daily", runs=2) == [("shop.daily", "success", 2)] * 2
    assert airflow.ids("daily") == [2, 3]


def test_a_run_with_no_interval_goes_by_the_mark_with_credentials_from_a_variable(airflow):
    assert airflow.tasks("no_interval") == [("shop.no_interval", "success", 1)]
    assert airflow.ids("no_interval") == [1, 2, 3, 4]


def test_a_failed_check_fails_its_task_without_retries(airflow):
    assert airflow.tasks("checked") == [("shop.customers", "success", 1), ("shop.orders", "failed", 1)]
    assert "1 check failed, so nothing was loaded" in airflow.logs()


def load_through_connection(project, db, extra):
    """Load the table `t` in Airflow's Python, through a connection with these extras."""
    url = sa.make_url(db.url)
    parts = {"login": url.username, "password": url.password, "host": url.host, "port": url.port}
    shop = {"conn_type": db.kind, "schema": url.database, "extra": extra, **parts}
    environment = {
        "PYTHONPATH": str(ROOT),
        "AIRFLOW_HOME": str(project),
        "AIRFLOW_CONN_SHOP": json.dumps(shop),
    }
    command = [PROGRAM.with_name("python"), "-c", LOAD]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_extras_for_airflows_hooks_do_not_reach_the_driver(project, postgres):
    postgres.run("CREATE VIEW t AS SELECT current_setting('search_path') AS path")
    extra = {"cursor": "dictcursor", "iam": False, "ssl": False, "aws_conn_id": "aws", "sslcert": None}
    extra["sqlalchemy_query"] = {"options": "-c search_path=public,other"}
    done = load_through_connection(project, postgres, extra)
    assert done.returncode == 0, done.stderr
    assert query("FROM t") == [("public,other",)]


@pytest.mark.parametrize("spell", [dict, json.dumps], ids=["table", "text"])
def test_a_mysql_connection_with_a_client_certificate(project, spell):
    with mysql_server(tls=True) as server, server.database() as db:
        db.run(
            "CREATE TABLE t AS SELECT 1 AS a",
            f"CREATE USER certified IDENTIFIED BY '{PASSWORD}' REQUIRE X509",
            "GRANT SELECT ON t TO certified",
        )
        login = sa.make_url(db.url).set(username="certified", password=PASSWORD)
        files = server.certificates
        ssl = spell({"ca": str(files.ca), "cert": str(files.client_cert), "key": str(files.client_key)})
        extra = {"ssl": ssl, "cursor": "SSCursor", "client": "mysqlclient", "charset": "utf8"}
        done = load_through_connection(project, Database("mysql", login.render_as_string(False)), extra)
    assert done.returncode == 0, done.stderr
    assert query("FROM t") == [(1,)]


def test_iam_names_the_provider_that_it_needs(project, postgres):
    done = load_through_connection(project, postgres, {"iam": True})
    assert "pip install 'apache-airflow-providers-postgres[amazon]'" in done.stderr
