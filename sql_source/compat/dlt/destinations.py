"""Our destinations, with the arguments of dlt's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sql_source.compat.dlt import left_out
from sql_source.compat.dlt.arguments import translated
from sql_source.destinations import registry
from sql_source.destinations.store import Destination

_INDEXES = ("create_indexes", "create_unique_indexes", "create_primary_keys")


def _factory(name: str, *others: str) -> Callable[..., Destination]:
    def make(**options: Any) -> Destination:
        return registry.BY_NAME[name](**options)

    make.__name__ = make.__qualname__ = name
    return translated("destination_name", "environment", *others, onto=registry.BY_NAME[name])(make)


duckdb = _factory("duckdb", *_INDEXES)
postgres = _factory("postgres", *_INDEXES, "csv_format")
mysql = _factory("mysql")
sqlite = _factory("sqlite")
sqlalchemy = _factory("sqlalchemy", *_INDEXES, "engine_kwargs", "engine_args")
filesystem = _factory(
    "filesystem",
    *("layout", "extra_placeholders", "current_datetime"),
    *("always_refresh_views", "warn_unsafe_layout_separators"),
)


def named(destination: Any) -> Any:
    """A destination's name without dlt's prefix. Any other value stays as it is."""
    if not isinstance(destination, str):
        return destination
    if (name := destination.rpartition("destinations.")[2]) in left_out.DESTINATIONS:
        raise left_out.import_error(f"destination {name}", left_out.DESTINATIONS[name])
    return name
