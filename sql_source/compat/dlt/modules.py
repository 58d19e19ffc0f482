"""dlt's module paths and the names in each. `compat/imports.py` serves them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from sql_source.compat.dlt import left_out


def _from(module: str, *names: str, **renamed: str) -> dict[str, str]:
    return {name: f"{module}:{ours}" for name, ours in ({name: name for name in names} | renamed).items()}


def _annotations(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "typing:Any")


_INCREMENTAL = _from("sql_source.sources.hints", "Incremental", incremental="Incremental")
_RESOURCES = _from(".resources", "DltResource", "DltSource")
_CREDENTIALS = _from("sql_source.core.credentials", "ConnectionStringCredentials")
_ITEMS = _annotations("TDataItem", "TDataItems")
_SECRETS = _annotations("TSecretValue", "TSecretStrValue", "TCredentials")
_SQLALCHEMY = _from(
    "sqlalchemy", "Table", "Column", "MetaData", "Engine", "Select", "TextClause", "create_engine"
)
_SQL = {
    **_from(".sql", "sql_database", "sql_table", "engine_from_credentials"),
    **_from(".sql", "remove_nullability_adapter", "unwrap_json_connector_x"),
    **_annotations("ReflectionLevel", "TableBackend", "TQueryAdapter", "TTableAdapter", "TTypeAdapter"),
    **_annotations("SelectAny", "SelectClause"),
    **_SQLALCHEMY,
}
_ERRORS = "sql_source.core.errors"

# Each module's names, as `module:name`. A module with a name "" also stands for that function or library,
# since importing it takes the place of that name in its package.
MODULES: dict[str, dict[str, str]] = {
    "": _SECRETS
    | _from(".pipeline", Pipeline="DltPipeline")
    | _from(".dataset", Dataset="DltDataset", Relation="DltRelation"),
    "sources": _INCREMENTAL | _RESOURCES | _CREDENTIALS | _ITEMS | _from(".sql", "sql_table"),
    "sources.sql_database": _SQL | {"": ".sql:sql_database"},
    "sources.sql_database.helpers": _SQL,
    "sources.sql_database.schema_types": _SQL,
    "sources.helpers": {},
    "sources.helpers.transform": _from(".sql", "add_row_hash_to_table"),
    "sources.credentials": _CREDENTIALS,
    "destinations": _from(
        ".destinations", "duckdb", "filesystem", "mysql", "postgres", "sqlalchemy", "sqlite"
    ),
    "destinations.exceptions": _from(
        _ERRORS, DatabaseException="DestinationError", DatabaseUndefinedRelation="DestinationError"
    ),
    "extract": _INCREMENTAL | _RESOURCES,
    "extract.incremental": _INCREMENTAL,
    "extract.resource": _RESOURCES,
    "extract.source": _RESOURCES,
    "pipeline": _from(".pipeline", "pipeline", "attach", "run", Pipeline="DltPipeline")
    | {"": ".pipeline:pipeline"},
    "pipeline.exceptions": _from(_ERRORS, PipelineStepFailed="SqlSourceError"),
    "current": _from(".pipeline", "pipeline"),
    "progress": _from(".pipeline", log="log_progress", tqdm="bar", enlighten="bar", alive_progress="bar"),
    "helpers": {},
    "helpers.airflow_helper": _from("sql_source.airflow", "PipelineTasksGroup"),
    "common": _from("decimal", "Decimal") | _from("time", "sleep") | _from(".pipeline", "logger"),
    "common.pendulum": _from("datetime", "timedelta", "timezone")
    | {"pendulum": "pendulum:", "": "pendulum:"},
    "common.typing": _ITEMS | _SECRETS | _annotations("TAnyDateTime"),
    "common.pipeline": _from(".results", LoadInfo="DltLoadInfo"),
    "common.exceptions": _from(_ERRORS, DltException="SqlSourceError"),
    "common.libs": {},
    "common.libs.sql_alchemy": _SQLALCHEMY | _annotations("SelectAny") | {"sa": "sqlalchemy:"},
    "common.configuration": {},
    "common.configuration.specs": _CREDENTIALS,
    "common.configuration.exceptions": _from(_ERRORS, ConfigFieldMissingException="ConfigError"),
}
_OURS = ("", "sources", "destinations")  # a name that these lack may be a mistake in one of our own
_NO_SUCH_PART = "docs/from-dlt.md lists what it has."


def is_module(path: str) -> bool:
    return path in MODULES


def refuse_module(path: str) -> None:
    package, _, name = path.rpartition(".")
    remedies = left_out.DESTINATIONS if package == "destinations" else left_out.NAMES
    if package in MODULES and (name in remedies or package not in _OURS):
        raise left_out.import_error(path, remedies.get(name, _NO_SUCH_PART))


def names(path: str) -> list[str]:
    return list(filter(None, MODULES[path]))


def find(path: str, name: str) -> Any:
    known = MODULES[path]
    if name in known:
        return _load(known[name])
    if "" in known and hasattr(original := _load(known[""]), name):
        return getattr(original, name)
    refuse_module(f"{path}.{name}".lstrip("."))
    return None


def _load(target: str) -> Any:
    module, _, name = target.partition(":")
    found = import_module(module, __package__)
    return getattr(found, name) if name else found
