"""Rows from a SQL database."""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.core import tagged
from sql_source.core.chunk import Chunk
from sql_source.core.config import flag
from sql_source.extract import catalog
from sql_source.extract.cursor import Cursor
from sql_source.extract.database import Cancelled, Database, Interrupted
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Selection
from sql_source.extract.sizing import TooNarrow
from sql_source.flow import piecewise
from sql_source.flow.feed import Feed, Origin, Progress, ReadAgain, Reading, Request
from sql_source.flow.hints import SECTION, Hints
from sql_source.flow.maps import Mapper
from sql_source.flow.retry import Retries
from sql_source.load.plan import Plan

_PIECE_ROWS = 100_000  # to begin with, if a cancelled read gave no rows to go by


class SqlFeed(Feed):
    def __init__(
        self,
        database: Database,
        origin: Origin,
        select: Callable[[Hints], Selection],
        expect: Callable[[], None] = lambda: None,
        forget: Callable[[], None] = lambda: None,
    ) -> None:
        """`select` reflects the table or query, when a run opens it."""
        self.database, self.origin = database, origin
        self._select, self._expect, self._forget = select, expect, forget
        self._reader = Reader(database)
        self._piece_rows: int | None = None  # set once one statement has proved too long
        self._interruptions = 0

    @property
    def max_parallel(self) -> int:
        return self.database.max_connections if self.database.allows_threads else 1

    def announce(self) -> None:
        self._expect()

    def open(self, request: Request) -> Reading:
        hints, reader = request.hints, self._reader
        reader.fast = request.config.value(*SECTION, "fast_reader", kind=flag, default=True)
        reader.recall(request.progress.get("extents", {}))
        table = self._select(hints)
        chosen = table.only(hints.chosen(table.schema)).schema
        plan = hints.plan(replace(table.schema, key=chosen.key))
        # A mark holds only for the rows that it was taken on, loaded in the same way.
        identity = _digest(_rendered(table), plan.disposition, sorted(plan.key))
        saved = (
            request.progress
            if request.progress.get("identity") == identity and plan.disposition != "replace"
            else {}
        )
        rows, cursor = self._narrow(table, plan, request, saved)
        read = _Read(reader, cursor, Mapper(hints, plan), set(chosen.names), request)
        wanted = read.columns if hints.steps or not (request.keys_only and plan.key) else set(plan.key)
        rows = rows.only({*wanted, *([plan.cursor] if plan.cursor else [])})

        def progress(marks: list[Any]) -> Progress:
            kept = request.progress if plan.may_be_stale else {"identity": identity}
            moved = {"cursor": cursor.advanced(marks)} if cursor and not plan.may_be_stale else {}
            return {**kept, **moved, "extents": reader.remembered()}

        # Only the source can order text, so then the order of arrival tells which version is the newest.
        plan = replace(plan, cursor=None) if cursor and not cursor.is_ordered_here and plan.merges else plan
        return Reading(rows.schema, plan, self._chunks(read, rows, saved), progress)

    def query(self, sql: str) -> pa.Table:
        reader = Reader(self.database)
        selection = catalog.select_query(self.database, "the query", sql)
        selection = reader.sized(selection, self.database.dialect.doubtful(selection))
        tables = [chunk.data.select(selection.schema.names) for chunk in reader.chunks(selection)]
        return pa.concat_tables([empty(selection.schema.columns), *tables])

    def close(self) -> None:
        self._forget()
        self._reader, self._piece_rows, self._interruptions = Reader(self.database), None, 0
        self.database.close()

    def _narrow(
        self, table: Selection, plan: Plan, request: Request, saved: Progress
    ) -> tuple[Selection, Cursor | None]:
        hints = request.hints
        if not hints.incremental or not plan.cursor:
            return table if hints.limit is None else table.first(hints.limit), None
        unsized = {plan.cursor} & table.unsized if "cursor" not in saved else ()
        cursor = Cursor(
            hints.incremental, self.database, self._reader.sized(table, unsized), saved.get("cursor", {})
        )
        has_versions = plan.merges and not plan.key_is_enforced
        rows = cursor.narrow(
            hints.limit, in_order=has_versions and (plan.is_mapped or not cursor.is_ordered_here)
        )
        return replace(rows, schema=table.schema), cursor

    def _chunks(self, read: _Read, rows: Selection, saved: Progress) -> Generator[Chunk, None, None]:
        request, plan, cursor = read.request, read.mapper.plan, read.cursor
        # A cursor can stand in for a key: a row that moves on between two pieces is a newer version.
        key = (
            plan.key
            if plan.key and not rows.order
            else [cursor.column.name]
            if cursor and not rows.order
            else []
        )
        folder = request.folder if key and rows.limit is None else None
        done, size = (
            None,
            self._piece_rows or request.config.value(*SECTION, "piece_rows", kind=int, default=None),
        )
        if folder and (size or folder.exists()):
            fingerprint = _digest(_rendered(rows), repr(saved), self.origin, _code(request.hints))
            done = piecewise.Pieces.resume(folder, fingerprint)
            if size and not done:
                done = piecewise.Pieces(fingerprint, size, cursor.ask_mark(rows) if cursor else None)
        if folder and done:
            if cursor:
                cursor.pin(done.ceiling)
            retries = Retries.configured(request.config)
            yield from piecewise.read(done, folder, self.database, rows, key, read.chunks, retries)
            return
        received = 0
        try:
            with closing(read.chunks(rows)) as chunks:
                for chunk in chunks:
                    received += chunk.rows_read
                    yield chunk
        except Interrupted as error:
            self._interruptions += 1
            if not folder and isinstance(error, Cancelled) and self._interruptions > 1:
                raise piecewise.refuse_without_key(error) from None
            if folder and (isinstance(error, Cancelled) or self._interruptions > 1):
                self._piece_rows = received // 2 or _PIECE_ROWS
                raise ReadAgain from None
            raise


class _Read:
    """From a selection to mapped chunks, each with the cursor's mark."""

    def __init__(
        self, reader: Reader, cursor: Cursor | None, mapper: Mapper, columns: set[str], request: Request
    ) -> None:
        self.reader, self.cursor, self.mapper, self.columns, self.request = (
            reader,
            cursor,
            mapper,
            columns,
            request,
        )

    def chunks(self, rows: Selection) -> Generator[Chunk, None, None]:
        doubtful = None if self.request.can_restart else self.reader.database.dialect.doubtful(rows)
        sized = self.reader.sized(rows, doubtful)
        try:
            with closing(self.reader.chunks(sized)) as chunks:
                yield from self.mapper.apply(self._observed(chunks, sized))
        except TooNarrow as error:
            self.reader.widen(rows, error)
            raise ReadAgain from None

    def _observed(self, chunks: Iterator[Chunk], rows: Selection) -> Iterator[Chunk]:
        is_empty = True
        for chunk in chunks:
            is_empty = False
            yield self._without_excluded(self.cursor.observe(chunk) if self.cursor else chunk)
        if is_empty:
            yield self._without_excluded(Chunk(empty(rows.schema.columns), rows.schema.columns, 0))

    def _without_excluded(self, chunk: Chunk) -> Chunk:
        """The cursor's column is read even when the user leaves it out."""
        if not self.cursor or (name := self.cursor.column.name) in self.columns:
            return chunk
        columns = tuple(column for column in chunk.columns if column.name != name)
        return replace(chunk, data=chunk.data.drop_columns(name), columns=columns, has_cursor=False)


def _rendered(selection: Selection) -> str:
    """The rows that a selection stands for, whichever columns they have today."""
    if not (selection.filters or hasattr(selection.source, "element")):
        return ""
    compiled = selection.select(selection.source.c[0]).compile()
    return f"{compiled} {compiled.params}"


def _code(hints: Hints) -> list[Any]:
    codes = [getattr(step.fn, "__code__", None) for step in hints.steps]
    return [
        hints.included_columns,
        hints.excluded_columns,
        *(code and marshal.dumps(code, 2) for code in codes),
    ]


def _digest(*facts: Any) -> str:
    return hashlib.sha256(tagged.dumps(facts).encode()).hexdigest()[:16]
