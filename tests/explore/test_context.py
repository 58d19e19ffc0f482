"""What a context saves, and checkpoints that run from it."""

import json
import stat
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa

import sql_source as gx
from sql_source import demo
from sql_source.core.errors import ConfigError

CONFIG, SECRETS = Path(".dlt/config.toml"), Path(".dlt/secrets.toml")
URL = "postgresql://app:s3cret@127.0.0.1/shop"


def test_the_interactive_workflow(context, postgres):
    postgres.run(
        "CREATE SCHEMA data_raw",
        "CREATE TABLE data_raw.permits (account INT, name TEXT, issued_date TIMESTAMP)",
        "INSERT INTO data_raw.permits "
        "VALUES (1, 'a', '2023-05-01'), (1, 'b', '2023-05-02'), (2, 'c', '2023-06-01')",
    )
    context.add_sql("dwh", postgres.url)

    context = gx.get_context()
    asset = context.get_datasource(datasource_name="dwh").get_asset(asset_name="data_raw.permits")
    asset.add_splitter_year_and_month(column_name="issued_date")
    asset.add_sorters(["+year", "+month"])
    validator = context.get_validator(
        batch_request=asset.build_batch_request(), expectation_suite_name="a.suite"
    )
    assert list(validator.head()["name"]) == ["c"]
    assert validator.expect_column_values_to_be_of_type(column="issued_date", type_="TIMESTAMP").success
    complete = validator.expect_column_value_lengths_to_be_between("name", 1, 127, result_format="COMPLETE")
    assert "FROM data_raw.permits" in complete.result["unexpected_index_query"]
    unique = validator.expect_column_values_to_be_unique(column="account")
    assert unique.success

    result = context.add_or_update_checkpoint(name="permits", validator=validator).run()
    assert [each.success for each in result.list_validation_results()] == [False, True]
    assert "1 of 2 batches passed\ndata_raw.permits year=2023 month=5" in repr(result)
    assert not json.loads(json.dumps(result.to_json_dict()))["success"]
    assert context.build_data_docs()["local_site"].endswith("uncommitted/data_docs/local_site/index.html")
    assert "permits" in Path("uncommitted/data_docs/local_site/index.html").read_text()

    validator.remove_expectation(expectation_configuration=unique.expectation_config)
    assert context.add_or_update_checkpoint(name="permits", validator=validator).run()["success"]

    postgres.run("INSERT INTO data_raw.permits VALUES (3, '', '2023-07-01')")
    script = "import sql_source as gx; print(gx.get_context().run_checkpoint('permits'))"
    later = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert later.stdout.startswith("permits: 2 of 3 batches passed")
    assert len(list(Path("uncommitted/results").iterdir())) == 3


def test_a_checkpoint_keeps_its_choice_of_batches(context):
    asset = context.add_sql("shop", demo.shop()).get_asset("customers").add_splitter_column_value("phone")
    context.add_or_update_expectation_suite("few", gx.Suite().expect_table_row_count_to_be_between(30))
    requests = [asset.build_batch_request({"phone": phone}) for phone in (None, "none such")]
    for name, request in zip(("nulls", "nothing"), requests, strict=True):
        context.add_or_update_checkpoint(
            name, expectation_suite_name="few", validations=[{"batch_request": request}]
        )
    result = gx.get_context().run_checkpoint("nulls")
    assert result.success
    assert list(result.run_results) == ["few: customers phone=None"]
    with pytest.raises(ConfigError, match="has no batch"):
        gx.get_context().run_checkpoint("nothing")
    with pytest.raises(ConfigError, match="Did you mean 'nulls'"):
        gx.get_context().get_checkpoint("null")


def test_a_saved_suite_is_taken_up_again(context):
    asset = context.add_sql("shop", demo.shop()).get_asset("orders")
    validator = context.get_validator(asset)
    validator.expect_column_values_to_be_unique("id")
    validator.save_expectation_suite()
    assert len(gx.get_context().get_validator(asset).expectation_suite.expectations) == 1
    assert context.get_expectation_suite("orders").expectations == validator.expectation_suite.expectations
    with pytest.raises(ConfigError, match="plain name"):
        context.add_or_update_expectation_suite("../orders")


def test_what_cannot_be_saved_works_in_this_process(context, caplog):
    source = context.add_sql("shop", demo.shop(), poolclass=sa.NullPool)
    assert "lasts only as long as this process" in caplog.text
    source.add_query_asset("one", "SELECT 1 AS n")
    assert gx.get_context().list_datasource_names() == []
    validator = context.get_validator(
        datasource_name="shop", runtime_parameters={"batch_data": pd.DataFrame({"a": [1]})}
    )
    validator.expect_column_to_exist("a")
    assert context.add_or_update_checkpoint("frame", validator).run().success


def test_secrets_stay_out_of_the_config(context):
    context.add_sql("shop", URL, connect_args={"sslpassword": "s3cret"}, pool_recycle=60)
    context.add_files("drop", "s3://bucket", aws_secret_access_key="s3cret")
    assert "s3cret" not in CONFIG.read_text()
    assert "pool_recycle = 60" in CONFIG.read_text()
    assert stat.S_IMODE(SECRETS.stat().st_mode) == 0o600
    assert Path(".dlt/.gitignore").read_text() == "secrets.toml\n"
    assert gx.get_context().get_datasource("shop").database.url.password == "s3cret"

    context.add_sql("shop", "sqlite:///shop.db")
    assert "postgresql" not in SECRETS.read_text()
    assert str(gx.get_context().get_datasource("shop").database) == "sqlite:///shop.db"


def test_a_reference_is_saved_as_written(context, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "s3cret")
    context.add_sql("shop", URL.replace("s3cret", "${SHOP_PASSWORD}"))
    assert "${SHOP_PASSWORD}" in CONFIG.read_text()
    assert not SECRETS.exists()
    assert gx.get_context().get_datasource("shop").database.url.password == "s3cret"


def test_comments_are_kept(context):
    CONFIG.write_text("""# Our project
[datasources.shop]
credentials = "sqlite:///old.db"  # the demo

[datasources.shop.assets.sales]
table = "orders"  # all of them

# How we load
[sources.sql_database]
chunk_size = 10

[datasources.other]
folder = '''in
[old]'''
""")
    comments = ["# Our project", "# the demo", "# all of them", "# How we load"]
    context.add_sql("shop", demo.shop()).get_asset("sales").add_splitter_year("created_at")
    context.get_datasource("shop").add_table_asset("people", "customers")
    assert "# How we load\n[sources.sql_database]" in CONFIG.read_text()
    assert all(comment in CONFIG.read_text() for comment in comments)
    assert len(gx.get_context().get_datasource("shop").get_asset("sales").batches(year=2025)) == 1

    engine = {"class_name": "SqlAlchemyExecutionEngine", "connection_string": demo.shop()}
    context.add_datasource("shop", execution_engine=engine)
    assert "# How we load" in CONFIG.read_text()
    assert gx.get_context().get_datasource("shop").get_asset_names() == [
        "customers",
        "order_items",
        "orders",
        "products",
    ]
    assert gx.get_context().list_datasource_names() == ["other", "shop"]
    assert context.config.get("sources", "sql_database", "chunk_size") == 10


def test_dotted_keys_stay_where_they_are(context):
    CONFIG.write_text(
        f'datasources.a.credentials = "{demo.shop()}"\ndatasources.a.assets.o = {{table = "orders"}}'
    )
    context.get_datasource("a").get_asset("o").add_splitter_mod_integer("id", 3)
    context.add_files("b", "in")
    assert len(gx.get_context().get_datasource("a").get_asset("o").batches()) == 3
    assert gx.get_context().list_datasource_names() == ["a", "b"]
