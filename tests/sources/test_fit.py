"""Casts that Arrow or DuckDB would let through with a changed value."""

from __future__ import annotations

import array
import datetime as dt
import ipaddress
from decimal import Decimal

import pyarrow as pa
import pytest

from sql_source.sources.values import fit


def fitted(value, type_: str, *neighbours):
    return fit.fit(fit.to_array([value, None, *neighbours], type_), type_)[0].as_py()


@pytest.mark.parametrize(
    ("value", "type_"),
    [
        (str(2**128 + 5), "DECIMAL(5,2)"),
        (Decimal(2**128 + 5), "DECIMAL(38,0)"),
        (1e300, "DECIMAL(5,2)"),
        ("1e-50", "DECIMAL(5,2)"),
        ("1e999", "DECIMAL(5,2)"),
        ("1.005", "DECIMAL(5,2)"),
        ("", "DECIMAL(5,2)"),
        (".", "DECIMAL(5,2)"),
        ("0x1F", "BIGINT"),
        ("1_0", "BIGINT"),
        (2.5, "BIGINT"),
        (256, "UTINYINT"),
        (0.1, "FLOAT"),
        (4, "BOOLEAN"),
        ("epoch", "DATE"),
        ("24-1-1", "DATE"),
        (dt.datetime(2024, 1, 31, 12), "DATE"),
        ("2024-01-31 12:00:00 EST", "TIMESTAMP"),
        ("2024-01-31 12:00:00.1234567", "TIMESTAMP"),
        ("9999-12-31 00:00:00", "TIMESTAMP_NS"),
        (dt.time(12, tzinfo=dt.timezone.utc), "TIME"),
        ("9999999:00:00", "INTERVAL"),
        ([1, 2.5], "BIGINT[]"),
        ([dt.datetime(2024, 1, 31, 12)], "DATE[]"),
        ("abc", "VARCHAR[]"),
    ],
)
def test_a_value_that_would_change_is_null(value, type_):
    assert fitted(value, type_) is None


@pytest.mark.parametrize(
    ("value", "type_", "expected"),
    [
        (1e20, "DECIMAL(38,2)", 10**20),
        (1.5e-7, "DECIMAL(9,8)", Decimal("1.5e-7")),
        (".5", "DECIMAL(1,1)", 0.5),
        ("0", "DECIMAL(38,38)", 0),
        ("1." + "0" * 50, "DECIMAL(5,2)", 1),
        (Decimal("1e3"), "BIGINT", 1000),
        (Decimal("1e-7"), "VARCHAR", "0.0000001"),
        ("2024-01-31 12:00:00+02", "TIMESTAMP", dt.datetime(2024, 1, 31, 10)),
        (dt.timedelta(-1, 1, 5), "INTERVAL", pa.MonthDayNano([0, -1, 1_000_005_000])),
        (dt.time(1, 2, 3, 4), "TIME", dt.time(1, 2, 3, 4)),
        ([0.1 + 0.2, None], "DOUBLE[]", [0.1 + 0.2, None]),
        ([Decimal("1.10")], "DECIMAL(3,2)[]", [Decimal("1.10")]),
        ([10**18 + 1], "BIGINT[]", [10**18 + 1]),
    ],
)
def test_a_value_fits_whatever_its_neighbours(value, type_, expected):
    assert fitted(value, type_) == fitted(value, type_, "odd") == expected


def test_a_list_of_bytes():
    assert fitted([b"\xff\\"], "BLOB[]") == [b"\xff\\"]


def test_arrow_numbers_are_not_taken_for_booleans():
    assert fit.fit(pa.array([0, 1, 4]), "BOOLEAN").to_pylist() == [False, True, None]


class Address:
    """Like an Oracle object type, it has a repr and no text."""

    def __repr__(self):
        return "<Address at 0x7f>"


@pytest.mark.parametrize("type_", ["VARCHAR", "JSON", "BIGINT"])
@pytest.mark.parametrize("value", [Address(), [1, {"home": Address()}]], ids=["alone", "nested"])
def test_a_drivers_object_with_no_text_is_unfit(value, type_):
    assert fitted(value, type_, "1") is None
    assert fit.to_text(fit.to_array([value], type_)[0].as_py()) == f"<{type(value).__name__} object>"


def test_a_drivers_object_with_a_text_is_that_text():
    values = [array.array("d", [0.1, 2]), {"b", "a"}, ipaddress.ip_address("::1"), True, [None, 1.5]]
    texts = ["[0.1, 2.0]", '["a", "b"]', "::1", "True", "[null, 1.5]"]
    assert [fitted(value, "VARCHAR") for value in values] == texts
