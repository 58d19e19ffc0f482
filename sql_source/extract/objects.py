"""Columns as Python objects, for a row-wise map, and back again."""

from __future__ import annotations

import datetime as dt
import itertools
import json
import operator
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import duck
from sql_source.extract import fit, sizing


def _json_number(text: str) -> float | Decimal:
    """A float, unless that would round it."""
    number = float(text)
    return number if repr(number) == text or Decimal(repr(number)) == Decimal(text) else Decimal(text)


_JSON = json.JSONDecoder(parse_float=_json_number)


def to_objects(array: pa.Array, type_: str) -> list[Any]:
    """A value that Python has no object for, such as an infinite date, comes as text."""
    if type_ == "JSON":
        return [None if text is None else _JSON.decode(text) for text in array.to_pylist()]
    if pa.types.is_decimal(array.type):
        return [None if text is None else Decimal(text) for text in array.cast(pa.string()).to_pylist()]
    if _are_usual_times(array):  # NumPy makes these twenty times faster than Arrow
        times = array.to_numpy(zero_copy_only=False).tolist()
        zone = getattr(array.type, "tz", None) and pa.scalar(0, array.type).as_py().tzinfo
        return [time and time.replace(tzinfo=zone) for time in times] if zone else list(times)
    if type_ != "INTERVAL":
        try:
            return list(array.to_pylist())
        except (OverflowError, ValueError):
            pass
    texts = duck.compute("CAST(v AS VARCHAR)", v=array).column(0).to_pylist()
    return list(map(_object_or_text, array, texts))


def to_rows(table: pa.Table, types: Sequence[str]) -> list[dict[str, Any]]:
    columns = zip(table.column_names, table.columns, types, strict=True)
    return as_rows({name: to_objects(values.combine_chunks(), type_) for name, values, type_ in columns})


def as_rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return list(map(dict, map(zip, itertools.repeat(list(columns)), zip(*columns.values(), strict=True))))


def from_objects(values: Sequence[Any], type_: str | None = None) -> tuple[pa.Array, str]:
    """The values in the given type if it holds them all, or else in the type that they call for."""
    if values.count(None) == len(values):
        return pa.nulls(len(values)), type_ or "VARCHAR"
    for candidate in filter(None, (type_, sizing.of_values(values).any_type() if not type_ else None)):
        spelled = [None if v is None else _to_json(v) for v in values] if candidate == "JSON" else values
        array = fit.fit(fit.to_array(spelled, candidate), candidate)
        if array.null_count == values.count(None):
            return array, candidate
    return from_objects(values) if type_ else (fit.fit(fit.to_array(values, "VARCHAR"), "VARCHAR"), "VARCHAR")


def after_map(values: list[Any], before: list[Any], array: pa.Array, type_: str) -> tuple[pa.Array, str]:
    """A column that has been through a map. What the map left alone stays exactly as it was read."""
    if type_ == "JSON" or type_.endswith("[]"):  # these can be changed in place
        before = to_objects(array, type_)
    is_untouched = all(map(operator.is_, values, before))
    if is_untouched or (values == before and set(map(type, values)) == set(map(type, before))):
        return array, type_
    if type_ == "JSON":
        texts = zip(values, before, array.to_pylist(), strict=True)
        return pa.array(
            [t if new == old else None if new is None else _to_json(new) for new, old, t in texts],
            pa.string(),
        ), type_
    kinds = {type(new) for new, old in zip(values, before, strict=True) if new is not old} - {type(None)}
    expected = list if type_.endswith("[]") else dt.time if type_ == "TIME" else fit.python_type(type_)
    # A changed UUID is text, since a hash would pass for one and be spelled anew.
    return from_objects(values, type_ if kinds <= {expected} and type_ != "UUID" else None)


def _are_usual_times(array: pa.Array) -> bool:
    """Whether these are dates or times, all in the years that Python has."""
    if array.type not in fit.YEARS_1_TO_9999:
        return False
    ends = (end.value for end in pc.min_max(array).values())
    return all(end is None or end in fit.YEARS_1_TO_9999[array.type] for end in ends)


def _object_or_text(value: pa.Scalar, text: str | None) -> Any:
    try:
        found = value.as_py()
    except (OverflowError, ValueError):
        return text
    if isinstance(found, pa.MonthDayNano):
        return text if found.months else dt.timedelta(days=found.days, microseconds=found.nanoseconds // 1000)
    return found


def _to_json(value: Any) -> str:
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_to_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=fit.to_text)
