"""A value that is excluded, masked, hidden or forgotten is in no output, result or page."""

import datetime as dt
import json
import runpy
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source.cli import main
from sql_source.core.config import Config
from sql_source.report import archive, retention

SECRET = "hushhush"
MASK = 'add_map(lambda row: {**row, "tier": "masked"})'


@pytest.fixture
def people(sqlite):
    sqlite.run("CREATE TABLE people (id INT PRIMARY KEY, tier TEXT, kind TEXT)")
    sqlite.insert("people", [(n, SECRET, "plain") for n in range(300)])
    Path(".dlt/secrets.toml").write_text(f'sources.sql_database.credentials = "{sqlite.url}"')
    return sqlite


def holders(text):
    files = (file for folder in ("uncommitted", "expectations") for file in Path(folder).rglob("*.*"))
    return [str(file) for file in files if file.is_file() and text in file.read_text()]


def configured(setting):
    return lambda: Path(".dlt/config.toml").write_text(f"[sources.sql_database.people]\n{setting}\n")


def in_script(resource):
    script = f"import sql_source as dlt\n\ndef source():\n    return dlt.{resource}\n"
    return lambda: Path("sql_database_pipeline.py").write_text(script)


def loaded_by(resource):
    def load():
        Path("load.py").write_text(f"import sql_source as dlt\ndlt.pipeline('p').run(dlt.{resource})\n")
        runpy.run_path("load.py")

    return load


@pytest.mark.parametrize(
    "command",
    [["profile", "--save", "--json"], ["init", "--yes", "--source", "sqlite:///source.db"]],
    ids=lambda c: c[0],
)
@pytest.mark.parametrize(
    "keep_out",
    [
        configured('excluded_columns = ["tier"]'),
        configured('included_columns = ["id", "kind"]'),
        in_script('sql_table(table="people", excluded_columns=["tier"])'),
        in_script(f"sql_database().people.{MASK}"),
        loaded_by('sql_table(table="people", excluded_columns=["tier"])'),
        loaded_by(f"sql_database().people.{MASK}"),
    ],
)
def test_commands_profile_a_table_as_it_is_loaded(people, capsys, command, keep_out):
    keep_out()
    assert (main(command), main(["docs"])) == (0, 0)
    assert SECRET not in "".join(capsys.readouterr())
    assert not holders(SECRET)
    assert "expectations/people.json" in holders("plain")


def test_profile_leaves_out_excluded_columns(people):
    cursor = dlt.sql_table(table="people", excluded_columns=["tier"], incremental=dlt.incremental("tier"))
    assert list(dlt.profile(cursor).columns) == ["id", "kind"]
    asset = dlt.get_context().add_sql("db", people.url).get_asset("people")
    configured('excluded_columns = ["tier", "id"]')()
    for data in (asset, asset.batches()[0], dlt.sql_table(table="people")):
        found = dlt.profile(data)
        assert list(found.columns) == ["kind"]
        assert SECRET not in json.dumps(found.to_json_dict())


def test_hidden_samples_hide_proposed_sets(people, capsys):
    assert main(["profile", "--save"]) == main(["docs"]) == 0
    assert any("suites" in file for file in holders(SECRET))
    retention.prune(Config(), dt.timedelta())
    Path(".dlt/config.toml").write_text("[data_docs]\nshow_samples = false\n")
    capsys.readouterr()
    dlt.pipeline("p").run(dlt.sql_database().add_suites())
    assert main(["profile"]) == main(["profile", "--json"]) == main(["docs"]) == 0
    assert SECRET not in "".join(capsys.readouterr())
    assert holders(SECRET) == ["expectations/people.json"]


def test_forgetting_a_table_s_samples(people):
    people.run("CREATE TABLE pets (name TEXT)", "INSERT INTO pets VALUES ('Rex')")
    source, context = dlt.sql_database(), dlt.get_context()
    source.people.expect_column_values_to_be_null("tier", on_fail="warn")
    source.pets.expect_column_values_to_be_null("name", on_fail="warn")
    dlt.pipeline("p").run(source)
    assert main(["profile", "people"]) == 0
    context.add_sql("db", people.url)
    validator = context.get_validator(datasource_name="db", data_asset_name="people")
    validator.expect_column_values_to_be_null("tier")
    context.add_or_update_checkpoint("c", validator).run()
    context.build_data_docs()
    assert len(holders(SECRET)) == 6

    retention.forget_samples(Config(), "p", ["people"])
    assert not holders(SECRET)
    assert len(holders("Rex")) == 2
    assert len(list((archive.SITE / "results").iterdir())) == 3
    assert len(holders("300 unexpected of 300")) == 4
