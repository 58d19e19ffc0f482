import pytest

import sql_source
from sql_source import CheckFailed, sql_database
from tests.pipelines.copies import copied, ids, load, pipeline, query, table

KEPT = "t__quarantine"
each_way = pytest.mark.parametrize(
    ("disposition", "key"), [("merge", None), ("append", None), ("append", ())]
)


@pytest.fixture
def source(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, v INTEGER)")
    sqlite.insert("t", [(1, 1, 5), (2, 2, -5), (3, 2, -500)])
    return sqlite


def checked(db, lowest=0, cursor="n", **options):
    resource = table(db, cursor, **options).expect_column_values_to_be_between(
        "v", lowest, on_fail="quarantine"
    )
    return resource.expect_column_values_to_not_be_in_set("v", [-500], on_fail="quarantine")


@each_way
def test_bad_rows_are_kept_once_with_all_their_reasons(source, disposition, key):
    runs = [load(checked(source, key=key), write_disposition=disposition) for _ in range(2)]
    assert [(run.rows_loaded, run.rows_quarantined, run.mark) for run in runs] == [(1, 2, 2), (0, 0, 2)]
    assert copied("id, len(_failed)", KEPT) == [(2, 1), (3, 2)]
    assert query(f"SELECT count(*) FROM {KEPT} JOIN _sql_source_loads ON _load_id = load_id") == [(2,)]


@pytest.mark.parametrize("disposition", ["merge", "append"])
def test_a_corrected_row_clears_its_entry(source, disposition):
    load(checked(source), write_disposition=disposition)
    source.run("UPDATE t SET v = 5 WHERE id = 2", "UPDATE t SET v = -6, n = 3 WHERE id = 3")
    load(checked(source), write_disposition=disposition)
    assert (ids(), copied("id, v", KEPT)) == ([1, 2], [(3, -6)])


def test_a_quarantined_update_leaves_the_older_version(source):
    load(checked(source))
    source.run("UPDATE t SET v = -1, n = 5 WHERE id = 1")
    load(checked(source))
    assert (copied(), ids(KEPT)) == ([(1, 1, 5)], [1, 2, 3])
    source.run("UPDATE t SET v = 5, n = 1 WHERE id = 1")
    load(checked(source))
    assert ids(KEPT) == [2, 3]


def test_a_correction_that_equality_overlooks_is_judged_again(postgres):
    postgres.run("CREATE TABLE t (id INT PRIMARY KEY, n INT, v INT, i INTERVAL[])")
    postgres.run("INSERT INTO t VALUES (1, 1, -1, '{1 mon}'), (2, 2, 2, NULL)")
    load(checked(postgres))
    postgres.run("UPDATE t SET i = '{30 days}' WHERE id = 1")
    load(checked(postgres))
    assert copied("i::VARCHAR", KEPT) == [("[30 days]",)]


def test_a_replace_resets_the_quarantine(source):
    load(checked(source, cursor=None))
    source.run("DELETE FROM t WHERE id = 3")
    load(checked(source, cursor=None))
    assert ids(KEPT) == [2]
    source.run("DELETE FROM t WHERE id = 2")
    load(checked(source, cursor=None))
    assert ids(KEPT) == []


@pytest.mark.parametrize(("disposition", "key"), [("merge", None), ("append", ()), ("replace", None)])
def test_a_replay_loads_what_passes_now_and_reruns_no_map(source, disposition, key):
    def resource(lowest):
        return checked(source, lowest, key=key).add_map(lambda row: row | {"id": row["id"] * 10})

    load(resource(0), write_disposition=disposition)
    for expected in (1, 0):
        info = pipeline().replay_quarantine(resource(-10)).tables["t"]
        assert (info.rows_loaded, info.rows_quarantined) == (expected, 1)
    load(resource(-10), write_disposition=disposition)
    assert (ids(), ids(KEPT)) == ([10, 20], [30])


@pytest.mark.parametrize("cursor", ["0", "NULL"])
def test_a_replay_loads_a_back_dated_update(source, cursor):
    load(checked(source))
    source.run(f"UPDATE t SET v = -1, n = {cursor} WHERE id = 1")
    load(checked(source))
    pipeline().replay_quarantine(checked(source, -10))
    assert (copied("id, v"), ids(KEPT)) == ([(1, -1), (2, -5)], [3])


@pytest.mark.parametrize("cursor", [0, 9])
def test_a_replay_never_overwrites_a_newer_row(source, cursor):
    load(checked(source))
    source.run(f"UPDATE t SET v = 99, n = {cursor} WHERE id = 2")
    load(checked(source))
    pipeline().replay_quarantine(checked(source, -10))
    assert (copied("id, v"), ids(KEPT)) == ([(1, 5), (2, 99)], [3])


@pytest.mark.parametrize("bounds", [{"initial_value": 5}, {"initial_value": 0, "end_value": 2}])
def test_a_replay_never_overwrites_a_version_that_was_appended_later(sqlite, bounds):
    sqlite.run("CREATE TABLE t (id INTEGER, n INTEGER, v INTEGER)")
    sqlite.insert("t", [(1, 1, -1), (1, 2, 1), (2, 1, -2), (3, 9, 3)])
    load(checked(sqlite))
    load(checked(sqlite, key="id", **bounds))
    pipeline().replay_quarantine(checked(sqlite, -10, key="id", initial_value=5))
    assert copied("id, v") == [(1, 1), (2, -2), (3, 3)]


@pytest.mark.parametrize("loads_first", [True, False])
def test_a_replay_skips_an_old_version_that_an_earlier_release_left(source, loads_first):
    resource = checked(source).apply_hints(write_disposition="merge")
    load(resource)
    source.run("DELETE FROM t WHERE id = 2")
    query("INSERT INTO t VALUES (2, 9, 99)")
    query("""UPDATE _sql_source_state SET state = json_merge_patch(state, '{"counts_unfit": false}')""")
    if loads_first:
        load(resource)
    pipeline().replay_quarantine(checked(source, -10))
    assert copied("id, v") == [(1, 5), (2, 99)]


def test_a_column_with_a_value_only_in_quarantine_keeps_its_type():
    def rows(*data):
        resource = sql_source.resource(list(data), name="t")
        return resource.expect_column_values_to_be_between("n", 0, on_fail="quarantine")

    load(rows({"n": 1, "code": None}, {"n": -1, "code": "abc"}))
    load(rows({"n": 2, "code": 5}))
    assert (copied("n, code"), copied("code", KEPT)) == ([(1, None), (2, "5")], [("abc",)])


def test_the_quarantine_follows_the_schema(source):
    load(checked(source))
    source.run("ALTER TABLE t ADD w TEXT", "INSERT INTO t VALUES (4, 3, -0.5, 'x')")
    assert load(checked(source)).rows_quarantined == 1
    assert copied("id, v, w", KEPT) == [(2, -5, None), (3, -500, None), (4, -0.5, "x")]


def test_an_unfit_key_quarantines_its_row(mysql):
    mysql.run(
        "SET sql_mode = ''",
        "CREATE TABLE t (day DATE PRIMARY KEY, n INT)",
        "INSERT INTO t VALUES ('0000-00-00', 1), ('2024-00-00', 1), ('2024-01-01', 1)",
    )
    runs = [load(table(mysql, "n")) for _ in range(2)]
    assert [(run.rows_loaded, run.rows_quarantined, run.unfit_values) for run in runs] == [
        (1, 2, 2),
        (0, 0, 0),
    ]
    assert copied("_failed", KEPT) == [(["unfit_key"],)] * 2
    assert copied("value", "_sql_source_unfit") == [("0000-00-00",), ("2024-00-00",)]


def test_uniqueness_holds_across_runs(source):
    load(table(source, "n"))
    source.insert("t", [(4, 3, 5), (5, 3, 6)])
    with pytest.raises(CheckFailed):
        load(table(source, "n").expect_column_values_to_be_unique("v"))
    load(table(source, "n").expect_column_values_to_be_unique("v", on_fail="quarantine"))
    assert (ids(), ids(KEPT)) == ([1, 2, 3, 5], [4])


@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"dry_run": True}])
def test_a_parent_table_loads_first(source, options):
    source.run("CREATE TABLE a (t_id INTEGER)", "INSERT INTO a VALUES (1), (2), (7)")
    tables = sql_database(source.url)
    tables.t.expect_column_values_to_be_between("v", 0, on_fail="quarantine")
    tables.a.expect_column_values_to_exist_in("t_id", "t", "id", on_fail="quarantine")
    assert pipeline().run(tables, **options).tables["a"].rows_quarantined == 2


def test_a_hooks_state_commits_and_rolls_back_with_the_load(source):
    totals = []

    def few(chunk, state):
        state["rows"] = state.get("rows", 0) + len(chunk)
        totals.append(state["rows"])
        return state["rows"] < 5

    load(table(source, "n").add_check(few))
    source.insert("t", [(4, 3, 0), (5, 3, 0)])
    with pytest.raises(CheckFailed):
        load(table(source, "n").add_check(few))
    source.run("DELETE FROM t WHERE id = 5")
    load(table(source, "n").add_check(few))
    assert totals == [3, 5, 4]
