"""The rows that a function under `@resource` yields, as a source."""

from __future__ import annotations

import datetime as dt
import itertools
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from sql_source.core import duck
from sql_source.core.audit import StepName
from sql_source.core.change_set import ChangeSet, Origin, Position
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError, SqlSourceError
from sql_source.core.schema import Column, TableSchema
from sql_source.sources.hints import Hints, Incremental
from sql_source.sources.maps import Mapper
from sql_source.sources.memory import to_chunk
from sql_source.sources.resource import Resource, Source
from sql_source.sources.source import ScanOptions, TableSource
from sql_source.sources.sql.cursor_types import span
from sql_source.sources.values import objects

Producer = Callable[[Incremental[Any] | None], Any]  # given the cursor, it returns the items

# The name of the resource whose function is running.
producing: ContextVar[str | None] = ContextVar("producing", default=None)
_END = object()
_TO_DICT = ("model_dump", "asdict", "_asdict")  # of pydantic, of our results, and of named tuples


@dataclass(eq=False)
class RowsSource(TableSource):
    """Each read calls the function again. Its items are dicts, lists of dicts, Arrow tables or DataFrames."""

    name: str
    produce: Producer
    max_items: int | None = None

    def __post_init__(self) -> None:
        self.origin = Origin("", "", self.name)
        self.step_names = [StepName("map", "resource")]  # as after a map, any row may bring a new column

    def changes(self, options: ScanOptions) -> ChangeSet:
        # There is no source for the copy to equal, so rows are added unless the user says otherwise.
        hints = replace(options.hints, write_disposition=options.hints.write_disposition or "append")
        spec, last = hints.incremental, options.position
        if options.is_whole and not spec and hints.disposition in ("append", "merge"):
            raise ConfigError(
                "Its function has no cursor and may yield only the newest rows, so older ones would look "
                "deleted. Reconcile the other tables, or load this one anew with refresh='drop_data'."
            )
        continues = spec and last.cursor == spec.cursor_path and hints.disposition != "replace"
        mark = last.mark if continues and not (hints.is_backfill or options.is_whole) else None
        owner = last.data.get("resource")
        if mark is not None and owner not in (None, options.resource_name):
            raise ConfigError(
                f"This table's cursor belongs to the resource {owner}, so it would skip rows of "
                f"{options.resource_name}. Give each resource a table of its own, or yield the rows of both "
                f"from one. If it is the same resource under a new name, give it name={owner!r}."
            )
        cursor = spec and _resumed(spec, mark)

        # A column that no row has today is NULL in these rows, and has not left the source.
        seen = dict.fromkeys(last.data.get("columns", ()))
        chunks = self._chunks(cursor, hints, seen)
        first = next(chunks, None) or _placeholder(hints, seen)
        if hints.delete_marker:
            first = _with_columns(first, [hints.delete_marker])
        schema = TableSchema(self.origin.table, first.columns)
        plan = hints.plan(schema)
        rows: Iterable[Chunk] = itertools.chain([first], chunks)
        if cursor and plan.cursor:
            rows = map(_Range(cursor, plan.cursor).narrowed, rows)

        def position(marks: list[Any]) -> Position:
            if not spec or hints.is_backfill or options.is_whole:
                return replace(last, data={"columns": list(seen), "resource": owner})
            found = [each for each in (mark, *marks) if each is not None]
            data = {"columns": list(seen), "resource": options.resource_name}
            return Position(data, spec.cursor_path, _furthest(spec)(found, default=None))

        return ChangeSet(schema, replace(plan, is_mapped=True), Mapper(hints, plan).apply(rows), position)

    def _chunks(
        self, cursor: Incremental[Any] | None, hints: Hints, seen: dict[str, None]
    ) -> Generator[Chunk, None, None]:
        left = hints.limit
        for batch in _batches(itertools.islice(self._items(cursor), self.max_items), hints.chunk_size):
            chunk = to_chunk(self.origin.table, batch)
            seen.update(dict.fromkeys(chunk.data.column_names))
            data = chunk.data[:left]
            yield _with_columns(replace(chunk, data=data, rows_read=len(data)), seen)
            if left is not None and not (left := left - len(data)):
                return

    def _items(self, cursor: Incremental[Any] | None) -> Iterator[Any]:
        items = self._run_user_code(lambda: iter(as_items(self.produce(cursor))))
        while (item := self._run_user_code(lambda: next(items, _END))) is not _END:
            yield item

    def _run_user_code(self, step: Callable[[], Any]) -> Any:
        """Turn an error into one that fails only this table. Its text may hold a secret, so it is hidden."""
        token = producing.set(self.origin.table)
        try:
            return step()
        except SqlSourceError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((f for f in frames if Path(f.filename).parent != Path(__file__).parent), frames[-1])
            raise SourceError(
                f"The resource {self.origin.table} raised {type(error).__name__} at {frame.filename}, "
                f"line {frame.lineno}. Its text may hold a secret. "
                "To see it, call the resource's __wrapped__()."
            ) from None
        finally:
            producing.reset(token)


def as_items(data: Any) -> Any:
    """One row or one table is one item."""
    is_row = isinstance(data, Mapping) or is_dataclass(data) or any(hasattr(data, name) for name in _TO_DICT)
    return [data] if data is None or is_row or hasattr(data, "__arrow_c_stream__") else data


def _batches(items: Iterable[Any], size: int) -> Iterator[Any]:
    """Tables as they are, and dicts in lists of about this size."""
    rows: list[Any] = []
    for item in items:
        if isinstance(item, Resource | Source):
            raise ConfigError(
                "A resource yields rows. To give it another resource, return that, or use @source."
            )
        is_table = hasattr(item, "__arrow_c_stream__")
        if not is_table:
            # A generator may change one dict, and yield it again.
            rows += [_row(row) for row in (item if isinstance(item, list) else [item]) if row is not None]
        if rows and (is_table or len(rows) >= size):
            yield rows
            rows = []
        if is_table:
            yield item
    if rows:
        yield rows


def _row(item: Any) -> dict[Any, Any]:
    """As in dlt, an object's fields are its columns, and a plain value is a row with one column."""
    if isinstance(item, Mapping):
        return dict(item)
    for method in _TO_DICT:
        if hasattr(item, method):
            return dict(getattr(item, method)())
    return asdict(item) if is_dataclass(item) and not isinstance(item, type) else {"value": item}


def _with_columns(chunk: Chunk, names: Iterable[str]) -> Chunk:
    for name in [name for name in names if name not in chunk.data.column_names]:
        data = chunk.data.append_column(name, pa.nulls(len(chunk.data)))
        chunk = replace(chunk, data=data, columns=(*chunk.columns, Column(name, "VARCHAR")))
    return chunk


def _placeholder(hints: Hints, seen: Iterable[str]) -> Chunk:
    """An empty chunk for a function that yields nothing. A new table has its columns until rows come."""
    spec, order = hints.incremental or Incremental(), hints.version_order
    keys = [
        hints.primary_key,
        hints.merge_key,
        spec.primary_key,
        spec.cursor_path,
        order and order[0],
    ]
    named = [name for key in filter(None, keys) for name in ([key] if isinstance(key, str) else key)]
    names = list(dict.fromkeys([*seen, *named])) or ["value"]
    columns = tuple(Column(name, "VARCHAR") for name in names)
    return Chunk(pa.table({name: pa.nulls(0) for name in names}), columns, 0)


def _furthest(spec: Incremental[Any]) -> Any:
    return min if spec.falling else max


def _resumed(spec: Incremental[Any], mark: Any) -> Incremental[Any]:
    """The cursor with its range starting at the mark, less any lag. The load drops the rows that it has."""
    if mark is None:
        return spec
    if spec.lag:
        if isinstance(mark, str):
            raise ConfigError(f"lag needs times or numbers, but {spec.cursor_path} is text. Yield datetimes.")
        lag = span(spec.lag, type(mark) is dt.date) if isinstance(mark, dt.date) else type(mark)(spec.lag)
        mark = mark + lag if spec.falling else mark - lag
        if not _Range(spec, spec.cursor_path).includes(objects.from_objects([mark])[0])[0].as_py():
            return spec
    return replace(spec, initial_value=mark, range_start="closed")


class _Range:
    """A cursor's range, applied to rows that the function has yielded already."""

    def __init__(self, spec: Incremental[Any], column: str) -> None:
        self._spec, self._column = spec, column

    def narrowed(self, chunk: Chunk) -> Chunk:
        if not len(values := chunk.data[self._column]):
            return chunk
        if values.null_count and self._spec.on_cursor_value_missing == "raise":
            raise SourceError(
                f"The cursor {self._column} is missing in some rows. Set on_cursor_value_missing."
            )
        data = chunk.data.filter(self.includes(values))
        furthest = duck.compute(f"{_furthest(self._spec).__name__}(v)", v=data[self._column]).column(0)
        return replace(chunk, data=data, rows_read=len(data), mark=furthest[0].as_py())

    def includes(self, values: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        spec = self._spec
        after, before = "<>" if spec.falling else "><"
        bounds = [(after, spec.range_start, spec.initial_value), (before, spec.range_end, spec.end_value)]
        conditions = [
            f"v {sign}{'=' if end == 'closed' else ''} {duck.literal(value)}"
            for sign, end, value in bounds
            if value is not None
        ]
        takes_missing = spec.on_cursor_value_missing == "include" and spec.end_value is None
        try:
            inside = f"CASE WHEN v ISNULL THEN {takes_missing} ELSE {' AND '.join(conditions) or True} END"
            return duck.compute(inside, v=values).column(0)
        except duckdb.Error:
            raise ConfigError(
                f"The values of the cursor {self._column} do not compare with its range. Give them one type."
            ) from None
