"""Read and write lengths of time, such as `2h` or `90 minutes`."""

from __future__ import annotations

import datetime as dt
import re

_DURATION = re.compile(r"\s*(\d+\.?\d*)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)\s*")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_duration(text: str) -> dt.timedelta | None:
    """Read a number and a lower-case unit. Returns None for any other text, or one too long to hold."""
    if not (found := _DURATION.fullmatch(text)):
        return None
    try:
        return dt.timedelta(**{_UNITS[found[2][0]]: float(found[1])})
    except OverflowError:
        return None


def in_words(span: dt.timedelta) -> str:
    """A duration to the nearest second, as in "1 day 2 hours". A negative one counts as zero."""
    import pendulum  # slow to import, and a plain load needs none

    seconds = round(span.total_seconds())
    return pendulum.duration(seconds=seconds).in_words(locale="en") if seconds > 0 else "0 seconds"
