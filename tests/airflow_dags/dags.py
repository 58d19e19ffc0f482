"""The DAGs that tests/test_airflow.py runs. Each loads into a DuckDB file of its own name."""

import datetime as dt
import os
import time
from contextlib import contextmanager
from pathlib import Path

from airflow.sdk import DAG, Variable
from airflow.timetables.interval import CronDataIntervalTimetable

import sql_source
from sql_source.airflow import PipelineTasksGroup, connection

URL = os.environ["SHOP_URL"]
PROJECT = Path(os.environ["DLT_PROJECT_DIR"])
FIRST_DAY = dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc)


@contextmanager
def dag(name, schedule="@once", **options):
    retrying = {"retries": 1, "retry_delay": dt.timedelta(0)}
    with DAG(name, schedule=schedule, start_date=FIRST_DAY, default_args=retrying, **options):
        destination = sql_source.destinations.duckdb(PROJECT / f"{name}.duckdb", lock_timeout=0.2)
        yield PipelineTasksGroup("shop", wipe_local_data=True), sql_source.pipeline(name, destination, "data")


def shop(*tables, credentials=URL):
    return sql_source.sql_database(credentials, table_names=tables, defer_table_reflect=True)


def by_interval(credentials=URL):
    cursor = sql_source.incremental("at", allow_external_schedulers=True)
    return shop("orders", credentials=credentials).orders.apply_hints(incremental=cursor, primary_key=())


def from_connection():
    """Each table holds the file until the other's task has begun, and for longer than lock_timeout."""
    (PROJECT / f"begun-{os.getpid()}").touch()

    def linger(row):
        while len(list(PROJECT.glob("begun-*"))) < 2:
            time.sleep(0.05)
        time.sleep(2 if row["id"] == 1 else 0)
        return row

    source = shop("customers", "orders", credentials=connection("shop"))
    return [resource.add_map(linger) for resource in source.resources.values()]


def fail_once(context, result):
    """As if the worker were lost between the commit and its report."""
    if context["ti"].try_number == 1 and context["data_interval_start"] == FIRST_DAY:
        raise RuntimeError("The worker is gone.")


with dag("parallel") as (tasks, pipeline):
    names = ["customers", "orders"]
    tasks.add_run(pipeline, from_connection, decompose="parallel-isolated", table_names=names)

daily = CronDataIntervalTimetable("@daily", "UTC")
with dag("daily", daily, end_date=FIRST_DAY + dt.timedelta(days=1), catchup=True) as (tasks, pipeline):
    tasks.add_run(pipeline, by_interval(), post_execute=fail_once)

with dag("no_interval") as (tasks, pipeline):
    tasks.add_run(pipeline, lambda: by_interval(Variable.get("shop_url")))

with dag("checked") as (tasks, pipeline):
    source = shop("customers", "orders")
    source.orders.expect_column_values_to_be_between("id", max_value=2)
    tasks.add_run(pipeline, source, decompose="serialize")

# Parsed but never run. Its file does not exist, so any connection would fail the whole module.
with dag("shapes", schedule=None) as (tasks, pipeline):
    source = shop("order lines", "orders", "notes", credentials="sqlite:///missing.db")
    source["order lines"].expect_table_row_count_to_equal_other_table("orders")
    tasks.add_run(pipeline, source, decompose="parallel")
