"""What the checks do to a load, and what they remember for the next."""

import datetime as dt
import json

import pyarrow as pa
import pytest

import sql_source
from sql_source.checks import LoadContext, NewRows, Suite, Target, validate
from sql_source.checks.validation.memory import Memory
from sql_source.core.duck import connect
from sql_source.core.schema import Column, TableSchema
from tests.checks.helpers import Orders, validator

BETWEEN = "expect_column_values_to_be_between(total)"
UNIQUE = "expect_column_values_to_be_unique(total)"


def orders(suite, key=("id",)):
    return Orders(suite, key, id="INTEGER", total="INTEGER")


def positive(**options):
    return Suite().expect_column_values_to_be_between("total", min_value=0, **options)


def unique(**options):
    return Suite().expect_column_values_to_be_unique("total", **options)


def test_a_failure_names_its_count_and_the_first_keys():
    (result,) = orders(positive()).run((9, -9), (1, 5), (4, -1))
    assert result.action == "fail"
    assert result.description == "total must be at least 0."
    assert result.finding == "2 of 3 rows are unexpected. First: id=4 (total=-1), id=9 (total=-9)."


def test_a_warning_loads_everything():
    table = orders(positive(on_fail="warn"))
    (result,) = table.run((1, -1))
    assert (result.success, result.action, table.rows()) == (False, "warn", [(1, -1)])


def test_quarantine_keeps_each_bad_row_with_every_check_it_failed():
    suite = positive(on_fail="quarantine").expect_rows_to_satisfy("total % 2 = 0", on_fail="warn")
    table = orders(suite.expect_column_min_to_be_between("total", 0))
    results = table.run((1, -1), (2, -2), (3, 3))
    assert [r.action for r in results] == ["quarantine", "warn", "none"]
    assert (table.info.rows_quarantined, table.rows()) == (2, [(3, 3)])
    assert table.quarantined() == [
        (1, -1, [BETWEEN, "expect_rows_to_satisfy(total % 2 = 0)"]),
        (2, -2, [BETWEEN]),
    ]


def test_a_clean_validation_leaves_no_tables_behind():
    db = connect()
    db.execute("CREATE TABLE stage AS SELECT 1 AS total")
    schema = TableSchema("orders", (Column("total", "INTEGER"),))
    target = Target(db, schema, NewRows("stage", 1, has_rowid=True), LoadContext("rejects"))
    assert validate(unique(on_fail="quarantine"), target).validation.success
    assert db.execute("SHOW TABLES").fetchall() == [("stage",)]


@pytest.mark.parametrize(("mostly", "action", "rejected"), [(0.5, "quarantine", 1), (0.6, "fail", 0)])
def test_quarantine_gives_way_to_a_missed_mostly(mostly, action, rejected):
    table = orders(positive(on_fail="quarantine", mostly=mostly))
    assert table.run((1, -1), (2, 2))[0].action == action
    assert table.info.rows_quarantined == rejected


def test_a_replace_that_would_keep_no_row_fails():
    (result,) = orders(positive(on_fail="quarantine")).run((1, -1), write_disposition="replace")
    assert result.action == "fail"
    assert "No row would be left" in result.finding


def test_a_quarantined_update_leaves_the_older_version():
    table = orders(positive(on_fail="quarantine").expect_column_sum_to_be_between("total", 5, 5))
    table.run((1, 5))
    assert [r.action for r in table.run((1, -1))] == ["quarantine", "none"]
    assert table.rows() == [(1, 5)]


def test_a_checkpoint_in_between_does_not_move_the_wrong_rows(tmp_path):
    db = connect()
    db.execute(f"ATTACH '{tmp_path / 'a.duckdb'}' AS file (STORAGE_VERSION 'v1.0.0')")
    db.execute("CREATE TABLE file.stage AS SELECT n::INT AS total FROM range(-2250000, 50000) t(n)")
    db.execute("DELETE FROM file.stage WHERE total % 10 <> 0; SET checkpoint_threshold = '1KB'")
    schema = TableSchema("orders", (Column("total", "INTEGER"),))
    validate(
        positive(on_fail="quarantine"),
        Target(db, schema, NewRows("file.stage", 230_000, has_rowid=True), LoadContext("file.bad")),
    )
    assert db.execute("SELECT min(total), count(*) FROM file.stage").fetchall() == [(0, 5000)]
    assert db.execute("SELECT max(total), count(*) FROM file.bad").fetchall() == [(-10, 225_000)]


def test_a_column_may_be_called_rowid():
    table = Orders(positive(on_fail="quarantine"), rowid="INTEGER", total="INTEGER")
    table.run((7, 1), (7, -1), (0, 2))
    assert (table.rows(), table.quarantined()) == ([(0, 2), (7, 1)], [(7, -1, [BETWEEN])])


def test_a_small_increment_pools_mostly_with_earlier_runs():
    table = orders(positive(mostly=0.95))
    table.run(*[(i, 1) for i in range(100)])
    assert table.run((100, -1), (101, 1), (102, 1))[0].success
    assert not table.run(*[(i, -1) for i in range(200, 206)])[0].success


def test_a_long_clean_past_does_not_excuse_a_bad_increment():
    table = orders(positive(mostly=0.95))
    table.run(data=pa.table({"id": range(50_000), "total": range(50_000)}))
    assert not table.run(*[(-i, -1) for i in range(1, 100)])[0].success


def test_a_clash_with_an_earlier_run_is_found_and_tells_old_from_new():
    table = orders(unique())
    table.run((1, 10), (2, None), (3, None))
    (result,) = table.run((4, 10))
    assert result.action == "fail"
    assert "1 new and 1 already loaded. First: id=4 (total=10), id=1" in result.finding


def test_a_row_does_not_clash_with_its_own_older_version():
    table = Orders(unique(), ("id",), id="INTEGER", total="INTEGER", note="VARCHAR")
    table.run((1, 10, "old"))
    assert table.run((1, 10, "new"))[0].success
    assert table.rows() == [(1, 10, "new")]


def test_scope_load_checks_only_the_new_rows():
    table = orders(unique(scope="load").expect_column_max_to_be_between("total", 0, 10, scope="load"))
    table.run((1, 10))
    assert [r.success for r in table.run((2, 10))] == [True, True]
    assert [r.success for r in table.run()] == [True, True]


def test_clashes_among_existing_rows_only_warn():
    table = orders(Suite())
    table.run((1, 10), (2, 10))
    table.suite = unique()
    (result,) = table.run((3, 30))
    assert (result.success, result.action) == (False, "warn")


def test_uniqueness_is_checked_until_no_more_rows_are_rejected():
    table = orders(unique(on_fail="quarantine"))
    table.run((1, 10), (2, 20), (3, 30))
    # Rejecting row 1 brings back its 10, which row 2 wanted; that brings back 20, which row 4 wanted.
    (result,) = table.run((1, 30), (2, 10), (4, 20), (5, 50))
    assert result.action == "quarantine"
    assert table.rows() == [(1, 10), (2, 20), (3, 30), (5, 50)]
    assert table.quarantined() == [(1, 30, [UNIQUE]), (2, 10, [UNIQUE]), (4, 20, [UNIQUE])]


def test_a_row_that_fails_a_row_check_clashes_with_nothing():
    table = orders(unique().expect_column_values_to_be_between("id", 1, on_fail="quarantine"))
    assert [r.action for r in table.run((0, 7), (1, 7))] == ["none", "quarantine"]


def test_aggregates_see_the_table_after_the_commit():
    table = orders(
        Suite().expect_table_row_count_to_be_between(2).expect_column_sum_to_be_between("total", 0, 10)
    )
    table.run((1, 4), (2, 4))
    assert [r.result["observed_value"] for r in table.run((2, 5), (3, 1))] == [3, 10]
    assert [r.action for r in table.run((4, 1))] == ["none", "fail"]


def test_order_follows_what_was_asked_for_and_else_the_key(sqlite):
    suite = Suite().expect_column_values_to_be_increasing("total")
    assert orders(suite).run((2, 20), (1, 10))[0].success
    assert not orders(suite, key=()).run((2, 20), (1, 10))[0].success
    sqlite.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, total INTEGER)", "INSERT INTO t VALUES (1, 10), (2, 20)"
    )
    newest_first = sql_source.sql_table(
        sqlite.url, "t", incremental=sql_source.incremental("id", row_order="desc")
    )
    info = orders(suite).pipeline.run(newest_first.add_suite(suite, on_fail="warn"))
    assert not info.tables["t"].validation.success
    assert suite.needs_arrival_order
    assert not unique().needs_arrival_order


def test_order_continues_from_the_existing_rows():
    table = orders(Suite().expect_column_values_to_be_increasing("total", on_fail="quarantine"))
    table.run((1, 10), (3, 30))
    table.run((2, 35), (4, 25), (5, 50))
    assert table.rows() == [(1, 10), (3, 30), (5, 50)]


def test_a_foreign_key():
    suite = Suite().expect_column_values_to_exist_in("total", "prices", "priceId", on_fail="quarantine")
    table = orders(suite)
    assert "no table 'prices'" in table.run((1, 1))[0].error
    table.db.execute("CREATE TABLE prices AS FROM (VALUES (1), (NULL)) t(price_id)")
    table.run((1, 1), (2, 2), (3, None))
    assert (suite.tables(), table.rows()) == (["prices"], [(1, 1), (3, None)])


def test_rejecting_a_row_rejects_those_that_refer_to_it():
    table = orders(Suite().expect_column_values_to_exist_in("total", "orders", "id", on_fail="quarantine"))
    table.run((1, None), (2, 1), (3, 99), (4, 3), (5, 4))
    assert table.rows() == [(1, None), (2, 1)]


def test_queries_see_this_table_and_others():
    suite = Suite().expect_table_row_count_to_equal_other_table("prices")
    suite.unexpected_rows_expectation(
        "SELECT id FROM {batch} WHERE total NOT IN (FROM {prices}) AND '{x}' > '';", result_format="COMPLETE"
    )
    suite.expect_query_results_to_match_comparison(
        "SELECT total FROM {batch}", "destination", "FROM {prices}", mostly=0.5, result_format="COMPLETE"
    )
    table = orders(suite)
    table.db.execute("CREATE TABLE prices AS FROM (VALUES (1), (2)) t(price)")
    count, query, comparison = table.run((1, 1), (2, 3))
    assert suite.tables() == ["prices"]
    assert count.result["observed_value"] == {"self": 2, "other": 2}
    assert (query.success, query.result["details"]) == (False, {"unexpected_rows": [{"id": 2}]})
    assert comparison.success
    assert comparison.result["details"] == {"missing_rows": [{"price": 2}], "unexpected_rows": [{"total": 3}]}


def test_a_comparison_runs_on_the_source_that_it_names(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1)")

    def compared_with(name):
        table = sql_source.sql_table(sqlite.url, "t")
        table.expect_query_results_to_match_comparison(
            "SELECT id FROM {batch}", name, "SELECT 1", on_fail="warn"
        )
        return orders(Suite()).pipeline.run(table).tables["t"].validation.results[0]

    assert "not in 'shop'" in compared_with("shop").error
    assert compared_with("source").success
    alone = validator(id=[1]).expect_query_results_to_match_comparison("FROM {batch}", "shop", "SELECT 1")
    assert "out of reach" in alone.error


def test_a_check_that_cannot_run_fails_and_hides_no_other():
    suite = Suite().expect_column_values_to_not_be_null("totl", on_fail="quarantine")
    suite.expect_rows_to_satisfy("nope > 1", on_fail="warn").expect_rows_to_satisfy("(total || 'x')::INT > 0")
    suite.expect_column_max_to_be_between("total", "high").extend(positive())
    results = orders(suite.expect_column_min_to_be_between("id", 1)).run((1, -1), chunk_size=10)
    assert [r.action for r in results] == ["fail", "warn", "fail", "fail", "fail", "none"]
    assert [r.error is not None for r in results] == [True, True, True, True, False, False]
    assert "Did you mean 'total'?" in results[0].finding


def test_checks_may_use_the_names_of_the_source():
    suite = Suite().expect_column_values_to_be_between("unitPrice", 1, row_condition="unitPrice <> 0")
    suite.expect_rows_to_satisfy("\"unitPrice\" < 5 AND 'unitPrice' = 'unit' || 'Price'")
    suite.expect_table_columns_to_match_ordered_list(["unitPrice"]).expect_column_to_exist("unit_price")
    results = Orders(suite, price=Column("unitPrice", "INTEGER")).run((0,), (2,))
    assert [r.success for r in results] == [True] * 4


def test_verdicts_are_reused_while_nothing_changes():
    suite = unique().expect_column_max_to_be_between("total", 0, 10)
    table = orders(suite.unexpected_rows_expectation("FROM {batch} WHERE total > 10"))
    table.run((1, 1), (2, 2))
    table.db.execute("UPDATE orders SET total = 99")  # only a check that really runs can see this
    assert [r.success for r in table.run()] == [True, True, False]
    suite.expect_column_max_to_be_between("total", 0, 11)
    assert [r.success for r in table.run()] == [True, False, False]


def test_a_verdict_under_a_condition_is_not_reused_since_that_may_read_the_clock():
    suite = Suite().expect_table_row_count_to_be_between(1, row_condition="seen > now() - INTERVAL 1 DAY")
    table = Orders(suite, seen="TIMESTAMPTZ")
    assert table.run((dt.datetime.now(dt.timezone.utc),))[0].success
    table.db.execute("UPDATE orders SET seen = seen - INTERVAL 2 DAY")  # as if two days had passed
    assert not table.run()[0].success


def test_freshness_runs_with_no_new_rows():
    table = Orders(Suite().expect_table_to_be_fresh("at", "2 hours"), at="TIMESTAMPTZ")
    assert not table.run()[0].success
    now = dt.datetime.now(dt.timezone.utc)
    assert table.run((now - dt.timedelta(hours=1),), (now + dt.timedelta(days=9999),))[0].success
    table.db.execute('UPDATE orders SET "at" = "at" - INTERVAL 2 HOUR')
    assert not table.run()[0].success


@pytest.mark.parametrize(
    ("metric", "column", "unusual"),
    [
        ("row_count", None, [(1, 10)]),
        ("mean", "total", [(1, 20), (2, 20)]),
        ("null_share", "total", [(1, None)]),
    ],
)
def test_a_metric_is_compared_with_its_history(metric, column, unusual):
    table = orders(Suite().expect_metric_to_be_stable(metric, column))
    for total in (10, 11, 9):
        assert table.run((1, total), (2, total), write_disposition="replace")[0].success
    assert not table.run(*unusual, write_disposition="replace")[0].success


def test_unusual_loads_warn_with_no_configuration():
    table = orders(Suite())
    for rows, total in [(2000, 1), (2100, 1)]:
        table.run(*[(i, total) for i in range(rows)], write_disposition="replace")
        assert table.info.warnings == []
    table.run(*[(i, None) for i in range(1000)], write_disposition="replace")
    assert table.info.warnings == [
        "The row count is unusual: 1,000 in this load, and about 2,050 before.",
        "The null share of total is unusual: 100% in this load, and about 0% before.",
    ]


def test_the_stored_memory_keeps_its_format():
    stored = {
        "pools": {BETWEEN: [100, 2.5]},
        "hooks": {"under_budget": {"spent": 10}},
        "metrics": {"expect_metric_to_be_stable()": [3, 4]},
        "verdicts": {
            f"{UNIQUE} 0badf00d": [True, "None of 2 rows is unexpected.", {"element_count": 2}, "none"]
        },
        "history": {"full": [2000], "increments": [1, 2], "null_shares": {"total": 0.5}},
    }
    assert Memory.from_json(stored).to_json() == stored
    assert Memory.from_json({"hooks": {"broken": None}}).hook_states == {"broken": {}}
    assert Memory().to_json() == {}


def test_the_memory_stays_small():
    table = orders(positive(mostly=0.5).expect_metric_to_be_stable("mean", "total"))
    for run in range(30):
        table.run((run, 1))
    assert len(json.dumps(table.memory)) < 700


@pytest.mark.parametrize(
    "suite",
    [
        positive(),
        unique(),
        Suite().expect_column_values_to_be_increasing("total"),
        Suite().expect_column_values_to_not_match_regex("total", r"(?<=-)\d"),
        Suite().expect_column_values_to_exist_in("total", "orders", "id", row_condition="id > 1"),
        Suite().expect_column_value_z_scores_to_be_less_than("total", 0.8, double_sided=True),
    ],
    ids=lambda suite: suite.expectations[0].type,
)
@pytest.mark.parametrize("key", [(), ("id",)])
def test_the_index_query_runs_and_finds_the_unexpected_rows(suite, key):
    table = orders(Suite.load(suite, on_fail="warn"), key)
    table.suite.expectations[0].kwargs["result_format"] = "COMPLETE"
    (result,) = table.run((1, 2), (2, 2), (3, -1), (4, None))
    found = table.db.execute(result.result["unexpected_index_query"]).fetchall()
    assert [row[-1] for row in found] == result.result["unexpected_list"] != []
