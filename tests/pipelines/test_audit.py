"""With default settings the copy equals the source, or a problem says where it does not."""

import itertools
import json

import pytest

import sql_source
from sql_source import CheckFailed, ConfigError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table

SCD2 = {"disposition": "merge", "strategy": "scd2"}
STEP = 200_000  # between cursor values, so that each row but the last is behind the floor


def fill(db, rows=5, key="INTEGER"):
    db.run(f"CREATE TABLE t (id {key} PRIMARY KEY, n BIGINT NOT NULL, v VARCHAR(20))")
    if db.kind == "postgres":
        numbers = f"generate_series(1, {rows}) i"
    elif rows > 50:
        digits = " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10))
        places = range(len(str(rows - 1)))
        total = " + ".join(f"d{place}.d * {10**place}" for place in places)
        numbers = f"(SELECT {total} + 1 AS i FROM {', '.join(f'({digits}) d{place}' for place in places)}) x"
    else:
        numbers = f"({' UNION ALL '.join(f'SELECT {i} AS i' for i in range(1, rows + 1))}) x"
    db.run(f"INSERT INTO t SELECT i, CAST(i AS DECIMAL(18)) * {STEP}, 'v' FROM {numbers} WHERE i <= {rows}")


def drift(db):
    db.run(
        "DELETE FROM t WHERE id = 1",
        "UPDATE t SET v = 'new' WHERE id = 2",
        "INSERT INTO t VALUES (0, 7, 'late')",
    )


def source_rows(db):
    return sorted(db.rows("SELECT id, n, v FROM t"))


def problems(name="t"):
    return {each["kind"]: each["rows"] for each in pipeline().state["tables"][name]["problems"]}


def mask(row):
    return row | {"v": row["v"] and "#"}


def test_a_run_mends_what_the_cursor_cannot_see(db):
    fill(db)
    load(table(db, "n"))
    drift(db)
    info = load(table(db, "n"))
    assert copied() == source_rows(db)
    assert (info.rows_loaded, info.rows_deleted, info.rows_found_by_audit, info.warnings) == (2, 1, 3, [])
    assert copied("id, v, _deleted_at NOTNULL, _load_id", "t__deleted") == [
        (1, "v", True, *query("SELECT max(load_id) FROM _sql_source_loads")[0])
    ]
    idle = load(table(db, "n"))
    assert (idle.rows_read, idle.rows_loaded, idle.rows_found_by_audit) == (1, 0, 0)
    db.run("DELETE FROM t")
    load(table(db, "n"))
    assert (ids(), len(ids("t__deleted"))) == ([], 6)


@pytest.mark.parametrize("key", ["INTEGER", "VARCHAR(9)"])
def test_a_larger_table_has_its_keys_compared_in_each_run(db, key):
    rows = 10_500 if db.kind == "postgres" else 100_500
    fill(db, rows, key)
    load(table(db, "n"))
    assert load(table(db, "n")).rows_audited <= (0 if db.kind == "postgres" else 100_000)
    db.run(
        "DELETE FROM t WHERE id IN ('99', '9999')",
        "INSERT INTO t VALUES ('999999', 7, 'late'), ('999998', 8, 'late')",
        "UPDATE t SET v = 'new' WHERE id = '2'",
    )
    load(table(db, "n"))
    assert (len(ids()), list(map(int, ids("t__deleted")))) == (rows, [99, 9999])
    assert query("SELECT count(*) FROM t WHERE v = 'late'") == [(2,)]
    if db.kind != "postgres":  # it has no row versions, so the update waits for its slice
        load(table(db, "n"))
    assert copied() == source_rows(db)


@pytest.mark.parametrize("key", ["INTEGER", "VARCHAR(9)"])
@pytest.mark.parametrize("bounded", [False, True])
def test_a_table_beyond_audit_rows_is_audited_in_rotation(db, key, bounded):
    fill(db, 20, key)
    resource = table(db, "n", initial_value=2 if bounded else None).apply_hints(audit_rows=6)
    load(resource)
    first = pipeline().state["tables"]["t"]["compared_at"]
    db.run(
        "DELETE FROM t WHERE id IN ('1', '9', '19')",
        "UPDATE t SET v = 'new' WHERE id IN ('2', '15')",
        "INSERT INTO t VALUES ('55', 7, 'late')",
    )
    for _ in range(4):
        assert load(resource).rows_audited <= 7
    assert copied() == source_rows(db)
    assert pipeline().state["tables"]["t"]["compared_at"] > first


def test_slices_follow_keys_that_the_source_sorts_otherwise(mysql):
    names = [a + b for a, b in itertools.product("aBcD", "EfGh")]
    mysql.run("CREATE TABLE t (id VARCHAR(9) PRIMARY KEY, n BIGINT NOT NULL, v VARCHAR(9))")
    mysql.insert("t", [(name, place * STEP, "v") for place, name in enumerate(names)])
    resource = table(mysql, "n").apply_hints(audit_rows=5)
    load(resource)
    mysql.run("DELETE FROM t WHERE id IN ('Bf', 'cE')")
    for _ in range(4):
        load(resource)
    assert (copied(), ids("t__deleted")) == (source_rows(mysql), ["Bf", "cE"])


@pytest.mark.parametrize(
    ("hints", "left", "kept"),
    [
        ({"on_delete": "remove"}, [2, 3], 0),
        ({"on_delete": "keep"}, [1, 2, 3], 1),
        ({"write_disposition": "merge"}, [1, 2, 3], 1),
        ({"write_disposition": "append"}, [1, 2, 3], 1),
        ({"audit_rows": 0}, [1, 2, 3], 0),
    ],
)
def test_what_becomes_of_a_deleted_row(sqlite, hints, left, kept):
    fill(sqlite, 3)
    load(table(sqlite, "n").apply_hints(**hints))
    sqlite.run("DELETE FROM t WHERE id = 1")
    lasting = {name: value for name, value in hints.items() if name != "on_delete"}  # the table remembers it
    info = load(table(sqlite, "n").apply_hints(**lasting))
    assert (ids(), info.rows_kept, info.warnings) == (left, kept, [])
    assert "t__deleted" not in pipeline().dataset().tables


def test_a_view_keeps_its_rows(sqlite):
    fill(sqlite, 3)
    sqlite.run("CREATE VIEW recent AS SELECT * FROM t")
    load(table(sqlite, "n", "recent", key="id"))
    drift(sqlite)
    load(table(sqlite, "n", "recent", key="id"))
    assert copied("id, v", "recent") == [(0, "late"), (1, "v"), (2, "new"), (3, "v")]


def test_a_table_that_somebody_else_made_keeps_its_rows_until_the_user_chooses(sqlite):
    fill(sqlite, 3)
    load(table(sqlite).with_name("other"))
    query("CREATE TABLE t AS FROM other UNION ALL SELECT 99, 1, 'purged'")
    assert "Set on_delete" in load(table(sqlite, "n")).warnings[0]
    assert (ids(), problems()) == ([1, 2, 3, 99], {"on_delete_unset": 1})
    load(table(sqlite, "n").apply_hints(on_delete="archive"))
    assert (ids(), ids("t__deleted"), problems()) == ([1, 2, 3], [99], {})


def test_scd2_closes_a_deleted_row(db):
    fill(db, 3)
    load(table(db, "n"), write_disposition=SCD2)
    drift(db)
    assert load(table(db, "n"), write_disposition=SCD2).rows_deleted == 1
    assert query("SELECT id, n, v FROM t WHERE _dlt_valid_to IS NULL ORDER BY id") == source_rows(db)


@pytest.mark.parametrize("audit_rows", [None, 3])
def test_a_row_outside_the_range_has_not_left_but_a_rejected_one_has(sqlite, audit_rows):
    def resource():
        kept = table(sqlite, "n", initial_value=100).add_filter(lambda row: row["v"] != "hidden")
        return kept.apply_hints(audit_rows=audit_rows)

    fill(sqlite)
    load(resource())
    sqlite.run("UPDATE t SET n = 1 WHERE id = 1", "UPDATE t SET v = 'hidden' WHERE id IN (2, 5)")
    for _ in range(2):
        load(resource())
    assert (ids(), ids("t__deleted")) == ([1, 3, 4], [2, 5])


def test_deletes_work_under_a_masked_key_and_the_state_holds_no_key(db):
    def resource(**hints):
        return table(db, "n").add_map(lambda row: row | {"id": f"#{row['id'] * 7}"}).apply_hints(**hints)

    fill(db)
    load(resource())
    drift(db)
    load(resource())
    assert (ids(), ids("t__deleted")) == (["#0", "#14", "#21", "#28", "#35"], ["#7"])
    db.run("DELETE FROM t WHERE id = 2")
    assert "Raise audit_rows" in load(resource(audit_rows=2)).warnings[0]
    audit = pipeline().state["tables"]["t"]["position"]["data"]["audit"]
    assert (len(ids()), audit["key_rotation"]["after"], audit["row_rotation"]["after"]) == (5, None, None)
    load(resource())
    assert (len(ids()), problems()) == (4, {})


@pytest.mark.parametrize(
    "hide",
    [
        lambda db: table(db, "n").add_map(mask),
        lambda db: table(db, "n").add_filter(lambda row: row["id"] > 3).add_map(mask),
        lambda db: sql_source.sql_table(
            db.url, "t", incremental=sql_source.incremental("n"), excluded_columns=["v"]
        ),
    ],
)
@pytest.mark.parametrize("ending", ["repair", "put back"])
def test_a_forgotten_step_rewrites_no_old_row(sqlite, hide, ending):
    fill(sqlite)
    load(hide(sqlite))
    before = ids()
    for _ in range(2):
        assert "now lacks" in load(table(sqlite, "n")).warnings[-1]
        assert (ids(), query("SELECT count(*) FROM t WHERE v = 'v'")) == (before, [(0,)])
    if ending == "repair":
        pipeline().reconcile(table(sqlite, "n"), repair=True)
        assert copied() == source_rows(sqlite)
    load(table(sqlite, "n") if ending == "repair" else hide(sqlite))
    assert problems() == {}


def test_a_map_that_stops_masking_counts_as_removed(sqlite):
    fill(sqlite)
    load(table(sqlite, "n").add_map(mask))
    load(table(sqlite, "n").add_map(lambda row: row))
    assert (copied("DISTINCT v"), problems()) == ([("#",)], {"step_removed": 0})


def test_a_new_mask_or_column_mends_old_rows_whatever_the_tables_size(db):
    fill(db, 20)
    load(table(db, "n").apply_hints(audit_rows=3))
    db.run("ALTER TABLE t ADD w INTEGER DEFAULT 4")
    assert load(table(db, "n").apply_hints(audit_rows=3)).warnings == ["Column w is new."]
    load(table(db, "n").apply_hints(audit_rows=3).add_map(mask))
    assert (copied("DISTINCT v, w"), problems()) == ([("#", 4)], {})


def test_clear_values_that_outlive_a_new_mask_are_counted(sqlite):
    def masked():
        return table(sqlite, "n").add_map(mask).expect_rows_to_satisfy("id != 2", on_fail="quarantine")

    fill(sqlite)
    load(table(sqlite, "n"))
    sqlite.run("DELETE FROM t WHERE id = 1")
    load(table(sqlite, "n"))
    for _ in range(2):
        load(masked())
        assert problems() == {"unmasked_rows": 1, "unmasked_archive": 1}
    assert "equals" not in str(pipeline().reconcile(masked()))
    load(masked(), refresh="drop_data")
    assert (problems(), ids("t__deleted")) == ({"unmasked_archive": 1}, [1])
    assert pipeline().purge() == ["t"]
    assert (problems(), "t__deleted" in pipeline().dataset().tables) == ({}, False)


def test_history_from_before_a_mask_is_counted(sqlite):
    fill(sqlite)
    load(table(sqlite, "n"), write_disposition=SCD2)
    for _ in range(2):
        load(table(sqlite, "n").add_map(mask), write_disposition=SCD2)
        assert problems() == {"unmasked_rows": 5}


def test_a_map_with_two_answers_has_only_its_keys_compared(sqlite):
    stamps = itertools.count()
    fill(sqlite)
    resource = table(sqlite, "n").add_map(lambda row: row | {"stamp": next(stamps)})
    load(resource)
    before = copied("stamp")[1:4]
    drift(sqlite)
    load(resource)
    assert (ids(), problems()) == ([0, 2, 3, 4, 5], {"unrepeatable_map": 0})
    assert query("SELECT stamp FROM t WHERE id IN (2, 3, 4) ORDER BY 1") == before


@pytest.mark.parametrize("audit_rows", [None, 500])
def test_the_loss_of_most_rows_waits_for_a_repair(sqlite, audit_rows):
    fill(sqlite, 9000)
    resource = table(sqlite, "n").apply_hints(audit_rows=audit_rows)
    load(resource)
    sqlite.run("DELETE FROM t WHERE id % 4 > 0")
    for _ in range(2):
        assert "--repair" in load(resource).warnings[0]
        assert (len(ids()), list(problems())) == (9000, ["mass_delete"])
    pipeline().reconcile(resource, repair=True)
    assert (len(ids()), len(ids("t__deleted")), problems()) == (2250, 6750, {})


@pytest.mark.parametrize("mostly", [None, 0.5])
def test_a_bad_row_that_only_the_audit_found_is_quarantined(sqlite, mostly):
    seen = []

    def resource():
        checked = table(sqlite, "n").expect_column_values_to_be_in_set("v", ["v", "late"], mostly=mostly)
        return checked.add_check(lambda chunk, state: not seen.extend(chunk["id"].to_pylist()))

    fill(sqlite)
    load(resource())
    drift(sqlite)
    sqlite.run(f"INSERT INTO t VALUES (6, {6 * STEP}, 'v')")
    seen.clear()
    info = load(resource())
    assert (ids(), ids("t__quarantine"), sorted(seen)) == ([0, 2, 3, 4, 5, 6], [2], [0, 2, 6])
    assert info.validation.results[0].action == "quarantine"
    sqlite.run(f"INSERT INTO t VALUES (7, {7 * STEP}, 'bad')", "DELETE FROM t WHERE id = 2")
    if mostly is None:
        with pytest.raises(CheckFailed):
            load(resource())
    sqlite.run("DELETE FROM t WHERE id = 7")
    load(resource())
    assert (ids(), ids("t__quarantine")) == ([0, 3, 4, 5, 6], [])


def test_table_checks_see_the_deletes_and_the_audits_rows(sqlite):
    fill(sqlite)
    load(table(sqlite, "n"))
    drift(sqlite)
    sqlite.run("DELETE FROM t WHERE id = 3")
    resource = (
        table(sqlite, "n").expect_table_row_count_to_equal(4).expect_column_min_to_be_between("id", 0, 0)
    )
    assert load(resource.expect_column_values_to_be_unique("id")).validation.success


@pytest.mark.parametrize("audit_rows", [None, 3])
@pytest.mark.parametrize("key", ["id", ()])
def test_an_append_adds_missed_rows_and_reports_changed_ones(db, key, audit_rows):
    fill(db)
    resource = table(db, "n", key=key).apply_hints(write_disposition="append", audit_rows=audit_rows)
    load(resource)
    drift(db)
    for _ in range(3):
        load(resource)
    assert copied("id, v") == [(0, "late"), *((id_, "v") for id_ in range(1, 6))]
    assert problems() == {"appended_rows_differ": 1}


@pytest.mark.parametrize("key", ["id", ()])
def test_an_append_reports_the_old_rows_that_lack_a_new_column(sqlite, key):
    fill(sqlite)
    resource = table(sqlite, "n", key=key).apply_hints(write_disposition="append")
    load(resource)
    sqlite.run("ALTER TABLE t ADD w INTEGER", "UPDATE t SET w = 1 WHERE id < 3")
    for _ in range(2):
        load(resource)
    assert problems() == {"appended_rows_differ": 2}
    pipeline().reconcile(resource, repair=True)
    assert (load(resource).warnings, copied("w")[:3]) == ([], [(1,), (1,), (None,)])


def test_reused_ids_in_an_append_are_reported(postgres):
    postgres.run("CREATE TABLE t (id serial PRIMARY KEY, v text)", "INSERT INTO t (v) VALUES ('a'), ('b')")
    load(table(postgres, "id"), write_disposition="append")
    postgres.run("TRUNCATE t RESTART IDENTITY", "INSERT INTO t (v) VALUES ('c')")
    assert "other values for 1 row" in load(table(postgres, "id"), write_disposition="append").warnings[0]


def test_the_users_columns_stay_and_other_edits_are_undone(sqlite):
    fill(sqlite, 3)
    load(table(sqlite, "n"))
    query("ALTER TABLE t ADD note TEXT; UPDATE t SET note = 'mine', v = 'edited'; DELETE FROM t WHERE id = 2")
    load(table(sqlite, "n"))
    assert copied("id, v, note") == [(1, "v", "mine"), (2, "v", None), (3, "v", "mine")]


@pytest.mark.parametrize("disposition", [None, "merge"])
def test_a_key_that_becomes_a_uuid_leaves_one_row(postgres, disposition):
    postgres.run(
        "CREATE TABLE t (id char(32) PRIMARY KEY, n bigint)",
        f"INSERT INTO t SELECT md5(i::text), i * {STEP} FROM generate_series(1, 1500) i",
    )
    load(table(postgres, "n"), write_disposition=disposition)
    postgres.run("ALTER TABLE t ALTER id TYPE uuid USING id::uuid")
    load(table(postgres, "n"), write_disposition=disposition)
    assert (ids(), problems()) == (sorted(id_ for (id_,) in postgres.rows("SELECT id::text FROM t")), {})


def test_no_row_is_deleted_from_a_shared_table(sqlite):
    fill(sqlite, 3)
    sqlite.run(
        "CREATE TABLE u (id INTEGER PRIMARY KEY, n BIGINT, v VARCHAR(20))", "INSERT INTO u VALUES (7, 7, 'u')"
    )
    load(table(sqlite, "n"))
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    other.run(table(sqlite, "n", "u").with_name("t"))
    load(table(sqlite, "n"))
    assert (ids(), problems()) == ([1, 2, 3, 7], {"shared_table": 1})


def test_a_table_with_the_archives_name_is_left_alone(sqlite):
    fill(sqlite, 3)
    load(table(sqlite, "n"))
    query("CREATE TABLE t__deleted AS SELECT 1 AS mine")
    drift(sqlite)
    load(table(sqlite, "n"))
    assert (ids(), problems()) == ([0, 1, 2, 3], {"no_archive": 1})
    pipeline().drop_all()
    assert copied(name="t__deleted") == [(1,)]


def test_a_package_carries_the_audits_findings(sqlite):
    fill(sqlite)
    load(table(sqlite, "n"))
    drift(sqlite)
    pipeline().extract(table(sqlite, "n"))
    pipeline().load()
    assert (copied(), ids("t__deleted")) == (source_rows(sqlite), [1])


@pytest.mark.parametrize("rows", [5, 10_500])
def test_a_scan_merges_the_changes_of_a_table_with_no_cursor(db, rows):
    fill(db, rows)
    db.run("CREATE TABLE keyless (x INTEGER)")
    source = sql_source.sql_database(db.url, changes="scan")
    first = pipeline().run(source).tables
    assert (first["t"].disposition, first["keyless"].disposition) == ("merge", "replace")
    assert "no key" in first["keyless"].notes[0]
    drift(db)
    info = pipeline().run(source).tables["t"]
    assert (copied(), info.rows_loaded, info.rows_deleted) == (source_rows(db), 2, 1)
    assert info.rows_read == (2 if db.kind == "postgres" and rows > 5 else rows)
    assert "t__deleted" not in pipeline().dataset().tables
    with pytest.raises(ConfigError, match="no primary key"):
        load(source.keyless.apply_hints(changes="scan"))


def test_a_scan_refuses_a_new_salt_on_the_key(sqlite):
    def salted(salt):
        return (
            table(sqlite).apply_hints(changes="scan").add_map(lambda row: row | {"id": f"{salt}{row['id']}"})
        )

    fill(sqlite)
    load(salted("a"))
    with pytest.raises(ConfigError, match="salt included"):
        load(salted("b"))
    assert '"a"' not in json.dumps(pipeline().state, default=str)
