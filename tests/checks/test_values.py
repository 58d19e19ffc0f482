"""Values on which other tools give the wrong verdict."""

import datetime as dt
import math
import random
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from sql_source.checks import Suite
from sql_source.checks.expectations.shape import has_type
from sql_source.core.duck import connect, to_arrow
from sql_source.core.errors import CheckFailed
from sql_source.core.schema import Column
from sql_source.explore.validator import Validator
from tests.checks.cases import TYPES, random_calls
from tests.checks.helpers import Orders, validator

NAN, INF = float("nan"), float("inf")
PRICES = pa.array([Decimal("19.99"), Decimal("0.10"), Decimal("0.20")])
WIDE = pa.array([Decimal("1.5")], pa.decimal128(38, 30))
NOON_UTC = dt.datetime(2020, 1, 1, 12, tzinfo=dt.timezone.utc)
ZONED = pa.array([NOON_UTC], pa.timestamp("us", "Asia/Tokyo"))
NANOS = pa.array([19, 20], pa.timestamp("ns"))
DAY = [dt.date(2020, 1, 1)]


@pytest.mark.parametrize(
    ("values", "bounds", "unexpected"),
    [
        (PRICES, {"max_value": 19.99}, 0),
        (PRICES, {"max_value": 19.99, "strict_max": True}, 1),
        (PRICES, {"min_value": 0.101, "max_value": 19.989}, 2),
        (PRICES, {"min_value": -INF, "max_value": 10**50}, 0),
        (WIDE, {"max_value": 10**14}, 0),
        (WIDE, {"min_value": "1.500000000000000000000000000001"}, 1),
        (pa.array([Decimal(10**38 - 1)]), {"max_value": 10**38 - 2}, 1),
        (pa.array([Decimal("9.99")]), {"min_value": 9.999}, 1),
        ([0, 1], {"min_value": 0, "strict_min": True}, 1),
        ([1, 2, 3], {"min_value": 1.4, "max_value": 2.6}, 2),
        ([2**53 + 1], {"max_value": float(2**53)}, 1),
        (pa.array([2**64 - 1], pa.uint64()), {"min_value": -1, "max_value": 2**64 - 2}, 1),
        (pa.array([0.1], pa.float32()), {"max_value": 0.1}, 0),
        ([NAN, 1.0, INF], {"max_value": 5}, 1),
        (ZONED, {"min_value": dt.datetime(2020, 1, 1, 12), "max_value": "2020-01-01T12:00:00Z"}, 0),
        (ZONED, {"max_value": dt.date(2020, 1, 1)}, 1),
        ([dt.datetime(2020, 1, 1, 12)], {"min_value": "2020-01-01T13:00:00+01:00", "max_value": NOON_UTC}, 0),
        (DAY, {"min_value": "2020-01-01 12:00"}, 1),
        (DAY, {"min_value": "1 January 2020"}, 0),
        (DAY, {"min_value": "2020-01", "max_value": "January 2020"}, 0),
        (DAY, {"min_value": "2020", "max_value": "2020"}, 0),
        (DAY, {"min_value": "13/01/2020"}, 1),
        (DAY, {"min_value": "2019/12/01", "max_value": "2020/01/02"}, 0),
        (NANOS, {"min_value": "1000-01-01", "max_value": "9999-12-31"}, 0),
        (NANOS, {"min_value": "1970-01-01 00:00:00.00000002"}, 1),
        (NANOS, {"max_value": pd.Timestamp(20)}, 0),
        ([dt.time(9)], {"min_value": "09:30"}, 1),
        ([dt.timedelta(hours=2)], {"max_value": dt.timedelta(hours=1)}, 1),
        (["b", "e"], {"min_value": "a", "max_value": "c"}, 1),
        ([None, None], {"min_value": "a"}, 0),
    ],
)
def test_bounds_are_exact(values, bounds, unexpected):
    data = validator(x=values)
    assert data.expect_column_values_to_be_between("x", **bounds).result["unexpected_count"] == unexpected
    (saved,) = data.validate(data.expectation_suite.to_json_dict()).results
    assert saved.result["unexpected_count"] == unexpected


@pytest.mark.parametrize(
    ("values", "value_set", "outside"),
    [
        (["O'Hare", "x", None], ["O'Hare", None], 1),
        (["1", "a"], [1, "a"], 1),
        ([1, 2], ["1", 2.0, 1.4], 1),
        (PRICES, [19.99, 0.1, 0.201, 1e30], 1),
        ([True, False], [1], 1),
        (DAY, ["2020-01-01"], 0),
        (DAY, ["2020-01-01 08:00", "junk"], 1),
        (pa.array(["a", "b"]).dictionary_encode(), ["a"], 1),
        ([b"\0", b"a"], [b"\0"], 1),
    ],
)
def test_sets_hold_values_and_never_sql(values, value_set, outside):
    data = validator(**{'a"b': values})
    assert data.expect_column_values_to_be_in_set('a"b', value_set).result["unexpected_count"] == outside
    assert (
        data.expect_column_distinct_values_to_be_in_set('a"b', value_set).result["unexpected_count"]
        == outside
    )
    result = data.expect_column_values_to_not_be_in_set('a"b', value_set).result
    assert result["unexpected_count"] == len(values) - result["missing_count"] - outside


def test_aggregates_of_decimals_are_exact():
    data = validator(x=PRICES)
    assert data.expect_column_sum_to_be_between("x", 20.29, 20.29).success
    assert data.expect_column_max_to_be_between("x", 19.99, 19.99).success
    assert data.expect_column_median_to_be_between("x", 0.2, 0.2).success
    assert validator(x=PRICES[1:]).expect_column_mean_to_be_between("x", 0.15, 0.15).success
    assert validator(x=PRICES[1:]).expect_column_median_to_be_between("x", 0.15, 0.15).success
    assert validator(a=PRICES[1:2], b=PRICES[2:]).expect_multicolumn_sum_to_equal(["a", "b"], 0.3).success


def test_dates_kept_as_text_have_a_latest():
    data = validator(x=["2020-01-01", "2021-01-01T10:00:00"])
    assert data.expect_column_max_to_be_between("x", dt.date(2021, 1, 1)).success


def test_every_value_check_passes_on_a_column_of_only_nulls():
    data = validator(**{name: [None, None] for name in TYPES})
    calls = [call for call in random_calls(random.Random(0)) if call[0].startswith("expect_column_value")]
    results = [getattr(data, name)(**kwargs | {"mostly": 1, "row_condition": None}) for name, kwargs in calls]
    assert [result.name for result in results if not result.success] == [
        f"expect_column_values_to_not_be_null({calls[0][1]['column']})",
        "expect_column_values_to_exist_in(a)",  # a Validator has no other table
    ]


def test_nan_is_missing():
    data = validator(x=[NAN, NAN, 1.0])
    assert data.expect_column_values_to_not_be_null("x").result["unexpected_count"] == 2
    assert data.expect_column_values_to_be_unique("x").success
    assert data.expect_column_max_to_be_between("x", 1, 1).success


def test_an_infinite_value_is_an_outlier_and_spoils_nothing():
    data = validator(x=[1.0, 2.0, 3.0, 4.0, 5.0, INF])
    assert data.expect_column_value_z_scores_to_be_less_than("x", 3, True).result[
        "partial_unexpected_list"
    ] == [INF]
    assert data.expect_column_values_to_not_be_outliers("x").result["partial_unexpected_list"] == [INF]
    assert data.expect_column_sum_to_be_between("x", 0).result["observed_value"] == INF


def test_mostly_is_not_rounded():
    assert not validator(x=[None] + [1] * 199_999).expect_column_values_to_not_be_null("x").success
    assert validator(x=[1]).expect_column_values_to_be_null("x", mostly=0).success
    assert validator(x=[None] + [1] * 9).expect_column_values_to_not_be_null("x", mostly=0.9).success


def test_with_no_rows_row_checks_pass_and_table_checks_run():
    data = validator(x=pa.array([], pa.int64()))
    assert data.expect_column_values_to_not_be_null("x").success
    assert data.expect_column_values_to_be_unique("x").success
    assert not data.expect_table_row_count_to_be_between(1).success
    assert not data.expect_column_mean_to_be_between("x", 0).success


@pytest.mark.parametrize(
    "call",
    [
        lambda data: data.expect_column_values_to_be_between("text", 0, 5),
        lambda data: data.expect_column_values_to_be_between("number", dt.date(2020, 1, 1)),
        lambda data: data.expect_column_mean_to_be_between("text", 0),
        lambda data: data.expect_column_median_to_be_between("text", 0),
        lambda data: data.expect_column_values_to_match_strftime_format("number", "%Y"),
        lambda data: data.expect_column_pair_values_a_to_be_greater_than_b("text", "number"),
        lambda data: data.expect_table_to_be_fresh("number", 60),
        lambda data: data.expect_rows_to_satisfy("row_number() OVER () > 0"),
        lambda data: data.expect_rows_to_satisfy("number + 1"),
        lambda data: data.unexpected_rows_expectation("DROP VIEW data"),
        lambda data: data.expect_column_values_to_match_json_schema("text", {"$ref": "urn:example:absent"}),
    ],
)
def test_a_check_that_does_not_fit_the_data_fails_with_a_message(call):
    result = call(validator(text=["3"], number=[2020]))
    assert not result.success
    assert result.exception_info["raised_exception"]
    assert "LINE 1" not in result.error


def test_catch_exceptions_false_raises():
    with pytest.raises(CheckFailed, match="no column 'y'"):
        validator(x=[1]).expect_column_values_to_be_null("y", catch_exceptions=False)


def test_types_that_arrive_as_text():
    known = uuid.UUID(int=10)
    suite = Suite().expect_column_values_to_be_in_set("id", [str(known).upper(), "junk"])
    suite.expect_column_values_to_match_json_schema("doc", {"required": ["a"]})
    suite.expect_column_values_to_be_between("huge", 10)
    suite = Suite.load(suite, on_fail="warn")
    loads = Orders(suite, id="UUID", doc="JSON", huge=Column("huge", "VARCHAR", source_type="NUMERIC"))
    results = loads.run((str(known), '{"a": 1}', "9"), (str(uuid.UUID(int=1)), "{}", "1e60"), chunk_size=1)
    assert [r.result["unexpected_count"] for r in results] == [1, 1, 1]


def test_numbers_too_wide_for_a_double_do_not_clash():
    huge = Column("huge", "VARCHAR", source_type="NUMERIC(60, 0)")
    loads = Orders(Suite().expect_column_values_to_be_unique("huge"), huge=huge)
    assert loads.run((str(10**50),), (str(10**50 + 1),))[0].success


def test_a_load_keeps_only_the_start_of_a_long_value():
    (result,) = Orders(Suite().expect_column_values_to_be_null("x"), x="VARCHAR").run(("a" * 10**6,))
    assert result.result["partial_unexpected_list"] == ["a" * 1000]


def test_many_values_that_only_python_can_check():
    data = validator(x=[f"{n}a" if n % 2 else f"a{n}" for n in range(5000)])
    assert data.expect_column_values_to_match_regex("x", r"(?<=\d)a").result["unexpected_count"] == 2500


def test_a_check_that_breaks_midway_leaves_the_connection_free():
    data = validator(x=[str(n) for n in range(250_000)], at=[NOON_UTC] * 250_000)
    suite = Suite().expect_column_values_to_match_json_schema("x", {"$ref": "urn:example:absent"})
    broken, sound = data.validate(
        suite.expect_column_values_to_be_null("at", result_format="COMPLETE")
    ).results
    assert "not in it" in broken.error
    assert sound.result["unexpected_list"] == [NOON_UTC] * 250_000


def test_json_is_what_python_reads():
    good = ["NaN", "[-Infinity]", '"\\ud800"', '{"info": ",]"}', " 1e999 "]
    bad = ["[1,]", "nan", "[inf]", "", "{'a': 1}", '"a\tb"', "01", "-NaN"]
    result = validator(x=good + bad).expect_column_values_to_be_json_parseable("x")
    assert result.result["partial_unexpected_list"] == bad


@pytest.mark.parametrize(
    ("column", "names", "others"),
    [
        (Column("x", "BIGINT"), "BIGINT int64 Int64 int LongType", "INTEGER int32 float"),
        (Column("x", "BIGINT", source_type="INTEGER"), "INTEGER bigint", "SMALLINT"),
        (Column("x", "VARCHAR", source_type="VARCHAR(20)"), "VARCHAR(20) varchar TEXT str", "VARCHAR(9) int"),
        (Column("x", "DECIMAL(9,2)"), "DECIMAL Decimal NUMERIC(9,2)", "float DECIMAL(9,3)"),
        (Column("x", "DOUBLE"), "float float64 DOUBLE", "REAL"),
        (Column("x", "TIMESTAMP_NS"), "TIMESTAMP datetime64[ns] datetime", "DATE TIMESTAMPTZ"),
        (Column("x", "INTEGER[]"), "list ARRAY INTEGER[]", "int INTEGER"),
    ],
)
def test_a_type_goes_by_many_names(column, names, others):
    assert [name for name in names.split() if not has_type(column, name)] == []
    assert [name for name in others.split() if has_type(column, name)] == []


# The last size is more than one pass over the hashes can take.
@pytest.mark.parametrize(("size", "order"), [(60_000, "n"), (60_000, "hash(n)"), (4_100_000, "-n")])
@pytest.mark.parametrize(
    ("extra", "unexpected"),
    [
        ("(9999999, 1), (NULL, NULL), (NULL, NULL)", 0),
        ("(29999, 1)", 2),
        ("(9999999, NULL), (9999999, NULL)", 2),
    ],
)
def test_one_clash_in_a_large_table(size, order, extra, unexpected):
    rows = (
        f"(SELECT n // 2 AS a, n % 2 AS b FROM range({size}) t(n) ORDER BY {order}) UNION ALL VALUES {extra}"
    )
    result = Validator(to_arrow(connect(), rows)).expect_compound_columns_to_be_unique(["a", "b"])
    assert result.result["unexpected_count"] == unexpected


def test_divergence_counts_the_unforeseen_values_that_it_does_not_list():
    values = [0] * 1000 + [*range(1, 2001), *range(1501, 2001)]
    result = validator(x=values).expect_column_kl_divergence_to_be_less_than(
        "x", {"values": [0], "weights": [1]}, tail_weight_holdout=0.5
    )
    shares = [(values.count(v) / len(values), 0.5 / 2000 if v else 0.5) for v in set(values)]
    assert result.result["observed_value"] == pytest.approx(sum(p * math.log(p / q) for p, q in shares))


def test_lengths_are_in_characters():
    data = validator(x=["", "é", "ab", "😀", "😀😀", "日本語", "abcd"])
    for bounds, unexpected in [((1, 2), 3), ((2, None), 3), ((1, None, True), 3), ((None, 1), 4)]:
        assert (
            data.expect_column_value_lengths_to_be_between("x", *bounds).result["unexpected_count"]
            == unexpected
        )


def test_time_formats_are_what_python_reads():
    good, bad = (
        ["2020-1-5T7", "2020-01-05t07", "0020-01-05T07"],
        ["20-01-05T07", "2020-01-05T24", "epoch", ""],
    )
    result = validator(x=good + bad).expect_column_values_to_match_strftime_format("x", "%Y-%m-%dT%H")
    assert result.result["partial_unexpected_list"] == bad


@pytest.mark.parametrize("text", ["01/02/2020", "01.02.2020", "1 May"])
def test_a_date_that_could_mean_several_days_is_not_guessed(text):
    data = validator(x=DAY)
    assert "year first" in data.expect_column_values_to_be_between("x", text).error
    assert "year first" in data.expect_column_values_to_not_be_in_set("x", [text]).error
