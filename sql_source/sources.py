"""The names that a dlt script reaches through `dlt.sources`."""

from sql_source.core.credentials import ConnectionStringCredentials
from sql_source.extract.incremental import Incremental as incremental
from sql_source.flow.sql import sql_database, sql_table

__all__ = ["ConnectionStringCredentials", "incremental", "sql_database", "sql_table"]
