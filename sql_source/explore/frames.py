"""DataFrames as Arrow: pandas and Polars whole, and Spark a partition at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from sql_source.core.change_set import ChangeSet, Origin
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema
from sql_source.sources.files import arrow_columns, guessed
from sql_source.sources.maps import Mapper
from sql_source.sources.source import ScanOptions, TableSource


def library_of(data: Any) -> str:
    """The package that defines a frame's class, found without importing any."""
    libraries = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((name for name in libraries if name in ("pandas", "polars", "pyspark")), "")


def to_arrow(data: Any) -> pa.Table:
    library = library_of(data)
    try:
        if library == "pandas" and hasattr(data, "columns"):
            return _from_pandas(data)
        if library == "polars" and hasattr(data, "lazy"):
            return data.lazy().collect().to_arrow()
        if not library and hasattr(data, "__arrow_c_stream__"):
            return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise ConfigError(
            f"The frame cannot be read: {error.args[-1]}. Give each column its own name, "
            "and values of one type, such as with astype(str)."
        ) from None
    raise ConfigError(
        "The data must be an Arrow table, a pandas, Polars or Spark DataFrame, a file's path, a resource, "
        f"an asset or a batch, not a {type(data).__name__}."
    )


def _from_pandas(frame: Any) -> pa.Table:
    """pandas makes floats of a column that has no values, whatever it was meant to hold."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type == pa.float64() and 0 < len(column) == column.null_count:
            table = table.set_column(place, name, pa.nulls(len(column)))
    return table


class SparkSource(TableSource):
    def __init__(self, frame: Any) -> None:
        self.frame, self.origin = frame, Origin("", "", "data")

    @functools.cached_property
    def schema(self) -> TableSchema:
        return TableSchema("data", arrow_columns(self.frame.limit(0).toArrow().schema))

    def changes(self, options: ScanOptions) -> ChangeSet:
        hints = options.hints
        plan, chunks = hints.plan(self.schema), self._chunks(hints.chosen(self.schema), hints.limit)
        return ChangeSet(self.schema, plan, Mapper(hints, plan).apply(chunks))

    def _chunks(self, names: Sequence[str], limit: int | None) -> Iterator[Chunk]:
        # Nested, so that Spark sends its code along and the workers need only pyarrow.
        def pack(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                yield pa.record_batch({"packed": [sink.getvalue().to_pybytes()]})

        frame = self.frame.select(*(f"`{name.replace('`', '``')}`" for name in names))
        frame = frame.toDF(*(f"c{place}" for place in range(len(names))))  # mapInArrow trips on dots
        frame = frame if limit is None else frame.limit(limit)
        columns, is_empty = tuple(map(guessed(self.schema).column, names)), True
        for row in frame.mapInArrow(pack, "packed binary").toLocalIterator():
            data = pa.ipc.open_stream(bytes(row.packed)).read_all().rename_columns(list(names))
            is_empty = False
            yield Chunk(data, columns, len(data))
        if is_empty:
            yield Chunk.empty(columns)
