"""Assets as resources, and resources as data to check."""

import datetime as dt
import os
from dataclasses import replace
from pathlib import Path

import boto3
import pytest

import sql_source as gx
from sql_source import demo
from sql_source.core.change_set import Position
from sql_source.core.config import Config
from sql_source.core.errors import CheckFailed, SqlSourceError
from sql_source.sources.hints import Hints
from sql_source.sources.source import ScanOptions


@pytest.fixture
def asset(context):
    Path("in").mkdir()
    return context.add_files("drop", "in").add_file_asset("sales", r"(?P<day>\d+)\.csv")


def save(day, *rows, header="id,item"):
    Path(f"in/{day}.csv").write_text("\n".join([header, *rows]))


def run(data, **options):
    """The number of rows read, and the table's rows."""
    pipeline = gx.pipeline("p", dataset_name="d")
    (table,) = pipeline.run(data, **options).tables.values()
    with pipeline.sql_client() as client:
        return table.rows_read, client.execute_sql(f"FROM {table.name} ORDER BY ALL")


def test_only_new_files_are_read(asset):
    save(1, "1,a", "1,a")
    assert run(asset) == (2, [(1, "a"), (1, "a")])
    assert run(asset)[0] == 0
    save(2, "1,a")
    os.utime("in/1.csv", (0, 0))
    assert run(asset) == (1, [(1, "a")] * 3)
    Path("in/1.csv").rename("in/01.csv")
    Path("in/2.csv").unlink()
    assert run(asset) == (0, [(1, "a")] * 3)


def test_a_changed_file_reloads_a_table_with_no_key(asset):
    save(1, "1,a")
    save(2, "2,b")
    run(asset)
    before = Path("in/1.csv").stat()
    save(1, "1,z")
    os.utime("in/1.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(asset)[1] == [(1, "z"), (2, "b")]


def test_a_reload_never_loses_the_rows_of_a_removed_file(asset):
    save(1, "1,a")
    save(2, "2,b")
    run(asset)
    Path("in/1.csv").unlink()
    save(2, "2,b", "2,b", "3,c")
    with pytest.raises(SqlSourceError, match=r"would lose the rows of 1\.csv"):
        run(asset)
    assert run(asset, write_disposition="append")[1] == [(1, "a"), (2, "b"), (2, "b"), (3, "c")]


def test_a_limited_run_is_completed_by_the_next(asset):
    save(1, "1,a", "2,b")
    assert run(asset.as_resource().add_limit(1, count_rows=True))[1] == [(1, "a")]
    assert run(asset)[1] == [(1, "a"), (2, "b")]


def test_with_a_key_the_last_file_wins(asset):
    resource = asset.as_resource().apply_hints(primary_key="id")
    save(1, "0,first")
    save(9, "1,old", "2,old")
    save(10, "1,new")
    assert run(resource)[1] == [(0, "first"), (1, "new"), (2, "old")]
    save(9, "1,old", "2,mended")
    assert run(resource) == (3, [(0, "first"), (1, "new"), (2, "mended")])


def test_types_and_columns_carry_over_from_file_to_file(asset):
    save(1, "1,007,", header="id,item,n")
    run(asset)
    save(2, "2,1.10,x", header="id,item,more")
    assert run(asset)[1] == [(1, "007", None, None), (2, "1.10", None, "x")]


def test_the_order_of_dates_carries_over_from_run_to_run(asset):
    save(1, "1,14/03/2024")
    run(asset)
    save(2, "2,01/04/2024")
    assert run(asset)[1] == [(1, dt.date(2024, 3, 14)), (2, dt.date(2024, 4, 1))]


@pytest.mark.parametrize("day", [1, 2])
def test_a_header_in_another_case_adds_no_column(asset, day):
    save(1, "1,a", header="ID,Item")
    run(asset)
    save(day, "2,b", header="id,ITEM")
    assert run(asset)[1][-1] == (2, "b")


def test_an_empty_file_is_read_once_it_has_rows(asset, caplog):
    save(1, "1,a")
    run(asset)
    Path("in/2.csv").touch()
    assert run(asset) == (0, [(1, "a")])
    assert "in/2.csv is empty, and is skipped" in caplog.text
    save(2, "2,b")
    assert run(asset)[1] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("name", ["2.xlsx", "2.csv.zip", "2.TAR.GZ"])
def test_a_workbook_or_an_archive_among_a_folder_s_files_stops_the_load(context, name):
    Path("in").mkdir()
    save(1, "1,a")
    Path("in", name).touch()
    Path("in/notes.pdf").touch()
    Path("budget.xlsx").touch()
    files = context.add_files("drop", ".")
    with pytest.raises(SqlSourceError, match=f"in/{name} is among the files of in, but is not CSV"):
        run(files.get_asset("in"))
    assert run(files.add_file_asset("chosen", glob="in/*.csv"))[1] == [(1, "a")]
    save(2, "2,b")
    assert run(files.get_asset("in"), table_name="sales")[1] == [(1, "a"), (2, "b")]


def test_a_file_that_moves_to_another_partition_has_changed(context):
    Path("in/region=eu").mkdir(parents=True)
    Path("in/region=eu/a.csv").write_text("id\n1")
    asset = context.add_files("drop", "in").add_file_asset("sales")
    assert run(asset)[1] == [(1, "eu")]
    Path("in/region=eu").rename("in/region=us")
    assert run(asset)[1] == [(1, "us")]


def test_a_suite_made_here_guards_the_load_and_a_refused_file_is_tried_again(context, asset):
    save(1, "1,a")
    validator = context.get_validator(asset)
    validator.expect_column_values_to_not_be_null("item")
    resource = asset.as_resource().add_suite(validator.save_expectation_suite())
    run(resource)
    save(2, "2,")
    with pytest.raises(CheckFailed):
        run(resource)
    save(2, "2,b")
    assert run(resource) == (1, [(1, "a"), (2, "b")])


def test_a_position_that_holds_its_options_as_text_goes_on(asset):
    save(1, "1,a")
    source, options = asset.as_resource().source, ScanOptions(Hints(), Config())
    stored = source.changes(options).position([]).data
    text = (
        "ReaderOptions(format=None, encoding='utf-8', sep=None, quotechar='\"', escapechar=None, "
        "skiprows=None, names=(), na_values=(), decimal=None, thousands=None, date_format=None, dtype={})"
    )
    for saved, rows in ((stored["options"], 0), (text, 0), (text.replace("utf-8", "cp1252"), 1)):
        changes = source.changes(replace(options, position=Position({**stored, "options": saved})))
        assert sum(len(chunk.data) for chunk in changes.chunks) == rows


def test_from_s3(context, s3):
    client = boto3.Session().client("s3")
    asset = context.add_files("drop", s3).add_file_asset("sales", glob="*.csv")
    for key, body, rows in (("1.csv", "id\n1", [1]), ("2.csv", "id\n2", [1, 2]), ("2.csv", "id\n3", [1, 3])):
        client.put_object(Bucket=s3.removeprefix("s3://"), Key=key, Body=body.encode())
        assert run(asset)[1] == [(row,) for row in rows]
    client.close()


def test_a_table_and_one_of_its_batches(context):
    asset = context.add_sql("shop", demo.shop()).get_asset("orders").add_splitter_mod_integer("id", 4)
    resource = asset.as_resource().apply_hints(incremental=gx.incremental("updated_at"))
    assert len(run(resource)[1]) == len(run(resource)[1]) == 1000
    assert len(run(asset.batches(remainder=1)[0], table_name="part")[1]) == 250


def test_a_resource_is_checked_after_its_maps():
    orders = gx.sql_table(demo.shop(), "orders", excluded_columns=["status"])
    validator = gx.Validator(orders)
    assert "status" not in validator.columns()
    assert len(validator.head(3)) == 3
    assert "First: id=" in validator.expect_column_values_to_be_between("total", max_value=100).finding

    orders.add_filter(lambda row: row["id"] > 990).add_map(
        lambda row: {"id": row["id"], "half": row["id"] / 2}
    )
    validator = gx.Validator(orders)
    assert validator.columns() == ["id", "half"]
    assert validator.expect_column_min_to_be_between("half", 495.5, 495.5).success


def test_a_key_that_turns_to_text_replaces_no_other_key(asset):
    resource = asset.as_resource().apply_hints(primary_key="id")
    save(1, "1,a", "501,b")
    run(resource)
    save(2, "1.1,c", "00501,d", "1,e")
    assert run(resource)[1] == [("00501", "d"), ("1", "e"), ("1.1", "c"), ("501", "b")]


@pytest.mark.parametrize("is_one_run", [True, False])
@pytest.mark.parametrize(("text", "values"), [("5", [5, None]), ("NO", ["NO", "NA"])])
def test_a_file_with_only_na_follows_the_other_files(asset, is_one_run, text, values):
    save(1, f"1,{text}")
    if not is_one_run:
        run(asset)
    save(2, "2,NA")
    assert [item for _, item in run(asset)[1]] == values


def test_a_column_that_was_empty_takes_the_type_of_its_first_values(asset):
    save(1, "1,")
    run(asset)
    save(2, "2,9")
    assert run(asset)[1] == [(1, None), (2, 9)]
