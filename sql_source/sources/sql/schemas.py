"""The schemas that a source reads, and the names that it gives their tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sql_source.core.config import strings
from sql_source.core.errors import ConfigError, MissingTable, unknown
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database

EVERY_SCHEMA = "*"
SchemaChoice = str | Sequence[str] | None  # one schema, a list, "*", or the login's default


class SourceTable(NamedTuple):
    schema: str | None
    table: str


@dataclass(frozen=True)
class Schemas:
    database: Database
    choice: SchemaChoice

    def __post_init__(self) -> None:
        if self.are_several and not (self.choice and all(isinstance(s, str) and s for s in self.choice)):
            raise ConfigError('schema takes a name, a list of names, or "*" for every schema.')

    @property
    def are_several(self) -> bool:
        return is_several(self.choice)

    def includes(self, schema: str | None) -> bool:
        return schema in self._named or EVERY_SCHEMA in self._named

    def name_of(self, found: SourceTable) -> str:
        return f"{found.schema}__{found.table}" if self.are_several else found.table

    def by_name(self, tables: Iterable[SourceTable]) -> dict[str, SourceTable]:
        distinct = list(dict.fromkeys(tables))
        for name, times in Counter(map(self.name_of, distinct)).items():
            if times > 1:
                raise ConfigError(f"Tables of two schemas would both be {name}. Give each its own source.")
        return {self.name_of(found): found for found in distinct}

    def tables(self, views: bool = False) -> list[SourceTable]:
        """Every table that a load of these schemas takes."""
        schemas = self.listed()
        found = [
            SourceTable(schema, table)
            for schema in schemas
            for table in catalog.table_names(self.database, schema, views)
        ]
        if not self.are_several:
            return found
        with self.database.connect("list its tables") as connection:
            in_parents = self.database.dialect.partitions(connection, list(map(str, schemas)))
        return [table for table in found if table not in in_parents]

    def resolve(
        self, wanted: Iterable[str], may_lack: Callable[[SourceTable], bool] = lambda table: False
    ) -> list[SourceTable]:
        """Find tables and views by name. One that the source lacks is refused, unless it `may_lack`."""
        if not self.are_several:
            (only,) = self._named
            names = catalog.resolve(self.database, only, wanted, lambda t: may_lack(SourceTable(only, t)))
            return [SourceTable(only, name) for name in names]
        schemas = self.listed()
        with self.database.connect("list its tables") as connection:
            readable = self.database.dialect.readable_names
            known = [SourceTable(s, table) for s in schemas for table in readable(connection, s)]

        def find(name: str) -> SourceTable:
            matches = _matching(name, known) or list(
                filter(may_lack, self.readings(name) or [SourceTable(s, name) for s in schemas])
            )
            if len(matches) > 1:
                choices = ", ".join(f"{schema}.{table}" for schema, table in matches)
                raise ConfigError(f"Several tables are named {name}. Say which you mean: {choices}.")
            if not matches:
                raise MissingTable(*unknown("table", name, map(self.name_of, known), str(self.database)).args)
            return matches[0]

        return list(map(find, wanted))

    def readings(self, name: str) -> list[SourceTable]:
        """The tables that a name could stand for. It does not connect."""
        if not self.are_several:
            return [SourceTable(self._named[0], name)]
        cuts = [(at, at + len(mark)) for mark in (".", "__") for at in _places(mark, name)]
        return [SourceTable(name[:end], name[start:]) for end, start in cuts if self.includes(name[:end])]

    def assumed(self, name: str) -> SourceTable:
        """The table of this name, for a source that may not connect yet."""
        if not (readings := self.readings(name)):
            raise ConfigError(f"With several schemas and defer_table_reflect, write {name} as schema.table.")
        return readings[0]

    def others_with_tables(self) -> list[str]:
        """The schemas that this choice leaves out."""
        if self.database.dialect.schemas_are_databases:
            return []
        with self.database.connect("list its schemas") as connection:
            dialect = self.database.dialect
            chosen = {schema or connection.dialect.default_schema_name for schema in self._named}
            others = [] if EVERY_SCHEMA in chosen else sorted(set(dialect.schema_names(connection)) - chosen)
            return [schema for schema in others if dialect.table_names(connection, schema)]

    def no_tables(self) -> ConfigError:
        """The error for a command that has found nothing to read."""
        if others := self.others_with_tables():
            return ConfigError(
                f"The tables of {self.database} are in other schemas: {', '.join(others)}. "
                "Give --schema for each that you want, or --schema '*' for all."
            )
        return ConfigError(f"{self.database} has no tables. Check the database in the URL, or give --schema.")

    @property
    def _named(self) -> Sequence[str | None]:
        return [self.choice] if isinstance(self.choice, str | None) else list(dict.fromkeys(self.choice))

    def listed(self) -> Sequence[str | None]:
        if EVERY_SCHEMA not in self._named:
            return self._named
        with self.database.connect("list its schemas") as connection:
            return sorted(self.database.dialect.schema_names(connection))


def is_several(choice: SchemaChoice) -> bool:
    """A list of one counts too, so that no table's name depends on how many schemas there are."""
    return choice == EVERY_SCHEMA or not isinstance(choice, str | None)


def from_setting(found: Any) -> SchemaChoice:
    is_list = isinstance(found, list) or (isinstance(found, str) and (found.startswith("[") or "," in found))
    return list(strings(found)) if is_list else str(found)


def _matching(name: str, known: Sequence[SourceTable]) -> list[SourceTable]:
    """A name with its schema goes before one without, and the same letter case before another."""
    folds: tuple[Callable[[str], str], ...] = (str, str.lower)
    for forms in (("{0}.{1}", "{0}__{1}"), ("{1}",)):
        for fold in folds:
            if found := [t for t in known if any(fold(form.format(*t)) == fold(name) for form in forms)]:
                return found
    return []


def _places(mark: str, name: str) -> list[int]:
    return [at for at in range(1, len(name) - len(mark)) if name.startswith(mark, at)]
