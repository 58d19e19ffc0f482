import json

import pytest

from sql_source import ConfigError, incremental
from sql_source.cli.load import LoadCommand
from sql_source.sources.hints import Hints


@pytest.mark.parametrize(
    "hints",
    [
        Hints(),
        Hints("sales", {"disposition": "merge", "strategy": "scd2"}, ("a", "b"), incremental("at")),
        Hints(primary_key=(), incremental=incremental("at", 9, "min", end_value=1, lag=2)),
        Hints(schema_contract="freeze", excluded_columns=("card",), chunk_size=7, backend="pyarrow"),
    ],
)
def test_hints_come_back_from_their_settings(hints):
    assert Hints.from_settings(json.loads(json.dumps(hints.to_settings()))) == hints


def test_a_setting_of_the_wrong_kind_is_named():
    with pytest.raises(ConfigError, match=r"orders\.primary_key must be a list"):
        Hints.from_settings({"primary_key": 3}, ("orders",))


def test_a_note_of_a_load_that_holds_its_flags_is_understood():
    note = {"url": None, "schema": None, "suites": [], "on_fail": None, "start": "1", "end": None}
    note |= {"cursors": {"orders": "id"}, "primary_key": ["id"], "write_disposition": "merge"}
    common = {"primary_key": ["id"], "write_disposition": "merge"}
    assert LoadCommand.from_json(note).to_json()["hints"] == {
        "": common,
        "orders": common | {"incremental": {"cursor_path": "id", "initial_value": "1"}},
    }
