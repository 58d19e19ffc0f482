"""What users add to a loaded table outlives changes of type, and replaces."""

import datetime as dt
import uuid
from decimal import Decimal

import pytest

import sql_source as dlt
from tests.destinations.targets import TOTALS, only

everywhere = only("duckdb", "postgres", "mysql", "sqlite", "stranger")
dispositions = pytest.mark.parametrize("disposition", ["merge", "replace"])


def load(target, disposition, *rows):
    target.run(list(rows), table_name="orders", write_disposition=disposition, primary_key="id")


def add_index(target, columns):
    target.sql(f"CREATE UNIQUE INDEX mine ON {{orders}} ({columns})")


@everywhere
@dispositions
def test_an_index_outlives_a_change_of_type(target, disposition):
    load(target, disposition, {"id": 1, "total": 10}, {"id": 2, "total": 20})
    add_index(target, "total")
    load(target, disposition, {"id": 1, "total": 10}, {"id": 2, "total": 2.5, "note": "x"})
    assert target.rows(TOTALS) == [(1, 10), (2, 2.5)]
    with pytest.raises(dlt.DestinationError, match=r"(?i)unique|duplicate"):
        target.sql("INSERT INTO {orders} (id, total) VALUES (3, 2.5)")


@only("duckdb", "postgres", "mysql", "sqlite")
@dispositions
def test_a_view_outlives_a_change_of_type(target, disposition):
    load(target, disposition, {"id": 1, "total": 10})
    target.sql("CREATE VIEW {other} AS SELECT id, total FROM {orders}")
    load(target, disposition, {"id": 1, "total": 10}, {"id": "b", "total": 2.5})
    assert target.sql("SELECT * FROM other ORDER BY id") == [("1", 10), ("b", 2.5)]


@only("duckdb", "postgres", "mysql", "sqlite")
def test_a_replace_drops_a_column_unless_an_index_would_go_with_it(target):
    load(target, "replace", {"id": 1, "total": 10, "n": 1})
    add_index(target, "id, total")
    load(target, "replace", {"id": 2, "total": 20})
    with pytest.raises(dlt.DestinationError, match=r"would lose .*index.* pipeline\.drop"):
        load(target, "replace", {"id": 3})
    assert target.rows("FROM orders") == [(2, 20)]


@everywhere
def test_a_replace_keeps_the_constraints_of_someone_elses_table(target):
    target.run([{"n": 1}], table_name="other")
    target.sql("CREATE TABLE {orders} (id BIGINT PRIMARY KEY, total BIGINT NOT NULL CHECK (total > 0))")
    for total in (10, 2.5):
        load(target, "replace", {"id": 1, "total": total})
        assert target.rows(TOTALS) == [(1, total)]
        for bad in ("(1, 1)", "(2, NULL)", "(2, -1)"):
            with pytest.raises(dlt.DestinationError, match=r"(?i)constraint|duplicate|null"):
                target.sql(f"INSERT INTO {{orders}} VALUES {bad}")


@only("postgres", "mysql")
def test_a_column_that_was_narrowed_by_hand_changes_no_value(target):
    def narrow(column, type_):
        clause = f"MODIFY {column}" if target.kind == "mysql" else f"ALTER {column} TYPE"
        target.sql(f"ALTER TABLE {{orders}} {clause} {type_}")

    row = {"id": 1, "code": "abc", "seen": dt.datetime(2024, 1, 1, microsecond=600_000)}
    load(target, "merge", row)
    narrow("code", "VARCHAR(3)")
    with pytest.raises(dlt.DestinationError, match="text of over 3 characters"):
        load(target, "merge", row | {"code": "abc  "})
    narrow("seen", "DATETIME" if target.kind == "mysql" else "TIMESTAMP(0)")
    with pytest.raises(dlt.DestinationError, match="may change the values"):
        load(target, "merge", row)
    load(target, "replace", row)
    assert target.rows("FROM orders") == [tuple(row.values())]


@only("postgres", "mysql", "sqlite")
@dispositions
def test_columns_that_a_user_added_stay(target, disposition):
    load(target, disposition, {"id": 1, "total": 10})
    kind = "STORED" if target.kind == "postgres" else "VIRTUAL"
    target.sql(
        "ALTER TABLE {orders} ADD seen BIGINT",
        f"ALTER TABLE {{orders}} ADD twice BIGINT GENERATED ALWAYS AS (id * 2) {kind}",
    )
    load(target, disposition, {"id": 1, "total": 2.5})
    assert target.sql("SELECT total, seen, twice FROM orders") == [(2.5, None, 2)]


@only("duckdb", "postgres", "mysql")
@dispositions
def test_comments_and_defaults_stay(target, disposition):
    load(target, disposition, {"id": 1, "total": 10})
    if target.kind == "mysql":
        target.sql(r"ALTER TABLE {orders} COMMENT 'all', MODIFY total BIGINT DEFAULT 7 COMMENT 'it''s\n'")
        comments = f"""
            SELECT table_comment, column_comment FROM information_schema.tables
            JOIN information_schema.columns USING (table_schema, table_name)
            WHERE table_schema = '{target.dataset}' AND table_name = 'orders' AND column_name = 'total'"""
    else:
        target.sql(
            "COMMENT ON TABLE {orders} IS 'all'",
            "COMMENT ON COLUMN {orders}.total IS 'it''s\n'",
            "ALTER TABLE {orders} ALTER total SET DEFAULT 7",
        )
        comments = "SELECT obj_description('orders'::regclass), col_description('orders'::regclass, 2)"
    if target.kind == "duckdb":
        comments = """
            SELECT t.comment, c.comment FROM duckdb_tables() t JOIN duckdb_columns() c USING (table_oid)
            WHERE t.table_name = 'orders' AND column_name = 'total'"""
    for total in (11, 2.5):
        load(target, disposition, {"id": 1, "total": total})
        assert target.sql(comments) == [("all", "it's\n")]
    target.sql("INSERT INTO {orders} (id) VALUES (2)")
    assert target.rows(TOTALS) == [(1, 2.5), (2, 7)]


@only("sqlite")
def test_sqlite_keeps_a_trigger(target):
    load(target, "merge", {"id": 1, "total": 10})
    target.sql(
        "CREATE TABLE other (id INTEGER)",
        "CREATE TRIGGER noted AFTER INSERT ON orders WHEN new.id > 1 "
        "BEGIN INSERT INTO other VALUES (new.id); END",
    )
    load(target, "merge", {"id": 2, "total": 2.5})
    assert target.sql("SELECT id FROM other") == [(2,)]


@only("postgres", "sqlite")
@pytest.mark.parametrize(
    ("event", "disposition"), [("INSERT", "merge"), ("DELETE", "merge"), ("DELETE", "replace")]
)
def test_a_trigger_that_skips_a_write_fails_the_load(target, event, disposition):
    load(target, disposition, {"id": 1, "total": 10}, {"id": 2, "total": 20})
    row, skip = "new" if event == "INSERT" else "old", "BEGIN SELECT RAISE(IGNORE); END"
    if target.kind == "postgres":
        target.sql("CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
        skip = "EXECUTE FUNCTION f()"
    target.sql(f"CREATE TRIGGER t BEFORE {event} ON {{orders}} FOR EACH ROW WHEN ({row}.total = 11) {skip}")
    load(target, disposition, {"id": 1, "total": 12 if event == "INSERT" else 11}, {"id": 2, "total": 21})
    before = target.rows(TOTALS)
    with pytest.raises(dlt.DestinationError, match="Drop its trigger"):
        load(target, disposition, {"id": 1, "total": 13}, {"id": 2, "total": 11})
    assert target.rows(TOTALS) == before


@only("duckdb")
def test_duckdb_keeps_an_index_where_the_file_is_named_like_the_dataset(target):
    pipeline = dlt.pipeline("out", dataset_name="out", progress=None)
    pipeline.run([{"a (b": 1}], table_name="t", write_disposition="replace")
    with pipeline.sql_client() as client:
        client.execute_sql("CREATE INDEX mine ON t (a_b)")
    pipeline.run([{"a (b": "x"}], table_name="t", write_disposition="replace")
    assert pipeline.dataset()("SELECT index_name, a_b FROM duckdb_indexes(), t").fetchall() == [("mine", "x")]


@only("duckdb")
def test_duckdb_keeps_a_column_with_a_default_but_not_the_compression_of_an_old_type(target):
    load(target, "replace", {"id": 1})
    columns = "id BIGINT, total VARCHAR USING COMPRESSION fsst, seen INT DEFAULT 7, twice AS (2 * id)"
    target.sql(f"CREATE OR REPLACE TABLE {{orders}} ({columns})")
    for total in (2, 3):
        load(target, "replace", {"id": 1, "total": total})
        assert target.rows("FROM orders") == [(1, total, 7, 2)]


@only("duckdb", "duckdb_engine", "stranger")
def test_a_merge_under_a_collation_changes_only_its_own_key(target):
    load(target, "merge", {"id": "x", "total": 0})
    collation = "nocase"
    if target.kind == "stranger":
        collation = "loose"
        target.sql(
            "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
        )
    target.sql(
        "DROP TABLE {orders}",
        f"CREATE TABLE {{orders}} (id VARCHAR COLLATE {collation}, total BIGINT)",
        "INSERT INTO {orders} VALUES ('Ab', 1), ('aB', 2)",
    )
    load(target, "merge", {"id": "Ab", "total": 3})
    load(target, "merge", {"id": "AB", "total": 2})
    assert sorted(target.rows(TOTALS)) == [("AB", 2), ("Ab", 3), ("aB", 2)]


@pytest.fixture
def reader(postgres):
    name = f"reader_{uuid.uuid4().hex[:8]}"
    postgres.run(f"CREATE ROLE {name}")
    yield name
    postgres.run(f"DROP OWNED BY {name} CASCADE", f"DROP ROLE {name}")


def copy(postgres, disposition):
    table = dlt.sql_table(postgres.url, table="t", write_disposition=disposition)
    dlt.pipeline("p", dlt.destinations.postgres(postgres.url), "d", progress=None).run(table)


@dispositions
@pytest.mark.parametrize("wider", ["bigint", "text"])
def test_postgres_keeps_security_and_all_that_is_built_on_a_column(postgres, reader, disposition, wider):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    copy(postgres, disposition)
    postgres.run(
        f"GRANT USAGE ON SCHEMA d TO {reader}; GRANT SELECT ON d.t TO {reader}",
        "ALTER TABLE d.t ENABLE ROW LEVEL SECURITY",
        f"CREATE POLICY mine ON d.t FOR SELECT TO {reader} USING (n::text != '2')",
        "COMMENT ON POLICY mine ON d.t IS '100% :mine'",
        "CREATE VIEW d.v WITH (security_barrier) AS SELECT id, n FROM d.t WHERE n::text NOT LIKE '%:x'",
        f"CREATE VIEW w AS SELECT v.n FROM d.v JOIN d.t USING (id); ALTER VIEW w OWNER TO {reader}",
        f"GRANT SELECT (n) ON d.v TO {reader}; COMMENT ON VIEW d.v IS 'v'; COMMENT ON COLUMN d.v.n IS 'n'",
        "CREATE RULE nothing AS ON DELETE TO d.v DO INSTEAD NOTHING",
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN new; END'",
        "CREATE TRIGGER changed BEFORE UPDATE OF n ON d.t FOR EACH ROW EXECUTE FUNCTION f()",
        "ALTER TABLE d.t DISABLE TRIGGER changed",
        "CREATE PUBLICATION one FOR TABLE d.t",
        "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC",
    )
    facts = [
        "SELECT 'd.t'::regclass::oid",
        """SELECT relname, relowner, coalesce(relacl, acldefault('r', relowner))::text, reloptions,
            obj_description(oid, 'pg_class'), col_description(oid, 2),
            (SELECT max(attacl::text) FROM pg_attribute WHERE attrelid = oid)
        FROM pg_class WHERE relname IN ('v', 'w') ORDER BY 1""",
        "SELECT polname, polcmd, polroles::text, obj_description(oid, 'pg_policy') FROM pg_policy",
        "SELECT tgname, tgenabled FROM pg_trigger",
        "SELECT definition FROM pg_rules WHERE schemaname = 'd'",
        "SELECT tablename FROM pg_publication_tables",
    ]
    before = list(map(postgres.rows, facts))
    postgres.run(f"ALTER TABLE t ALTER n TYPE {wider}", "INSERT INTO t VALUES (3, '5000000000')")
    copy(postgres, disposition)
    assert list(map(postgres.rows, facts)) == before
    assert postgres.rows("SELECT max(n)::text FROM d.v") == [("5000000000",)]
    assert postgres.rows(f"SET ROLE {reader}; SELECT id FROM d.t ORDER BY 1") == [(1,), (3,)]


@dispositions
def test_values_alone_change_no_type_in_postgres(postgres, disposition):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, n numeric)", "INSERT INTO t VALUES (1, 1)")
    copy(postgres, disposition)
    postgres.run("CREATE MATERIALIZED VIEW m AS SELECT sum(n) FROM d.t", "INSERT INTO t VALUES (2, 1.25)")
    copy(postgres, disposition)
    postgres.run("REFRESH MATERIALIZED VIEW m")
    assert postgres.rows("SELECT * FROM m") == [(Decimal("2.25"),)]
    dataset = dlt.pipeline("p", dlt.destinations.postgres(postgres.url), "d").dataset()
    assert dataset("SELECT n::VARCHAR FROM t ORDER BY id").fetchall() == [("1.00",), ("1.25",)]


def test_a_decimal_with_a_fixed_scale_is_freed_of_it(postgres):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, n numeric)", "INSERT INTO t VALUES (1, 1)")
    copy(postgres, "merge")
    postgres.run("ALTER TABLE d.t ALTER n TYPE numeric(38, 0)", "INSERT INTO t VALUES (2, 1.25)")
    copy(postgres, "merge")
    assert postgres.rows("SELECT sum(n) FROM d.t") == [(Decimal("2.25"),)]


def test_postgres_refuses_to_lose_a_materialized_view(postgres):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1)")
    copy(postgres, "replace")
    postgres.run("CREATE MATERIALIZED VIEW m AS SELECT n FROM d.t", "ALTER TABLE t ALTER n TYPE bigint")
    with pytest.raises(
        dlt.DestinationError, match=r"change t\.n to BIGINT.* materialized view m .* Drop what"
    ):
        copy(postgres, "replace")
    assert postgres.rows("SELECT * FROM d.t, m") == [(1, 1, 1)]
