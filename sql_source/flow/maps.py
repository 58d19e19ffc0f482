"""Run a resource's maps and filters over its chunks."""

from __future__ import annotations

import hashlib
import json
import os
import traceback
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core.chunk import ORIGIN, UNFIT, Chunk
from sql_source.core.errors import ConfigError, require
from sql_source.core.schema import Column
from sql_source.extract import fit, objects
from sql_source.flow.hints import Hints, Step
from sql_source.load.plan import Plan

_ROWS_AT_ONCE = 8192  # as Python objects, rows take some twenty times the memory


@dataclass(frozen=True)
class Mapper:
    hints: Hints
    plan: Plan
    salt: bytes = field(default_factory=lambda: os.urandom(16), repr=False)

    def apply(self, chunks: Iterable[Chunk]) -> Generator[Chunk, None, None]:
        by_rows = self.hints.backend == "sqlalchemy"
        size = min(self.hints.chunk_size, _ROWS_AT_ONCE) if by_rows else self.hints.chunk_size
        for chunk in chunks:
            if not (self.hints.steps and chunk.rows_read):
                yield chunk
                continue
            for part in sliced(chunk, size):
                for group, note in _by_unfit_columns(part):
                    mapped = self._map_rows(group) if by_rows else self._map_table(group)
                    yield self._with_note(mapped, note)

    def _map_rows(self, chunk: Chunk) -> Chunk:
        arrays = {c.name: chunk.data[c.name].combine_chunks() for c in chunk.columns}
        before = {c.name: objects.to_objects(arrays[c.name], c.type) for c in chunk.columns}
        rows = [dict(zip(before, values)) for values in zip(*before.values())]  # noqa: B905
        kept = list(range(len(rows)))
        for step in self.hints.steps:
            answers = _call(step, rows)
            if step.is_filter:
                passed = [position for position, answer in enumerate(answers) if answer]
                rows, kept = [rows[i] for i in passed], [kept[i] for i in passed]
            elif odd := [kind for kind in set(map(type, answers)) if not issubclass(kind, dict)]:
                raise ConfigError(
                    f"The map {_name(step)} returned {odd[0].__name__}. It must return the row, as a dict. "
                    "To drop rows, use add_filter."
                )
            else:
                rows = answers
        if len(rows) < chunk.rows_read:
            positions = pa.array(kept, pa.int64())
            arrays = {name: array.take(positions) for name, array in arrays.items()}
            before = {name: [values[i] for i in kept] for name, values in before.items()}
        known = {column.name: column for column in chunk.columns}
        columns: dict[Column, pa.Array] = {}
        for name in _names(rows) or before:
            values = [row.get(name) for row in rows]
            if name in known:
                array, type_ = objects.after_map(values, before[name], arrays[name], known[name].type)
            else:
                array, type_ = objects.from_objects(values)
            columns[_column(known.get(name), str(name), type_)] = array
        by_name = {column.name: array for column, array in columns.items()}
        key = self.plan.key
        if key and self.plan.is_mapped and not self.plan.key_is_enforced:
            keys = zip(*(before[name] for name in key), strict=True)
            digests = [
                hashlib.blake2b(repr(k).encode(), key=self.salt, digest_size=12).digest() for k in keys
            ]
            columns[ORIGIN] = pa.array(digests, pa.binary())
        cursor = self.plan.cursor
        return _rebuilt(chunk, columns, cursor is None or by_name.get(cursor) is arrays[cursor])

    def _map_table(self, chunk: Chunk) -> Chunk:
        data = as_backend(chunk.data, self.hints.backend)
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
                    f"The map {_name(step)} returned {type(data).__name__}. It must return a table."
                )
        table = to_table(data)
        known = {column.name: column for column in chunk.columns}
        columns = {}
        for name, values in zip(table.column_names, table.columns, strict=True):
            array, type_ = fit.natural(values)
            if name in known and known[name].type in ("UUID", "JSON") and _all_in(array, chunk.data[name]):
                type_ = known[name].type
            columns[_column(known.get(name), name, type_)] = array
        cursor = self.plan.cursor
        is_kept = cursor is None or (
            cursor in table.column_names and _all_in(table[cursor], chunk.data[cursor])
        )
        return _rebuilt(chunk, columns, is_kept)

    def _with_note(self, chunk: Chunk, unfit: dict[str, str | None]) -> Chunk:
        """A map might have masked the text of an unfit value, so only the fact of it is kept."""
        note = {
            name: None if self.plan.is_mapped else text
            for name, text in unfit.items()
            if name in chunk.data.column_names
        }
        if not note:
            return chunk
        notes = pa.array([json.dumps(note)] * len(chunk.data), pa.string())
        return replace(
            chunk, data=chunk.data.append_column(UNFIT.name, notes), columns=(*chunk.columns, UNFIT)
        )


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


def _by_unfit_columns(chunk: Chunk) -> Iterator[tuple[Chunk, dict[str, str | None]]]:
    """Rows with the same unfit values go through the maps together, so their note can follow them."""
    if UNFIT not in chunk.columns:
        yield chunk, {}
        return
    groups: dict[str | None, list[int]] = {}
    for position, note in enumerate(chunk.data[UNFIT.name].to_pylist()):
        groups.setdefault(note, []).append(position)
    plain = chunk.data.drop_columns(UNFIT.name)
    for note, rows in groups.items():
        yield Chunk(plain.take(rows), chunk.columns[:-1], len(rows), chunk.mark), json.loads(note or "{}")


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
            f"The {'filter' if step.is_filter else 'map'} {_name(step)} raised {what}{where}. "
            "Mend it, and remember that a value may be None."
        ) from None


def _name(step: Step) -> str:
    return getattr(step.fn, "__name__", type(step.fn).__name__)


def _names(rows: list[dict[Any, Any]]) -> list[Any]:
    names = dict.fromkeys(rows[0] if rows else ())
    for row in rows:
        if row.keys() != names.keys():
            names.update(row)
    return list(names)


def _column(known: Column | None, name: str, type_: str) -> Column:
    return replace(known, nullable=True) if known and known.type == type_ else Column(name, type_)


def _all_in(values: Any, original: pa.ChunkedArray) -> bool:
    if values.type != original.type:
        return False
    return bool(pc.all(pc.is_in(values, original.combine_chunks()), min_count=0).as_py())


def _rebuilt(chunk: Chunk, columns: dict[Column, pa.Array], has_cursor: bool) -> Chunk:
    data = pa.Table.from_arrays(list(columns.values()), [column.name for column in columns])
    return Chunk(data, tuple(columns), chunk.rows_read, chunk.mark, has_cursor or not len(data))
