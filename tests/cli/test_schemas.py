"""A source that reads several schemas, from a script and from each command."""

import json
import runpy
from pathlib import Path

import pytest
import sqlalchemy as sa

from sql_source import ConfigError, get_context, incremental, pipeline, sql_database, sql_table
from sql_source.cli.script import SCRIPT

ALL = ["hr__orders", "hr__staff", "sales__orders"]


@pytest.fixture
def firm(postgres):
    postgres.run(
        "CREATE SCHEMA sales; CREATE SCHEMA hr; CREATE SCHEMA unused",
        "CREATE TABLE sales.orders (id INT PRIMARY KEY, note TEXT, updated_at TIMESTAMP)",
        "CREATE TABLE hr.orders (id INT PRIMARY KEY, note TEXT)",
        "CREATE TABLE hr.staff (id INT PRIMARY KEY)",
        "INSERT INTO sales.orders VALUES (1, 'a', '2024-01-01'), (2, 'b', '2024-01-02')",
        "INSERT INTO hr.orders VALUES (7, NULL); INSERT INTO hr.staff VALUES (9)",
    )
    return postgres


def loaded(info):
    return {name: table.rows_loaded for name, table in info.tables.items()}


def test_every_table_is_named_with_its_schema(firm):
    firm.run(
        "CREATE TABLE log (n INT) PARTITION BY LIST (n); CREATE TABLE hr.log_1 PARTITION OF log DEFAULT",
        "INSERT INTO log VALUES (1)",
    )
    source = sql_database(firm.url, schema="*")
    source["sales.orders"].apply_hints(incremental=incremental("updated_at"))
    assert source.staff is source.hr__staff
    with pytest.raises(ConfigError, match=r"hr__orders.*sales__orders"):
        source["orders"]
    copy = pipeline("firm")
    assert loaded(copy.run(source)) == {"hr__orders": 1, "hr__staff": 1, "public__log": 1, "sales__orders": 2}
    assert copy.dataset().hr__orders.fetchall() == [(7, None)]
    assert loaded(copy.run(sql_database(firm.url, ["sales"]).sales__orders.apply_hints("x"))) == {"x": 2}


def test_tables_are_chosen_by_any_of_their_names(firm):
    def chosen(*names, **options):
        return list(sql_database(firm.url, ["hr", "sales"], table_names=names, **options).resources)

    assert chosen("hr.orders", "STAFF", "sales__orders") == ALL
    assert chosen("hr.orders", "hr__staff", "sales.orders", defer_table_reflect=True) == ALL
    with pytest.raises(ConfigError, match=r"Say which you mean: hr\.orders, sales\.orders"):
        chosen("orders")
    with pytest.raises(ConfigError, match="Did you mean 'hr__staff'"):
        chosen("hr.staf")
    with pytest.raises(ConfigError, match=r"as schema\.table"):
        chosen("staff", defer_table_reflect=True)
    with pytest.raises(ConfigError, match="no schema 'sale'"):
        sql_database(firm.url, ["hr", "sale"])
    with pytest.raises(ConfigError, match="a list of names"):
        sql_database(firm.url, [])
    with pytest.raises(ConfigError, match="one schema"):
        sql_table(firm.url, "staff", "*")


def test_settings_and_suites_of_a_bare_name_hold_in_every_schema(firm, project, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__SCHEMA", "hr,sales")
    (project / ".dlt/config.toml").write_text(
        '[sources.sql_database]\norders.excluded_columns = ["note"]\nsales__orders.incremental = "updated_at"'
    )
    check = {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "id"}}
    Path("orders.json").write_text(json.dumps({"expectations": [check]}))
    copy = pipeline("firm")
    tables = copy.run(sql_database(firm.url).add_suites(".")).tables
    assert [(tables[name].disposition, len(tables[name].validation.results)) for name in ALL] == [
        ("replace", 1),
        ("replace", 0),
        ("merge", 1),
    ]
    assert copy.dataset().hr__orders.arrow().column_names == ["id"]
    assert copy.dataset().sales__orders.arrow().column_names == ["id", "updated_at"]


def test_a_loaded_table_keeps_its_name_and_a_dropped_schema_is_missed(firm):
    copy = pipeline("firm")
    copy.run(sql_database(firm.url, "sales"))
    assert list(copy.run(sql_database(firm.url, "*")).tables) == ["hr__orders", "hr__staff", "orders"]
    firm.run("DROP SCHEMA hr CASCADE")
    copy.run(sql_database(firm.url, "*"))
    states = {name: table.state == "ok" for name, table in copy.status().tables.items()}
    assert states == {"hr__orders": False, "hr__staff": False, "orders": True}


def test_one_slot_serves_tables_of_one_name_in_two_schemas(logging_postgres):
    db = logging_postgres
    db.run(*(f"CREATE SCHEMA {name}; CREATE TABLE {name}.t (id INT PRIMARY KEY)" for name in "ab"))
    copy, source = pipeline("firm"), sql_database(db.url, "*", changes="log")
    copy.run(source)
    db.run("INSERT INTO b.t VALUES (1)")
    assert loaded(copy.run(source)) == {"a__t": 0, "b__t": 1}
    assert db.rows("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()") == [(1,)]


def test_a_mysql_schema_is_a_database(mysql, shared_mysql):
    with shared_mysql.database() as other:
        names = [sa.make_url(each.url).database for each in (mysql, other)]
        mysql.run("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (1)")
        other.run("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (2), (3)")
        assert list(loaded(pipeline("two").run(sql_database(mysql.url, names))).values()) == [1, 2]
        found = {name.partition("__")[0] for name in sql_database(mysql.url, "*").resources}
    assert found >= set(names)
    assert not found & {"mysql", "sys", "performance_schema", "information_schema"}


def test_load_takes_the_flag_twice_and_its_tables_can_be_repaired(cli, firm):
    assert "other schemas: hr, sales" in cli("load", firm.url, "--pipeline", "none", code=2).err
    firm.run("CREATE TABLE orders (id INT PRIMARY KEY)")
    argv = ["--schema", "sales", "--schema", "hr", "--schema", "public", "--incremental", "sales.orders=id"]
    tables = cli("load", firm.url, "--pipeline", "firm", *argv, "--json").json["tables"]
    assert sorted(tables) == sorted([*ALL, "public__orders"])
    assert tables["sales__orders"]["disposition"] == "merge"
    firm.run("INSERT INTO hr.orders VALUES (8, 'new')")
    cli("pipeline", "firm", "reconcile", "--source", firm.url, "--repair")
    assert pipeline("firm").dataset().hr__orders.arrow().num_rows == 2
    assert (
        "3 of 3 tables can be read" in cli("check", "--source", firm.url, *argv[:4], "--pipeline", "firm").out
    )


def test_init_finds_the_schemas_that_have_tables(cli, firm):
    ran = cli("init", "--source", firm.url, "--name", "firm", "--no-docs", "--json")
    assert list(ran.json["tables"]) == ALL
    assert ran.json["tables"]["sales__orders"]["cursor"] == "updated_at"
    tables = runpy.run_path(SCRIPT)["load"]().tables
    assert list(tables) == ALL
    assert all(table.disposition == "merge" and table.validation.results for table in tables.values())
    assert "hr.orders" in get_context().get_datasource("firm").get_asset_names()
    assert r"table = \"hr.orders\"" in Path("notebooks/create_expectations.ipynb").read_text()


def test_a_package_keeps_the_schema_in_its_table_s_name(firm):
    copy = pipeline("firm")
    copy.extract(sql_database(firm.url, ["hr", "sales"]))
    assert sorted(copy.load().tables) == ALL


def test_a_masked_table_that_moves_to_another_schema_does_not_load_in_the_clear(firm):
    def source():
        made = sql_database(firm.url, "*")
        made.sales__orders.add_map(lambda row: row | {"note": "*"})
        return made

    copy = pipeline("firm")
    copy.run(source())
    firm.run("ALTER TABLE sales.orders SET SCHEMA unused")
    with pytest.raises(ConfigError, match=r"unused__orders: This table is new, and sales\.orders has left"):
        copy.run(source())
    assert "unused__orders" not in copy.dataset().tables


@pytest.mark.parametrize("command", [["drop", "--yes"], ["purge", "--yes"], ["reconcile"]])
def test_a_command_refuses_a_name_that_two_schemas_have(cli, firm, command):
    pipeline("firm").run(sql_database(firm.url, schema="*"))
    refusal = cli("pipeline", "firm", *command, "orders", code=2).err
    assert "Say which you mean: hr__orders, sales__orders." in refusal
    assert sorted(pipeline("firm").status().tables) == ALL


def test_profile_reads_the_schemas_that_the_script_does(cli, firm):
    cli("init", "--source", firm.url, "--no-profile", "--no-docs")
    cli("profile", "staff", "--save")
    assert Path("expectations/hr__staff.json").exists()
