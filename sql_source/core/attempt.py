"""What a source needs to know of the load that it is being built for, which no argument tells it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Supervisor:
    """A command, a scheduled script or an Airflow task. It records a failure itself, or means none to be."""

    refresh: Sequence[str] | None = None  # the tables that `--refresh` named. With none named, it means all


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


@contextmanager
def supervised(by: Supervisor) -> Iterator[None]:
    token = supervisor.set(by)
    try:
        yield
    finally:
        supervisor.reset(token)


class AttemptHooks:
    """Sources lie below pipelines, so the package's `__init__` points these at `pipelines/attempts.py`."""

    source_failed: Callable[[Exception, str], None]  # given the error and the source's address
    was_loaded: Callable[[Any], bool]  # given a table's `Origin`
