"""From whatever a pipeline is given to the resources that it runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.pipelines.data_interval import within_interval
from sql_source.sources.hints import Contract, WriteDisposition
from sql_source.sources.memory import MemorySource
from sql_source.sources.resource import Resource, Source


def for_run(
    data: Any,
    config: Config,
    table_name: str | None = None,
    write_disposition: WriteDisposition | None = None,
    primary_key: str | Sequence[str] | None = None,
    schema_contract: Contract | None = None,
) -> list[Resource]:
    """Copies, with the run's own hints and then the configured ones."""
    resources = [resource.copy() for resource in gather(data, table_name)]
    if table_name and len(resources) > 1:
        raise ConfigError("table_name names one table, but there are several. Use with_name on each.")
    for resource in resources:
        resource.apply_hints(
            table_name,
            write_disposition=write_disposition,
            primary_key=primary_key,
            schema_contract=schema_contract,
        )
        resource.hints = within_interval(resource.hints.configured(config, resource.source.origin.table))
        resource.suite = resource.suite.filled()  # once, so that `now()` is one moment for the whole run
    return resources


def gather(data: Any, table_name: str | None) -> list[Resource]:
    """The resources in whatever a pipeline was given."""
    if isinstance(data, Source):
        return [resource for resource in data.resources.values() if resource.selected]
    if is_loadable(data):
        return [data.as_resource()]
    if isinstance(data, Iterable) and not (isinstance(data, str) or hasattr(data, "__arrow_c_stream__")):
        data = list(data)
        if not data or is_loadable(data[0]):
            return [resource for item in data for resource in gather(item, None)]
    if not table_name:
        raise ConfigError("Pass a source or a resource, such as sql_database(). Rows need a table_name.")
    return [Resource(table_name, MemorySource(table_name, data))]


def is_loadable(item: Any) -> bool:
    return isinstance(item, Source) or hasattr(item, "as_resource")
