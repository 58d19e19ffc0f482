"""The least of a pipeline that the checks need, so that their tests run without a source."""

import json

import pyarrow as pa

from sql_source.checks import Screen, Subject, judge
from sql_source.core.duck import connect, names, registered, same
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.explore.validator import Validator


def validator(**columns):
    return Validator(pa.table(columns))


class Loads:
    """One table, `main.orders`, which takes a load when its checks let it. With a key, loads merge."""

    def __init__(self, suite, key=(), hooks=(), db=None, **types):
        self.suite, self.hooks, self.memory = suite, hooks, {}
        columns = [t if isinstance(t, Column) else Column(name, t) for name, t in types.items()]
        self.schema = TableSchema("orders", tuple(columns), key)
        self.db = db or connect()
        definitions = ", ".join(f"{names([c.name])} {c.type}" for c in columns)
        self.db.execute(f"CREATE OR REPLACE TABLE orders ({definitions})")
        self.first = True

    def run(self, *rows, chunk=None, screen_size=None, **options):
        db = self.db
        db.execute("CREATE OR REPLACE TABLE stage AS FROM orders LIMIT 0; DROP TABLE IF EXISTS rejects")
        if chunk is None:
            chunk = pa.table({name: [row[i] for row in rows] for i, name in enumerate(self.schema.names)})
        with registered(db, chunk) as lent:
            db.execute(f"INSERT INTO stage FROM {lent}")
        if screen_size:
            screen = Screen(self.suite, self.schema, db.cursor())
            for start in range(0, len(chunk), screen_size):
                screen.add(chunk.slice(start, screen_size))
            options["tally"] = screen.tally
        held = "orders"
        if self.schema.key:
            held = f"(FROM orders o ANTI JOIN stage s ON {same(self.schema.key, 'o', 's')})"
        if self.first or options.get("replace"):
            held = None
        whole = f"(FROM {held} UNION ALL FROM stage)" if held else "stage"

        def other_table(name):
            if (name,) not in db.execute("SHOW TABLES").fetchall():
                raise ConfigError(f"There is no table {name}.")
            return f"memory.main.{name}"

        subject = Subject(
            db,
            self.schema,
            "stage",
            held,
            len(chunk),
            memory=self.memory,
            other_table=other_table,
            label="main.orders",
            **{"changed": len(chunk) > 0 or self.first, **options},
        )
        self.verdict = judge(self.suite, subject, self.hooks)
        if not self.verdict.validation.blocking:
            db.execute(f"CREATE OR REPLACE TABLE orders AS FROM {whole}")
            self.memory, self.first = json.loads(json.dumps(self.verdict.memory)), False
        return self.verdict.validation.results

    def rows(self, table="orders"):
        return self.db.execute(f"FROM {table} ORDER BY ALL").fetchall()
