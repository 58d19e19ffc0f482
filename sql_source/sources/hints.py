"""The specification of one table, its form in settings, and the load plan that follows from it."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field)
from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from sql_source.core.audit import OnDelete, StepName
from sql_source.core.change_set import Direction, Disposition, Mode, Plan
from sql_source.core.config import Config, converted, strings
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.schema import TableSchema

SECTION = ("sources", "sql_database")
CHUNK_SIZE = 50_000
AUDIT_ROWS = 2_000_000

T = TypeVar("T")
WriteDisposition = str | Mapping[str, Any]
Contract = str | Mapping[str, str]

_DISPOSITIONS = ("replace", "append", "merge")
_STRATEGIES: dict[str, Disposition] = {"delete-insert": "merge", "upsert": "merge", "scd2": "scd2"}
_VALIDITY = ("_dlt_valid_from", "_dlt_valid_to")  # dlt's names, so that queries on its tables keep working
_CONTRACT_PARTS = ("tables", "columns", "data_type")
# In a table's section, but not hints. The last two are dlt's, and have no effect.
_SOURCE_KEYS = (
    *("credentials", "schema", "query", "row_security", "defer_table_reflect", "engine_kwargs"),
    *("reflection_level", "detect_precision_hints"),
)


class Step(NamedTuple):
    """A user's map or filter."""

    fn: Callable[[Any], Any]
    is_filter: bool
    yields: bool = False  # it gives any number of rows for each

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


@dataclass(frozen=True)
class Incremental(Generic[T]):
    """Load only what is new, going by a column that grows when a row is added or changed.

    Args:
        cursor_path: The column's name.
        initial_value: Where the range starts, inclusive.
        last_value_func: `max`, or `min` for a cursor that falls.
        primary_key: The key that tells which rows are already loaded. `()` means none.
        end_value: Where the range ends, exclusive. This makes the run a backfill, which moves no mark.
        row_order: "asc" or "desc", to read the rows in the cursor's order.
        allow_external_schedulers: In Airflow, take the range from the task's data interval.
        on_cursor_value_missing: "include", "exclude" or "raise", for rows whose cursor is NULL.
        lag: Read again from this far behind the mark: seconds for times, days for dates, else its own unit.
        late_window: How long after its cursor was stamped a row may still commit. Seconds, or a timedelta.
        range_start: "open" leaves out the rows at `initial_value`.
        range_end: "closed" takes in the rows at `end_value`.
    """

    cursor_path: str = ""
    initial_value: T | None = None
    last_value_func: Callable[..., Any] | str = max
    primary_key: str | Sequence[str] | None = None
    end_value: T | None = None
    row_order: str | None = None
    allow_external_schedulers: bool = False
    on_cursor_value_missing: str = "include"
    lag: float | dt.timedelta | None = None
    late_window: float | dt.timedelta = 3600
    range_start: str = "closed"
    range_end: str = "open"

    def __post_init__(self) -> None:
        if self.last_value_func not in (max, min, "max", "min"):
            raise ConfigError("last_value_func must be max or min, since the source does the comparing.")
        if self.row_order not in (None, "asc", "desc"):
            raise unknown("row_order", self.row_order, ("asc", "desc"))
        if self.on_cursor_value_missing not in (choices := ("include", "exclude", "raise")):
            raise unknown("on_cursor_value_missing", self.on_cursor_value_missing, choices)
        for name in ("range_start", "range_end"):
            if getattr(self, name) not in ("open", "closed"):
                raise unknown(name, getattr(self, name), ("open", "closed"))
        for name in ("lag", "late_window"):
            span = getattr(self, name) or 0
            seconds = span.total_seconds() if isinstance(span, dt.timedelta) else span
            if not isinstance(seconds, int | float) or seconds < 0:
                raise ConfigError(f"{name} must be a number or a timedelta, and not negative.")

    @property
    def falling(self) -> bool:
        return self.last_value_func in (min, "min")

    @property
    def start_value(self) -> T | None:
        """The lower bound for a query callback. The saved mark is applied outside the callback's query."""
        return self.initial_value

    last_value = start_value

    @classmethod
    def from_settings(cls, found: str | Mapping[str, Any]) -> Incremental[Any]:
        """Read a column's name, or a mapping of this class's documented arguments."""
        settings: dict[str, Any] = {"cursor_path": found} if isinstance(found, str) else dict(found)
        for name, value in settings.items():
            if name not in _CURSOR_DEFAULTS:
                raise unknown("incremental setting", name, _CURSOR_DEFAULTS)
            if name in ("lag", "late_window") and str(value).replace(".", "", 1).isdigit():
                settings[name] = float(value)  # the environment holds only text
        return cls(**settings)

    def to_settings(self) -> str | dict[str, Any]:
        """The inverse of `from_settings`: the arguments that differ from their defaults."""
        settings = self._given()
        if "last_value_func" in settings:
            settings["last_value_func"] = "min" if self.falling else "max"
        return self.cursor_path if settings.keys() == {"cursor_path"} else settings

    def over(self, fallback: Incremental[Any]) -> Incremental[Any]:
        """Take the arguments that were left at their defaults from `fallback`."""
        return replace(fallback, **self._given())

    def _given(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _CURSOR_DEFAULTS}
        return {name: value for name, value in values.items() if value != _CURSOR_DEFAULTS[name]}


_CURSOR_DEFAULTS = {each.name: each.default for each in fields(Incremental)}


class Setting(NamedTuple):
    """How one field of `Hints` appears in TOML, in the environment and in JSON."""

    key: str  # stored in users' files, so it must not change when the field is renamed
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]
    is_shared: bool  # `[sources.sql_database]` may set it, as the default for every SQL table


def _as_is(value: Any) -> Any:
    return value


def _names(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _setting(
    key: str,
    read: Callable[[Any], Any] = _as_is,
    write: Callable[[Any], Any] = _as_is,
    *,
    shared: bool = False,
    default: Any = None,
) -> Any:
    """Declare a field of `Hints` that is also a setting."""
    return field(default=default, metadata={"setting": Setting(key, read, write, shared)})


@dataclass(frozen=True)
class Hints:
    """How one table loads. Python arguments, settings and command-line flags all become one of these.

    To add a hint, declare a field with `_setting`. An argument of the same name in `sql_database`,
    `sql_table` or `apply_hints`, or a flag of `sql-source load`, then sets it.
    """

    table_name: str | None = _setting("table_name")
    write_disposition: WriteDisposition | None = _setting("write_disposition")
    primary_key: str | Sequence[str] | None = _setting("primary_key", strings, _names)
    incremental: Incremental[Any] | None = _setting(
        "incremental", Incremental.from_settings, Incremental.to_settings
    )
    schema_contract: Contract | None = _setting("schema_contract")
    included_columns: Sequence[str] | None = _setting("included_columns", strings, _names)
    excluded_columns: Sequence[str] | None = _setting("excluded_columns", strings, _names)
    steps: tuple[Step, ...] = ()  # maps and filters, in order
    backend: str = _setting("backend", str, shared=True, default="sqlalchemy")  # what a step is given
    chunk_size: int = _setting("chunk_size", int, shared=True, default=CHUNK_SIZE)
    changes: str | None = _setting("changes", str, shared=True)
    on_delete: OnDelete | None = _setting("on_delete", str, shared=True)
    audit_rows: int | None = _setting("audit_rows", int, shared=True)
    merge_key: str | Sequence[str] | None = _setting("merge_key", strings, _names)
    delete_marker: str | None = None  # the column that marks a row as deleted
    version_order: tuple[str, Direction] | None = None  # the column that tells a key's newest row, and how
    may_lack_key: bool = False  # `changes` was given for a whole source, and is for the tables that have one
    section: tuple[str, ...] = SECTION  # where its source's settings are
    schema_prefix: str = ""  # its schema, if the source reads several. Its name then starts with that
    limit: int | None = None  # rows
    parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("primary_key", "merge_key", "included_columns", "excluded_columns"):
            given = getattr(self, name)
            if not isinstance(given, Collection | None) or (isinstance(given, str) and "columns" in name):
                raise ConfigError(f"Give {name} as a list of the columns' names, not {given!r}.")
        if self.backend not in (backends := ("sqlalchemy", "pyarrow", "connectorx", "pandas")):
            raise unknown("backend", self.backend, backends)
        if not isinstance(self.chunk_size, int) or self.chunk_size < 1:
            raise ConfigError(
                f"chunk_size must be a whole number of rows, 1 or more, not {self.chunk_size!r}."
            )
        if not isinstance(self.incremental, Incremental | None):
            raise ConfigError('Give the cursor as incremental=sql_source.incremental("updated_at").')
        if self.changes not in (None, "scan", "log"):
            raise unknown("way to find changes", self.changes, ["scan", "log"])
        if self.on_delete not in (None, *get_args(OnDelete)):
            raise unknown("on_delete", self.on_delete, get_args(OnDelete))
        if self.audit_rows is not None and not (type(self.audit_rows) is int and self.audit_rows >= 0):
            raise ConfigError(
                f"audit_rows must be a whole number of rows, 0 or more, not {self.audit_rows!r}."
            )
        _disposition(self.write_disposition)
        _frozen(self.schema_contract)

    @property
    def disposition(self) -> Disposition | None:
        """The write disposition that the user asked for, if any."""
        return _disposition(self.write_disposition)

    @property
    def is_backfill(self) -> bool:
        return bool(self.incremental and self.incremental.end_value is not None)

    @property
    def audit_limit(self) -> int:
        return AUDIT_ROWS if self.audit_rows is None else self.audit_rows

    @property
    def scans(self) -> bool:
        """Whether changes are to be found with no cursor. A cursor, a replace or an append goes first."""
        return bool(self.changes) and not self.incremental and self.disposition not in ("replace", "append")

    @property
    def names_key(self) -> bool:
        """Whether the user has said what the key is, or that there is none."""
        return self.primary_key is not None or getattr(self.incremental, "primary_key", None) is not None

    @property
    def is_mapped(self) -> bool:
        return any(not step.is_filter for step in self.steps)

    @property
    def yields(self) -> bool:
        return any(step.yields for step in self.steps)

    @property
    def step_names(self) -> list[StepName]:
        """The names of the maps, filters and column selections."""
        names = [StepName("filter" if step.is_filter else "map", step.name) for step in self.steps]
        names += [StepName("exclusion", column) for column in self.excluded_columns or ()]
        if self.included_columns:
            names.append(StepName("inclusion", ", ".join(sorted(self.included_columns))))
        return names

    def chosen(self, schema: TableSchema) -> list[str]:
        """The names of the columns to load."""
        included = {schema.column(name).name for name in self.included_columns or schema.names}
        wanted = included - {schema.column(name).name for name in self.excluded_columns or ()}
        if not wanted:
            raise ConfigError(f"No column of {schema.name} is left to load. Keep at least one.")
        return [name for name in schema.names if name in wanted]

    def updated(self, **changes: Any) -> Hints:
        """A copy with these hints set. None leaves a hint as it is."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """The hints that are settings and differ from their defaults, by field name."""
        return {name: value for name in SETTINGS if (value := getattr(self, name)) != getattr(Hints, name)}

    def to_settings(self) -> dict[str, Any]:
        """The mapping that a table's TOML section would hold. It has no steps, and no default values."""
        return {SETTINGS[name].key: SETTINGS[name].write(value) for name, value in self.given().items()}

    @classmethod
    def from_settings(cls, found: Mapping[str, Any], path: tuple[str, ...] = ()) -> Hints:
        """The inverse of `to_settings`. `path` names the section in error messages."""
        keys = [setting.key for setting in SETTINGS.values()]
        for key in found.keys() - {*keys, *_SOURCE_KEYS}:
            raise unknown("setting", key, keys, ".".join(path))
        return cls(
            **{
                name: converted(found[setting.key], setting.read, (*path, setting.key))
                for name, setting in SETTINGS.items()
                if found.get(setting.key) is not None
            }
        )

    def configured(self, config: Config, table: str) -> Hints:
        """Fill what the script left unset from `[sources.sql_database.<schema>__<table>]` and `<table>`."""
        own = self._filled(config, f"{self.schema_prefix}__{table}") if self.schema_prefix else self
        return own._filled(config, table)

    def _filled(self, config: Config, table: str) -> Hints:
        found = config.get(*self.section, table)
        if not isinstance(found, dict) or table == "credentials":
            return self
        section = Hints.from_settings(found, (*self.section, table))
        unset = {name: value for name, value in section.given().items() if getattr(self, name) is None}
        if self.incremental and section.incremental:
            unset["incremental"] = self.incremental.over(section.incremental)
        return self.updated(**unset)

    def plan(self, schema: TableSchema) -> Plan:
        """Decide how to load. The default disposition is the one that keeps the copy equal to the source."""
        cursor = self.incremental
        key = () if self._outgrows_key(schema) else self._key(schema)
        scans = self.scans and bool(key or not self.may_lack_key)
        default: Disposition = "merge" if scans or (cursor and key) else "append" if cursor else "replace"
        disposition = self.disposition or default
        if disposition == "replace" and self.is_backfill:
            raise ConfigError(
                "A replace with an end_value would drop every row outside the range. Use merge or append."
            )
        merge_key = self._merge_key(schema, key)
        delete_marker = self.delete_marker if disposition == "merge" else None
        if merge_key and not key:
            if disposition == "scd2":
                key = merge_key
            else:  # its rows are told apart by their values, as in any table with no key
                disposition = "append"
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
        # A merge key that holds the whole key makes groups of one row, which any merge replaces.
        has_groups = bool(merge_key) and not (key and set(key) <= set(merge_key))
        if has_groups:
            self._refuse_with_groups(merge_key)
        if cursor:
            mode = Mode.BACKFILL if self.is_backfill else Mode.INCREMENT
        elif has_groups or (merge_key and not scans):
            mode = Mode.BATCH if key else Mode.INCREMENT
        elif self.limit is not None:
            mode = Mode.BATCH
        else:
            mode = Mode.INCREMENT if scans else Mode.FULL
        on_delete: OnDelete = "archive" if cursor and disposition != "scd2" else "remove"
        plan = Plan(
            disposition,
            mode,
            key,
            key_kind="unique" if schema.key and set(schema.key) <= set(key) else "versioned",
            cursor=column,
            direction="falling" if cursor and cursor.falling else "rising",
            row_order=cursor.row_order if cursor else None,
            order_by=column if cursor and cursor.row_order else None,
            is_mapped=self.is_mapped,
            frozen=_frozen(self.schema_contract),
            validity=tuple(options.get("validity_column_names") or _VALIDITY)
            if disposition == "scd2"
            else (),
            on_delete="keep" if self.disposition in ("merge", "append") else on_delete,
            merge_key=merge_key if has_groups else (),
            delete_marker=delete_marker and _spelled(schema, delete_marker),
        )
        return self._in_version_order(plan, schema) if plan.has_versions else plan

    def _refuse_with_groups(self, merge_key: Sequence[str]) -> None:
        """Refuse the hints that cannot hold when rows are replaced in groups."""
        if self.limit:
            raise ConfigError("add_limit could cut a merge_key's rows in two, and lose some. Leave one out.")
        if self.on_delete in ("archive", "remove"):
            raise ConfigError(
                f"Its rows are replaced by {', '.join(merge_key)}, and a group that the source has lost "
                f"stays. For on_delete={self.on_delete!r}, merge it by its key alone."
            )

    def _in_version_order(self, plan: Plan, schema: TableSchema) -> Plan:
        if not self.version_order:
            return plan
        column, direction = schema.column(self.version_order[0]).name, self.version_order[1]
        if plan.cursor and (plan.cursor, plan.direction) != (column, direction):
            raise ConfigError(
                f"The cursor {plan.cursor} tells which row of a key is the newest. "
                f"Remove dedup_sort from {column}."
            )
        return replace(plan, cursor=column, direction=direction)

    def _outgrows_key(self, schema: TableSchema) -> bool:
        """Whether a yield map's rows share their source row's key, and have no key of their own in it."""
        if not self.yields:
            return False
        named = {_spelled(schema, name) for name in _names(self.primary_key or ())}
        return not named or bool(schema.key and named.issuperset(schema.key) and named - set(schema.names))

    def _merge_key(self, schema: TableSchema, key: tuple[str, ...]) -> tuple[str, ...]:
        """By default, the rows that a yield map makes of one row replace those that it made of it before."""
        if self.disposition not in ("merge", "scd2"):
            return ()
        if self.merge_key:
            return tuple(schema.column(name).name for name in _names(self.merge_key))
        return schema.key if self.yields and not key and self.disposition == "merge" else ()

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


SETTINGS: dict[str, Setting] = {
    each.name: each.metadata["setting"] for each in fields(Hints) if each.metadata
}


def hints_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out the arguments, or parsed flags, that are named like a hint and were given."""
    return {name: arguments[name] for name in SETTINGS if arguments.get(name) is not None}


def _spelled(schema: TableSchema, name: str) -> str:
    """A column's name as the source spells it. One that the source lacks may come from a map."""
    return next(
        (other for other in (*{name} & set(schema.names), *schema.names) if other.lower() == name.lower()),
        name,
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
    """The frozen parts of a contract. A bare "freeze" lets tables be created, so a first run works."""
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
