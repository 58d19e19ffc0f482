"""The destinations, by name."""

from __future__ import annotations

from collections.abc import Callable

from sql_source.core.errors import unknown
from sql_source.load.duckdb_store import DuckDb
from sql_source.load.store import Destination

BY_NAME: dict[str, Callable[..., Destination]] = {"duckdb": DuckDb}


def resolve(destination: str | Destination) -> Destination:
    if isinstance(destination, str):
        if destination not in BY_NAME:
            raise unknown("destination", destination, BY_NAME)
        return BY_NAME[destination]()
    return destination() if callable(destination) else destination
