"""Convert columns to Python objects for a row-wise map, and back again."""

from __future__ import annotations

import datetime as dt
import enum
import itertools
import json
import operator
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import duck
from sql_source.core.errors import ConfigError
from sql_source.sources.values import fit, type_inference


def _json_number(text: str) -> float | Decimal:
    """Parse a JSON number as a float, unless that would round it."""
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


def from_objects(values: list[Any], type_: str | None = None) -> tuple[pa.Array, str]:
    """Build an array of the given type if that holds every value, or else of an inferred type."""
    values = _plain(values)
    if values.count(None) == len(values):
        return pa.nulls(len(values)), type_ or "VARCHAR"
    for candidate in filter(
        None, (type_, type_inference.of_values(values).any_type() if not type_ else None)
    ):
        encoded = [None if v is None else _to_json(v) for v in values] if candidate == "JSON" else values
        array = fit.fit(fit.to_array(encoded, candidate), candidate)
        if array.null_count == values.count(None):
            return array, candidate
    if type_:
        return from_objects(values)
    texts = [None if value is None else fit.to_text(value) for value in values]
    array = fit.fit(fit.to_array(texts, "VARCHAR"), "VARCHAR")
    if array.null_count > texts.count(None):
        raise ConfigError("A row has text that is not valid Unicode. Mend that value, or give it as bytes.")
    return array, "VARCHAR"


def after_map(values: list[Any], before: list[Any], array: pa.Array, type_: str) -> tuple[pa.Array, str]:
    """Rebuild a column after a map. Values that the map left alone stay exactly as they were read."""
    if type_ == "JSON" or type_.endswith("[]"):  # these can be changed in place
        before = to_objects(array, type_)
    if all(map(operator.is_, values, before)):
        return array, type_
    values = _plain(values)
    if values == before and set(map(type, values)) == set(map(type, before)):
        return array, type_
    if type_ == "JSON":
        texts = zip(values, before, array.to_pylist(), strict=True)
        return pa.array(
            [t if new == old else None if new is None else _to_json(new) for new, old, t in texts],
            pa.string(),
        ), type_
    kinds = {type(new) for new, old in zip(values, before, strict=True) if new is not old} - {type(None)}
    expected = list if type_.endswith("[]") else dt.time if type_ == "TIME" else fit.python_type(type_)
    # A changed UUID is text, since a hash would pass for one and be reformatted.
    return from_objects(values, type_ if kinds <= {expected} and type_ != "UUID" else None)


def _plain(values: list[Any]) -> list[Any]:
    """With Python's own values for those of NumPy, pandas and enums, which would otherwise load as text."""
    if any(_is_foreign(kind) for kind in set(map(type, values))):
        return [_plain_value(value) if _is_foreign(type(value)) else value for value in values]
    return values


def _is_foreign(kind: type) -> bool:
    return issubclass(kind, enum.Enum) or kind.__module__ == "numpy" or kind.__name__ in ("NaTType", "NAType")


def _plain_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _plain([value.value])[0]
    if not hasattr(value, "dtype"):  # one of pandas' missing values
        return None
    if value.ndim:
        return _plain(list(value))
    item = value.item()
    if value.dtype.kind in "mM" and isinstance(item, int):  # Python's times have no nanoseconds
        rounded = value.astype(f"{value.dtype.kind}8[us]")
        return rounded.item() if rounded == value and not isinstance(rounded.item(), int) else str(value)
    return item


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
    if _is_foreign(type(value)):
        value = _plain_value(value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_to_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=fit.to_text)
