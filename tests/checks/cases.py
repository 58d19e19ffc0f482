"""Seeded random tables, and a random call of every expectation to go with them."""

import datetime as dt
import random

import pyarrow as pa

TYPES = {
    "id": "BIGINT",
    "a": "BIGINT",
    "b": "BIGINT",
    "x": "DOUBLE",
    "word": "VARCHAR",
    "day": "VARCHAR",
    "doc": "VARCHAR",
    "at": "TIMESTAMP",
}
WORDS = ["tmp_9", "O'Hare", "naïve", "٣٤", "", "a b", "abc\n", "ABC", "abc", "100%", "日本"]
DAYS = ["2020-01-05", "2020-1-5", "2020-02-30", "0020-01-05", " 2020-01-05", "5 May 2021", "infinity", "soon"]
DOCS = ['{"a": 1}', '{"a": "x"}', "{}", "[1, 2]", "NaN", "3"]
REGEXES = ["^tmp", r"^\w+$", r"\d", "c$", r"(?<=a)b", r"\bb", "(?i)abc", r"[^\s]{3,}", ""]
LIKES = ["a%", "%c", "_b_", "%'%", "%"]


def random_table(rng: random.Random) -> pa.Table:
    rows = rng.choice([1, 2, 7, 30, 60])

    def column(draw, type_):
        missing = rng.choice([0, 0, 0.2, 0.6])
        return pa.array(
            [draw()] + [None if rng.random() < missing else draw() for _ in range(rows - 1)], type_
        )

    top = rng.choice([3, 8, 200])
    return pa.table(
        {
            "id": pa.array(range(rows)),
            "a": column(lambda: rng.randint(0, top), pa.int64()),
            "b": column(lambda: rng.randint(0, 3), pa.int64()),
            "x": column(
                lambda: rng.choice([rng.randint(-8, 24) / 4] * 9 + [float("nan"), 90.0]), pa.float64()
            ),
            "word": column(lambda: rng.choice(WORDS), pa.string()),
            "day": column(lambda: rng.choice(DAYS), pa.string()),
            "doc": column(lambda: rng.choice(DOCS), pa.string()),
            "at": column(
                lambda: dt.datetime(2020, 1, rng.randint(1, 9), rng.choice([0, 12])), pa.timestamp("us")
            ),
        }
    )


def random_calls(rng: random.Random) -> list[tuple[str, dict]]:
    """Each call is an expectation's type and its arguments."""

    def either(*choices):
        return rng.choice(choices)

    def flag():
        return either(True, False)

    def bounds(*values):
        low, high = sorted([either(*values), either(*values)])
        ends = either({"min_value": low}, {"max_value": high}, {"min_value": low, "max_value": high})
        return ends | {"strict_min": flag(), "strict_max": flag()}

    def number():
        return {"column": either("a", "b", "x")}

    def anything():
        return {"column": either("a", "x", "word", "at")}

    def with_set():
        if flag():
            return {"column": "word", "value_set": rng.sample(WORDS, rng.randint(1, len(WORDS)))}
        return number() | {
            "value_set": rng.sample(range(5), rng.randint(1, 5)) + either([], [*range(90, 130)])
        }

    def pair():
        ignore = either("both_values_are_missing", "either_value_is_missing", "neither")
        return {"column_A": either("a", "x"), "column_B": "b", "ignore_row_if": ignore}

    def several():
        ignore = either("all_values_are_missing", "any_value_is_missing", "never")
        return {"column_list": rng.sample(["a", "b", "x"], either(2, 3)), "ignore_row_if": ignore}

    word, figures, shares = {"column": "word"}, (0, 1, 1.5, 2, 3, 8, 50), (0, 0.25, 0.5, 0.8, 1)
    times = [dt.datetime(2020, 1, day) for day in (1, 3, 5, 9)]
    bins = either([0, 1, 2, 5], [float("-inf"), 1, 2, 5], [0, 1, 2, float("inf")])
    partition = either({"values": [0, 1, 2]}, {"bins": bins}) | {"weights": [0.5, 0.25, 0.25]}
    pairs = [(0, 0), (1, 2), (1, None), (None, 3), *either([], [(n, n % 4) for n in range(2, 30)])]
    row_checks = [
        ("column_values_to_not_be_null", anything()),
        ("column_values_to_be_null", anything()),
        ("column_values_to_be_between", number() | bounds(*figures)),
        ("column_values_to_be_between", {"column": "at"} | bounds(*times)),
        ("column_values_to_be_in_set", with_set()),
        ("column_values_to_not_be_in_set", with_set()),
        ("column_values_to_be_unique", anything()),
        ("column_values_to_be_increasing", number() | {"strictly": flag()}),
        ("column_values_to_be_decreasing", anything() | {"strictly": flag()}),
        ("column_value_lengths_to_be_between", word | bounds(0, 2, 3, 5)),
        ("column_value_lengths_to_equal", word | {"value": 3}),
        ("column_values_to_match_regex", word | {"regex": either(*REGEXES)}),
        ("column_values_to_not_match_regex", word | {"regex": either(*REGEXES)}),
        (
            "column_values_to_match_regex_list",
            word | {"regex_list": rng.sample(REGEXES, 2), "match_on": either("any", "all")},
        ),
        ("column_values_to_not_match_regex_list", word | {"regex_list": rng.sample(REGEXES, 2)}),
        ("column_values_to_match_like_pattern", word | {"like_pattern": either(*LIKES)}),
        ("column_values_to_not_match_like_pattern", word | {"like_pattern": "%!%", "escape": "!"}),
        (
            "column_values_to_match_like_pattern_list",
            word | {"like_pattern_list": rng.sample(LIKES, 2), "match_on": either("any", "all")},
        ),
        ("column_values_to_not_match_like_pattern_list", word | {"like_pattern_list": rng.sample(LIKES, 2)}),
        (
            "column_values_to_match_strftime_format",
            {"column": "day", "strftime_format": either("%Y-%m-%d", "%d %b %Y")},
        ),
        ("column_values_to_be_dateutil_parseable", {"column": "day"}),
        ("column_values_to_be_json_parseable", {"column": either("doc", "word")}),
        (
            "column_values_to_match_json_schema",
            {"column": "doc", "json_schema": {"type": "object", "required": ["a"]}},
        ),
        ("column_value_z_scores_to_be_less_than", number() | {"threshold": 1.23, "double_sided": flag()}),
        (
            "column_values_to_not_be_outliers",
            number() | {"method": either("iqr", "std"), "multiplier": either(0.37, 1.53)},
        ),
        ("column_pair_values_a_to_be_greater_than_b", pair() | {"or_equal": flag()}),
        ("column_pair_values_to_be_equal", pair()),
        (
            "column_pair_values_to_be_in_set",
            pair() | {"value_pairs_set": pairs},
        ),
        ("compound_columns_to_be_unique", several()),
        ("multicolumn_sum_to_equal", several() | {"sum_total": 3}),
        ("multicolumn_values_to_be_equal", several()),
        ("select_column_values_to_be_unique_within_record", several()),
        ("column_values_to_exist_in", {"column": "a", "table": "orders", "other_column": "b"}),
        ("rows_to_satisfy", {"condition": "a + b < 5"}),
    ]
    aggregates = [
        *[
            (f"column_{name}_to_be_between", number() | bounds(*figures))
            for name in ("min", "max", "sum", "mean", "median")
        ],
        ("column_max_to_be_between", {"column": "at"} | bounds(*times)),
        ("column_stdev_to_be_between", number() | bounds(0.01, 1.01, 30)),
        ("column_unique_value_count_to_be_between", anything() | bounds(1, 4, 9)),
        ("column_proportion_of_unique_values_to_be_between", anything() | bounds(*shares)),
        ("column_proportion_of_non_null_values_to_be_between", anything() | bounds(*shares)),
        ("column_distinct_values_to_be_in_set", with_set()),
        ("column_distinct_values_to_contain_set", with_set()),
        ("column_distinct_values_to_equal_set", with_set()),
        ("column_most_common_value_to_be_in_set", with_set() | {"ties_okay": flag()}),
        (
            "column_quantile_values_to_be_between",
            number()
            | {
                "quantile_ranges": {
                    "quantiles": [0.1, 0.5, 0.75],
                    "value_ranges": [[None, 1], [0, 4], [2, None]],
                }
            }
            | {"allow_relative_error": either(False, "linear", "lower", "higher", "midpoint")},
        ),
        (
            "column_kl_divergence_to_be_less_than",
            number()
            | {"partition_object": partition, "threshold": 0.4, "tail_weight_holdout": either(0, 0.1)},
        ),
        ("table_row_count_to_be_between", bounds(1, 7, 30)),
        ("table_row_count_to_equal", {"value": 7}),
    ]
    table_checks = [
        ("column_to_exist", {"column": either("a", "nope"), "column_index": either(None, 1, 2)}),
        ("table_column_count_to_be_between", {"min_value": either(8, 9)}),
        ("table_column_count_to_equal", {"value": either(8, 9)}),
        ("table_columns_to_match_ordered_list", {"column_list": list(TYPES)[: either(7, 8)]}),
        (
            "table_columns_to_match_set",
            {"column_set": rng.sample([*TYPES, "nope"], 8), "exact_match": flag()},
        ),
        ("column_type_to_be", {"column": either("id", "x"), "type_": either("int64", "float64")}),
        ("column_values_to_be_of_type", {"column": either("id", "x"), "type_": either("int", "float")}),
        ("column_values_to_be_in_type_list", {"column": either("id", "x"), "type_list": ["bool", "int64"]}),
        ("table_row_count_to_equal_other_table", {"other_table_name": "orders"}),
        ("table_to_be_fresh", {"column": "at", "max_age": either("1 day", "9999 weeks")}),
        ("metric_to_be_stable", {"metric": "mean", "column": "b"}),
        (
            "query_results_to_match_comparison",
            {"base_query": "SELECT a FROM {batch}", "comparison_query": "SELECT b FROM {batch}"}
            | {"comparison_data_source_name": "destination"},
        ),
    ]
    for _, kwargs in row_checks:
        kwargs |= either({}, {"mostly": either(0, 0.5, 0.9)})
    for _, kwargs in row_checks + aggregates:
        if rng.random() < 0.25:
            kwargs |= {
                "row_condition": either("id < 5", "id == 0 | b > 1", "b != 2 | id == 0"),
                "condition_parser": "pandas",
            }
    calls = [(f"expect_{name}", kwargs) for name, kwargs in row_checks + aggregates + table_checks]
    return [
        *calls,
        ("unexpected_rows_expectation", {"unexpected_rows_query": "SELECT * FROM {batch} WHERE a > 5"}),
    ]
