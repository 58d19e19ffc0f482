"""Propose checks that fail on damaged data, and still pass with more rows, new ids and later dates.

Each rule needs enough rows to tell a pattern from chance, and allows for sampling error.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from sql_source.checks.rules.fields import NUMBERS
from sql_source.core.results import Expectation
from sql_source.core.schema import TableSchema
from sql_source.explore.profile import privacy
from sql_source.explore.profile.statistics import Values

_ENOUGH = 30  # values, below which nothing is inferred from them
_PLENTY = 200  # values, from which "never seen" is taken for "never happens"
_LATER_ROWS = 500  # the size of a later batch that chance should not fail
_SIGMAS = 4
_CATEGORIES = 60
_DRIFT = 1.4  # how far an average may move. Miles for kilometres is 1.6

_CALENDAR = re.compile(r"\b(year|yr|quarter|month|week|weekday|day|hour|date|time|ts|at|epoch|version)$")
_AVERAGES = (
    "expect_column_mean_to_be_between",
    "expect_column_median_to_be_between",
    "expect_column_quantile_values_to_be_between",
)


def for_table(schema: TableSchema, rows: int) -> Iterator[Expectation]:
    names = {column.name: column.source_name or column.name for column in schema.columns}
    yield _expect("table_columns_to_match_set", column_set=list(names.values()), exact_match=False)
    if rows:
        yield _expect("table_row_count_to_be_between", min_value=1)
    if len(schema.key) > 1:
        yield _expect("compound_columns_to_be_unique", column_list=[names[name] for name in schema.key])


def for_column(
    values: Values, schema: TableSchema, sampled: bool, lists_values: bool
) -> Iterator[Expectation]:
    """The checks for a column. Without `lists_values`, none of them holds a set of its values."""
    in_key = values.column.name in schema.key
    unique = (in_key and len(schema.key) == 1) or _looks_like_a_key(values, schema)
    found = [*_nulls(values, in_key or unique or not values.column.nullable, sampled)]
    if unique:
        found.append(_expect("column_values_to_be_unique"))
    if values.profile.count >= _ENOUGH or values.column.source_type:
        found += _type(values)
    if values.profile.count >= _ENOUGH:
        found += _contents(values, in_key or unique, sampled, lists_values)
    for each in found:
        yield Expectation(each.type, {"column": values.name, **each.kwargs})


def holds_beyond_first_rows(check: Expectation, schema: TableSchema) -> bool:
    """A table's first rows are often its oldest, so they show neither its averages nor what is unique."""
    if check.type == "expect_column_values_to_be_unique":
        column = schema.column(check.kwargs["column"])
        return schema.key == (column.name,)
    return check.type not in _AVERAGES


def _looks_like_a_key(values: Values, schema: TableSchema) -> bool:
    """Whether all values are distinct, and too many for that to be chance."""
    found = values.profile
    if values.kind not in ("integer", "text") or not _ENOUGH <= found.distinct == values.rows:
        return False
    if values.kind == "integer" and found.max - found.min < found.count**2 / 30:
        return True  # so many draws from so narrow a range would have clashed
    leads = not schema.key and values.column == schema.columns[0]
    return privacy.names_an_identifier(values.name) and (leads or found.count >= 10_000)


def _nulls(values: Values, required: bool, sampled: bool) -> Iterator[Expectation]:
    found = values.profile
    if not found.nulls and (required or (found.count >= _PLENTY and not sampled)):
        yield _expect("column_values_to_not_be_null")
    elif values.rows >= _ENOUGH:
        # A share of the whole table, since the newest rows often lack values that come later.
        least = _at_least(1 - found.null_share, values.rows)
        if least >= 0.02:
            yield _expect("column_proportion_of_non_null_values_to_be_between", min_value=least)


def _type(values: Values) -> Iterator[Expectation]:
    if values.kind in NUMBERS and not values.column.source_type:
        # A file's or a frame's type is guessed from its values: one null turns pandas' integers to floats.
        yield _expect("column_values_to_be_in_type_list", type_list=["int", "float", "DECIMAL"])
    elif values.kind not in ("other", "null"):
        type_ = "int" if values.kind == "integer" else values.column.type.partition("(")[0]
        yield _expect("column_values_to_be_of_type", type_=type_)


def _categories(values: Values, sampled: bool, lists_values: bool) -> Iterator[Expectation]:
    found, name = values.profile, values.name
    if found.distinct > min(_CATEGORIES, found.count / 10):
        return
    counts = values.commonest(_CATEGORIES)
    # There will be more of such values as 2024-Q1, v1.2 and SAVE20.
    numbered = values.kind == "text" and any(re.search(r"\d", text) for text, _ in counts)
    if privacy.is_personal(name) or _grows(name) or (numbered and not privacy.names_a_category(name)):
        return
    # A rare value may single a person out, and is a sign that others are still unseen.
    common = {value: rows for value, rows in counts if rows >= 5}
    complete = len(common) == found.distinct and found.count >= _PLENTY and not sampled
    if not lists_values or privacy.look_personal(name, common):
        if complete:
            yield _expect("column_unique_value_count_to_be_between", max_value=found.distinct)
    elif complete:
        yield _expect("column_values_to_be_in_set", value_set=sorted(common))
    elif (mostly := _at_least(sum(common.values()) / found.count, found.count)) >= 0.9:
        yield _expect("column_values_to_be_in_set", value_set=sorted(common), mostly=mostly)


def _contents(values: Values, is_key: bool, sampled: bool, lists_values: bool) -> Iterator[Expectation]:
    found = values.profile
    if values.kind == "text":
        yield from ([] if is_key else [*_categories(values, sampled, lists_values)]) or _texts(values)
    elif is_key or len(values.numbers) < _ENOUGH or privacy.is_personal(values.name):
        return
    elif values.kind == "integer" and (
        privacy.names_a_category(found.name) or (found.min, found.max) == (0, 1)
    ):
        yield from _categories(values, sampled, lists_values)
    elif values.kind == "time":
        # It catches 1970, which a zero turns into. There is no upper bound, because time goes on.
        decade = (found.min.year - max(5, found.max.year - found.min.year)) // 10 * 10
        if decade > 1970:
            yield _expect("column_values_to_be_between", min_value=f"{decade}-01-01")
    elif not _grows(values.name) and np.abs(values.numbers).max() < 1e100:
        yield from _sign(values)
        yield from _scale(values)


def _texts(values: Values) -> Iterator[Expectation]:
    found = values.profile
    if all(re.search(privacy.EMAIL, text[:320]) for text, _ in found.top_values):
        yield _expect("column_values_to_match_regex", regex=privacy.EMAIL, mostly=0.95)
    elif found.lengths and found.lengths[0] == found.lengths[1] and found.count >= _PLENTY:
        # Such as a postal code, whose leading zero is easily lost. A counter gains a digit one day.
        counter = found.lengths[0] < 8 and _unpadded(values)
        if not counter and found.distinct > 1:
            yield _expect("column_value_lengths_to_equal", value=found.lengths[0])


def _unpadded(values: Values) -> bool:
    return all(re.fullmatch(r"\D*(0|[1-9]\d*)", text) for text, _ in values.commonest(_PLENTY))


def _sign(values: Values) -> Iterator[Expectation]:
    """Propose a minimum of 0 for amounts and counts, but not for values that merely thin out near zero."""
    numbers = values.numbers
    low, first, tenth, median = values.quantiles([0, 0.01, 0.1, 0.5])
    thin_tail = first - low > (tenth - first) / 2 and low < median / 4 and numbers.mean() < 1.1 * median
    if low >= 0 and len(numbers) >= _PLENTY and not thin_tail:
        yield _expect("column_values_to_be_between", min_value=0)


def _scale(values: Values) -> Iterator[Expectation]:
    """Bound the mean, the median or a quantile, which a change of unit moves and one outlier does not."""
    numbers = values.numbers
    mean, spread = numbers.mean(), numbers.std()
    noise = _SIGMAS * _chance(len(numbers))
    third = len(numbers) // 3
    if abs(numbers[:third].mean() - numbers[-third:].mean()) > spread * max(1, 2 * noise):
        return  # the values have a trend, like a meter's readings
    # The mean is cheapest to check. A long tail calls for the median, and values around 0 for a quantile.
    for share in (0.5, 0.9, 0.1) if spread * noise >= abs(mean) / 4 else ():
        leeway = noise * math.sqrt(share * (1 - share))
        low, high = values.quantiles([share - leeway, share + leeway])
        if low * high > 0 and 0.2 < low / high < 5 and 0 < share - leeway < share + leeway < 1:
            ranges = {"quantiles": [share], "value_ranges": [[*_bounds(low, high).values()]]}
            if share == 0.5:
                yield _expect("column_median_to_be_between", **_bounds(low, high))
            else:
                yield _expect("column_quantile_values_to_be_between", quantile_ranges=ranges)
            return
    if spread * noise < abs(mean):
        yield _expect("column_mean_to_be_between", **_bounds(mean - spread * noise, mean + spread * noise))


def _bounds(low: float, high: float) -> dict[str, float]:
    """Widened for drift, and rounded outward so that neither is a value from a row."""
    low, high = min(low / _DRIFT, low * _DRIFT), max(high / _DRIFT, high * _DRIFT)
    return {"min_value": _round_down(low), "max_value": -_round_down(-high)}


def _round_down(number: float) -> float:
    step = 10.0 ** (math.floor(math.log10(abs(number))) - 1)
    rounded = float(f"{math.floor(number / step) * step:.2g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def _grows(name: str) -> bool:
    return privacy.names_an_identifier(name) or bool(_CALENDAR.search(privacy.words(name)))


def _at_least(share: float, rows: int) -> float:
    """The lowest that a share, seen in so many rows, should fall by chance and slow change."""
    variance = max(share * (1 - share), 1 / rows)
    least = share - _SIGMAS * math.sqrt(variance) * _chance(rows) - 0.1 * min(share, 1 - share)
    return math.floor(least * 100) / 100


def _chance(rows: int) -> float:
    """The standard error between these rows and a later batch, for values that deviate by 1."""
    return math.sqrt(1 / rows + 1 / min(rows, _LATER_ROWS))


def _expect(what: str, **kwargs: Any) -> Expectation:
    return Expectation(f"expect_{what}", kwargs)
