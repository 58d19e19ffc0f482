"""Run a pipeline as Airflow 3 tasks."""

from __future__ import annotations

import fcntl
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from itertools import pairwise
from typing import Any

import duckdb

from sql_source.core import naming
from sql_source.core.credentials import ConnectionStringCredentials
from sql_source.core.errors import CheckFailed, ConfigError, require, unknown
from sql_source.flow.gathering import gather
from sql_source.flow.pipeline import Pipeline
from sql_source.flow.resource import Resource, Source
from sql_source.flow.running.table_names import in_load_order
from sql_source.flow.running.table_names import table_names as name_tables
from sql_source.load.duckdb_store import DuckDb

sdk = require("airflow.sdk", "'apache-airflow>=3'", "sql_source.airflow")

from airflow.providers.common.compat.sdk import AirflowFailException  # noqa: E402
from airflow.providers.standard.operators.python import PythonOperator  # noqa: E402

_DECOMPOSITIONS = ("none", "serialize", "parallel", "parallel-isolated")
_RUN_OPTIONS = ("table_name", "write_disposition", "primary_key", "refresh", "schema_contract", "atomic")
# They steer dlt's local files, logs and retries. Our state is in the destination, and retries are built in.
_DLT_OPTIONS = (
    *("use_data_folder", "local_data_folder", "wipe_local_data", "buffer_max_items", "use_task_logger"),
    *("log_progress_period", "retry_policy", "retry_pipeline_steps", "save_load_info", "save_trace_info"),
    *("fail_task_if_any_job_failed", "abort_task_if_any_job_failed", "provide_context"),
)
_DRIVERS = {"postgres": "postgresql", "mssql": "mssql+pymssql", "oracle": "oracle+oracledb"}


class PipelineTasksGroup(sdk.TaskGroup):  # type: ignore[misc,name-defined]
    """A task group for a pipeline's runs. Other keyword arguments are those of Airflow's `TaskGroup`."""

    def __init__(self, pipeline_name: str, **options: Any) -> None:
        super().__init__(group_id=pipeline_name, **_without(options, _DLT_OPTIONS))

    def add_run(
        self,
        pipeline: Pipeline,
        data: Any,
        *,
        decompose: str = "none",
        table_names: Sequence[str] | None = None,
        **options: Any,
    ) -> list[Any]:
        """Add the tasks that load a source, and return them.

        Args:
            data: What `Pipeline.run` takes, or a function that returns it. Only a task calls that function.
            decompose: "none" makes one task. "serialize" makes a chain with a task for each table, and
                "parallel" or "parallel-isolated" leaves them side by side.
            table_names: The tables to make tasks for, when `data` is a function.
            options: For `Pipeline.run`, such as `write_disposition`, or for the tasks, such as `retries`.
        """
        if decompose not in _DECOMPOSITIONS:
            raise unknown("decompose", decompose, _DECOMPOSITIONS)
        make = data if callable(data) else lambda: data
        if decompose == "none":
            return [self._task(pipeline.pipeline_name, pipeline, make, options)]
        if options.get("atomic") or options.get("refresh") == "drop_sources":
            raise ConfigError(
                'atomic and refresh="drop_sources" need all tables in one task: decompose="none".'
            )
        if callable(data):
            if not table_names:
                raise ConfigError(
                    "To make a task for each table of a function, name them: table_names=[...]."
                )
            tasks = [self._task(n, pipeline, partial(_one_table, make, n), options) for n in table_names]
        else:
            tasks = self._table_tasks(pipeline, gather(data, options.get("table_name")), options)
        if decompose == "serialize":
            for earlier, later in pairwise(tasks):
                earlier.set_downstream(later)
        return tasks

    def _table_tasks(
        self, pipeline: Pipeline, resources: list[Resource], options: dict[str, Any]
    ) -> list[Any]:
        """A table whose checks look at another waits for it."""
        spell = naming.snake_case
        tasks: dict[str, Any] = {}
        for name, resource in in_load_order(name_tables(resources, {}, spell), spell).items():
            parents = [tasks[spell(other)] for other in resource.suite.tables() if spell(other) in tasks]
            tasks[name] = self._task(name, pipeline, resource.copy, options)
            tasks[name].set_upstream(parents)
        return list(tasks.values())

    def _task(self, name: str, pipeline: Pipeline, make: Callable[[], Any], options: dict[str, Any]) -> Any:
        def load() -> dict[str, int]:
            data = make()
            try:
                with _turn(pipeline), redirect_stderr(sys.stdout):  # Airflow logs stderr as errors
                    info = pipeline.run(data, **{key: options[key] for key in _RUN_OPTIONS if key in options})
            except CheckFailed as error:  # another try would find the same rows
                raise AirflowFailException(str(error)) from None
            print(info)
            return {table.name: table.rows_loaded for table in info.tables.values()}

        taken = {child.rpartition(".")[2].lower() for child in self.children}
        task_id = naming.unused(re.sub(r"[^\w-]", "_", name), taken)
        settings = {"task_id": task_id, **_without(options, (*_RUN_OPTIONS, *_DLT_OPTIONS))}
        return PythonOperator(python_callable=load, task_group=self, dag=self.dag, **settings)


def connection(conn_id: str) -> ConnectionStringCredentials:
    """The credentials in an Airflow connection. Its extras become the URL's options."""
    found = sdk.Connection.get(conn_id)
    if found.conn_type == "sqlite":  # Airflow keeps the file's path as the host
        return ConnectionStringCredentials({"drivername": "sqlite", "database": found.host or found.schema})
    parts = {"username": found.login, "password": found.password, "host": found.host, "port": found.port}
    driver = _DRIVERS.get(found.conn_type, found.conn_type)
    return ConnectionStringCredentials(
        {"drivername": driver, "database": found.schema, "query": found.extra_dejson, **parts}
    )


@contextmanager
def _turn(pipeline: Pipeline) -> Iterator[None]:
    """Queue for a DuckDB file behind other tasks, however long they take. `lock_timeout` is for strangers."""
    destination = pipeline.destination
    if not isinstance(destination, DuckDb) or isinstance(destination.credentials, duckdb.DuckDBPyConnection):
        yield
        return
    path = destination.path(pipeline.pipeline_name, pipeline.config)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.tasks").open("a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)  # it ends with the file, or with a killed process
        yield


def _one_table(make: Callable[[], Any], name: str) -> Resource:
    return Source(gather(make(), None))[name]


def _without(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
