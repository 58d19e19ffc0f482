"""A batch is some of an asset's rows, known by its identifiers. A request says which batches are wanted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from sql_source.core.errors import unknown
from sql_source.explore.resources import resource_of
from sql_source.flow.resource import Resource

if TYPE_CHECKING:
    from sql_source.explore.assets.base import Asset


@dataclass(frozen=True, repr=False)
class Batch:
    """Nothing is read until a validator, the profiler or `head` needs it."""

    asset: Asset
    identifiers: dict[str, Any]
    rows: Any  # whatever `data.opened` takes
    file: str = ""  # its name in the asset's folder

    @property
    def id(self) -> str:
        return " ".join([self.asset.name, *(f"{name}={value}" for name, value in self.identifiers.items())])

    def head(self, n_rows: int = 5, fetch_all: bool = False) -> Any:
        """The first rows, as a pandas DataFrame, or as an Arrow table if pandas is not installed."""
        from sql_source.explore.validator import Validator

        return Validator(self).head(n_rows, fetch_all)

    def as_resource(self) -> Resource:
        return resource_of(self.asset.name, self.rows)

    def neighbour(self, name: str) -> Asset:
        """The asset that a check on this batch means by a table's name."""
        source, schema = self.asset.datasource, self.asset.definition.get("schema")
        if name in source.get_asset_names() or "table" not in source.asset_class.SETTINGS:
            found: Asset = source.get_asset(name)
        else:
            found = source.asset_class(source, name, {"table": name, "schema": schema})
        return found

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"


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


RuntimeBatchRequest = BatchRequest  # one with `runtime_parameters`


def matching(batches: Iterable[Batch], wanted: Mapping[str, Any]) -> list[Batch]:
    def matches(batch: Batch, name: str, value: Any) -> bool:
        own = batch.identifiers[name]
        if own is None or value is None:
            return own is value
        if isinstance(value, int) and isinstance(own, str) and own.isdecimal():
            own = int(own)  # month=1 finds the file of month 01
        return bool(own == value) or str(own) == str(value)

    return [batch for batch in batches if all(matches(batch, *pair) for pair in wanted.items())]


def in_order(batches: Iterable[Batch], sorters: Sequence[str]) -> list[Batch]:
    """Sorted by each identifier in turn, unless the sorters say otherwise. NULL always comes first."""
    ordered = sorted(batches, key=lambda batch: list(map(_rank, batch.identifiers.values())))
    for sorter in reversed(sorters):
        name = sorter.lstrip("+-")
        if ordered and name not in ordered[0].identifiers:
            raise unknown("batch identifier", name, ordered[0].identifiers, ordered[0].asset.name)
        ordered.sort(key=lambda batch: _rank(batch.identifiers[name]), reverse=sorter.startswith("-"))
        ordered.sort(key=lambda batch: batch.identifiers[name] is not None)
    return ordered


def _rank(value: Any) -> tuple[int, Any]:
    """Digits in a text count as a number, so that part-10 follows part-9."""
    if value is None:
        return 0, 0
    if isinstance(value, int | float | Decimal):
        return 1, value
    pieces = re.split(r"(\d+)", str(value))
    return 2, [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
