"""Open and closed ranges, merge keys, delete markers and yield maps."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sql_source import ConfigError, incremental, pipeline, resource, sql_table


def rows(columns="*"):
    return pipeline("p").dataset()(f"SELECT {columns} FROM t ORDER BY ALL").fetchall()


def run(table, **options):
    return pipeline("p").run(table, **options).tables["t"]


@pytest.mark.parametrize(
    ("cursor", "expected"),
    [
        ({"initial_value": 2, "range_start": "open"}, [3, 4]),
        ({"initial_value": 1, "end_value": 3, "range_end": "closed"}, [1, 2, 3]),
        (
            {
                "initial_value": 4,
                "end_value": 2,
                "range_start": "open",
                "range_end": "closed",
                "last_value_func": min,
            },
            [2, 3],
        ),
    ],
)
def test_either_end_of_a_range_is_open_or_closed(sqlite, cursor, expected):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY)", "INSERT INTO t VALUES (1), (2), (3), (4)")
    for _ in range(2):  # the second run audits
        run(sql_table(sqlite.url, "t", incremental=incremental("id", **cursor)))
        assert rows() == [(n,) for n in expected]


def test_an_open_start_loses_no_row_at_the_mark_and_can_be_closed(sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, at DATE)")
    sqlite.run("INSERT INTO t VALUES (1, '2024-01-01'), (2, '2024-03-01')")

    def table(start):
        cursor = incremental("at", "2024-01-01", range_start=start)
        return sql_table(sqlite.url, "t", incremental=cursor, audit_rows=0)

    run(table("open"))
    sqlite.run("INSERT INTO t VALUES (3, '2024-03-01')")
    run(table("open"))
    assert rows("id") == [(2,), (3,)]
    run(table("closed"))
    assert rows("id") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_merge_key_replaces_whole_groups_though_the_cursor_saw_one_row(db, key):
    db.run(
        f"CREATE TABLE t (id INT {key}, shop INT, day DATE)",
        "INSERT INTO t VALUES (1, 1, '2024-01-01'), (2, 1, '2024-01-01'), (3, 2, '2024-01-01')",
        "INSERT INTO t VALUES (4, NULL, '2024-01-01'), (5, 3, '2024-03-01')",
    )
    table = sql_table(
        db.url, "t", incremental=incremental("day"), write_disposition="merge", merge_key="shop"
    )
    run(table)
    db.run(
        "DELETE FROM t WHERE id IN (2, 3)",
        "INSERT INTO t VALUES (6, 1, '2024-04-01'), (7, NULL, '2024-04-01')",
    )
    info = run(table)
    assert (info.disposition, info.rows_loaded, info.rows_deleted) == ("merge", 2, 1)
    assert rows("id") == [(1,), (3,), (4,), (5,), (6,), (7,)]  # no row of shop 2 was read
    assert (run(table).rows_loaded, len(rows())) == (0, 6)
    with pytest.raises(ConfigError, match="add_limit could cut"):
        run(table.add_limit(1))


def grouped(db, **hints):
    return sql_table(db.url, "t", write_disposition="merge", merge_key="shop", **hints)


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_cursor_s_bounds_do_not_cut_a_group(sqlite, key):
    sqlite.run(
        f"CREATE TABLE t (id INT {key}, shop INT, at INT)",
        "INSERT INTO t VALUES (1, 1, 1), (2, 1, 10), (3, NULL, 10), (4, 2, 1)",
    )
    run(grouped(sqlite, incremental=incremental("at", 0, end_value=5)))
    assert rows("id") == [(1,), (2,), (4,)]
    run(grouped(sqlite, incremental=incremental("at", 5)))
    assert rows("id") == [(1,), (2,), (3,), (4,)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_replaced_group_takes_its_quarantined_rows_along(sqlite, key):
    sqlite.run(
        f"CREATE TABLE t (id INT {key}, shop INT, n INT)",
        "INSERT INTO t VALUES (1, 1, 1), (2, 1, NULL), (3, 1, NULL), (4, 2, NULL)",
    )
    table = grouped(sqlite).expect_column_values_to_not_be_null("n", on_fail="quarantine")
    run(table)
    sqlite.run("DELETE FROM t WHERE id IN (2, 4)")  # no row of shop 2 is read any more
    run(table)
    assert pipeline("p").dataset()("SELECT id FROM t__quarantine ORDER BY id").fetchall() == [(3,), (4,)]


def test_a_merge_key_goes_before_changes_and_keeps_a_lost_group(sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, shop INT)", "INSERT INTO t VALUES (1, 1), (2, 1), (3, 2)")
    run(grouped(sqlite, changes="scan"))
    sqlite.run("DELETE FROM t WHERE id > 1")
    run(grouped(sqlite, changes="scan"))
    assert (rows("id"), pipeline("p").status().tables["t"].compared_at) == ([(1,), (3,)], None)
    with pytest.raises(ConfigError, match="For on_delete='archive', merge it by its key alone"):
        run(grouped(sqlite, on_delete="archive"))


@pytest.mark.parametrize(
    ("key", "start", "audit_rows"),
    [("PRIMARY KEY", None, None), ("", 2, None), ("PRIMARY KEY", 2, 4), ("", None, 4)],
)
def test_the_audit_reads_a_group_again_that_has_changed_silently(postgres, key, start, audit_rows):
    postgres.run(
        f"CREATE TABLE t (id INT {key}, shop INT, at INT, v INT)",
        "INSERT INTO t VALUES (1, 1, 1, 0), (2, 1, 2, 0), (3, 2, 2, 0), (4, 2, 2, 0), (5, 3, 2, 0)",
        "INSERT INTO t VALUES (6, NULL, 2, 0), (7, 4, 2, 0), (8, 4, 900000, 0)",
    )
    table = grouped(postgres, incremental=incremental("at", start), audit_rows=audit_rows)
    run(table)
    first = pipeline("p").status().tables["t"].compared_at
    postgres.run("UPDATE t SET v = 1 WHERE id IN (1, 6)", "DELETE FROM t WHERE id IN (4, 5)")
    runs = [run(table) for _ in range(3 if audit_rows else 2)]
    assert rows("id, v") == [
        (1, 1),
        (2, 0),
        (3, 0),
        (5, 0),
        (6, 1),
        (7, 0),
        (8, 0),
    ]  # shop 3 is lost, and kept
    assert (sum(each.rows_loaded for each in runs), runs[0].rows_kept) == (2, bool(key and not audit_rows))
    health = pipeline("p").status().tables["t"]
    assert (health.state, health.compared_at > first) == ("ok", True)


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_the_audit_replaces_no_group_where_it_holds_back(sqlite, key):
    def table():
        return grouped(sqlite, incremental=incremental("at"))

    sqlite.run(f"CREATE TABLE t (id INT {key}, shop INT, at INT, v TEXT)")
    sqlite.insert("t", [(0, 0, 900_000, "clear"), *((n, 1, 1, "clear") for n in range(1, 1500))])
    filtered = table().add_filter(lambda row: row["v"] == "clear")
    sqlite.run("INSERT INTO t VALUES (1500, 1, 1, 'hidden')")
    run(filtered)
    assert "so old rows are not rewritten" in run(table()).warnings[0]
    assert rows("v") == [("clear",)] * 1500
    sqlite.run("DELETE FROM t WHERE id > 1")
    assert ("has lost 1,498 rows" in str(run(filtered).warnings), len(rows())) == (True, 1500)
    pipeline("p").reconcile(filtered, repair=True)
    assert (len(rows()), pipeline("p").status().state) == (2, "ok")


def test_a_slice_of_groups_brings_no_old_version_back(sqlite):
    sqlite.run(
        "CREATE TABLE t (id INT, shop INT, at INT)",
        "INSERT INTO t VALUES (1, 1, 1), (1, 2, 2), (2, 3, 900000)",
    )
    for _ in range(2):
        run(grouped(sqlite, incremental=incremental("at"), primary_key="id", audit_rows=1))
    assert rows("id, shop") == [(1, 2), (2, 3)]


_BATCH = st.lists(st.tuples(st.none() | st.integers(0, 2), st.integers(0, 1)), min_size=1, max_size=5)


@settings(max_examples=6)
@given(st.lists(_BATCH, min_size=2, max_size=3))
def test_a_merge_key_keeps_equal_rows_and_other_groups(batches):
    copy, expected = pipeline("p"), []
    for number, batch in enumerate(batches):
        data = pa.table(list(zip(*batch, strict=True)), pa.schema([("day", pa.int64()), ("n", pa.int64())]))
        copy.run(resource(data, "t", merge_key="day", write_disposition="merge"), refresh=not number)
        expected = [row for row in expected if row[0] not in {day for day, _ in batch}] + batch
        assert Counter(rows()) == Counter(expected)


def marked(table, column):
    return table.apply_hints(columns={column: {"hard_delete": True}})


def test_a_marked_row_deletes_its_key_and_is_never_judged(postgres):
    postgres.run(
        "CREATE TABLE t (id INT PRIMARY KEY, name TEXT, gone BOOL, at INT)",
        "INSERT INTO t VALUES (1, 'a', false, 1), (2, 'b', NULL, 1), (3, NULL, true, 1)",
    )
    table = marked(sql_table(postgres.url, "t", incremental=incremental("at")), "gone")
    table.expect_column_values_to_not_be_null("name")
    run(table)
    assert rows("id") == [(1,), (2,)]
    postgres.run("UPDATE t SET gone = true, name = NULL WHERE id = 1")
    copy = pipeline("p")
    copy.extract(table)
    assert copy.load().tables["t"].rows_deleted == 1
    idle = run(table)
    assert (rows("id"), idle.rows_deleted, idle.rows_found_by_audit) == ([(2,)], 0, 0)
    found = copy.reconcile(table).tables["t"]
    assert (found.missing, found.extra, copy.status().tables["t"].state) == (0, 0, "ok")


def test_zero_marks_no_row(sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, gone INT)", "INSERT INTO t VALUES (1, 0), (2, 1), (3, 7)")
    run(marked(sql_table(sqlite.url, "t", write_disposition="merge"), "gone"))
    assert rows("id") == [(1,)]


def test_only_the_newest_version_of_a_key_deletes_it(sqlite):
    sqlite.run(
        "CREATE TABLE t (id INT, gone_on DATE, at INT)",
        "INSERT INTO t VALUES (1, NULL, 1), (1, '2024-01-01', 2), (2, '2024-01-01', 1), (2, NULL, 2)",
    )
    table = marked(sql_table(sqlite.url, "t", incremental=incremental("at"), primary_key="id"), "gone_on")
    run(table)
    assert rows("id") == [(2,)]
    sqlite.run("INSERT INTO t VALUES (1, NULL, 3), (2, '2024-01-02', 3)")
    run(table)
    assert rows("id") == [(1,)]


def each_tag(row):
    for tag in row.pop("tags").split():
        row["tag"] = tag
        yield row


@pytest.fixture
def tagged(sqlite):
    sqlite.run(
        "CREATE TABLE t (id INT PRIMARY KEY, tags TEXT, at DATE)",
        "INSERT INTO t VALUES (1, 'a b', '2024-01-01'), (2, 'c', '2024-01-02'), (3, 'd d', '2024-03-01')",
    )
    return lambda **hints: sql_table(sqlite.url, "t", **hints).add_yield_map(each_tag)


@pytest.mark.parametrize(
    "hints",
    [{}, {"incremental": incremental("at"), "write_disposition": "merge", "primary_key": ["id", "tag"]}],
)
def test_yielded_rows_replace_those_of_their_source_row(sqlite, tagged, hints):
    info = run(tagged(**hints))
    assert (info.rows_loaded, info.rows_filtered) == (5, 0)
    sqlite.run("UPDATE t SET tags = CASE id WHEN 1 THEN 'b e' ELSE '' END, at = '2024-04-01' WHERE id < 3")
    run(tagged(**hints))
    assert rows("id, tag") == [(1, "b"), (1, "e"), (3, "d"), (3, "d")]


def test_yielded_rows_are_appended_once(sqlite, tagged):
    table = tagged(incremental=incremental("at"))
    run(table)
    sqlite.run("INSERT INTO t VALUES (4, 'x y', '2024-04-01'), (5, 'late too', '2023-01-01')")
    assert [run(table).rows_loaded for _ in range(2)] == [4, 0]
    assert pipeline("p").status().tables["t"].state == "ok"
