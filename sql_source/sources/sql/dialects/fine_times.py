"""For databases whose times can be finer than a microsecond. Their drivers cut those digits off."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects.base import Dialect
from sql_source.sources.sql.selection import Expression, Selection
from sql_source.sources.values import fit
from sql_source.sources.values.type_inference import ColumnStatistics

_TIMES = ("TIME", "TIMESTAMP", "TIMESTAMP_NS", types.TIMESTAMPTZ)
_FINE = re.compile(r"\.\d{6}0*[1-9]")


class FineTimesDialect(Dialect):
    """`for_rows` must select times as ISO text in UTC. A column widens when a value calls for it."""

    def for_measuring(self, expression: Expression, column: Column) -> Expression:
        return self.for_rows(expression, column)

    def extent(self, values: Sequence[Any], column: Column) -> ColumnStatistics:
        if column.type not in _TIMES:
            return super().extent(values, column)
        texts = [str(value) for value in values if value is not None]
        kinds = {
            "fine": any(map(_FINE.search, texts)),
            "far": not fit.within_nanoseconds(pa.array(texts, pa.string())),
        }
        return ColumnStatistics(frozenset(kind for kind, is_seen in kinds.items() if is_seen))

    def sized(self, column: Column, statistics: ColumnStatistics) -> str:
        if "fine" in statistics.kinds:
            return "VARCHAR" if column.type == "TIME" or "far" in statistics.kinds else "TIMESTAMP_NS"
        return column.type if column.type in _TIMES else super().sized(column, statistics)

    def doubtful(self, selection: Selection) -> frozenset[str]:
        return selection.unsized | {
            column.name for column in selection.schema.columns if column.type in _TIMES
        }

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        return measured or column.type in _TIMES
