"""Destinations with settings of their own, such as `destinations.duckdb("out.duckdb")`."""

from sql_source.load.duckdb_store import DuckDb as duckdb

__all__ = ["duckdb"]
