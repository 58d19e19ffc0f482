"""Compare a source table's keys with those of its copy, to find the rows that were deleted or missed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.audit import MASS_DELETE_ROWS
from sql_source.core.chunk import Chunk, Role
from sql_source.core.duck import literal, quote
from sql_source.core.schema import Column
from sql_source.sources.source import LoadedRows
from sql_source.sources.sql import collations
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.partitioners import Boundary, ByKey
from sql_source.sources.sql.selection import Expression, Selection, bound, raw
from sql_source.workspace import evolve, sets
from sql_source.workspace.stage import Stage

_MODULUS = 99_991  # a prime. The square of twice it, summed over 200,000,000 rows, fits in 64 bits
_FACTOR = 7_919  # mixes a key's columns. As the first term, it also tells a key from its negative
_VALUES_A_QUERY = 900  # Oracle takes 1,000 in a list, and SQLite nests 1,000 conditions


@dataclass(frozen=True)
class KeyRange:
    """The keys after one boundary, up to and with the next, in the source's order. None is an open end."""

    after: Boundary = None
    last: Boundary = None

    @property
    def is_whole(self) -> bool:
        return self.after is None and self.last is None


class KeyComparison:
    """The loaded keys, with those that this run brings, beside the source's. Close it to drop its stages."""

    def __init__(
        self,
        database: Database,
        table: Selection,
        key: Sequence[Column],
        loaded: LoadedRows,
        read: Callable[[Selection], Generator[Chunk, None, None]],
    ) -> None:
        """`key` is the table's; or if it has none, its cursor. `read` streams a selection with no maps."""
        self._database, self._table, self._key, self._loaded, self._read = database, table, key, loaded, read
        self._names = [column.name for column in key]
        self._cleanup = ExitStack()
        self._arriving = self._new_stage()
        self._arriving.add(Chunk.empty(key))

    def note(self, chunk: Chunk) -> Chunk:
        """Count a chunk's keys as loaded, since they are about to be."""
        if chunk.role is not Role.DELETE and len(chunk.data) and {*self._names} <= {*chunk.data.column_names}:
            self._arriving.add(_only(chunk, self._names))
        return chunk

    def had(self, count: int | None) -> bool:
        """Whether the copy and its quarantine had so many keys before this run."""
        return count == self.count(self._loaded_with(self._quarantined()))

    def count_if_equal(self, rows: Selection, span: KeyRange, *, by_count: bool) -> tuple[int | None, bool]:
        """The source's row count, and whether its keys are the loaded ones. It costs the source one scan.

        A bare count tells only if every row in the range is known to be loaded. Otherwise whole numbers get
        a checksum, and other keys cannot be told equal without reading them.
        """
        if not (by_count or all(column.type in types.INTEGERS for column in self._key)):
            return None, False
        if span.is_whole and self._loaded.has_held_deletes and self._is_retyped:
            return None, False  # in today's type, a key that waits to be deleted may pass for another
        columns = [] if by_count else self._names
        theirs = [sa.func.count(), *([_checksum([rows.column(name) for name in columns])] if columns else [])]
        ours = ["count(*)", *([_checksum_in_duckdb(columns)] if columns else [])]
        query = f"SELECT {', '.join(ours)} FROM {self._within(self._known_keys, span)}"
        with ThreadPoolExecutor(1) as beside, self._database.reading(rows) as connection:
            known = beside.submit(duck.rows, self._arriving.db, query)
            found = [int(number or 0) for number in connection.execute(rows.select(*theirs)).one()]
        return found[0], found == [number or 0 for number in known.result()[0]]

    def compare(self, rows: Selection, span: KeyRange) -> tuple[int, str, str]:
        """Read the keys of some rows. Returns their count, the keys not loaded, and loaded ones not read."""
        known = self._known_keys
        listing, count = self._listed([rows])
        missed = f"(SELECT DISTINCT * FROM {sets.without(listing, known, self._names)})"
        absent, _ = self._arriving.table(sets.without(self._within(known, span), listing, self._names))
        return count, missed, absent

    def compare_counts(self, rows: Selection) -> tuple[int, str]:
        """With no key: the source's row count, and the cursor values of which it has more rows."""
        listing, count = self._listed([rows])
        surplus = sets.surplus(
            listing, sets.together(self._loaded_keys(), *self._quarantined()), self._key, self._key
        )
        return count, f"(SELECT DISTINCT * FROM {surplus})"

    def confirmed_gone(self, absent: str, span: KeyRange, *, was_bounded: bool) -> str:
        """Those of some keys that the source lacks altogether.

        A key may have been absent from a read only because of the cursor's bounds, or because the source
        sorts it into another range than we do.
        """
        is_in_range = self._is_same_range(span)
        if (is_in_range and not was_bounded) or not duck.count(self._arriving.db, absent):
            return absent
        if is_in_range:
            selections: Iterable[Selection] = [self.in_range(self._table, span)]
        else:
            selections = self.matching(self._table, absent) if self.can_look_up else [self._table]
        return sets.without(absent, self._listed(selections)[0], self._names)

    def in_range(self, rows: Selection, span: KeyRange) -> Selection:
        return ByKey(self._database.dialect, rows, self._key).piece(span.after, span.last)

    def outside(self, rows: Selection, span: KeyRange) -> Selection:
        inside = self.in_range(replace(rows, filters=()), span).filters
        return rows.where(~sa.and_(*inside) if inside else sa.false())

    def has_lost_half(self) -> bool:
        """Whether the source lacks over half of the loaded rows, and too many to delete unasked."""
        loaded = self.count(self._loaded.keys(self._names))
        enough = max(0, min((loaded + 1) // 2, loaded - MASS_DELETE_ROWS))  # it counts no further than that
        with self._database.reading(self._table) as connection:
            return int(connection.scalar(self._table.first(enough).count()) or 0) < enough

    def count(self, keys: str) -> int:
        return duck.count(self._arriving.db, keys)

    @property
    def can_look_up(self) -> bool:
        """Whether the source finds a row by its key as we read it. Times and floats may have changed."""

        def is_exact(column: Column) -> bool:
            is_text = isinstance(self._table.column(column.name).type, sa.String | sa.Uuid)
            return column.type in (*types.INTEGERS, "BLOB") or (
                is_text and column.type in ("VARCHAR", "UUID")
            )

        return all(map(is_exact, self._key))

    def matching(self, rows: Selection, keys: str) -> Iterator[Selection]:
        """Selections that together hold the rows with these keys, each once."""
        columns = [raw(rows.column(name)) for name in self._names]
        if self.count(f"(FROM {keys} WHERE {self._has_null})"):  # with any others whose key has a NULL
            yield rows.where(sa.or_(*(column.is_(None) for column in columns)))
        for table in self._batches(keys):
            for batch in table.drop_null().to_batches(_VALUES_A_QUERY // len(columns)):
                values = [list(map(bound, column.to_pylist())) for column in batch.columns]
                if len(columns) == 1:
                    yield rows.where(columns[0].in_(values[0]))
                else:
                    each = (map(sa.ColumnElement.__eq__, columns, key) for key in zip(*values, strict=True))
                    yield rows.where(sa.or_(*(sa.and_(*conditions) for conditions in each)))

    def deletes(self, gone: str) -> Iterator[Chunk]:
        """The keys that are gone, and those that an earlier type of the key has left behind."""
        for keys, columns in (*self._left_behind(gone), (gone, self._key)):
            for table in self._batches(keys):
                yield Chunk(table, tuple(columns), len(table), role=Role.DELETE)

    def close(self) -> None:
        self._cleanup.close()

    def _new_stage(self) -> Stage:
        return self._cleanup.enter_context(closing(Stage(self._loaded.workspace)))

    def _batches(self, keys: str) -> Iterator[pa.Table]:
        with self._loaded.workspace.cursor() as db:
            for batch in duck.stream(db, f"FROM {keys}"):
                yield pa.Table.from_batches([batch])

    @functools.cached_property
    def _known_keys(self) -> str:
        """Each key that is loaded, in quarantine or arriving, once. No more may be noted afterwards."""
        self._arriving.finish()
        arriving = evolve.reshaped(self._arriving.name, self._arriving.columns, self._key)
        return self._loaded_with([arriving, *self._quarantined()])

    def _loaded_with(self, others: Sequence[str]) -> str:
        """The loaded keys and some others, each once."""
        loaded = self._loaded_keys()
        if not self._loaded.has_one_row_for_each_key:
            loaded = f"(SELECT DISTINCT * FROM {loaded})"
        if not others:
            return loaded
        more = sets.together(*others)
        return sets.together(sets.without(loaded, more, self._names), f"(SELECT DISTINCT * FROM {more})")

    def _loaded_keys(self) -> str:
        return _in_types(*self._stored, self._key)

    def _quarantined(self) -> list[str]:
        keys = self._loaded.quarantined_keys(self._names)
        return [_in_types(keys, self._columns_of(keys), self._key)] if keys else []

    @functools.cached_property
    def _stored(self) -> tuple[str, list[Column]]:
        """The loaded keys in the table's own types, which hold every type that the source's key has had."""
        keys = self._loaded.keys(self._names)
        return keys, self._columns_of(keys)

    @property
    def _is_retyped(self) -> bool:
        return [column.type for column in self._stored[1]] != [column.type for column in self._key]

    def _columns_of(self, keys: str) -> list[Column]:
        return list(map(Column, self._names, map(str, self._arriving.db.sql(f"FROM {keys}").types)))

    def _left_behind(self, gone: str) -> Iterator[tuple[str, Sequence[Column]]]:
        """The loaded keys that no row of the source stands for, though `gone` cannot name them.

        Today's type makes such a key NULL, or another key: as an integer, 1.4 is 1. It has left if that one
        is gone, or is loaded too.
        """
        if not self._is_retyped:
            return
        keys, stored = self._stored
        pairs = list(zip(stored, self._key, strict=True))
        is_exact = " AND ".join(
            f"{_cast(_cast(quote(old.name), old, new), new, old)} IS NOT DISTINCT FROM {quote(old.name)}"
            for old, new in pairs
        )
        inexact, count = self._arriving.table(f"(FROM {keys} WHERE NOT ({is_exact}))")
        if count:
            others = sets.together(gone, _in_types(f"(FROM {keys} WHERE {is_exact})", stored, self._key))
            is_same = " AND ".join(
                f"{_cast(quote('a', old.name), old, new)} IS NOT DISTINCT FROM {quote('b', old.name)}"
                for old, new in pairs
            )
            yield f"(SELECT a.* FROM {inexact} a SEMI JOIN {others} b ON {is_same})", stored

    def _listed(self, selections: Iterable[Selection]) -> tuple[str, int]:
        stage = self._new_stage()
        for rows in selections:
            with closing(self._read(rows.only(self._names))) as chunks:
                for chunk in chunks:
                    stage.add(_only(chunk, self._names))
        if not stage.rows:
            stage.add(Chunk.empty(self._key))
        stage.finish()
        return _in_types(stage.name, self._columns_of(stage.name), self._key), stage.rows

    @property
    def _has_null(self) -> str:
        return " OR ".join(f"{quote(name)} IS NULL" for name in self._names)

    def _is_same_range(self, span: KeyRange) -> bool:
        """Whether a range holds the same keys in DuckDB as in the source.

        Text, and SQLite's times, may sort otherwise. And a boundary may be a value that DuckDB cannot read.
        """
        if span.is_whole:
            return True
        is_sqlite = self._database.url.get_backend_name() == "sqlite"
        times = () if is_sqlite else ("DATE", "TIMESTAMP", types.TIMESTAMPTZ)
        if not all(column.type in (*types.INTEGERS, *times) for column in self._key):
            return False
        values = (value for end in (span.after, span.last) if end for value in self._typed(end))
        return all(duck.rows(self._arriving.db, f"SELECT {', '.join(f'{v} NOTNULL' for v in values)}")[0])

    def _typed(self, boundary: Sequence[Any]) -> list[str]:
        return [f"TRY_CAST({literal(v)} AS {c.type})" for v, c in zip(boundary, self._key, strict=True)]

    def _within(self, keys: str, span: KeyRange) -> str:
        """The keys in a range, by the order that is nearest to the source's.

        Where the two orders differ, a key falls into another range here. Over a rotation it falls into some.
        As in the source, a key with a NULL belongs to the first range.
        """
        if span.is_whole:
            return keys
        folded = [collations.sorts_across_cases(self._database, self._table, name) for name in self._names]

        def row(values: Iterable[str]) -> str:
            parts = [
                f"lower({value})" if folds else value for value, folds in zip(values, folded, strict=True)
            ]
            return parts[0] if len(parts) == 1 else f"row({', '.join(parts)})"

        inside = " AND ".join(
            f"({row(map(quote, self._names))} {operator} {row(self._typed(end))}) IS NOT FALSE"
            for operator, end in ((">", span.after), ("<=", span.last))
            if end
        )
        return f"(FROM {keys} WHERE if({self._has_null}, {literal(span.after is None)}, {inside}))"


def _only(chunk: Chunk, names: Sequence[str]) -> Chunk:
    columns = {column.name: column for column in chunk.columns}
    return replace(chunk, data=chunk.data.select(names), columns=tuple(columns[name] for name in names))


def _in_types(keys: str, has: Sequence[Column], wanted: Sequence[Column]) -> str:
    pairs = zip(has, wanted, strict=True)
    casts = ", ".join(f"{_cast(quote(old.name), old, new)} AS {quote(old.name)}" for old, new in pairs)
    return f"(SELECT {casts} FROM {keys})"


def _cast(value: str, old: Column, new: Column) -> str:
    """A value in another type, or NULL. As in `duck.converted`, bytes hold the text of any other type."""
    if new.type == "BLOB" != old.type:
        return f"encode(CAST({value} AS VARCHAR))"
    if old.type == "BLOB" != new.type:
        value = f"TRY(decode({value}))"
    return f"TRY_CAST({value} AS {new.type})"


def _checksum(columns: Sequence[Expression]) -> Expression:
    """The sum of the keys' squares. In a plain sum, two deletes could hide two missed rows."""
    modulus, factor = (sa.literal_column(str(number), sa.BigInteger) for number in (_MODULUS, _FACTOR))
    # The cast is for PostgreSQL's oid, which has no arithmetic.
    first, *others = (sa.cast(column, sa.BigInteger) % modulus for column in columns)
    total = first + factor
    for term in others:
        total = total * factor % modulus + term
    return sa.func.sum(total * total)


def _checksum_in_duckdb(names: Sequence[str]) -> str:
    first, *others = (f"CAST({quote(name)} % {_MODULUS} AS BIGINT)" for name in names)
    total = f"({first} + {_FACTOR})"
    for term in others:
        total = f"({total} * {_FACTOR} % {_MODULUS} + {term})"
    return f"sum({total} * {total})"
