"""`sql_database` and `sql_table` with dlt's arguments, and the helpers that stand beside them in dlt."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa

from sql_source.compat.dlt import settings
from sql_source.compat.dlt.arguments import refusal, translated
from sql_source.compat.dlt.resources import DltResource, DltSource
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.sources.sql import resources
from sql_source.sources.sql.database import Database

_OTHERS = ("reflection_level", "resolve_foreign_keys", "table_loader_class")
# They tune one of dlt's readers, or make up for its rounding.
_READER_OPTIONS = (
    *("tz", "coerce_float", "dtype_backend", "conn", "protocol", "batch_size", "return_type"),
    *("partition_on", "partition_num", "partition_range", "native_arrow"),
)


@translated(*_OTHERS, onto=resources.sql_database)
def sql_database(*, backend_kwargs: Mapping[str, Any] | None = None, **options: Any) -> DltSource:
    made = resources.sql_database(**_with_backend(options, backend_kwargs or {}))
    return DltSource(made.resources.values(), made._departed)


@translated(*_OTHERS, onto=resources.sql_table)
def sql_table(*, backend_kwargs: Mapping[str, Any] | None = None, **options: Any) -> DltResource:
    # In dlt, a table takes its settings from the source that makes it.
    if section := settings.section_with(
        ["credentials", options.get("table") or "table"], settings.enclosing.get()
    ):
        options.setdefault("section", section)
    return DltResource.of(resources.sql_table(**_with_backend(options, backend_kwargs or {})))


def _with_backend(options: dict[str, Any], reader: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(options.get("detect_precision_hints"), str):  # dlt has moved `backend` to this place
        raise ConfigError("Give backend, and the arguments after it, by name.")
    for name in reader.keys() - set(_READER_OPTIONS):
        raise refusal(f"backend_kwargs[{name!r}]", "Change the values in a map, or with columns hints.")
    if (kind := reader.get("return_type", "arrow")) not in ("arrow", "arrow_stream", "pandas"):
        raise refusal(f"return_type {kind!r}", "A map is given an Arrow table, which it may convert.")
    return options | {"backend": "pandas"} if kind == "pandas" else options


@translated("max_table_nesting", "root_key", "schema", "spec")
def _clone(
    *,
    name: str | None = None,
    section: str | None = None,
    schema_contract: Any = None,
    parallelized: bool = False,
) -> Callable[..., DltSource]:
    """A `sql_database` with settings of its own, under `[sources.<section>]`."""

    @functools.wraps(sql_database)
    def make(*args: Any, **kwargs: Any) -> DltSource:
        outer, config = section or "sql_database", Config()
        places = [f"{outer}.{name}", *([] if section else [name])] if name else []
        found = next((each for each in places if config.get("sources", *each.split("."))), outer)
        made = sql_database(*args, **{"section": found} | kwargs).clone(name)
        return made.configured(schema_contract, parallelized)

    return make


vars(sql_database).update(clone=_clone, with_args=_clone)


def engine_from_credentials(
    credentials: Any, may_dispose_after_use: bool = False, **backend_kwargs: Any
) -> sa.Engine:
    """An Engine of the caller's own, which may write."""
    if isinstance(credentials, sa.Engine):
        return credentials
    url = Database.of(credentials).url
    driver = {
        "postgres": "postgresql+psycopg2",
        "postgresql": "postgresql+psycopg2",
        "mysql": "mysql+pymysql",
    }
    return sa.create_engine(url.set(drivername=driver.get(url.drivername, url.drivername)), **backend_kwargs)


def remove_nullability_adapter(table: sa.Table) -> sa.Table:
    """It has no effect, since every column of a copy may hold NULL."""
    return table


def unwrap_json_connector_x(field: str) -> Callable[[Any], Any]:
    """A map with no effect, since JSON is read as it is."""
    return lambda table: table


def add_row_hash_to_table(row_hash_column_name: str) -> Callable[[Any], Any]:
    """A map with no effect, since scd2 compares rows by their values."""
    return lambda table: table
