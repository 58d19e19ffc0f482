"""What every destination must do."""

from __future__ import annotations

import multiprocessing.forkserver
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations.store import Guard, RowSet, Write
from tests.destinations import lake
from tests.destinations.targets import TOTALS, only, orders


def loaded(info):
    return info.tables["orders"].rows_loaded


def test_replace(target, source):
    target.run(orders(source, None))
    source.run("DELETE FROM orders WHERE id = 1")
    target.run(orders(source, None))
    assert target.rows(TOTALS) == [(2, 20)]
    source.run("DELETE FROM orders", "ALTER TABLE orders DROP COLUMN total")
    target.run(orders(source, None))
    assert target.pipeline().dataset().orders.arrow().to_pydict() == {"id": [], "at": []}


def test_merge_takes_updates_and_late_commits_once(target, source):
    target.run(orders(source))
    source.run(
        "UPDATE orders SET total = 11, at = '2024-01-01 10:10:00' WHERE id = 1",
        "INSERT INTO orders VALUES (3, 30, '2024-01-01 10:01:00'), (4, 40, NULL)",
    )
    assert [loaded(target.run(orders(source))) for _ in range(2)] == [3, 0]
    assert target.rows(TOTALS) == [(1, 11), (2, 20), (3, 30), (4, 40)]


def test_append_counts_equal_rows_that_have_no_key(target, sqlite):
    add = "INSERT INTO orders VALUES (1, NULL, '2024-01-01')"
    sqlite.run("CREATE TABLE orders (id INTEGER, total INTEGER, at DATE)", add, add)
    target.run(orders(sqlite))
    sqlite.run(add)
    assert [loaded(target.run(orders(sqlite))) for _ in range(2)] == [1, 0]
    assert target.rows(TOTALS) == [(1, None)] * 3


def test_keys_match_exactly_and_null_matches_null(target):
    keys = [("a", 1), ("A", 1), ("a ", 1), ("á", 1), ("a", None), (None, 1), (None, None)]

    def merge(keys, value):
        rows = [{"k": k, "n": n, "v": value} for k, n in keys]
        target.run(rows, table_name="t", write_disposition="merge", primary_key=["k", "n"])

    merge(keys, 1)
    merge(changed := [("a", 1), ("a", None), (None, None)], 2)
    found = target.rows("FROM t")
    assert sorted(found, key=repr) == sorted(((*key, 1 + (key in changed)) for key in keys), key=repr)


def test_scd2_keeps_history(target, source):
    history = {"write_disposition": {"disposition": "merge", "strategy": "scd2"}}
    target.run(orders(source, None, **history))
    source.run("UPDATE orders SET total = 11 WHERE id = 1", "DELETE FROM orders WHERE id = 2")
    assert [loaded(target.run(orders(source, None, **history))) for _ in range(2)] == [1, 0]
    found = target.rows("SELECT id, total, COLUMNS('valid_to') IS NULL FROM orders ORDER BY ALL")
    assert found == [(1, 10, False), (1, 11, True), (2, 20, False)]


def test_quarantine_holds_a_row_until_it_is_corrected(target, source):
    def checked():
        return orders(source).expect_column_values_to_be_between("total", max_value=15, on_fail="quarantine")

    assert [target.run(checked()).tables["orders"].rows_quarantined for _ in range(2)] == [1, 0]
    assert target.rows("SELECT id, len(_failed) FROM orders__quarantine") == [(2, 1)]
    source.run("UPDATE orders SET total = 12 WHERE id = 2")
    target.run(checked())
    assert target.rows(TOTALS) == [(1, 10), (2, 12)]
    assert target.rows("FROM orders__quarantine") == []


def test_table_checks_see_the_existing_rows_and_a_failure_is_recorded(target, source):
    source.run("UPDATE orders SET at = '2020-01-01 00:00:00' WHERE id = 1")
    target.run(orders(source))
    source.run("INSERT INTO orders VALUES (3, 10, '2024-01-02 00:00:00')")
    with pytest.raises(dlt.CheckFailed, match="unique"):
        target.run(orders(source).expect_column_values_to_be_unique("total"))
    assert target.rows(TOTALS) == [(1, 10), (2, 20)]
    assert target.rows("SELECT status FROM _sql_source_loads ORDER BY started_at") == [
        ("loaded",),
        ("failed",),
    ]
    assert loaded(target.run(orders(source).expect_table_row_count_to_equal(3))) == 1


def test_verdicts_on_an_increment_are_those_of_the_whole_table(target, sqlite):
    def verdicts(into):
        table = orders(sqlite)
        for check, arguments in CHECKS:
            getattr(table, check)(**arguments, on_fail="warn", result_format="SUMMARY")
        results = into.run(table).tables["orders"].validation.results
        return [(result.success, result.error, result.finding, result.result) for result in results]

    names = "abcdefghijk"
    sqlite.run(
        f"CREATE TABLE orders (id INTEGER PRIMARY KEY, at DATE, {', '.join(f'{n} INTEGER' for n in names)})",
        *(
            f"INSERT INTO orders VALUES ({n}, '202{n}-01-01'{f', {n * n % 7}' * len(names)})"
            for n in range(6)
        ),
    )
    both = [target.pipeline(), dlt.pipeline("twin", dlt.destinations.duckdb("twin.duckdb"), target.dataset)]
    for pipeline in both:
        pipeline.run(orders(sqlite))
    sqlite.run(
        "UPDATE orders SET at = '2025-02-01', a = 4 WHERE id = 1",
        f"INSERT INTO orders VALUES (9, '2025-03-01'{', 2' * len(names)})",
    )
    for _ in ("changed", "idle"):
        ours, theirs = map(verdicts, both)
        assert ours == theirs
        assert [error for _, error, *_ in ours if error] == []


# Each reads columns of its own, so that none is fetched for another's sake.
CHECKS = [
    ("expect_column_values_to_be_unique", {"column": "a"}),
    ("expect_compound_columns_to_be_unique", {"column_list": ["b", "C"]}),
    ("expect_column_mean_to_be_between", {"column": "d", "min_value": 0, "row_condition": "e > 1"}),
    ("expect_column_value_z_scores_to_be_less_than", {"column": "f", "threshold": 0, "double_sided": False}),
    ("expect_column_values_to_not_be_outliers", {"column": "g", "multiplier": 0}),
    ("expect_column_values_to_be_increasing", {"column": "h"}),
    ("expect_column_median_to_be_between", {"column": "i", "min_value": 0}),
    ("expect_column_sum_to_be_between", {"column": "j", "min_value": 0, "scope": "load"}),
    ("expect_column_values_to_be_between", {"column": "k", "max_value": 1}),
    ("expect_table_row_count_to_equal", {"value": 6}),
    ("expect_table_column_count_to_equal", {"value": 13}),
]


def test_columns_are_added_widened_and_retired(target, source):
    target.run(orders(source))
    source.run("ALTER TABLE orders ADD COLUMN note TEXT", "UPDATE orders SET note = 'x' WHERE id = 2")
    target.run(orders(source))
    source.run("INSERT INTO orders VALUES (3, 2.5, '2024-01-01 10:06:00', 'y')")
    target.run(orders(source))
    source.run("ALTER TABLE orders DROP COLUMN note", "UPDATE orders SET total = 21 WHERE id = 2")
    assert [loaded(target.run(orders(source))) for _ in range(2)] == [1, 0]
    found = target.rows("SELECT id, total::DOUBLE, note FROM orders ORDER BY id")
    assert found == [(1, 10, None), (2, 21, "x"), (3, 2.5, "y")]


def test_a_fresh_machine_continues_and_a_dry_run_writes_nothing(target, source, project):
    target.run(orders(source), dry_run=True)
    assert target.pipeline().dataset().tables == []
    target.run(orders(source))
    shutil.rmtree(project / ".dlt")
    (project / ".dlt").mkdir()
    assert str(target.pipeline().state["tables"]["orders"]["mark"]) == "2024-01-01 10:05:00"
    assert loaded(target.run(orders(source))) == 0
    target.pipeline().drop("orders")
    assert "orders" not in target.pipeline().dataset().tables


def test_a_table_deleted_by_hand_is_loaded_again(target, source, project):
    source.run("UPDATE orders SET at = '2020-01-01 00:00:00' WHERE id = 1")
    target.run(orders(source))
    if target.kind == "disk":
        shutil.rmtree(project / "lake" / target.dataset / "orders")
    elif target.kind == "s3":
        import boto3

        bucket = boto3.resource("s3").Bucket(os.environ["DESTINATION__FILESYSTEM__BUCKET_URL"].split("/")[2])
        bucket.objects.filter(Prefix=f"lake/{target.dataset}/orders/").delete()
    else:
        target.sql("DROP TABLE {orders}")
    assert loaded(target.run(orders(source))) == 2


@only("duckdb", "disk", "s3")
@pytest.mark.parametrize("cursor", ["at", None])
def test_a_table_emptied_by_hand_is_not_ok_until_it_is_loaded_again(target, source, cursor):
    target.run(orders(source, cursor))
    target.run(orders(source, cursor))
    if target.kind in ("disk", "s3"):
        lake.delta(target, "orders").delete()
    else:
        target.sql("DELETE FROM {orders}")
    if cursor:  # a backfill does not bring the rows back
        old = dlt.incremental(cursor, initial_value="2020-01-01", end_value="2020-02-01")
        target.run(orders(source).apply_hints(incremental=old))
    (problem,) = target.pipeline().status().tables["orders"].problems
    assert "no longer has any of the table's rows" in problem
    target.run(orders(source, cursor))
    assert target.rows(TOTALS) == [(1, 10), (2, 20)]
    assert target.pipeline().status().state == "ok"

    source.run("DELETE FROM orders")
    for _ in range(2):
        target.run(orders(source, cursor))
        assert target.rows(TOTALS) == []
        assert target.pipeline().status().state == "ok"


# Values, spelled as DuckDB reads them.
ORDINARY = {
    "BOOLEAN": ["true", "false"],
    "TINYINT": ["-128"],
    "UTINYINT": ["255"],
    "SMALLINT": ["-32768"],
    "USMALLINT": ["65535"],
    "INTEGER": ["-2147483648"],
    "UINTEGER": ["4294967295"],
    "BIGINT": ["-9223372036854775808", "9223372036854775807"],
    "UBIGINT": ["18446744073709551615"],
    "FLOAT": ["0.1", "3.4028235e38", "1e-45", "16777216"],
    "DOUBLE": ["0.30000000000000004", "1.7976931348623157e308", "5e-324", "1e22", "3"],
    "DECIMAL(38,10)": ["-" + "9" * 28 + "." + "9" * 10, "1.5"],
    "DECIMAL(38,38)": ["0." + "9" * 38],
    "VARCHAR": ["", " ", "NULL", r"\N", "\\.", "\"'\t,\r\n\\", "\ufeff😀é ", "1.50", "%s :x ?", "x" * 70_000],
    "BLOB": ["", r"\x00\xFF\x5C\x27"],
    "DATE": ["0001-01-01", "9999-12-31", "1582-10-10"],
    "TIME": ["00:00:00", "23:59:59.999999"],
    "TIMESTAMP": ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"],
    "TIMESTAMP_NS": ["2024-01-01 00:00:00.123456789"],
    "TIMESTAMP WITH TIME ZONE": ["2024-10-27 02:30:00.000001+02", "1500-01-01 00:00:00+00"],
    "INTERVAL": ["1 month", "30 days", "-14 months 3 days -00:00:00.000001", "838:59:59", "-1 day 01:00:00"],
    "UUID": ["ffffffff-0000-4000-8000-00000000000a"],
    "JSON": ['{"b": 1.10,  "a": "\\u0000", "b": 2}', "null", '"x"'],
    "INTEGER[]": ["[]", "[1, NULL]", "[NULL]"],
    "VARCHAR[]": [r"""['', 'NULL', NULL, 'a"b\\c,{}', ' é']"""],
    "DOUBLE[]": ["[0.1, nan, -inf]"],
    "DATE[]": ["[2024-01-01, infinity]"],
    "DECIMAL(38,10)[]": ["[1234567890123456789012345.0123456789]"],
    "BIGINT[][]": ["[[9223372036854775807], [], NULL, [1, 2]]"],
    "INTERVAL[]": ["['1 month 00:00:00.000001']"],
}
GENERIC = {"stranger", "duckdb_engine"}
# Those that some destinations must refuse.
EXTREME = [
    ("VARCHAR", "a\0b", {"postgres", *GENERIC}),
    ("DOUBLE", "nan", {"mysql", "sqlite", *GENERIC}),
    ("DOUBLE", "-0.0", {"mysql", "sqlite", *GENERIC}),
    ("FLOAT", "-inf", {"mysql", *GENERIC}),
    ("DATE", "infinity", {"mysql", *GENERIC}),
    ("DATE", "0044-03-15 (BC)", {"mysql", *GENERIC}),
    ("TIMESTAMP WITH TIME ZONE", "0044-03-15 (BC) 12:00:00+00", {"mysql", *GENERIC}),
    ("TIMESTAMP", "12345-01-01 00:00:00", {"mysql", *GENERIC}),
    ("TIME", "24:00:00", set()),
]


def round_trip(target, values):
    """Write a column for each type, look its rows up, and delete them by their values."""
    columns = tuple(Column(f'{place} "%s" :{type_[:9]}é', type_) for place, type_ in enumerate(values))
    takes_percent = target.kind != "disk" or sys.version_info >= (3, 11)
    name = "Odd `%` name" if takes_percent else "Odd_name"
    table, depth = TableSchema(name, columns), max(map(len, values.values())) + 1
    rows = duck.values(columns, zip(*([*v, *[None] * depth][:depth] for v in values.values()), strict=True))
    everything, guard = RowSet(rows, table.names), Guard("shop", {})
    with target.pipeline().open(write=True) as store:
        store.commit([Write(table, everything, replace=True)], guard)
    with target.pipeline().open(write=True) as store, store.cursor() as db:

        def spelled(relation):
            return duck.rows(db, f"SELECT COLUMNS(*)::VARCHAR FROM {relation} ORDER BY ALL")

        assert store.tables()[table.name.lower()].columns == columns
        assert spelled(store.relation(table.name, everything)) == spelled(rows)
        assert spelled(store.relation(table.name)) == spelled(rows)
        store.commit([Write(table, delete=everything)], guard)
        assert spelled(store.relation(table.name)) == []


def test_values_come_back_exactly(target):
    round_trip(target, ORDINARY)


def test_extreme_values_come_back_exactly_or_are_refused(target):
    held = {}
    for type_, value, refusing in EXTREME:
        if target.kind in refusing:
            with pytest.raises(dlt.DestinationError, match=r"cannot hold .* in 1 of its rows"):
                round_trip(target, {type_: [value]})
        else:
            held.setdefault(type_, []).append(value)
    round_trip(target, held)


def test_a_lookup_of_many_keys_returns_each_row_once(target):
    table = TableSchema("t", (Column("a", "BIGINT"), Column("b", "VARCHAR")), ("a", "b"))
    rows = "(SELECT i % 2 AS a, (i // 2)::VARCHAR AS b FROM range(1800) r(i))"
    with target.pipeline().open(write=True) as store, store.cursor() as db:
        store.commit([Write(table, RowSet(rows, table.names))], Guard("shop", {}))
        wanted = RowSet(f"(FROM {rows} WHERE b != '7')", table.names)
        assert duck.count(db, store.relation("t", wanted)) == 1798


def test_two_runs_at_once_load_each_row_once(target, source):
    both_have_read = threading.Barrier(2)

    def meet(row):
        # DuckDB's lock keeps the second run out altogether.
        if target.kind != "duckdb" and row["id"] == newest and threading.get_ident() not in met:
            met.add(threading.get_ident())
            both_have_read.wait(30)
        return row

    def run(_):
        return loaded(target.run(orders(source, write_disposition="append").add_map(meet)))

    for newest, expected in ((2, [0, 2]), (3, [0, 1])):  # noqa: B007
        met = set()
        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(run, range(2))) == expected
        source.run("INSERT OR IGNORE INTO orders VALUES (3, 30, '2024-01-01 10:06:00')")
    assert target.rows(TOTALS) == [(1, 10), (2, 20), (3, 30)]


def load_both(target, url):
    source = dlt.sql_database(url)
    source.orders.apply_hints(incremental=dlt.sources.incremental("at"), write_disposition="append")
    target.run(source, atomic=True)


def load_and_die(target, url, environment, folder, last_line, lines):
    """Be killed at the given line of a commit, counting those that run in the destination's own modules."""
    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = str(folder / "tmp")

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(dlt.destinations.__name__):
            return None
        if event == "line" and (lines.value or frame.f_code.co_name == "commit"):
            lines.value += 1
            if lines.value == last_line:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    load_both(target, url)


# What each of the children would otherwise import, and slowly, since it is traced.
PRELOADED = [
    *("boto3", "duckdb_engine", "pandas", "psycopg2", "pyarrow.dataset", "pyarrow.parquet", "pymysql"),
    *(module.name for module in pkgutil.walk_packages(dlt.destinations.__path__, "sql_source.destinations.")),
    "sql_source.pipelines.pipeline",
    "sql_source.sources.sql.resources",
]


def test_a_kill_at_any_moment_leaves_all_of_a_load_or_none(target, source, project, monkeypatch):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, *PRELOADED])
    multiprocessing.forkserver.ensure_running()  # first, since its socket needs a short path
    (project / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(project / "tmp"))
    source.run("CREATE TABLE other (n INTEGER)", "INSERT INTO other VALUES (2)")
    load_both(target, source.url)

    def load(rows, last_line):
        # One table gets a row, and the other is replaced with a new column.
        source.run(
            f"INSERT INTO orders VALUES ({rows}, 0, '2024-01-01 10:06:00')",
            f"ALTER TABLE other ADD COLUMN c{rows} TEXT",
            f"UPDATE other SET n = {rows}",
        )
        lines, place = processes.RawValue("i"), type(target)(target.kind, target.dataset)
        child = processes.Process(
            target=load_and_die, args=(place, source.url, dict(os.environ), project, last_line, lines)
        )
        child.start()
        child.join()
        assert child.exitcode == (-signal.SIGKILL if lines.value == last_line else 0)
        return lines.value

    def seen():
        ((rows, n, columns),) = target.rows(
            "SELECT (SELECT count(*) FROM orders), n, (SELECT count(*) FROM (DESCRIBE FROM other)) FROM other"
        )
        assert rows == n == columns + 1
        return rows

    total = load(3, -1)
    assert total > 30, "No commit was traced, so nothing would be killed."
    moments = int(os.environ.get("KILL_MOMENTS", 3))  # set it higher for a closer search
    for step in range(1, moments + 1):
        load(rows := 3 + step, total * step // moments - 10)
        assert seen() in (rows - 1, rows)
        load_both(target, source.url)
        assert seen() == rows
    assert list((project / "tmp").glob("sql-source-workspace-*")) == []


def test_a_first_load_with_many_bad_rows(target, source):
    source.run("INSERT INTO orders VALUES (3, 30, '2024-01-01 10:06:00')")
    checked = orders(source).expect_column_values_to_be_in_set("id", [2], on_fail="quarantine")
    assert [target.run(checked).tables["orders"].rows_quarantined for _ in range(2)] == [2, 0]
    assert target.rows("SELECT id, len(_failed) FROM orders__quarantine ORDER BY 1") == [(1, 1), (3, 1)]
    assert target.rows(TOTALS) == [(2, 20)]


def test_two_pipelines_that_create_one_table_at_once_keep_the_rows_of_both(target):
    rivals = [target.pipeline("rival")]

    def rows():
        yield {"id": 1, "total": 10}
        while rivals:
            rivals.pop().run([{"id": 2, "total": 20}], table_name="orders")

    target.run(rows(), table_name="orders")
    assert target.rows(TOTALS) == [(1, 10), (2, 20)]
