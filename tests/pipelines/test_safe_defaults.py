"""With default settings, a run destroys no row and hides no bad value."""

import json

import pytest

import sql_source
from sql_source import CheckFailed, ConfigError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table


def fill(db, rows=3):
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, v VARCHAR(20))")
    db.insert("t", [(n, n, f"v{n}") for n in range(1, rows + 1)])


@pytest.mark.parametrize("runs_between", [False, True])
def test_two_rows_with_a_null_key_are_refused_or_both_appended(sqlite, runs_between):
    sqlite.run(
        "CREATE TABLE t (id TEXT PRIMARY KEY, n INTEGER)", "INSERT INTO t VALUES (NULL, 1), ('a', 900000)"
    )
    if runs_between:
        load(table(sqlite, "n"))
    sqlite.run("INSERT INTO t VALUES (NULL, 900001)")
    with pytest.raises(CheckFailed, match="share a value of the key"):
        load(table(sqlite, "n"))
    load(table(sqlite, "n"), write_disposition="append")
    assert copied("n") == [(1,), (900_000,), (900_001,)]


@pytest.mark.parametrize(
    ("type_", "first", "second"), [("DATETIME", "'2024-01-01'", "'2024-01-01 00:00:00'"), ("", "1", "'1'")]
)
def test_two_sqlite_keys_that_load_as_one_are_refused(sqlite, type_, first, second):
    sqlite.run(f"CREATE TABLE t (id {type_} PRIMARY KEY, n INTEGER)", f"INSERT INTO t VALUES ({first}, 1)")
    load(table(sqlite, "n"))
    sqlite.run(f"INSERT INTO t VALUES ({second}, 2)")
    with pytest.raises(CheckFailed, match="share 1 value of the key"):
        load(table(sqlite, "n"))
    assert copied("n") == [(1,)]


def test_a_merge_goes_on_when_the_source_drops_its_key(postgres):
    fill(postgres)
    load(table(postgres, "n"))
    postgres.run("ALTER TABLE t DROP CONSTRAINT t_pkey")
    for n in (8, 9):
        postgres.run(f"UPDATE t SET n = {n} WHERE id = 1")
        assert load(table(postgres, "n")).disposition == "merge"
    assert copied("id, n") == [(1, 9), (2, 2), (3, 3)]
    postgres.run("INSERT INTO t VALUES (1, 10, 'another')")
    with pytest.raises(CheckFailed, match="share a value of the key"):
        load(table(postgres, "n"))


def test_a_merge_does_not_turn_into_an_append_when_its_key_is_excluded(sqlite):
    fill(sqlite)
    load(table(sqlite, "n"))
    with pytest.raises(ConfigError, match="was merged on id"):
        load(
            sql_source.sql_table(
                sqlite.url, "t", incremental=sql_source.incremental("n"), excluded_columns=["id"]
            )
        )


def test_a_limited_read_replaces_a_larger_table_only_if_asked(sqlite):
    fill(sqlite, 50)
    trial = table(sqlite).add_limit(5, count_rows=True)
    assert [load(trial).rows_loaded for _ in range(2)] == [5, 5]
    load(table(sqlite))
    with pytest.raises(ConfigError, match="50 rows with at most 5"):
        load(trial)
    assert load(trial, dry_run=True).rows_loaded == 5
    assert len(ids()) == 50
    assert load(trial, write_disposition="replace").rows_loaded == len(ids()) == 5


def test_rows_with_no_cursor_value_are_counted_when_they_are_left_out(db):
    fill(db)
    db.run("UPDATE t SET n = NULL WHERE id > 1")
    info = load(table(db, "n", on_cursor_value_missing="exclude"))
    assert (info.rows_loaded, info.rows_filtered) == (1, 2)


@pytest.fixture
def shards(sqlite):
    fill(sqlite)
    sqlite.run(
        "CREATE TABLE u (id INTEGER PRIMARY KEY, n INTEGER, v VARCHAR(20))",
        "INSERT INTO u VALUES (7, 7, 'u')",
    )
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    load(table(sqlite, "n"))
    other.run(table(sqlite, "n", "u").with_name("t"))
    return other


@pytest.mark.parametrize("how", ["repair", "refresh", "replace"])
def test_another_pipelines_rows_are_not_deleted(sqlite, shards, how):
    def act():
        if how == "repair":
            pipeline().reconcile(table(sqlite, "n"), repair=True)
        else:
            load(table(sqlite, "n") if how == "refresh" else table(sqlite), refresh=how == "refresh")

    with pytest.raises(ConfigError, match="sql-source pipeline other drop t"):
        act()
    assert shards.drop("t") == []
    assert ids() == [1, 2, 3, 7]
    act()
    assert ids() == [1, 2, 3]


@pytest.mark.parametrize("with_source", [False, True])
def test_a_dry_run_leaves_a_package_pending(sqlite, project, with_source):
    fill(sqlite)
    pipeline().extract(table(sqlite))
    info = pipeline().run(table(sqlite) if with_source else None, dry_run=True)
    assert info.tables["t"].status == "checked"
    assert not (project / "copy.duckdb").exists()
    assert pipeline().load().tables["t"].rows_loaded == 3


@pytest.fixture
def infinite(postgres):
    postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, x numeric, y int)",
        "INSERT INTO t VALUES (1, 1, 1), (2, 'Infinity', 1), (3, NULL, 1)",
    )
    return postgres


@pytest.mark.parametrize(
    "check",
    [
        lambda t: t.expect_column_values_to_be_between("x", 0, 9),
        lambda t: t.expect_column_pair_values_to_be_equal("x", "y", row_condition="id < 3"),
        lambda t: t.expect_column_values_to_be_unique("x"),
        lambda t: t.expect_column_max_to_be_between("x", 0, 9),
    ],
)
def test_an_unfit_value_is_unexpected_for_checks_on_its_column(infinite, check):
    with pytest.raises(CheckFailed, match="1 check failed"):
        load(check(table(infinite).expect_column_values_to_be_between("y", 0).expect_column_to_exist("x")))


def test_an_unfit_value_stays_in_quarantine_through_a_replay(infinite):
    def checked():
        return table(infinite, "id").expect_column_values_to_be_between("x", 0, 9, on_fail="quarantine")

    assert [load(checked()).rows_quarantined for _ in range(2)] == [1, 0]
    pipeline().replay_quarantine(checked())
    assert (ids(), ids("t__quarantine")) == ([1, 3], [2])
    pipeline().replay_quarantine(table(infinite, "id"))
    assert (ids(), len(copied("*", "_sql_source_unfit"))) == ([1, 2, 3], 1)


def test_a_replay_ignores_padding_too(postgres):
    postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, state char(6))", "INSERT INTO t VALUES (1, 'open'), (2, 'shut')"
    )
    load(table(postgres).expect_column_values_to_be_in_set("state", ["open"], on_fail="quarantine"))
    pipeline().replay_quarantine(table(postgres).expect_column_values_to_be_in_set("state", ["shut"]))
    assert ids() == [1, 2]


@pytest.mark.parametrize("backend", ["pandas", "pyarrow"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_many_unfit_texts_go_through_a_tables_map_or_filter_together(sqlite, backend, is_mapped):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, at DATETIME)")
    sqlite.insert("t", [(n, f"odd {n}" if n % 2 else "2024-01-01") for n in range(4000)])
    calls = []

    def keep(rows):
        calls.append(len(rows))
        return [
            id_ % 3 > 0 for id_ in (rows["id"].tolist() if backend == "pandas" else rows["id"].to_pylist())
        ]

    resource = sql_source.sql_table(sqlite.url, "t", backend=backend).add_filter(keep)
    info = load(resource.add_map(lambda rows: rows) if is_mapped else resource)
    assert len(calls) <= 2
    unfit = [(json.loads(key)["id"], text) for key, text in copied("row_key, value", "_sql_source_unfit")]
    assert sorted(unfit) == [(n, None if is_mapped else f"odd {n}") for n in range(1, 4000, 2) if n % 3]
    assert ("withheld" in str(info.notes)) == is_mapped


def test_a_refresh_forgets_the_values_that_earlier_runs_quoted(sqlite, project):
    fill(sqlite)
    sqlite.run("UPDATE t SET v = 'hush-hush' WHERE id = 1")
    load(table(sqlite).expect_column_values_to_match_regex("v", "^v", on_fail="warn"))
    with pytest.raises(CheckFailed, match="hush-hush"):
        load(table(sqlite).expect_column_values_to_match_regex("v", "^v"))
    load(table(sqlite).add_map(lambda row: row | {"v": "masked"}), refresh="drop_data")
    records = [query(f"SELECT t::VARCHAR FROM _sql_source_{name} t") for name in ("loads", "checks", "state")]
    assert [len(rows) for rows in records] == [3, 2, 1]
    files = [file.read_bytes() for file in (project / "uncommitted").rglob("*") if file.is_file()]
    assert "hush-hush" not in str(records) and not any(b"hush-hush" in text for text in files)


def test_a_suite_that_nearly_names_a_table_is_not_passed_over_in_silence(sqlite, project, caplog):
    sqlite.run("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
    for name in ("order", "customers"):
        (project / f"{name}.json").write_text('{"expectations": []}')
    sql_source.sql_database(sqlite.url).add_suites(".")
    assert caplog.messages == ["No table here uses order.json. If it is for orders, rename it orders.json."]
