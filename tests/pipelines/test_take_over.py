"""Datasets that real dlt has loaded, taken over by the same scripts. dlt going on is the oracle."""

import importlib
import json
import shutil
from contextlib import nullcontext
from decimal import Decimal

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sql_source
from sql_source.core.naming import keeping_dlt_names, snake_case
from sql_source.staging.stored_types import json_meaning
from tests.databases import Database

pytestmark = pytest.mark.filterwarnings("ignore")  # dlt's and its back ends' own

SCD2 = {"disposition": "merge", "strategy": "scd2"}
BACK_ENDS = ("sqlalchemy", "pyarrow", "pandas", "connectorx")
# Columns that a back end of dlt's cannot load.
EXCLUDED = {"pandas": ["doc", "tags"], "connectorx": ["tags"]}


@pytest.fixture
def dlt(project, monkeypatch):
    monkeypatch.setenv("DLT_DATA_DIR", str(project / "dlt_home"))
    monkeypatch.setenv("RUNTIME__LOG_LEVEL", "CRITICAL")
    monkeypatch.setenv("LOAD__WORKERS", "1")
    import dlt.sources.sql_database

    return dlt


class Copy:
    """A destination, read apart from both tools."""

    def __init__(self, place):
        self.place = place

    def pipeline(self, tool, **options):
        is_server = isinstance(self.place, Database)
        where = (
            tool.destinations.postgres(self.place.url) if is_server else tool.destinations.duckdb(self.place)
        )
        return tool.pipeline("shop", destination=where, dataset_name="data", progress=None, **options)

    def rows(self, query):
        if isinstance(self.place, Database):
            return self.place.rows(query)
        with duckdb.connect(self.place) as db:
            return db.execute(query).fetchall()

    def run(self, statement):
        (self.place.run if isinstance(self.place, Database) else self.rows)(statement)

    def held_open(self):
        """Opening a DuckDB file costs more than a query does."""
        return nullcontext() if isinstance(self.place, Database) else duckdb.connect(self.place)

    def columns(self):
        found = {}
        for table, *column in self.rows(
            "SELECT table_name, column_name, data_type, numeric_scale FROM information_schema.columns "
            "WHERE table_schema = 'data' ORDER BY ordinal_position"
        ):
            found.setdefault(table, []).append(tuple(column))
        return {table: columns for table, columns in found.items() if not table.startswith("_sql_source_")}

    def dump(self):
        """Every table and view but our own, with its columns and rows."""
        with self.held_open():
            return {
                table: (columns, sorted(map(_plain, self.rows(f"SELECT * FROM data.{table}")), key=repr))
                for table, columns in self.columns().items()
            }

    def values(self):
        """The user's tables, less the ids and times of loads, and with JSON and 32-bit floats by meaning."""
        found = {}
        for table, columns in self.columns().items():
            if not table.startswith("_dlt"):
                special = {"_dlt_valid_to": "_dlt_valid_to IS NULL", "weight": "round(weight::numeric, 3)"}
                names = [c for c, *_ in columns if c in special or not c.startswith("_dlt")]
                rows = self.rows(f"SELECT {', '.join(special.get(c, c) for c in names)} FROM data.{table}")
                found[table] = sorted((tuple(map(_parsed, _plain(row))) for row in rows), key=repr)
        return found


def _plain(row):
    return tuple(bytes(value) if isinstance(value, memoryview) else value for value in row)


def _parsed(value):
    return (
        json.dumps(json.loads(value), sort_keys=True)
        if str(value)[:1] in "{[" and isinstance(value, str)
        else value
    )


def sql_table(tool, db, name, cursor=None, *, table="orders", **options):
    make = tool.sql_table if tool is sql_source else tool.sources.sql_database.sql_table
    url = db.url.replace("postgresql://", "postgresql+psycopg2://")
    incremental = tool.sources.incremental(cursor) if cursor else None
    return make(url, table=table, incremental=incremental, **options).with_name(name)


def every_way(tool, db, kind):
    """dlt is slow, so each back end appends into one kind of destination, and merges into the other."""
    found = []

    def add(name, cursor=None, **options):
        found.append(sql_table(tool, db, name, cursor, **options))

    for place, backend in enumerate(BACK_ENDS, start=kind == "postgres"):
        read = {"backend": backend, "excluded_columns": EXCLUDED.get(backend)}
        if place % 2:
            add(backend, "updated", write_disposition="merge", **read)
        else:
            add(backend, "updated", **read)
            # dlt hashes no Arrow rows for scd2, so it is told the column that changes with a row.
            by_version = {} if backend == "sqlalchemy" else {"row_version_column_name": "etag"}
            add(f"{backend}_scd2", write_disposition=SCD2 | by_version, **read)
    add("upserted", "updated", write_disposition={"disposition": "merge", "strategy": "upsert"})
    add("größen", write_disposition="replace")
    add("keyless", "updated", table="order_view")
    return found


def add_orders(db, first, last, day):
    db.run(f"""
        INSERT INTO orders SELECT n, 'a' || n, n % 3, n + 0.5, n / 4.0, n + 0.1, 'ab', md5(n::text)::uuid,
            ('{{"b": ' || n || ', "a": [1.5, "é"]}}')::json, ARRAY[n, 2], 'AB', nullif(n % 2, 0), '{day}',
            '{day}'::timestamp + n * interval '1 minute'
        FROM generate_series({first}, {last}) n
    """)


def update_order(db, key, day):
    db.run(f"UPDATE orders SET total = total + 1, etag = etag || 'x', updated = '{day}' WHERE id = {key}")


@pytest.mark.parametrize("kind", ["duckdb", "postgres"])
def test_each_back_end_and_disposition_goes_on_as_it_would_have(
    kind, dlt, postgres, shared_postgres, request
):
    postgres.run(
        """CREATE TABLE orders (
            id int PRIMARY KEY, etag text, "ItemCount" smallint NOT NULL, total numeric(10, 2), rate numeric,
            weight real, code char(4), token uuid, doc json, tags int[], seal bytea, "größe" int,
            created timestamptz, updated timestamp)""",
        "CREATE VIEW order_view AS SELECT * FROM orders",
    )
    theirs = Copy("dlt.duckdb" if kind == "duckdb" else request.getfixturevalue("warehouse"))
    their_pipeline, their_tables = theirs.pipeline(dlt), every_way(dlt, postgres, kind)
    our_tables = every_way(sql_source, postgres, kind)
    add_orders(postgres, 1, 10, "2024-01-01")
    their_pipeline.run(their_tables)
    update_order(postgres, 9, "2024-02-01")
    postgres.run("DELETE FROM orders WHERE id <= 6")  # rows that only the copy has now
    their_pipeline.run(their_tables)
    theirs.run(
        "CREATE VIEW data.model AS SELECT id, total, doc, schema_name FROM data.keyless "
        "JOIN data._dlt_loads ON load_id = _dlt_load_id AND status = 0"
    )
    if kind == "duckdb":
        ours = Copy(shutil.copy("dlt.duckdb", "ours.duckdb"))
    else:
        name = theirs.place.engine.url.database
        shared_postgres.admin.run(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
        ours = Copy(shared_postgres.open(f"{name}_copy"))

    before, pipeline = ours.dump(), ours.pipeline(sql_source)
    plan = pipeline.run(our_tables, dry_run=True)
    assert {name: table.warnings for name, table in plan.tables.items() if table.warnings} == {}
    assert {name for name, table in plan.tables.items() if table.rows_loaded} == {"gr_en"}
    assert plan.tables["keyless"].notes[0] == (
        "Take-over from dlt, by append. The table has 11 rows: 0 to add, 0 to overwrite."
    )
    assert ours.dump() == before

    add_orders(postgres, 11, 12, "2024-03-01")
    update_order(postgres, 10, "2024-03-02")
    postgres.run("DELETE FROM orders WHERE id = 7")
    their_pipeline.run(their_tables)
    info = pipeline.run(our_tables)
    appended = "pandas" if kind == "duckdb" else "pyarrow"
    assert "2 to add, 1 to get a new version" in info.tables[f"{appended}_scd2"].notes[0]
    assert info.tables["upserted"].notes[1].endswith("differ from the table's in etag, total, updated.")
    with ours.held_open(), theirs.held_open():
        assert ours.values() == theirs.values()
        assert ours.columns() == theirs.columns()
    after = ours.dump()
    for table in (appended, "keyless", "_dlt_loads"):
        assert [row for row in before[table][1] if row not in after[table][1]] == []
    stable_ids = "SELECT id, _dlt_id FROM data.upserted WHERE id <= 10 ORDER BY id"
    assert ours.rows(stable_ids) == theirs.rows(stable_ids)
    assert ours.rows("SELECT max(load_id) FROM data._dlt_loads") == [(info.dlt_load_id,)]
    assert ours.rows("SELECT count(DISTINCT _dlt_id) FROM data.keyless") == [(14,)]

    again = pipeline.run(our_tables[-5:])
    assert {name for name, table in again.tables.items() if table.rows_loaded or table.warnings} == {"gr_en"}
    assert {table.state for table in pipeline.status().tables.values()} == {"ok"}

    # A value that dlt's type cannot hold widens the column, under the view.
    postgres.run("UPDATE orders SET rate = 0.123456789012, updated = '2024-04-01' WHERE id = 12")
    pipeline.run(sql_table(sql_source, postgres, "keyless", "updated", table="order_view"))
    assert ours.rows("SELECT min(rate) FROM data.keyless") == [(Decimal("0.123456789012"),)]
    assert ours.rows("SELECT count(*) FROM data.model") == [(15,)]
    if kind == "postgres":
        indexed = ours.rows("SELECT tablename FROM pg_indexes WHERE indexname ^@ '_sql_source_'")
        assert ("upserted",) in indexed


@pytest.fixture
def warehouse(shared_postgres):
    with shared_postgres.database() as database:
        yield database


@pytest.fixture
def orders(sqlite):
    sqlite.run("CREATE TABLE orders (id INTEGER PRIMARY KEY, email TEXT, updated TIMESTAMP)")
    sqlite.insert("orders", [(n, f"{n}@example.com", f"2024-01-0{n} 10:00:00.000000") for n in range(1, 7)])
    return sqlite


def test_what_cannot_be_taken_over_is_refused_before_any_table_changes(dlt, orders):
    def tables(tool):
        def table(name, step=None, cursor="updated", **options):
            resource = sql_table(tool, orders, name, cursor, **options)
            return resource.add_map(step) if step else resource

        open_until = {"active_record_timestamp": "9999-12-31"} if tool is dlt else {}
        return [
            table("good"),
            table("nested", lambda row: row | {"tags": [1, 2]}),
            table("flattened", lambda row: row | {"address": {"town": "Ely"}}),
            table("variant", lambda row: row | {"size": 1 if row["id"] < 3 else "large"}),
            table("open_until", cursor=None, write_disposition=SCD2 | open_until),
            table("history", cursor=None, write_disposition=SCD2 if tool is dlt else "merge"),
            table("repeated", write_disposition="merge"),
            table("shifted"),
            table("unfinished"),
        ]

    copy = Copy("shop.duckdb")
    copy.pipeline(dlt).run(tables(dlt))
    copy.run("""
        INSERT INTO data.repeated FROM data.repeated WHERE id = 1;
        UPDATE data.shifted SET updated = updated + INTERVAL 1 HOUR;
        UPDATE data.unfinished SET _dlt_load_id = '9999999999.1' WHERE id = 6
    """)
    orders.run("INSERT INTO orders VALUES (7, NULL, '2024-02-01 10:00:00')")
    before = copy.dump()
    for dry_run in (True, False):
        with pytest.raises(sql_source.ConfigError) as raised:
            copy.pipeline(sql_source).run(tables(sql_source), dry_run=dry_run)
        errors = {name: table.error for name, table in raised.value.info.tables.items() if table.error}
        causes = {
            "nested": "its lists into nested__tags",
            "flattened": "over the columns address__town",
            "variant": "another type into size__v_text",
            "open_until": "end at 9999-12-31",
            "history": "holds scd2 history",
            "repeated": "several rows for 1 value of the key (id)",
            "shifted": "6 rows from before dlt's last load match none in the table by id, updated",
            "unfinished": "dlt's load 9999999999.1",
        }
        assert errors.keys() == causes.keys()
        assert [errors[name] for name, cause in causes.items() if cause not in errors[name]] == []
        assert copy.dump() == before

    # The remedies that the messages name.
    copy.run("DROP TABLE data.nested__tags; UPDATE data.open_until SET _dlt_valid_to = NULL")
    named = {resource.name: resource for resource in tables(sql_source)}
    pipeline = copy.pipeline(sql_source)
    assert pipeline.run([named["open_until"]]).tables["open_until"].rows_loaded == 1
    pipeline.run([named[name] for name in ("nested", "flattened", "variant", "shifted")], refresh="drop_data")
    assert copy.rows("SELECT count(_dlt_id), max(size) FROM data.variant") == [(7, "large")]


def test_maps_checks_repairs_and_packages_on_adopted_tables(dlt, orders):
    calls = iter(range(10**6))

    def masked(row):
        return row | {"id": row["id"] + 1000, "email": None, "domain": "example.com"}

    def tables(tool):
        return [
            sql_table(tool, orders, "masked", "updated", write_disposition="merge").add_map(masked),
            sql_table(tool, orders, "counted", "updated").add_map(lambda row: row | {"call": next(calls)}),
            sql_table(tool, orders, "checked", "updated"),
            sql_table(tool, orders, "snapshots"),
            sql_table(tool, orders, "clear", "updated", write_disposition="merge"),
        ]

    copy = Copy("shop.duckdb")
    copy.pipeline(dlt).run(tables(dlt))
    orders.run("INSERT INTO orders VALUES (7, NULL, '2023-01-01 10:00:00')")  # dlt would never see it
    pipeline, resources = copy.pipeline(sql_source, load_columns=True), tables(sql_source)
    copy.run("UPDATE data.clear SET id = 0 WHERE id = 1")  # a row that only the copy has
    resources[4].add_map(lambda row: row | {"email": "*"})
    resources[2].expect_column_values_to_not_be_null("email")
    pipeline.extract(resources)
    info = pipeline.load()

    loaded = {name: (table.rows_loaded, table.rows_quarantined) for name, table in info.tables.items()}
    assert loaded == {
        "masked": (1, 0),
        "counted": (1, 0),
        "checked": (0, 1),
        "snapshots": (7, 0),
        "clear": (7, 0),
    }
    alerts = {name: [each.kind for each in table.alerts] for name, table in pipeline.status().tables.items()}
    assert (alerts["clear"], alerts["masked"]) == (["unmasked_rows"], [])
    assert "each run appends all of the source's rows again" in info.tables["snapshots"].warnings[0]
    assert copy.rows("SELECT id FROM data.masked WHERE _loaded_at NOTNULL") == [(1007,)]
    unchecked = sql_table(sql_source, orders, "checked", "updated")
    assert pipeline.replay_quarantine(unchecked).tables["checked"].rows_loaded == 1
    assert pipeline.reconcile(unchecked).in_sync
    assert copy.rows("SELECT count(*) FROM data.checked JOIN data._dlt_loads ON load_id = _dlt_load_id") == [
        (7,)
    ]

    # A stated disposition wins over dlt's.
    orders.run("DELETE FROM orders WHERE id = 1")
    merged = sql_table(
        sql_source, orders, "checked", "updated", write_disposition="merge", on_delete="remove"
    )
    assert pipeline.run(merged).tables["checked"].rows_deleted == 1


def test_rows_with_no_key_do_not_repeat_where_dlt_changed_their_values(dlt, postgres):
    postgres.run(
        "CREATE TABLE orders (id int, rate numeric, price money, updated timestamp)",
        "INSERT INTO orders SELECT n, n + 1e-12, n, '2024-01-01'::date + n / 3 FROM generate_series(1, 5) n",
    )
    copy = Copy("shop.duckdb")
    copy.pipeline(dlt).run(sql_table(dlt, postgres, "orders", "updated"))
    for key in (6, 7):
        postgres.run(f"INSERT INTO orders VALUES ({key}, 0, 0, '2024-01-02')")
        copy.pipeline(sql_source).run(sql_table(sql_source, postgres, "orders", "updated"))
        assert copy.rows("SELECT id FROM data.orders ORDER BY id") == [(n + 1,) for n in range(key)]


def test_a_row_hash_that_only_dlt_needed_goes_on_being_filled(dlt, orders):
    copy, by_hash = Copy("shop.duckdb"), SCD2 | {"row_version_column_name": "row_hash"}

    def run(tool):
        transform = importlib.import_module(f"{tool.__name__}.sources.helpers.transform")
        table = sql_table(tool, orders, "orders", backend="pyarrow", write_disposition=by_hash)
        return copy.pipeline(tool).run(table.add_map(transform.add_row_hash_to_table("row_hash")))

    run(dlt)
    for versions in (7, 8):
        orders.run(f"UPDATE orders SET email = '{versions}' WHERE id = 1")
        assert not run(sql_source).tables["orders"].warnings
        assert copy.rows("SELECT count(*), count(DISTINCT row_hash) FROM data.orders") == [
            (versions, versions)
        ]


def test_json_changes_only_where_its_value_does(dlt, sqlite):
    before = ['{"a": "b c"}', r'{"a": "\" ", "b": 1}', '{"a": 1.50, "b": "\\u00e9"}', '{"a": 1.0}', "[1, 2]"]
    after = [
        '{"a": "bc"}',
        r'{ "a":"\" ","b":1 }',
        '{"b": "é", "a": 1.5}',
        f'{{"a": 1.{"0" * 20}1}}',
        "[2, 1]",
    ]
    sqlite.run("CREATE TABLE orders (id INTEGER PRIMARY KEY, doc JSON)")
    sqlite.insert("orders", enumerate(before))
    copy = Copy("shop.duckdb")
    copy.pipeline(dlt).run(sql_table(dlt, sqlite, "orders", write_disposition=SCD2))
    sqlite.run("DELETE FROM orders")
    sqlite.insert("orders", enumerate(after))
    copy.pipeline(sql_source).run(sql_table(sql_source, sqlite, "orders"))
    assert copy.rows("SELECT id FROM data.orders WHERE _dlt_valid_to NOTNULL ORDER BY id") == [
        (0,),
        (3,),
        (4,),
    ]


def test_local_times_from_mysql_are_refused_until_they_have_their_zone(dlt, mysql):
    mysql.run(
        "CREATE TABLE orders (id INT PRIMARY KEY, paid BOOLEAN, doc JSON, updated TIMESTAMP NULL)",
        "INSERT INTO orders VALUES (1, true, '[1, 2]', '2024-01-01'), (2, false, NULL, '2024-01-02')",
    )
    ((offset,),) = mysql.rows("SELECT timestampdiff(MINUTE, utc_timestamp(), now())")
    assert offset, "the test server is not in UTC"
    copy = Copy("shop.duckdb")
    copy.pipeline(dlt).run(sql_table(dlt, mysql, "orders", "updated"))
    with pytest.raises(sql_source.ConfigError, match="dlt loaded updated in the source's local time"):
        copy.pipeline(sql_source).run(sql_table(sql_source, mysql, "orders", "updated"))

    in_utc = f"(updated - to_minutes({offset})) AT TIME ZONE 'UTC'"
    copy.run(f"ALTER TABLE data.orders ALTER updated TYPE timestamptz USING {in_utc}")
    info = copy.pipeline(sql_source).run(sql_table(sql_source, mysql, "orders", "updated")).tables["orders"]
    assert (info.rows_loaded, info.warnings) == (0, [])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("mysql", "only in DuckDB or PostgreSQL"), ("postgres", r"updated has the type .*\(3\)")],
)
def test_a_destination_that_may_change_values_is_refused(kind, cause, orders, request):
    db = request.getfixturevalue(kind)
    db.run(
        "CREATE TABLE orders (id int, updated timestamp(3), _dlt_id text NOT NULL)",
        "CREATE TABLE _dlt_version (schema_name text, version_hash text, inserted_at date, "
        + ("`schema` text)" if kind == "mysql" else "schema text)"),
        """INSERT INTO _dlt_version VALUES ('shop', 'hash', '2024-01-01', '{"tables": {"orders": {}}}')""",
    )
    dataset = db.engine.url.database if kind == "mysql" else "public"
    pipeline = sql_source.pipeline("shop", getattr(sql_source.destinations, kind)(db.url), dataset)
    with pytest.raises(sql_source.ConfigError, match=cause):
        pipeline.run(sql_table(sql_source, orders, "orders", "updated"), dry_run=True)


def test_files_that_dlt_wrote_are_refused_and_left_alone(dlt, project):
    def run(tool, **options):
        lake = tool.destinations.filesystem(str(project / "lake"))
        tool.pipeline("shop", destination=lake, dataset_name="data").run(
            [{"id": 1}], table_name="t", **options
        )

    run(dlt)
    before = sorted((project / "lake").rglob("*"))
    for options in ({}, {"dry_run": True}, {"refresh": "drop_data"}):
        with pytest.raises(sql_source.DestinationError, match=r"dlt wrote this dataset.*another dataset"):
            run(sql_source, **options)
    assert sorted((project / "lake").rglob("*")) == before


def test_long_names_are_those_that_dlt_gives_in_postgresql(dlt):
    from dlt.common.normalizers.naming.snake_case import NamingConvention

    names = ["AVeryLongName" * 5, "AVeryLongName" * 5 + "Too", "Größe", "名前", "plain"]
    theirs = list(map(NamingConvention(63).normalize_path, names))
    assert list(map(keeping_dlt_names(snake_case, theirs), names)) == theirs


TEXTS = st.text('aé😀 "\\\n\0', max_size=3)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(TEXTS, items, max_size=3),
    max_leaves=5,
)


@given(DOCUMENTS, DOCUMENTS)
def test_json_has_one_meaning_however_it_is_spelled(one, other):
    respelled = json.dumps(one, indent=1, sort_keys=True, ensure_ascii=False)
    assert json_meaning(json.dumps(one)) == json_meaning(respelled)
    is_same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (json_meaning(respelled) == json_meaning(json.dumps(other))) == is_same


def test_json_numbers_are_compared_exactly():
    assert json_meaning("[1.50, 100]") == json_meaning("[1.5,1e2]")
    assert json_meaning(f"1.{'0' * 40}1") != json_meaning("1.0")
