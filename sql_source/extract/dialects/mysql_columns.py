"""The columns of MySQL's tables and results, with SQLAlchemy's types.

SQLAlchemy's own reflection parses SHOW CREATE TABLE, and leaves out any column whose line it cannot read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from pymysql.constants import FIELD_TYPE as FIELD
from pymysql.constants import FLAG
from sqlalchemy.dialects import mysql

from sql_source.extract.dialects.mysql_values import INTEGER_BYTES, STRINGS

_WHERE = "WHERE table_schema = :schema AND table_name IN :names"
_COLUMNS = f"""
    SELECT table_name, column_name, column_type, is_nullable = 'YES' FROM information_schema.columns
    {_WHERE} ORDER BY ordinal_position
"""
_KEYS = f"""
    SELECT table_name, column_name FROM information_schema.statistics
    {_WHERE} AND index_name = 'PRIMARY' ORDER BY seq_in_index
"""
_DENIED = (1142, 1143)  # the errors for a table and for a column
_BINARY_CHARSET = 63
_NAMED_TYPES: dict[str, Any] = {**mysql.base.ischema_names, "uuid": sa.UUID}
_FIELD_TYPES: dict[int, Any] = {
    FIELD.FLOAT: mysql.FLOAT,
    FIELD.DOUBLE: mysql.DOUBLE,
    FIELD.TIMESTAMP: mysql.TIMESTAMP,
    FIELD.DATE: sa.DATE,
    FIELD.TIME: mysql.TIME,
    FIELD.DATETIME: mysql.DATETIME,
    FIELD.YEAR: mysql.YEAR,
    FIELD.BIT: mysql.BIT,
    FIELD.JSON: mysql.JSON,
    FIELD.NEWDECIMAL: mysql.DECIMAL,
}


def reflect(connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
    def by_table(query: str) -> dict[str, list[Any]]:
        statement = sa.text(query).bindparams(sa.bindparam("names", names, expanding=True))
        found = defaultdict(list)
        for row in connection.execute(statement, {"schema": schema}):
            table, *facts = (fact.decode() if isinstance(fact, bytes) else fact for fact in row)
            found[table].append(facts)
        return found

    schema = metadata.schema or connection.dialect.default_schema_name
    keys = by_table(_KEYS)
    for table, facts in by_table(_COLUMNS).items():
        columns = {name: sa.Column(name, _parse(type_), nullable=bool(null)) for name, type_, null in facts}
        key = [name for (name,) in keys[table]]
        sa.Table(
            table,
            metadata,
            *columns.values(),
            sa.PrimaryKeyConstraint(*key if columns.keys() >= set(key) else ()),
            info={"hides_columns": _hides_columns(connection, sa.table(table, schema=schema))},
        )


def describe_result(connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
    if connection.dialect.driver == "pymysql":  # it tells more than the standard description
        return [sa.Column(field.name, _field_type(field)) for field in cursor._result.fields]
    return [sa.Column(name, _FIELD_TYPES.get(code)) for name, code, *_ in cursor.description]


def _hides_columns(connection: sa.Connection, table: sa.TableClause) -> bool:
    try:
        name = connection.dialect.identifier_preparer.format_table(table)
        connection.exec_driver_sql(f"SELECT * FROM {name} LIMIT 0", ()).all()
    except sa.exc.DBAPIError as error:
        if error.orig and error.orig.args[0] in _DENIED:
            return True
        raise
    return False


def _parse(spelled: str) -> Any:
    """A type from a spelling such as `int(10) unsigned`."""
    name = re.split(r"\W", spelled)[0]
    if name in ("enum", "set"):
        members = re.findall("'((?:[^']|'')*)'", spelled)
        return _NAMED_TYPES[name](*(member.replace("''", "'") for member in members))
    if name not in _NAMED_TYPES:
        return sa.types.NullType
    sizes = [int(size) for size in re.findall(r"[(,](\d+)", spelled)]
    if name in ("datetime", "time", "timestamp"):
        return _NAMED_TYPES[name](fsp=max(sizes, default=None))
    return _NAMED_TYPES[name](*sizes, **({"unsigned": True} if "unsigned" in spelled else {}))


def _field_type(field: Any) -> Any:
    code, unsigned = field.type_code, bool(field.flags & FLAG.UNSIGNED)
    if code in INTEGER_BYTES:  # the stated size of a computed number is only an estimate
        return mysql.BIGINT(unsigned=unsigned)
    if code == FIELD.NEWDECIMAL:  # the length counts the sign and the point
        return mysql.DECIMAL(field.length - (not unsigned) - bool(field.scale), field.scale)
    if code == FIELD.BIT:
        return mysql.BIT(field.length)
    if code in STRINGS:
        return sa.BLOB if field.charsetnr == _BINARY_CHARSET else sa.TEXT
    return _FIELD_TYPES.get(code)
