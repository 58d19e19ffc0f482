"""The arguments that the `_to_be_between` expectations of a column share, written once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate

from sql_source.checks.declare import Method, Options, P, Unpack, expectation
from sql_source.checks.rules import Rule
from sql_source.checks.rules.fields import Bounds

Build = Callable[[Any, str, Bounds], Rule]


def _taking(read: Callable[Concatenate[Any, P], tuple[str, Bounds]]) -> Callable[[Build], Method[P]]:
    """Like `expectation`, for a method of a column and its bounds. Users call it with `read`'s arguments."""

    def declare(build: Build) -> Method[P]:
        @functools.wraps(build)
        def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Rule:
            return build(self, *read(self, *args, **kwargs))

        method.__signature__ = inspect.signature(read)  # type: ignore[attr-defined]
        return expectation(method)

    return declare


@_taking
def value_range(
    self: Any,
    column: str,
    min_value: Any = None,
    max_value: Any = None,
    strict_min: bool = False,
    strict_max: bool = False,
    **_: Unpack[Options],
) -> tuple[str, Bounds]:
    return column, Bounds(min_value, max_value, strict_min, strict_max)


@_taking
def number_range(
    self: Any,
    column: str,
    min_value: float | None = None,
    max_value: float | None = None,
    strict_min: bool = False,
    strict_max: bool = False,
    **_: Unpack[Options],
) -> tuple[str, Bounds]:
    return column, Bounds(min_value, max_value, strict_min, strict_max)
