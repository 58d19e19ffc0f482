"""A map gets the same dates and times as Arrow would give, and text for those that Python lacks."""

import datetime as dt

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sql_source.core import types
from sql_source.extract.objects import to_objects


@pytest.mark.parametrize("type_", ["DATE", "TIMESTAMP", types.TIMESTAMPTZ])
@given(times=st.lists(st.none() | st.datetimes() | st.sampled_from([dt.datetime.min, dt.datetime.max])))
def test_times_are_the_ones_that_arrow_gives(type_, times):
    given_ = [time and time.date() for time in times] if type_ == "DATE" else times
    array = pa.array(given_, types.to_arrow(type_))
    assert list(map(repr, to_objects(array, type_))) == list(map(repr, array.to_pylist()))


def test_a_day_beyond_pythons_comes_as_text():
    days = pa.array([0, 2_932_897], pa.int32()).cast(pa.date32())
    assert to_objects(days, "DATE") == [dt.date(1970, 1, 1), "10000-01-01"]
