"""The 20 checks in pandera, on Polars, its fastest engine."""

import pandera.polars as pandera
import polars as pl
from lineitem_checks import SHIP_MODES
from pandera.polars import Check, Column


def holds(condition: pl.Expr) -> Check:
    return Check(lambda data: data.lazyframe.select(condition))


SCHEMA = pandera.DataFrameSchema(
    {
        "l_orderkey": Column(),
        "l_partkey": Column(checks=holds(pl.col("l_partkey").min() >= 1)),
        "l_suppkey": Column(checks=holds(pl.col("l_suppkey").max() >= 1), nullable=True),
        "l_linenumber": Column(
            checks=[Check.in_range(1, 7), holds(pl.col("l_linenumber").mean().is_between(2, 4))],
            nullable=True,
        ),
        "l_quantity": Column(checks=Check.in_range(1, 50), nullable=True),
        "l_extendedprice": Column(checks=Check.ge(0), nullable=True),
        "l_discount": Column(checks=Check.in_range(0, 1), nullable=True),
        "l_returnflag": Column(checks=Check.isin(["A", "N", "R"]), nullable=True),
        "l_linestatus": Column(checks=Check.isin(["F", "O"]), nullable=True),
        "l_shipdate": Column(),
        "l_shipinstruct": Column(checks=Check.str_matches("^[A-Z ]+$"), nullable=True),
        "l_shipmode": Column(
            checks=[Check.isin(SHIP_MODES), holds(pl.col("l_shipmode").n_unique().is_between(1, 7))],
            nullable=True,
        ),
        "l_comment": Column(checks=Check.str_length(1, 44)),
    },
    checks=[holds(pl.col("l_receiptdate") > pl.col("l_shipdate")), holds(pl.len() >= 1)],
    unique=["l_orderkey", "l_linenumber"],
)


def to_frame(table):
    return pl.from_arrow(table)


def validate(frame):
    SCHEMA.validate(frame)
