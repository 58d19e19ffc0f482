"""Expectations of which values a column holds, and how they are spread."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from sql_source.checks.declare import Options, Unpack, expectation, one_of
from sql_source.checks.rules import Outcome, Reads, Rows, Whole
from sql_source.checks.rules.divergence import Partition
from sql_source.checks.rules.fields import Bounds, Field, show
from sql_source.checks.rules.table import Table
from sql_source.core.duck import literal
from sql_source.core.errors import ConfigError

_LISTED = 20  # values in a partial list
_TIES_LISTED = 1000


class DistributionExpectations:
    """Distributions"""

    @expectation
    def expect_column_distinct_values_to_be_in_set(
        self, column: str, value_set: Collection[Any] | None, **_: Unpack[Options]
    ) -> Whole:
        """The column holds no value outside `value_set`. Its counts are of distinct values, not of rows.

        Here and in the next three, a `value_set` of None allows any values.
        """
        if value_set is None:
            return _any_values(column)
        return Whole(
            f"{column} must hold only {show(value_set)}",
            lambda t: _extra(t, t[column], value_set),
            compares=True,
        )

    @expectation
    def expect_column_distinct_values_to_contain_set(
        self, column: str, value_set: Collection[Any] | None, **_: Unpack[Options]
    ) -> Whole:
        """Every value of `value_set` occurs in the column."""
        if value_set is None:
            return _any_values(column)
        return Whole(
            f"{column} must hold all of {show(value_set)}",
            lambda t: _lacking(t, t[column], value_set),
            compares=True,
        )

    @expectation
    def expect_column_distinct_values_to_equal_set(
        self, column: str, value_set: Collection[Any] | None, **_: Unpack[Options]
    ) -> Whole:
        """The column holds every value of `value_set`, and no other."""
        if value_set is None:
            return _any_values(column)

        def decide(t: Table) -> Outcome:
            extra, lacking = _extra(t, t[column], value_set), _lacking(t, t[column], value_set)
            finding = f"{extra.finding} {lacking.finding}"
            return Outcome(extra.success and lacking.success, finding, extra.result | lacking.result)

        return Whole(f"{column} must hold exactly {show(value_set)}", decide, compares=True)

    @expectation
    def expect_column_most_common_value_to_be_in_set(
        self, column: str, value_set: Collection[Any] | None, ties_okay: bool = False, **_: Unpack[Options]
    ) -> Whole:
        """The commonest value is one of `value_set`. A tie fails, unless `ties_okay` lets one of them do."""
        if value_set is None:
            return _any_values(column)

        def decide(t: Table) -> Outcome:
            value = t[column]
            counts = (
                f"SELECT {value} AS value, count(*) AS n FROM {t.sql} WHERE {value} IS NOT NULL GROUP BY 1"
            )
            wanted = replace(value, sql="value").is_in(value_set)
            ranked = t.fetch(
                f"SELECT n, {wanted}, value FROM ({counts}) ORDER BY 1 DESC, 2 DESC, 3 LIMIT {_TIES_LISTED}"
            )
            tied = sorted(value for n, _, value in ranked if n == ranked[0][0])
            success = bool(tied) and ranked[0][1] and (ties_okay or len(tied) == 1)
            return Outcome(success, f"The commonest: {show(tied)}.", {"observed_value": tied})

        return Whole(
            f"The commonest value of {column} must be one of {show(value_set)}", decide, compares=True
        )

    @expectation
    def expect_column_quantile_values_to_be_between(
        self,
        column: str,
        quantile_ranges: dict[str, Any],
        allow_relative_error: bool | float | str = False,
        **_: Unpack[Options],
    ) -> Whole:
        """Each quantile lies in its range: `{"quantiles": [0.5, 0.9], "value_ranges": [[1, 2], [None, 9]]}`.

        A quantile is the nearest value, exactly. `allow_relative_error` may name another of pandas' ways:
        "linear", "lower", "higher" or "midpoint".
        """
        shares, ranges = quantile_ranges.get("quantiles"), quantile_ranges.get("value_ranges")
        if (
            shares is None
            or ranges is None
            or len(shares) != len(ranges)
            or not all(0 <= q <= 1 for q in shares)
        ):
            raise ConfigError("quantile_ranges needs 'quantiles' from 0 to 1, and as many 'value_ranges'.")
        bounds = [Bounds(low, high).checked() for low, high in ranges]
        between = allow_relative_error if isinstance(allow_relative_error, str) else "nearest"
        one_of("allow_relative_error", between, ("nearest", "linear", "lower", "higher", "midpoint"))

        def decide(t: Table, rows: int) -> Outcome:
            values = t.quantiles(t[column], rows, shares, between)
            passed = [
                each.contain(value, t[column].coerce) for each, value in zip(bounds, values, strict=True)
            ]
            result = {
                "observed_value": {"quantiles": shares, "values": values},
                "details": {"success_details": passed},
            }
            return Outcome(all(passed), f"They are {show(values)}.", result)

        sentence = f"The quantiles {show(shares)} of {column} must be within {show(ranges)}"
        return Whole(sentence, decide, lambda t: [f"count({t[column]})"], compares=True)

    @expectation
    def expect_column_kl_divergence_to_be_less_than(
        self,
        column: str,
        partition_object: dict[str, Any] | None = None,
        threshold: float | None = None,
        internal_weight_holdout: float = 0,
        tail_weight_holdout: float = 0,
        bucketize_data: bool = True,
        **_: Unpack[Options],
    ) -> Whole:
        """The Kullback-Leibler divergence from an expected distribution is at most `threshold`.

        `partition_object` has `weights`, with `values` or with `bins` and perhaps `tail_weights`. The
        holdouts reserve weight for empty bins and unforeseen values, which would diverge infinitely.
        """
        if threshold is not None and threshold < 0:
            raise ConfigError("threshold must not be negative.")
        if partition_object and "bins" in partition_object and not bucketize_data:
            raise ConfigError("a partition with bins needs bucketize_data=True.")
        expected = Partition(partition_object, internal_weight_holdout, tail_weight_holdout)

        def decide(t: Table) -> Outcome:
            divergence, details = expected.divergence(t, t[column], bucketize_data)
            success = threshold is None or (divergence is not None and divergence <= threshold)
            finding = "It is infinite." if divergence is None else f"It is {divergence:.6g}."
            return Outcome(success, finding, {"observed_value": divergence, "details": details})

        return Whole(
            f"The divergence of {column} from its expected spread must be {Bounds(high=threshold)}", decide
        )

    @expectation
    def expect_column_value_z_scores_to_be_less_than(
        self, column: str, threshold: float, double_sided: bool, **_: Unpack[Options]
    ) -> Rows:
        """Each value is less than `threshold` standard deviations above the table's mean.

        With `double_sided`, the same holds below it.
        """

        def good(t: Table) -> str:
            mean, deviation = _mean_and_deviation(t, column)
            if not deviation:
                return "true"
            score = f"({t[column].number}::DOUBLE - {literal(mean)}) / {literal(deviation)}"
            return (
                f"abs({score}) < {literal(abs(threshold))}"
                if double_sided
                else f"{score} < {literal(threshold)}"
            )

        sentence = f"The {'absolute ' * double_sided}z-score of {column} must be below {threshold}"
        return Rows(sentence, [column], good, reads=Reads(existing_rows=True))

    @expectation
    def expect_column_values_to_not_be_outliers(
        self,
        column: str,
        method: Literal["iqr", "std"] = "iqr",
        multiplier: float = 1.5,
        **_: Unpack[Options],
    ) -> Rows:
        """No value lies far from the table's others.

        With "iqr", far is over `multiplier` interquartile ranges outside the quartiles. With "std", it is
        `multiplier` standard deviations or more from the mean.
        """
        one_of("method", method, ("iqr", "std"))
        if multiplier < 0:
            raise ConfigError("multiplier must not be negative.")

        def good(t: Table) -> str:
            value = Field(column, f"{t[column].number}::DOUBLE", "DOUBLE")
            if method == "iqr":
                low, high = t.quantiles(value, t.measure(f"count({value})")[0], [0.25, 0.75])
                reach = None if low is None else float(multiplier) * (high - low)
                return (
                    "true"
                    if reach is None or reach != reach
                    else Bounds(low - reach, high + reach).sql(value)
                )
            mean, deviation = _mean_and_deviation(t, column)
            distance = f"abs({value} - {literal(mean)})"
            return (
                f"{distance} = 0 OR {distance} < {literal(float(multiplier) * deviation)}"
                if deviation
                else "true"
            )

        sentence = f"{column} must have no outliers (by {method}, times {multiplier})"
        return Rows(sentence, [column], good, reads=Reads(existing_rows=True))


def _mean_and_deviation(table: Table, column: str) -> tuple[Any, ...]:
    """The mean and standard deviation of the finite values, so that an infinite value is an outlier."""
    value = f"{table[column].number}::DOUBLE"
    finite = f"CASE WHEN isfinite({value}) THEN {value} END"
    return table.measure(f"favg({finite})", f"stddev_samp({finite})")


def _any_values(column: str) -> Whole:
    """What Great Expectations' old profiler wrote for a column that it only described."""
    return Whole(
        f"{column} may hold any values",
        lambda t, rows: Outcome(True, f"It has {rows:,}.", {"observed_value": None}),
        lambda t: [f"count({t[column]})"],
    )


def _extra(table: Table, column: Field, allowed: Collection[Any]) -> Outcome:
    outside = f"{column} IS NOT NULL AND NOT ({column.is_in(allowed)})"
    others = f"SELECT DISTINCT {column} AS value FROM {table.sql} WHERE {outside}"
    ((count,),) = table.fetch(f"SELECT count(*) FROM ({others})")
    values = [value for (value,) in table.fetch(f"{others} ORDER BY 1 LIMIT {_LISTED}")] if count else []
    finding = f"It holds {count:,} more: {show(values[:10])}." if count else "It holds no others."
    result = {"observed_value": None, "unexpected_count": count, "partial_unexpected_list": values}
    return Outcome(not count, finding, result)


def _lacking(table: Table, column: Field, wanted: Collection[Any]) -> Outcome:
    rows = table.fetch(f"SELECT DISTINCT {column} FROM {table.sql} WHERE {column.is_in(wanted)}")
    found = {column.coerce(value) for (value,) in rows}
    lacking = [
        v for v in dict.fromkeys(wanted) if v is not None and not found.intersection(column.members([v]))
    ]
    result = {
        "observed_value": None,
        "missing_count": len(lacking),
        "partial_missing_list": lacking[:_LISTED],
    }
    return Outcome(not lacking, f"It lacks {show(lacking)}." if lacking else "It lacks none.", result)
