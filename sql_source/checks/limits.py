"""Refuse oversized or deeply nested input early, before it exhausts the stack or the memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from sql_source.core.errors import ConfigError

MOST_LEVELS = 64
MOST_VALUES = 2_000_000
LONGEST_SQL = 1_000_000  # characters


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple | set | frozenset | range) else ()


def too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} is nested over {MOST_LEVELS} levels deep. Flatten it.")


def refuse_excess(
    what: str, root: Any, parts: Callable[[Any], Collection[Any]] = _parts, most_values: int = MOST_VALUES
) -> None:
    """Raise ConfigError if a tree is too deep or too large. A part that is shared counts each time."""
    level, values = [root], 0
    for _ in range(MOST_LEVELS + 1):
        below: list[Any] = []
        for children in filter(None, map(parts, level)):
            if (values := values + len(children)) > most_values:
                raise ConfigError(f"{what} has over {most_values:,} values, counting each repeat. Use fewer.")
            below += children
        if not (level := below):
            return
    raise too_deep(what)
