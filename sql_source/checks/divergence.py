"""Measure how far a column's distribution is from an expected one."""

from __future__ import annotations

import itertools
import math
from typing import Any

from sql_source.checks.fields import Field
from sql_source.checks.table import Table
from sql_source.core.errors import ConfigError

_LISTED = 1000  # values outside the partition that a result lists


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
        binned = (
            "bins" in self.given
            if self.given
            else bucketize and column.kind in ("integer", "decimal", "float")
        )
        labels, counts, expected = self._by_bin(table, column) if binned else self._by_value(table, column)
        observed = [count / (sum(counts) or 1) for count in counts]
        expected = expected or observed

        def described(weights: list[float]) -> dict[str, Any]:
            if binned:
                return {"bins": labels, "weights": weights[1:-1], "tail_weights": [weights[0], weights[-1]]}
            return {"values": labels[:_LISTED], "weights": weights[:_LISTED]}

        details = {"observed_partition": described(observed), "expected_partition": described(expected)}
        pairs = [(p, q) for p, q in zip(observed, expected, strict=True) if p]
        if not pairs or not all(q for _, q in pairs):
            return None, details
        total = math.fsum(expected)
        return max(0.0, math.fsum(p * math.log(p / (q / total)) for p, q in pairs)), details

    def _by_value(self, table: Table, column: Field) -> tuple[list[Any], list[int], list[float]]:
        query = f"SELECT {column}, count(*) FROM {table.sql} WHERE {column} IS NOT NULL GROUP BY 1 ORDER BY 1"
        found = {column.coerce(value): (value, count) for value, count in table.fetch(query)}
        values, weights = (self.given["values"], self.given["weights"]) if self.given else ([], [])
        counts = [sum(found.pop(member, (0, 0))[1] for member in column.members([value])) for value in values]
        if found and self.given:
            weights = [w * (1 - self.tail_holdout) for w in weights] + [self.tail_holdout / len(found)] * len(
                found
            )
        return (
            values + [value for value, _ in found.values()],
            counts + [n for _, n in found.values()],
            weights,
        )

    def _by_bin(self, table: Table, column: Field) -> tuple[list[Any], list[int], list[float]]:
        """Counts and weights run from the lower tail to the upper. The last bin includes its upper edge."""
        column = Field(column.name, f"{column.number}::DOUBLE", "DOUBLE")
        if self.given:
            bins = self.given["bins"]
        else:
            low, high = (end or 0 for end in table.measure(f"min({column})", f"max({column})"))
            bins = [low + (high - low) * step / 10 for step in range(10)] + [high]
        under = [column.compare("<", edge) for edge in bins[:-1]] + [column.compare("<=", bins[-1])]
        running = table.measure(*(f"coalesce(count_if({sql}), 0)" for sql in under), f"count({column})")
        counts = [high - low for low, high in itertools.pairwise([0, *running])]
        weights = self._bin_weights(self.given) if self.given else []
        # A bin that reaches infinity is itself the tail.
        if bins[0] == -math.inf:
            bins, counts, weights = bins[1:], counts[1:], weights[1:]
        if bins[-1] == math.inf:
            bins, counts, weights = bins[:-1], counts[:-1], weights[:-1]
        return bins, counts, weights

    def _bin_weights(self, given: dict[str, Any]) -> list[float]:
        weights, bins = given["weights"], given["bins"]
        kept = 1 - self.tail_holdout - self.internal_holdout
        inner = [weight * kept if weight else self.internal_holdout / weights.count(0) for weight in weights]
        closed_ends = math.isfinite(bins[0]) + math.isfinite(bins[-1])
        lower, upper = given.get("tail_weights") or [self.tail_holdout / (closed_ends or 1)] * 2
        return [lower, *inner, upper]
