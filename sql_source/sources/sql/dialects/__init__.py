"""One module a database. Each states only how it differs from `base.Dialect`, and loads on first use."""

from __future__ import annotations

import importlib

from sql_source.sources.sql.dialects.base import Dialect, Timeouts

_MODULES = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
    "duckdb": "duckdb",
    "mssql": "sql_server",
    "oracle": "oracle",
}


def dialect_for(backend: str, timeouts: Timeouts | None = None) -> Dialect:
    if backend not in _MODULES:
        return Dialect(timeouts)
    found: type[Dialect] = importlib.import_module(f"{__name__}.{_MODULES[backend]}").DIALECT
    return found(timeouts)
