from __future__ import annotations

import webbrowser
from pathlib import Path

import pytest

from benchmarks.slow_link import Link, slow_link
from sql_source import Suite, get_context
from sql_source.cli.script import SCRIPT


def test_profile_describes_a_table_and_saves_a_suite_only_once(cli, shop):
    argv = ["profile", "orders", "--source", shop.url, "--limit", 100, "--save"]
    assert "Profile of orders: a sample of 100 rows" in cli(*argv).out
    assert {each.on_fail for each in Suite.load("expectations/orders.json").expectations} == {"warn"}
    Path("expectations/orders.json").write_text("mine")
    assert "Kept" in cli(*argv).out
    assert Path("expectations/orders.json").read_text() == "mine"


def test_profile_describes_a_scripts_tables_together(cli, postgres):
    postgres.run(*(f"CREATE TABLE t{n} (id INT PRIMARY KEY)" for n in range(12)))
    with slow_link(postgres.url, Link()) as proxy:
        cli("init", "--source", proxy.url, "--no-profile", "--no-docs")
        proxy.requests.clear()
        assert len(cli("profile", "--json").json["profiles"]) == 12
        assert len(proxy.requests) < 150  # to log in and describe each table in turn takes over 500


def test_profile_takes_a_file_or_a_datasource(cli, shop):
    Path("people.csv").write_text("id\n1\n2\n")
    (found,) = cli("profile", "people.csv", "--json").json["profiles"]
    assert (found["name"], found["rows"]) == ("people", 2)
    get_context().add_sql("shop", shop.url)
    assert len(cli("profile", "--datasource", "shop", "--json").json["profiles"]) == 4


@pytest.mark.parametrize(("on_fail", "code"), [("fail", 1), ("warn", 0)])
def test_a_checkpoint_fails_only_on_checks_that_would_stop_a_load(cli, shop, on_fail, code):
    context = get_context()
    validator = context.get_validator(context.add_sql("shop", shop.url).get_asset("customers"))
    validator.expect_column_values_to_match_regex("email", "@", on_fail=on_fail)
    context.add_or_update_checkpoint("nightly", validator)
    assert cli("checkpoint", "run", "nightly", "--json", code=code).json["success"] is False
    cli("checkpoint", "run", "nightly", "--strict", code=1)
    assert "Did you mean 'nightly'" in cli("checkpoint", "run", "nighty", code=2).err


def test_docs_are_built_and_opened_only_on_request(cli, shop, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    cli("load", shop.url, "--table", "products")
    index = cli("docs", "--json").json["index"]
    assert "products" in Path(index.removeprefix("file://")).read_text()
    assert opened == []
    cli("docs", "--open")
    assert opened == [index]


def test_a_file_is_profiled_through_the_mask_of_the_script_that_loads_it(cli):
    Path("in/people").mkdir(parents=True)
    Path("in/people/1.csv").write_text("id,note\n" + "".join(f"{n},secret\n" for n in range(50)))
    Path("in/people/2.csv").write_text("id,note\n50,secret\n")
    cli("init", "--files", "in", "--no-profile", "--no-docs")
    mask = '    tables["people"].add_map(lambda row: {**row, "note": "masked"})\n    return tables.add'
    Path(SCRIPT).write_text(Path(SCRIPT).read_text().replace("    return tables.add", mask))
    shown = cli("profile", "in/people/1.csv").out
    assert "50 rows" in shown
    assert "masked" in shown
    assert "secret" not in shown
