"""A cursor's range from a data interval. tests/test_airflow.py has a real Airflow supply it."""

import sys
from types import SimpleNamespace

import pendulum
import pytest

from tests.pipelines.copies import copied, ids, load, table


@pytest.fixture
def in_task(monkeypatch):
    def enter(day):
        start = pendulum.datetime(2024, 1, day)
        context = {"data_interval_start": start, "data_interval_end": start.add(days=1)}
        monkeypatch.setitem(sys.modules, "airflow.sdk", SimpleNamespace(get_current_context=lambda: context))

    return enter


@pytest.fixture
def days(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, day DATE)")
    sqlite.insert("t", [(day, f"2024-01-0{day}") for day in (1, 2, 3, 4)])
    return sqlite


@pytest.mark.parametrize(("direction", "expected"), [(max, [1, 2]), (min, [2, 3])])
def test_intervals_in_any_order_load_each_row_once(days, in_task, direction, expected):
    for day in (2, 1, 2):
        in_task(day)
        load(table(days, "day", key=(), last_value_func=direction, allow_external_schedulers=True))
    assert ids() == expected


def test_a_later_interval_updates_a_row(days, in_task):
    resource = table(days, "day", allow_external_schedulers=True)
    in_task(1)
    load(resource)
    days.run("UPDATE t SET day = '2024-01-05' WHERE id = 1")
    in_task(5)
    load(resource)
    assert copied("id, day(day)") == [(1, 5)]


@pytest.mark.parametrize("options", [{}, {"allow_external_schedulers": True, "end_value": "2025-01-01"}])
def test_the_interval_is_ignored_unless_allowed_and_the_range_is_open(days, in_task, options):
    in_task(2)
    load(table(days, "day", **options))
    assert ids() == [1, 2, 3, 4]
