"""A map gets the same dates and times as Arrow would give, and text for those that Python lacks."""

import datetime as dt
import enum

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sql_source import ConfigError
from sql_source.core import types
from sql_source.sources.values.objects import from_objects, to_objects


@pytest.mark.parametrize("type_", ["DATE", "TIMESTAMP", types.TIMESTAMPTZ])
@given(times=st.lists(st.none() | st.datetimes() | st.sampled_from([dt.datetime.min, dt.datetime.max])))
def test_times_are_the_ones_that_arrow_gives(type_, times):
    given_ = [time and time.date() for time in times] if type_ == "DATE" else times
    array = pa.array(given_, types.to_arrow(type_))
    assert list(map(repr, to_objects(array, type_))) == list(map(repr, array.to_pylist()))


def test_a_day_beyond_pythons_comes_as_text():
    days = pa.array([0, 2_932_897], pa.int32()).cast(pa.date32())
    assert to_objects(days, "DATE") == [dt.date(1970, 1, 1), "10000-01-01"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([np.int64(3), pd.NA], [3, None]),
        ([np.True_, None], [True, None]),
        ([np.float64(0.1)], [0.1]),
        ([pd.Timestamp("2024-01-02"), pd.NaT], [dt.datetime(2024, 1, 2), None]),
        ([np.datetime64("2024-01-02", "ns"), np.datetime64("NaT", "ns")], [dt.datetime(2024, 1, 2), None]),
        ([np.datetime64("2024-01-02T00:00:00.000000001")], ["2024-01-02T00:00:00.000000001"]),
        ([np.arange(2)], ["[0, 1]"]),
        ([{"n": np.int8(1), "gone": pd.NaT}], ['{"n": 1, "gone": null}']),
        ([enum.Enum("State", {"PAID": "paid"}).PAID], ["paid"]),
    ],
)
def test_the_values_of_numpy_pandas_and_enums_load_as_what_they_stand_for(values, expected):
    assert from_objects(values)[0].to_pylist() == expected


@pytest.mark.parametrize("text", ["\ud800", "\udc81"])
def test_half_a_surrogate_pair_is_refused(text):
    with pytest.raises(ConfigError, match="not valid Unicode"):
        from_objects(["a", text])
