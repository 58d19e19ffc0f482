"""Run a pipeline as Airflow 3 tasks."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import duckdb

from sql_source.core import naming
from sql_source.core.attempt import Supervisor, supervised
from sql_source.core.credentials import ConnectionStringCredentials
from sql_source.core.errors import CheckFailed, ConfigError, require, unknown
from sql_source.core.file_lock import locked
from sql_source.destinations.duck.store import DuckDb
from sql_source.pipelines.gathering import gather
from sql_source.pipelines.pipeline import Pipeline
from sql_source.pipelines.table_names import in_load_order
from sql_source.pipelines.table_names import table_names as name_tables
from sql_source.sources.resource import Resource, Source

sdk = require("airflow.sdk", "'apache-airflow>=3'", "sql_source.airflow")

from airflow.providers.standard.operators.python import PythonOperator  # noqa: E402

try:
    from airflow.sdk.exceptions import AirflowFailException
except ImportError:  # Airflow 3.1
    from airflow.exceptions import AirflowFailException

_DECOMPOSITIONS = ("none", "serialize", "parallel", "parallel-isolated")
_RUN_OPTIONS = ("table_name", "write_disposition", "primary_key", "refresh", "schema_contract", "atomic")
# dlt's options for local files, logs and retries. Our state is in the destination, and retries are built in.
_DLT_OPTIONS = (
    *("use_data_folder", "local_data_folder", "wipe_local_data", "buffer_max_items", "use_task_logger"),
    *("log_progress_period", "retry_policy", "retry_pipeline_steps", "save_load_info", "save_trace_info"),
    *("fail_task_if_any_job_failed", "abort_task_if_any_job_failed", "provide_context", "loader_file_format"),
)
_DRIVERS = {"postgres": "postgresql", "mssql": "mssql+pymssql", "oracle": "oracle+oracledb"}
# Extras that control Airflow's own hooks. A driver would refuse them, or return rows in another shape.
_HOOK_EXTRAS = (
    *("cursor", "client", "local_infile", "sqlalchemy_scheme", "sqlalchemy_query", "dialect", "placeholder"),
    *("insert_statement_format", "replace_statement_format", "escape_word_format", "escape_column_names"),
    *("iam", "aws_conn_id", "azure_conn_id", "redshift", "redshift-serverless"),
    *("cluster-identifier", "workgroup-name"),
)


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
        """One task for each table. If a table's checks read another table, its task waits for that one's."""
        normalize = naming.snake_case
        tasks: dict[str, Any] = {}
        for name, resource in in_load_order(name_tables(resources, {}, normalize), normalize).items():
            parents = [
                tasks[normalize(other)] for other in resource.suite.tables() if normalize(other) in tasks
            ]
            tasks[name] = self._task(name, pipeline, resource.copy, options)
            tasks[name].set_upstream(parents)
        return list(tasks.values())

    def _task(self, name: str, pipeline: Pipeline, make: Callable[[], Any], options: dict[str, Any]) -> Any:
        def load() -> dict[str, int]:
            try:
                with supervised(Supervisor()):
                    data = make()
            except Exception as error:
                is_whole = name == pipeline.pipeline_name
                pipeline.record_failure(error, None if is_whole else [naming.snake_case(name)])
                raise
            try:
                # Airflow logs stderr as errors.
                with _duckdb_task_lock(pipeline), redirect_stderr(sys.stdout):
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
    extras = found.extra_dejson
    parts = {"username": found.login, "password": found.password, "host": found.host, "port": found.port}
    options = _without(extras, _HOOK_EXTRAS) | _extra_table(found, "sqlalchemy_query")
    options = {name: value for name, value in options.items() if value is not None}
    if found.conn_type in ("postgres", "mysql") and "ssl" in options:
        del options["ssl"]
        options = _tls_options(found) | options
    if _is_on(extras.get("iam")):
        parts |= _iam_login(found)
        if found.conn_type == "mysql" and not any(name.startswith("ssl") for name in options):
            options["ssl"] = "true"  # the token is sent as plain text
    driver = extras.get("sqlalchemy_scheme") or _DRIVERS.get(found.conn_type, found.conn_type)
    return ConnectionStringCredentials(
        {"drivername": driver, "database": found.schema, "query": options, **parts}
    )


def _tls_options(found: Any) -> dict[str, Any]:
    """The `ssl` extra as options of a URL. It is true, false, or for MySQL a table of files."""
    given = found.extra_dejson.get("ssl")
    if found.conn_type == "postgres":
        return {"sslmode": "require"} if _is_on(given) else {}
    if not _is_on(given) or not str(given).startswith("{"):
        return {"ssl": "true"} if _is_on(given) else {}
    # As with Airflow's own client, an authority verifies the certificate, but not the host's name.
    table = {"check_hostname": False, **_extra_table(found, "ssl")}
    return {f"ssl_{name}": value for name, value in table.items() if value is not None}


def _iam_login(found: Any) -> dict[str, Any]:
    """A short-lived token from the connection's own hook, which knows the cloud's account."""
    if found.conn_type not in ("postgres", "mysql"):
        raise ConfigError(f"The iam extra of {found.conn_id} works only for PostgreSQL and MySQL. Remove it.")
    package = f"'apache-airflow-providers-{found.conn_type}[amazon]'"
    require(f"airflow.providers.{found.conn_type}", package, f"The iam extra of {found.conn_id}")
    *login, token, port = found.get_hook().get_iam_token(found)  # only PostgreSQL's hook gives a login
    return {"username": login[0] if login else found.login, "password": token, "port": port}


def _extra_table(found: Any, name: str) -> dict[str, Any]:
    """An extra that is a table. A connection that was written as a URI has it as JSON text."""
    table: Any = found.extra_dejson.get(name) or {}
    with suppress(TypeError, ValueError):
        table = json.loads(table)
    if not isinstance(table, dict):
        raise ConfigError(
            f"The {name} extra of {found.conn_id} must be a JSON object. Correct it in Airflow."
        )
    return table


def _is_on(extra: Any) -> bool:
    return bool(extra) and str(extra).lower() not in ("false", "no", "0")


@contextmanager
def _duckdb_task_lock(pipeline: Pipeline) -> Iterator[None]:
    """Wait with no limit for other tasks on this DuckDB file. `lock_timeout` is for other programs."""
    destination = pipeline.destination
    if not isinstance(destination, DuckDb) or isinstance(destination.credentials, duckdb.DuckDBPyConnection):
        yield
        return
    path = destination.path(pipeline.pipeline_name, pipeline.config)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}.tasks"), patience=None):
        yield


def _one_table(make: Callable[[], Any], name: str) -> Resource:
    return Source(gather(make(), None))[name]


def _without(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
