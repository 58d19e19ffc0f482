"""Data assets and their batch definitions. Each is a few settings, from which one of our assets is made."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sql_source.compat.gx.batch import GxBatch, Parameters
from sql_source.compat.gx.errors import DataContextError, NoAvailableBatchesError, left_out, not_found
from sql_source.core.errors import ConfigError, SourceError, require, unknown
from sql_source.explore import gx_config
from sql_source.explore.assets.base import Asset, Batch
from sql_source.explore.assets.files import FileAsset
from sql_source.explore.assets.sql import SqlAsset
from sql_source.explore.datasources import Datasource, FileDatasource, SqlDatasource
from sql_source.explore.validator import ValidatorContext

# Each is read by pandas' function of that name, so that its options and types are those of pandas.
READERS = ("csv", "table", "fwf", "json", "xml", "parquet", "feather", "orc", "excel", "sas", "spss", "stata")
# What those functions call the file.
PATH_ARGUMENTS = ("filepath_or_buffer", "path", "path_or_buf", "path_or_buffer", "io")

_DATE_PARTS = ("year", "month", "day")
_BY_DATE = "Use add_batch_definition_yearly, _monthly or _daily, and pick a batch with batch_parameters."


class SourceOfAssets(Protocol):
    name: str

    @property
    def context(self) -> ValidatorContext: ...

    @property
    def source(self) -> Datasource[Any]: ...

    def expand(self, value: Any) -> Any:
        """A value with each `${name}` filled in."""

    def save(self) -> None: ...


@dataclass(frozen=True, repr=False)
class DataAsset:
    """`definition` is a part of its data source's, with Great Expectations' names for the settings."""

    datasource: SourceOfAssets
    name: str
    definition: dict[str, Any]

    def __repr__(self) -> str:
        return f"<DataAsset {self.name} of {self.datasource.name}>"

    @property
    def type(self) -> str:
        return str(self.definition["type"])

    @property
    def table_name(self) -> str:
        return str(self.definition.get("table_name") or self.name)

    @property
    def batch_metadata(self) -> dict[str, Any]:
        return dict(self.definition.get("batch_metadata", {}))

    @property
    def batch_definitions(self) -> list[BatchDefinition]:
        return [self.get_batch_definition(name) for name in self.definition.get("batch_definitions", {})]

    def get_batch_definition(self, name: str) -> BatchDefinition:
        if name not in (defined := self.definition.get("batch_definitions", {})):
            raise not_found("batch definition", name, defined, self.name)
        return BatchDefinition(self, name, defined[name])

    def delete_batch_definition(self, name: str) -> None:
        del self.definition["batch_definitions"][self.get_batch_definition(name).name]
        self.datasource.save()

    def add_batch_definition(
        self, name: str, partitioner: Any = None, validate_partitioner: bool = True
    ) -> BatchDefinition:
        """One batch with every row."""
        if partitioner is not None:
            raise left_out("A partitioner", _BY_DATE)
        return self._added(name, {"date_parts": []})

    add_batch_definition_whole_table = add_batch_definition_whole_dataframe = add_batch_definition

    def add_batch_definition_path(self, name: str, path: str | os.PathLike[str]) -> BatchDefinition:
        if "connect_options" not in self.definition:
            raise ConfigError(
                f"{self.name} is no folder of files. Use a batch definition of the whole asset."
            )
        partitioner = {"date_parts": [], "regex": re.escape(os.fspath(path)) + "$"}
        BatchDefinition(self, name, partitioner).last_batch({})
        return self._added(name, partitioner)

    def add_batch_definition_yearly(self, name: str, *args: Any, **kwargs: Any) -> BatchDefinition:
        """A batch for each year, by a table's `column` or by the groups of a `regex` for files."""
        return self._added_by_date(name, _DATE_PARTS[:1], *args, **kwargs)

    def add_batch_definition_monthly(self, name: str, *args: Any, **kwargs: Any) -> BatchDefinition:
        return self._added_by_date(name, _DATE_PARTS[:2], *args, **kwargs)

    def add_batch_definition_daily(self, name: str, *args: Any, **kwargs: Any) -> BatchDefinition:
        return self._added_by_date(name, _DATE_PARTS, *args, **kwargs)

    def build_batch_request(
        self, options: Parameters = None, batch_slice: Any = None, partitioner: Any = None
    ) -> GxBatchRequest:
        if partitioner is not None or batch_slice is not None:
            raise left_out("A request's partitioner or batch_slice", _BY_DATE)
        return BatchDefinition(self, "", {"date_parts": []}).build_batch_request(options)

    def get_batch(self, batch_request: GxBatchRequest) -> GxBatch:
        return batch_request.definition.get_batch(batch_request.options)

    def to_asset(self, partitioner: Mapping[str, Any]) -> Asset:
        """Our asset, split as a batch definition says."""
        source, settings = self.datasource.source, self.definition
        if isinstance(source, SqlDatasource):
            table = {"table": self.table_name, "schema": settings.get("schema_name")}
            rows = {"query": settings["query"]} if self.type == "query" else table
            splitter = {"method": "date_parts", "date_parts": partitioner.get("date_parts")}
            by = (
                {"splitter": splitter | {"column_name": partitioner["column"]}}
                if "column" in partitioner
                else {}
            )
            return SqlAsset(source, self.name, rows | by)
        if "connect_options" not in settings:  # one DataFrame or one file
            return Asset(source, self.name, {})
        assert isinstance(source, FileDatasource)
        options = settings["connect_options"]
        files = {"glob": options["glob_directive"], "folder": options.get("s3_prefix") or "."}
        pattern = gx_config.whole_name_pattern(partitioner.get("regex", ".*"))
        return FileAsset(source, self.name, files | {"pattern": pattern})

    def read(self, file: Any) -> Any:
        """The DataFrame that pandas makes of a file, given by its path or as a `File`."""
        if self.type not in READERS:
            raise left_out(f"The {self.type} asset", "Read it yourself, and use add_dataframe_asset.")
        read = getattr(require("pandas", "pandas", f"The asset {self.name}"), f"read_{self.type}")
        options = dict(self.definition.get("reader_options", {}))
        if "storage_options" in options:
            options["storage_options"] = self.datasource.expand(options["storage_options"])
        try:
            return read(_opened(file), **options)
        except TypeError as error:
            raise ConfigError(f"The options of the asset {self.name} do not suit pandas: {error}.") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
            raise SourceError(
                f"pandas could not read the asset {self.name}: {reason}. Check its path and its options."
            ) from None

    def _added_by_date(
        self,
        name: str,
        parts: tuple[str, ...],
        column: str | None = None,
        sort_ascending: bool = True,
        validate_batchable: bool = True,
        *,
        regex: str | re.Pattern[str] | None = None,
    ) -> BatchDefinition:
        partitioner: dict[str, Any] = {"date_parts": list(parts), "sort_ascending": sort_ascending}
        if "connect_options" in self.definition and (pattern := regex or column):
            partitioner["regex"] = getattr(pattern, "pattern", pattern)
            if set(self.to_asset(partitioner).batch_request_options) != set(parts):
                raise ConfigError(
                    f"The regex of {name} must name the groups {', '.join(parts)}, and no others."
                )
        elif column and isinstance(asset := self.to_asset(partitioner | {"column": column}), SqlAsset):
            partitioner["column"] = column
            if validate_batchable:
                asset.probe()
        else:
            raise ConfigError(f"{name} needs a column of a SQL asset, or a regex for a folder's files.")
        return self._added(name, partitioner)

    def _added(self, name: str, partitioner: dict[str, Any]) -> BatchDefinition:
        if name in (defined := self.definition.setdefault("batch_definitions", {})):
            raise DataContextError(
                f"The batch definition {name!r} already exists in {self.name}. Use get_batch_definition."
            )
        defined[name] = partitioner
        self.datasource.save()
        return self.get_batch_definition(name)


@dataclass(frozen=True, repr=False)
class BatchDefinition:
    data_asset: DataAsset
    name: str
    partitioner: Mapping[str, Any]  # `date_parts`, and perhaps `column` or `regex`, and `sort_ascending`

    def __repr__(self) -> str:
        return f"<BatchDefinition {self.name} of {self.data_asset.name}>"

    def get_batch(self, batch_parameters: Parameters = None) -> GxBatch:
        """The last batch that has these parameters."""
        asset, given = self.data_asset, dict(batch_parameters or {})
        batch = self.last_batch(given)
        if isinstance(batch.asset, FileAsset):
            batch = replace(batch, rows=asset.read(batch.rows.files[0]))
        elif asset.type == "dataframe":
            batch = replace(batch, rows=given["dataframe"])
        elif not isinstance(batch.asset, SqlAsset):
            path = asset.definition.get("file_url") or asset.definition["path"]
            batch = replace(batch, rows=asset.read(asset.datasource.expand(path)))
        return GxBatch(batch, asset.datasource.context, asset.batch_metadata | batch.identifiers)

    def get_batch_identifiers_list(self, batch_parameters: Parameters = None) -> list[dict[str, Any]]:
        metadata = self.data_asset.batch_metadata
        return [metadata | batch.identifiers for batch in self._batches(batch_parameters or {})]

    def build_batch_request(self, batch_parameters: Parameters = None) -> GxBatchRequest:
        return GxBatchRequest(self, dict(batch_parameters or {}))

    def save(self) -> None:
        self.data_asset.datasource.save()

    def last_batch(self, parameters: Mapping[str, Any]) -> Batch:
        if batches := self._batches(parameters):
            return batches[-1]
        wanted = f" with {parameters}" if parameters else ""
        raise NoAvailableBatchesError(
            f"{self.name} of {self.data_asset.name} has no batch{wanted}. "
            "Check that its data has arrived, and that its path or regex fits."
        )

    def _batches(self, parameters: Mapping[str, Any]) -> list[Batch]:
        asset, parts = self.data_asset.to_asset(self.partitioner), self.partitioner.get("date_parts", [])
        is_frame = self.data_asset.type == "dataframe"
        known = [*parts, *["path"] * isinstance(asset, FileAsset), *["dataframe"] * is_frame]
        for name in parameters.keys() - known:
            raise unknown("batch parameter", name, known, self.name or asset.name)
        wanted = {name: value for name, value in parameters.items() if value is not None}
        if is_frame and "dataframe" not in wanted:
            raise ConfigError(f"The asset {asset.name} needs batch_parameters={{'dataframe': frame}}.")
        if not isinstance(asset, SqlAsset | FileAsset):
            return [Batch(asset, {}, None)]
        asset.definition["sorters"] = parts  # the groups of a regex may stand in any order
        path = wanted.pop("path", None)
        batches = [
            replace(batch, identifiers={"path": batch.file, **batch.identifiers}) if batch.file else batch
            for batch in asset.batches(wanted)
            if path in (None, batch.file)
        ]
        return batches if self.partitioner.get("sort_ascending", True) else batches[::-1]


@dataclass(frozen=True)
class GxBatchRequest:
    definition: BatchDefinition
    options: dict[str, Any]


def _opened(file: Any) -> Any:
    """What pandas takes for a file. One on S3 is fetched with our own client, and so with our settings."""
    if not hasattr(file, "folder"):
        return file
    if not file.folder.on_s3:
        return file.path
    with file.folder.explained(f"read {file}"), file.folder.filesystem.open_input_stream(file.path) as stream:
        return io.BytesIO(stream.read())
