"""A file reads right, or gets a message that names the cause."""

import datetime as dt
import gzip
from decimal import Decimal
from pathlib import Path

import pytest

from sql_source.core.errors import SourceError
from sql_source.sources.files import FileSet, ReaderOptions


def rows_of(files):
    return [row for chunk in files.chunks(files.schema.names) for row in chunk.data.to_pylist()]


def read(content, name="t.csv", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return rows_of(FileSet.at(name, ReaderOptions.of(options)))


MARCH_14 = dt.date(2024, 3, 14)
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
        ('"An open quote\n\n' + PLAIN, {"skiprows": 1}),
        ("Sales\n" + PLAIN.replace("\n", "\n,,EUR\n", 1), {"skiprows": [0, 2]}),
        ("# Made today\n" + PLAIN + "\n", {}),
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
        (["9007199254740993", "0.5"], {}, [Decimal("9007199254740993"), Decimal("0.5")]),
        (["12345678901234567.89", "5e-3"], {}, [Decimal("12345678901234567.89"), Decimal("0.005")]),
        (["1.234567890123456789e2"], {}, [Decimal("123.4567890123456789")]),
        (["1e-400", "1.5"], {}, None),
        (["1.000000000000000056e-01", "1.2345678901234568E10"], {}, [0.1, 12345678901.234568]),
        (["14/03/2024", "02/04/2024", "NA"], {}, [MARCH_14, dt.date(2024, 4, 2), None]),
        (["3/14/2024", "4/2/2024"], {}, [MARCH_14, dt.date(2024, 4, 2)]),
        (["14.03.2024", "14-03-2024", "2024-03-14"], {}, [MARCH_14] * 3),
        (["14 March 2024", "14-MAR-2024", '"Mar 14, 2024"', "2024/03/14", "2024.03.14"], {}, [MARCH_14] * 5),
        (["3/14/2024 1:05 PM", "3/14/2024 13:05:00.000"], {}, [dt.datetime(2024, 3, 14, 13, 5)] * 2),
        (["14/03/2024", "03/14/2024"], {}, None),
        (["14/03/2024", "31/02/2024"], {}, None),
        (["14/03/2024 10:00:00.1234567"], {}, None),
        (["14/03/24"], {}, None),
        (["2024.3.1"], {}, None),
        (['"1,234.50"', '"2,000"', "-7"], {}, [1234.5, 2000.0, -7.0]),
        (['"1,234,567"', "12"], {}, [1234567, 12]),
        (['"1.234,5"', "2.000", '"0,25"'], {}, [1234.5, 2000.0, 0.25]),
        (['"19,99"', '"5,00"'], {}, [19.99, 5.0]),
        (["1'234.5", "1\u202f234"], {}, [1234.5, 1234.0]),
        (['"12,345,678,901,234,567.89"'], {}, [Decimal("12345678901234567.89")]),
        (["192.168.100.200"], {}, None),
        (["555 123 456"], {}, None),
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
        (['"1,234"', "25"], "thousands"),
        (['"1,2"', '"3,4"'], "decimal"),
        (["$5.20"], "units"),
        (["1", "2", "about 3", "4"], "row 3 has text"),
        (["kg", "2", "3", "4"], "row 1 has text"),
        (["1", "Total"], "totals"),
        *((["1", cell], "plain minus") for cell in ("(3.5)", "3.5-", "\u22123.5")),
        (["1", "#DIV/0!"], "na_values"),
    ],
)
def test_what_is_not_guessed_stays_text_with_a_warning(cells, remedy, caplog):
    assert read("\n".join(["v,id", *(f"{cell},1" for cell in cells)]))[0]["v"] == cells[0].strip('"')
    assert "The column v is read as text" in caplog.text
    assert remedy in caplog.text


@pytest.mark.parametrize("options", [{"skiprows": 0}, {"sep": ","}])
def test_one_column_with_separators_in_its_values(options):
    assert read("tags\nred;blue\ngreen;pink\n", **options) == [{"tags": "red;blue"}, {"tags": "green;pink"}]
    assert read("red;blue\n", names=["tags"]) == [{"tags": "red;blue"}]


def test_a_title_is_named_when_it_is_passed_over(caplog):
    assert read("People,\n,\nname,city\nAl,Oslo\n") == [{"name": "Al", "city": "Oslo"}]
    assert "Line 1 of t.csv is passed over as a title" in caplog.text


def test_a_row_of_missing_values_is_a_row():
    assert read("a,b\n-,-\n,\n1,2\n", na_values="-") == [{"a": None, "b": None}, {"a": 1, "b": 2}]
    assert read('a\n""\n\n1\n') == [{"a": None}, {"a": 1}]


def test_text_in_the_first_row_is_data_if_a_type_says_so():
    assert read("a,b\nx,y\n1,2\n", dtype={"a": str})[0] == {"a": "x", "b": "y"}


@pytest.mark.parametrize("megabytes", [17, 300])
def test_a_line_too_long_is_refused(megabytes):
    packed = gzip.compress(b"a,b\n1,x\n2,") + gzip.compress(b"x" * 2**20) * megabytes
    with pytest.raises(SourceError, match=r"t\.csv\.gz: .*(16 MB|16777216 bytes).*line endings"):
        read(packed, "t.csv.gz")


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


def test_json_numbers_are_exact():
    nested = '{"x":[-1.234567890123456789e-5,1e-400,0.5],"s":"\\" 1.234567890123456789 \\\\"}'
    lines = f'{{"n": 1.234567890123456789, "f": 0.30000000000000004, "more": {nested}}}\n{{"n": 2}}'
    assert read(lines, "t.jsonl") == [
        {"n": Decimal("1.234567890123456789"), "f": 0.30000000000000004, "more": nested},
        {"n": 2, "f": None, "more": None},
    ]


def test_json_text_may_be_a_date_but_no_number(caplog):
    assert read('{"on": "14/03/2024", "n": "1,234.50", "m": "1,234"}', "t.jsonl") == [
        {"on": MARCH_14, "n": "1,234.50", "m": "1,234"}
    ]
    assert not caplog.text


def test_json_text_among_numbers_is_named(caplog):
    assert read('{"n": 1.5}\n{"n": "n/a"}', "t.jsonl") == [{"n": "1.5"}, {"n": "n/a"}]
    assert "The column n is read as text in t.jsonl. Some of its values are strings" in caplog.text


def test_json_rows_keep_their_order_with_no_final_line_break():
    Path("t.jsonl").write_text(
        '{"n": 1, "id": 123456789012345678901234, "x": {"y": [1]}}\n{"n": 2, "on": "2024-01-01"}'
    )
    files = FileSet.at("t.jsonl")
    assert {rows_of(files)[0]["n"] for _ in range(150)} == {1}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        (PLAIN.encode("cp1252"), {}, "not utf-8 text.*encoding"),
        (PLAIN + "3,Al,1,234\n", {}, "Line: 4.*Columns: 3 Found: 4"),
        (PLAIN + '3,Al,"1\n4,Di,2\n', {}, "Line: 4.*Close the quote"),
        (PLAIN.partition("\n")[2], {}, r"line 1 does not look like a header.*names="),
        ("id;total\n1;1.234\n", {}, "1.234 may be a fraction or thousands"),
        (PLAIN, {"dtype": {"total": "int"}}, "column total.*1.5"),
        ("id;total\n" + "1;2\n" * 99 + "1;1.234\n", {}, "1.234 may be a fraction or thousands"),
        ("tags\nred;blue\ngreen;pink\n", {}, "header may be line 1, or line 2.*skiprows=0 or skiprows=1"),
        ("name\n\nDoe, Jo\nRoe, Al\n", {}, "header may be line 1, or line 3"),
        ("id,,\na,b,c\nd,e,f\n", {}, "header may be line 1, or line 2"),
        ("Al,2024\nBo,2023\n", {}, "line 1 does not look like a header"),
        ('id,"name\n1,Al\n2,Bo\n', {}, "line 1 opens a quote"),
        ("a,b\n1\n2\n3\n4,5\n", {}, "Line: 2.*Columns: 2 Found: 1"),
        (PLAIN.replace("\n", "\n,,EUR\n", 1), {}, r"line 2 has text.*skiprows=\[1\]"),
        ("Sales\n" + PLAIN.replace("\n", "\nno,text,EUR\n", 1), {"skiprows": 1}, r"line 3.*=\[0, 2\]"),
        ("Who,,How much\n" + PLAIN, {}, "line 2 has text.*If it is the header, give skiprows=1"),
        ('{"a": 1, "a": 2}', {"name": "t.jsonl"}, "same key twice"),
        ("[]", {"name": "t.json"}, "it is empty"),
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
        ("7.5", "9007199254740993", "DECIMAL(38,1)"),
        ("7", '"1,234.5"', "DOUBLE"),
        ("01/02/2025", "31/01/2025", "DATE"),
        ("31/01/2025", "01/31/2025", "VARCHAR"),
        ("", "7", "BIGINT"),
        ("2025-01-31", "2025-02-30", "VARCHAR"),
        ("2025-01-31", "2025-01-31 10:00:00", "TIMESTAMP"),
        ("2025-01-31 10:00:00", "2025-01-31 25:00:00", "VARCHAR"),
    ],
)
def test_the_last_row_has_a_say_in_the_type(tmp_path, usual, last, type_):
    (tmp_path / "long.csv").write_text("a,b\n" + f"x,{usual}\n" * 3000 + f"x,{last}\n")
    assert FileSet.at(tmp_path / "long.csv").schema.column("b").type == type_
