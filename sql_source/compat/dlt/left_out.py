"""dlt's modules, classes and methods that we do not have, each with what to do instead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sql_source.compat.dlt.arguments import ONE_TABLE, OWN_READER
from sql_source.core.errors import ConfigError, MissingAttribute

_WAREHOUSES = (
    *("athena", "bigquery", "clickhouse", "databricks", "dremio", "ducklake", "fabric", "motherduck"),
    *("mssql", "redshift", "snowflake", "synapse", "lance", "lancedb", "qdrant", "weaviate"),
)
DESTINATIONS = {
    **dict.fromkeys(
        _WAREHOUSES,
        "Load Delta Lake tables with filesystem, or reach it through destinations.sqlalchemy(URL).",
    ),
    "adapters": "Remove the adapter, since its hints change no row.",
    "impl": "Pass the credentials as a URL, a path or a dict.",
    "dummy": "Use run(..., dry_run=True).",
    "destination": "Load into duckdb, and read the rows from pipeline.dataset().",
}

_STATE = "Keep a position with incremental(...), whose mark commits with the rows."
_YIELD_MAP = "Use add_map, add_filter or add_yield_map."
_ONE_COMMIT = (
    "A table commits whole or not at all. See info.tables, pipeline.status() or drop_pending_packages()."
)
_OWN_CODE = "Fetch the rows in a function of your own, under @dlt.resource."
NAMES = {
    "transformer": _YIELD_MAP,
    "pivot": _YIELD_MAP,
    **dict.fromkeys(("take_first", "skip_first"), "Use add_limit or add_filter."),
    "defer": "Use parallelize() to read tables side by side.",
    "destination": DESTINATIONS["destination"],
    "dataset": "Use dlt.pipeline(name, destination, dataset_name).dataset().",
    "Schema": "Types come from the source. Use columns hints to change one.",
    "dbt": "Run dbt by its own command, after the load.",
    "hub": "Check rows with the expect_* methods of a resource.",
    "mark": ONE_TABLE,
    "runtime": "For Slack, set validation_notification_slack_webhook, and failures are posted for you.",
    **dict.fromkeys(("state", "resource_state", "source_state", "resource", "source", "interval"), _STATE),
    **dict.fromkeys(("rest_api", "rest_client", "requests"), _OWN_CODE),
    "filesystem": "Read files through a file asset: get_context().add_files(...), and then as_resource().",
    **dict.fromkeys(
        (
            *("TableLoader", "BaseTableLoader", "ConnectorXTableLoader", "table_rows"),
            *("register_table_loader_backend", "get_table_loader_class"),
            *("NativeArrowReader", "NativeArrowNotAvailable", "register_native_arrow_reader"),
        ),
        OWN_READER,
    ),
}

RESOURCE = {
    **dict.fromkeys(("add_step", "add_pipe", "pipe_data_from"), _YIELD_MAP),
    **dict.fromkeys(("add_metrics", "custom_metrics"), "Count in add_check, or read info.tables."),
    **dict.fromkeys(("columns", "validator"), "Use apply_hints(columns=...) and the expect_* methods."),
    **dict.fromkeys(("merge_hints", "set_incremental"), "Use apply_hints."),
    "bind": "Only a function under @resource takes arguments.",
    "select_tables": ONE_TABLE,
    "state": 'The mark is in pipeline.state["tables"].',
}
SOURCE = {
    **dict.fromkeys(("schema", "discover_schema"), "Use compute_table_schema() on each resource."),
    "state": RESOURCE["state"],
    "run": "Use pipeline.run(source).",
}
PIPELINE = {
    **dict.fromkeys(
        (
            *("abort_packages", "fail_pending_job", "retry_failed_job", "get_load_package_info"),
            *("get_load_package_state", "list_completed_load_packages", "list_extracted_load_packages"),
            *("list_normalized_load_packages", "list_failed_jobs_in_package", "list_extracted_resources"),
            "list_pending_retry_jobs_in_package",
        ),
        _ONE_COMMIT,
    ),
    **dict.fromkeys(("get_local_state_val", "set_local_state_val", "managed_state"), _STATE),
    **dict.fromkeys(
        ("schemas", "schema_names", "default_schema_name", "sync_schema"),
        "A pipeline has one schema, default_schema.",
    ),
    "destination_client": "Use sql_client() or dataset().",
}
LOAD_INFO = {
    **dict.fromkeys(
        ("load_packages", "metrics", "steps"), "Each table's rows, time and error are in info.tables."
    ),
    **dict.fromkeys(("destination_name", "destination_type"), "info.destination says where the data is."),
    "pipeline": "Use the pipeline itself, or info.pipeline_name.",
    "first_run": "Read pipeline.first_run before the run.",
}

_IN_SQL = 'Write the query in SQL, as in dataset("SELECT ...").'
_OWN_CLIENT = "Use pipeline.sql_client()."
_IN_BATCHES = "Use arrow(), df() or fetchall(), and where() to take a part at a time."
DATASET = {
    "ibis": f"{_IN_SQL} Or connect Ibis to the destination.",
    **dict.fromkeys(
        ("schema", "schemas", "sqlglot_schema", "find_table_schema"), "Use pipeline.default_schema."
    ),
    "destination": "Use pipeline.destination.",
    "add_foreign_dataset": "Read each dataset as Arrow, and join them in DuckDB.",
    **dict.fromkeys(
        ("sql_client", "sql_client_class", "destination_client", "open_table_client"), _OWN_CLIENT
    ),
    **dict.fromkeys(("loads_table", "load_ids", "latest_load_id"), "Query _dlt_loads or _sql_source_loads."),
    **dict.fromkeys(("dataset_name", "is_same_dataset"), "Use pipeline.dataset_name."),
    "destination_dialect": "Its queries are in DuckDB's SQL.",
}
RELATION = {
    "dataset": "Use pipeline.dataset().",
    **dict.fromkeys(("join", "incremental", "is_incremental", "from_loads", "with_load_id_col"), _IN_SQL),
    **dict.fromkeys(("to_sql", "to_ibis", "to_model", "sqlglot_expression"), _IN_SQL),
    **dict.fromkeys(("query_dialect", "destination_dialect"), DATASET["destination_dialect"]),
    **dict.fromkeys(("fetchmany", "iter_fetch", "iter_df", "iter_arrow"), _IN_BATCHES),
    **dict.fromkeys(("schema", "columns_schema"), "Use columns, or limit(0).arrow().schema."),
    **dict.fromkeys(("sql_client", "sql_client_class"), _OWN_CLIENT),
}
SQL_CLIENT = {
    **dict.fromkeys(("open_connection", "close_connection"), "Use the client in a with block."),
    **dict.fromkeys(
        ("begin_transaction", "native_connection", "owns_connection", "dbapi"),
        "Connect to the destination with its own driver.",
    ),
    **dict.fromkeys(("execute_many", "execute_fragments"), "Call execute_sql for each statement."),
    **dict.fromkeys(("has_dataset", "create_dataset"), "A run creates the dataset. See pipeline.first_run."),
    **dict.fromkeys(
        ("drop_dataset", "drop_tables", "truncate_tables"),
        "Use pipeline.drop(table), drop_all() or refresh='drop_data', which forget the marks too.",
    ),
    **dict.fromkeys(
        (
            *("catalog_name", "fully_qualified_dataset_name", "make_qualified_table_name_path"),
            *("get_qualified_table_names", "escape_column_name", "with_alternative_dataset_name"),
        ),
        "The dataset is the default schema. Use make_qualified_table_name, or write the name in the SQL.",
    ),
    **dict.fromkeys(("with_staging_dataset", "is_staging_dataset_active"), "There is no staging dataset."),
    "iter_arrow_query": "Read Arrow through pipeline.dataset().",
    "set_query_tags": "Write the tags as a comment in the SQL.",
    "is_dbapi_exception": "Catch DestinationError.",
}
CURSOR = dict.fromkeys(
    ("arrow", "fetchmany", "iter_fetch", "iter_df", "iter_arrow"),
    "Use fetchall() or df(), or read Arrow through pipeline.dataset().",
)


class _NoImport(ConfigError, ImportError):
    """An AttributeError would lose its message in `from module import name`."""


def import_error(name: str, remedy: str) -> ConfigError:
    return _NoImport(f"sql-source does not have dlt's {name}. {remedy}")


def attribute(owner: object, name: str, remedies: Mapping[str, str]) -> Any:
    """For a `__getattr__`: refuse a name in `remedies`, and raise the usual AttributeError for another."""
    if name in remedies:
        raise MissingAttribute(f"sql-source does not have dlt's {name}. {remedies[name]}")
    return object.__getattribute__(owner, name)
