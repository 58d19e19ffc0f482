"""Measure how far a column's distribution is from an expected one."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from sql_source.checks.rules.fields import NUMBERS, Field
from sql_source.checks.rules.table import Table
from sql_source.core.errors import ConfigError

_LISTED = 1000  # values outside the partition that a result lists


class _Cell(NamedTuple):
    """A bin or a value, or `times` values that are alike."""

    rows: int
    weight: float  # the share that was expected
    times: int = 1


class Partition:
    """An expected distribution: weights for values, or for bins and the two tails beyond them.

    With none given, a column is compared with itself, so that the result describes it.
    """

    def __init__(self, given: dict[str, Any] | None, internal_holdout: float, tail_holdout: float) -> None:
        self.given, self.internal_holdout, self.tail_holdout = given, internal_holdout, tail_holdout
        if problem := self._problem():
            raise ConfigError(problem)

    def _problem(self) -> str | None:
        if not (0 <= self.internal_holdout <= 1 and 0 <= self.tail_holdout <= 1):
            return "a holdout is a share from 0 to 1."
        if self.given is None:
            return None
        weights, tails, bins = (
            self.given.get("weights", []),
            self.given.get("tail_weights"),
            self.given.get("bins"),
        )
        if len(weights) != (len(bins) - 1 if bins else len(self.given.get("values", ()))) or not weights:
            return (
                "partition_object needs 'weights': one for each of its 'values', or between each two 'bins'."
            )
        if not math.isclose(sum(weights) + sum(tails or ()), 1, abs_tol=1e-5) or min(weights) < 0:
            return "the weights must add up to 1."
        if not bins:
            return "internal_weight_holdout is for bins, not values." if self.internal_holdout else None
        open_ends = math.isinf(bins[0]) + math.isinf(bins[-1])
        if any(low >= high for low, high in itertools.pairwise(bins)):
            return "the bins must rise."
        if tails and (len(tails) != 2 or open_ends or self.tail_holdout):
            return "tail_weights are two, and go with neither infinite bins nor tail_weight_holdout."
        return (
            "bins that are infinite at both ends leave no tails."
            if open_ends == 2 and self.tail_holdout
            else None
        )

    def divergence(self, table: Table, column: Field, bucketize: bool) -> tuple[float | None, dict[str, Any]]:
        """The divergence, or None if it is infinite, and both distributions."""
        binned = "bins" in self.given if self.given else bucketize and column.kind in NUMBERS
        labels, cells = self._by_bin(table, column) if binned else self._by_value(table, column)
        rows = sum(cell.rows * cell.times for cell in cells)
        observed = [cell.rows / (rows or 1) for cell in cells]
        expected = [cell.weight for cell in cells] if self.given else observed

        def described(weights: list[float]) -> dict[str, Any]:
            if binned:
                return {"bins": labels, "weights": weights[1:-1], "tail_weights": [weights[0], weights[-1]]}
            return {"values": labels, "weights": weights[: len(labels)]}

        details = {"observed_partition": described(observed), "expected_partition": described(expected)}
        terms = list(zip((cell.times for cell in cells), observed, expected, strict=True))
        if not rows or any(p and not q for _, p, q in terms):
            return None, details
        total = math.fsum(times * q for times, _, q in terms)
        return max(
            0.0, math.fsum(times * p * math.log(p / (q / total)) for times, p, q in terms if p)
        ), details

    def _by_value(self, table: Table, column: Field) -> tuple[list[Any], list[_Cell]]:
        values, weights = (self.given["values"], self.given["weights"]) if self.given else ([], [])
        counts = f"SELECT {column} AS value, count(*) AS n FROM {table.sql} WHERE {column} IS NOT NULL"
        known = table.fetch(f"{counts} AND {column.is_in(values)} GROUP BY 1")
        found = {column.coerce(value): n for value, n in known}
        # Unforeseen values may be millions, so all but the first are grouped by how often they occur.
        others = f"{counts} AND NOT ({column.is_in(values)}) GROUP BY 1 ORDER BY 1"
        listed = table.fetch(f"{others} LIMIT {_LISTED}")
        unforeseen = [(n, 1) for _, n in listed]
        if len(listed) == _LISTED:
            unforeseen += table.fetch(f"SELECT n, count(*) FROM ({others} OFFSET {_LISTED}) GROUP BY 1")
        holdout = self.tail_holdout if unforeseen else 0
        each = holdout / (sum(times for _, times in unforeseen) or 1)
        cells = [
            _Cell(sum(found.get(member, 0) for member in column.members([value])), weight * (1 - holdout))
            for value, weight in zip(values, weights, strict=True)
        ]
        return values + [value for value, _ in listed], cells + [_Cell(n, each, k) for n, k in unforeseen]

    def _by_bin(self, table: Table, column: Field) -> tuple[list[Any], list[_Cell]]:
        """The cells run from the lower tail to the upper. The last bin includes its upper edge."""
        column = Field(column.name, f"{column.number}::DOUBLE", "DOUBLE")
        if self.given:
            bins = self.given["bins"]
        else:
            low, high = (end or 0 for end in table.measure(f"min({column})", f"max({column})"))
            bins = [low + (high - low) * step / 10 for step in range(10)] + [high]
        under = [column.compare("<", edge) for edge in bins[:-1]] + [column.compare("<=", bins[-1])]
        running = table.measure(*(f"coalesce(count_if({sql}), 0)" for sql in under), f"count({column})")
        counts = [high - low for low, high in itertools.pairwise([0, *running])]
        cells = list(map(_Cell, counts, self._bin_weights(self.given) if self.given else [0] * len(counts)))
        # A bin that reaches infinity is itself the tail.
        if bins[0] == -math.inf:
            bins, cells = bins[1:], cells[1:]
        if bins[-1] == math.inf:
            bins, cells = bins[:-1], cells[:-1]
        return bins, cells

    def _bin_weights(self, given: dict[str, Any]) -> list[float]:
        weights, bins = given["weights"], given["bins"]
        kept = 1 - self.tail_holdout - self.internal_holdout
        inner = [weight * kept if weight else self.internal_holdout / weights.count(0) for weight in weights]
        closed_ends = math.isfinite(bins[0]) + math.isfinite(bins[-1])
        lower, upper = given.get("tail_weights") or [self.tail_holdout / (closed_ends or 1)] * 2
        return [lower, *inner, upper]
