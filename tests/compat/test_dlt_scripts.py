"""The calls that dlt's manual teaches for SQL sources, with only the imports changed."""

import datetime as dt
import hashlib

import pendulum
import pytest
import sqlalchemy as sa

import sql_source as dlt
from sql_source import ConnectionStringCredentials, sql_database, sql_table


@pytest.fixture
def pipeline(mysql, project):
    mysql.run(
        "CREATE TABLE family (rfam_acc VARCHAR(7) PRIMARY KEY, rfam_id VARCHAR(40), updated TIMESTAMP)",
        "INSERT INTO family VALUES ('RF1', 'one', '2021-06-01'), ('RF2', 'two', '2023-06-01')",
        "CREATE TABLE clan (id INT)",
    )
    (project / ".dlt/secrets.toml").write_text(f'sources.sql_database.credentials = "{mysql.url}"')
    return dlt.pipeline(pipeline_name="rfam", destination="duckdb", dataset_name="rfam_data")


def family(pipeline, column="rfam_acc"):
    return sorted(pipeline.dataset().family.arrow()[column].to_pylist())


def test_a_whole_database_and_one_table(pipeline, mysql):
    assert list(pipeline.run(sql_database().parallelize(), write_disposition="replace").tables) == [
        "clan",
        "family",
    ]
    source = sql_database(ConnectionStringCredentials(mysql.url)).with_resources("family")
    assert list(pipeline.run(source, write_disposition="replace").tables) == ["family"]
    assert family(pipeline) == ["RF1", "RF2"]


def test_secrets_are_read_by_name(pipeline, mysql):
    assert dlt.secrets["sources.sql_database.credentials"] == mysql.url
    assert list(sql_database(dlt.secrets.value, dlt.config.value).resources) == ["clan", "family"]
    with pytest.raises(dlt.ConfigError, match="SOURCES__ABSENT"):
        dlt.secrets["sources.absent"]


def test_a_cursor_from_apply_hints(pipeline):
    source = sql_database().with_resources("family")
    start = pendulum.DateTime(2022, 1, 1, 0, 0, 0)
    source.family.apply_hints(incremental=dlt.sources.incremental("updated"), initial_value=start)
    pipeline.run(source, write_disposition="merge")
    assert family(pipeline) == ["RF2"]


@pytest.mark.parametrize("start", [dt.datetime(2022, 1, 1), pendulum.datetime(2022, 1, 1, 0, 0, 0)])
def test_extract_and_then_load(pipeline, start):
    table = sql_table(table="family", incremental=dlt.sources.incremental("updated", initial_value=start))
    assert pipeline.extract(table, write_disposition="merge").tables["family"].status == "extracted"
    pipeline.load()
    assert family(pipeline) == ["RF2"]


def test_the_table_may_come_from_configuration(pipeline, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__TABLE", "family")
    assert pipeline.run(sql_table().parallelize()).tables["family"].rows_loaded == 2


def test_maps_in_a_pipeline_with_no_arguments(pipeline):
    def pseudonymise(row):
        row["rfam_acc"] = hashlib.sha256(row["rfam_acc"].encode()).hexdigest()
        return row

    def remove(row):
        del row["rfam_id"]
        return row

    unnamed = dlt.pipeline()
    unnamed.run(sql_database().family.add_map(pseudonymise).add_map(remove), write_disposition="replace")
    assert family(unnamed) == sorted(hashlib.sha256(key).hexdigest() for key in (b"RF1", b"RF2"))
    assert unnamed.dataset().family.arrow().column_names == ["rfam_acc", "updated"]


def test_deferred_reflection_with_a_table_adapter(pipeline, mysql):
    connections = []
    sa.event.listen(mysql.engine, "connect", lambda *_: connections.append(1))
    source = sql_database(
        mysql.engine,
        table_names=["family"],
        chunk_size=1,
        detect_precision_hints=True,
        defer_table_reflect=True,
        table_adapter_callback=lambda table: table._columns.remove(table.columns["updated"]),
    )
    assert not connections
    pipeline.run(source)
    assert pipeline.dataset().family.arrow().column_names == ["rfam_acc", "rfam_id"]
