"""What the audit and a repair leave on record, and what they leave alone."""

import functools
import uuid

import pytest

import sql_source
from sql_source import CheckFailed, ConfigError
from tests.pipelines.copies import copied, ids, load, pipeline, query, table
from tests.pipelines.test_audit import SCD2, drift, fill, mask, problems, source_rows


def test_a_table_that_is_restored_from_a_dump_is_followed_and_reported(db):
    fill(db)
    dump = source_rows(db)
    drift(db)
    load(table(db, "n"))
    db.run("DROP TABLE t", "CREATE TABLE t (id INTEGER PRIMARY KEY, n BIGINT NOT NULL, v VARCHAR(20))")
    db.insert("t", dump)
    assert load(table(db, "n")).notes == [
        "The audit found 2 rows that the cursor did not see.",
        "1 row left the source: moved to t__deleted.",
    ]
    assert copied() == dump


def test_a_repairs_deletes_are_on_record_though_another_table_fails(sqlite):
    fill(sqlite, 500)
    sqlite.run("CREATE TABLE u (id INTEGER PRIMARY KEY)")
    tables = [table(sqlite, "n"), table(sqlite, "id", "u").expect_column_values_to_be_between("id", 0)]
    pipeline().run(tables)
    sqlite.run("DELETE FROM t WHERE id <= 402", "INSERT INTO u VALUES (-1)")
    with pytest.raises(CheckFailed):
        pipeline().reconcile(tables, repair=True)
    assert query("SELECT table_name, rows_deleted FROM _sql_source_loads WHERE rows_deleted > 0") == [
        ("t", 402)
    ]
    assert len(ids()) == 98


@pytest.mark.parametrize(
    ("disposition", "standing"), [(None, {"unmasked_archive": 2}), (SCD2, {"unmasked_rows": 5})]
)
def test_clear_values_are_counted_when_a_repair_brings_the_new_mask(sqlite, disposition, standing):
    fill(sqlite)
    resource = table(sqlite, "n").apply_hints(write_disposition=disposition)
    load(resource)
    sqlite.run("DELETE FROM t WHERE id = 1")
    load(resource)
    sqlite.run("DELETE FROM t WHERE id = 2")
    pipeline().reconcile(resource.add_map(mask), repair=True)
    load(resource)
    assert problems() == standing


def test_a_column_that_the_source_dropped_keeps_its_values(sqlite):
    fill(sqlite, 3)
    load(table(sqlite, "n"))
    sqlite.run("ALTER TABLE t DROP v", "UPDATE t SET n = 7 WHERE id = 1")
    assert [load(table(sqlite, "n")).rows_loaded for _ in range(2)] == [1, 0]
    assert (copied("min(n)"), copied("DISTINCT v")) == ([(7,)], [("v",)])


def test_neither_a_repair_nor_a_refresh_deletes_from_a_shared_table(sqlite):
    fill(sqlite, 3)
    load(table(sqlite, "n"))
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    other.run(table(sqlite, "n"))
    sqlite.run("DELETE FROM t WHERE id = 1")
    with pytest.raises(ConfigError, match="other drop t"):
        pipeline().reconcile(table(sqlite, "n"), repair=True)
    with pytest.raises(ConfigError, match="other drop t"):
        load(table(sqlite, "n"), refresh="drop_data")
    assert ids() == [1, 2, 3]


def test_the_audits_rows_raise_no_warning_of_volume(sqlite):
    fill(sqlite, 1500)
    load(table(sqlite, "n"))
    for number in range(3):
        sqlite.run(f"UPDATE t SET v = '{number}' WHERE id = 1500")
        load(table(sqlite, "n"))
    sqlite.run("UPDATE t SET v = NULL")
    info = load(table(sqlite, "n"))
    assert (info.rows_loaded, info.warnings) == (1500, [])


def test_an_append_that_gains_a_key_asks_what_to_do_with_deleted_rows(postgres):
    fill(postgres, 3)
    postgres.run("ALTER TABLE t DROP CONSTRAINT t_pkey")
    load(table(postgres, "n"))
    postgres.run("ALTER TABLE t ADD PRIMARY KEY (id)")
    load(table(postgres, "n"))
    postgres.run("DELETE FROM t WHERE id = 1")
    assert "Set on_delete" in load(table(postgres, "n")).warnings[0]
    load(table(postgres, "n").apply_hints(on_delete="archive"))
    assert (ids(), problems()) == ([2, 3], {})


def setting(**values):
    return functools.partial(lambda row, **values: row | values, **values)


def tidy(row):
    return row | {"v": row["v"].upper()}


def tidy_rewritten(row):
    return {**row, "v": str.upper(row["v"])}


def load_mapped(db, maps, hints=None, **options):
    resource = table(db, "n").apply_hints(**hints or {})
    for step in maps:
        resource.add_map(step)
    return load(resource, **options)


@pytest.mark.parametrize("options", [{}, {"refresh": "drop_data"}, {"write_disposition": SCD2}])
@pytest.mark.parametrize(
    ("before", "after", "is_mask"),
    [
        ([tidy], [tidy, mask], True),
        ([tidy], [setting(v=None)], True),
        ([setting(w=1)], [setting(w=1, v="#")], True),
        ([tidy], [tidy_rewritten], False),
    ],
)
def test_old_values_are_counted_if_a_change_of_maps_hides_them(sqlite, before, after, is_mask, options):
    lasting = {name: value for name, value in options.items() if name != "refresh"}
    fill(sqlite)
    load_mapped(sqlite, before, **lasting)
    sqlite.run("DELETE FROM t WHERE id = 1")
    load_mapped(sqlite, before, **lasting)
    sqlite.run("UPDATE t SET v = 'silent' WHERE id = 2")
    load_mapped(sqlite, after, **options)
    standing = {"unmasked_rows": 5} if lasting else {"unmasked_archive": 1}
    assert problems() == (standing if is_mask else {})


@pytest.mark.parametrize("hints", [{"primary_key": ["id", "n"]}, {"write_disposition": "replace"}])
def test_old_values_are_counted_if_a_mask_grows_as_the_table_is_redefined(sqlite, hints):
    fill(sqlite)
    load_mapped(sqlite, [setting(w=1)])
    sqlite.run("DELETE FROM t WHERE id = 1")
    load_mapped(sqlite, [setting(w=1)])
    load_mapped(sqlite, [setting(w=1, v="#")], hints)
    assert problems() == {"unmasked_archive": 1}


def test_old_values_are_counted_when_a_mapped_column_is_left_out(sqlite):
    fill(sqlite)
    load_mapped(sqlite, [tidy])
    cursor = sql_source.incremental("n")
    load(sql_source.sql_table(sqlite.url, "t", incremental=cursor, excluded_columns=["v"]).add_map(dict))
    assert problems() == {"unmasked_rows": 5}


def mask_of_one_row(row):
    return mask(row) if row["id"] == 2 else row


def scramble(row):
    return row | {"v": uuid.uuid4().hex}


@pytest.mark.parametrize(
    ("before", "after", "options", "is_mask"),
    [
        ([tidy], [tidy, mask_of_one_row], {}, True),
        ([tidy], [tidy, scramble], {}, True),
        ([tidy], [tidy, mask], {"write_disposition": "replace"}, True),
        ([tidy], [tidy, setting(w=1)], {}, False),
        ([scramble], [scramble], {"refresh": "drop_data"}, False),
    ],
)
def test_the_archive_is_unmasked_only_by_a_new_map_that_hides_values(sqlite, before, after, options, is_mask):
    fill(sqlite)
    load_mapped(sqlite, before)
    sqlite.run("DELETE FROM t WHERE id = 1")
    load_mapped(sqlite, before)
    load_mapped(sqlite, after, **options)
    assert ("unmasked_archive" in problems()) == is_mask


def test_an_append_counts_the_values_from_before_a_further_map(sqlite):
    fill(sqlite)
    hints = {"write_disposition": "append", "audit_rows": 0}
    load_mapped(sqlite, [tidy], hints)
    load_mapped(sqlite, [tidy, mask], hints)
    assert "unmasked_rows" in problems()
