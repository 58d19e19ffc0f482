"""Destinations. `compat.imports` supplies their names, as in `destinations.duckdb("out.duckdb")`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    duckdb: Any
    filesystem: Any
    mysql: Any
    postgres: Any
    sqlalchemy: Any
    sqlite: Any
