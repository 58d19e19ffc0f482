"""The 20 checks, as calls that sql-source and Great Expectations both understand."""

SHIP_MODES = ["AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"]


def add_checks(to):
    for column in ("l_orderkey", "l_partkey", "l_shipdate", "l_comment"):
        to.expect_column_values_to_not_be_null(column=column)
    to.expect_column_values_to_be_between(column="l_linenumber", min_value=1, max_value=7)
    to.expect_column_values_to_be_between(column="l_quantity", min_value=1, max_value=50)
    to.expect_column_values_to_be_between(column="l_extendedprice", min_value=0)
    to.expect_column_values_to_be_between(column="l_discount", min_value=0, max_value=1)
    to.expect_column_values_to_be_in_set(column="l_returnflag", value_set=["A", "N", "R"])
    to.expect_column_values_to_be_in_set(column="l_linestatus", value_set=["F", "O"])
    to.expect_column_values_to_be_in_set(column="l_shipmode", value_set=SHIP_MODES)
    to.expect_column_value_lengths_to_be_between(column="l_comment", min_value=1, max_value=44)
    to.expect_column_values_to_match_regex(column="l_shipinstruct", regex="^[A-Z ]+$")
    to.expect_column_pair_values_a_to_be_greater_than_b(column_A="l_receiptdate", column_B="l_shipdate")
    to.expect_compound_columns_to_be_unique(column_list=["l_orderkey", "l_linenumber"])
    to.expect_column_mean_to_be_between(column="l_linenumber", min_value=2, max_value=4)
    to.expect_column_max_to_be_between(column="l_suppkey", min_value=1)
    to.expect_column_min_to_be_between(column="l_partkey", min_value=1)
    to.expect_column_unique_value_count_to_be_between(column="l_shipmode", min_value=1, max_value=7)
    to.expect_table_row_count_to_be_between(min_value=1)
