"""Each destination, set up through the environment so that another process finds it too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pytest
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.dialects.postgresql.psycopg2 import PGDialect_psycopg2

import sql_source as dlt
from tests.databases import Database


class Stranger(PGDialect_psycopg2):
    """PostgreSQL under a name that we do not know, so that it takes the way of any other dialect."""

    name = "stranger"
    supports_statement_cache = True


class StrangerThatCommitsOnDdl(MySQLDialect_pymysql):
    name = "hasty"
    supports_statement_cache = True


registry.register("stranger", __name__, "Stranger")
registry.register("hasty", __name__, "StrangerThatCommitsOnDdl")


@dataclass(frozen=True)
class Target:
    kind: str
    dataset: str
    database: Database | None = None

    def pipeline(self, name: str = "shop", **options: Any) -> dlt.Pipeline:
        return dlt.pipeline(name, dataset_name=self.dataset, progress=None, **options)

    def run(self, data: Any, **options: Any) -> dlt.LoadInfo:
        return self.pipeline().run(data, **options)

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.pipeline().dataset()(query).fetchall()

    def sql(self, *statements: str) -> list[Any]:
        """Run the destination's own SQL, in which `{orders}` names a table."""
        with self.pipeline().sql_client() as client:
            names = {name: client.make_qualified_table_name(name) for name in ("orders", "other")}
            return [client.execute_sql(statement.format(**names)) for statement in statements][-1]


TOTALS = "SELECT id, total FROM orders ORDER BY ALL"


def orders(source, cursor="at", **hints):
    incremental = dlt.sources.incremental(cursor) if cursor else None
    return dlt.sql_table(source.url, table="orders", incremental=incremental, **hints)


def only(*kinds: str) -> Any:
    """Run a test on these destinations alone."""
    return pytest.mark.parametrize("target", kinds, indirect=True)
