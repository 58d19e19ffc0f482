"""Column statistics. Computing them in Arrow costs a fraction of a query for each column."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sql_source.checks.rules.fields import NUMBERS, Field, Kind
from sql_source.checks.rules.table import mask_of, quantile
from sql_source.checks.target import ROW
from sql_source.core.duck import to_arrow
from sql_source.core.schema import Column
from sql_source.explore.data import LocalTable
from sql_source.report.record import ColumnProfile

_TOP_VALUES = 8
_BINS = 24
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_EPOCH = dt.datetime(1970, 1, 1)
_MICROSECOND = dt.timedelta(microseconds=1)
_CALENDAR = [(end - _EPOCH) / _MICROSECOND for end in (dt.datetime.min, dt.datetime.max)]


def read_columns(data: LocalTable, rows: int) -> Iterator[Values]:
    """Each column's values in a sample of `rows` rows. Text that is in Arrow already is not copied."""
    fields = [Field.of(column) for column in data.schema.columns]
    arrays, source, arrow = {}, data.name, data.arrow
    if rows < data.rows:
        # The same rows every time, and in their order, from which the proposals tell a trend.
        numbered = f"SELECT *, row_number() OVER () AS {ROW} FROM {source}"
        source = f"(FROM ({numbered}) ORDER BY hash({ROW}) LIMIT {rows}) ORDER BY {ROW}"
    elif arrow is not None:
        arrays = {
            f.name: arrow[f.name] for f in fields if arrow[f.name].type in (pa.string(), pa.large_string())
        }
    if rest := {field.name: _measurable(field) for field in fields if field.name not in arrays}:
        arrays |= zip(
            rest, to_arrow(data.db, f"SELECT {', '.join(rest.values())} FROM {source}").columns, strict=True
        )
    for column, field in zip(data.schema.columns, fields, strict=True):
        yield Values(column, field.kind, arrays[column.name].drop_null(), rows)


def _measurable(field: Field) -> str:
    if field.kind == "time":
        return f"TRY_CAST({field} AS TIMESTAMP)"
    return field.sql if field.kind in (*NUMBERS, "boolean") else field.text


@dataclass(frozen=True)
class Values:
    column: Column
    kind: Kind
    present: pa.ChunkedArray  # the values that are not missing, in the order of the rows
    rows: int

    @property
    def name(self) -> str:
        """The source's name for the column, by which a check finds it both before and after a load."""
        return self.column.source_name or self.column.name

    @cached_property
    def profile(self) -> ColumnProfile:
        present, top = len(self.present), self.commonest(_TOP_VALUES)
        counts = (self.name, self.column.type, present, self.rows - present, len(self._counts))
        if self.kind == "text" and present:
            lengths = _numpy(pc.utf8_length(self._counts.field(0)))
            return ColumnProfile(*counts, top_values=top, lengths=(int(lengths.min()), int(lengths.max())))
        if not len(self.numbers):
            return ColumnProfile(*counts, top_values=top)
        finite = self._finite_places
        ends = pc.min_max(self.present if finite.all() else self.present.filter(mask_of(finite.tolist())))
        with np.errstate(all="ignore"):  # the largest floats overflow
            quantiles = zip(_QUANTILES, self.quantiles(_QUANTILES), strict=True)
            return ColumnProfile(
                *counts,
                top_values=top,
                min=self._plain(ends["min"]),
                max=self._plain(ends["max"]),
                mean=None if self.kind == "time" else float(self.numbers.mean()),
                quantiles={f"{share:.0%}": self._from_number(number) for share, number in quantiles},
                histogram=self._histogram(),
            )

    def commonest(self, limit: int) -> list[tuple[Any, int]]:
        if not len(self._counts):
            return []
        values, counts = self._counts.field(0), _numpy(self._counts.field(1))
        order = np.argsort(-counts, kind="stable")[:limit].tolist()
        return [(self._plain(values[place]), int(counts[place])) for place in order]

    def quantiles(self, shares: Sequence[float]) -> list[float]:
        """Of `numbers`. They are sorted once, where `np.quantile` would partition them for each call."""
        values = self._sorted
        return [quantile(values.__getitem__, len(values), min(max(share, 0), 1)) for share in shares]

    @cached_property
    def _sorted(self) -> NDArray[np.float64]:
        return np.sort(self.numbers)

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """The finite values of a column of numbers or times, the latter in microseconds."""
        return self._floats[self._finite_places]

    @cached_property
    def _counts(self) -> pa.StructArray:
        return pc.value_counts(self.present)

    @cached_property
    def _floats(self) -> NDArray[np.float64]:
        if self.kind not in (*NUMBERS, "time") or not len(self.present):
            return np.empty(0)
        numbers = self.present.cast(pa.int64()) if self.kind == "time" else self.present
        return _numpy(numbers.combine_chunks())

    @cached_property
    def _finite_places(self) -> NDArray[np.bool_]:
        if self.kind == "time":
            return (self._floats >= _CALENDAR[0]) & (self._floats <= _CALENDAR[1])
        return np.isfinite(self._floats)

    def _histogram(self) -> list[tuple[Any, int]]:
        low, high = self._sorted[0], self._sorted[-1]
        width, bins = high / _BINS - low / _BINS, _BINS
        if not width:
            return [(self._from_number(low), len(self.numbers))]
        if self.kind == "integer":  # whole widths, or some bins would hold more integers than others
            width = math.ceil((high - low + 1) / _BINS)
            bins = int((high - low) // width) + 1
        places = np.clip(self.numbers / width - low / width + 1e-9, 0, bins - 1).astype(int)
        counts = np.bincount(places, minlength=bins).tolist()
        return [(self._from_number(low + place * width), rows) for place, rows in enumerate(counts)]

    def _plain(self, value: pa.Scalar) -> Any:
        return self._from_number(value.value) if self.kind == "time" else value.as_py()

    def _from_number(self, number: float) -> Any:
        if self.kind != "time":
            return float(number)
        try:
            time = _EPOCH + int(number) * _MICROSECOND
        except OverflowError:
            return "infinity" if number > 0 else "-infinity"
        if self.column.type == "DATE":
            return time.date()
        return time.replace(tzinfo=dt.timezone.utc) if self.column.type.endswith(("ZONE", "TZ")) else time


def _numpy(numbers: pa.Array) -> NDArray[np.float64]:
    """Arrow's own `to_numpy` would import pandas."""
    return np.asarray(np.from_dlpack(numbers.cast(pa.float64(), safe=False)), np.float64)
