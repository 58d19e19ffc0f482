"""SQL datasources, set up the way Great Expectations documents."""

import pytest
import sqlalchemy as sa
import yaml

import sql_source as gx
from sql_source.core.errors import ConfigError, SourceError
from sql_source.explore import gx_config
from sql_source.explore.assets.splitters import DatePart


def settings(url, engine=(), **connectors):
    return {
        "name": "shop",
        "class_name": "Datasource",
        "module_name": "great_expectations.datasource",
        "execution_engine": {
            "class_name": "SqlAlchemyExecutionEngine",
            "module_name": "great_expectations.execution_engine",
            "connection_string": url,
            **dict(engine),
        },
        "data_connectors": connectors,
    }


def inferred(**more):
    return {"class_name": "InferredAssetSqlDataConnector", **more}


BY_MONTH = {"splitter_method": "split_on_year_and_month", "splitter_kwargs": {"column_name": "pickup"}}


def taxis(db):
    db.run(
        "CREATE TABLE trips (id INT PRIMARY KEY, pickup DATE)",
        "INSERT INTO trips VALUES (1, '2020-01-05'), (2, '2020-02-05'), (3, '2020-02-06')",
        "CREATE TABLE zones (id INT)",
        "CREATE VIEW late AS SELECT * FROM trips WHERE id > 1",
    )
    return db.url


def test_test_then_add_then_get(context, db, capsys):
    config = settings(taxis(db), {"create_temp_table": True}, whole=inferred(), monthly=inferred(**BY_MONTH))
    context.test_yaml_config(yaml.dump(config))
    report = capsys.readouterr().out
    assert "trips (2 of 2): [{'year': 2020, 'month': 1}, {'year': 2020, 'month': 2}]" in report
    assert "with the columns: id, pickup" in report
    assert "s3cret" not in report
    with pytest.raises(ValueError, match="no datasource 'shop'"):
        context.get_datasource("shop")

    context.add_datasource(**config)
    later = gx.get_context()
    names = {name: each.get_asset_names() for name, each in later.get_datasource("shop").connectors.items()}
    assert names == {"whole": ["late", "trips", "zones"], "monthly": ["late", "trips"]}
    query = {"batch_filter_parameters": {"pickup": {"year": 2020, "month": 2}}}
    batch = later.get_batch(gx.BatchRequest("shop", "monthly", "trips", data_connector_query=query))
    assert list(batch.head()["id"]) == [2, 3]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (
            {"data_asset_name_prefix": "a_", "data_asset_name_suffix": "_z", "included_tables": ["trips"]},
            "a_trips_z",
        ),
        ({"include_schema_name": True, "excluded_tables": ["main.trips", "late"]}, "main.zones"),
        ({"introspection_directives": {"include_views": False, "system_tables": ["zones"]}}, "trips"),
        ({"introspection_directives": {"information_schemas": ["main"]}}, ""),
        (
            {
                "sampling_method": "_sample_using_a_list",
                "sampling_kwargs": {"column_name": "pickup", "value_list": ["2020-01-05"]},
            },
            "late trips",
        ),
    ],
)
def test_inferred_names(context, sqlite, options, names):
    source = context.add_datasource(**settings(taxis(sqlite), c=inferred(**options)))
    assert source.get_asset_names() == names.split()


def test_schemas(context, postgres):
    postgres.run(
        "CREATE SCHEMA raw",
        "CREATE TABLE raw.t (a INT)",
        "CREATE TABLE raw.u (a INT)",
        "CREATE TABLE t (b INT)",
    )
    system = {"ignore_information_schemas_and_system_tables": False}
    source = context.add_datasource(
        **settings(
            postgres.url,
            every=inferred(),
            raw=inferred(introspection_directives={"schema_name": "raw"}),
            system=inferred(introspection_directives=system, included_tables=["information_schema.views"]),
        )
    )
    names = {name: each.get_asset_names() for name, each in source.connectors.items()}
    assert names == {"every": ["raw.t", "t", "u"], "raw": ["t", "u"], "system": ["views"]}
    assert context.add_sql("short", postgres.url).get_asset_names() == ["raw.t", "raw.u", "t"]


def test_an_inapplicable_table_can_be_an_error(context, sqlite):
    config = settings(taxis(sqlite), c=inferred(skip_inapplicable_tables=False, **BY_MONTH))
    with pytest.raises(ConfigError, match=r"no column 'pickup' in zones.*Exclude zones"):
        context.add_datasource(**config)
    assert context.list_datasource_names() == []


def test_configured_and_runtime_assets(context, sqlite):
    assets = {"rides": {"table_name": "trips", "schema_name": "main", **BY_MONTH}, "zones": None}
    configured = {"class_name": "ConfiguredAssetSqlDataConnector", "assets": assets}
    runtime = {"class_name": "RuntimeDataConnector", "batch_identifiers": ["run"]}
    context.add_datasource(**settings(taxis(sqlite), configured=configured, runtime=runtime))
    later = gx.get_context()
    assert later.get_datasource("shop").get_asset_names() == ["rides", "zones"]
    first = later.get_batch(
        datasource_name="shop", data_asset_name="rides", data_connector_query={"index": 0}
    )
    assert first.identifiers == {"year": 2020, "month": 1}
    request = gx.RuntimeBatchRequest(
        datasource_name="shop",
        data_connector_name="runtime",
        data_asset_name="any",
        runtime_parameters={"query": "SELECT id FROM trips WHERE id < 3"},
        batch_identifiers={"run": "today"},
    )
    assert later.get_validator(batch_request=request).expect_table_row_count_to_equal(2).success


def test_credentials_in_parts_and_a_read_only_login(context, postgres):
    url = sa.make_url(taxis(postgres))
    login = f"reader_{url.database}"
    postgres.run(
        f"CREATE ROLE {login} LOGIN PASSWORD 'p@ss #1'",
        f"REVOKE TEMP ON DATABASE {url.database} FROM PUBLIC",
        f"GRANT SELECT ON trips TO {login}",
    )
    parts = {
        "drivername": "postgresql",
        **url.translate_connect_args(),
        "username": login,
        "password": "p@ss #1",
    }
    engine = {"credentials": parts, "create_temp_table": True, "pool_recycle": 77}
    context.add_datasource(**settings(None, engine, c=inferred(**BY_MONTH)))
    source = gx.get_context().get_datasource("shop")
    assert source.get_asset_names() == ["trips"]
    assert source.database.engine.pool._recycle == 77
    assert len(source.get_asset("trips").batches()[-1].head()) == 2


@pytest.mark.parametrize(
    ("connector", "message"),
    [
        ({"class_name": "MyConnector"}, "no data connector class 'MyConnector'"),
        (inferred(excluded_table=["t"]), "Did you mean 'excluded_tables'"),
        (inferred(introspection_directives={"include_view": True}), "Did you mean 'include_views'"),
        (inferred(splitter_method="split_on_year"), "needs column_name"),
        ({"class_name": "InferredAssetS3DataConnector"}, "needs the PandasExecutionEngine"),
    ],
)
def test_mistakes_are_named(context, connector, message):
    with pytest.raises(ConfigError, match=message):
        context.add_datasource(**settings("sqlite:///shop.db", c=connector))


def test_failures_show_no_password(context, postgres):
    wrong = postgres.url.replace("s3cret", "guess")
    with pytest.raises(SourceError, match="user name and password") as refused:
        context.test_yaml_config(yaml.dump(settings(wrong)))
    with pytest.raises(ConfigError, match="not valid at line 2") as invalid:
        context.test_yaml_config(f"name: shop\nconnection_string: {wrong}: [")
    assert "guess" not in f"{refused.value} {invalid.value}"


def test_dumped_yaml_may_hold_date_parts_and_tuples():
    dumped = yaml.dump({"date_parts": (DatePart.YEAR, DatePart.MONTH), "name": "x"})
    assert gx_config.from_yaml(dumped)["date_parts"] == ["year", "month"]
    with pytest.raises(ConfigError, match="not valid"):
        gx_config.from_yaml(yaml.dump({"name": range(2)}))
