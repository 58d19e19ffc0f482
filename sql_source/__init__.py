"""Copy SQL tables into DuckDB on a schedule, and check the data on the way."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sql_source.compat import imports as _imports
from sql_source.core.attempt import AttemptHooks
from sql_source.core.lazy_import import imported as _imported

if TYPE_CHECKING:
    from sql_source import destinations as destinations
    from sql_source import sources as sources
    from sql_source.checks import Suite as Suite
    from sql_source.checks import register_expectation as register_expectation
    from sql_source.compat.dlt.decorators import resource as resource
    from sql_source.compat.dlt.decorators import source as source
    from sql_source.compat.dlt.pipeline import DltPipeline as Pipeline
    from sql_source.compat.dlt.pipeline import attach as attach
    from sql_source.compat.dlt.pipeline import pipeline as pipeline
    from sql_source.compat.dlt.pipeline import run as run
    from sql_source.compat.dlt.settings import config as config
    from sql_source.compat.dlt.settings import secrets as secrets
    from sql_source.compat.dlt.sql import sql_database as sql_database
    from sql_source.compat.dlt.sql import sql_table as sql_table
    from sql_source.compat.gx import expectations as expectations
    from sql_source.compat.gx.api import Checkpoint as Checkpoint
    from sql_source.compat.gx.api import ExpectationSuite as ExpectationSuite
    from sql_source.compat.gx.api import ResultFormat as ResultFormat
    from sql_source.compat.gx.api import RunIdentifier as RunIdentifier
    from sql_source.compat.gx.api import ValidationDefinition as ValidationDefinition
    from sql_source.compat.gx.api import get_context as get_context
    from sql_source.core.errors import CheckFailed as CheckFailed
    from sql_source.core.errors import ConfigError as ConfigError
    from sql_source.core.errors import DestinationError as DestinationError
    from sql_source.core.errors import SourceError as SourceError
    from sql_source.core.errors import SqlSourceError as SqlSourceError
    from sql_source.core.info import LoadInfo as LoadInfo
    from sql_source.explore.assets.request import BatchRequest as BatchRequest
    from sql_source.explore.assets.request import RuntimeBatchRequest as RuntimeBatchRequest
    from sql_source.explore.assets.splitters import DatePart as DatePart
    from sql_source.explore.context import DataContext as DataContext
    from sql_source.explore.profile import profile as profile
    from sql_source.explore.validator import Validator as Validator
    from sql_source.sources import ConnectionStringCredentials as ConnectionStringCredentials
    from sql_source.sources import incremental as incremental
    from sql_source.sources.resource import Resource as Resource
    from sql_source.sources.resource import Source as Source

# Each name loads on first use.
_EXPORTS = {
    "checks": ("Suite", "register_expectation"),
    "compat.gx.api": (
        "Checkpoint",
        "ExpectationSuite",
        "ResultFormat",
        "RunIdentifier",
        "ValidationDefinition",
        "get_context",
    ),
    "compat.dlt.decorators": ("resource", "source"),
    "compat.dlt.pipeline": ("attach", "pipeline", "run"),
    "compat.dlt.settings": ("config", "secrets"),
    "compat.dlt.sql": ("sql_database", "sql_table"),
    "core.errors": ("CheckFailed", "ConfigError", "DestinationError", "SourceError", "SqlSourceError"),
    "core.info": ("LoadInfo",),
    "explore.assets.request": ("BatchRequest", "RuntimeBatchRequest"),
    "explore.context": ("DataContext",),
    "explore.assets.splitters": ("DatePart",),
    "explore.profile": ("profile",),
    "explore.validator": ("Validator",),
    "sources.resource": ("Resource", "Source"),
    "sources": ("ConnectionStringCredentials", "incremental"),
}

__all__ = ["Pipeline", "destinations", "sources", *(name for names in _EXPORTS.values() for name in names)]


def _attempts() -> Any:
    return _imported("pipelines.attempts")


_imports.install()
AttemptHooks.source_failed = lambda error, address: _attempts().source_failed(error, address)
AttemptHooks.was_loaded = lambda origin: _attempts().was_loaded(origin)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("sql-source")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(_imported(module), name)
    return _imports.own_attribute("", name)


def __dir__() -> list[str]:
    return __all__
