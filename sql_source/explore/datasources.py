"""A database or a folder, with the assets that were defined in it and those that it infers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import sqlalchemy as sa

from sql_source.core.errors import ConfigError, SqlSourceError, unknown
from sql_source.explore.assets.base import Asset
from sql_source.explore.assets.files import ASSET_NAME, READABLE, FileAsset
from sql_source.explore.assets.sql import SqlAsset
from sql_source.explore.definitions import Definitions
from sql_source.sources.files import Folder, ReaderOptions
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.schemas import Schemas

A = TypeVar("A", bound=Asset)

_INFORMATION_SCHEMAS = ("information_schema", "INFORMATION_SCHEMA", "performance_schema", "sys", "mysql")
_OWN = ("assets", "infer", "connectors")  # the rest of a definition passes to its connectors


class Datasource(Generic[A]):
    """Each of its `connectors` is a datasource too: a further set of assets, with names of their own."""

    asset_class: type[A]
    everything: ClassVar[dict[str, Any]]  # the rule that infers every asset

    def __init__(
        self,
        name: str,
        definition: Mapping[str, Any],
        saved_in: Definitions | None = None,
        connector_name: str | None = None,
    ) -> None:
        self.name = name
        self.connector_name = connector_name
        self._definition = {"assets": {}, **definition}
        self.is_runtime = bool(definition.get("runtime"))  # its requests bring their own rows
        self._saved_in = saved_in
        shared = {key: value for key, value in definition.items() if key not in _OWN}
        self.connectors = {
            connector: type(self)(name, shared | own, saved_in, connector)
            for connector, own in definition.get("connectors", {}).items()
        }

    def __repr__(self) -> str:
        return f"<Datasource {self.name}>"

    def get_asset_names(self) -> list[str]:
        return sorted({name for source in self._with_connectors() for name in source.asset_definitions()})

    def get_asset(self, asset_name: str) -> A:
        for source in self._with_connectors():
            defined = source._definition["assets"]
            if asset_name in defined or asset_name in (defined := source.asset_definitions(asset_name)):
                return self.asset_class(source, asset_name, defined[asset_name])
        raise unknown("asset", asset_name, self.get_asset_names(), self.name)

    def related_asset(self, name: str, schema: str | None) -> Asset:
        """The asset that a check means by another table's name."""
        return self.get_asset(name)

    def assets(self) -> list[A]:
        """Its own assets, without those of its connectors."""
        return [
            self.asset_class(self, name, found) for name, found in sorted(self.asset_definitions().items())
        ]

    def connector(self, name: str | None) -> Datasource[A]:
        if name is not None and name not in self.connectors:
            raise unknown("data connector", name, self.connectors, self.name)
        return self if name is None else self.connectors[name]

    def asset_definitions(self, only: str | None = None) -> dict[str, dict[str, Any]]:
        """By name. With `only`, other tables are not probed, which would cost a query each."""
        is_plain = not (self.connectors or self.connector_name)
        rule = self._definition.get("infer", self.everything if is_plain else None)
        return {**(self._inferred(rule, only) if rule else {}), **self._definition["assets"]}

    def check(self) -> None:
        """Raise now for a table that must not be skipped. Otherwise nothing connects until it is used."""
        for source in self._with_connectors():
            if source._definition.get("infer", {}).get("skip_inapplicable") is False:
                source.asset_definitions()

    def keep(self, asset: A) -> A:
        """Save an asset's definition."""
        self._definition["assets"][asset.name] = asset.definition
        if self._saved_in:
            connector = ("connectors", self.connector_name) if self.connector_name else ()
            self._saved_in.save(
                ("datasources", self.name, *connector, "assets", asset.name), asset.definition
            )
        return asset

    def _inferred(self, rule: Mapping[str, Any], only: str | None) -> dict[str, dict[str, Any]]:
        raise NotImplementedError

    def _with_connectors(self) -> list[Datasource[A]]:
        return [self, *self.connectors.values()]


class SqlDatasource(Datasource[SqlAsset]):
    asset_class = SqlAsset
    everything: ClassVar = {"views": True}

    @functools.cached_property
    def database(self) -> Database:
        return Database.of(self._definition["credentials"], self._definition.get("engine_kwargs"))

    def add_table_asset(self, name: str, table_name: str = "", schema_name: str | None = None) -> SqlAsset:
        """Define a table or a view, by default the one of that name."""
        definition = {"table": table_name or name} | ({"schema": schema_name} if schema_name else {})
        return self._added(SqlAsset(self, name, definition))

    def add_query_asset(self, name: str, query: str) -> SqlAsset:
        """Define the rows of a SELECT."""
        return self._added(SqlAsset(self, name, {"query": query}))

    def related_asset(self, name: str, schema: str | None) -> Asset:
        """The asset of that name, or else the table of that name in the schema."""
        if name in self.get_asset_names():
            return self.get_asset(name)
        return SqlAsset(self, name, {"table": name, "schema": schema})

    def _added(self, asset: SqlAsset) -> SqlAsset:
        asset.probe()
        return self.keep(asset)

    def _inferred(self, rule: Mapping[str, Any], only: str | None) -> dict[str, dict[str, Any]]:
        shared = {key: rule[key] for key in ("splitter", "sampler", "sorters") if key in rule}
        found: dict[str, dict[str, Any]] = {}
        for schema, table, is_default in self._tables(rule):
            names = {table, f"{schema}.{table}"}
            if names & set(rule.get("exclude", ())) or not names & set(rule.get("include", names)):
                continue
            short, long = (
                f"{rule.get('prefix', '')}{name}{rule.get('suffix', '')}"
                for name in (table, f"{schema}.{table}")
            )
            name = long if rule.get("include_schema_name", not is_default) or short in found else short
            definition = {"table": table, **({} if is_default else {"schema": schema}), **shared}
            try:
                if shared and only in (None, name):
                    SqlAsset(self, name, definition).probe()
                found[name] = definition
            except SqlSourceError as error:
                if not rule.get("skip_inapplicable", True):
                    raise ConfigError(f"{error} Exclude {table}, or skip inapplicable tables.") from None
        return found

    def _tables(self, rule: Mapping[str, Any]) -> Iterator[tuple[str, str, bool]]:
        """Each table's schema and name, and whether that is the default schema, which comes first."""
        with self.database.connect("list its schemas") as connection:
            inspector = sa.inspect(connection)
            default, schemas = inspector.default_schema_name, inspector.get_schema_names()
        ignore = rule.get("ignore_system", True)
        if rule.get("schema"):
            schemas = list(map(str, Schemas(self.database, rule["schema"]).listed()))
        elif ignore and default and self.database.engine.name in ("mysql", "mariadb"):
            schemas = [default]  # the others are separate databases
        elif ignore:
            schemas = [s for s in schemas if s not in rule.get("information_schemas", _INFORMATION_SCHEMAS)]
        for schema in sorted(schemas, key=lambda schema: schema != default):
            for table in catalog.table_names(self.database, schema, rule.get("views", True)):
                if not (ignore and table in rule.get("system_tables", ())):
                    yield schema, table, schema == default


class FileDatasource(Datasource[FileAsset]):
    asset_class = FileAsset
    everything: ClassVar = {"pattern": f"(?P<{ASSET_NAME}>[^/]+?)(?:/.+)?{READABLE}"}

    @property
    def folder(self) -> Folder:
        return Folder(self._definition.get("folder", "."), self._definition.get("s3_options", {}))

    def add_file_asset(
        self,
        name: str,
        pattern: str | None = None,
        *,
        glob: str | None = None,
        folder: str | None = None,
        group_names: Sequence[str] | None = None,
        **reader_options: Any,
    ) -> FileAsset:
        """Define the files whose path matches a regular expression, a glob or both.

        The pattern's named groups identify the batches. Other arguments are reader options, such as `sep`.
        """
        given = {"pattern": pattern, "glob": glob, "folder": folder, "group_names": group_names}
        definition = {key: value for key, value in given.items() if value} or {"folder": "."}
        asset = FileAsset(self, name, definition | {"reader_options": ReaderOptions.plain(reader_options)})
        asset.batches()
        return self.keep(asset)

    def unmatched(self) -> list[str]:
        """The files that belong to no asset."""
        taken = {file.path for asset in self.assets() for file, _ in asset.files()}
        glob = self._definition.get("infer", self._definition).get("glob", "**/*")
        return [file.name for file in self.folder.files(glob) if file.path not in taken]

    def _inferred(self, rule: Mapping[str, Any], only: str | None) -> dict[str, dict[str, Any]]:
        names = {groups.get(ASSET_NAME) for _, groups in FileAsset(self, self.name, rule).files()}
        return {name or "DEFAULT_ASSET_NAME": {**rule, ASSET_NAME: name} for name in sorted(names, key=str)}


def datasource(name: str, definition: Mapping[str, Any], saved_in: Definitions | None) -> Datasource[Any]:
    return (SqlDatasource if "credentials" in definition else FileDatasource)(name, definition, saved_in)
