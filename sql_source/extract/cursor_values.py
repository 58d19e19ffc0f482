"""Bounds as users write them, turned into values that suit the cursor's column."""

from __future__ import annotations

import datetime as dt
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from sql_source.core import types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.extract.dialects.sqlite_times import nanoseconds


def as_time(value: Any, column: Column) -> dt.datetime:
    """A plain datetime in UTC: aware for a zoned column, else naive. A naive value is taken as UTC."""
    text = value.isoformat() if isinstance(value, dt.date) else value
    is_unambiguous = not isinstance(text, str) or looks_like_time(text.strip())
    instant = nanoseconds(text.strip() if isinstance(text, str) else text) if is_unambiguous else None
    if instant is not None:
        with suppress(OverflowError):
            utc = dt.datetime(1970, 1, 1) + dt.timedelta(microseconds=instant // 1000)
            return utc.replace(tzinfo=dt.timezone.utc) if column.type == types.TIMESTAMPTZ else utc
    raise ConfigError(
        f"{value!r} is not a time, which the cursor {column.name} holds. Write 2024-01-31 or 2024-01-31T12:00:00Z."
    )


def as_number(value: Any, column: Column) -> int | float | Decimal:
    if isinstance(value, float) and column.type in types.FLOATS:
        return value
    with suppress(ArithmeticError, ValueError):
        number = Decimal(str(value))
        return int(number) if number == int(number) else number
    raise ConfigError(f"{value!r} is not a number, which the cursor {column.name} holds. Give a number.")


def looks_like_time(value: Any) -> bool:
    return (
        isinstance(value, str)
        and bool(re.match(r"\d{4}-\d\d-\d\d", value))
        and nanoseconds(value) is not None
    )


def span(amount: float | dt.timedelta | None, *, days: bool = False) -> dt.timedelta:
    if isinstance(amount, dt.timedelta):
        return amount
    return dt.timedelta(days=amount or 0) if days else dt.timedelta(seconds=amount or 0)
