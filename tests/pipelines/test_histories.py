"""Features that are each right alone, in the combinations that could lose or repeat a row."""

import pyarrow as pa
import pytest

import sql_source
from sql_source import CheckFailed, ConfigError, incremental, sql_table
from tests.pipelines.copies import copied, ids, load, pipeline, query, table

SCD2 = {"disposition": "merge", "strategy": "scd2"}
KEYED = "id INTEGER PRIMARY KEY, n INTEGER, v TEXT"
KEYLESS = "id INTEGER, n INTEGER, v TEXT"


def create(db, columns, rows):
    db.run(f"CREATE TABLE t ({columns})", *([f"INSERT INTO t VALUES {rows}"] if rows else []))


def guarded(resource):
    return resource.expect_column_values_to_not_be_null("v", on_fail="quarantine")


def test_a_key_that_the_loaded_rows_lack_is_refused(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a')")
    load(table(sqlite, "n"))
    sqlite.run("ALTER TABLE t RENAME id TO code")
    with pytest.raises(ConfigError, match=r"lack the key code.*refresh"):
        load(table(sqlite, "n"))


@pytest.mark.parametrize("columns", [KEYED, KEYLESS])
def test_an_append_can_move_to_a_new_cursor_column(sqlite, columns):
    create(sqlite, columns, "(1, 1, 'a')")
    load(table(sqlite, "n"), write_disposition="append")
    sqlite.run("ALTER TABLE t ADD m INTEGER DEFAULT 5", "INSERT INTO t VALUES (2, 2, 'b', 6)")
    assert [load(table(sqlite, "m"), write_disposition="append").rows_loaded for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("columns", [KEYED, KEYLESS])
def test_masking_the_key_of_a_loaded_table_is_refused(sqlite, columns):
    create(sqlite, columns, "(1, 1, 'a')")
    load(table(sqlite, "n"))
    with pytest.raises(ConfigError, match="other maps"):
        load(table(sqlite, "n").add_map(lambda row: row | {"id": -row["id"]}))


@pytest.mark.parametrize("order", [None, "desc"])
@pytest.mark.parametrize(("type_", "excluded"), [("TEXT", None), ("INTEGER", ["n"])])
def test_the_newest_version_wins_when_only_the_source_can_tell(sqlite, type_, excluded, order):
    create(sqlite, f"id INTEGER, n {type_}, v TEXT", "(1, 2, 'old'), (1, 3, 'new'), (1, 1, 'old')")
    for cursor in (incremental("n", row_order=order), incremental("n", end_value=3)):
        load(sql_table(sqlite.url, "t", incremental=cursor, primary_key="id", excluded_columns=excluded))
        assert copied("v") == [("new",)]


def test_a_cursor_that_is_corrected_downward_updates_its_row(sqlite):
    create(sqlite, "id INTEGER, n DATE", "(1, '2127-01-01')")
    load(table(sqlite, "n", key="id"))
    sqlite.run("UPDATE t SET n = '2024-01-01'")
    load(table(sqlite, "n", key="id"))
    assert copied("year(n)") == [(2024,)]


def test_a_version_with_no_cursor_never_overwrites_a_settled_one(sqlite):
    create(sqlite, KEYLESS, "(1, NULL, 'old'), (1, 1, 'new'), (2, 900000, 'x')")
    assert [load(table(sqlite, "n", key="id")).rows_loaded for _ in range(2)] == [2, 0]


def test_a_partial_first_merge_still_leaves_one_row_a_key(sqlite):
    create(sqlite, KEYLESS, "(1, 1, 'old'), (1, 2, 'new'), (2, 9, 'x')")
    load(table(sqlite, "n"))
    load(table(sqlite, "n", key="id", initial_value=5, end_value=10))
    assert copied("v") == [("new",), ("x",)]


@pytest.mark.parametrize(("late", "first"), [("'a'", "'b'"), (2**50, 2**51)])
def test_a_late_commit_just_after_the_first_run(sqlite, late, first):
    create(sqlite, "n", f"({first})")
    load(table(sqlite, "n"))
    sqlite.run(f"INSERT INTO t VALUES ({late})")
    assert load(table(sqlite, "n")).rows_loaded == 1


def test_a_cursor_that_spells_no_time_counts_as_null(sqlite):
    create(sqlite, "id INTEGER PRIMARY KEY, n DATETIME", "(1, '2024-01-01')")
    load(table(sqlite, "n"))
    sqlite.insert("t", [(2, "0000-00-00 00:00:00"), (3, "12/31/2024"), (4, "soon")])
    assert load(table(sqlite, "n")).unfit_values == 3


@pytest.mark.parametrize("value", ["NULL", "'2130-01-01'"])
def test_rows_that_give_no_mark_do_not_stall_a_limit(sqlite, value):
    create(sqlite, "id INTEGER PRIMARY KEY, n DATETIME", ", ".join(f"({n}, {value})" for n in range(5)))
    for _ in range(3):
        load(table(sqlite, "n").add_limit(2, count_rows=True))
    assert ids() == list(range(5))


@pytest.mark.parametrize(("type_", "value"), [("INTERVAL", "1 day"), ("BYTEA", "a")])
def test_other_types_of_cursor(postgres, type_, value):
    create(postgres, f"n {type_}", f"('{value}')")
    assert [load(table(postgres, "n", late_window=0)).rows_loaded for _ in range(3)] == [1, 0, 0]


def test_a_changed_unfit_value_is_recorded_once(sqlite):
    create(sqlite, KEYED, "(1, 'x', '')")
    load(table(sqlite, "id"))
    sqlite.run("UPDATE t SET n = 'y'")
    assert [load(table(sqlite, "id")).unfit_values for _ in range(2)] == [1, 0]


def test_a_type_change_repeats_no_keyless_row_and_is_frozen(postgres):
    create(postgres, KEYLESS, "(1, 1, '007')")
    load(table(postgres, "n"))
    postgres.run("ALTER TABLE t ALTER v TYPE INT USING v::INT")
    with pytest.raises(CheckFailed, match="from VARCHAR to INTEGER"):
        load(table(postgres, "n"), schema_contract="freeze")
    assert [load(table(postgres, "n")).rows_loaded for _ in range(2)] == [0, 0]


def test_a_column_that_a_map_sets_on_some_rows(sqlite):
    def run():
        load(table(sqlite, "n").add_map(lambda row: row | ({"flag": 1} if row["v"] == "bad" else {})))

    create(sqlite, KEYED, "(1, 1, 'bad')")
    run()
    sqlite.run("UPDATE t SET v = 'good'")
    run()
    assert copied("v, flag") == [("good", None)]


@pytest.mark.parametrize("values", [("NULL", "'10'"), ("'10'", "NULL")])
def test_nulls_do_not_decide_a_mapped_columns_type(sqlite, values):
    create(sqlite, KEYED, "")
    for n, value in enumerate(values):
        sqlite.run("DELETE FROM t", f"INSERT INTO t VALUES ({n}, {n}, {value})")
        load(
            table(sqlite, "n").add_map(lambda row: row | {"v": row["v"] and int(row["v"])}),
            write_disposition="merge",
        )
    assert copied("v") == [(10,), (None,)]


def test_an_empty_first_load_commits_to_no_columns(sqlite):
    def run():
        resource = table(sqlite, "n").add_map(lambda row: {"id": row["id"], "made": 1})
        load(resource.expect_column_values_to_not_be_null("made"), schema_contract="freeze")

    create(sqlite, KEYED, "")
    run()
    run()
    sqlite.insert("t", [(1, 1, "secret")])
    run()
    assert copied() == [(1, 1)]


def test_a_map_rounds_no_json_number_and_may_rename_json(postgres):
    def change(row):
        del row["a"]["drop"]
        return {"a": row["a"], "renamed": row["b"]}

    create(postgres, "a JSONB, b JSONB", """('{"keep": 12345678901234567.89, "drop": 1}', 'null')""")
    load(table(postgres).add_map(change))
    assert copied() == [('{"keep": 12345678901234567.89}', "null")]


def test_a_table_map_that_makes_named_keys_equal_fails(sqlite):
    create(sqlite, KEYLESS, "(1, 1, 'a'), (2, 2, 'b')")
    resource = sql_table(sqlite.url, "t", backend="pyarrow", primary_key="id", write_disposition="merge")
    with pytest.raises(CheckFailed, match="distinct keys"):
        load(resource.add_map(lambda chunk: chunk.set_column(0, "id", pa.array([1, 1]))))


@pytest.mark.parametrize(("columns", "cursor"), [(KEYED, None), (KEYED, "n"), (KEYLESS, "n")])
def test_a_repair_keeps_an_appended_tables_history(sqlite, columns, cursor):
    create(sqlite, columns, "(1, 1, 'old')")
    for _ in range(2):
        load(table(sqlite, cursor), write_disposition="append", primary_key="id")
        sqlite.run("UPDATE t SET n = 2, v = 'new'")
    assert pipeline().reconcile(table(sqlite, cursor), repair=True).in_sync
    assert copied("v") == [("new",), ("old",)]


@pytest.mark.parametrize("disposition", ["merge", SCD2])
def test_reconcile_goes_by_what_the_run_was_given(sqlite, disposition):
    create(sqlite, KEYLESS, "(1, 1, 'old'), (1, 2, 'new')")
    load(table(sqlite, "n", initial_value=0), write_disposition=disposition, primary_key="id")
    frozen = table(sqlite, "n", initial_value=0).apply_hints(schema_contract="freeze")
    assert pipeline().reconcile(frozen, keys_only=True).in_sync
    assert pipeline().reconcile(frozen, repair=True).in_sync
    assert copied("v") == [("new",)]


def test_a_repair_removes_only_as_many_equal_rows_as_left(sqlite):
    create(sqlite, KEYLESS, "(1, 1, 'a'), (1, 1, 'a'), (2, 9, NULL), (2, 9, NULL)")
    load(guarded(table(sqlite, "n")))
    sqlite.run("DELETE FROM t WHERE rowid IN (1, 3)")
    pipeline().reconcile(guarded(table(sqlite, "n", initial_value=5)), repair=True)
    assert (ids(), ids("t__quarantine")) == ([1], [2])


def test_an_older_package_does_not_undo_a_repair(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a'), (2, 2, 'b')")
    load(table(sqlite, "n"))
    pipeline().extract(table(sqlite, "n"))
    sqlite.run("DELETE FROM t WHERE id = 2")
    pipeline().reconcile(table(sqlite, "n"), repair=True)
    pipeline().load()
    assert ids() == [1]


def test_a_package_is_only_for_its_own_destination(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a')")
    pipeline(destination=sql_source.destinations.duckdb("other.duckdb")).extract(table(sqlite))
    assert pipeline().load().tables == {}


def test_a_replay_keeps_a_column_that_has_left_the_source(sqlite):
    create(sqlite, f"{KEYED}, w TEXT", "(1, 1, 'a', 'kept'), (2, 2, NULL, 'kept')")
    load(guarded(table(sqlite, "n")))
    sqlite.run("ALTER TABLE t DROP w", "DELETE FROM t WHERE id = 2")
    load(guarded(table(sqlite, "n")).apply_hints(on_delete="keep"))
    pipeline().replay_quarantine(table(sqlite, "n"))
    assert copied("w") == [("kept",)] * 2


def test_a_replay_brings_back_no_row_that_scd2_saw_leave(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a'), (2, 2, NULL)")
    for _ in range(2):
        load(guarded(table(sqlite)), write_disposition=SCD2)
        sqlite.run("DELETE FROM t WHERE id = 2")
    pipeline().replay_quarantine(table(sqlite))
    assert ids() == [1]


def test_a_replay_into_an_emptied_table_revives_no_mark(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a'), (2, 900000, NULL)")
    load(guarded(table(sqlite, "n")))
    query("DELETE FROM t")
    pipeline().replay_quarantine(table(sqlite, "n"))
    load(table(sqlite, "n"))
    assert ids() == [1, 2]


def test_another_pipeline_cannot_break_scd2_history(sqlite):
    create(sqlite, KEYED, "(1, 1, 'a')")
    load(table(sqlite), write_disposition=SCD2)
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    with pytest.raises(ConfigError, match="scd2 history"):
        other.run(table(sqlite, "n"))


def test_a_child_tables_row_does_not_overwrite_its_parents(postgres):
    create(postgres, KEYED, "(1, 1, 'parent')")
    load(table(postgres, "n"))
    postgres.run("CREATE TABLE child () INHERITS (t)", "INSERT INTO child VALUES (1, 2, 'child')")
    with pytest.raises(CheckFailed, match="share a value of the key"):
        load(table(postgres, "n"))
    assert copied("v") == [("parent",)]


def test_a_source_is_known_by_where_its_name_leads(postgres, sqlite):
    for db in (postgres, sqlite):
        create(db, KEYED, "(1, 1, 'a')")
    for schema in (None, "public"):
        assert list(pipeline().run([sql_table(postgres.url, "t", schema), table(sqlite)]).tables) == [
            "t",
            "t_2",
        ]
    postgres.run("CREATE SCHEMA other", "CREATE TABLE other.t (id INT)")
    with pytest.raises(ConfigError, match="source_moved"):
        load(sql_table(f"{postgres.url}?options=-csearch_path%3Dother", "t"))
