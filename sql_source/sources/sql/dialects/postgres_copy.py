"""PostgreSQL's fast reader: COPY as text, parsed by Arrow. No value becomes a Python object."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import sqlalchemy as sa

from sql_source.core import threads, types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects.base import Block, Blocks, render

_STEP_BYTES = 2**21  # parsed at a time, so that they stay in the CPU's cache
# https://www.postgresql.org/docs/current/sql-copy.html
_ESCAPES = {b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t", b"\\b": b"\b", b"\\f": b"\f", b"\\v": b"\v"}


def statement(connection: sa.Connection, query: sa.Select[Any], encoding: str) -> tuple[str, Any]:
    select, parameters = render(connection, query)
    return f"COPY ({select}\n) TO STDOUT (FORMAT text, ENCODING '{encoding}')", parameters


def read(
    connection: sa.Connection,
    statement: str,
    parameters: Any,
    columns: Sequence[Column],
    encoding: str,
    interrupt: Callable[[], None],
) -> Blocks:
    driver: Any = connection.connection.driver_connection
    text = pa.string() if encoding == "UTF8" else pa.binary()

    def copy(put: Callable[[Block], None]) -> None:
        # The driver writes a row at a time. A buffer written in C keeps Python out of that loop.
        sink = _WholeRows(lambda rows: put(functools.partial(_parse, rows, columns, text)))
        with io.BufferedWriter(sink, CHUNK_BYTES) as buffer, driver.cursor() as cursor:
            try:
                if connection.dialect.driver == "psycopg2":
                    cursor.copy_expert(cursor.mogrify(statement, parameters), buffer)
                else:
                    # psycopg 3 turns %% into % only in a statement that has parameters.
                    sent = statement if parameters else statement.replace("%%", "%")
                    with cursor.copy(sent, parameters or None) as rows:
                        buffer.writelines(rows)
            except BaseException:
                sink.close()  # what is buffered is of no use now
                raise

    return threads.produced(copy, interrupt)


class _WholeRows(io.RawIOBase):
    """Passes on what is written to it, cut only where a row ends."""

    def __init__(self, deliver: Callable[[bytes], None]) -> None:
        self._deliver = deliver
        self._pending = b""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        # A first line of our own stops Arrow from taking a value's leading U+FEFF for a byte order mark.
        rows = b"".join([self._pending or b"-\n", data])
        is_whole = rows.endswith(b"\n")
        self._pending = b"" if is_whole else rows
        if is_whole:
            self._deliver(rows)
        return len(data)


def _parse(rows: bytes, columns: Sequence[Column], text: pa.DataType) -> list[pa.Array]:
    typed = [types.to_arrow(c.type) if _arrow_reads(c.type) else text for c in columns]
    try:
        arrays = _cut(rows, typed, _STEP_BYTES)
    except pa.ArrowInvalid:  # a very long row, or a value such as `infinity`, which `fit` takes from here
        arrays = _cut(rows, [text] * len(columns), len(rows) + 1)
    return [_unescaped(array) if array.type == text else array for array in arrays]


def _unescaped(values: pa.Array) -> pa.Array:
    data = bytes(values.buffers()[2] or b"")
    if b"\\" not in data:
        return values
    steps = [(escape, letter) for escape, letter in _ESCAPES.items() if escape in data]
    if b"\\\\" in data:  # no text holds a NUL, so that can stand for a backslash meanwhile
        steps = [(b"\\\\", b"\0"), *steps, (b"\0", b"\\")] if steps else [(b"\\\\", b"\\")]
    for old, new in steps:
        values = pc.replace_substring(values, old, new)
    return values


def _arrow_reads(type_: str) -> bool:
    return types.is_number(type_) or type_ in types.MOMENTS or type_ in ("BOOLEAN", "TIME")


def _cut(rows: bytes, column_types: list[pa.DataType], step: int) -> list[pa.Array]:
    names = [str(position) for position in range(len(column_types))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(rows),
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=step),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict(zip(names, column_types, strict=True)),
            null_values=[r"\N"],
            strings_can_be_null=True,
            true_values=["t"],
            false_values=["f"],
            check_utf8=False,
        ),
    )
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
    ]
