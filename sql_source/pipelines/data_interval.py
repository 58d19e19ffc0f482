"""A cursor's range from the scheduler that runs us."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from sql_source.core.config import flag
from sql_source.sources.hints import Hints


def within_interval(hints: Hints) -> Hints:
    """Narrow a cursor that allows it to the data interval of the Airflow task that we are in, if any."""
    cursor = hints.incremental
    if not (cursor and flag(cursor.allow_external_schedulers or False) and cursor.end_value is None):
        return hints
    context = _task_context()
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    if start == end:  # Airflow 3 gives a plain cron schedule no interval, so the saved mark must serve
        return hints
    if cursor.falling:
        # Its range includes the later end. Each row still lies in exactly one interval.
        start, end = end, start
    return replace(hints, incremental=replace(cursor, initial_value=start, end_value=end))


def _task_context() -> Any:
    if not (airflow := sys.modules.get("airflow.sdk")):  # any task has imported it
        return {}
    try:
        return airflow.get_current_context()
    except RuntimeError:  # not in a task
        return {}
