"""Awkward values: the source's type, the DuckDB type, and what each value must be there, as text."""

from __future__ import annotations

from typing import NamedTuple

TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"


class Unfit(NamedTuple):
    text: str


class Case(NamedTuple):
    declared: str
    type: str
    values: dict[str, str | Unfit | None]  # by their SQL


def case(declared: str, type_: str, *same: str, unfit: tuple[str, ...] = (), sql: dict | None = None) -> Case:
    """`same` arrive as they are written. `sql` gives expressions, and what they become."""
    values = {quoted(text): text for text in same} | {quoted(text): Unfit(text) for text in unfit}
    return Case(declared, type_, {"NULL": None, **values, **(sql or {})})


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


TEXTS = (
    "\ufeffmark",
    "",
    " ",
    "NULL",
    r"\N",
    "\\.",
    '"',
    "'",
    'a,"b"\n',
    "\t",
    "\r\n",
    "\r",
    "\\",
    "😀",
    "a ",
)
FLOATS = ("0.1", "1.0000001", "3.4028235e+38", "1e-45", "16777216.0")
DOUBLES = ("0.1", "0.30000000000000004", "1.7976931348623157e+308", "5e-324", "1e+23")
BIGINTS = (str(-(2**63)), str(2**63 - 1), "0")
NINES = "9" * 38
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"

POSTGRES_TYPES = (
    "CREATE TYPE mood AS ENUM ('sad', '', 'NULL')",
    "CREATE TYPE pair AS (a int, b text)",
    "CREATE TYPE time_unit AS ENUM ('day')",
    "CREATE DOMAIN period AS time_unit",
    "CREATE DOMAIN price AS numeric(7, 3)",
    "CREATE DOMAIN dear AS price",
    "CREATE DOMAIN moment AS timestamptz(3)",
    "CREATE DOMAIN tags AS int[]",
    "CREATE EXTENSION hstore",
    "CREATE EXTENSION ltree",
    "CREATE EXTENSION citext",
)
POSTGRES = [
    case("text", "VARCHAR", *TEXTS),
    case("char(3)", "VARCHAR", "a  ", "   "),
    case('"char"', "VARCHAR", "a", ""),
    case("citext", "VARCHAR", "a", "A"),
    case("boolean", "BOOLEAN", "true", "false"),
    case("smallint", "SMALLINT", "-32768"),
    case("integer", "INTEGER", "2147483647"),
    case("bigint", "BIGINT", *BIGINTS),
    case("oid", "BIGINT", "4294967295"),
    case("real", "FLOAT", *FLOATS, "nan", "inf", "-inf", "-0.0"),
    case("float8", "DOUBLE", *DOUBLES, "nan", "inf", "-inf", "-0.0"),
    case("numeric(38)", "DECIMAL(38,0)", NINES, f"-{NINES}"),
    case("numeric(5, 2)", "DECIMAL(5,2)", "-999.99", "0.01", unfit=("NaN",)),
    case("numeric(2, -3)", "DECIMAL(5,0)", "99000"),
    case("numeric(2, 5)", "DECIMAL(5,5)", ".00099"),
    case("numeric", "DECIMAL(38,3)", "1.000", "9" * 35 + ".001", unfit=("NaN", "Infinity", "-Infinity")),
    case("numeric", "DECIMAL(38,0)"),
    case("numeric", "DECIMAL(38,18)", sql={"1.5" + "0" * 60: "1.5" + "0" * 17}),
    case("numeric", "DECIMAL(38,20)", sql={"1 / 3.0": "0." + "3" * 20}),
    case("numeric", "VARCHAR", NINES, "0.1", "NaN"),
    case("numeric(60, 10)", "DECIMAL(38,10)", "1.0000000001"),
    case("numeric(60, 1)", "VARCHAR", f"{NINES}9.5"),
    case("money", "DECIMAL(38,2)", "-92233720368547758.08", "1234.50"),
    case("date", "DATE", "0001-01-01", "1582-10-10", "9999-12-31"),
    case(
        "date", "DATE", "infinity", "-infinity", "5874897-12-31", sql={"'0044-03-15 BC'": "0044-03-15 (BC)"}
    ),
    case("timestamp", "TIMESTAMP", "0001-01-01 00:00:00", "1969-12-31 23:59:59.999999"),
    case(
        "timestamp", "TIMESTAMP", "infinity", "12345-01-01 00:00:00.000001", unfit=("294276-01-01 00:00:00",)
    ),
    case("timestamp", "TIMESTAMP", sql={"'4713-01-01 01:02:03.5 BC'": "4713-01-01 (BC) 01:02:03.5"}),
    case("timestamptz", TIMESTAMPTZ, "2024-10-27 00:30:00+00", "2024-10-27 01:30:00.000001+00"),
    case("timestamptz", TIMESTAMPTZ, "1500-01-01 00:00:00+00", "-infinity", "12345-01-01 00:00:00.000001+00"),
    case("timestamptz", TIMESTAMPTZ, sql={"'0044-03-15 12:00+00 BC'": "0044-03-15 (BC) 12:00:00+00"}),
    case("time", "TIME", "00:00:00", "23:59:59.999999"),
    case("time", "TIME", "24:00:00"),
    case("timetz", "VARCHAR", "12:00:00+05:30"),
    case(
        "interval", "INTERVAL", "1 year 2 months 3 days 04:05:06.000007", "-00:00:00.5", "00:00:00", "1 month"
    ),
    case(
        "interval", "INTERVAL", "30 days", "720:00:00", "-1 year -1 month 1 day -01:00:00", "178000000 years"
    ),
    case("interval", "INTERVAL", "-1 day 02:00:00", unfit=("2562047788:00:00",)),
    case("interval year to month", "INTERVAL", "1 year 2 months"),
    case("uuid", "UUID", UUID),
    case("bytea", "BLOB", "", sql={r"'\x00ff5c'": r"\x00\xFF\x5C"}),
    case("json", "JSON", "null", '{"b": 1,  "b": 1.10}', '""', r'"\u0000"', "1e999", unfit=(r'"\ud800"',)),
    case("jsonb", "JSON", "null", '{"a": [1.10, "😀"]}', "9" * 400),
    case("xml", "VARCHAR", "<a> b </a>"),
    case("mood", "VARCHAR", "sad", "", "NULL"),
    case("period", "VARCHAR", "day"),
    case("pair", "VARCHAR", "(,)", '(1,"a b")'),
    case("dear", "DECIMAL(7,3)", "1234.567"),
    case("moment", TIMESTAMPTZ, "2024-01-01 00:00:00.123+00"),
    case("inet", "VARCHAR", "10.0.0.1", "10.0.0.1/8", "::1"),
    case("bit(4)", "VARCHAR", "0101"),
    case("int4range", "VARCHAR", "[1,5)", "empty"),
    case("tstzrange", "VARCHAR", "(,)"),
    case("hstore", "VARCHAR", '"a"=>NULL'),
    case("ltree", "VARCHAR", "a.b"),
    case("point", "VARCHAR", "(0.30000000000000004,2)"),
    case("int[]", "INTEGER[]", sql={"'{1,NULL}'": "[1, NULL]", "'{}'": "[]"}),
    case("int[]", "INTEGER[][]", sql={"'{{1,NULL},{3,4}}'": "[[1, NULL], [3, 4]]", "'{}'": "[]"}),
    case("int[]", "VARCHAR", "{1}", "{{1}}"),
    case("int[]", "VARCHAR", "[0:1]={1,2}"),
    case("tags", "INTEGER[]", sql={"'{1}'": "[1]"}),
    case(
        "text[]",
        "VARCHAR[]",
        sql={"""ARRAY['', 'NULL', NULL, 'a,b', '1.0']""": "['', 'NULL', NULL, 'a,b', 1.0]"},
    ),
    case('text[] COLLATE "C"', "VARCHAR[]", sql={"'{a}'": "[a]"}),
    case("char(2)[]", "VARCHAR[]", sql={"'{a}'": "['a ']"}),
    case("inet[]", "VARCHAR[]", sql={"'{10.0.0.1}'": "[10.0.0.1]"}),
    case("box[]", "VARCHAR", "{(1,1),(0,0);(2,2),(1,1)}"),
    case("mood[]", "VARCHAR[]", sql={"'{sad}'": "[sad]"}),
    case("bool[]", "BOOLEAN[]", sql={"'{t,f}'": "[true, false]"}),
    case("float8[]", "DOUBLE[]", sql={"'{NaN,-0,0.30000000000000004}'": "[nan, -0.0, 0.30000000000000004]"}),
    case("numeric(3, 1)[]", "DECIMAL(3,1)[]", sql={"'{1.5}'": "[1.5]", "'{NaN}'": Unfit('["NaN"]')}),
    case("numeric[]", "VARCHAR[]", sql={"'{1.50}'": "[1.50]"}),
    case("date[]", "DATE[]", sql={"'{infinity,2024-01-01}'": "[infinity, 2024-01-01]"}),
    case("interval[]", "INTERVAL[]", sql={"'{1 mon}'": "[1 month]"}),
    case("bytea[]", "BLOB[]", sql={"ARRAY['ab'::bytea, NULL, '']": "[ab, NULL, '']"}),
    case("uuid[]", "UUID[]", sql={f"'{{{UUID}}}'": f"[{UUID}]"}),
    case("jsonb[]", "JSON[]", sql={"""ARRAY['null', NULL, '"a"']::jsonb[]""": '[null, NULL, "a"]'}),
]

ZERO_DATES = ("0000-00-00", "2024-00-10", "2024-01-00", "2023-02-30")
MYSQL = [
    case("text", "VARCHAR", *TEXTS, "a\0b", "x" * 250, "x" * 251),
    case("varchar(9) CHARSET latin1", "VARCHAR", "é€"),
    case("varchar(9) CHARSET cp1250", "VARCHAR", "Ł?", "", sql={"x'4181'": Unfit(r"A\x81")}),
    case("varchar(9) CHARSET utf16", "VARCHAR", "😀"),
    case("varchar(9) COLLATE utf8mb4_bin", "VARCHAR", "é"),
    case("varbinary(9)", "BLOB", "", "abc", sql={"x'00ff'": r"\x00\xFF"}),
    case("binary(2)", "BLOB", sql={"'a'": r"a\x00"}),
    case("tinyblob", "BLOB", sql={"x'fb'": r"\xFB"}),
    case("tinyint(1)", "TINYINT", "4", "-128"),
    case("tinyint unsigned", "UTINYINT", "255"),
    case("smallint unsigned", "USMALLINT", "65535"),
    case("mediumint", "INTEGER", "-8388608"),
    case("int(6) zerofill", "UINTEGER", "42", "4294967295"),
    case("bigint", "BIGINT", *BIGINTS),
    case("bigint unsigned", "UBIGINT", str(2**64 - 1)),
    case("bit(1)", "BOOLEAN", sql={"0": "false", "1": "true"}),
    case("bit(64)", "UBIGINT", sql={str(2**64 - 1): str(2**64 - 1), "49": "49"}),
    case("year", "SMALLINT", "1901", "2155", sql={"0": "0"}),
    case("set('a', 'b')", "VARCHAR", "a,b", ""),
    case("enum('2', '1', '')", "VARCHAR", "1", ""),
    case("float", "FLOAT", "0.1", "1.0000001", "3.4028233e+38", "1e-45", "16777216.0"),
    case("float(7, 2)", "FLOAT", "12345.67"),
    case("double", "DOUBLE", *DOUBLES),
    case("double", "DOUBLE", "-1.4595486484430254e-13", "-1.3591422394890822e-213"),
    case("double(20, 2)", "DOUBLE", "0.1"),
    case("decimal(38, 0)", "DECIMAL(38,0)", NINES),
    case("decimal(6, 2) zerofill", "DECIMAL(6,2)", "1.50"),
    case("decimal(65, 30)", "DECIMAL(38,1)", "1.5", "-20.0"),
    case("decimal(65, 30)", "DECIMAL(38,1)", "123456789012345678901234567890.5"),
    case("decimal(65, 1)", "VARCHAR", f"{NINES}9.5"),
    case("date", "DATE", "0001-01-01", "9999-12-31", unfit=ZERO_DATES),
    case("date", "DATE", "2024-01-01", unfit=("0000-01-01",)),
    case("datetime(6)", "TIMESTAMP", "9999-12-31 23:59:59.999999", unfit=("0000-01-01 00:00:00.000000",)),
    case("datetime", "TIMESTAMP", unfit=tuple(f"{day} 00:00:00" for day in ZERO_DATES)),
    case(
        "timestamp(6) NULL",
        TIMESTAMPTZ,
        sql={"'2024-01-01 05:30:00.000001'": "2024-01-01 00:00:00.000001+00"},
    ),
    case("timestamp NULL", TIMESTAMPTZ, unfit=("0000-00-00 00:00:00",)),
    case("time(6)", "INTERVAL", "-00:20:00", "838:59:59", "-838:59:59", "-00:00:00.000001"),
    case("point", "BLOB", sql={"POINT(0, 0)": r"\x00" * 4 + r"\x01\x01" + r"\x00" * 19}),
]
ORACLE_MYSQL = [
    case("json", "JSON", "null", '{"a": 1.5}'),
    case(
        "vector(3)",
        "FLOAT[]",
        sql={"TO_VECTOR('[1.5, 0.1, -3e38]')": "[1.5, 0.1, -3e+38]", "TO_VECTOR('[2]')": "[2.0]"},
    ),
]
MARIADB = [
    case("json", "VARCHAR", "null", '{"a":  1.10}'),
    case("uuid", "UUID", UUID),
    case("inet6", "VARCHAR", "::1"),
]

SQLITE = [
    case("TEXT", "VARCHAR", *TEXTS, sql={"'a' || char(0) || 'b'": "a\0b"}),
    case(
        "TEXT", "VARCHAR", "a", sql={"CAST(x'ff' AS TEXT)": Unfit(r"\xff"), "x'fefefefe'": Unfit(r"\xfe" * 4)}
    ),
    case("BLOB", "BLOB", "text", sql={"x''": "", "x'00ff'": r"\x00\xFF"}),
    case("INTEGER", "BIGINT", *BIGINTS, unfit=("", "0x1F", "1_000", "many")),
    case("INTEGER", "BIGINT", unfit=("0x1F",)),
    case("INTEGER", "DOUBLE", "1.0", "2.5", unfit=("",)),
    case("INTEGER", "DOUBLE", "1.0000000000000002"),
    case("INTEGER", "DOUBLE", "1e+19", sql={"9e999": "inf"}),
    case("INTEGER", "DECIMAL(38,1)", "2.5", sql={"9007199254740993": "9007199254740993.0"}),
    case("TINYINT", "BIGINT", "300"),
    case("UNSIGNED BIG INT", "BIGINT", "-1"),
    case("REAL", "DOUBLE", "0.1", "0.30000000000000004", sql={"9e999": "inf"}, unfit=("", "1_0", "0x10")),
    case("DECIMAL(5, 2)", "DECIMAL(5,2)", "19.99", "-0.01", "7.00", unfit=("", "n/a")),
    case("DECIMAL(5, 2)", "DECIMAL(38,3)", "19.995", "123456.000"),
    case("DECIMAL(5, 2)", "DECIMAL(38,17)", sql={"0.1 + 0.2": "0.30000000000000004"}),
    case("DECIMAL(5, 2)", "DOUBLE", "1e+300", "1.5"),
    case("DECIMAL(20, 0)", "DECIMAL(20,0)", *BIGINTS),
    case("NUMERIC", "BIGINT", "1", unfit=("x",)),
    case("NUMERIC", "DOUBLE", "1.0", "0.1"),
    case("BOOLEAN", "BOOLEAN", "true", sql={"0": "false", "1": "true", "'f'": "false"}, unfit=("", "maybe")),
    case("BOOLEAN", "DOUBLE", "1.0000000000000002"),
    case("BOOLEAN", "BIGINT", "0", "4", "-1"),
    case("", "BIGINT", sql={"1": "1"}),
    case("", "DOUBLE", sql={"1": "1.0", "2.5": "2.5"}),
    case("", "VARCHAR", "007", sql={"1": "1", "0.1 + 0.2": "0.30000000000000004"}),
    case("", "BLOB", "a", sql={"x'ff'": r"\xFF"}),
    case("", "VARCHAR"),
    case("MONEY", "DOUBLE", "1.25"),
    case("STRING", "VARCHAR", "a"),
    case("POINT", "VARCHAR", "(1, 2)"),
    case("UUID", "VARCHAR", UUID),
    case("JSON", "JSON", "null", '{"a":  1}', "0.30000000000000004", unfit=("{oops", "")),
    case("DATE", "DATE", "2024-02-29", unfit=("", "2023-02-29", "0000-00-00", "31/01/2024", "20240131")),
    case(
        "DATE", "DATE", sql={"'2024-01-31 00:00:00'": "2024-01-31", "julianday('2024-01-31')": "2024-01-31"}
    ),
    case("DATE", "TIMESTAMP", "2024-01-31 12:00:00", sql={"'2024-01-31'": "2024-01-31 00:00:00"}),
    case(
        "DATETIME",
        "TIMESTAMP",
        "2024-01-31 12:00:00.5",
        sql={"'2024-01-31T12:00+02:00'": "2024-01-31 10:00:00"},
    ),
    case(
        "DATETIME",
        "TIMESTAMP",
        sql={"1706702400": "2024-01-31 12:00:00", "1706702400.25": "2024-01-31 12:00:00.25"},
    ),
    case(
        "DATETIME", "TIMESTAMP", sql={"1706702400123": "2024-01-31 12:00:00.123"}, unfit=("20240131120000",)
    ),
    case("DATETIME", "TIMESTAMP", unfit=("2024-01-31 25:00:00", "2024-01-31 23:59:60", "now")),
    case("DATETIME", "TIMESTAMP_NS", "2024-01-31 12:00:00.123456789"),
    case("DATETIME", "TIMESTAMP_NS", "2024-01-31 12:00:00.123456789", unfit=("9999-12-31 00:00:00",)),
    case("DATETIME", "TIMESTAMP", unfit=("0000-01-01 00:00:00",)),
    case("TIMESTAMPTZ", TIMESTAMPTZ, sql={"'2024-01-31 12:00:00-01:30'": "2024-01-31 13:30:00+00"}),
    case(
        "TIME",
        "TIME",
        "12:00:00.5",
        unfit=("12:00:00+02", "2024-01-31 12:00:00", "12:00:00.1234567", "1:00 pm"),
    ),
]
