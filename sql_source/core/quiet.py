"""Ignore a library's warnings on one thread.

`warnings.catch_warnings` swaps the filters of the whole process. When two threads overlap in it, one of them
restores the other's filters, and warnings stay off for good.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ignored: ContextVar[tuple[type[Warning], ...]] = ContextVar("ignored_warnings", default=())


class _MatchesIgnored(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return issubclass(category, _ignored.get())


class _IgnoredHere(Warning, metaclass=_MatchesIgnored):
    """As a filter's category, this matches only the warnings that the current thread ignores."""


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore this thread's warnings of a category for a block. Other threads still get theirs."""
    if not warnings.filters or warnings.filters[0][2] is not _IgnoredHere:
        warnings.simplefilter("ignore", _IgnoredHere)
    token = _ignored.set((*_ignored.get(), category))
    try:
        yield
    finally:
        _ignored.reset(token)
