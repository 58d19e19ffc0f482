"""Run a resource's maps and filters over its chunks."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import json
import operator
import os
import traceback
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core.change_set import Plan
from sql_source.core.chunk import ORIGIN, UNFIT, Chunk, Role
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, require
from sql_source.core.schema import Column
from sql_source.sources.hints import Hints, Step
from sql_source.sources.values import fit, objects

_ROWS_AT_ONCE = 8192  # as Python objects, rows take some twenty times the memory
_ROWS_MAPPED_TWICE = 200
_WAYS_TO_SETTINGS = {"environ", "getenv", "secrets", "config"}

Row = dict[Any, Any]


class _Mapped(NamedTuple):
    columns: dict[Column, pa.Array]
    altered: set[str]  # columns of the source that were changed or dropped
    kept: Sequence[int] | None  # where each row was in the chunk, if that is known
    renamed: Mapping[str, str] = {}  # the new name of each column that only got one


@dataclass(frozen=True)
class Mapper:
    hints: Hints
    plan: Plan
    salt: bytes = field(default_factory=lambda: os.urandom(16), repr=False)
    rejects_keys: bool = False  # name the keys of the rows that the steps drop, as deletes

    def apply(self, chunks: Iterable[Chunk]) -> Generator[Chunk, None, None]:
        for chunk in chunks:
            if not (self.hints.steps and chunk.rows_read):
                yield chunk
                continue
            if chunk.role is Role.AUDITED and not self._is_repeatable(chunk):
                chunk = replace(chunk, role=Role.UNREPEATABLE)
            kept, altered = 0, set[str]()
            for mapped in self._mapped(chunk):
                kept += len(mapped.data)
                altered.update(mapped.altered)
                yield mapped
            # All of its keys are named, since a delete yields to an upsert of the same key.
            key, may_reject = (
                self.plan.key or self.plan.merge_key,
                kept < chunk.rows_read or self.hints.yields,
            )
            if self.rejects_keys and may_reject and altered.isdisjoint(key):
                columns = tuple(column for column in chunk.columns if column.name in key)
                keys = chunk.data.select([column.name for column in columns])
                yield Chunk(keys, columns, chunk.rows_read, role=Role.DELETE)

    def _mapped(self, chunk: Chunk) -> Iterator[Chunk]:
        if self.hints.backend == "sqlalchemy":
            for part in sliced(chunk, min(self.hints.chunk_size, _ROWS_AT_ONCE)):
                yield self._rebuilt(part, self._map_rows(part))
            return
        for part in sliced(chunk, self.hints.chunk_size):
            groups = _by_unfit_columns(part) if self.plan.is_mapped else [part]
            yield from (self._rebuilt(group, self._map_table(group)) for group in groups)

    def _is_repeatable(self, chunk: Chunk) -> bool:
        """Whether the steps give the same answer twice, for some of a chunk's rows."""
        sample = next(sliced(chunk, _ROWS_MAPPED_TWICE))
        first, second = ([repr(part.data.to_pydict()) for part in self._mapped(sample)] for _ in range(2))
        return first == second

    def _map_rows(self, chunk: Chunk) -> _Mapped:
        known = {column.name: column for column in chunk.columns if column != UNFIT}
        arrays = {name: chunk.data[name].combine_chunks() for name in known}
        before = {name: objects.to_objects(arrays[name], known[name].type) for name in known}
        rows, kept = self._through_steps(objects.as_rows(before))
        if len(rows) < chunk.rows_read or self.hints.yields:
            arrays = {name: _take(array, kept) for name, array in arrays.items()}
            before = {name: [values[i] for i in kept] for name, values in before.items()}
        names = _names(rows) or list(known)
        gone = [name for name in known if name not in names]
        columns, altered, new_names = {}, set(gone), {}
        for name in names:
            values = [row.get(name) for row in rows]
            renamed = (old for old in gone if all(map(operator.is_, values, before[old])))
            if (origin := name if name in known else next(renamed, None)) is None:
                array, type_ = objects.from_objects(values)
            else:
                array, type_ = objects.after_map(values, before[origin], arrays[origin], known[origin].type)
                new_names[origin] = str(name)
            if name in known and array is not arrays[name]:
                altered.add(name)
            if self.plan.is_mapped and array.null_count == len(array):  # other rows may get another type
                array = pa.nulls(len(array))
            columns[_column(known.get(name), str(name), type_)] = array
        return _Mapped(columns, altered, kept, new_names)

    def _through_steps(self, rows: list[Row]) -> tuple[list[Row], list[int]]:
        kept = list(range(len(rows)))
        for step in self.hints.steps:
            answers = _call(step, rows)
            if step.yields:
                kept = [place for place, made in zip(kept, answers, strict=True) for _ in made]
                answers = [row for made in answers for row in made]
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
        kept = np.arange(len(data))  # the rows' places in the chunk, as long as no map may have moved them
        for step in self.hints.steps:
            (answer,) = _call(step, [data])
            if step.yields:
                data = _joined(step, answer, self.hints.backend) if answer else data[:0]
            elif not step.is_filter:
                data = answer
            elif isinstance(answer, bool) or getattr(answer, "shape", None) == ():
                data, kept = (data, kept) if answer else (data[:0], kept[:0])
            else:
                if UNFIT in chunk.columns and not self.plan.is_mapped:
                    kept = pa.array(kept).filter(pa.array(answer, pa.bool_())).to_numpy()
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
        made = [name for name in table.column_names if name not in known] if UNFIT in chunk.columns else []
        gone = known.keys() - table.column_names
        renamed = {old: new for old in gone for new in made if _are_both_null(table[new], chunk.data[old])}
        return _Mapped(columns, altered, kept.tolist() if len(table) == len(kept) else None, renamed)

    def _rebuilt(self, chunk: Chunk, mapped: _Mapped) -> Chunk:
        plan, columns = self.plan, dict(mapped.columns)
        rows = len(next(iter(columns.values()), ()))
        if UNFIT in chunk.columns:
            # Rows whose places are not known came in a group with the same unfit columns.
            notes = _take(chunk.data[UNFIT.name], mapped.kept or [0] * rows).to_pylist()
            names = {column.name: column.name for column in columns} | dict(mapped.renamed)
            columns[UNFIT] = pa.array([self._note(note, names) for note in notes], pa.string())
        if mapped.kept and mapped.altered.intersection(plan.key) and not plan.has_unique_key:
            keys = (objects.to_objects(_take(chunk.data[name], mapped.kept), "") for name in plan.key)
            columns[ORIGIN] = pa.array(map(self._digest, zip(*keys, strict=True)), pa.binary())
        data = pa.Table.from_arrays(list(columns.values()), [column.name for column in columns])
        altered = (*chunk.altered, *sorted(mapped.altered if rows else ()))
        return Chunk(data, tuple(columns), max(chunk.rows_read, rows), chunk.mark, altered, chunk.role)

    def _note(self, note: str | None, names: Mapping[str, str]) -> str | None:
        """A map might have masked the text of an unfit value, so then only the fact of it is kept."""
        found = json.loads(note).items() if note else ()
        kept = {names[name]: None if self.plan.is_mapped else text for name, text in found if name in names}
        return json.dumps(kept) if kept else None

    def _digest(self, key: tuple[Any, ...]) -> bytes:
        return hashlib.blake2b(repr(key).encode(), key=self.salt, digest_size=12).digest()


def behaviour(fn: Callable[..., Any], columns: Collection[str]) -> list[Any]:
    """What can be seen of a map's behaviour.

    That is its code and its helpers', the plain values and settings that they use, such as a salt, and the
    columns that their lists name. The rest of a list, and an object's numbers, may grow in a run.
    """
    seen: set[int] = set()

    def facts(value: Any, module: str | None = None) -> Iterator[Any]:
        if isinstance(value, str | bytes | int | float):
            yield value
        elif isinstance(value, list | tuple | Set | Mapping):
            yield from sorted(item for item in value if isinstance(item, str) and item in columns)
        elif callable(value) and id(value) not in seen:
            seen.add(id(value))
            if inspect.isfunction(value) and module in (None, value.__module__):  # not a library's
                yield _instructions(value.__code__)
                yield from _settings_read(value.__code__)
                module = value.__module__
            elif module and not isinstance(value, functools.partial):
                return
            for part in _parts(value):
                yield from facts(part, module)

    return [type(fn).__qualname__, *facts(fn)]


def _parts(fn: Callable[..., Any]) -> list[Any]:
    """The functions and values that a callable is made of."""
    if isinstance(fn, functools.partial):
        return [fn.func, *fn.args, *fn.keywords.values()]
    if inspect.isfunction(fn):
        outside = inspect.getclosurevars(fn)
        inner = (name for code in fn.__code__.co_consts if inspect.iscode(code) for name in code.co_names)
        defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
        return [
            *outside.nonlocals.values(),
            *outside.globals.values(),
            *map(fn.__globals__.get, inner),
            *defaults,
        ]
    owner, method = (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn, type(fn).__call__)
    attributes = [
        value for value in getattr(owner, "__dict__", {}).values() if type(value) not in (int, float)
    ]
    return [method, *attributes] if inspect.isfunction(method) else []


def _settings_read(code: CodeType) -> Iterator[Any]:
    """The variables and settings that a function names, as in `os.environ["SALT"]` or `secrets["salt"]`."""
    config = Config() if _WAYS_TO_SETTINGS.intersection(code.co_names) else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _settings_read(constant)
        elif config and isinstance(constant, str):
            found = os.environ.get(constant) or config.as_written(*constant.split("."))
            yield from [found] if isinstance(found, str | int | float) else []


def _instructions(code: CodeType) -> list[Any]:
    """A function's code, without the file and the lines that it stands on."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [code.co_code, code.co_names, list(map(constant, code.co_consts))]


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


def _joined(step: Step, tables: list[Any], backend: str) -> Any:
    if not all(hasattr(table, "__arrow_c_stream__") for table in tables):
        raise ConfigError(f'The map {step.name} must yield tables. To yield dicts, use backend="sqlalchemy".')
    return as_backend(pa.concat_tables(map(to_table, tables), promote_options="permissive"), backend)


def _by_unfit_columns(chunk: Chunk) -> Iterator[Chunk]:
    """A map may reorder a table, so rows with unfit values in the same columns go through it together."""
    if UNFIT not in chunk.columns:
        yield chunk
        return
    groups: dict[tuple[str, ...], list[int]] = {}
    for position, note in enumerate(chunk.data[UNFIT.name].to_pylist()):
        groups.setdefault(tuple(json.loads(note)) if note else (), []).append(position)
    yield from (replace(chunk, data=chunk.data.take(rows), rows_read=len(rows)) for rows in groups.values())


def _call(step: Step, items: list[Any]) -> list[Any]:
    try:
        if step.yields:  # a generator may change one dict, and yield it again
            return [
                [copy.copy(made) if isinstance(made, dict) else made for made in step.fn(item)]
                for item in items
            ]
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


def _are_both_null(values: pa.ChunkedArray, original: pa.ChunkedArray) -> bool:
    """That is all there is to see of a renamed column, in a group of rows where it is unfit."""
    return bool(
        values.type == original.type
        and (values.null_count, original.null_count) == (len(values), len(original))
    )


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
