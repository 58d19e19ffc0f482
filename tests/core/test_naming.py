from __future__ import annotations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sql_source.core.naming import assign, file_name, snake_case


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unitPrice", "unit_price"),
        ("HTTPStatus", "http_status"),
        ("Order Details", "order_details"),
        ("2nd", "_2nd"),
        ("rate%", "ratex"),
        ("a__b", "a__b"),
        ("_id", "_id"),
        ("Größe", "größe"),
        ("नाम", "नाम"),
        (" ", "x"),
    ],
)
def test_snake_case(name, expected):
    assert snake_case(name) == expected


def test_a_name_that_needs_no_change_keeps_itself():
    assert assign(["unitPrice", "unit_price"], snake_case, {}) == {
        "unit_price": "unit_price",
        "unitPrice": "unit_price_2",
    }


@given(st.lists(st.text("aAbB_2 ", min_size=1, max_size=3), unique=True), st.sampled_from([snake_case, str]))
def test_names_are_distinct_and_stay_as_more_arrive(names, spell):
    earlier = assign(names[::2], spell, {})
    assigned = assign(names, spell, earlier)
    assert earlier.items() <= assigned.items()
    assert len({name.lower() for name in assigned.values()}) == len(names)
    assert assign(reversed(names), spell, earlier) == assigned


def test_a_file_name_stays_in_its_folder():
    assert file_name("../a b") == "%2E%2E%2Fa%20b"
