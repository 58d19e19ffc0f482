"""Rows from a SQL database."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.core import tagged
from sql_source.core.config import flag
from sql_source.extract import catalog, spelling
from sql_source.extract.cursor import Cursor
from sql_source.extract.database import Database
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Selection
from sql_source.flow.feeds.bookmark import behaviour
from sql_source.flow.feeds.course import Course
from sql_source.flow.feeds.feed import Feed, KeyLookUp, Origin, Progress, Reading, Request
from sql_source.flow.feeds.maps import Mapper
from sql_source.flow.feeds.sql_read import SqlRead
from sql_source.flow.hints import SECTION, Hints
from sql_source.load.plan import Plan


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
        self._reader, self._course = Reader(database), Course()

    @property
    def max_parallel(self) -> int:
        return self.database.max_connections if self.database.allows_threads else 1

    @property
    def serves_any_thread(self) -> bool:
        return self.database.has_own_pool

    def announce(self) -> None:
        self._expect()

    def open(self, request: Request) -> Reading:
        hints, reader = request.hints, self._reader
        reader.fast = request.config.value(*SECTION, "fast_reader", kind=flag, default=True)
        reader.recall(request.progress.get("extents", {}))
        table = self._select(hints)
        if not hints.included_columns:
            catalog.refuse_hidden_columns(table)
        chosen = table.only(hints.chosen(table.schema)).schema
        plan = hints.plan(replace(table.schema, key=chosen.key))
        # A mark holds only for the rows that it was taken on, loaded in the same way.
        identity = _digest(_rendered(table), plan.disposition, sorted(plan.key))
        continues = request.progress.get("identity") == identity and plan.disposition != "replace"
        saved = request.progress if continues else {}
        rows, cursor = self._narrow(table, plan, request, saved)
        read = SqlRead(reader, cursor, Mapper(hints, plan), frozenset(chosen.names))
        wanted = read.columns if hints.steps or not (request.keys_only and plan.key) else set(plan.key)
        rows = rows.only({*wanted, *([plan.cursor] if plan.cursor else [])})

        def fingerprint() -> str:
            maps = [behaviour(step.fn) for step in hints.steps]
            return _digest(self.origin, _rendered(rows), repr((rows.schema, chosen.names, plan, saved)), maps)

        def progress(marks: list[Any]) -> Progress:
            kept = request.progress if plan.may_be_stale else {"identity": identity}
            moved = {"cursor": cursor.advanced(marks)} if cursor and not plan.may_be_stale else {}
            return {**kept, **moved, "extents": reader.remembered()}

        pieces = self._course.pieces(read, table, rows, request, fingerprint)
        chunks = self._course.in_pieces(pieces) if pieces else self._course.at_once(read, rows, request)
        # Only the source can order text, so then the order of arrival tells which version is the newest.
        if cursor and not cursor.is_ordered_here and plan.merges:
            plan = replace(plan, cursor=None)
        look_up = self._look_up(table, plan.key) if plan.merges and request.folder else None
        return Reading(rows.schema, plan, chunks, progress, is_in_order=not pieces, look_up=look_up)

    def query(self, sql: str) -> pa.Table:
        reader = Reader(self.database)
        selection = catalog.select_query(self.database, "the query", sql)
        selection = reader.sized(selection, self.database.dialect.doubtful(selection))
        tables = [chunk.data.select(selection.schema.names) for chunk in reader.chunks(selection)]
        return pa.concat_tables([empty(selection.schema.columns), *tables])

    def close(self) -> None:
        self._forget()
        self._reader, self._course = Reader(self.database), Course()
        self.database.close()

    def _look_up(self, table: Selection, key: Sequence[str]) -> KeyLookUp | None:
        keys = table.only(key)

        def look_up(old: pa.Table, new: pa.Table) -> list[str]:
            return spelling.respelled(self.database, keys, old.rename_columns(key), new)

        return look_up if spelling.is_loose(self.database, keys) else None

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
        if request.folder and plan.disposition != "replace":  # a later run will go on from this one
            cursor.watch_settled(is_limited=hints.limit is not None)
        has_versions = plan.merges and not plan.key_is_enforced
        can_compare = (
            cursor.is_ordered_here and plan.cursor in hints.chosen(table.schema) and not plan.is_mapped
        )
        rows = cursor.narrow(hints.limit, in_order=has_versions and not can_compare)
        return replace(rows, schema=table.schema), cursor


def _rendered(selection: Selection) -> str:
    """The rows that a selection stands for, whichever columns they have today."""
    if not (selection.filters or hasattr(selection.source, "element")):
        return ""
    compiled = selection.select(selection.source.c[0]).compile()
    return f"{compiled} {compiled.params}"


def _digest(*facts: Any) -> str:
    return hashlib.sha256(tagged.dumps(facts).encode()).hexdigest()[:16]
