"""A row that comes back under another key must not be in the table twice."""

import hashlib
import uuid

import pytest

from sql_source import CheckFailed, ConfigError, SourceError, sql_table
from tests.pipelines.copies import copied, load, pipeline, table

BLIND = {"postgres": "CITEXT", "mysql": "VARCHAR(9)", "sqlite": "TEXT COLLATE NOCASE"}
STRICT = {"postgres": "TEXT", "mysql": "VARCHAR(9) COLLATE utf8mb4_bin", "sqlite": "TEXT"}


def users(db, type_, key="name"):
    if db.kind == "postgres":
        db.run("CREATE EXTENSION citext")
    db.run(f"CREATE TABLE t (team INTEGER, name {type_}, n INTEGER, PRIMARY KEY ({key}))")
    db.insert("t", [(1, "bob", 1), (1, "eve", 2)])
    return table(db, "n")


@pytest.mark.parametrize("key", ["name", "name, team", "team, name"])
def test_a_key_in_another_letter_case_replaces_its_row(db, key):
    resource = users(db, BLIND[db.kind], key)
    load(resource.expect_column_values_to_be_unique("n"))
    db.run("UPDATE t SET name = 'Bob' WHERE n = 1")
    assert load(resource).rows_deleted == 1
    assert copied() == [(1, "Bob", 1), (1, "eve", 2)]


@pytest.mark.parametrize("name", ["bob ", "BÖB"])
def test_mysql_ignores_spaces_and_accents_too(mysql, name):
    load(resource := users(mysql, "VARCHAR(9) COLLATE utf8mb4_general_ci"))
    mysql.run(f"UPDATE t SET name = '{name}' WHERE n = 1")
    load(resource)
    assert copied("name") == [(name,), ("eve",)]


def test_keys_that_the_source_tells_apart_both_stay(db):
    load(resource := users(db, STRICT[db.kind]))
    db.insert("t", [(1, "Bob", 3)])
    load(resource)
    assert copied("name") == [("Bob",), ("bob",), ("eve",)]


@pytest.mark.parametrize("charset", ["ascii", "cp1251"])
def test_a_character_set_without_accents_may_ignore_letter_case(mysql, charset):
    load(resource := users(mysql, f"VARCHAR(9) CHARSET {charset}"))
    mysql.run("UPDATE t SET name = 'Bob' WHERE n = 1")
    load(resource)
    assert copied("name") == [("Bob",), ("eve",)]


@pytest.mark.parametrize(("collations", "name"), [(STRICT, "Bob"), (BLIND, "böb")])
def test_a_deleted_row_stays_if_the_source_would_tell_the_new_key_from_it(db, collations, name):
    swedish = " COLLATE utf8mb4_swedish_ci" if db.kind == "mysql" and collations is BLIND else ""
    load(resource := users(db, collations[db.kind] + swedish).apply_hints(on_delete="keep"))
    db.run(f"UPDATE t SET name = '{name}' WHERE n = 1")
    load(resource)
    assert copied("name") == sorted([("bob",), (name,), ("eve",)])


def test_a_key_that_a_map_changed_in_an_earlier_run_stays(sqlite):
    resource = users(sqlite, BLIND["sqlite"]).add_map(lambda row: row | {"name": row["name"].strip()})
    sqlite.insert("t", [(1, "rene ", 3), (1, "zoe", 900_000)])
    load(resource)
    sqlite.insert("t", [(1, "rené", 900_001)])
    load(resource)
    assert copied("name") == [("bob",), ("eve",), ("rene",), ("rené",), ("zoe",)]


def test_a_blind_collation_may_still_tell_accents_and_teams_apart(sqlite):
    load(resource := users(sqlite, BLIND["sqlite"], "team, name"))
    sqlite.insert("t", [(1, "böb", 3), (2, "Bob", 4)])
    load(resource)
    assert copied() == sorted(sqlite.rows("SELECT * FROM t"))


def test_many_keys_are_spelled_anew_at_once(sqlite):
    resource = users(sqlite, BLIND["sqlite"])
    sqlite.insert("t", [(1, f"user {n}", n) for n in range(1500)])
    load(resource)
    sqlite.run("UPDATE t SET name = upper(name) WHERE n > 1")
    load(resource)
    assert copied() == sorted(sqlite.rows("SELECT * FROM t"))


def test_a_package_closes_the_old_spelling_in_a_history(sqlite):
    resource = users(sqlite, BLIND["sqlite"]).apply_hints(write_disposition={"strategy": "scd2"})
    load(resource)
    sqlite.run("UPDATE t SET name = 'Bob' WHERE n = 1")
    pipeline().extract(resource)
    pipeline().load()
    assert copied("name, _dlt_valid_to IS NULL") == [("Bob", True), ("bob", False), ("eve", True)]


def test_a_corrected_spelling_clears_its_quarantine_entry(sqlite):
    resource = users(sqlite, BLIND["sqlite"])
    load(resource.expect_column_values_to_match_regex("name", "^[eB]", on_fail="quarantine"))
    sqlite.run("UPDATE t SET name = 'Bob' WHERE n = 1")
    load(resource)
    assert (copied("name"), copied("name", "t__quarantine")) == ([("Bob",), ("eve",)], [])


def test_a_key_that_only_looks_like_text_is_merged(postgres):
    postgres.run("CREATE TYPE mood AS ENUM ('ok')", "CREATE TABLE t AS SELECT 'ok'::mood AS m, 1 AS n")
    resource = sql_table(postgres.url, "t", query="SELECT * FROM t", primary_key="m")
    assert [load(resource, write_disposition="merge").rows_loaded for _ in range(2)] == [1, 0]


def salted(salt):
    return lambda row: row | {"name": hashlib.sha256(f"{salt}{row['name']}".encode()).hexdigest()}


@pytest.mark.parametrize(("disposition", "key"), [("merge", None), ("append", None), ("append", ())])
def test_a_new_salt_is_refused_until_a_refresh(sqlite, disposition, key):
    def run(salt, **options):
        return load(
            table(sqlite, "n", key=key).add_map(salted(salt)), write_disposition=disposition, **options
        )

    users(sqlite, "TEXT")
    run("old")
    sqlite.insert("t", [(1, "new", 3)])
    with pytest.raises(ConfigError, match=r"another name .* refresh"):
        run("new")
    assert run("old").rows_loaded == 1
    assert [run("new", refresh=True).rows_loaded, run("new").rows_loaded] == [3, 0]


def test_with_no_cursor_new_rows_may_look_like_old_ones(sqlite):
    users(sqlite, "TEXT")
    for names in ("ab", "cd", "efghijkl", "mnopqrst"):
        sqlite.run("DELETE FROM t")
        sqlite.insert("t", [(1, name, n % 3) for n, name in enumerate(names)])
        info = load(table(sqlite).add_map(salted("")), write_disposition="merge")
        assert info.rows_loaded == info.rows_read > 0


def test_with_no_cursor_a_new_salt_is_seen_by_rows_that_differ_in_the_clear(sqlite):
    users(sqlite, "TEXT")
    sqlite.insert("t", [(1, "zoe", 3)])
    load(table(sqlite).add_map(salted("old")), write_disposition="merge")
    with pytest.raises(ConfigError, match="another name"):
        load(table(sqlite).add_map(salted("new")), write_disposition="merge")


def test_a_map_that_never_repeats_itself_is_refused_on_a_keyless_table(sqlite):
    users(sqlite, "TEXT")
    load(resource := table(sqlite, "n", key=()).add_map(lambda row: row | {"tag": uuid.uuid4().hex}))
    with pytest.raises(ConfigError, match="another tag"):
        load(resource)


def test_a_masked_table_may_lose_all_its_rows_to_new_ones(sqlite):
    load(resource := users(sqlite, "TEXT").add_map(salted("")))
    sqlite.run("DELETE FROM t", "INSERT INTO t VALUES (1, 'new', 3)")
    assert load(resource).rows_loaded == 1


def test_reconcile_finds_keys_that_a_map_made_equal_in_different_runs(sqlite):
    users(sqlite, "TEXT")
    load(resource := table(sqlite, "n").add_map(lambda row: row | {"name": row["name"][0]}))
    sqlite.insert("t", [(1, "bill", 900_000)])
    with pytest.raises(CheckFailed, match="distinct keys distinct"):
        pipeline().reconcile(resource)


def test_a_login_that_sees_only_some_columns_must_name_them(mysql):
    users(mysql, "VARCHAR(9)")
    login = f"u{uuid.uuid4().hex[:12]}"
    mysql.run(f"CREATE USER {login}@'127.0.0.1'", f"GRANT SELECT (team, n) ON t TO {login}@'127.0.0.1'")
    url = mysql.engine.url._replace(username=login, password=None)
    with pytest.raises(SourceError, match=r"included_columns\. It can see: team, n\."):
        load(sql_table(url, "t"))
    load(sql_table(url, "t", included_columns=["n"]))
    assert copied() == [(1,), (2,)]


@pytest.mark.parametrize(("first", "second"), [([7, 8], ["7.1", "008"]), (["7.1", "008"], [7, 8])])
def test_given_rows_whose_keys_differ_in_type_are_all_kept(first, second):
    for keys in (first, second):
        load([{"id": key} for key in keys], table_name="t", write_disposition="merge", primary_key="id")
    assert copied() == [("008",), ("7",), ("7.1",), ("8",)]


def test_a_merge_does_not_guess_which_appended_row_is_the_newest():
    def merge(*rows):
        load(list(rows), table_name="t", write_disposition="merge", primary_key="id")

    load([{"id": 1, "v": "old"}, {"id": 1, "v": "new"}, *[{"id": 2, "v": "twice"}] * 2], table_name="t")
    with pytest.raises(ConfigError, match="different rows for 1 value of the key"):
        merge({"id": 3, "v": "other"})
    assert len(copied()) == 4
    merge({"id": 1, "v": "newest"})
    assert copied() == [(1, "newest"), (2, "twice")]
