"""A request names an asset, and says which of its batches are wanted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class BatchRequest:
    """Names an asset, and with `batch_identifiers` some of its batches. It can be saved in a checkpoint."""

    datasource_name: str
    data_connector_name: str | None = None
    data_asset_name: str = "data"
    batch_identifiers: Mapping[str, Any] = field(default_factory=dict)
    data_connector_query: Mapping[str, Any] = field(default_factory=dict)  # filter, index and limit
    runtime_parameters: Mapping[str, Any] = field(default_factory=dict)  # query, path or batch_data
    batch_spec_passthrough: Mapping[str, Any] = field(default_factory=dict)  # overrides for the asset

    def to_json(self) -> dict[str, Any]:
        """The parts that are set, under the names that `get_batch` takes as arguments."""
        parts = {
            "datasource_name": self.datasource_name,
            "data_connector_name": self.data_connector_name,
            "data_asset_name": self.data_asset_name,
            "batch_identifiers": self.batch_identifiers,
            "data_connector_query": self.data_connector_query,
            "runtime_parameters": self.runtime_parameters,
            "batch_spec_passthrough": self.batch_spec_passthrough,
        }
        return {name: value for name, value in parts.items() if value}


RuntimeBatchRequest = BatchRequest  # one with `runtime_parameters`
