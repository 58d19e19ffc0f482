"""DuckDB as a real source. SQL Server and Oracle through their SQLAlchemy dialects, with no server."""

from __future__ import annotations

import datetime as dt
import operator
from types import SimpleNamespace

import duckdb
import pyarrow as pa
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle

import sql_source
from sql_source.core.types import TIMESTAMPTZ
from sql_source.sources.sql import catalog, partitioners
from sql_source.sources.sql.dialects import dialect_for
from sql_source.sources.sql.dialects.base import UNSIZED, Dialect, select
from tests.sources.copies import column_types, copied, load, texts

DUCKDB_VALUES = {
    "UBIGINT": "18446744073709551615",
    "FLOAT": "0.1",
    "DOUBLE": "nan",
    "DECIMAL(38,37)": "1." + "1" * 37,
    "VARCHAR": "😀",
    "BLOB": r"\x00\xFF",
    "BOOLEAN": "true",
    "DATE": "0044-03-15 (BC)",
    "TIMESTAMP": "infinity",
    "TIMESTAMP_NS": "2024-01-31 12:00:00.123456789",
    TIMESTAMPTZ: "2024-01-31 12:00:00+00",
    "TIME": "24:00:00",
    "INTERVAL": "1 month 1 day -00:00:01",
    "UUID": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "JSON": '{"a":  1.10}',
    "DECIMAL(20,1)[][]": "[[1234567890123456789.5, NULL], [], NULL]",
}
DUCKDB_AS_TEXT = {"HUGEINT": str(2**127 - 1), "STRUCT(a INTEGER)": "{'a': 1}", "ENUM('a')": "a"}


def duckdb_source(*statements: str) -> str:
    with duckdb.connect("source.duckdb") as db:
        db.execute("; ".join(statements))
    return "duckdb:///source.duckdb"


@pytest.mark.parametrize("query", [None, "FROM t"])
def test_duckdb_values(query):
    values = DUCKDB_VALUES | DUCKDB_AS_TEXT
    casts = ", ".join(f"$${text}$$::{type_} AS c{i}" for i, (type_, text) in enumerate(values.items()))
    load(sql_source.sql_table(duckdb_source(f"CREATE TABLE t AS SELECT {casts}"), "t", query=query))
    assert texts("t") == [tuple(values.values())]
    assert list(column_types("t").values()) == [*DUCKDB_VALUES, *["VARCHAR"] * len(DUCKDB_AS_TEXT)]


@pytest.mark.parametrize("type_", ["DATE", "TIMESTAMP", "TIMESTAMPTZ"])
def test_duckdb_increments_in_pieces(monkeypatch, type_):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "2")
    url = duckdb_source(
        f'CREATE SCHEMA s; CREATE TABLE s."a %" (id int PRIMARY KEY, seen {type_})',
        """INSERT INTO s."a %" SELECT i, '2024-01-01' FROM range(5) r(i)""",
    )

    def run():
        table = sql_source.sql_table(url, "a %", "s", incremental=sql_source.incremental("seen"))
        return load(table.with_name("t")).tables["t"].rows_loaded

    assert run() == 5
    duckdb_source("""UPDATE s."a %" SET seen = '2024-01-02' WHERE id = 3""")
    assert (run(), len(texts("t"))) == (1, 5)


def test_a_missing_duckdb_file_is_not_created(project):
    with pytest.raises(sql_source.SourceError, match="does not exist"):
        copied("duckdb:///gone.duckdb")
    assert not (project / "gone.duckdb").exists()


def test_a_database_with_no_dialect_module(postgres, monkeypatch):
    monkeypatch.setattr("sql_source.sources.sql.database.dialect_for", lambda *_: Dialect())
    values = {
        "timestamp": "2024-01-31 12:00:00.000001",
        "timestamptz": "2024-01-31 12:00:00+00",
        "numeric": "1" * 30 + ".5",
        "float8": "0.30000000000000004",
        "json": '{"a":  1.10}',
        "bytea": "ab",
        "interval": "1 day 00:00:01",
        "uuid": DUCKDB_VALUES["UUID"],
        "time": "12:00:00.5",
    }
    postgres.run("CREATE TABLE t AS SELECT " + ", ".join(f"'{v}'::{t} AS \"{t}\"" for t, v in values.items()))
    table = sql_source.sql_table(postgres.engine, "t", incremental=sql_source.incremental("timestamp"))
    assert [load(table).tables["t"].rows_loaded for _ in range(2)] == [1, 0]
    assert texts("t") == [tuple(values.values())]


class Compiled:
    """A table `t` with the column `v`, on a database that only renders SQL."""

    def __init__(self, backend: str, type_) -> None:
        self.sql = {"mssql": mssql, "oracle": oracle}[backend].dialect(paramstyle="named")
        self.sql._supports_offset_fetch = True  # as it would find on connecting
        self.dialect, self.engine = dialect_for(backend), SimpleNamespace(dialect=self.sql)
        self.table = catalog.select_table(self, sa.Table("t", sa.MetaData(), sa.Column("v", type_)))
        self.column, self.value = self.table.schema.column("v"), self.table.column("v")

    def render(self, clause) -> str:
        return " ".join(str(clause.compile(dialect=self.sql)).split())


@pytest.mark.parametrize(
    ("backend", "declared", "type_", "selected"),
    [
        ("mssql", mssql.MONEY, "DECIMAL(19,4)", "t.v"),
        ("mssql", mssql.SMALLMONEY, "DECIMAL(10,4)", "t.v"),
        ("mssql", mssql.TINYINT, "UTINYINT", "t.v"),
        ("mssql", mssql.BIT, "BOOLEAN", "t.v"),
        ("mssql", mssql.REAL, "FLOAT", "t.v"),
        ("mssql", mssql.FLOAT, "DOUBLE", "t.v"),
        ("mssql", mssql.DATETIME, "TIMESTAMP", "t.v"),
        ("mssql", mssql.DATETIME2(7), "TIMESTAMP", "convert(NVARCHAR(MAX), t.v, 126)"),
        ("mssql", mssql.TIME, "TIME", "convert(NVARCHAR(MAX), t.v, 126)"),
        ("mssql", mssql.DATETIMEOFFSET, TIMESTAMPTZ, "CAST(switchoffset(t.v, 0) AS DATETIME2), 126)"),
        ("mssql", mssql.TIMESTAMP, "BLOB", "t.v"),
        ("mssql", mssql.ROWVERSION, "BLOB", "t.v"),
        ("mssql", mssql.IMAGE, "BLOB", "t.v"),
        ("mssql", mssql.UNIQUEIDENTIFIER, "UUID", "t.v"),
        ("mssql", mssql.XML, "VARCHAR", "t.v"),
        ("mssql", mssql.SQL_VARIANT, "VARCHAR", "convert(NVARCHAR(MAX), t.v, 126)"),
        ("oracle", oracle.NUMBER, UNSIZED, "t.v"),
        ("oracle", oracle.NUMBER(9, 0), "BIGINT", "t.v"),
        ("oracle", oracle.NUMBER(19, 0), "DECIMAL(19,0)", "t.v"),
        ("oracle", oracle.NUMBER(7, 2), "DECIMAL(7,2)", "t.v"),
        ("oracle", oracle.NUMBER(3, -2), "DECIMAL(5,0)", "t.v"),
        ("oracle", sa.INTEGER, "DECIMAL(38,0)", "t.v"),
        ("oracle", oracle.DOUBLE_PRECISION, UNSIZED, "t.v"),
        ("oracle", oracle.BINARY_FLOAT, "FLOAT", "t.v"),
        ("oracle", oracle.BINARY_DOUBLE, "DOUBLE", "t.v"),
        ("oracle", oracle.DATE, "TIMESTAMP", "t.v"),
        ("oracle", oracle.TIMESTAMP, "TIMESTAMP", "to_char(t.v, 'YYYY-MM-DD HH24:MI:SS.FF9')"),
        ("oracle", oracle.TIMESTAMP(timezone=True), TIMESTAMPTZ, "to_char(sys_extract_utc(t.v), "),
        ("oracle", oracle.TIMESTAMP(local_timezone=True), TIMESTAMPTZ, "to_char(sys_extract_utc(t.v), "),
        ("oracle", oracle.INTERVAL, "INTERVAL", "t.v"),
        ("oracle", oracle.NCLOB, "VARCHAR", "t.v"),
        ("oracle", oracle.LONG, "VARCHAR", "t.v"),
        ("oracle", oracle.BLOB, "BLOB", "t.v"),
        ("oracle", oracle.RAW(16), "BLOB", "t.v"),
    ],
)
def test_types(backend, declared, type_, selected):
    db = Compiled(backend, declared)
    assert db.column.type == type_
    query = db.render(select(db.table, db.dialect.for_rows))
    assert query.startswith("SELECT t.v ") if selected == "t.v" else selected in query


@pytest.mark.parametrize(
    ("declared", "values", "type_"),
    [
        (mssql.DATETIME2, ["9999-12-31T23:59:59.9999990"], "TIMESTAMP"),
        (mssql.DATETIME2, ["2024-01-31T12:00:00.1234567"], "TIMESTAMP_NS"),
        (mssql.DATETIME2, ["2024-01-31T12:00:00.1234567", "0001-01-01T00:00:00"], "VARCHAR"),
        (mssql.DATETIMEOFFSET, ["2024-01-31T12:00:00.1234560"], TIMESTAMPTZ),
        (mssql.DATETIMEOFFSET, ["2024-01-31T12:00:00.1234567"], "TIMESTAMP_NS"),
        (mssql.TIME, ["12:00:00.1234560"], "TIME"),
        (mssql.TIME, ["12:00:00.1234567"], "VARCHAR"),
    ],
)
def test_a_seventh_digit_widens_a_time(declared, values, type_):
    db = Compiled("mssql", declared)
    as_declared = db.dialect.convert(pa.array(values), db.column)
    assert bool(as_declared.null_count) == (type_ != db.column.type)
    assert db.dialect.may_widen(db.column, values, False)
    assert db.dialect.sized(db.column, db.dialect.extent(values, db.column)) == type_
    assert (
        db.dialect.convert(pa.array(values), db.table.retyped({"v": type_}).schema.column("v")).null_count
        == 0
    )


@pytest.mark.parametrize(
    ("backend", "declared", "expected"),
    [
        (
            "mssql",
            mssql.DATETIMEOFFSET,
            [
                "t.v >= :param_1",
                "SELECT TOP __[POSTCOMPILE_param_1] t.v FROM t ORDER BY t.v",
                "SELECT sysutcdatetime() AS sysutcdatetime_1, sysdatetime() AS sysdatetime_1",
                "CAST(DATEPART(iso_week, CAST(switchoffset(t.v, 0) AS DATETIME2)) AS BIGINT)",
            ],
        ),
        (
            "oracle",
            oracle.TIMESTAMP(timezone=True),
            [
                "t.v >= from_tz(CAST(:param_1 AS TIMESTAMP), 'UTC')",
                "SELECT t.v FROM t ORDER BY t.v FETCH FIRST __[POSTCOMPILE_param_1] ROWS ONLY",
                "SELECT sys_extract_utc(SYSTIMESTAMP) AS sys_extract_utc_1, CAST(SYSTIMESTAMP AS TIMESTAMP)",
                "CAST(to_char(sys_extract_utc(t.v), 'IW') AS NUMBER(19))",
            ],
        ),
    ],
    ids=["mssql", "oracle"],
)
def test_cursors_limits_and_the_clock(backend, declared, expected):
    db, moment = Compiled(backend, declared), dt.datetime(2024, 1, 31, 0, 0, 0, 1, dt.timezone.utc)
    clauses = [
        db.dialect.compare(db.value, db.column, operator.ge, moment),
        db.table.ordered(db.value).first(5).select(db.value),
        sa.select(*db.dialect.now()),
        db.dialect.date_part("week", db.value, db.column),
    ]
    assert [db.render(c)[: len(text)] for c, text in zip(clauses, expected, strict=True)] == expected
    assert list(clauses[0].compile().params.values()) == [moment.replace(tzinfo=None)]


@pytest.mark.parametrize("backend", ["mssql", "oracle"])
def test_a_piece_uses_no_row_comparison_or_boolean(backend):
    db = Compiled(backend, sa.Integer)
    piece = partitioners.ByKey(db.dialect, db.table, [db.column] * 2).piece([1, 2], None).select(db.value)
    assert db.render(piece) == (
        "SELECT t.v FROM t WHERE t.v >= :param_1 AND (t.v > :param_1 OR t.v > :param_2) "
        "AND NOT (t.v IS NULL OR t.v IS NULL)"
    )
