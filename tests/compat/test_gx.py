"""Where the objects of Great Expectations 1.x are kept, what they post, and what they refuse."""

import importlib
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import boto3
import duckdb
import pandas as pd
import pytest
import sql_source.expectations as gxe
from sql_source.checkpoint import EmailAction, SlackNotificationAction
from sql_source.exceptions import DataContextError
from sql_source.expectations.row_conditions import Column

import sql_source as gx
from sql_source import ConfigError
from sql_source.checks import expectation_types
from tests.slack import TOKEN, slack_server

FRAME = {"dataframe": pd.DataFrame({"n": [1, 2, 31337]})}


def definition(context, *expectations, name="numbers"):
    asset = context.data_sources.add_or_update_pandas("memory").add_dataframe_asset("numbers")
    data = asset.add_batch_definition_whole_dataframe("all")
    return gx.ValidationDefinition(name=name, data=data, suite=gx.ExpectationSuite(name, expectations))


def at_most(top, **more):
    return gxe.ExpectColumnValuesToBeBetween(column="n", max_value=top, **more)


def test_each_expectation_has_a_class():
    assert sorted(getattr(gxe, name).expectation_type for name in dir(gxe)) == expectation_types()
    assert gxe.ExpectColumnKLDivergenceToBeLessThan(column="n").bucketize_data is True
    assert gxe.ExpectColumnPairValuesAToBeGreaterThanB(column_A="a", column_B="b").or_equal is False


def test_the_version_is_ours():
    assert f'version = "{gx.__version__}"' in (Path(gx.__file__).parents[1] / "pyproject.toml").read_text()


@pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1.x imports pandas to read Arrow")
def test_a_plain_load_imports_none_of_it_and_no_pandas(sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, at DATE)", "INSERT INTO t VALUES (1, '2024-01-01')")
    program = f"""if True:
        import sys, sql_source as dlt
        table = dlt.sql_table({sqlite.url!r}, "t", incremental=dlt.sources.incremental("at"))
        for _ in range(2):
            dlt.pipeline("p", dlt.destinations.duckdb()).run(table.expect_column_values_to_be_unique("id"))
        print([name for name in sys.modules if name == "pandas" or ".compat.gx" in name])
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: gx.get_context(mode="cloud"), 'mode="file"'),
        (lambda c: gx.get_context(project_config={"stores": {}}), "kept in .dlt/"),
        (lambda c: c.sources, "Use context.data_sources"),
        (lambda c: c.add_data_docs_site, "one site"),
        (lambda c: c.build_data_docs(site_names=["team"]), "one site"),
        (lambda c: c.data_sources.add_pandas_gcs, "give add_pandas a DataFrame"),
        (lambda c: c.data_sources.add_snowflake("s", account="a"), "needs connection_string"),
        (lambda c: c.data_sources.pandas_default.read_pickle, "Read the data yourself"),
        (lambda c: c.data_sources.pandas_default.read_csv("a.csv", seperator=";"), "seperator"),
        (lambda c: EmailAction(name="mail"), "Subclass ValidationAction"),
        (lambda c: SlackNotificationAction(name="s", slack_token="t", slack_channel="c"), "incoming webhook"),
        (lambda c: type("Mine", (gxe.expectation.ColumnMapExpectation,), {}), "register_expectation"),
        (lambda c: type("Mine", (gxe.ExpectColumnToExist,), {"_validate": print}), "register_expectation"),
        (lambda c: at_most(1, min_vaule=0), "Did you mean 'min_value'"),
        (lambda c: at_most(1, severity="high"), "info, warning, critical"),
        (lambda c: gxe.ExpectColumnValuesToBeInSet(column="n"), "needs value_set"),
        (lambda c: Column("n").is_in("abc"), "a list of values"),
        (lambda c: definition(c).asset.add_batch_definition_path("p", "a.csv"), "no folder of files"),
        (lambda c: definition(c).asset.add_batch_definition("p", partitioner=object()), "_monthly"),
        (lambda c: definition(c).asset.build_batch_request(batch_slice=0), "with batch_parameters"),
        (lambda c: definition(c).run(), "needs batch_parameters"),
        (lambda c: definition(c).run(batch_parameters=FRAME | {"year": 1}), "no batch parameter 'year'"),
        (lambda c: gx.Checkpoint(name="c", validation_definitions=[]).run(), "checks nothing"),
    ],
)
def test_a_refusal_says_what_to_do(call, message):
    with pytest.raises(ConfigError, match=message):
        call(gx.get_context())


def test_a_missing_module_or_class_says_what_to_do():
    with pytest.raises(ModuleNotFoundError, match="build_data_docs"):
        importlib.import_module("sql_source.render.renderer")
    with pytest.raises(AttributeError, match="Did you mean 'ExpectColumnToExist'"):
        gxe.ExpectColumnToExists  # noqa: B018


def test_a_plain_context_never_overwrites_the_project_s_suite_but_can_change_it(project):
    gx.Suite("numbers").expect_column_to_exist("n").save("expectations/numbers.json")
    context = gx.get_context()
    context.suites.add(gx.ExpectationSuite("numbers")).add_expectation(at_most(1))
    context.suites.delete("numbers")
    context.suites.add(gx.ExpectationSuite("numbers"))
    with pytest.raises(DataContextError, match="already has the suite"):
        context.convert_to_file_context()

    gx.get_context().suites.get("numbers").add_expectation(at_most(2))
    saved = gx.Suite.load("expectations/numbers.json").expectations
    assert [each.kwargs.get("max_value") for each in saved] == [None, 2]
    assert gx.get_context(mode="ephemeral").suites.all() == []


def test_two_objects_of_one_suite_lose_nothing_and_the_stale_one_does_not_run():
    context = gx.get_context(mode="file")
    validation = context.validation_definitions.add(definition(context))
    context.suites.get("numbers").add_expectation(at_most(1))
    validation.suite.add_expectation(at_most(99999))
    with pytest.raises(DataContextError, match="differs from the saved one"):
        validation.run(batch_parameters=FRAME)
    fresh = gx.get_context().validation_definitions.get("numbers").run(batch_parameters=FRAME)
    assert [each.success for each in fresh.results] == [False, True]


def test_converting_saves_everything_and_deleting_removes_it():
    context = gx.get_context(mode="ephemeral")
    context.checkpoints.add(gx.Checkpoint(name="c", validation_definitions=[definition(context, at_most(2))]))
    context.convert_to_file_context()
    later = gx.get_context()
    assert not later.checkpoints.get("c").run(FRAME).success
    later.suites.delete("numbers")
    with pytest.raises(ConfigError, match="cannot be opened") as refusal:
        gx.get_context().checkpoints.get("c")
    assert not isinstance(refusal.value, DataContextError)  # which programs take for "not defined yet"
    later.checkpoints.delete("c")
    later.data_sources.delete("memory")
    assert (gx.get_context().checkpoints.all(), gx.get_context().data_sources.all()) == ([], {})


def test_slack_follows_notify_on_and_its_webhook_stays_secret(project, monkeypatch, caplog):
    with slack_server(project, monkeypatch) as slack:
        webhook = f"http://127.0.0.1:{slack.server_port}/{TOKEN}"
        monkeypatch.setenv("HOOK", webhook)
        context = gx.get_context(mode="file")
        validation = definition(context, at_most({"$PARAMETER": "top"}, severity="warning"))
        actions = [
            SlackNotificationAction(name=when, notify_on=when, slack_webhook=address)
            for when, address in [("failure", webhook), ("warning", "${HOOK}"), ("critical", webhook)]
        ]
        context.checkpoints.add(gx.Checkpoint(name="c", validation_definitions=[validation], actions=actions))
        checkpoint = gx.get_context().checkpoints.get("c")
        checkpoint.save()

        assert checkpoint.run(FRAME, {"top": 99999}).success
        assert slack.headlines() == []
        assert not checkpoint.run(FRAME, {"top": 2}).success
        assert slack.headlines() == ["has warnings"] * 2
        assert "expect_column_values_to_be_between(n)" in slack.text
        assert "31337" not in slack.text
        slack.status = 500
        checkpoint.run(FRAME, {"top": 2})

    assert "HTTP 500. Check slack_webhook" in caplog.text
    public = (project / ".dlt" / "config.toml").read_text()
    assert "${HOOK}" in public
    assert TOKEN not in public + caplog.text + repr(checkpoint)


def test_a_month_may_be_given_as_strftime_writes_it(sqlite):
    sqlite.run("CREATE TABLE t (at DATE)", "INSERT INTO t VALUES ('2024-01-05'), ('2024-10-05')")
    source = gx.get_context().data_sources.add_sqlite("s", connection_string=sqlite.url)
    source.test_connection(test_assets=False)
    monthly = source.add_table_asset("t").add_batch_definition_monthly("monthly", column="at")
    assert monthly.get_batch({"year": "2024", "month": "01"}).id == "s-t-year_2024-month_1"


def test_data_docs_take_the_arguments_that_pick_a_result():
    context = gx.get_context()
    checkpoint = gx.Checkpoint(name="c", validation_definitions=[definition(context, at_most(1))])
    (result,) = checkpoint.run(FRAME).run_results
    built = context.build_data_docs(resource_identifiers=[result], build_index=True)
    (site,) = context.get_docs_sites_urls(result, site_name="local_site", only_if_exists=False)
    assert built == {site["site_name"]: site["site_url"]}


def test_a_file_s_url_is_saved_as_a_secret(project):
    (project / "a?token=s3cret").write_text("n\n1\n")
    source = gx.get_context(mode="file").data_sources.add_pandas("files")
    source.add_csv_asset("a", f"file://{project}/a?token=s3cret").add_batch_definition_whole_dataframe("all")
    assert "s3cret" not in (project / ".dlt" / "config.toml").read_text()
    asset = gx.get_context().data_sources.get("files").get_asset("a")
    assert asset.get_batch_definition("all").get_batch().columns() == ["n"]


def test_a_gx_folder_gives_variables_and_its_changed_suites_go_to_the_project(project):
    (project / "gx" / "expectations").mkdir(parents=True)
    saved = {"name": "s", "expectations": [{"type": "expect_column_to_exist", "kwargs": {"column": "n"}}]}
    (project / "gx" / "expectations" / "s.json").write_text(json.dumps(saved))
    (project / "gx" / "variables.yml").write_text("WHERE: data")
    (project / "gx" / "great_expectations.yml").write_text(
        "config_variables_file_path: variables.yml\n"
        "fluent_datasources:\n  files: {type: pandas_filesystem, base_directory: '${WHERE}'}\n"
    )
    (project / "data").mkdir()
    (project / "data" / "a.csv").write_text("n\n5\n")
    context = gx.get_context()
    context.suites.get("s").add_expectation(at_most(4))
    context.data_sources.get("files").add_csv_asset("a").add_batch_definition_path("a", "a.csv")

    later = gx.get_context()
    batch = later.data_sources.get("files").get_asset("a").get_batch_definition("a").get_batch()
    assert [each.success for each in batch.validate(later.suites.get("s")).results] == [True, False]
    assert json.loads((project / "gx" / "expectations" / "s.json").read_text()) == saved

    (project / "gx" / "great_expectations.yml").write_text("a: b\nurl: s3cret: [")
    with pytest.raises(ConfigError, match=r"not valid YAML at line 2\.$"):
        gx.get_context().suites.all()


def test_files_on_s3(s3):
    bucket = s3.removeprefix("s3://")
    with closing(boto3.Session().client("s3")) as client:
        for month in ("01", "02"):
            client.put_object(Bucket=bucket, Key=f"rain/2025-{month}.csv", Body=f"n\n{month}\n")
    source = gx.get_context().data_sources.add_pandas_s3("s3", bucket=bucket)
    monthly = source.add_csv_asset("rain", s3_prefix="rain/").add_batch_definition_monthly(
        "monthly", regex=r"(?P<year>\d+)-(?P<month>\d+)\.csv"
    )
    assert [monthly.get_batch({"month": month}).validate(at_most(1)).success for month in (1, 2)] == [
        True,
        False,
    ]


def test_queries_run_in_the_source_on_a_batch_s_rows(db, project):
    db.run(
        "CREATE TABLE loans (id INT PRIMARY KEY, note VARCHAR(9), lent DATE)",
        "INSERT INTO loans VALUES (1, '5%', '2025-01-05'), (2, ':a', '2025-02-05'), (3, '9%', '2025-02-06')",
    )
    source = gx.get_context(mode="file").data_sources.add_sql("db", connection_string=db.url)
    table, query = source.add_table_asset("loans"), source.add_query_asset("q", "SELECT * FROM loans")
    batches = [
        table.add_batch_definition_whole_table("all").get_batch(),
        table.add_batch_definition_monthly("monthly", "lent").get_batch(),
        query.add_batch_definition_daily("daily", "lent").get_batch({"day": 5}),
    ]
    queries = [
        "SELECT * FROM {batch} WHERE note LIKE '_%' AND note <> ':a' AND note <> '{batch}';",
        "SELECT b.id FROM {batch} b JOIN loans l ON l.id < b.id",
        "SELECT nothing_here FROM {batch}",
    ]
    suite = gx.ExpectationSuite(
        "s", [gxe.UnexpectedRowsExpectation(unexpected_rows_query=q) for q in queries]
    )
    for batch, counts in zip(batches, [[2, 3], [1, 3], [0, 1]], strict=True):
        broken, *results = batch.validate(suite).results
        assert "nothing_here" in broken.exception_info["exception_message"]
        assert [each.result["observed_value"] for each in results] == counts
    assert gx.get_context().get_validator(datasource_name="db", data_asset_name="loans").columns()[0] == "id"


def test_a_suite_guards_a_load_and_serves_our_validator():
    context = gx.get_context()
    suite = context.suites.add(gx.ExpectationSuite("s", [at_most(5, row_condition=Column("n") > 1)]))
    suite.add_expectation(gxe.ExpectRowsToSatisfy(condition="n > 1", on_fail="quarantine"))
    batch = definition(context).data.get_batch(FRAME)
    validator = context.get_validator(batch=batch, expectation_suite_name="s")
    assert [each.result["unexpected_count"] for each in validator.validate().results] == [1, 1]
    assert gx.ExpectationSuite(**suite.to_json_dict()) == suite

    resource = batch.batch.as_resource().add_suite(suite, on_fail="quarantine")
    table = gx.pipeline("p", progress=None).run(resource).tables["numbers"]
    assert (table.rows_loaded, table.rows_quarantined) == (1, 2)
