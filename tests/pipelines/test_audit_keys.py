"""The audit of a table that is too large to read whole, with every kind of key, cursor and map."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
import sqlalchemy as sa

import sql_source
from sql_source import ConfigError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table, timestamp
from tests.pipelines.test_audit import STEP, drift, fill, problems, source_rows
from tests.pipelines.test_formats import FORMATS, SOURCE, source


def rotate(resource, runs=4):
    for _ in range(runs):
        load(resource)


def numbers(name="t"):
    return [n // STEP for (n,) in copied("n", name)]


def key_of(db, kind):
    """The key's columns, and a function from a number to its values. The two orders are unrelated."""
    is_postgres = db.kind == "postgres"
    return {
        "composite": (["INTEGER", "VARCHAR(9)"], lambda i: f"{i % 3 - 1}, '{'aB'[i % 2]}{i}'"),
        "integers": (["INTEGER", "BIGINT"], lambda i: f"{i % 3 - 1}, {-i}"),
        "text": (["VARCHAR(20)"], lambda i: f"'{'é_Z %a'[i % 6]}''{i}'"),
        "uuid": (
            ["UUID" if is_postgres else "CHAR(36)"],
            lambda i: f"'{i * 7 % 16:x}0000000-0000-4000-8000-{i:012}'",
        ),
        "binary": (
            ["BYTEA" if is_postgres else "VARBINARY(4)" if db.kind == "mysql" else "BLOB"],
            lambda i: ("'\\x{:02x}00'" if is_postgres else "x'{:02x}00'").format(i * 92 % 251),
        ),
        "time": ([timestamp(db)], lambda i: f"'2024-03-31 02:00:00.{i * 7 % 16:06}'"),
        "decimal": (["DECIMAL(6, 2)"], lambda i: f"{i * 7 % 16 - 8}.25"),
    }[kind]


@pytest.mark.parametrize("kind", ["composite", "integers", "text", "uuid", "binary", "time", "decimal"])
def test_slices_follow_any_key(db, kind):
    types, values = key_of(db, kind)
    names = ["k", "l"][: len(types)]
    columns = ", ".join(f"{name} {type_} NOT NULL" for name, type_ in zip(names, types, strict=True))
    db.run(f"CREATE TABLE t ({columns}, n BIGINT NOT NULL, v INTEGER, PRIMARY KEY ({', '.join(names)}))")
    db.run("INSERT INTO t VALUES " + ", ".join(f"({values(i)}, {i * STEP}, 0)" for i in range(1, 9)))
    resource = table(db, "n").apply_hints(audit_rows=3)
    load(resource)
    db.run(
        f"DELETE FROM t WHERE n IN ({2 * STEP}, {5 * STEP})",
        f"UPDATE t SET v = 1 WHERE n = {3 * STEP}",
        f"INSERT INTO t VALUES ({values(0)}, 0, 0)",
    )
    rotate(resource, 3)
    assert (copied("n, v"), numbers("t__deleted")) == (sorted(db.rows("SELECT n, v FROM t")), [2, 5])


def test_a_key_with_a_null_is_deleted_only_when_it_has_left(db):
    db.run(
        "CREATE TABLE t (a INTEGER, b INTEGER, n BIGINT NOT NULL)",
        f"INSERT INTO t VALUES (NULL, 1, {STEP}), (4, NULL, {2 * STEP}), (5, NULL, {3 * STEP})",
        "INSERT INTO t VALUES " + ", ".join(f"({i}, 1, {(i + 3) * STEP})" for i in range(1, 6)),
    )
    resource = table(db, "n", key=["a", "b"]).apply_hints(audit_rows=2)
    load(resource)
    db.run("DELETE FROM t WHERE a = 5 AND b IS NULL")
    rotate(resource)
    assert (numbers(), numbers("t__deleted")) == ([1, 2, 4, 5, 6, 7, 8], [3])


def test_a_boundary_that_duckdb_cannot_read_deletes_nothing(postgres):
    postgres.run(
        "CREATE TABLE t (day date PRIMARY KEY, n bigint NOT NULL)",
        f"INSERT INTO t SELECT date '0044-03-15 BC' + i * 300000, i * {STEP} FROM generate_series(0, 3) i",
    )
    resource = table(postgres, "n").apply_hints(audit_rows=1)
    rotate(resource, 3)
    assert (numbers(), "t__deleted" in pipeline().dataset().tables) == ([0, 1, 2, 3], False)


@pytest.mark.parametrize("audit_rows", [None, 3])
def test_a_named_key_with_versions_keeps_the_newest_that_the_source_has(db, audit_rows):
    versions = [(id_, (id_ + 10 * age) * STEP, f"v{age}") for id_ in range(1, 5) for age in (2, 0, 1)]
    db.run("CREATE TABLE t (id INTEGER NOT NULL, n BIGINT NOT NULL, v VARCHAR(9))")
    db.insert("t", versions)
    resource = table(db, "n", key="id").apply_hints(audit_rows=audit_rows)
    load(resource)
    db.run(
        "DELETE FROM t WHERE id = 1 OR (id = 2 AND v = 'v2')",
        "UPDATE t SET v = 'old' WHERE id = 3 AND v = 'v0'",
        "INSERT INTO t VALUES (4, 1, 'older'), (5, 1, 'late')",
    )
    rotate(resource)
    assert (copied("id, v"), ids("t__deleted")) == ([(2, "v1"), (3, "v2"), (4, "v2"), (5, "late")], [1])


@pytest.mark.parametrize("audit_rows", [None, 3])
@pytest.mark.parametrize(("cursor", "direction"), [("n", min), ("v", max), ("v", min)])
def test_falling_and_text_cursors_are_audited(db, cursor, direction, audit_rows):
    fill(db)
    db.run("UPDATE t SET v = id + 5")  # the text '10' sorts before '9'
    resource = table(db, cursor, last_value_func=direction).apply_hints(audit_rows=audit_rows)
    load(resource)
    drift(db)
    db.run(f"INSERT INTO t VALUES (6, {9 * STEP}, '11')", "UPDATE t SET n = n + 1 WHERE id = 4")
    rotate(resource, 2 if audit_rows else 1)
    assert (copied(), ids("t__deleted")) == (source_rows(db), [1])


@pytest.mark.parametrize(
    ("type_", "first", "later"),
    [
        ("BIGINT", "999999999", "2"),
        ("UUID", "'f0000000-0000-4000-8000-000000000000'", "'10000000-0000-4000-8000-000000000000'"),
        ("TEXT", "'9'", "'10'"),
        ("TIMESTAMP", "'2024-03-10 03:00:01'", "'2024-03-10 01:59:59'"),
    ],
)
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_row_behind_a_misleading_mark_arrives(postgres, type_, first, later, key):
    postgres.run(f"CREATE TABLE t (id int {key}, c {type_})", f"INSERT INTO t VALUES (1, {first})")
    load(table(postgres, "c"))
    postgres.run(f"INSERT INTO t VALUES (2, {later})")
    rotate(table(postgres, "c"), 2)
    assert ids() == [1, 2]


@pytest.mark.parametrize("threads", [False, True])
def test_a_table_that_is_read_in_pieces_is_audited(db, threads, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "2")
    fill(db)
    resource = table(db, "n").expect_column_values_to_be_in_set("v", ["v", "late"])
    with ThreadPoolExecutor(2) as pool:
        load(resource, executor=pool if threads else None)
        drift(db)
        load(resource, executor=pool if threads else None)
    assert (ids(), ids("t__deleted"), ids("t__quarantine")) == ([0, 2, 3, 4, 5], [1], [2])


def test_a_declared_table_is_a_table_like_any_other(postgres):
    metadata = sa.MetaData()
    sa.Table("t", metadata, sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", sa.BigInteger))
    fill(postgres, 10_500)
    resource = sql_source.sql_table(postgres.url, "t", None, metadata, sql_source.incremental("n"))
    load(resource)
    drift(postgres)
    assert load(resource).rows_audited == 2
    assert (ids()[:2], ids("t__deleted"), metadata.tables["t"].info) == ([0, 2], [1], {})


def test_a_dataset_of_format_2_keeps_its_rows_and_asks():
    with duckdb.connect("copy.duckdb") as db:
        db.execute(FORMATS[1].read_text())
    tables = source(SOURCE + "DELETE FROM t WHERE id = 1;")
    assert "Set on_delete" in load(tables.t).warnings[0]
    assert (ids(), problems()) == ([1, 3], {"on_delete_unset": 1, "unfit_values": 1})
    load(tables.t.apply_hints(on_delete="archive"))
    assert (ids(), ids("t__deleted"), problems()) == ([3], [1], {})


def test_choosing_on_delete_ends_the_problem_of_a_table_in_rotation(sqlite):
    fill(sqlite)
    load(table(sqlite).with_name("other"))
    query("CREATE TABLE t AS FROM other UNION ALL SELECT 99, 1, 'purged'")
    rotate(table(sqlite, "n").apply_hints(audit_rows=2), 2)
    assert problems() == {"on_delete_unset": 1}
    load(table(sqlite, "n").apply_hints(audit_rows=2, on_delete="archive"))
    assert (ids("t__deleted"), problems()) == ([99], {})


def test_small_slices_do_not_add_up_to_a_mass_delete(sqlite):
    fill(sqlite, 3000)
    resource = table(sqlite, "n").apply_hints(audit_rows=100)
    load(resource)
    sqlite.run("DELETE FROM t WHERE id % 4 > 0")
    rotate(resource, 2)
    assert (len(ids()), list(problems())) == (3000, ["mass_delete"])


def test_rejected_rows_hide_no_delete(postgres):
    fill(postgres, 10_500)
    resource = table(postgres, "n").add_filter(lambda row: row["id"] != 7)
    load(resource)
    postgres.run("DELETE FROM t WHERE id = 1")
    load(resource)
    assert ids()[:6] == [2, 3, 4, 5, 6, 8]


def test_rows_that_a_new_filter_rejects_stay_a_problem_while_they_are_held(postgres):
    fill(postgres, 10_500)
    load(table(postgres, "n"))
    resource = table(postgres, "n").add_filter(lambda row: row["id"] > 10_000)
    rotate(resource, 2)
    assert problems() == {"mass_delete": 10_000}
    pipeline().reconcile(resource, repair=True)
    assert (len(ids()), problems()) == (500, {})


@pytest.mark.parametrize("hints", [{"incremental": sql_source.incremental("n")}, {"changes": "scan"}])
def test_a_forgotten_mask_on_the_key_is_refused(sqlite, hints):
    fill(sqlite)
    load(table(sqlite).apply_hints(**hints).add_map(lambda row: row | {"id": -row["id"]}))
    with pytest.raises(ConfigError, match="drop_data"):
        load(table(sqlite).apply_hints(**hints))
    assert ids() == [-5, -4, -3, -2, -1]


def blank(row, columns):
    return row | dict.fromkeys(columns, "#")


class Blanker:
    def __init__(self, columns):
        self.columns = columns

    def __call__(self, row):
        return blank(row, self.columns)


def through_a_helper(columns):
    def helper(row):
        return blank(row, columns)

    return lambda row: helper(row)


@pytest.mark.parametrize(
    "masking",
    [
        lambda columns: functools.partial(blank, columns=columns),
        Blanker,
        lambda columns: Blanker(columns).__call__,
        through_a_helper,
    ],
)
def test_a_map_whose_list_of_columns_changes_is_a_new_map(sqlite, masking):
    fill(sqlite)
    for columns in ([], ["v"], [], []):
        load(table(sqlite, "n").apply_hints(audit_rows=2).add_map(masking(columns)))
    assert (copied("DISTINCT v"), problems()) == ([("#",)], {"step_removed": 0})


@pytest.mark.parametrize(("rows", "audit_rows"), [(5, None), (3000, 2000)])
def test_a_mask_that_the_environment_turns_off_unmasks_no_old_row(sqlite, monkeypatch, rows, audit_rows):
    fill(sqlite, rows)
    resource = table(sqlite, "n").add_map(lambda row: blank(row, os.environ["MASKED"].split()))
    for masked in ("v", "", ""):
        monkeypatch.setenv("MASKED", masked)
        load(resource.apply_hints(audit_rows=audit_rows))
    assert (copied("DISTINCT v"), problems()) == ([("#",)], {"step_removed": 0})


def test_a_map_that_has_nothing_left_to_change_has_not_gone(sqlite):
    fill(sqlite)
    sqlite.run("UPDATE t SET v = ' v ' WHERE id = 2")
    resource = table(sqlite, "n").add_map(lambda row: row | {"v": row["v"].strip()})
    load(resource)
    drift(sqlite)
    assert (load(resource).warnings, copied()) == ([], source_rows(sqlite))


@pytest.mark.parametrize(
    ("old", "values", "new"),
    [
        ("int", "i", "uuid USING md5(id::text)::uuid"),
        ("bytea", "decode(md5(i::text), 'hex')", "uuid USING encode(id, 'hex')::uuid"),
        ("real", "i + 0.1", "numeric"),
        ("numeric", "i + 0.1", "int"),
    ],
)
def test_keys_from_before_a_change_of_type_are_missed_in_each_run(postgres, monkeypatch, old, values, new):
    monkeypatch.setattr("sql_source.sources.sql.audit._ROWS_WITH_VERSIONS", 0)
    monkeypatch.setattr("sql_source.staging.deletes.MASS_DELETE_ROWS", 2)
    postgres.run(
        f"CREATE TABLE t (id {old} PRIMARY KEY, n bigint)",
        f"INSERT INTO t SELECT {values}, 1 FROM generate_series(1, 5) i",
    )
    load(table(postgres, "n"))
    postgres.run(f"ALTER TABLE t ALTER id TYPE {new}")
    for _ in range(2):
        load(table(postgres, "n"))
        assert (len(ids()), problems()) == (10, {"mass_delete": 5})
    pipeline().reconcile(table(postgres, "n"), repair=True)
    assert (load(table(postgres, "n")).warnings, len(ids())) == ([], 5)


def test_deletes_arrive_after_a_binary_key_becomes_text(postgres):
    postgres.run(
        "CREATE TABLE t (id bytea PRIMARY KEY, n bigint)",
        f"INSERT INTO t SELECT convert_to('é\\' || i, 'utf8'), i * {STEP} FROM generate_series(1, 5) i",
    )
    resource = table(postgres, "n").apply_hints(audit_rows=3)
    load(resource)
    postgres.run("ALTER TABLE t ALTER id TYPE text USING convert_from(id, 'utf8')")
    load(resource)
    postgres.run(f"DELETE FROM t WHERE n = {2 * STEP}")
    rotate(resource, 2)
    assert (numbers(), numbers("t__deleted")) == ([1, 3, 4, 5], [2])


@pytest.mark.parametrize(
    ("type_", "usual", "odd"),
    [("text[]", "ARRAY['red', 'dark blue']", "{{a},{b}}"), ("numeric", "trim_scale(id / 4.0)", "9" * 40)],
)
def test_a_value_that_widens_its_column_has_every_row_compared(postgres, type_, usual, odd):
    fill(postgres)
    postgres.run(f"ALTER TABLE t ALTER v TYPE {type_} USING {usual}")
    resource = table(postgres, "n").apply_hints(audit_rows=2)
    load(resource)
    postgres.run(f"UPDATE t SET v = '{odd}' WHERE id = 5")
    load(resource)
    assert copied("id, v") == postgres.rows("SELECT id, v::text FROM t ORDER BY id")
    assert load(resource).rows_audited == 0


def test_slices_follow_a_domain_over_an_enum(postgres):
    postgres.run(
        """CREATE SCHEMA "O'%d"; CREATE TYPE "O'%d"."E" AS ENUM ('z', 'm', 'a', 'n')""",
        """CREATE DOMAIN d AS "O'%d"."E"; CREATE TABLE t (k d PRIMARY KEY, n bigint)""",
        f"INSERT INTO t VALUES ('z', {STEP}), ('a', {2 * STEP}), ('n', {4 * STEP})",
    )
    resource = table(postgres, "n").apply_hints(audit_rows=2)
    load(resource)
    postgres.run("DELETE FROM t WHERE k::text = 'a'", f"INSERT INTO t VALUES ('m', {3 * STEP})")
    rotate(resource, 2)
    assert (numbers(), numbers("t__deleted")) == ([1, 3, 4], [2])
