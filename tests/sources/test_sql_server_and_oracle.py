"""What can be tested of SQL Server and Oracle with no server: their SQL, addresses, errors and values."""

from types import SimpleNamespace
from urllib.parse import quote_plus

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from sql_source.core.schema import Column
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects import dialect_for
from sql_source.sources.sql.dialects.base import select

SQL_SERVER, ORACLE = dialect_for("mssql"), dialect_for("oracle")


def rendered(statement):
    return " ".join(str(statement.compile(dialect=mssql.dialect())).split())


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT 'WITH' v", "SELECT q.v FROM (SELECT 'WITH' v ) AS q"),
        (
            "/* a /* ( */ note */ ;with a (v) as (SELECT ')' -- )\n), [b, AS] AS (SELECT * FROM a) "
            "SELECT v FROM a",
            "WITH a (v) AS (SELECT ')' -- ) ), [b, AS] AS (SELECT * FROM a) "
            "SELECT q.v FROM (SELECT v FROM a ) AS q",
        ),
        ("SELECT v FROM t ORDER BY v", "SELECT q.v FROM (SELECT v FROM t ORDER BY v OFFSET 0 ROWS) AS q"),
        ("SELECT TOP 1 v FROM t ORDER BY v", "SELECT q.v FROM (SELECT TOP 1 v FROM t ORDER BY v ) AS q"),
        ("SELECT v FROM t WITH (NOLOCK)", "SELECT q.v FROM (SELECT v FROM t WITH (NOLOCK) ) AS q"),
    ],
)
def test_a_query_becomes_a_subquery_that_sql_server_allows(query, expected):
    assert rendered(sa.select(SQL_SERVER.subquery(query, [sa.column("v")]))) == expected


def test_with_stays_first_however_deep_the_query_is_nested():
    source = SQL_SERVER.subquery("WITH a AS (SELECT 7 v) SELECT v FROM a", [sa.column("v")])
    total = sa.select(sa.func.sum(sa.select(source).subquery().c.v))
    assert rendered(total).startswith("WITH a AS (SELECT 7 v) SELECT sum(")
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        assert connection.scalar(total) == 7


@pytest.mark.parametrize(
    ("declared", "type_", "selected"),
    [
        ("geography", "BLOB", "CAST(t.v AS VARBINARY(max))"),
        ("geometry", "BLOB", "CAST(t.v AS VARBINARY(max))"),
        ("hierarchyid", "VARCHAR", "CAST(t.v AS NVARCHAR(4000))"),
    ],
)
def test_a_type_that_odbc_cannot_fetch_is_cast(monkeypatch, declared, type_, selected):
    table = sa.Table("t", sa.MetaData(), sa.Column("v"))  # as SQLAlchemy reflects it
    monkeypatch.setattr(table.metadata, "reflect", lambda *_, **__: None)
    described = [SimpleNamespace(name="v", system_type_name=declared)]
    server = SimpleNamespace(dialect=mssql.dialect(), execute=lambda _: described)
    SQL_SERVER.reflect(server, table.metadata, ["t"])
    rows = catalog.select_table(SimpleNamespace(dialect=SQL_SERVER, engine=server), table)
    assert rows.schema.column("v").type == type_
    assert selected in rendered(select(rows, SQL_SERVER.for_rows))


def odbc(text):
    return f"mssql+pyodbc:///?odbc_connect={quote_plus(text)}"


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("mssql+pyodbc://u:p@h/db?driver=x", "h:1433/db"),
        (odbc("Driver={x};Server=tcp:h,1444;Database=db;PWD={a;Database=b}"), "h:1444/db"),
        (odbc("DSN=sales;UID=u;PWD=p"), "sales:1433/"),
        ("oracle+oracledb://u:p@h/sid", "h:1521/sid"),
        ("oracle+oracledb://u:p@h?service_name=a", "h:1521/a"),
        ("mysql://u:p@h?database=a", "h:3306/a"),
    ],
)
def test_addresses(url, address):
    assert Database.of(url).address == address


@pytest.mark.parametrize(
    ("dialect", "arguments", "trouble"),
    [
        (SQL_SERVER, ("42000", "[42000] Lock request time out period exceeded. (1222) (SQLFetch)"), "locked"),
        (SQL_SERVER, (1205, b"Transaktion ... Deadlockopfer"), "transient"),
        (
            SQL_SERVER,
            ("22018", "[22018] the varchar value 'zq deadlock victim' (245) (SQLExecDirectW)"),
            None,
        ),
        (SQL_SERVER, (245, b"the varchar value 'zq'"), None),
        (ORACLE, ("ORA-01555: snapshot too old",), "cancelled"),
        (ORACLE, ("ORA-20001: zq ORA-01555",), None),
    ],
)
def test_errors_go_by_their_code_and_show_no_value(dialect, arguments, trouble):
    assert dialect.trouble(Exception(*arguments)) == trouble
    assert "zq" not in dialect.reason(Exception(*arguments))


def test_an_oracle_object_is_unfit():
    values, column = [None, type("DbObject", (), {})()], Column("v", "VARCHAR")
    assert ORACLE.sized(column, ORACLE.extent(values, column)) == "VARCHAR"
    fetched = ORACLE.to_array(values, column)
    assert (fetched.null_count, ORACLE.convert(fetched, column).to_pylist()) == (1, [None, None])
