"""What the checks keep from one load to the next, and its format in the table's state."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sql_source.core.results import Action


class Pool(NamedTuple):
    """A row check's counts over recent loads, which a small increment shares its `mostly` with."""

    tested: float
    unexpected: float


class SavedResult(NamedTuple):
    """A check's result, to reuse while the table and the check stay as they are."""

    success: bool
    finding: str
    result: dict[str, Any]
    action: Action

    def to_json(self) -> list[Any]:
        return [self.success, self.finding, self.result, self.action]


@dataclass
class LoadHistory:
    """Figures of recent loads, oldest first, against which a load may look unusual."""

    full_loads: list[int] = field(default_factory=list)  # row counts
    increments: list[int] = field(default_factory=list)  # row counts
    null_shares: dict[str, float] = field(default_factory=dict)  # a running mean for each column


@dataclass
class Memory:
    pools: dict[str, Pool] = field(default_factory=dict)  # by check name
    hook_states: dict[str, dict[str, Any]] = field(default_factory=dict)  # by hook name
    metrics: dict[str, list[float]] = field(default_factory=dict)  # earlier values, by check name
    results: dict[str, SavedResult] = field(default_factory=dict)  # by `Check.fingerprint`
    history: LoadHistory = field(default_factory=LoadHistory)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Memory:
        """A copy, so that a failed load leaves the stored value as it was."""
        stored = copy.deepcopy(stored)
        history = stored.get("history", {})
        return cls(
            pools={name: Pool(tested, bad) for name, (tested, bad) in stored.get("pools", {}).items()},
            hook_states={name: state or {} for name, state in stored.get("hooks", {}).items()},
            metrics=stored.get("metrics", {}),
            results={
                fingerprint: SavedResult(success, finding, result, action)
                for fingerprint, (success, finding, result, action) in stored.get("verdicts", {}).items()
            },
            history=LoadHistory(
                full_loads=history.get("full", []),
                increments=history.get("increments", []),
                null_shares=history.get("null_shares", {}),
            ),
        )

    def to_json(self) -> dict[str, Any]:
        history = {
            "full": self.history.full_loads,
            "increments": self.history.increments,
            "null_shares": self.history.null_shares,
        }
        parts = {
            "pools": {name: [pool.tested, pool.unexpected] for name, pool in self.pools.items()},
            "hooks": self.hook_states,
            "metrics": self.metrics,
            "verdicts": {fingerprint: saved.to_json() for fingerprint, saved in self.results.items()},
            "history": _without_empty(history),
        }
        return _without_empty(parts)


def _without_empty(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if part}
