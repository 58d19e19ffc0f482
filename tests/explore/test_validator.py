"""The validator on each kind of data, and what it costs the source."""

import datetime as dt
import gc
import json
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa

import sql_source as gx
from sql_source import demo
from sql_source.checks import Suite
from sql_source.core.errors import ConfigError

DATA = {"id": [1, 2, 2**53 + 1], "Name": ["a", None, "c"], "name": [1.0, 2.0, 30.0]}


@pytest.fixture
def shop(context):
    return context.add_sql("shop", demo.shop())


@pytest.fixture
def reads(shop):
    """The statements that read rows of orders."""
    statements = []

    @sa.event.listens_for(shop.database.engine, "checkout")
    def trace(connection, *_):
        connection.set_trace_callback(lambda sql: "FROM orders" in sql and statements.append(sql))

    return statements


def test_the_columns_that_a_result_format_asks_for_are_read(shop):
    suite = Suite().expect_column_values_to_be_null("total")
    first = gx.Validator(shop.get_asset("orders")).head(1).iloc[0]
    for form, listed in [
        ({"include_unexpected_rows": True}, "unexpected_rows"),
        (
            {"result_format": "SUMMARY", "unexpected_index_column_names": ["status"]},
            "partial_unexpected_index_list",
        ),
    ]:
        (found,) = gx.Validator(shop.get_asset("orders")).validate(suite, form).results
        assert found.result[listed][0]["status"] == first["status"]


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_frames(make):
    validator = gx.Validator(make(DATA))
    assert validator.expect_column_values_to_not_be_null("Name").result["unexpected_count"] == 1
    assert validator.expect_column_max_to_be_between("name", 30, 30).success
    assert list(validator.head(2)["id"]) == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1], "not a list"),
        (pd.Series([1]), "not a Series"),
        (pd.DataFrame(), "no columns"),
        (pd.DataFrame({"a": [1, "x"]}), "column a"),
    ],
)
def test_other_data_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        gx.Validator(data)


def test_pandas_rows_go_by_their_index():
    frame = pd.DataFrame({"n": [5, -1, 7, -2]}, index=list("wxyz"))[1:]
    result = gx.Validator(frame).expect_column_values_to_be_between("n", 0, result_format="COMPLETE").result
    assert result["unexpected_index_list"] == result["partial_unexpected_index_list"] == ["x", "z"]
    passing = gx.Validator(frame).expect_column_values_to_not_be_null("n", result_format="COMPLETE")
    assert passing.result["unexpected_index_list"] == []


def test_an_empty_pandas_column_is_not_taken_for_numbers():
    validator = gx.Validator(pd.DataFrame({"shipped": [np.nan, np.nan]}))
    assert validator.expect_column_values_to_be_between("shipped", min_value="2025-01-01").success
    assert validator.expect_column_values_to_be_dateutil_parseable("shipped").success
    assert not validator.expect_column_values_to_not_be_null("shipped").success


def test_numpy_times_as_bounds():
    times = np.array(["2025-01-01", "2025-01-03"], "datetime64[ns]")
    validator = gx.Validator(pd.DataFrame({"at": times}))
    assert validator.expect_column_values_to_be_between("at", times[1]).result["unexpected_count"] == 1
    assert validator.expect_column_values_to_be_in_set("at", times).success


def test_the_spellings_of_older_great_expectations():
    validator = gx.Validator(pa.table({"a": [2], "b": [1]}))
    assert validator.expect_column_pair_values_A_to_be_greater_than_B("a", "b").success
    saved = {
        "expect_column_pair_values_A_to_be_greater_than_B": {"column_A": "b", "column_B": "a"},
        "expect_column_values_to_be_between": {
            "column": "a",
            "min_value": 0,
            "allow_cross_type_comparisons": False,
            "auto": False,
        },
    }
    suite = {"expectations": [{"expectation_type": name, "kwargs": kwargs} for name, kwargs in saved.items()]}
    assert [each.success for each in validator.validate(expectation_suite=suite).results] == [False, True]
    assert validator.expectation_suite.name == "default"


def test_a_mistyped_expectation_gets_the_nearest_name():
    with pytest.raises(AttributeError, match="Did you mean 'expect_column_values_to_be_between'"):
        gx.Validator(pa.table(DATA)).expect_column_values_to_be_betwen("id", 0)


def test_results_are_escaped_tables_in_jupyter(context):
    Path("t.csv").write_text("<i>,n\n" + "<script>,1\n" * 30)
    validator = context.get_validator(context.add_files("here", ".").get_asset("t"))
    validator.expect_column_values_to_not_be_null("n")
    result = validator.expect_column_values_to_be_null("<i>", result_format="COMPLETE")
    checkpoint = context.add_or_update_checkpoint("<i>", validator)
    for shown in (result, validator.validate(), checkpoint.run()):
        page = shown._repr_html_()
        assert "Failed" in page and "&lt;i&gt; must be null" in page and "and 10 more" in page
        assert "<script>" not in page and "<i>" not in page
    assert "<script>" not in validator.head()._repr_html_()


def test_mapped_rows_wait_on_disk(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER)")
    sqlite.insert("t", [{"id": n + 1} for n in range(400)])
    mapped = []

    def pad(row):
        mapped.append(row["id"])
        return row | {"text": "x" * 50_000} | ({"late": 1} if row["id"] == 400 else {})

    before = pa.total_allocated_bytes()
    validator = gx.Validator(gx.sql_table(sqlite.url, "t", chunk_size=50).add_map(pad))
    assert validator.expect_column_sum_to_be_between("late", 1, 1).success
    assert len(validator.head()) == 5
    assert len(mapped) == 400
    assert pa.total_allocated_bytes() - before < 2_000_000


def test_a_suite_reads_only_the_columns_that_it_needs(shop, reads):
    suite = Suite().expect_column_values_to_be_between("total", 0, row_condition="status = 'paid'")
    suite.expect_table_column_count_to_equal(6)
    result = gx.Validator(shop.get_asset("orders")).validate(suite)
    assert result.success
    assert 0 < result.results[0].result["element_count"] < 1000
    (statement,) = reads
    assert "created_at" not in statement


def test_many_calls_read_the_source_once(shop, reads):
    validator = gx.Validator(shop.get_asset("orders").batches()[0])
    for column in validator.columns():
        assert validator.expect_column_values_to_not_be_null(column).success
        validator.expect_column_values_to_be_unique(column)
    assert len(validator.validate().results) == 12
    assert len(reads) == 1


def test_bulky_columns_wait_until_they_are_needed(context, postgres):
    postgres.run(
        'CREATE TABLE t (id INT PRIMARY KEY, "Qty" NUMERIC, qty TEXT, photo BYTEA)',
        "INSERT INTO t VALUES (1, 2.5, 'x', 'abc')",
        "CREATE VIEW v AS SELECT id, (1 / (id - 1))::text::bytea AS broken FROM t",
    )
    source = context.add_sql("shop", postgres.url)
    assert gx.Validator(source.get_asset("v")).expect_column_values_to_be_unique("id").success
    validator = gx.Validator(source.get_asset("t"))
    assert validator.expect_column_sum_to_be_between("Qty", 2.5, 2.5).success
    assert validator.expect_column_values_to_not_be_null("photo").success
    assert validator.expect_column_values_to_be_in_set("qty", ["x"]).success


def test_a_column_widens_and_what_still_does_not_fit_is_reported(context, sqlite, caplog):
    sqlite.run("CREATE TABLE t (n INTEGER)", "INSERT INTO t VALUES (1), (2.5), ('many')")
    validator = gx.Validator(context.add_sql("shop", sqlite.url).get_asset("t"))
    total = validator.expect_column_sum_to_be_between("n", 3.5, 3.5)
    assert (total.result["observed_value"], total.success) == (3.5, False)
    assert "do not fit their column's type, in 1 of its rows" in caplog.text


@pytest.mark.parametrize("column", ["n", "N"])  # DuckDB cannot tell these two apart
def test_an_unfit_value_is_unexpected_as_in_a_load(context, postgres, column):
    postgres.run(
        'CREATE TABLE t (id INT PRIMARY KEY, n NUMERIC, "N" NUMERIC)',
        "INSERT INTO t VALUES (1, 1, 1), (2, NULL, NULL), (3, 3, 3)",
        f"""UPDATE t SET "{column}" = 'Infinity' WHERE id = 3""",
    )
    filtered = gx.sql_table(postgres.url, "t").add_filter(lambda row: True)
    for data in (context.add_sql("shop", postgres.url).get_asset("t"), filtered):
        validator = gx.Validator(data)
        result = validator.expect_column_values_to_be_between(column, 0, 9)
        assert (result.success, result.result["unexpected_count"]) == (False, 1)
        assert validator.expect_column_values_to_be_between(column.swapcase(), 0, 9).success
        assert validator.head().shape == (3, 3)


def test_the_profiler_proposes_no_check_that_an_unfit_value_fails(context, postgres):
    postgres.run(
        "CREATE TABLE t (id INT PRIMARY KEY, good NUMERIC, bad NUMERIC)",
        "INSERT INTO t SELECT i, i % 9 + 0.5, i % 9 + 0.5 FROM generate_series(1, 500) i",
        "UPDATE t SET bad = 'Infinity' WHERE id = 7",
    )
    suite = gx.profile(context.add_sql("shop", postgres.url).get_asset("t")).suite
    ranges = [each.columns for each in suite.expectations if each.type.endswith("values_to_be_between")]
    assert [list(columns) for columns in ranges] == [["good"]]
    info = gx.pipeline("p", dataset_name="d").run(gx.sql_table(postgres.url, "t").add_suite(suite))
    assert info.tables["t"].validation.success


def test_checks_reach_other_tables_and_datasources(context, shop):
    validator = context.get_validator(shop.get_asset("orders"))
    assert validator.expect_column_values_to_exist_in("customer_id", "customers", "id").success
    counts = validator.expect_table_row_count_to_equal_other_table("customers").result["observed_value"]
    assert counts == {"self": 1000, "other": 200}
    queries = "SELECT max(id) FROM {batch}", "shop", "SELECT count(*) FROM orders"
    assert validator.expect_query_results_to_match_comparison(*queries).success


def test_a_file_with_an_empty_column():
    Path("t.csv").write_text("id,note\n9007199254740993,\n,\n1,\n")
    validator = gx.Validator("t.csv")
    assert validator.expect_column_values_to_be_between("note", 0, 1).success
    assert validator.expect_column_values_to_be_null("note").success
    assert "no column 'nope'" in validator.expect_column_values_to_be_null("nope").error
    assert validator.head(fetch_all=True)["id"][0] == 9007199254740993


def test_editing_and_saving_the_suite():
    validator = gx.Validator(pa.table(DATA), Suite("people"))
    validator.expect_column_values_to_be_unique("id")
    validator.expect_column_values_to_not_be_null("Name")
    validator.remove_expectation(validator.expect_column_to_exist("id").expectation_config)
    assert "Suite 'people' with 2 expectations" in repr(validator)
    for discard, count in ((False, 2), (True, 1)):
        validator.save_expectation_suite(discard_failed_expectations=discard)
        assert len(json.loads(Path("expectations/people.json").read_text())["expectations"]) == count
    assert "expect_column_values_to_be_of_type" in validator.list_available_expectation_types()


@pytest.mark.filterwarnings("ignore")  # Spark leaves sockets open, and warns about the version of pandas
def test_spark_is_streamed(monkeypatch):
    sql = pytest.importorskip("pyspark.sql")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    builder = sql.SparkSession.builder.master("local[1]").config("spark.ui.enabled", False)
    with builder.config("spark.driver.host", "127.0.0.1").getOrCreate() as spark:
        frame = spark.range(30_000, numPartitions=3).selectExpr(
            "id",
            "CAST(id / 100 AS DECIMAL(8, 2)) AS `unit.price`",
            "timestamp_seconds(id) AS at",
            "named_struct('n', id) AS more",
        )
        to_arrow, collected = type(frame).toArrow, []
        monkeypatch.setattr(
            type(frame), "toArrow", lambda self: collected.append(to_arrow(self)) or collected[-1]
        )
        monkeypatch.delattr(type(frame), "collect")
        validator = gx.Validator(frame)
        assert validator.expect_column_values_to_be_unique("id").result["element_count"] == 30_000
        highest = validator.expect_column_max_to_be_between("unit.price", 0).result["observed_value"]
        assert Decimal(str(highest)) == Decimal("299.99")
        first = validator.head(1).iloc[0]
        assert (first["at"], first["more"]) == (dt.datetime(1970, 1, 1, tzinfo=dt.timezone.utc), '{"n":0}')
        assert not any(map(len, collected))
        gc.collect()
