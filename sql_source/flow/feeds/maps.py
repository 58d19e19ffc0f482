"""Run a resource's maps and filters over its chunks."""

from __future__ import annotations

import hashlib
import json
import operator
import os
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core.chunk import ORIGIN, UNFIT, Chunk
from sql_source.core.errors import ConfigError, require
from sql_source.core.schema import Column
from sql_source.extract import fit, objects
from sql_source.flow.hints import Hints, Step
from sql_source.load.plan import Plan

_ROWS_AT_ONCE = 8192  # as Python objects, rows take some twenty times the memory

Row = dict[Any, Any]


class _Mapped(NamedTuple):
    columns: dict[Column, pa.Array]
    altered: set[str]  # columns of the source that were changed or dropped
    kept: Sequence[int] | None  # where each row was in the chunk, if that is known


@dataclass(frozen=True)
class Mapper:
    hints: Hints
    plan: Plan
    salt: bytes = field(default_factory=lambda: os.urandom(16), repr=False)

    def apply(self, chunks: Iterable[Chunk]) -> Generator[Chunk, None, None]:
        for chunk in chunks:
            if not (self.hints.steps and chunk.rows_read):
                yield chunk
            elif self.hints.backend == "sqlalchemy":
                for part in sliced(chunk, min(self.hints.chunk_size, _ROWS_AT_ONCE)):
                    yield self._rebuilt(part, self._map_rows(part))
            else:
                for part in sliced(chunk, self.hints.chunk_size):
                    yield from (self._rebuilt(group, self._map_table(group)) for group in _by_note(part))

    def _map_rows(self, chunk: Chunk) -> _Mapped:
        known = {column.name: column for column in chunk.columns if column != UNFIT}
        arrays = {name: chunk.data[name].combine_chunks() for name in known}
        before = {name: objects.to_objects(arrays[name], known[name].type) for name in known}
        rows, kept = self._through_steps(objects.as_rows(before))
        if len(rows) < chunk.rows_read:
            arrays = {name: _take(array, kept) for name, array in arrays.items()}
            before = {name: [values[i] for i in kept] for name, values in before.items()}
        names = _names(rows) or list(known)
        gone = [name for name in known if name not in names]
        columns, altered = {}, set(gone)
        for name in names:
            values = [row.get(name) for row in rows]
            renamed = (old for old in gone if all(map(operator.is_, values, before[old])))
            if (origin := name if name in known else next(renamed, None)) is None:
                array, type_ = objects.from_objects(values)
            else:
                array, type_ = objects.after_map(values, before[origin], arrays[origin], known[origin].type)
            if name in known and array is not arrays[name]:
                altered.add(name)
            if self.plan.is_mapped and array.null_count == len(array):  # other rows may get another type
                array = pa.nulls(len(array))
            columns[_column(known.get(name), str(name), type_)] = array
        return _Mapped(columns, altered, kept)

    def _through_steps(self, rows: list[Row]) -> tuple[list[Row], list[int]]:
        kept = list(range(len(rows)))
        for step in self.hints.steps:
            answers = _call(step, rows)
            if step.is_filter:
                passed = [position for position, answer in enumerate(answers) if answer]
                rows, kept = [rows[i] for i in passed], [kept[i] for i in passed]
            elif odd := [kind for kind in set(map(type, answers)) if not issubclass(kind, dict)]:
                raise ConfigError(
                    f"The map {step.name} returned {odd[0].__name__}. It must return the row, as a dict. "
                    "To drop rows, use add_filter."
                )
            else:
                rows = answers
        return rows, kept

    def _map_table(self, chunk: Chunk) -> _Mapped:
        known = {column.name: column for column in chunk.columns if column != UNFIT}
        data = as_backend(chunk.data.select(list(known)), self.hints.backend)
        for step in self.hints.steps:
            (answer,) = _call(step, [data])
            if not step.is_filter:
                data = answer
            elif isinstance(answer, bool) or getattr(answer, "shape", None) == ():
                data = data if answer else data[:0]
            else:
                data = data.filter(answer) if isinstance(data, pa.Table) else data[answer]
            if not (hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")):
                raise ConfigError(
                    f"The map {step.name} returned {type(data).__name__}. It must return a table."
                )
        table = to_table(data)
        columns, altered = {}, known.keys() - table.column_names
        for name, values in zip(table.column_names, table.columns, strict=True):
            array, type_ = fit.natural(values)
            if name in known and (not self.plan.is_mapped or _all_in(array, chunk.data[name])):
                type_ = known[name].type  # which Arrow does not know if it is UUID or JSON
            elif name in known:
                altered.add(name)
            columns[_column(known.get(name), name, type_)] = array
        return _Mapped(columns, altered, range(len(table)) if len(table) == chunk.rows_read else None)

    def _rebuilt(self, chunk: Chunk, mapped: _Mapped) -> Chunk:
        plan, columns = self.plan, dict(mapped.columns)
        rows = len(next(iter(columns.values()), ()))
        if UNFIT in chunk.columns:
            # Rows whose places are not known came in a group with one note.
            notes = _take(chunk.data[UNFIT.name], mapped.kept or [0] * rows).to_pylist()
            names = {column.name for column in columns}
            columns[UNFIT] = pa.array([self._note(note, names) for note in notes], pa.string())
        if mapped.kept and mapped.altered.intersection(plan.key) and not plan.key_is_enforced:
            keys = (objects.to_objects(_take(chunk.data[name], mapped.kept), "") for name in plan.key)
            columns[ORIGIN] = pa.array(map(self._digest, zip(*keys, strict=True)), pa.binary())
        data = pa.Table.from_arrays(list(columns.values()), [column.name for column in columns])
        altered = (*chunk.altered, *sorted(mapped.altered if rows else ()))
        return Chunk(data, tuple(columns), chunk.rows_read, chunk.mark, altered)

    def _note(self, note: str | None, names: set[str]) -> str | None:
        """A map might have masked the text of an unfit value, so then only the fact of it is kept."""
        found = json.loads(note).items() if note else ()
        kept = {name: None if self.plan.is_mapped else text for name, text in found if name in names}
        return json.dumps(kept) if kept else None

    def _digest(self, key: tuple[Any, ...]) -> bytes:
        return hashlib.blake2b(repr(key).encode(), key=self.salt, digest_size=12).digest()


def sliced(chunk: Chunk, rows: int) -> Iterator[Chunk]:
    for start in range(0, len(chunk.data), rows):
        data = chunk.data.slice(start, rows)
        yield replace(chunk, data=data, rows_read=len(data))


def as_backend(table: pa.Table, backend: str) -> Any:
    if backend != "pandas":
        return table
    # NumPy's types would turn an integer column with a NULL into floats.
    return table.to_pandas(types_mapper=require("pandas", "pandas", 'backend="pandas"').ArrowDtype)


def to_table(data: Any) -> pa.Table:
    is_pandas = type(data).__module__.startswith("pandas")
    return pa.Table.from_pandas(data, preserve_index=False) if is_pandas else pa.table(data)


def _by_note(chunk: Chunk) -> Iterator[Chunk]:
    """A map may reorder a table, so rows with the same unfit values go through it together."""
    if UNFIT not in chunk.columns:
        yield chunk
        return
    groups: dict[str | None, list[int]] = {}
    for position, note in enumerate(chunk.data[UNFIT.name].to_pylist()):
        groups.setdefault(note, []).append(position)
    yield from (replace(chunk, data=chunk.data.take(rows), rows_read=len(rows)) for rows in groups.values())


def _call(step: Step, items: list[Any]) -> list[Any]:
    try:
        return [step.fn(item) for item in items]
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        # The message may quote a value that the map was meant to hide. A name from its code is safe.
        code = getattr(step.fn, "__code__", None)
        is_safe = code and error.args and isinstance(error.args[0], str) and error.args[0] in code.co_consts
        what = f"{type(error).__name__}: {error.args[0]}" if is_safe else type(error).__name__
        raise ConfigError(
            f"The {'filter' if step.is_filter else 'map'} {step.name} raised {what}{where}. "
            "Mend it, and remember that a value may be None."
        ) from None


def _names(rows: list[Row]) -> list[Any]:
    """Every key of the rows, in the order in which they first appear."""
    first = rows[0] if rows else {}
    if len(set().union(*rows)) == len(first):
        return list(first)
    return list(dict.fromkeys(name for row in rows for name in row))


def _column(known: Column | None, name: str, type_: str) -> Column:
    return replace(known, nullable=True) if known and known.type == type_ else Column(name, type_)


def _take(values: pa.Array | pa.ChunkedArray, rows: Sequence[int]) -> pa.Array:
    whole = values if isinstance(values, pa.Array) else values.combine_chunks()
    return whole.take(pa.array(rows, pa.int64()))


def _all_in(values: pa.Array, original: pa.ChunkedArray) -> bool:
    """Whether a column holds the values that it had, though maybe fewer or in another order."""
    before = original.combine_chunks()
    if values.type != before.type:
        return False
    if values.equals(before) or pa.types.is_nested(values.type):
        return True
    if len(values) == len(before) and len(values.unique()) < len(before.unique()):
        return False
    return bool(pc.all(pc.is_in(values, before), min_count=0).as_py())
