"""An asset is a table, a query or a family of files, with a rule for cutting it into batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.assets.batch import Batch, BatchRequest, in_order, matching
from sql_source.flow.resource import Resource

if TYPE_CHECKING:
    from sql_source.explore.data import Stream
    from sql_source.explore.datasources import Datasource

A = TypeVar("A", bound="Asset")


class Asset:
    """`definition` is what `.dlt/config.toml` holds. Each `add_*` method saves it, and returns the asset."""

    SETTINGS: ClassVar[tuple[str, ...]] = ("sorters",)

    def __init__(self, datasource: Datasource[Any], name: str, definition: Mapping[str, Any]) -> None:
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
    def rows(self) -> Stream:
        """The whole asset, not split."""
        raise NotImplementedError

    def as_resource(self) -> Resource:
        """The whole asset, to give hints, maps and checks to. `pipeline.run` also takes the asset itself."""
        raise NotImplementedError

    def batches(self, identifiers: Mapping[str, Any] | None = None, /, **more: Any) -> list[Batch]:
        """The batches in order: all of them, or those with these identifiers. None stands for NULL."""
        found = matching(self._batches(), self._flattened({**(identifiers or {}), **more}))
        return in_order(found, self.definition.get("sorters", ()))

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
