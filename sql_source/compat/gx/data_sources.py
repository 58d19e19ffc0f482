"""`context.data_sources`. Each is saved as one of our datasources, with its assets under `gx_assets`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sql_source.compat.gx.assets import PATH_ARGUMENTS, READERS, DataAsset
from sql_source.compat.gx.batch import GxBatch
from sql_source.compat.gx.errors import DataContextError, left_out, not_found
from sql_source.compat.gx.shelf import Shelf
from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.assets.sql import SqlAsset
from sql_source.explore.datasources import Datasource, SqlDatasource, datasource
from sql_source.explore.validator import ValidatorContext

Definition = dict[str, Any]

_SQL = (
    "sql sqlite postgres alloy aurora citus neon redshift snowflake bigquery databricks_sql sql_server fabric"
)
# For each type of data source: the settings that it takes, of which the first is required, and our names.
_SETTINGS: dict[str, dict[str, str | None]] = {
    **{
        type_: {"connection_string": "credentials", "kwargs": "engine_kwargs", "create_temp_table": None}
        for type_ in _SQL.split()
    },
    "pandas": {},
    "spark": {},
    "pandas_filesystem": {"base_directory": "folder", "data_context_root_directory": None},
    "pandas_s3": {"bucket": "folder", "boto3_options": "s3_options"},
}
_SPARK_SESSION = ("spark_config", "force_reuse_spark_context", "persist")  # the DataFrame brings its session
_OTHER_TYPES = (
    "Use add_sql with a URL, add_pandas_filesystem or add_pandas_s3, or give add_pandas a DataFrame."
)


def source_definition(type_: str, settings: Mapping[str, Any]) -> Definition:
    """A data source's settings, under our names."""
    if type_ not in _SETTINGS:
        raise left_out(f"The data source {type_}", _OTHER_TYPES)
    names = _SETTINGS[type_]
    if names and not isinstance(settings.get(required := next(iter(names))), str | os.PathLike):
        raise ConfigError(f"A {type_} data source needs {required}, as a text.")
    definition: Definition = {"type": type_}
    for name, value in settings.items():
        if name not in names and not (type_ == "spark" and name in _SPARK_SESSION):
            raise unknown("argument", name, names, f"a {type_} data source")
        if ours := names.get(name):
            definition[ours] = os.fspath(value) if isinstance(value, os.PathLike) else value
    if type_ == "pandas_s3":
        definition["folder"] = f"s3://{definition['folder']}"
    return definition


def asset_definition(source: Definition, type_: str, settings: Mapping[str, Any]) -> Definition:
    """An asset's settings. Those that it does not know are options for pandas."""
    rest = {name: value for name, value in settings.items() if name != "order_by"}
    definition = {"type": type_, "batch_metadata": rest.pop("batch_metadata", None) or {}}
    if "credentials" in source or type_ == "dataframe":
        return definition | {name: value for name, value in rest.items() if value is not None}
    if "folder" in source:
        rest = {**rest.pop("connect_options", {}), **rest}
        is_flat = source["folder"].startswith("s3://") and not rest.pop("s3_recursive_file_discovery", False)
        where = {"glob_directive": rest.pop("glob_directive", "*" if is_flat else "**/*")}
        definition["connect_options"] = where | {"s3_prefix": rest.pop("s3_prefix", "")}
        rest = {name: value for name, value in rest.items() if name not in ("s3_delimiter", "s3_max_keys")}
    elif name := next((name for name in PATH_ARGUMENTS if name in rest), None):
        path = rest.pop(name)
        # A URL may hold a password or a token, so it goes under a key that is saved as a secret.
        key = "file_url" if isinstance(path, str) and "://" in path else "path"
        definition[key] = os.fspath(path) if isinstance(path, os.PathLike) else path
    else:
        raise ConfigError(f"A {type_} asset needs the path of its file.")
    return definition | {"reader_options": rest}


@dataclass(eq=False, repr=False)
class GxDataSource:
    """`add_csv_asset`, `read_csv` and their kin exist for each of pandas' readers of files."""

    name: str
    definition: Definition  # with its `${}` references still in it
    context: ValidatorContext
    expand: Callable[[Any], Any]
    _shelf: Shelf[Definition] | None  # None for `pandas_default`, which is never saved

    def __repr__(self) -> str:
        return f"<DataSource {self.name}>"

    @property
    def type(self) -> str:
        return str(
            self.definition.get("type", "sql" if "credentials" in self.definition else "pandas_filesystem")
        )

    @functools.cached_property
    def source(self) -> Datasource[Any]:
        own = {key: value for key, value in self.definition.items() if key != "gx_assets"}
        return datasource(self.name, self.expand(own), None)

    @property
    def assets(self) -> list[DataAsset]:
        return [self.get_asset(name) for name in self._assets]

    def get_asset_names(self) -> set[str]:
        return set(self._assets)

    def get_asset(self, name: str) -> DataAsset:
        if name not in self._assets:
            raise not_found("asset", name, self._assets, self.name)
        return DataAsset(self, name, self._assets[name])

    def delete_asset(self, name: str) -> None:
        del self._assets[self.get_asset(name).name]
        self.save()

    def add_table_asset(self, name: str, table_name: str = "", *args: Any, **settings: Any) -> DataAsset:
        """A table or a view. On a pandas data source it is a file for `read_table`."""
        if "credentials" not in self.definition:
            return self._add_file_asset("table", name, *filter(None, [table_name]), **settings)
        settings |= dict(zip(("schema_name", "batch_metadata"), args, strict=False))
        _only(settings, ("schema_name", "batch_metadata", "order_by"), name)
        return self._added(name, "table", {"table_name": table_name or name, **settings})

    def add_query_asset(self, name: str, query: str, batch_metadata: Any = None) -> DataAsset:
        self._refuse_unless("credentials" in self.definition, "query")
        return self._added(name, "query", {"query": query, "batch_metadata": batch_metadata})

    def add_dataframe_asset(self, name: str, batch_metadata: Any = None) -> DataAsset:
        """Its rows come with each run, as `batch_parameters={"dataframe": frame}`."""
        self._refuse_unless("credentials" not in self.definition, "dataframe")
        return self._added(name, "dataframe", {"batch_metadata": batch_metadata})

    def read_dataframe(
        self, dataframe: Any, asset_name: str | None = None, batch_metadata: Any = None
    ) -> GxBatch:
        return self._read(
            "dataframe", asset_name, {"batch_metadata": batch_metadata}, {"dataframe": dataframe}
        )

    def test_connection(self, test_assets: bool = True) -> None:
        if isinstance(self.source, SqlDatasource):
            with self.source.database.connect():
                pass

    def save(self) -> None:
        if self._shelf:
            self._shelf.update(self.name, self.definition)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("read_"):
            type_, method = name.removeprefix("read_"), self._read_file
        elif name.startswith("add_") and name.endswith("_asset"):
            type_, method = name.removeprefix("add_").removesuffix("_asset"), self._add_file_asset  # type: ignore[assignment]
        else:
            return object.__getattribute__(self, name)
        if type_ not in READERS:
            raise left_out(name, "Read the data yourself, and use add_dataframe_asset or read_dataframe.")
        return functools.partial(method, type_)

    @property
    def _assets(self) -> dict[str, Definition]:
        return self.definition.setdefault("gx_assets", {})  # type: ignore[no-any-return]

    def _add_file_asset(self, type_: str, /, name: str, *path: Any, **settings: Any) -> DataAsset:
        self._refuse_unless("credentials" not in self.definition, type_)
        return self._added(name, type_, dict(zip(PATH_ARGUMENTS[:1], path, strict=False)) | settings)

    def _read_file(
        self, type_: str, /, *path: Any, asset_name: str | None = None, **settings: Any
    ) -> GxBatch:
        return self._read(type_, asset_name, dict(zip(PATH_ARGUMENTS[:1], path, strict=False)) | settings, {})

    def _read(self, type_: str, name: str | None, settings: Definition, parameters: Definition) -> GxBatch:
        self._refuse_unless(self.type == "pandas", type_)
        definition = asset_definition(self.definition, type_, settings)
        asset = DataAsset(self, name or "#ephemeral_pandas_asset", definition)
        return asset.get_batch(asset.build_batch_request(parameters))

    def _added(self, name: str, type_: str, settings: Definition) -> DataAsset:
        if name in self._assets:
            raise DataContextError(f"The asset {name!r} already exists in {self.name}. Use get_asset.")
        asset = DataAsset(self, name, asset_definition(self.definition, type_, settings))
        if isinstance(ours := asset.to_asset({}), SqlAsset):
            ours.probe()
        self._assets[name] = asset.definition
        self.save()
        return asset

    def _refuse_unless(self, fits: bool, type_: str) -> None:
        if not fits:
            raise ConfigError(f"{self.name} is a {self.type} data source, so it cannot have a {type_} asset.")


class GxDataSources:
    """For each type it has `add_`, `add_or_update_`, `update_` and `delete_`, such as `add_postgres`."""

    def __init__(self, shelf: Shelf[Definition], context: ValidatorContext, expand: Callable[[Any], Any]):
        self.shelf, self._context, self._expand = shelf, context, expand
        self._opened: dict[str, GxDataSource] = {}  # one object for each, so that none saves over another
        self.pandas_default = GxDataSource(
            "default_pandas_datasource", {"type": "pandas"}, context, expand, None
        )

    def get(self, name: str) -> GxDataSource:
        if name not in self._opened:
            self._opened[name] = self._source(name, self.shelf.read(name))
        return self._opened[name]

    def all(self) -> dict[str, GxDataSource]:
        return {name: self.get(name) for name in self.shelf.names()}

    def delete(self, name: str) -> None:
        self.shelf.delete(name)
        self._close(name)

    def __getattr__(self, name: str) -> Any:
        for verb in ("add_or_update_", "add_", "update_", "delete_"):
            if not name.startswith(verb):
                continue
            if (type_ := name.removeprefix(verb)) not in _SETTINGS:
                raise left_out(name, _OTHER_TYPES)
            return self.delete if verb == "delete_" else functools.partial(self._add, verb, type_)
        return object.__getattribute__(self, name)

    def _add(self, verb: str, type_: str, /, name: str, *first: Any, **settings: Any) -> GxDataSource:
        settings |= dict(zip(_SETTINGS[type_], first, strict=False))
        if verb == "update_":
            self.shelf.read(name)
        added = self._source(name, source_definition(type_, settings))
        added.test_connection()
        self.shelf.add(name, added.definition, replaces=verb != "add_")
        self._close(name)
        self._opened[name] = added
        return added

    def _source(self, name: str, definition: Definition) -> GxDataSource:
        return GxDataSource(name, definition, self._context, self._expand, self.shelf)

    def _close(self, name: str) -> None:
        """An object that was replaced or deleted still gives batches, but must not be saved again."""
        if closed := self._opened.pop(name, None):
            closed._shelf = None


def _only(settings: Iterable[str], known: Iterable[str], asset: str) -> None:
    for name in set(settings).difference(known):
        raise unknown("argument", name, known, f"the asset {asset}")
