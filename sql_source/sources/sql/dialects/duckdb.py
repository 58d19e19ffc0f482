"""DuckDB as a source. Values are read as its own text, since Python has no object for some of them."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import locate
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects.base import UNSIZED, Dialect, without_values
from sql_source.sources.sql.selection import Expression, bound, raw

_TYPES = {
    **{type_: type_ for type_ in (*types.NATIVE, "UUID", "JSON")},
    "TIMESTAMP_S": "TIMESTAMP",
    "TIMESTAMP_MS": "TIMESTAMP",
    "HUGEINT": UNSIZED,
    "UHUGEINT": UNSIZED,
}


class _DuckDbType(sa.types.UserDefinedType[Any]):
    """A SQLAlchemy type that holds DuckDB's own name for a type."""

    cache_ok = True

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name

    def get_col_spec(self, **_options: Any) -> str:
        return self.type_name


class DuckDbDialect(Dialect):
    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        """Open the file read-only, so that a wrong path is an error and not a new, empty database."""
        arguments = {"read_only": True, **options.get("connect_args", {})}
        duck.refuse_other_file(path := locate(url.database or ":memory:"))
        url = url.set(database=str(path))
        return sa.create_engine(url, **{**options, "connect_args": arguments})

    def reason(self, error: BaseException) -> str:
        quotes_a_value = str(error).startswith(("Conversion", "Invalid Input", "Out of Range"))
        return without_values(str(error)) if quotes_a_value else super().reason(error)

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        """Its SQLAlchemy dialect reflects as if it were PostgreSQL, which fails on newer versions."""
        for name in names:
            table = sa.Table(name, metadata)
            quoted = connection.dialect.identifier_preparer.format_table(table)
            for column, type_, null, key, *_ in connection.exec_driver_sql(f"DESCRIBE {quoted}").all():
                table.append_column(
                    sa.Column(column, _DuckDbType(type_), nullable=null == "YES", primary_key=key == "PRI")
                )

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        return [sa.Column(name, _DuckDbType(str(type_))) for name, type_, *_ in cursor.description]

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if not isinstance(declared, _DuckDbType):
            return super().column_type(declared)
        item = re.sub(r"(\[\])+$", "", declared.type_name)
        found = item if types.is_number(item) else _TYPES.get(item, "VARCHAR")
        if item != declared.type_name and found in (UNSIZED, "BLOB"):
            found = "VARCHAR"
        return found + declared.type_name.removeprefix(item)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        if column.type == "BLOB":
            return raw(expression)
        text = sa.cast(expression, _DuckDbType("VARCHAR" + "[]" * column.type.count("[")))
        return sa.func.to_json(text) if column.type.endswith("[]") else text

    def now(self) -> tuple[Expression, Expression]:
        return sa.func.timezone("UTC", sa.func.now()), sa.cast(sa.func.now(), _DuckDbType("TIMESTAMP"))

    def sortable(self, expression: Expression) -> Expression:
        """An ENUM sorts by the places of its labels, but compares with text as text."""
        is_enum = isinstance(expression.type, _DuckDbType) and expression.type.type_name.startswith("ENUM")
        return sa.cast(expression, _DuckDbType("VARCHAR")) if is_enum else expression

    def parameter(self, value: Any) -> Expression:
        return bound(value)


DIALECT = DuckDbDialect
