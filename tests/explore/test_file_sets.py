"""Parquet's values, and the files of a folder read as one table."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sql_source as gx
from sql_source.core.errors import SourceError
from sql_source.sources.files import FileSet, Folder, ReaderOptions
from tests.explore.test_files import rows_of

FAR = dt.datetime(9999, 12, 31)
FINE = 1_700_000_000_123_456_789  # nanoseconds


def save(files):
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), f"in/{name}")
        else:
            Path("in", name).write_text(content)


def folder(files, **options):
    save(files)
    return rows_of(FileSet("t", Folder("in").files(), ReaderOptions.of(options)))


def loaded(data):
    """The type of column v in the destination, and its values as text."""
    pipeline = gx.pipeline("p", dataset_name="d")
    (table,) = pipeline.run(data).tables
    with pipeline.sql_client() as client:
        rows = client.execute_sql(f"SELECT typeof(v), v::VARCHAR FROM {table}")
    return rows[0][0], [text for _, text in rows]


def test_parquet():
    kind = pa.array(["a"]).dictionary_encode()
    (row,) = folder({"t.parquet": {"n": [Decimal("1.10")], "kind": kind, "more": [{"x": 1}], "l": [[1]]}})
    assert json.loads(row.pop("more")) == {"x": 1}
    assert row == {"n": Decimal("1.10"), "kind": "a", "l": [1]}


@pytest.mark.parametrize(
    ("values", "is_int96", "type_", "texts"),
    [
        (
            [FAR, dt.datetime.min, None],
            True,
            "TIMESTAMP",
            ["9999-12-31 00:00:00", "0001-01-01 00:00:00", None],
        ),
        (pa.array([FINE], pa.timestamp("ns")), True, "TIMESTAMP_NS", ["2023-11-14 22:13:20.123456789"]),
        ([[FAR, None], None], True, "TIMESTAMP[]", ["['9999-12-31 00:00:00', NULL]", None]),
        ([{"at": FAR}], True, "JSON", ['{"at":"9999-12-31 00:00:00"}']),
        (
            pa.array([FINE], pa.timestamp("ns", "+02:00")),
            False,
            "TIMESTAMP_NS",
            ["2023-11-14 22:13:20.123456789"],
        ),
        (
            pa.array([10**9], pa.timestamp("ns", "+02:00")),
            False,
            "TIMESTAMP WITH TIME ZONE",
            ["1970-01-01 00:00:01+00"],
        ),
        (pa.array([1000, None], pa.duration("ns")), False, "INTERVAL", ["00:00:00.000001", None]),
        (
            pa.array([-1, 3600 * 10**9], pa.duration("ns")),
            False,
            "VARCHAR",
            ["-00:00:00.000000001", "01:00:00"],
        ),
        (pa.array([36 * 10**9], pa.duration("s")), False, "VARCHAR", ["10000000:00:00"]),
        (pa.array([1], pa.time64("ns")), False, "VARCHAR", ["00:00:00.000000001"]),
        (pa.array([[1000]], pa.list_(pa.duration("ns"))), False, "INTERVAL[]", ["['00:00:00.000001']"]),
        pytest.param(
            pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.duration("ns"))),
            False,
            "JSON",
            ['{"k":"00:00:00.000000001"}', None],
            marks=pytest.mark.skipif(pa.__version__ < "25", reason="Older pyarrow reads it as its number."),
        ),
    ],
)
def test_parquet_times_arrive_exactly(context, values, is_int96, type_, texts):
    pq.write_table(
        pa.table({"v": values}), "t.parquet", use_deprecated_int96_timestamps=is_int96, row_group_size=2
    )
    assert loaded(context.add_files("here", ".").get_asset("t")) == (type_, texts)


def test_int96_with_both_nanoseconds_and_a_far_year_is_text():
    times = pa.table({"v": pa.array([1, 0], pa.timestamp("ns"))})
    options = {"use_dictionary": False, "compression": "none", "store_schema": False}
    pq.write_table(times, "t.parquet", use_deprecated_int96_timestamps=True, **options)
    epoch, far = (bytes(8) + day.to_bytes(4, "little") for day in (2_440_588, 5_373_484))  # Julian days
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes().replace(epoch, far))
    values = [row["v"] for row in rows_of(FileSet.at("t.parquet"))]
    assert values == ["1970-01-01 00:00:00.000000001", "9999-12-31 00:00:00.000000000"]


def test_several_files_share_types_that_hold_them_all():
    assert folder({"1.csv": "code,n,later\n1.10,1,\n", "2.csv": "n,code,later,new\n0.5,007,3,x\n"}) == [
        {"code": "1.10", "n": 1.0, "later": None, "new": None},
        {"code": "007", "n": 0.5, "later": 3, "new": "x"},
    ]


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("0.5", "1.234567890123456789", [Decimal("0.5"), Decimal("1.234567890123456789")]),
        ("1e-30", "1.234567890123456789", ["1e-30", "1.234567890123456789"]),
        ("0.5", "9007199254740993", ["0.5", "9007199254740993"]),
        ("01/04/2024", "14/03/2024", [dt.date(2024, 4, 1), dt.date(2024, 3, 14)]),
        ("01/04/2024", "03/14/2024", [dt.date(2024, 1, 4), dt.date(2024, 3, 14)]),
        ('"1,234"', '"1,234.5"', [1234.0, 1234.5]),
        ("1.234", '"1.234,5"', [1234.0, 1234.5]),
        (
            [FAR],
            pa.array([1], pa.timestamp("ns")),
            ["9999-12-31 00:00:00.000000", "1970-01-01 00:00:00.000000001"],
        ),
        ([Decimal("1.10")], [0.30000000000000004], [1.1, 0.30000000000000004]),
    ],
)
def test_a_column_is_typed_by_the_values_of_all_files(first, second, values):
    files = {
        f"{n}.csv" if isinstance(v, str) else f"{n}.parquet": f"id,v\n1,{v}\n"
        if isinstance(v, str)
        else {"v": v}
        for n, v in enumerate([first, second])
    }
    assert [row["v"] for row in folder(files)] == values


def test_files_that_disagree_settle_no_date(caplog):
    rows = folder({f"{n}.csv": f"v\n{v}" for n, v in enumerate(["14/03/2024", "03/14/2024", "01/04/2024"])})
    assert rows[2] == {"v": "01/04/2024"}
    assert "The column v is read as text in in/2.csv. If it holds dates, give date_format." in caplog.text


def test_folders_named_for_a_value_give_a_column():
    files = {
        "region=__HIVE_DEFAULT_PARTITION__/year=2024/month=10/a.parquet": {"id": [1]},
        "region=a%2Fb/year=2025/month=01/a=b.parquet": {"id": [2]},
        "region=eu/year=2025/month=02/a.csv": "id,Region\n3,own",
    }
    assert folder(files) == [
        {"id": 1, "region": None, "year": 2024, "month": "10"},
        {"id": 2, "region": "a/b", "year": 2025, "month": "01"},
        {"id": 3, "region": "own", "year": 2025, "month": "02"},
    ]


def test_empty_files_are_skipped_with_a_warning(caplog):
    empty = {"a.csv": "", "b.csv": "\ufeff\r\n", "c.json": "[]", "d.jsonl": "\n", "e.parquet": ""}
    assert folder({**empty, "f.csv": "id\n1"}) == [{"id": 1}]
    assert all(f"in/{name} is empty, and is skipped" in caplog.text for name in empty)


def test_names_that_differ_in_case_are_one_column():
    files = {"1.csv": "Order ID\n01", "2.jsonl": '{"order_id": 2}', "3.parquet": {"ORDER ID": ["3"]}}
    assert folder(files, dtype={"order id": str}) == [{"Order ID": text} for text in ("01", "2", "3")]


def test_one_file_may_have_names_that_differ_in_case():
    files = {"1.parquet": {"a": [1]}, "2.parquet": {"A": [2], "a": [3]}}
    assert folder(files) == [{"a": 1, "A": None}, {"a": 3, "A": 2}]


def test_what_other_tools_leave_in_a_folder_is_no_data():
    others = ("_delta_log/0.json", "_common_metadata", "_metadata", "_committed_1", "_spark_metadata/0")
    assert folder({"_2024.parquet": {"id": [1]}, **dict.fromkeys(others, '{"add": {}}')}) == [{"id": 1}]


def test_a_delta_table_with_old_rows_is_refused(context):
    save({"t/day=1/a.parquet": {"v": [1]}, "t/_delta_log/0.json": '{"add": {"path": "day=1/a.parquet"}}'})
    asset = context.add_files("lake", "in").get_asset("t")
    assert loaded(asset) == ("BIGINT", ["1"])
    save({"t/day=1/b.parquet": {"v": [2]}, "t/_delta_log/1.json": '{"add": {}}\n{"remove": {}}'})
    with pytest.raises(SourceError, match="is a Delta table"):
        loaded(asset)
