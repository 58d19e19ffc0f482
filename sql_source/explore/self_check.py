"""Try a datasource: connect, list its assets and their batches, and read a little of one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from sql_source.explore.assets.base import Batch
from sql_source.explore.data import DataReader
from sql_source.explore.datasources import Datasource, FileDatasource, SqlDatasource

_LISTED = 10


def self_check(datasource: Datasource[Any]) -> Iterator[str]:
    """The lines of the report. Whatever does not work raises."""
    if isinstance(datasource, SqlDatasource):
        with datasource.database.connect():
            yield f"Connected to {datasource.database}"
    for name, connector in datasource.connectors.items():
        assets = connector.assets()
        yield f"\nData connector {name}"
        yield f"Available data_asset_names ({len(assets[:_LISTED])} of {len(assets)}):"
        first: list[Batch] = []
        for asset in assets[:_LISTED]:
            batches = asset.batches()
            first = first or batches[:1]
            yield f"    {asset.name} {_some([batch.file or batch.identifiers for batch in batches])}"
        if isinstance(connector, FileDatasource) and not connector.is_runtime:
            yield f"Unmatched data_references {_some(connector.unmatched())}"
        for batch in first:
            columns = DataReader(batch.rows).head(5).column_names
            yield f"Read {batch.id}, with the columns: {', '.join(columns)}"


def _some(items: Sequence[Any]) -> str:
    return f"({len(items[:_LISTED])} of {len(items)}): {items[:_LISTED]}"
