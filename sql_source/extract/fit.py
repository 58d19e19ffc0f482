"""Give values their column's type. One that the type cannot hold exactly becomes NULL, never a near value."""

from __future__ import annotations

import datetime as dt
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import duck, types

_CANNOT_CONVERT = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, OverflowError)
_LONGEST_INTERVAL_HOURS = 2_562_000  # Arrow counts an interval's time in 64 bits of nanoseconds


def fit(values: pa.Array, type_: str) -> pa.Array:
    """Costs one Arrow cast, unless some value is unusual."""
    target = types.to_arrow(type_)
    if pa.types.is_binary(values.type) and type_ != "BLOB":
        values = _decode(values)
    if type_ in ("JSON", "UUID"):
        return _parse(values.cast(target), type_)
    if values.type == target:
        return values
    if type_.endswith("[]"):
        return _fit_lists(values, type_)
    with suppress(*_CANNOT_CONVERT):
        fitted = values.cast(target)
        if _cast_is_exact(values, fitted):
            return fitted
    return _parse(values.cast(pa.string()), type_)


def to_array(values: Sequence[Any], type_: str) -> pa.Array:
    """Python values, ready for `fit`: in the column's type if they plainly belong to it, else as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {python_type(type_)}:
        with suppress(*_CANNOT_CONVERT, UnicodeError):
            return pa.array(values, pa.float64() if type_ == "FLOAT" else types.to_arrow(type_))
    if kinds <= {str}:
        with suppress(UnicodeError):
            return pa.array(values, pa.string())
    return pa.array([None if value is None else _to_bytes(value) for value in values], pa.binary())


def natural(values: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, str]:
    """Arrow data from elsewhere, in the form that chunks hold, with its type."""
    array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    type_ = types.from_arrow(array.type)
    if pa.types.is_null(array.type):
        return array, type_
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    with suppress(*_CANNOT_CONVERT):
        return array.cast(types.to_arrow(type_)), type_
    fitted = fit(to_array(array.to_pylist(), type_), type_)
    if fitted.null_count > array.null_count:
        return fit(to_array(array.to_pylist(), "VARCHAR"), "VARCHAR"), "VARCHAR"
    return fitted, type_


def python_type(type_: str) -> type:
    if type_ in types.INTEGERS:
        return int
    if type_ in types.FLOATS:
        return float
    if types.is_number(type_):
        return Decimal
    if type_.startswith("TIMESTAMP") and type_ in types.MOMENTS:
        return dt.datetime
    return {"BOOLEAN": bool, "BLOB": bytes, "DATE": dt.date, "INTERVAL": dt.timedelta}.get(type_, str)


def to_text(value: Any) -> str:
    match value:
        case bytes():
            return value.decode(errors="backslashreplace")
        case dict() | list() | tuple():
            return json.dumps(value, ensure_ascii=False, default=to_text)
        case Decimal():
            return f"{value:f}"
        case dt.timedelta():
            return f"{value.days} days {value.seconds * 10**6 + value.microseconds} microseconds"
    return str(value)


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return (str(value) if isinstance(value, uuid.UUID) else to_text(value)).encode(errors="surrogateescape")


def _decode(values: pa.Array) -> pa.Array:
    def decode(value: bytes | None) -> str | None:
        with suppress(UnicodeDecodeError):
            return None if value is None else value.decode()
        return None

    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array(map(decode, values.to_pylist()), pa.string())


def _cast_is_exact(values: pa.Array, fitted: pa.Array) -> bool:
    """Arrow's safe cast refuses most losses. These are the ones that it lets through."""
    if pa.types.is_floating(values.type):
        same = pc.or_(pc.equal(fitted.cast(values.type), values), pc.is_nan(values))
        return bool(pc.all(same, min_count=0).as_py())
    if pa.types.is_string(values.type) and pa.types.is_integer(fitted.type):
        text = (values.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
        return b"x" not in text and b"X" not in text  # it reads "0x1F" as 31
    return True


def _parse(text: pa.Array, type_: str) -> pa.Array:
    """DuckDB reads more spellings than Arrow, such as `infinity`. It also rounds, so a pattern guards it."""
    value, guard = "v", "true"
    if type_ in ("JSON", "UUID"):
        valid = "json_valid(v)" if type_ == "JSON" else "TRY_CAST(v AS UUID) IS NOT NULL"
        is_valid = duck.compute(valid, v=text).column(0).combine_chunks()
        all_valid = pc.all(is_valid, min_count=0).as_py()
        return text if all_valid else pc.if_else(is_valid, text, pa.nulls(len(text), text.type))
    if type_ == "FLOAT":
        guard = "TRY_CAST(v AS FLOAT) = TRY_CAST(v AS DOUBLE) OR TRY_CAST(v AS FLOAT)::VARCHAR = v"
    elif type_ == "DOUBLE":
        guard = r"regexp_full_match(v, '(?i)[-+]?([\d.]+(e[-+]?\d+)?|inf|infinity|nan)')"
    elif type_ != "BOOLEAN" and (size := types.digits(type_)):
        guard = rf"regexp_full_match(v, '[-+]?\d+(\.\d{{0,{size[1]}}}0*)?')"
    elif type_ in types.MOMENTS or type_ == "TIME":
        value = r"regexp_replace(v, '^(\d+-\d+-\d+)(.*) BC$', '\1 (BC)\2')"
        finer = r"[ T].*[1-9]" if type_ == "DATE" else rf"\.\d{{{9 if type_.endswith('_NS') else 6}}}0*[1-9]"
        guard = f"NOT regexp_matches(v, '{finer}')"
    elif type_ == "INTERVAL":
        value = "replace(v, '+', '')"
        guard = f"abs(date_part('hour', TRY_CAST({value} AS INTERVAL))) < {_LONGEST_INTERVAL_HOURS}"
    parsed = duck.compute(f"CASE WHEN {guard} THEN TRY(CAST({value} AS {type_})) END", v=text)
    return parsed.column(0).combine_chunks().cast(types.to_arrow(type_))


def _fit_lists(values: pa.Array, type_: str) -> pa.Array:
    """Lists, or JSON arrays as text. A list with an unfit item is unfit as a whole."""
    if pa.types.is_string(values.type):
        as_text = "VARCHAR" + "[]" * type_.count("[")
        parsed = duck.compute(f"TRY_CAST(TRY_CAST(v AS JSON) AS {as_text})", v=values)
        values = parsed.column(0).combine_chunks()
    values = pa.concat_arrays([values.cast(pa.list_(values.type.value_type))])  # undoes any slicing
    items = fit(values.values, type_[:-2])
    missing = values.is_null()
    if items.null_count > values.values.null_count:
        lost = pc.and_(items.is_null(), values.values.is_valid())
        spoiled = pc.list_parent_indices(values).filter(lost)
        missing = pc.or_(missing, pc.is_in(pa.array(range(len(values))), spoiled))
    return pa.ListArray.from_arrays(values.offsets, items, mask=missing)
