"""What a user has said about one table, and the plan that follows from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from sql_source.core.config import Config, strings
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.schema import TableSchema
from sql_source.extract.incremental import Incremental
from sql_source.load.plan import Disposition, Plan

SECTION = ("sources", "sql_database")
CHUNK_SIZE = 50_000

WriteDisposition = str | Mapping[str, Any]
Contract = str | Mapping[str, str]

_DISPOSITIONS = ("replace", "append", "merge")
_STRATEGIES: dict[str, Disposition] = {"delete-insert": "merge", "upsert": "merge", "scd2": "scd2"}
_VALIDITY = ("_dlt_valid_from", "_dlt_valid_to")  # dlt's names, so that queries on its tables keep working
_CONTRACT_PARTS = ("tables", "columns", "data_type")


class Step(NamedTuple):
    fn: Callable[[Any], Any]
    is_filter: bool

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


@dataclass(frozen=True)
class Hints:
    table_name: str | None = None
    write_disposition: WriteDisposition | None = None
    primary_key: str | Sequence[str] | None = None
    incremental: Incremental[Any] | None = None
    schema_contract: Contract | None = None
    included_columns: Sequence[str] | None = None
    excluded_columns: Sequence[str] | None = None
    steps: tuple[Step, ...] = ()  # maps and filters, in order
    backend: str = "sqlalchemy"  # what a step is given
    chunk_size: int = CHUNK_SIZE
    limit: int | None = None  # rows
    parallel: bool = False

    def __post_init__(self) -> None:
        if self.backend not in (backends := ("sqlalchemy", "pyarrow", "connectorx", "pandas")):
            raise unknown("backend", self.backend, backends)
        if not isinstance(self.chunk_size, int) or self.chunk_size < 1:
            raise ConfigError(
                f"chunk_size must be a whole number of rows, 1 or more, not {self.chunk_size!r}."
            )
        if not isinstance(self.incremental, Incremental | None):
            raise ConfigError('Give the cursor as incremental=sql_source.incremental("updated_at").')
        _disposition(self.write_disposition)
        _frozen(self.schema_contract)

    @property
    def disposition(self) -> Disposition | None:
        """The one that was asked for."""
        return _disposition(self.write_disposition)

    @property
    def is_mapped(self) -> bool:
        return any(not step.is_filter for step in self.steps)

    @property
    def rules(self) -> list[str]:
        """The names of what changes rows, or keeps some of them out."""
        rules = [f"the {'filter' if step.is_filter else 'map'} {step.name}" for step in self.steps]
        rules += [f"the exclusion of {column}" for column in self.excluded_columns or ()]
        if self.included_columns:
            rules.append(f"only the columns {', '.join(sorted(self.included_columns))}")
        return rules

    def chosen(self, schema: TableSchema) -> list[str]:
        """The names of the columns to load."""
        included = {schema.column(name).name for name in self.included_columns or schema.names}
        wanted = included - {schema.column(name).name for name in self.excluded_columns or ()}
        if not wanted:
            raise ConfigError(f"No column of {schema.name} is left to load. Keep at least one.")
        return [name for name in schema.names if name in wanted]

    def updated(self, **changes: Any) -> Hints:
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def configured(self, config: Config, table: str) -> Hints:
        """Fill what the script left unset from `[sources.sql_database.<table>]`."""
        found = config.get(*SECTION, table)
        if not isinstance(found, dict) or table == "credentials":
            return self
        settings = {name: found.get(name) for name in ("table_name", "write_disposition", "schema_contract")}
        for name in ("primary_key", "included_columns", "excluded_columns"):
            settings[name] = None if found.get(name) is None else strings(found[name])
        for name in found.keys() - {*settings, "incremental", "credentials", "schema", "chunk_size", "query"}:
            raise unknown("setting", name, [*settings, "incremental"], ".".join((*SECTION, table)))
        unset = {name: value for name, value in settings.items() if getattr(self, name) is None}
        return self.updated(
            **unset, incremental=_configured_cursor(self.incremental, found.get("incremental"))
        )

    def plan(self, schema: TableSchema) -> Plan:
        """Unless a disposition is given, it is the one that keeps the copy equal to the source."""
        cursor = self.incremental
        key = self._key(schema)
        disposition = _disposition(self.write_disposition) or (
            ("merge" if key else "append") if cursor else "replace"
        )
        is_backfill = bool(cursor and cursor.end_value is not None)
        if disposition == "replace" and is_backfill:
            raise ConfigError(
                "A replace with an end_value would drop every row outside the range. Use merge or append."
            )
        if disposition in ("merge", "scd2") and not key:
            raise ConfigError(
                f"{schema.name} has no primary key to merge on. Name a primary_key, or append or replace."
            )
        if cursor and not cursor.cursor_path:
            raise ConfigError(
                f'The cursor of {schema.name} has no column. Name one: incremental("updated_at").'
            )
        column = schema.column(cursor.cursor_path).name if cursor else None
        options = self.write_disposition if isinstance(self.write_disposition, Mapping) else {}
        return Plan(
            disposition,
            key,
            key_is_enforced=bool(schema.key) and set(schema.key) <= set(key),
            cursor=column,
            falling=bool(cursor and cursor.falling),
            rereads=bool(cursor),
            may_be_stale=is_backfill,
            is_whole=not cursor and self.limit is None,
            is_mapped=self.is_mapped,
            order=((column, cursor.row_order == "desc"),) if column and cursor and cursor.row_order else (),
            newest_first=bool(cursor and cursor.row_order and (cursor.row_order == "desc") != cursor.falling),
            frozen=_frozen(self.schema_contract),
            validity=tuple(options.get("validity_column_names") or _VALIDITY)
            if disposition == "scd2"
            else (),
        )

    def _key(self, schema: TableSchema) -> tuple[str, ...]:
        given = self.primary_key
        if given is None and self.incremental:
            given = self.incremental.primary_key
        if given is None:
            return schema.key
        try:
            return tuple(schema.column(name).name for name in ([given] if isinstance(given, str) else given))
        except ConfigError as error:
            remedy = " A map may mask a key, but not make one. Make it in a query." if self.steps else ""
            raise ConfigError(f"{error}{remedy}") from None


def _configured_cursor(given: Incremental[Any] | None, found: Any) -> Incremental[Any] | None:
    if found is None:
        return given
    settings: dict[str, Any] = {"cursor_path": found} if isinstance(found, str) else dict(found)
    defaults = {field.name: field.default for field in fields(Incremental)}
    for name, value in settings.items():
        if name not in defaults:
            raise unknown("incremental setting", name, defaults)
        if name in ("lag", "late_window") and str(value).replace(".", "", 1).isdigit():
            settings[name] = float(value)  # the environment holds only text
    given = given or Incremental()
    return replace(
        given, **{name: value for name, value in settings.items() if getattr(given, name) == defaults[name]}
    )


def _disposition(given: WriteDisposition | None) -> Disposition | None:
    if given is None:
        return None
    options = dict(given) if isinstance(given, Mapping) else {"disposition": given}
    for name in options.keys() - set(known := ("disposition", "strategy", "validity_column_names")):
        raise unknown("write_disposition option", name, known)
    if (name := options.get("disposition", "merge")) not in _DISPOSITIONS:
        raise unknown("write_disposition", name, _DISPOSITIONS)
    if (strategy := options.get("strategy", "upsert")) not in _STRATEGIES:
        raise unknown("merge strategy", strategy, _STRATEGIES)
    return _STRATEGIES[strategy] if name == "merge" else "append" if name == "append" else "replace"


def _frozen(contract: Contract | None) -> tuple[str, ...]:
    """A bare "freeze" still lets a table be created, or no pipeline could start with it."""
    modes = (
        contract
        if isinstance(contract, Mapping)
        else dict.fromkeys(_CONTRACT_PARTS[1:], contract or "evolve")
    )
    for part, mode in modes.items():
        if part not in _CONTRACT_PARTS:
            raise unknown("part of a schema_contract", part, _CONTRACT_PARTS)
        if mode not in ("evolve", "freeze"):
            raise unknown("schema_contract", mode, ("evolve", "freeze"))
    return tuple(part for part, mode in modes.items() if mode == "freeze")
