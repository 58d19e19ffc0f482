"""A table as a rule sees it: its columns, and the questions that can be asked of its rows."""

from __future__ import annotations

import datetime as dt
import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import duckdb
import pyarrow as pa

from sql_source.checks.rules.fields import Field
from sql_source.checks.subject import Subject
from sql_source.core.duck import Connection, count, literal, names, registered, to_arrow

# What a check that cannot run raises. It then fails with the message, and the others go on.
CANNOT_RUN = (duckdb.Error, pa.ArrowException, ValueError, TypeError, ArithmeticError, LookupError)
NOT_ITS_FAULT = (duckdb.OutOfMemoryException, duckdb.InterruptException, duckdb.FatalException)

Skip = Literal["any", "all", "never"]  # a row is not judged if any, or all, of its columns are missing

_VALUES_AT_ONCE = 20_000  # that Python holds
_INLINE_VALUES = 1000  # more than these go in a table, rather than in the text of a query


def fetch(db: Connection, query: str) -> list[tuple[Any, ...]]:
    """A query's rows. One with zoned times is run again for plain ones, as DuckDB needs pytz for those."""
    types = [str(column[1]) for column in db.execute(query).description]
    if not any("WITH TIME ZONE" in type_ for type_ in types):
        return db.fetchall()
    plain = [f"#{i}::{type_.replace(' WITH TIME ZONE', '')}" for i, type_ in enumerate(types, 1)]
    zoned = [type_ == "TIMESTAMP WITH TIME ZONE" for type_ in types]
    return [
        tuple(
            value.replace(tzinfo=dt.timezone.utc) if is_zoned and isinstance(value, dt.datetime) else value
            for value, is_zoned in zip(row, zoned, strict=True)
        )
        for row in db.execute(f"SELECT {', '.join(plain)} FROM ({query})").fetchall()
    ]


def records(db: Connection, columns: Sequence[str], rest: str) -> list[dict[str, Any]]:
    """These columns of some rows, by name. `rest` is the query from its FROM on."""
    return [dict(zip(columns, row, strict=True)) for row in fetch(db, f"SELECT {names(columns)} {rest}")]


def measure_together(db: Connection, wanted: Iterable[tuple[str, str, list[str]]]) -> dict[str, Any]:
    """Given each check's name, relation and aggregates: their values by name, from one scan a relation.

    A check whose aggregates cannot be taken gets the error instead.
    """
    scans: dict[str, dict[str, list[str]]] = {}
    for name, relation, aggregates in wanted:
        scans.setdefault(relation, {})[name] = aggregates
    return {name: values for scan in scans.items() for name, values in _scan(db, *scan).items()}


def _scan(db: Connection, relation: str, wanted: Mapping[str, list[str]]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(sql for aggregates in wanted.values() for sql in aggregates))
    try:
        row = fetch(db, f"SELECT {', '.join(distinct)} FROM {relation}")[0] if distinct else ()
    except (duckdb.InterruptException, duckdb.FatalException):
        raise
    except CANNOT_RUN as error:  # each half may still run, or fit in memory
        if len(wanted) == 1:
            return dict.fromkeys(wanted, error)
        checks, half = list(wanted.items()), len(wanted) // 2
        return _scan(db, relation, dict(checks[:half])) | _scan(db, relation, dict(checks[half:]))
    values = dict(zip(distinct, row, strict=True))
    return {name: [values[sql] for sql in aggregates] for name, aggregates in wanted.items()}


def mask_of(flags: Iterable[bool]) -> pa.Array:
    """An Arrow array of bools, built without `pa.array`, which imports pandas."""
    data = bytes(flags)
    return pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)]).cast(pa.bool_())


class Scratch:
    """Temporary tables that last as long as one verdict."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.tables: list[str] = []

    def keep(self, rows: str | pa.Table) -> str:
        """Store a query's rows, or Arrow data, and return the table's name."""
        if not isinstance(rows, str):
            with registered(self.db, rows) as lent:
                return self.keep(f"FROM {lent}")
        name = f"scratch_{uuid.uuid4().hex}"
        self.db.execute(f"CREATE TEMP TABLE {name} AS {rows}")
        self.tables.append(name)
        return name

    def close(self) -> None:
        while self.tables:
            self.db.execute(f"DROP TABLE IF EXISTS {self.tables.pop()}")


@dataclass(frozen=True)
class Table:
    """`table[name]` is a column as SQL, and `table.sql` is the relation of the rows in scope."""

    subject: Subject
    scratch: Scratch
    relation: str
    condition: str = "true"  # the check's row_condition
    mostly: float | None = None
    result_format: str = "BASIC"
    history: list[float] = field(default_factory=list)  # what this check noted in earlier runs

    def __getitem__(self, name: str) -> Field:
        return Field.of(self.subject.schema.column(name))

    @property
    def sql(self) -> str:
        return self.relation if self.condition == "true" else f"(FROM {self.relation} WHERE {self.condition})"

    def present(self, columns: Sequence[str], skip: Skip) -> str:
        """SQL that is true for the rows that are not skipped as missing."""
        tests = [f"{self[column]} IS NOT NULL" for column in columns]
        if skip == "never" or not tests:
            return "true"
        return f"({(' AND ' if skip == 'any' else ' OR ').join(tests)})"

    def fetch(self, query: str) -> list[tuple[Any, ...]]:
        return fetch(self.subject.db, query)

    def measure(self, *aggregates: str) -> tuple[Any, ...]:
        """Aggregates of the rows, at the cost of a scan."""
        return self.fetch(f"SELECT {', '.join(aggregates)} FROM {self.sql}")[0]

    def quantiles(
        self, column: Field, rows: int, shares: Sequence[float], between: str = "linear"
    ) -> list[Any]:
        """Exact quantiles of a column with so many values, as pandas gives them.

        It costs a sort, which unlike `quantile()` can spill.
        """
        if not rows or not shares:
            return [None] * len(shares)
        places = [share * (rows - 1) for share in shares]
        ranks = ", ".join(str(rank) for place in places for rank in (math.floor(place), math.ceil(place)))
        ordered = f"SELECT {column} AS value FROM {self.sql} WHERE {column} IS NOT NULL"
        ranked = f"SELECT row_number() OVER (ORDER BY value) - 1 AS rank, value FROM ({ordered})"
        values = dict(self.fetch(f"FROM ({ranked}) WHERE rank IN ({ranks})"))

        def at(place: float) -> Any:
            low, high = values[math.floor(place)], values[math.ceil(place)]
            if between in ("linear", "midpoint") and low != high:
                share = 0.5 if between == "midpoint" else place % 1
                return low + (high - low) * (type(low)(str(share)) if column.kind == "decimal" else share)
            return {"lower": low, "higher": high}.get(between, values[round(place)])

        return [at(place) for place in places]

    def ask_python(self, column: Field, good: Callable[[str], object], sure: str = "NULL") -> str:
        """SQL for a test that only Python can make, which is called once for each distinct text.

        Where the SQL in `sure` is true or false, that is the answer, and Python is not asked.
        """
        unsure = f"{column} IS NOT NULL AND ({sure}) IS NULL AND {self.condition}"
        db, texts = self.subject.db, f"SELECT DISTINCT {column.text} AS value FROM {self.subject.new}"
        asked = self.scratch.keep(f"{texts} WHERE {unsure}")
        bad = self.scratch.keep(f"FROM {asked} LIMIT 0")
        for start in range(0, count(db, asked), _VALUES_AT_ONCE):
            some = to_arrow(db, f"FROM {asked} WHERE rowid >= {start} AND rowid < {start + _VALUES_AT_ONCE}")
            with registered(db, some.filter(mask_of(not good(text) for text in some[0].to_pylist()))) as lent:
                db.execute(f"INSERT INTO {bad} FROM {lent}")
        db.execute(f"DROP TABLE {asked}")
        few = [literal(text) for (text,) in self.fetch(f"FROM {bad} LIMIT {_INLINE_VALUES + 1}")]
        if not few:
            return f"coalesce({sure}, true)"
        listed = f"FROM {bad}" if len(few) > _INLINE_VALUES else ", ".join(few)
        return f"coalesce({sure}, {column.text} NOT IN ({listed}))"
