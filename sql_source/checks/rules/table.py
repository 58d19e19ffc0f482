"""A table as a rule sees it: its columns, and the questions that can be asked of its rows."""

from __future__ import annotations

import datetime as dt
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

import duckdb
import pyarrow as pa

from sql_source.checks.rules.fields import Field, show
from sql_source.checks.rules.times import iso_time, parsed
from sql_source.checks.target import Target
from sql_source.core.duck import Connection, count, literal, names, registered, to_arrow
from sql_source.core.errors import ConfigError

# What a check that cannot run raises. It then fails with the message, and the others go on.
CANNOT_RUN = (duckdb.Error, pa.ArrowException, ValueError, TypeError, ArithmeticError, LookupError)
# DuckDB errors that are no fault of the check, and so stop the whole validation.
ENGINE_FAILURES = (duckdb.OutOfMemoryException, duckdb.InterruptException, duckdb.FatalException)

Skip = Literal["any", "all", "never"]  # a row is skipped if any, or all, of its columns are missing

_VALUES_AT_ONCE = 20_000  # distinct values that Python has in memory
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
    """Compute many checks' aggregates, with one scan of each relation.

    `wanted` has each check's name, relation and aggregates. The result has their values by name, or the
    error for a check whose aggregates cannot be computed.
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


def quantile(value_at: Callable[[int], Any], size: int, share: float, between: str = "linear") -> Any:
    """A quantile of `size` sorted values. `between` is pandas' name for the interpolation."""
    place = share * (size - 1)
    low, high = value_at(math.floor(place)), value_at(math.ceil(place))
    if between in ("linear", "midpoint") and low != high:
        part = 0.5 if between == "midpoint" else place % 1
        return low + (high - low) * (Decimal(str(part)) if isinstance(low, Decimal) else part)
    return {"lower": low, "higher": high}.get(between, value_at(round(place)))


class Scratch:
    """Temporary tables that last as long as one validation."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.tables: list[str] = []

    def keep(self, rows: str | pa.Table) -> str:
        """Store a query's rows, or Arrow data, and return the table's name."""
        if not isinstance(rows, str):
            with registered(self.db, rows) as relation:
                return self.keep(f"FROM {relation}")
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

    target: Target
    scratch: Scratch
    relation: str
    condition: str = "true"  # the check's row_condition
    mostly: float | None = None
    result_format: str = "BASIC"
    history: list[float] = field(default_factory=list)  # what this check noted in earlier runs
    quarantines: bool = False  # the new rows that fail this check are about to be moved
    parsed: Mapping[str, Field] = field(default_factory=dict)  # columns of text that are read as times

    def __getitem__(self, name: str) -> Field:
        column = self.target.schema.column(name)
        return self.parsed.get(column.name) or Field.of(column)

    def with_times(self, columns: Iterable[str], rows: str, strict: bool) -> Table:
        """Read the text in these columns of `rows` as times. Other text is NULL, or an error if `strict`."""
        texts = [self[name] for name in columns if self[name].kind == "text"]
        return replace(self, parsed={text.name: self._as_times(text, rows, strict) for text in texts})

    @property
    def sql(self) -> str:
        return self.relation if self.condition == "true" else f"(FROM {self.relation} WHERE {self.condition})"

    def present(self, columns: Sequence[str], skip: Skip) -> str:
        """SQL that is true for the rows that are not skipped as missing."""
        tests = [f"{Field.of(self.target.schema.column(name))} IS NOT NULL" for name in columns]
        if skip == "never" or not tests:
            return "true"
        return f"({(' AND ' if skip == 'any' else ' OR ').join(tests)})"

    def fetch(self, query: str) -> list[tuple[Any, ...]]:
        return fetch(self.target.db, query)

    def measure(self, *aggregates: str) -> tuple[Any, ...]:
        """Aggregates of the rows, at the cost of a scan."""
        return self.fetch(f"SELECT {', '.join(aggregates)} FROM {self.sql}")[0]

    def quantiles(
        self, column: Field, rows: int, shares: Sequence[float], between: str = "linear"
    ) -> list[Any]:
        """Exact quantiles of a column that has `rows` values, as pandas gives them.

        It costs a sort, which unlike `quantile()` can spill.
        """
        if not rows or not shares:
            return [None] * len(shares)
        places = [share * (rows - 1) for share in shares]
        ranks = ", ".join(str(rank) for place in places for rank in (math.floor(place), math.ceil(place)))
        ordered = f"SELECT {column} AS value FROM {self.sql} WHERE {column} IS NOT NULL"
        ranked = f"SELECT row_number() OVER (ORDER BY value) - 1 AS rank, value FROM ({ordered})"
        values = dict(self.fetch(f"FROM ({ranked}) WHERE rank IN ({ranks})"))
        return [quantile(values.__getitem__, rows, share, between) for share in shares]

    def ask_python(self, column: Field, good: Callable[[str], object], sure: str = "NULL") -> str:
        """SQL for a test that only Python can make, which is called once for each distinct text.

        Where the SQL in `sure` is true or false, that is the answer, and Python is not asked.
        """
        unsure = f"{column} IS NOT NULL AND ({sure}) IS NULL AND {self.condition}"
        db, bad = self.target.db, self.scratch.keep("SELECT '' AS value LIMIT 0")
        for some in self._distinct(column, f"{self.target.new.sql} WHERE {unsure}"):
            with registered(
                db, some.filter(mask_of(not good(text) for text in some[0].to_pylist()))
            ) as relation:
                db.execute(f"INSERT INTO {bad} FROM {relation}")
        few = [literal(text) for (text,) in self.fetch(f"FROM {bad} LIMIT {_INLINE_VALUES + 1}")]
        if not few:
            return f"coalesce({sure}, true)"
        listed = f"FROM {bad}" if len(few) > _INLINE_VALUES else ", ".join(few)
        return f"coalesce({sure}, {column.text} NOT IN ({listed}))"

    def _as_times(self, column: Field, rows: str, strict: bool) -> Field:
        """DuckDB reads ISO 8601, and Python reads each other distinct text once."""
        db, iso = self.target.db, iso_time(column.text)
        known = self.scratch.keep("""SELECT '' AS "#text", NULL::TIMESTAMP AS "#time" LIMIT 0""")
        unsure = f"{column} IS NOT NULL AND {iso} IS NULL AND {self.condition}"
        for some in self._distinct(column, f"{rows} WHERE {unsure}"):
            with registered(db, parsed(some)) as relation:
                db.execute(f"INSERT INTO {known} FROM {relation}")
        if strict and (unread := self.fetch(f'SELECT "#text" FROM {known} WHERE "#time" IS NULL LIMIT 1')):
            raise ConfigError(f"{column.name} holds {show(unread[0][0])}, which is not a date or a time.")
        looked_up = f'(SELECT "#time" FROM {known} WHERE "#text" = {column.text})'
        return Field(column.name, f"coalesce({iso}, {looked_up})" if count(db, known) else iso, "TIMESTAMP")

    def _distinct(self, column: Field, rows: str) -> Iterator[pa.Table]:
        """The column's distinct texts in some rows, as many at a time as Python may hold."""
        db = self.target.db
        texts = self.scratch.keep(f"SELECT DISTINCT {column.text} AS value FROM {rows}")
        for start in range(0, count(db, texts), _VALUES_AT_ONCE):
            yield to_arrow(db, f"FROM {texts} WHERE rowid >= {start} AND rowid < {start + _VALUES_AT_ONCE}")
        db.execute(f"DROP TABLE {texts}")
