"""One table's changes from the log: its rows by key, or else a comparison of the whole table."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.audit import AuditReport
from sql_source.core.change_set import ChangeSet, Position
from sql_source.core.chunk import Chunk, Role
from sql_source.core.errors import ConfigError
from sql_source.sources.source import ReadAgain, ScanOptions
from sql_source.sources.sql.log.base import Gap, LoggedTable
from sql_source.sources.sql.log.keys import ChangedKeys
from sql_source.sources.sql.log.subscriber import LogReport
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.sql_read import SqlRead
from sql_source.sources.values.type_inference import TooNarrow

Chunks = Generator[Chunk, None, None]

_DELETES_A_CHUNK = 250_000


def logged_table(rows: Selection, key: Sequence[str]) -> LoggedTable:
    if not (isinstance(rows.source, sa.Table) and rows.is_table):
        raise ConfigError(
            f"{rows.schema.name} is a view or a query, and the log names only the rows of tables. "
            'Set changes="scan" for it.'
        )
    if rows.source.info.get("repeats_key") and not rows.filters:
        raise ConfigError(
            f"Other tables inherit from {rows.schema.name}, and the log names their rows apart from its own. "
            'Set changes="scan" for it.'
        )
    if not rows.must_be_complete:
        raise ConfigError(
            f"With row_security, a policy can show and hide rows of {rows.schema.name} with no trace in the "
            'log. Set changes="scan" for it.'
        )
    return LoggedTable(rows.source.schema, str(rows.source.name), tuple(key))


class LogChanges:
    """If `is_whole`, pass a read of every row through `compared`. Otherwise the changes are `by_key`."""

    def __init__(
        self, found: LogReport, rows: Selection, read: SqlRead, options: ScanOptions, *, must_compare: bool
    ) -> None:
        self._found, self._rows, self._read = found, rows, read
        self._key = found.subscription.table.key
        self._was_followed = bool(options.loaded) and "log" in options.position.data
        self.gap = found.gap
        if not self.gap and options.loaded and options.loaded.has_held_deletes:
            self.gap = Gap.HELD_DELETES  # the log names a key only once
        if found.keys and not (self.gap or must_compare or self._can_name_deletes(found.keys)):
            self.gap = Gap.NO_KEYS
        self.is_whole = bool(self.gap) or must_compare
        self.subscription = found.subscription

    def forget_position(self) -> None:
        """Some rows were read by an earlier run, before this position. So the next run compares again."""
        self.subscription = replace(self.subscription, table=replace(self.subscription.table, since=None))

    def by_key(self, position: Callable[[list[Any]], Position]) -> ChangeSet:
        chunks, report = self._with_plain_key(self._chunks()), self._report(AuditReport())
        return ChangeSet(self._rows.schema, self._read.mapper.plan, chunks, position, audit=lambda: report)

    def compared(self, whole: ChangeSet) -> ChangeSet:
        audit = whole.audit or AuditReport
        notes = [f"It was compared whole, as {self.gap.value}."] if self.gap and self._was_followed else []
        chunks = self._with_plain_key(whole.chunks)
        return replace(whole, chunks=chunks, audit=lambda: self._report(audit()), notes=notes)

    def _report(self, audit: AuditReport) -> AuditReport:
        return replace(audit, log_retention=self._found.retention, was_truncated=self.gap is Gap.TRUNCATED)

    def _chunks(self) -> Chunks:
        """Every key is named as a delete, since a delete yields to an upsert of the same key."""
        reader, keys = self._read.reader, self._found.keys
        yield Chunk.empty(reader.sized(self._rows, ()).schema.columns)
        if not keys:
            return
        try:
            yield from self._read.mapper.apply(self._rows_of(keys))
        except TooNarrow as error:
            reader.widen(self._rows, error)
            raise ReadAgain from None
        yield from self._deletes(keys)

    def _with_plain_key(self, chunks: Chunks) -> Chunks:
        with closing(chunks):
            for chunk in chunks:
                if masked := set(chunk.altered) & set(self._key):
                    raise ConfigError(
                        f"A map changes the key ({', '.join(sorted(masked))}), so the log cannot tell which "
                        'row of the copy was deleted. Leave the key as it is, or set changes="scan".'
                    )
                yield chunk

    def _rows_of(self, keys: ChangedKeys) -> Chunks:
        log, reader = self._found.log, self._read.reader
        rows, statements = reader.sized(self._rows, ()), -(-len(keys) // log.keys_a_statement)
        with log.reading(rows, statements) as connection, closing(keys.batches(log.keys_a_statement)) as each:
            for number, batch in enumerate(each, 1):
                matching = log.matching(rows, batch)
                yield from reader.chunks_on(connection, matching, is_last=number == statements)

    def _deletes(self, keys: ChangedKeys) -> Iterable[Chunk]:
        reader = self._read.reader
        schema = reader.sized(self._rows, ()).schema
        columns = tuple(map(schema.column, self._key))
        for batch in keys.batches(_DELETES_A_CHUNK):
            arrays = [reader.database.dialect.convert(batch[c.name].combine_chunks(), c) for c in columns]
            yield Chunk(pa.Table.from_arrays(arrays, list(self._key)), columns, len(batch), role=Role.DELETE)

    def _can_name_deletes(self, keys: ChangedKeys) -> bool:
        """Whether each key fits the type that the copy has for it. One that does not is NULL there."""
        return not any(values.null_count for chunk in self._deletes(keys) for values in chunk.data.columns)
