"""An asset is a table, a query or a family of files. A batch is the part of it that has some identifiers."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, ClassVar, Protocol, TypeVar

import pyarrow as pa

from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.assets.request import BatchRequest
from sql_source.explore.data import DataReader
from sql_source.explore.sql_rows import SqlRows
from sql_source.sources.files import File, FileSet
from sql_source.sources.files.source import FileSource
from sql_source.sources.memory import MemorySource
from sql_source.sources.resource import Resource
from sql_source.sources.source import TableSource

A = TypeVar("A", bound="Asset")


class AssetOwner(Protocol):
    """What an asset needs of its datasource."""

    name: str
    connector_name: str | None

    def keep(self, asset: Any) -> Any:
        """Save an asset's definition."""

    def related_asset(self, name: str, schema: str | None) -> Asset:
        """The asset that a check means by another table's name."""


class Asset:
    """`definition` is what `.dlt/config.toml` holds. Each `add_*` method saves it, and returns the asset."""

    SETTINGS: ClassVar[tuple[str, ...]] = ("sorters",)

    def __init__(self, datasource: AssetOwner, name: str, definition: Mapping[str, Any]) -> None:
        for setting in definition.keys() - set(self.SETTINGS):
            raise unknown("setting", setting, self.SETTINGS, f"the asset {name}")
        self.datasource = datasource
        self.name = name
        self.definition = dict(definition)

    def __repr__(self) -> str:
        return f"<Asset {self.name} of {self.datasource.name}: {self.definition}>"

    @property
    def batch_request_options(self) -> tuple[str, ...]:
        """The names of the identifiers that tell its batches apart."""
        return ()

    @property
    def rows(self) -> TableSource:
        """The whole asset, not split."""
        raise NotImplementedError

    def as_resource(self) -> Resource:
        """The whole asset, to give hints, maps and checks to. `pipeline.run` also takes the asset itself."""
        raise NotImplementedError

    def batches(self, identifiers: Mapping[str, Any] | None = None, /, **more: Any) -> list[Batch]:
        """The batches in order: all of them, or those with these identifiers. None stands for NULL."""
        found = _matching(self._batches(), self._flattened({**(identifiers or {}), **more}))
        return _in_order(found, self.definition.get("sorters", ()))

    def build_batch_request(self, options: Mapping[str, Any] | None = None) -> BatchRequest:
        source = self.datasource
        return BatchRequest(source.name, source.connector_name, self.name, self._flattened(options or {}))

    def add_sorters(self: A, sorters: Sequence[str]) -> A:
        """Order the batches by identifiers, such as `["+year", "-month"]`. A validator takes the last."""
        if isinstance(sorters, str) or not all(isinstance(sorter, str) for sorter in sorters):
            raise ConfigError(f"The sorters must be a list such as ['+year', '-month'], not {sorters!r}.")
        self._flattened({sorter.lstrip("+-"): None for sorter in sorters})
        return self._change(sorters=list(sorters))

    def _batches(self) -> list[Batch]:
        raise NotImplementedError

    def _flattened(self, identifiers: Mapping[str, Any]) -> dict[str, Any]:
        """Checked identifiers. Great Expectations nests the parts of a date under their column's name."""
        flat: dict[str, Any] = {}
        for name, value in identifiers.items():
            flat |= value if isinstance(value, Mapping) else {name: value}
        for name in flat.keys() - set(self.batch_request_options):
            raise unknown("batch identifier", name, self.batch_request_options, self.name)
        return flat

    def _change(self: A, **settings: Any) -> A:
        self.definition |= settings
        self.datasource.keep(self)
        return self


@dataclass(frozen=True, repr=False)
class Batch:
    """Nothing is read until a validator, the profiler or `head` needs it."""

    asset: Asset
    identifiers: dict[str, Any]
    rows: Any  # whatever a `DataReader` takes
    file: str = ""  # its name in the asset's folder

    @property
    def id(self) -> str:
        return " ".join([self.asset.name, *(f"{name}={value}" for name, value in self.identifiers.items())])

    def head(self, n_rows: int = 5, fetch_all: bool = False) -> Any:
        """The first rows, as a pandas DataFrame, or as an Arrow table if pandas is not installed."""
        return for_display(DataReader(rows_of(self)).head(None if fetch_all else n_rows))

    def as_resource(self) -> Resource:
        name, rows = self.asset.name, self.rows
        if isinstance(rows, SqlRows):
            return Resource(name, SqlRows(rows.database, rows.selection))
        if isinstance(rows, FileSet):
            (file,) = rows.files
            unlisted = [File(file.folder, file.name)]  # it may have changed since it was listed
            return Resource(name, FileSource(name, file.folder, lambda: replace(rows, files=unlisted)))
        return Resource(name, MemorySource(name, rows))

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"


def rows_of(data: Any) -> Any:
    """The rows of an asset or a batch. Any other data is returned as it is."""
    return rows_of(data.rows) if isinstance(data, Asset | Batch) else data


def for_display(rows: pa.Table) -> Any:
    """A pandas DataFrame, if pandas is installed."""
    # Integers beside a NULL would otherwise become floats, and long ones would change.
    return rows.to_pandas(integer_object_nulls=True) if importlib.util.find_spec("pandas") else rows


def _matching(batches: Iterable[Batch], wanted: Mapping[str, Any]) -> list[Batch]:
    def matches(batch: Batch, name: str, value: Any) -> bool:
        own = batch.identifiers[name]
        if own is None or value is None:
            return own is value
        if isinstance(value, int) and isinstance(own, str) and own.isdecimal():
            own = int(own)  # month=1 finds the file of month 01
        if isinstance(own, int) and isinstance(value, str) and value.isdecimal():
            value = int(value)  # and month="01", as strftime gives it, finds a table's January
        return bool(own == value) or str(own) == str(value)

    return [batch for batch in batches if all(matches(batch, *pair) for pair in wanted.items())]


def _in_order(batches: Iterable[Batch], sorters: Sequence[str]) -> list[Batch]:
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
