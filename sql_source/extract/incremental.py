"""What a user says about a table's cursor."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sql_source.core.errors import ConfigError, unknown

T = TypeVar("T")


@dataclass(frozen=True)
class Incremental(Generic[T]):
    """Load only what is new, going by a column that grows when a row is added or changed.

    Args:
        cursor_path: The column's name.
        initial_value: Where the range starts, inclusive.
        last_value_func: `max`, or `min` for a cursor that falls.
        primary_key: The key that tells which rows are held already. `()` means none.
        end_value: Where the range ends, exclusive. This makes the run a backfill, which moves no mark.
        row_order: "asc" or "desc", to read the rows in the cursor's order.
        allow_external_schedulers: In Airflow, take the range from the task's data interval.
        on_cursor_value_missing: "include", "exclude" or "raise", for rows whose cursor is NULL.
        lag: Read again from this far behind the mark: seconds for times, days for dates, else its own unit.
        late_window: How long after its cursor was stamped a row may still commit. Seconds, or a timedelta.
    """

    cursor_path: str = ""
    initial_value: T | None = None
    last_value_func: Callable[..., Any] | str = max
    primary_key: str | Sequence[str] | None = None
    end_value: T | None = None
    row_order: str | None = None
    allow_external_schedulers: bool = False
    on_cursor_value_missing: str = "include"
    lag: float | dt.timedelta | None = None
    late_window: float | dt.timedelta = 3600

    def __post_init__(self) -> None:
        if self.last_value_func not in (max, min, "max", "min"):
            raise ConfigError("last_value_func must be max or min, since the source does the comparing.")
        if self.row_order not in (None, "asc", "desc"):
            raise unknown("row_order", self.row_order, ("asc", "desc"))
        if self.on_cursor_value_missing not in (choices := ("include", "exclude", "raise")):
            raise unknown("on_cursor_value_missing", self.on_cursor_value_missing, choices)
        for name in ("lag", "late_window"):
            span = getattr(self, name) or 0
            seconds = span.total_seconds() if isinstance(span, dt.timedelta) else span
            if not isinstance(seconds, int | float) or seconds < 0:
                raise ConfigError(f"{name} must be a number or a timedelta, and not negative.")

    @property
    def falling(self) -> bool:
        return self.last_value_func in (min, "min")

    @property
    def start_value(self) -> T | None:
        """For a query callback. The saved mark is applied around its query, so this bound is enough."""
        return self.initial_value

    last_value = start_value
