"""Find what no cursor can see, by comparing a whole table with its source: deleted, back-dated and changed rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sql_source.core import duck
from sql_source.core.duck import names, same
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import LoadInfo, align
from sql_source.extract import objects
from sql_source.flow.feed import Request
from sql_source.flow.table_load import TableLoad
from sql_source.load import quarantine, sift
from sql_source.load.change import Change
from sql_source.load.plan import Plan

_KEYS_LISTED = 1000


@dataclass
class Difference:
    """How a table differs from its source. The lists hold the first keys, or whole rows if there is no key."""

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
        rows = [(name, f"{t.missing:,}", f"{t.extra:,}", f"{t.changed:,}") for name, t in self.tables.items()]
        verdict = (
            "The copy differed from the source, and is mended."
            if self.repair
            else "The copy differs from the source. repair=True mends it."
        )
        return "\n".join(
            [
                "The copy equals the source." if self.in_sync else verdict,
                *align([("table", "missing", "extra", "changed"), *rows]),
            ]
        )


def reconcile(load: TableLoad, *, repair: bool, keys_only: bool, allow_empty: bool) -> Difference:
    """With `repair`, the load is left ready to commit."""
    context, hints = load.context, load.resource.hints
    if load.name.lower() not in context.store.tables():
        raise ConfigError(
            "This table has not been loaded yet, so there is nothing to compare. Run the pipeline first."
        )
    request = Request(
        replace(hints, limit=None), context.config, {"extents": load.state.progress.get("extents", {})}
    )
    everything = None
    if (cursor := hints.incremental) and (
        cursor.initial_value,
        cursor.end_value,
        cursor.on_cursor_value_missing,
    ) != (None, None, "include"):
        # A row outside the range is not ours to judge, but it is extra only if the source lacks it altogether.
        unbounded = replace(cursor, initial_value=None, end_value=None, on_cursor_value_missing="include")
        everything = load.read(
            replace(request, hints=replace(request.hints, incremental=unbounded), keys_only=True), _as_repair
        )[1].stage
    _, change = load.read(replace(request, keys_only=keys_only and not repair), _as_repair)
    stage, key = change.stage, list(change.plan.key)
    columns = (
        [column for column in stage.user_columns if column.name in key]
        if keys_only and key
        else list(stage.user_columns)
    )
    listed, source = names(column.name for column in columns), (everything or stage).name
    held, kept = change.current(), change.quarantine.entries()
    known = f"(SELECT {listed} FROM {held}{f' UNION ALL SELECT {listed} FROM {kept}' if kept else ''})"
    if key:
        missing = f"SELECT s.* FROM {stage.name} s ANTI JOIN {known} k ON {same(key, 's', 'k')}"
        extra = f"SELECT h.* FROM {held} h ANTI JOIN {source} s ON {same(key, 'h', 's')}"
        changed = f"SELECT s.* FROM {stage.name} s SEMI JOIN {known} k ON {same(key, 's', 'k')} ANTI JOIN {known} c ON {sift.alike(columns, 's', 'c')}"
    else:
        missing, extra = (
            sift.surplus(stage.name, known, columns, columns),
            sift.surplus(held, source, columns, columns),
        )
        changed = f"FROM {stage.name} LIMIT 0"
    found: dict[str, Any] = {}
    for kind, query in (("missing", missing), ("extra", extra), ("changed", changed)):
        table, found[kind] = stage.table(f"SELECT {names(key) or listed} FROM ({query})")
        found[f"{kind}_keys"] = _first_rows(stage.db, f"FROM {table} ORDER BY ALL LIMIT {_KEYS_LISTED}")
    if repair:
        if found["extra"] and not (allow_empty or duck.count(stage.db, source)):
            raise SourceError(
                "The source has no rows, so a repair would empty the table. If that is right, pass allow_empty=True."
            )
        _repair(load, change, extra, source)
    return Difference(**found)


def _repair(load: TableLoad, change: Change, extra: str, source: str) -> None:
    plan = change.plan
    change.remove(extra)
    if kept := change.quarantine.entries():  # rows that have left the source must not come back in a replay
        match = same(plan.key or change.schema.names, "q", "s")
        change.quarantine.clear(
            f"SELECT q.* FROM {kept} q ANTI JOIN {source} s ON {match} WHERE {quarantine.HAS_KEY}"
        )
    if load.state.disposition == "append" and plan.key:
        # An appended table keeps a key's versions. Only the one with the same cursor is written over.
        change.plan = replace(
            plan, key=[*plan.key, *([plan.cursor] if plan.cursor and plan.cursor not in plan.key else [])]
        )
    load.judge(change)
    load.next_state = load.remembered(change)


def _as_repair(plan: Plan) -> Plan:
    """Whatever the usual disposition, a repair writes only what differs."""
    disposition = (
        plan.disposition if plan.merges else "merge" if plan.key and plan.key_is_enforced else "append"
    )
    return replace(
        plan,
        disposition=disposition,
        key=plan.key if disposition != "append" else (),
        rereads=True,
        may_be_stale=False,
        is_whole=False,
    )


def _first_rows(db: duck.Connection, query: str) -> list[dict[str, Any]]:
    result = db.sql(query)
    table = duck.to_arrow(db, query)
    values = [
        objects.to_objects(column.combine_chunks(), str(type_))
        for column, type_ in zip(table.columns, result.types, strict=True)
    ]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*values, strict=True)]
