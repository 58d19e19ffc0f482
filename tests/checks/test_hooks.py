"""The user's own checks in Python."""

import numpy as np
import pyarrow.compute as pc
import pytest

from sql_source.checks import Hook, Suite
from sql_source.core.errors import ConfigError
from tests.checks.helpers import Orders


def orders(*hooks):
    return Orders(Suite(), ("id",), hooks, id="INTEGER", total="INTEGER")


@pytest.mark.parametrize("convert", [lambda flags: flags, lambda flags: flags.to_pylist(), np.array])
def test_one_bool_a_row_quarantines_rows(convert):
    table = orders(
        Hook(lambda chunk, state: convert(pc.greater(chunk["total"], 0)), "positive", "quarantine")
    )
    (result,) = table.run((1, 1), (2, -2), (3, 3), (4, -4), (5, 5), chunk_size=2)
    assert result.finding == "2 of 5 rows are unexpected. First: id=2, id=4."
    assert table.quarantined() == [(2, -2, ["positive"]), (4, -4, ["positive"])]


def test_state_commits_and_rolls_back_with_the_load():
    def under_budget(chunk, state):
        state["spent"] = state.get("spent", 0) + sum(chunk["total"].to_pylist())
        return state["spent"] <= 10

    table = orders(Hook(under_budget))
    assert [table.run((i, total))[0].success for i, total in enumerate([6, 5, 4])] == [True, False, True]
    table.run()
    assert table.memory["hooks"] == {"under_budget": {"spent": 10}}


def test_hooks_see_only_the_new_rows_in_chunks():
    seen = []
    table = orders(Hook(lambda chunk, state: seen.append(chunk.to_pydict()) or True))
    table.run((1, 1))
    table.run((2, 2), (3, 3), (4, 4), chunk_size=2)
    assert seen[1:] == [{"id": [2, 3], "total": [2, 3]}, {"id": [4], "total": [4]}]


def test_one_bool_for_a_chunk_cannot_quarantine():
    (result,) = orders(Hook(lambda chunk, state: False, on_fail="quarantine")).run((1, 1))
    assert result.action == "fail"
    assert "return one bool for each" in result.finding


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda chunk, state: 1 / 0, "ZeroDivisionError"),
        (lambda chunk, state: None, "returned NoneType"),
        (lambda chunk, state: [True, True], "returned 2 values"),
        (lambda chunk, state: chunk["total"], "must return bools"),
        (lambda chunk, state: state.update(seen={1}) or True, "state must be JSON"),
    ],
)
def test_a_broken_hook_fails_and_hides_no_other(fn, message):
    broken, sound = orders(Hook(fn), Hook(lambda chunk, state: True)).run((1, 1))
    assert (broken.action, sound.success) == ("fail", True)
    assert message in broken.error


def test_bad_arguments_are_refused():
    with pytest.raises(ConfigError, match="Did you mean 'warn'"):
        Hook(print, on_fail="warning")
    with pytest.raises(ConfigError, match="takes a function"):
        Hook("total > 0")
