"""Find the batches of a datasource that a request asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sql_source.core.errors import ConfigError, unknown
from sql_source.explore import gx_config
from sql_source.explore.assets.base import Asset, Batch
from sql_source.explore.assets.request import BatchRequest
from sql_source.explore.assets.sql import SqlAsset
from sql_source.explore.datasources import Datasource, SqlDatasource
from sql_source.sources.files import FileSet, ReaderOptions

_QUERY = ("batch_filter_parameters", "index", "limit")


def batches_for(datasource: Datasource[Any], request: BatchRequest) -> list[Batch]:
    source = datasource.connector(request.data_connector_name)
    overrides, query = gx_config.batching(request.batch_spec_passthrough), request.data_connector_query
    if request.runtime_parameters:
        return _runtime(source, request, overrides)
    for key in query.keys() - _QUERY:
        raise unknown("key", key, _QUERY, "data_connector_query")
    asset: Asset = source.get_asset(request.data_asset_name)
    asset = type(asset)(asset.datasource, asset.name, asset.definition | overrides)
    batches = asset.batches({**query.get("batch_filter_parameters", {}), **request.batch_identifiers})
    if (index := query.get("index")) is not None:
        if not isinstance(index, int):
            raise ConfigError(f"The index in data_connector_query must be a whole number, not {index!r}.")
        batches = batches[index : index + 1 or None]
    return batches[: query.get("limit")]


def _runtime(source: Datasource[Any], request: BatchRequest, overrides: dict[str, Any]) -> list[Batch]:
    """The request brings its own rows, and its identifiers are only labels."""
    name, labels = request.data_asset_name, dict(request.batch_identifiers)
    match dict(request.runtime_parameters):
        case {"query": query} if isinstance(source, SqlDatasource):
            batches = SqlAsset(source, name, {"query": query, **overrides}).batches()
            return [replace(batch, identifiers=labels | batch.identifiers) for batch in batches]
        case {"batch_data": rows}:
            return [Batch(Asset(source, name, {}), labels, rows)]
        case {"path": path}:
            rows = FileSet.at(path, ReaderOptions.of(overrides.get("reader_options", {})))
            return [Batch(Asset(source, name, {}), labels, rows)]
    raise ConfigError("runtime_parameters needs batch_data, a path, or on a SQL datasource a query.")
