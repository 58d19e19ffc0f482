import json
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

import sql_source
from sql_source import CheckFailed, ConfigError, DestinationError, sql_database, sql_table
from tests.pipelines.copies import copied, ids, load, pipeline, query, table

SCD2 = {"disposition": "merge", "strategy": "scd2"}


def simple(db, name="t", rows="(1, 1, 10), (2, 1, 20)"):
    db.run(
        f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, n INTEGER, v INTEGER)",
        f"INSERT INTO {name} VALUES {rows}",
    )


def columns(name="t"):
    return {row[0]: row[1] for row in query(f"DESCRIBE {name}")}


@pytest.mark.parametrize(
    ("disposition", "expected"),
    [
        (None, [(1, 11)]),
        ("replace", [(1, 11)]),
        ("merge", [(1, 11), (2, 20)]),
        ("append", [(1, 10), (1, 11), (2, 20)]),
    ],
)
def test_dispositions(db, disposition, expected):
    simple(db)
    load(table(db), write_disposition=disposition)
    db.run("DELETE FROM t WHERE id = 2", "UPDATE t SET v = 11")
    load(table(db), write_disposition=disposition)
    assert copied("id, v") == expected
    assert list(columns()) == ["id", "n", "v"]


def test_a_merge_needs_a_key(sqlite):
    sqlite.run("CREATE TABLE t (n INTEGER)")
    with pytest.raises(ConfigError, match="no primary key"):
        load(table(sqlite), write_disposition="merge")


def test_a_table_of_the_users_is_not_replaced_unasked(sqlite):
    simple(sqlite)
    with duckdb.connect("copy.duckdb") as db:
        db.execute("CREATE SCHEMA data; CREATE TABLE data.t AS SELECT 99 AS id")
    with pytest.raises(ConfigError, match="did not create"):
        load(table(sqlite))
    assert ids() == [99]
    load(table(sqlite), write_disposition="replace")
    assert load(table(sqlite)).rows_loaded == 2


def test_the_highest_cursor_wins_and_null_matches_null(db):
    db.run("CREATE TABLE t (a INTEGER, b INTEGER, n INTEGER)")
    db.insert("t", [(1, None, 2), (1, None, 3), (1, None, 1), (1, 1, None), (1, 1, 1)])
    load(table(db, "n", key=["a", "b"]))
    db.insert("t", [(1, None, 4)])
    assert load(table(db, "n", key=["a", "b"])).rows_loaded == 1
    assert copied() == [(1, 1, 1), (1, None, 4)]


@pytest.mark.parametrize("audit_rows", [None, 3])
def test_a_null_cursor_wins_only_as_the_only_row_of_its_key(sqlite, audit_rows):
    sqlite.run("CREATE TABLE t (id INTEGER, n INTEGER, v INTEGER)")
    sqlite.insert("t", [(1, 1, 1), (2, 2, -2), (3, 3, 3), (4, 4, 4), (4, None, 0), (5, 900_000, 5)])
    resource = table(sqlite, "n", key="id").apply_hints(audit_rows=audit_rows)
    load(resource.expect_column_values_to_be_between("v", 0, on_fail="quarantine"))
    sqlite.run("UPDATE t SET n = NULL, v = 9 WHERE id < 3")
    for _ in range(2):  # the second slice has the key with two rows
        load(resource)
        assert (copied("v"), ids("t__quarantine")) == ([(3,), (4,), (5,), (9,), (9,)], [])


def test_a_named_key_that_an_index_kept_unique_must_stay_so(db):
    db.run("CREATE TABLE t (id INTEGER NOT NULL, n INTEGER)", "CREATE UNIQUE INDEX u ON t (id)")
    db.insert("t", [(1, 1), (2, 2)])
    resource = table(db, "n", key="id")
    load(resource)
    db.run("DROP INDEX u ON t" if db.kind == "mysql" else "DROP INDEX u")
    load(resource)
    db.insert("t", [(1, 3)])
    for attempt in (pipeline().run, pipeline().reconcile):
        with pytest.raises(CheckFailed, match="a row would be lost"):
            attempt(resource)
    load(resource, refresh="drop_data")
    assert copied() == [(1, 3), (2, 2)]


def test_an_index_that_lets_a_key_repeat_leaves_its_rows_versions(db):
    db.run("CREATE TABLE t (id INTEGER NOT NULL, n INTEGER NOT NULL, UNIQUE (id, n))")
    db.insert("t", [(1, 1), (1, 2)])
    if db.kind != "mysql":
        db.run("CREATE UNIQUE INDEX a ON t (id) WHERE n > 1", "CREATE UNIQUE INDEX b ON t (id, (n + 1))")
    if db.kind == "postgres":  # it stays, as an invalid index
        db.run("CREATE TABLE u AS TABLE t", "ALTER TABLE u ALTER id SET NOT NULL")
        with pytest.raises(Exception, match="could not create unique index"):
            db.run("CREATE UNIQUE INDEX CONCURRENTLY c ON u (id)")
    for name in ["t", "u"] if db.kind == "postgres" else ["t"]:
        load(table(db, "n", name, key="id"))
        assert copied(name=name) == [(1, 2)]


def test_a_tie_between_versions_is_reported(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER, v INTEGER)", "INSERT INTO t VALUES (1, 1), (1, 2)")
    assert "The last one read is kept" in load(table(sqlite, key="id"), write_disposition="merge").warnings[0]
    assert copied() == [(1, 2)]


def test_changes_that_equality_overlooks_arrive(postgres):
    postgres.run("CREATE TABLE t (id INT PRIMARY KEY, i INTERVAL, f FLOAT8)")
    postgres.run("INSERT INTO t VALUES (1, '30 days', 1), (2, '1 day', 0), (3, NULL, 'NaN')")
    load(table(postgres, "id"))
    postgres.run("UPDATE t SET i = '1 month' WHERE id = 1", "UPDATE t SET f = '-0' WHERE id = 2")
    assert load(table(postgres, "id")).rows_loaded == 2


def test_changes_that_equality_overlooks_arrive_in_arrays(postgres):
    changes = [
        ("INTERVAL[]", "{1 mon}", "{30 days}"),
        ("INTERVAL[]", "{{NULL,1 day}}", "{{NULL,24:00}}"),
        ("FLOAT4[]", "{NaN,NULL,0}", "{NaN,NULL,-0}"),
        ("FLOAT8[]", "{{-0,1,0,1}}", "{{0,1,-0,1}}"),  # DuckDB 1.x stores a run of zeros with one sign
    ]
    columns = ", ".join(f"c{n} {type_} DEFAULT '{old}'" for n, (type_, old, _) in enumerate(changes))
    postgres.run(f"CREATE TABLE t (id INT PRIMARY KEY, {columns})")
    postgres.run("INSERT INTO t SELECT generate_series(0, 4)")
    load(table(postgres, "id"))
    postgres.run(*(f"UPDATE t SET c{n} = '{new}' WHERE id = {n}" for n, (*_, new) in enumerate(changes)))
    assert [load(table(postgres, "id")).rows_loaded for _ in range(2)] == [4, 0]


def test_a_large_array_of_floats_is_compared_by_its_digest(monkeypatch):
    monkeypatch.setattr("sql_source.workspace.large_values.VECTOR_BYTES", 100_000)

    def rows(zero):
        return pa.table({"id": [1], "v": [[zero, *[1.0] * 50_000]]})

    options = {"table_name": "t", "write_disposition": "merge", "primary_key": "id"}
    assert [load(rows(zero), **options).rows_loaded for zero in (0.0, 0.0, -0.0)] == [1, 0, 1]


def test_names_are_kept_apart_and_stay_the_same(postgres):
    postgres.run(
        'CREATE TABLE t (id INT PRIMARY KEY, "unitPrice" INT, "Qty" INT, qty INT, '
        'rowid INT, _failed INT, "Größe" INT)'
    )
    postgres.run("INSERT INTO t VALUES (1, 2, 3, 4, 5, 6, 7)")
    load(table(postgres, "id"))
    postgres.run("ALTER TABLE t ADD unit_price INT DEFAULT 8")
    load(table(postgres, "id"))
    assert list(columns()) == [
        "id",
        "unit_price",
        "qty_2",
        "qty",
        "rowid",
        "_failed_2",
        "größe",
        "unit_price_2",
    ]
    assert copied() == [(1, 2, 3, 4, 5, 6, 7, 8)]


@pytest.mark.parametrize("cursor", [None, "n"])
def test_a_column_in_another_letter_case_is_the_same_column(sqlite, cursor):
    sqlite.run("CREATE TABLE t (ID INTEGER PRIMARY KEY, N INTEGER, Email TEXT)")
    sqlite.insert("t", [(1, 1, "old")])
    load(table(sqlite, cursor))
    sqlite.run(*(f"ALTER TABLE t RENAME {name} TO {name.lower()}" for name in ("ID", "N", "Email")))
    sqlite.run("UPDATE t SET email = 'new'")
    assert not load(table(sqlite, cursor)).warnings
    assert (list(columns()), copied()) == (["id", "n", "email"], [(1, 1, "new")])


def test_another_letter_case_puts_no_clear_value_in_a_masked_column(sqlite):
    def mask(row):
        return row | {"Email": "masked"} if "Email" in row else row

    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, Email TEXT)")
    sqlite.insert("t", [(1, 1, "clear")])
    load(table(sqlite, "n").add_map(mask))
    sqlite.run("ALTER TABLE t RENAME Email TO email", "UPDATE t SET n = 2")
    load(table(sqlite, "n").add_map(mask))
    assert ("clear",) not in copied("email")


def test_tables_with_one_name_are_kept_apart(postgres):
    postgres.run("CREATE SCHEMA a", "CREATE SCHEMA b")
    for n, name in enumerate(("a.t", "b.t", 'a."T"')):
        simple(postgres, name, f"({n}, 0, 0)")
    resources = [sql_table(postgres.url, name, schema) for schema, name in ("bt", "aT", "at")]
    for run in (resources, resources[::-1], resources[:1]):
        pipeline().run(run)
        assert [ids(name) for name in ("t", "b__t", "t_2")] == [[0], [1], [2]]


def test_direct_naming(sqlite, project):
    (project / ".dlt/config.toml").write_text('naming = "direct"')
    sqlite.run('CREATE TABLE "Order Lines" ("unitPrice" INTEGER)')
    load(table(sqlite, name="Order Lines"))
    assert list(columns('"Order Lines"')) == ["unitPrice"]


@pytest.mark.parametrize(
    ("file", "dataset"), [("shop", "shop"), ("main", "main"), ("my-data.v2", "my_data"), ("temp", "x")]
)
def test_awkward_file_and_dataset_names(sqlite, file, dataset):
    simple(sqlite)
    run = pipeline(destination=sql_source.destinations.duckdb(f"{file}.duckdb"), dataset_name=dataset)
    assert [run.run(table(sqlite, "n")).tables["t"].rows_loaded for _ in range(2)] == [2, 0]
    with run.sql_client() as client:
        assert client.execute_sql("SELECT count(*) FROM t") == [(2,)]
        with client.execute_query("SELECT count(*) AS n FROM t WHERE id > ?", 1) as cursor:
            assert (cursor.description[0][0], cursor.fetchall()) == ("n", [(1,)])


@pytest.mark.parametrize("key", [None, ()])
def test_the_destination_follows_the_schema_and_loses_nothing(postgres, key):
    simple(postgres)
    load(table(postgres, "n", key=key))
    postgres.run(
        "ALTER TABLE t ADD w INT NOT NULL DEFAULT 5, ALTER v TYPE NUMERIC(12, 2)",
        "INSERT INTO t VALUES (3, 1, 0.5)",
    )
    warnings = " ".join(load(table(postgres, "n", key=key)).warnings)
    # A merge gives its old rows the new column's values. An append changes none.
    assert "w is new." in warnings and ("The rows loaded before this run" in warnings) == (key is not None)
    assert "from INTEGER to DECIMAL(12,2)" in warnings
    postgres.run(
        "ALTER TABLE t DROP v", "INSERT INTO t VALUES (4, 1)", *["UPDATE t SET w = 6"] * (key is None)
    )
    assert "v has left" in load(table(postgres, "n", key=key)).warnings[0]
    idle = load(table(postgres, "n", key=key))
    assert (idle.rows_loaded, idle.warnings) == (0, [])
    assert copied("id, v") == [(1, 10), (2, 20), (3, Decimal("0.5")), (4, None)]


def test_a_type_that_would_round_is_not_chosen(postgres):
    postgres.run("CREATE TABLE t (id INT PRIMARY KEY, v BIGINT)", f"INSERT INTO t VALUES (1, {2**53 + 1})")
    load(table(postgres, "id").apply_hints(on_delete="keep"))
    postgres.run("DELETE FROM t", "ALTER TABLE t ALTER v TYPE FLOAT8", "INSERT INTO t VALUES (2, 0.5)")
    load(table(postgres, "id"))
    assert copied("v") == [("0.5",), (str(2**53 + 1),)]


@pytest.mark.parametrize("disposition", ["merge", "replace"])
@pytest.mark.parametrize("change", ["ADD w INT", "DROP v", "ALTER v TYPE BIGINT"])
def test_a_frozen_schema_refuses_a_change(postgres, change, disposition):
    simple(postgres)
    load(table(postgres), write_disposition=disposition, schema_contract="freeze")
    postgres.run(f"ALTER TABLE t {change}")
    with pytest.raises(CheckFailed, match="frozen"):
        load(table(postgres), write_disposition=disposition, schema_contract="freeze")
    assert columns() == dict.fromkeys(["id", "n", "v"], "INTEGER")


def test_replacing_from_an_empty_source_warns(db):
    simple(db)
    load(table(db))
    db.run("DELETE FROM t")
    assert "now empty" in load(table(db)).warnings[0]
    assert copied() == []


@pytest.mark.parametrize("damage", ["DROP TABLE t", "DELETE FROM t", "DROP TABLE _sql_source_state", None])
def test_what_was_deleted_by_hand_is_loaded_again(sqlite, project, damage):
    simple(sqlite, rows="(1, 1, 1), (2, 900000, 2)")
    load(table(sqlite, "n"))
    query(damage) if damage else (project / "copy.duckdb").unlink()
    load(table(sqlite, "n"))
    assert ids() == [1, 2]


def test_a_replace_by_another_pipeline_resets_the_mark(sqlite):
    simple(sqlite, rows="(1, 1, 1), (2, 900000, 2)")
    load(table(sqlite, "n"))
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    other.run(table(sqlite, "n", initial_value=2), write_disposition="replace")
    load(table(sqlite, "n"))
    assert ids() == [1, 2]


@pytest.mark.parametrize("atomic", [False, True])
def test_one_failing_table_holds_back_the_others_only_if_atomic(sqlite, atomic):
    for name in "abc":
        simple(sqlite, name)
    source = sql_database(sqlite.url)
    pipeline().run(source)
    sqlite.run(*(f"INSERT INTO {name} VALUES (3, 1, NULL)" for name in "abc"))
    source.b.expect_column_values_to_not_be_null("v")
    with pytest.raises(CheckFailed, match=r"b: 1 check failed") as failure:
        pipeline().run(source, atomic=atomic)
    other = "skipped" if atomic else "loaded"
    assert [t.status for t in failure.value.info.tables.values()] == [other, "failed", other]
    assert [len(ids(name)) for name in "abc"] == ([2, 2, 2] if atomic else [3, 2, 3])
    assert query("SELECT table_name, success, unexpected_count FROM _sql_source_checks") == [("b", False, 1)]


def test_a_certain_failure_stops_the_read(postgres):
    postgres.run("CREATE TABLE t AS SELECT nullif(n, 1) AS id FROM generate_series(1, 100000) n")
    resource = table(postgres).add_filter(lambda row: True).expect_column_values_to_not_be_null("id")
    with pytest.raises(CheckFailed) as failure:
        load(resource)
    assert failure.value.info.tables["t"].rows_read < 100_000
    assert query("SELECT table_name FROM duckdb_tables() WHERE table_name NOT LIKE '%loads%' ORDER BY 1") == [
        ("_sql_source_checks",),
        ("_sql_source_incidents",),
        ("_sql_source_unfit",),
    ]


def test_a_dry_run_judges_and_writes_nothing(sqlite, project):
    simple(sqlite)
    assert load(table(sqlite, "n"), dry_run=True).rows_loaded == 2
    assert not (project / "copy.duckdb").exists()
    load(table(sqlite, "n"))
    before = (project / "copy.duckdb").read_bytes()
    sqlite.run("INSERT INTO t VALUES (3, 1, NULL)")
    with pytest.raises(CheckFailed):
        load(table(sqlite, "n").expect_column_values_to_not_be_null("v"), dry_run=True)
    assert (project / "copy.duckdb").read_bytes() == before


def test_refresh_and_drop(sqlite):
    for name in "tuv":
        simple(sqlite, name)
    pipeline().run(sql_database(sqlite.url), write_disposition="merge")
    sqlite.run("DELETE FROM t WHERE id = 1")
    load(table(sqlite), write_disposition="merge", refresh="drop_data")
    assert (ids(), ids("u")) == ([2], [1, 2])
    assert pipeline().drop("v") == ["v"]
    load(table(sqlite), refresh="drop_sources")
    assert pipeline().dataset().row_counts().fetchall() == [("t", 1)]
    assert list(pipeline().state["tables"]) == ["t"]


def test_scd2_keeps_each_version(db):
    simple(db)
    history = "id, v, _dlt_valid_to IS NULL"
    assert [load(table(db), write_disposition=SCD2).rows_loaded for _ in range(2)] == [2, 0]
    db.run("UPDATE t SET v = 11 WHERE id = 1", "DELETE FROM t WHERE id = 2")
    load(
        table(db).expect_column_values_to_be_unique("id").expect_table_row_count_to_equal(1),
        write_disposition=SCD2,
    )
    assert copied(history) == [(1, 10, False), (1, 11, True), (2, 20, False)]
    assert query("SELECT max(_dlt_valid_from) = max(_dlt_valid_to) FROM t") == [(True,)]
    db.run("UPDATE t SET v = 10", "INSERT INTO t VALUES (2, 1, 20)")
    load(table(db, "n"), write_disposition=SCD2)
    assert copied(history) == [(1, 10, False), (1, 10, True), (1, 11, False), (2, 20, False), (2, 20, True)]
    with pytest.raises(ConfigError, match="scd2 history"):
        load(table(db))


def test_a_table_of_many_chunks_takes_any_text_and_later_changes(postgres):
    postgres.run(
        "CREATE TABLE t (id INT PRIMARY KEY, u UUID, j JSONB, few TEXT, many TEXT)",
        "INSERT INTO t SELECT n, gen_random_uuid(), to_jsonb(n), n % 3, repeat(md5(n::text), 2) "
        "FROM generate_series(1, 150000) n",
        "INSERT INTO t (id, few, many) VALUES (150001, repeat('a', 300000), repeat('b', 300000))",
    )
    load(table(postgres, "id"))
    postgres.run("ALTER TABLE t ALTER few TYPE BYTEA USING few::BYTEA")
    assert load(table(postgres, "id")).rows_loaded == 0
    summary = "SELECT count(DISTINCT u), max(octet_length(few)), max(length(many)) FROM t"
    assert query(summary) == [(150_000, 300_000, 300_000)]


def test_a_newer_format_is_refused(sqlite):
    simple(sqlite)
    load(table(sqlite))
    query("UPDATE _sql_source_state SET format_version = 99")
    with pytest.raises(DestinationError, match="newer sql-source"):
        load(table(sqlite))


def test_the_file_is_in_the_format_of_duckdb_1(sqlite, project):
    simple(sqlite)
    for _ in range(2):
        load(table(sqlite, "n"))
    assert int.from_bytes((project / "copy.duckdb").read_bytes()[12:20], "little") == 64


def test_parallel_tables_load_the_same(db):
    for n in range(6):
        simple(db, f"t{n}", f"({n}, 0, 0)")
    pipeline().run(sql_database(db.url, max_connections=2).parallelize())
    assert [ids(f"t{n}") for n in range(6)] == [[n] for n in range(6)]


def test_the_summary_and_the_dataset(sqlite, capsys):
    simple(sqlite)
    run = pipeline(progress="log")
    info = run.run(table(sqlite, "n").expect_column_values_to_be_between("v", max_value=10, on_fail="warn"))
    assert all(
        part in str(info) for part in ("loaded 2 rows", "copy.duckdb", "n = 1", "0 of 1 passed", "t: warn")
    )
    assert json.loads(json.dumps(info.asdict()))["tables"]["t"]["rows_loaded"] == 2
    assert "t: loaded, 2 rows" in capsys.readouterr().err
    assert run.dataset().t.select("id").where("id > 1").fetchall() == [(2,)]
    assert run.dataset()("SELECT sum(v) FROM t").fetchone() == (30,)
    assert run.dataset()["t"].df()["v"].tolist() == [10, 20]


def test_rows_in_memory():
    pipeline().run([{"Id": 1}, {"Id": 2, "tags": ["a"]}], table_name="t")
    pipeline().run(pa.table({"Id": [3]}), table_name="t")
    assert copied() == [(1, None), (2, '["a"]'), (3, None)]


def test_a_connection_that_the_user_holds_is_shared_and_left_as_it_was(sqlite):
    simple(sqlite)
    with duckdb.connect("copy.duckdb") as db:
        db.execute("SET threads = 1; SET memory_limit = '3GiB'")
        load(table(sqlite))
        pipeline(destination=sql_source.destinations.duckdb(db)).run(table(sqlite).with_name("u"))
        assert db.sql("SELECT count(*), current_setting('memory_limit') FROM data.t, data.u").fetchall() == [
            (4, "3.0 GiB")
        ]
