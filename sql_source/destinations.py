"""Destinations with settings of their own, such as `destinations.duckdb("out.duckdb")`."""

from sql_source.load.duckdb_store import DuckDb as duckdb
from sql_source.stores.destinations import Filesystem as filesystem
from sql_source.stores.destinations import MySql as mysql
from sql_source.stores.destinations import Postgres as postgres
from sql_source.stores.destinations import SqlAlchemy as sqlalchemy
from sql_source.stores.destinations import Sqlite as sqlite

__all__ = ["duckdb", "filesystem", "mysql", "postgres", "sqlalchemy", "sqlite"]
