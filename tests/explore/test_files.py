"""A file reads right, or gets a message that names the cause."""

import datetime as dt
import gzip
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sql_source.core.errors import SourceError
from sql_source.extract.files import FileSet, Folder, ReaderOptions


def rows_of(files):
    return [row for chunk in files.chunks(files.schema.names) for row in chunk.data.to_pylist()]


def read(content, name="t.csv", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return rows_of(FileSet.at(name, ReaderOptions.of(options)))


PLAIN = "id,name,total\n1,Zoë,1.5\n2,Bo,20.25\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (PLAIN.rstrip(), {}),
        ("\ufeff" + PLAIN.replace("\n", "\r\n"), {}),
        (PLAIN.replace("\n", "\r"), {}),
        (PLAIN.replace("\n", "\r\n", 2), {}),
        (PLAIN.replace("\n", "\r", 1), {}),
        (PLAIN.replace("\n", "\r\n\n"), {}),
        (PLAIN.replace("\n", "\n\n"), {}),
        (PLAIN.replace("\n", "\n \t\n") + " ", {}),
        (PLAIN.replace(",", "\t"), {"name": "t.txt"}),
        (PLAIN.replace(",", "|"), {}),
        (PLAIN.replace(",", ";").replace(".", ","), {}),
        ("sep=;\n" + PLAIN.replace(",", ";"), {}),
        ("Sales report\n\n" + PLAIN + "\n\n", {}),
        ("Sales report,,\n,,\n" + PLAIN + ",,\n", {}),
        (PLAIN.replace("\n", ",\n"), {}),
        (PLAIN.replace(",", ", "), {}),
        ("Made,today,by me\n" + PLAIN, {"skiprows": 1}),
        (PLAIN.partition("\n")[2], {"names": ["id", "name", "total"]}),
        (PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(PLAIN.encode()), {"name": "t [1].CSV.gz"}),
        ('{"id":1,"name":"Zoë","total":1.5}\n\n{"name":"Bo","id":2,"total":20.25}', {"name": "t.jsonl"}),
        ('[{"id":1,"name":"Zoë","total":1.5},\n{"id":2,"name":"Bo","total":20.25}]', {"name": "t.json"}),
    ],
)
def test_the_same_rows_however_they_were_saved(content, options):
    expected = [{"id": 1, "name": "Zoë", "total": 1.5}, {"id": 2, "name": "Bo", "total": 20.25}]
    assert read(content, **options) == expected


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["00501", "10001"], {}, None),
        (["+4930123", "12E4"], {}, None),
        (["123456789012345678901234", "1"], {}, None),
        (["9007199254740993", "0.5"], {}, None),
        (["12345678901234567.89", "0.5"], {}, None),
        (["01/02/2024", "03/04/2024"], {}, None),
        (["2024-02-30", "2024-01-01"], {}, None),
        (["NA", "US"], {}, None),
        ([*["1"] * 300, "007"], {}, None),
        (["9007199254740993", "NA", ""], {}, [9007199254740993, None, None]),
        (["0.30000000000000004", "1e-07", "2"], {}, [0.30000000000000004, 1e-07, 2.0]),
        (["TRUE", "false"], {}, [True, False]),
        (["2024-01-01", "2024-01-01T05:00"], {}, [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 5)]),
        (["2024-01-01 05:00:00+02:00"], {}, [dt.datetime(2024, 1, 1, 3, tzinfo=dt.timezone.utc)]),
        (["01/02/2024"], {"date_format": "%d/%m/%Y"}, [dt.date(2024, 2, 1)]),
        (['"1,234.5"', "-"], {"thousands": ",", "na_values": "-"}, [1234.5, None]),
        (["19.99"], {"dtype": {"v": "DECIMAL(6,2)"}}, [Decimal("19.99")]),
        (['"a,""b""\r\nc"'], {}, ['a,"b"\r\nc']),
        (["", ""], {}, [None, None]),
    ],
)
def test_values_take_a_type_only_if_none_changes(cells, options, values):
    found = [row["v"] for row in read("id,v\n" + "".join(f"1,{cell}\n" for cell in cells), **options)]
    assert found == (values or cells)


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (["01/02/2024"], "date_format"),
        (['"1,234.50"', "2.5"], "thousands"),
        (["1", "Total"], "totals"),
        *((["1", cell], "plain minus") for cell in ("(3.5)", "3.5-", "\u22123.5")),
        (["1", "#DIV/0!"], "na_values"),
    ],
)
def test_what_is_not_guessed_stays_text_with_a_warning(cells, remedy, caplog):
    assert read("\n".join(["v,id", *(f"{cell},1" for cell in cells)]))[0]["v"] == cells[0].strip('"')
    assert "The column v is read as text" in caplog.text
    assert remedy in caplog.text


def test_mixed_line_endings_change_no_cell():
    rows = read('id,v\r\n1,"a\r\nb\nc"\n2,5" pipe\r\n3,"\r"\r4,z')
    assert [row["v"] for row in rows] == ["a\r\nb\nc", '5" pipe', "\r", "z"]


def test_json_keeps_text_long_ids_and_nested_values():
    lines = (
        '{"zip": "7", "id": 123456789012345678901234, "a/b": {"x": [1]}}\n{"on": "2024-01-01", "a/b": null}'
    )
    assert read(lines, "t.jsonl") == [
        {"zip": "7", "id": "123456789012345678901234", "a/b": '{"x":[1]}', "on": None},
        {"zip": None, "id": None, "a/b": None, "on": dt.date(2024, 1, 1)},
    ]


def test_json_rows_keep_their_order_with_no_final_line_break():
    Path("t.jsonl").write_text(
        '{"n": 1, "id": 123456789012345678901234, "x": {"y": [1]}}\n{"n": 2, "on": "2024-01-01"}'
    )
    files = FileSet.at("t.jsonl")
    assert {rows_of(files)[0]["n"] for _ in range(150)} == {1}


def test_parquet():
    data = {
        "n": [Decimal("1.10")],
        "kind": pa.array(["a"]).dictionary_encode(),
        "more": [{"x": 1}],
        "l": [[1]],
    }
    pq.write_table(pa.table(data), "t.parquet")
    (row,) = rows_of(FileSet.at("t.parquet"))
    assert json.loads(row.pop("more")) == {"x": 1}
    assert row == {"n": Decimal("1.10"), "kind": "a", "l": [1]}


def test_several_files_share_types_that_hold_them_all():
    Path("1.csv").write_text("code,n,later\n1.10,1,\n")
    Path("2.csv").write_text("n,code,later,new\n0.5,007,3,x\n")
    assert rows_of(FileSet("t", Folder(".").files("*.csv"))) == [
        {"code": "1.10", "n": 1.0, "later": None, "new": None},
        {"code": "007", "n": 0.5, "later": 3, "new": "x"},
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        (PLAIN.encode("cp1252"), {}, "not utf-8 text.*encoding"),
        (PLAIN + "3,Al,1,234\n", {}, "Line: 4.*Columns: 3 Found: 4"),
        (PLAIN + '3,Al,"1\n4,Di,2\n', {}, "Line: 4.*Close the quote"),
        (PLAIN.partition("\n")[2], {}, r"line 1 does not look like a header.*names="),
        ("id;total\n1;1.234\n", {}, "1.234 may be a fraction or thousands"),
        (PLAIN, {"dtype": {"total": "int"}}, "1.5"),
        (PLAIN, {"name": "t.xlsx"}, "Save it as one of those"),
        (PLAIN, {"name": "t.parquet"}, "whole Parquet file"),
        ('{"a": 1}\n{"a": \n', {"name": "t.jsonl"}, "one JSON object on each line"),
    ],
)
def test_what_cannot_be_read_is_explained(content, options, message):
    with pytest.raises(SourceError, match=rf"Could not read t\..*{message}"):
        read(content, **options)


@pytest.mark.parametrize(
    ("usual", "last", "type_"),
    [
        ("7", "8", "BIGINT"),
        ("7", "7.5", "DOUBLE"),
        ("7", "007", "VARCHAR"),
        ("7.5", "9007199254740993", "VARCHAR"),
        ("", "7", "BIGINT"),
        ("2025-01-31", "2025-02-30", "VARCHAR"),
        ("2025-01-31", "2025-01-31 10:00:00", "TIMESTAMP"),
        ("2025-01-31 10:00:00", "2025-01-31 25:00:00", "VARCHAR"),
    ],
)
def test_the_last_row_has_a_say_in_the_type(tmp_path, usual, last, type_):
    (tmp_path / "long.csv").write_text("a,b\n" + f"x,{usual}\n" * 3000 + f"x,{last}\n")
    assert FileSet.at(tmp_path / "long.csv").schema.column("b").type == type_
