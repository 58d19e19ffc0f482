"""A validator's `unexpected_index_query` finds the same rows when the user runs it in the source."""

import pytest
import sqlalchemy as sa

import sql_source as gx

CALLS = [
    ("values_to_be_null", "Name", {}),
    ("values_to_not_be_null", "price", {}),
    ("values_to_be_between", "price", {"min_value": 19.99, "strict_min": True}),
    ("values_to_be_between", "weight", {"max_value": 1.5}),
    ("values_to_be_between", "sold", {"max_value": "2025-01-02"}),
    ("values_to_be_in_set", "Name", {"value_set": ["zoë", "50% o'\\:x", None]}),
    ("values_to_be_in_set", "shop", {"value_set": []}),
    ("values_to_not_be_in_set", "price", {"value_set": [19.99]}),
    ("values_to_be_unique", "Name", {}),
    ("value_lengths_to_be_between", "Name", {"min_value": 1, "max_value": 3}),
    ("value_lengths_to_equal", "shop", {"value": 2}),
]


@pytest.fixture
def engine(db):
    engine = sa.create_engine(db.url, poolclass=sa.NullPool)
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("shop", sa.Integer),
        sa.Column("Name", sa.String(20)),
        sa.Column("price", sa.Numeric(6, 2)),
        sa.Column("weight", sa.Double),
    )
    rows = [
        (1, 1, "zoë", 19.99, 1.5),
        (2, 1, "Zoë", None, 2.5),
        (3, 1, "50% o'\\:x", 20, None),
        (4, 1, "zoë", 5, 0),
        (5, 1, None, 30, 1),
        (6, 2, "Zoë", 1, 9),
    ]
    with engine.begin() as connection:
        table.create(connection)
        connection.execute(table.insert().values(rows))
    db.run(
        f"ALTER TABLE t ADD COLUMN sold {'DATETIME' if db.kind == 'mysql' else 'TIMESTAMP'}",
        "UPDATE t SET sold = '2025-01-02 00:00:00' WHERE id = 1",
        "UPDATE t SET sold = '2025-01-02 00:00:01' WHERE id = 2",
    )
    return engine


def test_it_runs_in_the_source_on_the_rows_of_the_batch(context, db, engine):
    asset = context.add_sql("shop", db.url).get_asset("t").add_splitter_column_value("shop")
    validator = gx.Validator(asset.batches(shop=1)[0])
    for name, column, arguments in CALLS:
        result = getattr(validator, f"expect_column_{name}")(column, **arguments, result_format="COMPLETE")
        query = result.result["unexpected_index_query"]
        with engine.connect().execution_options(no_parameters=True) as connection:
            found = sorted(row.id for row in connection.exec_driver_sql(query))
        assert found == [key["id"] for key in result.result["partial_unexpected_index_list"]], query


def test_zoned_times_nan_and_long_numbers(context, postgres):
    postgres.run(
        "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMPTZ, x FLOAT8, n NUMERIC, big BIGINT, day DATE)",
        "INSERT INTO t VALUES (1, '2025-01-01 00:00Z', 'NaN', 0.1, 9007199254740993, '2025-01-01'),"
        " (2, '2025-01-01 00:00-01', 5, 0.2, 9007199254740992, '2025-01-02')",
    )
    suite = gx.Suite().expect_column_values_to_be_between("at", max_value="2025-01-01")
    suite.expect_column_values_to_be_in_set("at", ["2025-01-01"])
    suite.expect_column_values_to_be_between("x", max_value=1)
    suite.expect_column_values_to_be_null("x")
    suite.expect_column_values_to_be_between("n", max_value=0.1)
    suite.expect_column_values_to_be_in_set("big", [2**53 + 1])
    suite.expect_column_values_to_be_between("day", max_value="2025-01-01 12:00")
    validator = gx.Validator(context.add_sql("shop", postgres.url).add_query_asset("q", "SELECT * FROM t"))
    for result in validator.validate(
        suite, {"result_format": "COMPLETE", "unexpected_index_column_names": ["id"]}
    ).results:
        query = result.result["unexpected_index_query"]
        assert [row[0] for row in postgres.rows(query)] == [2], query


def test_other_checks_keep_a_query_for_duckdb(context, sqlite):
    sqlite.run("CREATE TABLE t (name TEXT)", "INSERT INTO t VALUES ('a')")
    validator = gx.Validator(context.add_sql("shop", sqlite.url).get_asset("t"))
    result = validator.expect_column_values_to_match_regex("name", "b", result_format="COMPLETE")
    assert "regexp_matches" in result.result["unexpected_index_query"]
