"""Run checks on a few rows: in a validator, or in real loads into an in-memory DuckDB."""

from dataclasses import replace

import duckdb
import pyarrow as pa

import sql_source
from sql_source import CheckFailed, Validator
from sql_source.core.change_set import ChangeSet, Origin
from sql_source.core.chunk import Chunk
from sql_source.core.schema import Column, TableSchema
from sql_source.sources.hints import Hints
from sql_source.sources.resource import Resource
from sql_source.sources.source import TableSource


def validator(**columns):
    return Validator(pa.table(columns))


class ChunkedSource(TableSource):
    """An Arrow table with declared column types, read in chunks of `chunk_size`."""

    def __init__(self, schema, data):
        self.origin, self.schema, self.data = Origin("", "", schema.name), schema, data

    def changes(self, options):
        size = options.hints.chunk_size
        chunks = [self.data.slice(start, size) for start in range(0, len(self.data) or 1, size)]
        plan = options.hints.plan(self.schema)
        return ChangeSet(self.schema, plan, (Chunk(part, self.schema.columns, len(part)) for part in chunks))


class Orders:
    """A pipeline for one table, `data.orders`. Its loads merge if it has a key, and otherwise append."""

    def __init__(self, suite, key=(), hooks=(), **types):
        columns = [t if isinstance(t, Column) else Column(name, t) for name, t in types.items()]
        self.suite, self.key, self.hooks = suite, key, hooks
        self.schema = TableSchema("orders", tuple(columns))
        self.db = duckdb.connect()
        self.db.execute("SET TimeZone = 'UTC'; CREATE SCHEMA data; USE data")
        destination = sql_source.destinations.duckdb(self.db)
        self.pipeline = sql_source.pipeline("checks", destination, "data", progress=None)

    def run(self, *rows, data=None, **hints):
        """Load tuples or an Arrow table, and return the results, also of a load that its checks fail."""
        if data is None:
            data = pa.table({name: [row[i] for row in rows] for i, name in enumerate(self.schema.names)})
        usual = Hints(write_disposition="merge" if self.key else "append", primary_key=self.key)
        resource = Resource("orders", ChunkedSource(self.schema, data), replace(usual, **hints))
        resource.suite, resource.hooks = self.suite, list(self.hooks)
        try:
            self.info = self.pipeline.run(resource).tables["orders"]
        except CheckFailed as error:
            self.info = error.info.tables["orders"]
        return self.info.validation.results

    def rows(self):
        return self.db.execute("FROM orders ORDER BY ALL").fetchall()

    @property
    def memory(self):
        return self.pipeline.state["tables"]["orders"]["checks"]

    def quarantined(self):
        return self.db.execute("SELECT * EXCLUDE _load_id FROM orders__quarantine ORDER BY ALL").fetchall()
