"""dlt's arguments that we do not have. Each has no effect, or is refused with what to do instead."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sql_source.core.errors import ConfigError, unknown

R = TypeVar("R")

# None of these can change a row of ours.
NO_EFFECT = {
    *("reflection_level", "resolve_foreign_keys", "references", "root_key", "pipeline_salt", "standalone"),
    *("workers", "max_parallel_items", "schema_name", "with_partial_loads", "new_section", "environment"),
    *("create_indexes", "create_unique_indexes", "create_primary_keys", "csv_format"),
    *("always_refresh_views", "warn_unsafe_layout_separators", "loader_file_format", "file_format"),
    "data_tables",
}
# Every merge compares rows by their values, and writes only those that differ.
NO_EFFECT_OPTIONS = ("deduplicated", "row_version_column_name", "skip_unchanged_rows")

_FLAT = "Nested values load as JSON, and make no tables. Unnest them in SQL, or with add_yield_map."
_NO_SCHEMA_FILES = (
    "Types come from the source. Use columns hints to change one, and schema_contract to freeze."
)
_DELTA_LAYOUT = "Each table is a Delta Lake table at <bucket_url>/<dataset>/<table>."
_OWN_ENGINE = "Pass an Engine as the credentials."
OWN_READER = "Choose the rows with query_adapter_callback. Paging and retries are built in."
ONE_TABLE = "A resource loads one table. For each table, use a copy: with_name(...).add_filter(...)."
REFUSED = {
    "table_loader_class": OWN_READER,
    "staging": "Rows are staged in DuckDB, and go straight to the destination. Leave it out.",
    "schema": _NO_SCHEMA_FILES,
    "import_schema_path": _NO_SCHEMA_FILES,
    "export_schema_path": "Write pipeline.default_schema.to_pretty_yaml() to a file after the run.",
    "parent_table_name": _FLAT,
    "nested_hints": _FLAT,
    "max_table_nesting": _FLAT,
    "additional_table_hints": "They are for dlt's own destinations. Leave them out.",
    "create_table_variant": ONE_TABLE,
    "data_from": "Add the function to the first resource, with add_yield_map.",
    "spec": "Give each setting an argument, with dlt.config.value or dlt.secrets.value as its default.",
    "max_time": "Limit the rows with max_items. A large read that is stopped goes on from its last piece.",
    "destination_name": "Settings are under the destination's own name. Pass the credentials for another.",
    "engine_kwargs": _OWN_ENGINE,
    "engine_args": _OWN_ENGINE,
    "layout": _DELTA_LAYOUT,
    "extra_placeholders": _DELTA_LAYOUT,
    "current_datetime": _DELTA_LAYOUT,
    "chunk_size": "Take the first rows with limit().",
    "query_dialect": "Write the query in DuckDB's SQL.",
    **dict.fromkeys(("load_id", "load_ids"), "Choose the rows by _dlt_load_id, in SQL."),
    "dlt_tables": "Count their rows in SQL.",
}

_OPEN_ROWS = "The end of a current row is NULL, and a version starts when its run commits."
DISPOSITION_OPTIONS = {
    "active_record_timestamp": _OPEN_ROWS,
    "boundary_timestamp": _OPEN_ROWS,
    "source_filter": "Choose the rows with add_filter or query_adapter_callback.",
    "destination_scope": "Say which rows are replaced with merge_key.",
    "extra_placeholders": "Put the values in add_filter or query_adapter_callback.",
}
VALUES = {
    "skip": "Leave the resource out of the run.",
    "insert-only": 'Use write_disposition="append" with a cursor, which adds each row once.',
    "cdc": 'Use changes="log" or changes="scan", or a hard_delete column.',
    "discard_row": 'Use a check with on_fail="quarantine", or "freeze".',
    "discard_value": 'Name the columns to load in included_columns, or use "freeze".',
    "iceberg": _DELTA_LAYOUT,
    "hive": _DELTA_LAYOUT,
}
_STATIC = ("table_name", "write_disposition", "primary_key", "merge_key", "columns", "schema_contract")


def refusal(name: str, remedy: str) -> ConfigError:
    return ConfigError(f"sql-source does not take dlt's {name}. {remedy}")


def translated(
    *others: str, onto: Callable[..., Any] | None = None
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Check a call's arguments, and pass them on by name.

    Args:
        others: The names in `NO_EFFECT` and `REFUSED` that the call takes. The function never sees them.
        onto: The function that gets its `**options`. Its parameters come first, and its docstring is shown.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        parameters = {**_parameters(onto or function), **_parameters(function, leaving=onto)}
        dropped = [name for name in others if name not in parameters]
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in dropped]
        signature = inspect.Signature([*parameters.values(), *extra])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            given = _bound(function.__name__, signature, args, kwargs)
            for name in dropped:
                if given.pop(name, None) not in (None, False) and name not in NO_EFFECT:
                    raise refusal(name, REFUSED[name])
            return function(**{name: _checked(name, value) for name, value in given.items()})

        call.__doc__ = "\n\n".join(filter(None, map(inspect.getdoc, filter(None, (onto, function)))))
        vars(call)["__signature__"] = signature
        return call

    return decorate


def _parameters(
    function: Callable[..., Any], leaving: Callable[..., Any] | None = None
) -> dict[str, inspect.Parameter]:
    known = inspect.signature(leaving).parameters if leaving else {}
    found = inspect.signature(function).parameters
    return {name: each for name, each in found.items() if each.kind != each.VAR_KEYWORD and name not in known}


def _bound(
    function: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    for name in kwargs.keys() - signature.parameters.keys():
        raise unknown("argument", name, signature.parameters.keys() - {"self"}, function)
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise ConfigError(f"{function}: {error}. Give the arguments by name.") from None


def _checked(name: str, value: Any) -> Any:
    """Refuse the values of a hint that only dlt has."""
    if name in _STATIC and callable(value):
        remedy = "Give the columns as a dict." if name == "columns" else ONE_TABLE
        raise refusal(f"{name} as a function or a model", remedy)
    if name not in ("write_disposition", "schema_contract", "table_format"):
        return value
    if isinstance(value, Mapping):
        value = {k: each for k, each in value.items() if each is not None and k not in NO_EFFECT_OPTIONS}
        for option in value.keys() & DISPOSITION_OPTIONS.keys():
            raise refusal(option, DISPOSITION_OPTIONS[option])
    for choice in value.values() if isinstance(value, Mapping) else [value]:
        if isinstance(choice, str) and choice in VALUES:
            raise refusal(f"{name} {choice!r}", VALUES[choice])
    return value


def check_table_format(table_format: str | None) -> None:
    """The `filesystem` destination always writes Delta Lake, and a database has its own format."""
    if table_format not in (None, "delta", "native"):
        raise unknown("table_format", table_format, ("delta", "native"))
