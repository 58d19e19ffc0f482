"""Read a Parquet file with Arrow, and give its times a form that DuckDB holds exactly."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core.chunk import CHUNK_BYTES
from sql_source.sources.files.folder import File
from sql_source.sources.files.text_types import EmptyFile

Form = Literal["us", "ns", "text"]

_MOST_ROWS = 100_000
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


@dataclass
class ParquetTable:
    file: File
    _forms: dict[str, Form] = field(default_factory=dict)  # of the columns whose times DuckDB might change

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """It costs a scan of the columns that may have nanoseconds."""
        with self._open() as source:
            if not source.size():
                raise EmptyFile("it is empty. Save it again")
            fine, coarse = (_parquet(source, unit).schema_arrow for unit in ("ns", "us"))
        fields = []
        for column, in_microseconds in zip(fine, coarse, strict=True):
            type_ = column.type
            if type_ != in_microseconds.type or _has_fine_times(type_):
                self._forms[column.name] = form = self._best_form(column.name)
                type_ = _with_times(pa.array([], type_), pa.array([], in_microseconds.type), form).type
            fields.append((column.name, type_))
        return pa.schema(fields)

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._batches(names, {name: self._forms[name] for name in names if name in self._forms})

    def _best_form(self, name: str) -> Form:
        forms: tuple[Form, ...] = ("us", "ns")
        for form in forms:
            with suppress(_DoesNotHold):
                for _ in self._batches([name], {name: form}):
                    pass
                return form
        return "text"

    def _batches(self, names: Sequence[str], forms: dict[str, Form]) -> Iterator[pa.RecordBatch]:
        """Arrow reads INT96 in nanoseconds, which wrap around, or in microseconds. We need both."""
        with self._open() as source:
            file = _parquet(source, "ns")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            rows = max(1, min(_MOST_ROWS, 2 * CHUNK_BYTES // max(row_bytes, 1)))
            second_read = _parquet(source, "us").iter_batches(rows, columns=list(forms)) if forms else None
            coarse: list[pa.RecordBatch] = []
            for batch in file.iter_batches(rows, columns=list(names)):
                if second_read:
                    while sum(map(len, coarse)) < len(batch):
                        coarse.append(next(second_read))
                    table = pa.Table.from_batches(coarse)
                    coarse = table[len(batch) :].to_batches()
                    for name, form in forms.items():
                        values = _with_times(batch[name], table[name][: len(batch)].combine_chunks(), form)
                        batch = batch.set_column(batch.schema.get_field_index(name), name, values)
                yield batch

    def _open(self) -> pa.NativeFile:
        return self.file.folder.filesystem.open_input_file(self.file.path)


class _DoesNotHold(ValueError):
    """Some time would change in this form."""


def _parquet(source: pa.NativeFile, int96_unit: str) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(source, coerce_int96_timestamp_unit=int96_unit, pre_buffer=False)


def _has_fine_times(type_: pa.DataType) -> bool:
    """Whether it has times that no type of DuckDB's is sure to hold."""
    if pa.types.is_timestamp(type_):
        return type_.unit == "ns" and bool(type_.tz)
    inner = (type_.field(place).type for place in range(type_.num_fields))
    return pa.types.is_duration(type_) or type_ == pa.time64("ns") or any(map(_has_fine_times, inner))


def _with_times(fine: pa.Array, coarse: pa.Array, form: Form) -> pa.Array:
    """The values with every time in this form, however deep it lies."""
    if pa.types.is_struct(fine.type):
        fields = [_with_times(*pair, form) for pair in zip(fine.flatten(), coarse.flatten(), strict=True)]
        return pa.StructArray.from_arrays(fields, [each.name for each in fine.type], mask=fine.is_null())
    if pa.types.is_nested(fine.type):  # a list, or a map, which is a list of its entries
        lists = _as_lists(fine)
        items = _with_times(lists.values, _as_lists(coarse).values, form)
        if pa.types.is_map(fine.type):
            return pa.MapArray.from_arrays(lists.offsets, *items.flatten(), mask=fine.is_null())
        return pa.ListArray.from_arrays(lists.offsets, items, mask=fine.is_null())
    try:
        if fine.type != coarse.type:
            return _int96(fine, coarse, form)
        return _time(fine, form) if _has_fine_times(fine.type) else fine
    except pa.ArrowInvalid as error:
        raise _DoesNotHold(error) from None


def _as_lists(values: pa.Array) -> pa.Array:
    return pa.concat_arrays([values.cast(pa.list_(values.type.field(0).type))])  # undoes any slicing


def _int96(fine: pa.Array, coarse: pa.Array, form: Form) -> pa.Array:
    # Both sides wrap around alike, which leaves the nanoseconds.
    nanoseconds = pc.subtract(fine.cast(pa.int64()), pc.multiply(coarse.cast(pa.int64()), 1000))
    if form == "text":
        digits = pc.utf8_lpad(nanoseconds.cast(pa.string()), 3, "0")
        return pc.binary_join_element_wise(coarse.cast(pa.timestamp("us")).cast(pa.string()), digits, "")
    if form == "ns":
        whole = coarse.cast(pa.timestamp("ns")).cast(pa.int64())
        return pc.add_checked(whole, nanoseconds).cast(pa.timestamp("ns"))
    if pc.max(nanoseconds).as_py():
        raise _DoesNotHold("a time has nanoseconds")
    return coarse


def _time(values: pa.Array, form: Form) -> pa.Array:
    """A zoned timestamp, a time of day or a duration. Arrow's casts raise if a value would change."""
    if pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp("us", "UTC") if form == "us" else pa.timestamp("ns"))
    if pa.types.is_time(values.type):
        return values.cast(pa.time64("us") if form == "us" else pa.string())
    if form == "us":
        return values.cast(pa.duration("ns")).cast(pa.duration("us"))  # a chunk's intervals count nanoseconds
    counts, unit = values.cast(pa.int64()).to_pylist(), _NANOSECONDS[values.type.unit]
    return pa.array([None if count is None else _duration(count * unit) for count in counts], pa.string())


def _duration(nanoseconds: int) -> str:
    """As DuckDB writes an interval, with three more digits."""
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:09}"
    return "-" * (nanoseconds < 0) + text.rstrip("0").removesuffix(".")
