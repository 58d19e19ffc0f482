"""Read a column of text as times, for `parse_strings_as_datetimes`."""

from __future__ import annotations

import datetime as dt

import pyarrow as pa

from sql_source.checks.rules.fields import moment
from sql_source.core.quiet import ignoring_warnings

ISO_TIME = (
    r"[1-9]\d{3}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6})?)?(Z|[+-](0\d|1[0-4]):[0-5]\d)?)?"
)
_LONGEST_TIME = 1000  # characters. On a long run of digits, `dateutil` takes quadratic time


def parse(text: str) -> dt.datetime:
    """A text as `dateutil` reads it. What it leaves out is taken from 1 January 2000, and not from today."""
    from dateutil import parser

    if len(text.strip()) > _LONGEST_TIME:
        raise ValueError("too long for a time")
    time: dt.datetime = parser.parse(text, default=dt.datetime(2000, 1, 1))
    return time


def iso_time(text: str) -> str:
    """SQL for the time in UTC if the text is in ISO 8601, and otherwise NULL."""
    time = f"TRY_CAST({text} AS TIMESTAMPTZ)::TIMESTAMP"
    return f"CASE WHEN regexp_full_match({text}, '{ISO_TIME}') THEN {time} END"


def parsed(texts: pa.Table) -> pa.Table:
    """A column of texts beside their times in UTC, which are NULL for texts that are no times."""

    def time_or_none(text: str) -> dt.datetime | None:
        try:
            return moment(parse(text))
        except (ValueError, ArithmeticError):
            return None

    with ignoring_warnings():  # about time zones that `dateutil` does not know
        times = pa.array(map(time_or_none, texts[0].to_pylist()), pa.timestamp("us"))
    return pa.table({"#text": texts[0], "#time": times})
