"""DuckDB's types: how Arrow holds each one, and which type holds the values of two others."""

from __future__ import annotations

import re

import pyarrow as pa

MAX_DIGITS = 38

INTEGERS = {
    "TINYINT": pa.int8(),
    "UTINYINT": pa.uint8(),
    "SMALLINT": pa.int16(),
    "USMALLINT": pa.uint16(),
    "INTEGER": pa.int32(),
    "UINTEGER": pa.uint32(),
    "BIGINT": pa.int64(),
    "UBIGINT": pa.uint64(),
}
FLOATS = {"FLOAT": pa.float32(), "DOUBLE": pa.float64()}
MOMENTS = {
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}
TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"
NATIVE = {
    **INTEGERS,
    **FLOATS,
    **MOMENTS,
    "BOOLEAN": pa.bool_(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "TIME": pa.time64("us"),
    "INTERVAL": pa.month_day_nano_interval(),
}


def decimal(whole: int, scale: int) -> str:
    """The decimal with these digits before and after the point."""
    return f"DECIMAL({max(whole + scale, 1)},{scale})"


def digits(type_: str) -> tuple[int, int] | None:
    """The digits before and after the point, for an exact numeric type."""
    if match := re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", type_):
        return int(match[1]) - int(match[2]), int(match[2])
    if type_ in INTEGERS:
        return len(str(integer_range(type_).stop)), 0
    return (1, 0) if type_ == "BOOLEAN" else None


def integer_range(type_: str) -> range:
    size = 2 ** INTEGERS[type_].bit_width
    return range(size) if type_.startswith("U") else range(-size // 2, size // 2)


def is_number(type_: str) -> bool:
    return type_ in INTEGERS or type_ in FLOATS or (type_.startswith("DECIMAL") and type_.endswith(")"))


def to_arrow(type_: str) -> pa.DataType:
    """How a chunk holds this type. Those that Arrow lacks, such as UUID and JSON, travel as text."""
    if type_ in NATIVE:
        return NATIVE[type_]
    if type_.endswith("[]"):
        return pa.list_(to_arrow(type_[:-2]))
    if size := digits(type_):
        return pa.decimal128(sum(size), size[1])
    return pa.string()


def from_arrow(type_: pa.DataType) -> str:
    """The type that holds Arrow data exactly. Structs and maps become JSON."""
    is_ = pa.types
    if is_.is_dictionary(type_):
        return from_arrow(type_.value_type)
    if is_.is_list(type_) or is_.is_large_list(type_) or is_.is_fixed_size_list(type_):
        item = from_arrow(type_.value_type)
        return "JSON" if item == "JSON" else f"{item}[]"
    if is_.is_nested(type_):
        return "JSON"
    if is_.is_decimal(type_) and 0 <= type_.scale <= type_.precision <= MAX_DIGITS:
        return decimal(type_.precision - type_.scale, type_.scale)
    if is_.is_timestamp(type_):
        return TIMESTAMPTZ if type_.tz else "TIMESTAMP_NS" if type_.unit == "ns" else "TIMESTAMP"
    families = {
        "DATE": is_.is_date,
        "TIME": is_.is_time,
        "INTERVAL": is_.is_duration,
        "FLOAT": is_.is_float16,
        "BLOB": lambda t: is_.is_large_binary(t) or is_.is_fixed_size_binary(t) or is_.is_binary_view(t),
    }
    found = [name for name, test in families.items() if test(type_)]
    found += [name for name, native in NATIVE.items() if native == type_]
    return found[0] if found else "VARCHAR"


def unions(a: str, b: str) -> list[str]:
    """Types that may hold the values of both, best first. Only the last is sure to hold every value."""
    pair = {a, b}
    if len(pair) == 1:
        return [a]
    if a.endswith("[]") and b.endswith("[]") and a.count("[") == b.count("["):
        return [f"{item}[]" for item in unions(a[:-2], b[:-2])]
    if "BLOB" in pair:
        return ["BLOB"]
    if pair <= {"BOOLEAN", *INTEGERS}:
        ranges = [integer_range(t) for t in pair - {"BOOLEAN"}]
        low, high = min(r[0] for r in ranges), max(r[-1] for r in ranges)
        holding = [t for t in INTEGERS if low in integer_range(t) and high in integer_range(t)]
        return holding[:1] or [decimal(20, 0)]
    if (left := digits(a)) and (right := digits(b)):
        whole, scale = max(left[0], right[0]), max(left[1], right[1])
        if whole + scale <= MAX_DIGITS:
            return [decimal(whole, scale)]
        return [decimal(MAX_DIGITS - scale, scale), "VARCHAR"]
    if pair <= FLOATS.keys():
        return ["DOUBLE"]
    if all(is_number(t) or t == "BOOLEAN" for t in pair):
        return ["DOUBLE", "VARCHAR"]
    if pair <= MOMENTS.keys():
        return [max(pair, key=list(MOMENTS).index), "VARCHAR"]
    return ["VARCHAR"]
