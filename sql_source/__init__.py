"""Copy SQL tables into DuckDB on a schedule, and check the data on the way."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sql_source import destinations as destinations
    from sql_source import sources as sources
    from sql_source.checks import Suite as Suite
    from sql_source.checks import register_expectation as register_expectation
    from sql_source.core.errors import CheckFailed as CheckFailed
    from sql_source.core.errors import ConfigError as ConfigError
    from sql_source.core.errors import DestinationError as DestinationError
    from sql_source.core.errors import SourceError as SourceError
    from sql_source.core.errors import SqlSourceError as SqlSourceError
    from sql_source.core.info import LoadInfo as LoadInfo
    from sql_source.core.settings import config as config
    from sql_source.core.settings import secrets as secrets
    from sql_source.explore.assets.batch import BatchRequest as BatchRequest
    from sql_source.explore.assets.batch import RuntimeBatchRequest as RuntimeBatchRequest
    from sql_source.explore.assets.splitters import DatePart as DatePart
    from sql_source.explore.context import DataContext as DataContext
    from sql_source.explore.context import get_context as get_context
    from sql_source.explore.profile import profile as profile
    from sql_source.explore.validator import Validator as Validator
    from sql_source.flow.pipeline import Pipeline as Pipeline
    from sql_source.flow.pipeline import pipeline as pipeline
    from sql_source.flow.resource import Resource as Resource
    from sql_source.flow.resource import Source as Source
    from sql_source.sources import ConnectionStringCredentials as ConnectionStringCredentials
    from sql_source.sources import incremental as incremental
    from sql_source.sources import sql_database as sql_database
    from sql_source.sources import sql_table as sql_table

# Each name loads on first use, so that a command pays only for the libraries that it needs.
_EXPORTS = {
    "checks": ("Suite", "register_expectation"),
    "core.errors": ("CheckFailed", "ConfigError", "DestinationError", "SourceError", "SqlSourceError"),
    "core.info": ("LoadInfo",),
    "core.settings": ("config", "secrets"),
    "explore.assets.batch": ("BatchRequest", "RuntimeBatchRequest"),
    "explore.context": ("DataContext", "get_context"),
    "explore.assets.splitters": ("DatePart",),
    "explore.profile": ("profile",),
    "explore.validator": ("Validator",),
    "flow.pipeline": ("Pipeline", "pipeline"),
    "flow.resource": ("Resource", "Source"),
    "sources": ("ConnectionStringCredentials", "incremental", "sql_database", "sql_table"),
}
_MODULES = ("destinations", "sources")

__all__ = [*_MODULES, *(name for names in _EXPORTS.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
