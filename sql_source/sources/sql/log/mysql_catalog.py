"""What the binary log leaves out about a table: its columns' names and types, and its foreign keys."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

_DENIED_OR_GONE = (1142, 1143, 1146)
_COLUMNS = """
    SELECT table_name, ordinal_position, column_name, data_type, column_type, character_set_name,
        collation_name
    FROM information_schema.columns WHERE table_schema = :database AND table_name IN :tables
"""
_FOREIGN_KEYS = """
    SELECT table_name, constraint_name, referenced_table_schema, referenced_table_name, column_name,
        referenced_column_name
    FROM information_schema.key_column_usage
    WHERE table_schema = :database AND referenced_table_name IS NOT NULL
"""
_UNLOGGED = """
    SELECT table_name, coalesce(engine, 'VIEW') FROM information_schema.tables
    WHERE table_schema = :database AND (table_type = 'VIEW' OR engine IN
        ('BLACKHOLE', 'CONNECT', 'FEDERATED', 'MRG_MYISAM', 'PERFORMANCE_SCHEMA', 'SPHINX', 'SPIDER'))
"""


class TableName(NamedTuple):
    database: str
    table: str


class DeclaredColumn(NamedTuple):
    number: int  # from 0
    type: str  # such as `int`
    declaration: str  # such as `int(10) unsigned`
    charset: str | None
    collation: str | None


@dataclass
class ForeignKey:
    name: str
    child: TableName
    parent: TableName
    columns: set[str] = field(default_factory=set)
    referenced: set[str] = field(default_factory=set)


class LogCatalog:
    """Some tables, and every table that they refer to, directly or not. Columns' names are in lower case."""

    def __init__(self, connection: sa.Connection, tables: Collection[TableName], ignores_case: bool) -> None:
        self._ignores_case = ignores_case
        self.foreign_keys: list[ForeignKey] = []
        self.tables: set[TableName] = set()
        # A table that the login may not see has no entry here.
        self.columns: dict[TableName, dict[str, DeclaredColumn]] = {}
        declared: dict[str, list[ForeignKey]] = {}
        waiting = {self.name(*table) for table in tables}
        while waiting:
            self.tables |= waiting
            for database in {table.database for table in waiting} - declared.keys():
                declared[database] = self._foreign_keys(connection, database)
            found = [key for keys in declared.values() for key in keys if key.child in waiting]
            self.foreign_keys += found
            waiting = {key.parent for key in found} - self.tables
        for database in declared:
            names = [table.table for table in self.tables if table.database == database]
            for table, number, name, *facts in rows(connection, _COLUMNS, database=database, tables=names):
                columns = self.columns.setdefault(self.name(database, table), {})
                columns[name.lower()] = DeclaredColumn(number - 1, *facts)

    def name(self, database: str, table: str) -> TableName:
        return (
            TableName(database.lower(), table.lower()) if self._ignores_case else TableName(database, table)
        )

    def _foreign_keys(self, connection: sa.Connection, database: str) -> list[ForeignKey]:
        keys: dict[tuple[str, str], ForeignKey] = {}
        for table, name, *parent, column, referenced in rows(connection, _FOREIGN_KEYS, database=database):
            key = keys.setdefault(
                (table, name), ForeignKey(name, self.name(database, table), self.name(*parent))
            )
            key.columns.add(column.lower())
            key.referenced.add(referenced.lower())
        return list(keys.values())


@dataclass
class Writes:
    """What was done to tables, as far as it may set off a foreign key's action."""

    deleted_from: set[TableName] = field(default_factory=set)
    updated: defaultdict[TableName, set[str]] = field(default_factory=lambda: defaultdict(set))  # columns

    def add_unknown(self, table: TableName, keys: Iterable[ForeignKey]) -> None:
        self.deleted_from.add(table)
        self.updated[table].update(*(key.referenced for key in keys if key.parent == table))

    def may_set_off(self, key: ForeignKey) -> bool:
        return key.parent in self.deleted_from or bool(key.referenced & self.updated[key.parent])


def cascades(connection: sa.Connection, keys: Collection[ForeignKey], writes: Writes) -> set[TableName]:
    """The tables that foreign keys' actions may have changed. It adds those changes to `writes`."""
    definitions: dict[TableName, str] = {}
    fired: set[tuple[TableName, str, str]] = set()
    while True:
        before = len(fired)
        for key in filter(writes.may_set_off, keys):
            if key.child not in definitions:
                definitions[key.child] = _definition(connection, key.child)
            on_delete, on_update = _actions(definitions[key.child], key.name)
            if on_delete and key.parent in writes.deleted_from:
                fired.add((key.child, key.name, "delete"))
                writes.updated[key.child] |= key.columns
                if on_delete == "CASCADE":
                    writes.deleted_from.add(key.child)
            if on_update and key.referenced & writes.updated[key.parent]:
                fired.add((key.child, key.name, "update"))
                writes.updated[key.child] |= key.columns
        if len(fired) == before:
            return {child for child, _, _ in fired}


def unlogged_tables(connection: sa.Connection, database: str) -> dict[str, str]:
    """The engine of each table whose rows are kept somewhere else, or VIEW."""
    return dict(rows(connection, _UNLOGGED, database=database))


def rows(connection: sa.Connection, query: str, **values: Any) -> list[Any]:
    """Run a query. Servers differ in which names they return as bytes, so all become text."""
    lists = (name for name, value in values.items() if isinstance(value, list))
    statement = sa.text(query).bindparams(*(sa.bindparam(name, expanding=True) for name in lists))
    result = connection.execute(statement, values)
    return [[v.decode(errors="replace") if isinstance(v, bytes) else v for v in row] for row in result]


def _definition(connection: sa.Connection, table: TableName) -> str:
    """MariaDB's catalogue hides foreign keys' actions from a login that may only read. This shows them."""
    name = ".".join(map(connection.dialect.identifier_preparer.quote_identifier, table))
    try:
        return str(connection.exec_driver_sql(f"SHOW CREATE TABLE {name}").one()[1])
    except sa.exc.DBAPIError as error:
        if not error.orig or error.orig.args[0] not in _DENIED_OR_GONE:
            raise
        return ""


def _actions(definition: str, name: str) -> list[str | None]:
    """A foreign key's actions on a delete and on an update. If it cannot be found, assume the most."""
    line = re.search(rf"^ *CONSTRAINT [`\"]?{re.escape(name)}[`\"]? FOREIGN KEY .*\)(.*)$", definition, re.M)
    if not line:
        return ["CASCADE", "CASCADE"]
    found = (re.search(rf"ON {event} (CASCADE|SET)", line[1]) for event in ("DELETE", "UPDATE"))
    return [action[1] if action else None for action in found]
