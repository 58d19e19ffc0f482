"""Give values their column's type. One that the type cannot hold exactly becomes NULL, never a near value."""

from __future__ import annotations

import array
import datetime as dt
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import duck, types
from sql_source.sources.values.type_inference import without_exponents

_CANNOT_CONVERT = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, OverflowError)
_LONGEST_INTERVAL_HOURS = 2_562_000  # Arrow counts an interval's time in 64 bits of nanoseconds
_DAYS, _DAY = range(-719_162, 2_932_897), 86_400 * 10**6
YEARS_1_TO_9999 = {  # as Arrow counts them, from 1970
    pa.date32(): _DAYS,
    pa.timestamp("us"): range(_DAYS.start * _DAY, _DAYS.stop * _DAY),
    pa.timestamp("us", "UTC"): range(_DAYS.start * _DAY, _DAYS.stop * _DAY),
}
# Starts the stand-in for an object that has no text. It is not UTF-8, so it comes out as unfit.
_NO_TEXT = b"\xffno text\xff"
_OFFSET = r"(Z|[-+]\d\d(:?\d\d){0,2})"


def fit(values: pa.Array, type_: str) -> pa.Array:
    """Convert an array to a type. This costs one Arrow cast, unless some value is unusual."""
    target = types.to_arrow(type_)
    if pa.types.is_binary(values.type) and type_ != "BLOB":
        values = _decode(values)
    if type_ in ("JSON", "UUID"):
        return _validate(values.cast(target), type_)
    if values.type == target:
        return values
    if type_.endswith("[]"):
        return fit_lists(values, type_, lambda items: fit(items, type_[:-2]))
    with suppress(*_CANNOT_CONVERT):
        fitted = values.cast(target)
        if _cast_is_exact(values, fitted):
            return fitted
        if type_ == "FLOAT" and pa.types.is_floating(values.type):
            return pc.if_else(_are_equal(values, fitted), fitted, None)
    return _parse(values.cast(pa.string()), type_)


def fit_lists(values: pa.Array, type_: str, fit_items: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Convert lists, or JSON arrays as text, to a list type. One unfit item makes its whole list unfit."""
    if not pa.types.is_nested(values.type):
        as_text = "VARCHAR" + "[]" * type_.count("[")
        values = _compute(f"TRY_CAST(TRY_CAST(v AS JSON) AS {as_text})", fit(values, "VARCHAR"))
    values = pa.concat_arrays([values.cast(pa.list_(values.type.value_type))])  # undoes any slicing
    items = fit_items(values.values)
    missing = values.is_null()
    if items.null_count > values.values.null_count:
        lost = pc.and_(items.is_null(), values.values.is_valid())
        spoiled = pc.list_parent_indices(values).filter(lost)
        missing = pc.or_(missing, pc.is_in(pa.array(range(len(values))), spoiled))
    return pa.ListArray.from_arrays(values.offsets, items, mask=missing)


def to_array(values: Sequence[Any], type_: str) -> pa.Array:
    """Build an array for `fit`: of the column's type if the values plainly belong to it, else of text."""
    kinds = set(map(type, values)) - {type(None)}
    # Arrow would wrap a long decimal around, and bend a list's items to fit. Only bytes have no exact text.
    if kinds <= {python_type(type_)} - (set() if type_.startswith("BLOB") else {Decimal, list}):
        with suppress(*_CANNOT_CONVERT, UnicodeError):
            return pa.array(values, pa.float64() if type_ == "FLOAT" else types.to_arrow(type_))
    if kinds <= {str}:
        with suppress(UnicodeError):
            return pa.array(values, pa.string())
    if kinds <= {int, float, Decimal}:
        as_text = to_text if Decimal in kinds else str
        return pa.array([None if value is None else as_text(value) for value in values], pa.string())
    return pa.array([None if value is None else _to_bytes(value) for value in values], pa.binary())


def natural(values: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, str]:
    """Convert Arrow data from elsewhere to the form that chunks hold, and return it with its type."""
    whole = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    type_ = types.from_arrow(whole.type)
    if pa.types.is_null(whole.type):
        return whole, type_
    if pa.types.is_dictionary(whole.type):
        whole = whole.dictionary_decode()
    with suppress(*_CANNOT_CONVERT):
        return whole.cast(types.to_arrow(type_)), type_
    fitted = fit(to_array(whole.to_pylist(), type_), type_)
    if fitted.null_count > whole.null_count:
        return fit(to_array(whole.to_pylist(), "VARCHAR"), "VARCHAR"), "VARCHAR"
    return fitted, type_


def without_year_zero(times: pa.Array, text: pa.Array) -> pa.Array:
    """Arrow reads the year 0000 as 1 BC. In MySQL and SQLite it stands for an unknown one."""
    years = YEARS_1_TO_9999.get(times.type)
    if years is None or (pc.min(times).value or 0) >= years.start:
        return times
    return pc.if_else(pc.starts_with(text, "0000"), None, times)


def within_nanoseconds(times: pa.Array) -> bool:
    """Whether TIMESTAMP_NS reaches all of these ISO texts. Older Arrow wraps the others around."""
    ends = pc.min_max(times).as_py().values()
    return all(text is None or "1678" <= text < "2262" for text in ends)


def python_type(type_: str) -> type:
    if type_.endswith("[]"):
        return list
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
        case bytes() | bytearray() | memoryview():
            return bytes(value).removeprefix(_NO_TEXT).decode(errors="backslashreplace")
        case array.array():  # such as Oracle's vectors
            return json.dumps(value.tolist())
        case set() | frozenset():
            return to_text(sorted(value, key=to_text))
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
    if not _has_text(value):
        return _NO_TEXT + f"<{type(value).__name__} object>".encode()
    with suppress(UnicodeError):
        return to_text(value).encode(errors="surrogateescape")
    return to_text(value).encode(errors="surrogatepass")  # half a pair, which comes out as unfit


def _has_text(value: Any) -> bool:
    """Whether a value has a text of its own. A driver's object may have only Python's repr."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_has_text, value.values() if isinstance(value, dict) else value))
    to_str: Any = type(value).__str__
    return to_str is not object.__str__ or isinstance(value, int | float | array.array | memoryview | None)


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
    if not pa.types.is_string(values.type):
        may_round = pa.types.is_floating(values.type) or pa.types.is_boolean(fitted.type)
        return not may_round or _all(_are_equal(values, fitted))
    if pa.types.is_integer(fitted.type):
        return not _has_letters(values)  # it reads "0x1F" as 31
    if fitted.type == types.MOMENTS["TIMESTAMP_NS"]:
        return within_nanoseconds(values)
    if pa.types.is_decimal(fitted.type):
        # It reckons in 128 bits, and wraps around. A wrapped number is nowhere near the real one.
        longest = pc.max(pc.binary_length(values)).as_py() or 0
        if _has_letters(values) or longest + fitted.type.scale > types.MAX_DIGITS:
            real, read = values.cast(pa.float64()), fitted.cast(pa.float64())
            errors = pc.abs(pc.divide(pc.subtract(real, read), real))  # NaN for a zero, which max skips
            return _all(pc.is_finite(real)) and not (pc.max(errors).as_py() or 0) > 1e-9
    return True


def _are_equal(values: pa.Array, fitted: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(fitted.cast(values.type), values), pc.not_equal(values, values))  # or NaN


def _has_letters(text: pa.Array) -> bool:
    return bool(np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) > ord("9"))


def _validate(text: pa.Array, type_: str) -> pa.Array:
    is_valid = _compute("json_valid(v)" if type_ == "JSON" else "TRY_CAST(v AS UUID) IS NOT NULL", text)
    return text if _all(is_valid) else pc.if_else(is_valid, text, pa.nulls(len(text), text.type))


def _parse(text: pa.Array, type_: str) -> pa.Array:
    """Parse text with DuckDB, which reads more forms than Arrow, such as `infinity`.

    It also rounds, so a pattern admits only the text that it reads exactly.
    """
    value, guard = "v", f"regexp_full_match(v, '{_exact_pattern(type_)}')"
    if type_.startswith("DECIMAL"):
        text = without_exponents(text)
    elif type_ in types.MOMENTS:
        value = r"regexp_replace(v, '^(\d+-\d+-\d+)(.*) BC$', '\1 (BC)\2')"
        if type_ == "TIMESTAMP":  # a plain cast drops an offset, which changes the instant
            in_utc = f"CAST(CAST({value} AS TIMESTAMPTZ) AS TIMESTAMP)"
            value = f"if(regexp_matches(v, ':.*[-+]'), {in_utc}, CAST({value} AS TIMESTAMP))"
    elif type_ == "INTERVAL":
        value = "replace(v, '+', '')"
        guard = f"abs(date_part('hour', TRY_CAST({value} AS INTERVAL))) < {_LONGEST_INTERVAL_HOURS}"
    parsed = _compute(f"CASE WHEN {guard} THEN TRY(CAST({value} AS {type_})) END", text)
    return parsed.cast(types.to_arrow(type_))


def _exact_pattern(type_: str) -> str:
    """A pattern for the text that DuckDB casts to this type without dropping or guessing anything."""
    time = rf"\d\d?:\d\d(:\d\d(\.\d{{1,{9 if type_.endswith('_NS') else 6}}}0*)?)?"
    if type_ in types.INTEGERS:
        return r"[-+]?\d+"
    if type_ in types.FLOATS:
        return r"(?i)[-+]?([\d.]+(e[-+]?\d+)?|inf|infinity|nan)"
    if type_.startswith("DECIMAL"):
        return rf"[-+]?\d*(\.\d{{0,{types.to_arrow(type_).scale}}}0*)?"
    if type_ in types.MOMENTS:
        time = {"DATE": r"00:00(:00(\.0+)?)?", "TIMESTAMP_NS": time}.get(type_, f"{time}{_OFFSET}?")
        return rf"-?infinity|\d{{4,}}-\d\d-\d\d( \(BC\))?([ T]{time})?( BC)?"
    return time if type_ == "TIME" else ".*"


def _compute(expression: str, values: pa.Array) -> pa.Array:
    return duck.compute(expression, v=values).column(0).combine_chunks()


def _all(flags: pa.Array) -> bool:
    return bool(pc.all(flags, min_count=0).as_py())
