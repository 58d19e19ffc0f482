"""The columns of MySQL's tables and results, with SQLAlchemy's types.

SQLAlchemy's own reflection parses SHOW CREATE TABLE, and leaves out any column whose line it cannot read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa
from pymysql.constants import FIELD_TYPE as FIELD
from pymysql.constants import FLAG
from sqlalchemy.dialects import mysql
from sqlalchemy.sql.util import find_tables

from sql_source.sources.sql.dialects.base import SourceIndex, TableChanged, identity_of
from sql_source.sources.sql.dialects.mysql_values import INTEGER_BYTES, STRINGS
from sql_source.sources.sql.selection import Selection

_COLUMNS = "table_name, column_name, column_type, is_nullable = 'YES', character_set_name"
_UNICODE = ("utf8", "utf8mb3", "utf8mb4", "ucs2", "utf16", "utf16le", "utf32")
_GAPLESS = (None, "binary", "latin1", *_UNICODE)  # the character sets that have a letter for all they accept
_TABLE_TYPES = ("BASE TABLE", "SYSTEM VERSIONED")
_TABLES_A_PROBE = 50
_VECTOR = 242  # its code in a result
_DENIED = (1142, 1143)  # the errors for a table and for a column
_BINARY_CHARSET = 63


class Vector(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "VECTOR"


class Labels(sa.TEXT):
    """An ENUM or a SET in a result, which does not list the labels."""


class _Declared(NamedTuple):
    """A column, as the catalogue has it."""

    name: str
    type: str
    is_nullable: int
    charset: str | None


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
    _VECTOR: Vector,
}


def reflect(connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
    schema = metadata.schema or connection.dialect.default_schema_name
    # This comes first, because it locks the tables. The catalogue then tells of one version of each.
    hiding = _hiding_columns(connection, [sa.table(name, schema=schema) for name in names])
    parts = _catalogue("statistics", "table_name, index_name, column_name", schema, names, "seq_in_index")
    unique_parts = _by_table(connection, parts.where(sa.text("non_unique = 0")))
    created = _tables_created(connection, schema, names)
    has_vectors = (connection.dialect.server_version_info or ()) >= (9,)  # TiDB's, in its "8.0", are text
    for table, declared in _declared(connection, schema, names).items():
        columns = {
            c.name: sa.Column(c.name, _parse(c.type, has_vectors), nullable=bool(c.is_nullable))
            for c in declared
        }
        keys = defaultdict(list)
        for index, name in unique_parts[table]:
            keys[index].append(name)
        key = keys.pop("PRIMARY", [])
        # MySQL keeps create_time through an instant ALTER TABLE, so the columns' order counts as well.
        created_at = created[table][0][0] if table in created else None
        identity = identity_of(str(schema), str(created_at), *columns) if created_at else None
        sa.Table(
            table,
            metadata,
            *columns.values(),
            sa.PrimaryKeyConstraint(*key if columns.keys() >= set(key) else ()),
            info={
                "hides_columns": table in hiding,
                "declared_columns": declared,
                "is_table": table in created,
                "identity": identity,
                "unique_keys": list(map(tuple, keys.values())),
            },
        )


def indexes(connection: sa.Connection, schema: str | None, names: list[str]) -> dict[str, list[SourceIndex]]:
    """One statement asks about every table, where SQLAlchemy takes one for each."""
    facts = "table_name, index_name, non_unique = 0, coalesce(column_name, '')"
    schema = schema or connection.dialect.default_schema_name
    parts = _by_table(connection, _catalogue("statistics", facts, schema, names, order="seq_in_index"))
    found = {}
    for table in _tables_created(connection, schema, names):
        columns = defaultdict(list)
        for index, is_unique, column in parts[table]:
            columns[index, bool(is_unique)].append(column)
        in_order = sorted(columns, key=lambda each: (each[0] != "PRIMARY", each[0]))
        found[table] = [SourceIndex(tuple(columns[each]), is_unique=each[1]) for each in in_order]
    return found


def confirm(connection: sa.Connection, rows: Selection, column_type: Callable[[Any], str]) -> None:
    """Lock the tables against DDL until the transaction ends. Raise if their columns changed before that."""
    source = rows.source
    if isinstance(getattr(source, "element", None), sa.TextualSelect):
        with connection.execute(sa.select(sa.text("*")).select_from(source).where(sa.false())) as result:
            now = {c.name: column_type(c.type) for c in describe_result(connection, result.cursor)}
        if now != {c.name: column_type(c.type) for c in source.c}:
            raise TableChanged("the query's columns changed as the read began")
    for table in set(find_tables(source)):
        if isinstance(table, sa.Table) and (before := table.info.get("declared_columns")):
            schema = table.schema or connection.dialect.default_schema_name
            lock = ~sa.select(sa.literal_column("1")).select_from(table).where(sa.false()).exists()
            if _declared(connection, schema, [table.name], lock).get(table.name) != before:
                raise TableChanged(f"the columns of {table.name} changed as the read began")


def with_gaps_in_charset(connection: sa.Connection, rows: Selection) -> dict[str, Any]:
    """Return the character set of each column that may hold bytes which are no character.

    For a query's columns, this costs a round trip.
    """
    texts = [column.name for column in rows.schema.columns if column.type in ("VARCHAR", "JSON")]
    charsets = {c.name: c.charset for c in getattr(rows.source, "info", {}).get("declared_columns", ())}
    if unknown := [name for name in texts if name not in charsets]:
        asked = sa.select(*(sa.func.charset(sa.func.max(rows.column(name))) for name in unknown))
        found = connection.execute(asked.select_from(rows.source).where(sa.false())).one()
        charsets |= zip(unknown, map(_decoded, found), strict=True)
    return {name: charsets[name] for name in texts if charsets[name] not in _GAPLESS}


def describe_result(connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
    with suppress(AttributeError, TypeError):  # PyMySQL privately knows more than the standard description
        return [sa.Column(field.name, _field_type(field)) for field in cursor._result.fields]
    return [sa.Column(name, _FIELD_TYPES.get(code)) for name, code, *_ in cursor.description]


def _tables_created(connection: sa.Connection, schema: str | None, names: list[str]) -> dict[str, list[Any]]:
    """When each table was created. Views are left out."""
    query = _catalogue("tables", "table_name, create_time", schema, names, order="table_name")
    return _by_table(connection, query.where(sa.column("table_type").in_(_TABLE_TYPES)))


def _declared(
    connection: sa.Connection, schema: str | None, names: list[str], *conditions: Any
) -> dict[str, list[_Declared]]:
    query = _catalogue("columns", _COLUMNS, schema, names, order="ordinal_position").where(*conditions)
    return {
        table: [_Declared(*c) for c in columns] for table, columns in _by_table(connection, query).items()
    }


def _catalogue(view: str, columns: str, schema: str | None, names: list[str], order: str) -> sa.Select[Any]:
    query = sa.select(sa.text(columns)).select_from(sa.table(view, schema="information_schema"))
    query = query.where(sa.column("table_schema") == schema, sa.column("table_name").in_(names))
    return query.order_by(sa.column(order))


def _by_table(connection: sa.Connection, query: sa.Select[Any]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for row in connection.execute(query):
        table, *facts = map(_decoded, row)
        found[table].append(facts)
    return found


def _decoded(fact: Any) -> Any:
    return fact.decode() if isinstance(fact, bytes) else fact


def _hiding_columns(connection: sa.Connection, tables: Sequence[sa.TableClause]) -> set[str]:
    """The tables of which this login may not read every column. Many are tried in one statement."""
    if len(tables) <= _TABLES_A_PROBE:
        wholes = (sa.select(sa.text("*")).select_from(table).subquery() for table in tables)
        probes = [sa.select(sa.null()).select_from(whole).where(sa.false()) for whole in wholes]
        try:
            if probes:
                connection.execute(sa.union_all(*probes)).all()
            return set()
        except sa.exc.DBAPIError as error:
            if not error.orig or error.orig.args[0] not in _DENIED:
                raise
        if len(tables) == 1:
            return {tables[0].name}
    half = len(tables) // 2
    return _hiding_columns(connection, tables[:half]) | _hiding_columns(connection, tables[half:])


def _parse(declaration: str, has_vectors: bool) -> Any:
    """Parse a type's declaration, such as `int(10) unsigned`."""
    name = re.split(r"\W", declaration)[0]
    if name in ("enum", "set"):
        members = re.findall("'((?:[^']|'')*)'", declaration)
        return _NAMED_TYPES[name](*(member.replace("''", "'") for member in members))
    if name == "vector":
        return Vector if has_vectors else sa.TEXT
    if name not in _NAMED_TYPES:
        return sa.types.NullType
    sizes = [int(size) for size in re.findall(r"[(,](\d+)", declaration)]
    if name in ("datetime", "time", "timestamp"):
        return _NAMED_TYPES[name](fsp=max(sizes, default=None))
    return _NAMED_TYPES[name](*sizes, **({"unsigned": True} if "unsigned" in declaration else {}))


def _field_type(field: Any) -> Any:
    code, unsigned = field.type_code, bool(field.flags & FLAG.UNSIGNED)
    if code in INTEGER_BYTES:  # the stated size of a computed number is only an estimate
        return mysql.BIGINT(unsigned=unsigned)
    if code == FIELD.NEWDECIMAL:  # the length counts the sign and the point
        return mysql.DECIMAL(field.length - (not unsigned) - bool(field.scale), field.scale)
    if code == FIELD.BIT:
        return mysql.BIT(field.length)
    if code in STRINGS and field.flags & (FLAG.ENUM | FLAG.SET) and field.charsetnr != _BINARY_CHARSET:
        return Labels
    if code in STRINGS:
        return sa.BLOB if field.charsetnr == _BINARY_CHARSET else sa.TEXT
    return _FIELD_TYPES.get(code)
