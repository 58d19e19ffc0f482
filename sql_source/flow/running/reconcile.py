"""Compare a table with its source, to find what no cursor sees: deleted, back-dated and changed rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sql_source.core import duck
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import LoadInfo, align
from sql_source.extract import objects
from sql_source.flow import rules
from sql_source.flow.feeds.feed import Request
from sql_source.flow.hints import Hints
from sql_source.flow.running.intake import Intake
from sql_source.flow.running.table_load import TableLoad
from sql_source.load import sets
from sql_source.load.change import Change
from sql_source.load.plan import Plan
from sql_source.load.state import TableState

_KEYS_LISTED = 1000


@dataclass
class Difference:
    """How a table differs from its source. The lists hold the first keys, or rows if there is no key."""

    missing: int = 0
    extra: int = 0
    changed: int = 0
    missing_keys: list[dict[str, Any]] = field(default_factory=list)
    extra_keys: list[dict[str, Any]] = field(default_factory=list)
    changed_keys: list[dict[str, Any]] = field(default_factory=list)

    @property
    def in_sync(self) -> bool:
        return not (self.missing or self.extra or self.changed)


@dataclass(repr=False)
class Reconciliation:
    tables: dict[str, Difference]
    repair: LoadInfo | None  # the load that mended them

    @property
    def in_sync(self) -> bool:
        """Whether nothing differed, before any repair."""
        return all(table.in_sync for table in self.tables.values())

    def __repr__(self) -> str:
        if self.in_sync:
            verdict = "The copy equals the source."
        elif self.repair:
            verdict = "The copy differed from the source, and is mended."
        else:
            verdict = "The copy differs from the source. repair=True mends it."
        rows = [(name, f"{t.missing:,}", f"{t.extra:,}", f"{t.changed:,}") for name, t in self.tables.items()]
        return "\n".join([verdict, *align([("table", "missing", "extra", "changed"), *rows])])


def reconcile(load: TableLoad, *, repair: bool, keys_only: bool, allow_empty: bool) -> Difference:
    """With `repair`, the load is left ready to commit."""
    if load.name.lower() not in load.context.store.tables():
        raise ConfigError(
            "This table is not loaded yet, so there is nothing to compare. Run the pipeline first."
        )
    if repair and (reason := rules.lacking(load.resource, load.state)):
        raise ConfigError(reason)
    extents = {"extents": load.state.progress.get("extents", {})}
    request = Request(_as_loaded(load), load.context.config, extents)
    everything = _read_beyond_range(load, request)
    intake, change = load.read(
        replace(request, keys_only=keys_only and not repair), _as_repair if repair else _as_look
    )
    stage, everything = change.stage, everything or change.stage.name
    differences = _differences(change, everything, keys_only)
    found: dict[str, Any] = {}
    for kind, rows in differences.items():
        table, found[kind] = stage.table(sets.only(rows, change.plan.key or change.schema.names))
        found[f"{kind}_keys"] = _first_rows(stage.db, table) if found[kind] else []
    if repair:
        _refuse_wider_read(load.state, intake, change)
        if found["extra"] and not (allow_empty or duck.count(stage.db, everything)):
            raise SourceError(
                "The source has no rows, so a repair would empty the table. allow_empty=True lets it."
            )
        _repair(load, intake, change, differences["extra"], everything)
    return Difference(**found)


def _read_beyond_range(load: TableLoad, request: Request) -> str | None:
    """A held row outside the cursor's range is extra only if the source lacks it altogether."""
    if not (cursor := request.hints.incremental):
        return None
    unbounded = replace(cursor, initial_value=None, end_value=None, on_cursor_value_missing="include")
    if unbounded == cursor:
        return None
    hints = replace(request.hints, incremental=unbounded)
    keys_only = hints.write_disposition != "replace"
    _, change = load.read(replace(request, hints=hints, keys_only=keys_only), _as_look)
    return change.stage.name


def _differences(change: Change, everything: str, keys_only: bool) -> dict[str, str]:
    source, key, held = change.stage.name, change.plan.key, change.current()
    columns = [c for c in change.stage.user_columns if c.name in key or not (keys_only and key)]
    places = filter(None, (held, change.quarantine.entries()))
    known = sets.together(*(sets.only(rows, [column.name for column in columns]) for rows in places))
    if not key:
        missing = sets.surplus(source, known, columns, columns)
        return {"missing": missing, "extra": sets.surplus(held, everything, columns, columns)}
    return {
        "missing": sets.without(source, known, key),
        "extra": sets.without(held, everything, key),
        "changed": sets.unlike(sets.among(source, known, key), known, columns),
    }


def _refuse_wider_read(saved: TableState, intake: Intake, change: Change) -> None:
    """A query or a callback can hide rows and columns as a map does, but has no name to compare."""
    known = saved.shape.from_source if saved.shape else change.plan.source_columns
    added = [name for name in change.plan.source_columns if name not in known]
    identity = saved.progress.get("identity")
    if added or identity not in (None, intake.reading.progress([]).get("identity")):
        how = f"without the column {added[0]}" if added else "with another query, key or disposition"
        raise ConfigError(
            f"The table was loaded {how}. Give the source that loaded it. "
            "If the change is meant, run the pipeline once, and then this again."
        )


def _repair(load: TableLoad, intake: Intake, change: Change, extra: str, everything: str) -> None:
    plan = change.plan
    change.remove(extra)
    change.quarantine.keep_only(everything)
    if plan.disposition == "append":
        # An appended table keeps a key's versions. Only one with the same cursor is written over.
        if plan.key_is_enforced and plan.cursor:
            change.overwrite_on(plan.key_and_cursor)
        else:
            change.plan = replace(plan, cursor=None)
    load.judge(intake, change)
    load.next_state = replace(load.next_state, read_at=intake.reading.read_at)
    load.info.disposition, load.info.mark = load.state.disposition or plan.disposition, load.state.mark


def _as_loaded(load: TableLoad) -> Hints:
    """The resource's hints, with the key and disposition that a run was given in their place."""
    hints, state = replace(load.resource.hints, limit=None), load.state
    if hints.write_disposition is None and state.validity:
        scd2 = {"strategy": "scd2", "validity_column_names": state.validity}
        hints = replace(hints, write_disposition=scd2)
    if hints.primary_key is None and state.disposition != "replace":
        source_names = {ours: source for source, ours in state.names.items()}
        hints = replace(
            hints, primary_key=[source_names[name] for name in state.key] if state.version else None
        )
    return hints.updated(write_disposition=hints.write_disposition or state.disposition or None)


def _as_repair(plan: Plan) -> Plan:
    """Whatever the usual disposition, a repair writes only what differs."""
    plan = replace(plan, rereads=True, may_be_stale=False, is_whole=plan.disposition != "scd2")
    if plan.disposition != "replace":
        return plan
    return (
        replace(plan, disposition="merge")
        if plan.key_is_enforced
        else replace(plan, disposition="append", key=())
    )


def _as_look(plan: Plan) -> Plan:
    """A comparison changes no schema, and may have read only some columns."""
    return replace(_as_repair(plan), frozen=())


def _first_rows(db: duck.Connection, table: str) -> list[dict[str, Any]]:
    types = [str(type_) for type_ in db.sql(f"FROM {table}").types]
    return objects.to_rows(duck.to_arrow(db, f"FROM {table} ORDER BY ALL LIMIT {_KEYS_LISTED}"), types)
