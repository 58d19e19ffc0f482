"""Expectations of one figure that sums up a column, or the table's rows."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from statistics import median
from typing import Any, Literal

from sql_source.checks.declare import Options, Unpack, expectation, not_in_gx, one_of
from sql_source.checks.expectations.ranges import number_range, value_range
from sql_source.checks.rules import Outcome, Whole
from sql_source.checks.rules.fields import Bounds, Field, exact, moment, show
from sql_source.checks.rules.table import Table
from sql_source.core.durations import in_words, parse_duration
from sql_source.core.errors import ConfigError

_REMEMBERED_RUNS = 10


class AggregateExpectations:
    """Aggregates"""

    @value_range
    def expect_column_min_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The smallest value lies within the bounds."""
        return _extreme(f"The minimum of {column}", column, "min", bounds)

    @value_range
    def expect_column_max_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The largest value lies within the bounds."""
        return _extreme(f"The maximum of {column}", column, "max", bounds)

    @number_range
    def expect_column_sum_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The sum lies within the bounds. It is exact for integers and decimals, and 0 for no values."""
        return _figure(f"The sum of {column}", bounds, lambda t: [_sum(t[column])])

    @number_range
    def expect_column_mean_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The mean lies within the bounds."""
        return _figure(
            f"The mean of {column}", bounds, lambda t: [_sum(t[column]), f"count({t[column]})"], _mean
        )

    @value_range
    def expect_column_median_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The exact median lies within the bounds."""

        def decide(t: Table, rows: int) -> Outcome:
            field = t[column] if t[column].kind == "time" else Field(column, t[column].number, t[column].type)
            return _observed(t.quantiles(field, rows, [0.5])[0], bounds, field.coerce)

        return Whole(
            f"The median of {column} must be {bounds.checked()}",
            decide,
            lambda t: [f"count({t[column]})"],
            compares=True,
        )

    @number_range
    def expect_column_stdev_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The standard deviation of the sample lies within the bounds. It needs two values."""
        return _figure(
            f"The standard deviation of {column}", bounds, lambda t: [f"stddev_samp({t[column].number})"]
        )

    @number_range
    def expect_column_unique_value_count_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The number of distinct values that are not missing lies within the bounds."""
        return _figure(f"The number of distinct values of {column}", bounds, lambda t: [_distinct(t[column])])

    @number_range
    def expect_column_proportion_of_unique_values_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """Distinct values, as a share of the values that are not missing, lie within the bounds."""
        what = f"The share of distinct values in {column}"
        return _figure(what, bounds, lambda t: [_distinct(t[column]), f"count({t[column]})"], _share)

    @number_range
    def expect_column_proportion_of_non_null_values_to_be_between(self, column: str, bounds: Bounds) -> Whole:
        """The share of rows that have a value lies within the bounds."""
        what = f"The share of rows with a value in {column}"
        return _figure(what, bounds, lambda t: [f"count({t[column]})", "count(*)"], _share)

    @expectation
    def expect_table_row_count_to_be_between(
        self,
        min_value: int | None = None,
        max_value: int | None = None,
        strict_min: bool = False,
        strict_max: bool = False,
        **_: Unpack[Options],
    ) -> Whole:
        """The number of rows lies within the bounds."""
        return _figure(
            "The row count", Bounds(min_value, max_value, strict_min, strict_max), lambda t: ["count(*)"]
        )

    @expectation
    def expect_table_row_count_to_equal(self, value: int, **_: Unpack[Options]) -> Whole:
        """The table has exactly `value` rows."""
        return _figure("The row count", Bounds(value, value), lambda t: ["count(*)"])

    @expectation
    @not_in_gx
    def expect_table_to_be_fresh(
        self, column: str, max_age: dt.timedelta | float | str, **_: Unpack[Options]
    ) -> Whole:
        """The latest time in the column is at most `max_age` old: a timedelta, seconds, or "2 hours".

        A time without a zone is in UTC, and a date is its midnight. Times over a day ahead are ignored, so
        that one mistyped year cannot keep a table fresh.
        """
        limit = _duration(max_age)

        def measures(t: Table) -> list[str]:
            if t[column].kind != "time":
                raise ConfigError(f"{column} holds {t[column].type}, and this check needs dates or times.")
            tomorrow = dt.datetime.now(dt.timezone.utc) + dt.timedelta(days=1)
            return [f"max(CASE WHEN {t[column].compare('<=', tomorrow)} THEN {t[column]} END)"]

        def decide(t: Table, latest: Any) -> Outcome:
            if latest is None:
                return Outcome(False, "It has no time at all.", {"observed_value": None})
            age = moment(dt.datetime.now(dt.timezone.utc)) - moment(latest)
            finding = f"It is {latest}, which is {in_words(age)} ago."
            result = {"observed_value": latest, "details": {"age_seconds": age.total_seconds()}}
            return Outcome(age <= limit, finding, result)

        return Whole(f"The latest {column} must be at most {limit} old", decide, measures, volatile=True)

    @expectation
    @not_in_gx
    def expect_metric_to_be_stable(
        self,
        metric: Literal["row_count", "null_share", "mean"] = "row_count",
        column: str | None = None,
        tolerance: float = 0.25,
        min_history: int = 1,
        **_: Unpack[Options],
    ) -> Whole:
        """The row count, or a column's null share or mean, stays near its median over the last ten loads.

        `tolerance` is a share of that median; for the null share it is the largest difference. The check
        passes until `min_history` loads are known.
        """
        one_of("metric", metric, ("row_count", "null_share", "mean"))
        if (column is None) != (metric == "row_count"):
            raise ConfigError("null_share and mean need a column, and row_count takes none.")
        if tolerance < 0 or not 1 <= min_history <= _REMEMBERED_RUNS:
            raise ConfigError(
                f"tolerance must not be negative, and min_history is from 1 to {_REMEMBERED_RUNS}."
            )

        def measures(t: Table) -> list[str]:
            if column is None:
                return ["count(*)"]
            return [
                f"avg({t[column].number})" if metric == "mean" else f"avg(({t[column]} IS NULL)::INTEGER)"
            ]

        def decide(t: Table, value: float | None) -> Outcome:
            earlier = list(t.history)
            if value is not None and t.target.changed:
                t.history[:] = [*earlier, value][-_REMEMBERED_RUNS:]
            if len(earlier) < min_history:
                return Outcome(
                    True, f"It is {show(value)}, with too little history yet.", {"observed_value": value}
                )
            usual = median(earlier)
            leeway = tolerance if metric == "null_share" else tolerance * abs(usual)
            stable = value is not None and round(abs(value - usual) - leeway, 12) <= 0
            result = {"observed_value": value, "details": {"history": earlier}}
            return Outcome(stable, f"It is {show(value)}, and was about {usual:,.10g} before.", result)

        what = f"The {metric.replace('_', ' ')}{f' of {column}' if column else ''}"
        return Whole(f"{what} must stay within {tolerance * 100:g}% of its history", decide, measures)


def _observed(value: Any, bounds: Bounds, coerce: Callable[[Any], Any] = exact) -> Outcome:
    value = value if value == value else None
    finding = "There are too few values to tell." if value is None else f"It is {show(value)}."
    return Outcome(bounds.contain(value, coerce), finding, {"observed_value": value})


def _figure(
    what: str,
    bounds: Bounds,
    measures: Callable[[Table], list[str]],
    combine: Callable[..., Any] = lambda value: value,
) -> Whole:
    """A rule that a number, made from these aggregates, lies within bounds."""
    sentence = f"{what} must be {bounds.checked()}"
    return Whole(sentence, lambda t, *values: _observed(combine(*values), bounds), measures)


def _extreme(what: str, column: str, function: str, bounds: Bounds) -> Whole:
    def decide(t: Table, value: Any) -> Outcome:
        dates_as_text = t[column].kind == "text" and any(isinstance(end, dt.date) for _, end in bounds.ends)
        return _observed(value, bounds, moment if dates_as_text else t[column].coerce)

    return Whole(
        f"{what} must be {bounds.checked()}", decide, lambda t: [f"{function}({t[column]})"], compares=True
    )


def _sum(field: Field) -> str:
    # Compensated summation keeps a sum of floats from depending on the order of the rows.
    if field.kind == "float":
        return f"coalesce(CASE WHEN isfinite(sum({field})) THEN fsum({field}) ELSE sum({field}) END, 0)"
    return f"coalesce(sum({field.number}), 0)"


def _mean(total: Any, count: int) -> float | None:
    return float(total / count) if count else None


def _distinct(field: Field) -> str:
    return f"count(DISTINCT {field.identity})"


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0


def _duration(value: dt.timedelta | float | str) -> dt.timedelta:
    if isinstance(value, str):
        if (span := parse_duration(value.lower())) is None:
            raise ConfigError(
                f"max_age {value!r} is not a duration. Write one like '90 minutes' or '2 days'."
            )
        value = span
    seconds = value.total_seconds() if isinstance(value, dt.timedelta) else value
    if seconds <= 0:
        raise ConfigError("max_age must be above zero.")
    return dt.timedelta(seconds=seconds)
