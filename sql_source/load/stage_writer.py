"""Write many chunks into a DuckDB table at the least cost."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.chunk import CHUNK_BYTES, ROW_GROUP, Chunk
from sql_source.core.duck import names, quote
from sql_source.core.schema import Column
from sql_source.core.threads import Abandoned, Channel
from sql_source.load import evolve
from sql_source.load.store import Store

_MOST_BYTES = 4 * CHUNK_BYTES
_SAMPLE_ROWS = 2048


def definition(chunk: Chunk) -> str:
    """The columns of a table for such chunks."""
    columns = (f"{quote(c.name)} {c.type}{_compression(c, chunk.data[c.name])}" for c in chunk.columns)
    return f"({', '.join(columns)})"


def _compression(column: Column, values: pa.ChunkedArray) -> str:
    """Where a sample of text shows which method suits, naming it saves trying each on every row."""
    if column.type not in ("VARCHAR", "JSON") or values.type != pa.string() or len(values) < _SAMPLE_ROWS:
        return ""
    sample = values.slice(0, _SAMPLE_ROWS).drop_null()
    distinct = len(sample.unique())
    if distinct < len(sample) / 10:
        return " USING COMPRESSION dictionary"
    return " USING COMPRESSION fsst" if distinct > _SAMPLE_ROWS / 2 else ""


class StageWriter:
    """One INSERT in a thread, fed chunk by chunk. That takes half the time of an INSERT for each chunk."""

    def __init__(
        self, store: Store, table: str, has: Sequence[Column], schema: pa.Schema, columns: tuple[Column, ...]
    ) -> None:
        """The table `has` some columns, and the chunks have these `columns`, in this Arrow `schema`."""
        self.schema, self.columns = schema, columns
        self._chunks: Channel[pa.Table] = Channel()
        self._error: BaseException | None = None
        target = [column for column in has if column.name in schema.names]
        self._thread = threading.Thread(target=self._insert, args=(store, table, target), daemon=True)
        self._thread.start()

    def put(self, data: pa.Table) -> None:
        try:
            self._chunks.put(data)
        except Abandoned:
            self.finish()

    def finish(self) -> None:
        self._chunks.end()
        self._thread.join()
        if self._error:
            raise self._error

    def abort(self) -> None:
        self._chunks.end(Abandoned())
        self._thread.join()

    def _insert(self, store: Store, table: str, target: list[Column]) -> None:
        try:
            stream = pa.RecordBatchReader.from_batches(self.schema, _row_groups(self._chunks.items()))
            with store.cursor() as db, duck.registered(db, stream.__arrow_c_stream__()) as rows:
                select = evolve.reshaped(duck.typed(rows, self.columns), self.columns, target)
                db.execute(f"INSERT INTO {table} ({names(c.name for c in target)}) FROM {select}")
        except BaseException as error:
            self._error = error
        finally:
            self._chunks.abandon()


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """DuckDB compresses a full row group as it comes. Smaller batches wait, and are copied together later."""
    waiting = None
    for table in tables:
        waiting = table if waiting is None else pa.concat_tables([waiting, table])
        while len(waiting) >= ROW_GROUP or waiting.nbytes >= _MOST_BYTES:
            yield from waiting.slice(0, ROW_GROUP).combine_chunks().to_batches()
            waiting = pa.Table.from_batches(waiting[ROW_GROUP:].to_batches(), waiting.schema)
    if waiting is not None:
        yield from waiting.combine_chunks().to_batches()
