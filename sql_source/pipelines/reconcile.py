"""Compare a table with its whole source, to find deleted, back-dated and silently changed rows."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from sql_source.checks import Suite
from sql_source.core import duck
from sql_source.core.audit import ProblemKind
from sql_source.core.change_set import ChangeSet, Mode, Plan
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import LoadInfo, align, count
from sql_source.destinations.state import TableState
from sql_source.destinations.store import RowSet, Store
from sql_source.pipelines import guards
from sql_source.pipelines.context import TableLoad
from sql_source.pipelines.run import Run
from sql_source.pipelines.table_load import Commit
from sql_source.sources.hints import Hints
from sql_source.sources.resource import Resource
from sql_source.sources.source import ScanOptions, WrappedSource
from sql_source.sources.values import objects
from sql_source.staging.diff import Diff
from sql_source.workspace import sets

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
    unmasked: int = 0  # rows that still hold values from before a mask, which no repair reaches
    # These are known and accounted for, so the table is still `in_sync`.
    kept: int = (
        0  # rows that the source lacks and a repair leaves. If against `on_delete`, they are extra too
    )
    quarantined: int = 0
    unfit: int = 0  # rows with a value that loads as NULL

    @property
    def in_sync(self) -> bool:
        return not (self.missing or self.extra or self.changed or self.unmasked)


@dataclass(repr=False)
class Reconciliation:
    tables: dict[str, Difference]
    repair: LoadInfo | None  # the load that mended them

    @property
    def in_sync(self) -> bool:
        """Whether nothing differed, before any repair."""
        return all(table.in_sync for table in self.tables.values())

    def __repr__(self) -> str:
        notes = [f"{name}: {note}" for name, table in self.tables.items() for note in _notes(table)]
        apart = ", apart from the rows noted below" if notes else ""
        if self.in_sync:
            verdict = f"The copy equals the source{apart}."
        elif not any(t.missing or t.extra or t.changed for t in self.tables.values()):
            verdict = "The copy has the source's rows, and old values that are now masked or left out."
        elif self.repair:
            verdict = f"The copy differed from the source, and is mended{apart}."
        else:
            verdict = f"The copy differs from the source. repair=True mends it{apart}."
        rows = [(name, f"{t.missing:,}", f"{t.extra:,}", f"{t.changed:,}") for name, t in self.tables.items()]
        return "\n".join([verdict, *align([("table", "missing", "extra", "changed"), *rows]), *notes])


def _notes(table: Difference) -> Iterator[str]:
    if table.unmasked:
        rows = count(table.unmasked, "row")
        yield f"values from before a mask remain in {rows}. Only a refresh purges them."
    if table.kept:
        why = "Its status says why" if table.extra else "That is on_delete='keep'"
        yield f"it keeps {count(table.kept, 'row')} that the source lacks. {why}."
    if table.quarantined:
        yield f"the quarantine holds {count(table.quarantined, 'row')}."
    if table.unfit:
        yield f"an unfit value loads as NULL in {count(table.unfit, 'row')}. See _sql_source_unfit."


@dataclass(frozen=True)
class Comparison:
    """What the user asked of `reconcile`."""

    repair: bool
    keys_only: bool
    allow_empty: bool


def reconcile(run: Run, resources: list[Resource], asked: Comparison) -> Reconciliation:
    """Load each table's whole source. Without a repair that is a dry run, whose diff is the answer."""
    tables, found = run.tables(resources), {}
    for name, resource in tables.items():
        state = run.states.get(name, TableState())
        tables[name] = resource.with_source(WholeSource(resource, run.store, name, state, asked))
        if not asked.repair:
            tables[name].suite, tables[name].hooks = Suite(name), []

    def observe(load: TableLoad, commit: Commit) -> None:
        unmasked = (each.rows for each in commit.state.problems if each.kind is ProblemKind.UNMASKED_ROWS)
        waiting = commit.state.condition.waiting
        found[load.name] = replace(
            _difference(commit.diff, asked.keys_only),
            unmasked=sum(unmasked),
            quarantined=waiting.rows if waiting else 0,
            unfit=commit.diff.unfit.rows_read,
        )

    run.load(tables, observe)
    return Reconciliation(
        {name: found[name] for name in tables if name in found}, run.info if asked.repair else None
    )


class WholeSource(WrappedSource):
    """Every row of a table's source, whatever its position."""

    def __init__(
        self, resource: Resource, store: Store, table: str, state: TableState, asked: Comparison
    ) -> None:
        super().__init__(resource.source)
        self._resource, self._store, self._table, self._state = resource, store, table, state
        self._asked = asked

    def changes(self, options: ScanOptions) -> ChangeSet:
        asked, state = self._asked, self._state
        if self._table.lower() not in self._store.tables():
            raise ConfigError(
                "This table is not loaded yet, so there is nothing to compare. Run the pipeline first."
            )
        if asked.repair:
            guards.refuse_missing_steps(self._resource, state)
        whole = ScanOptions(
            _as_loaded(options.hints, state),
            options.config,
            options.position,
            loaded=options.loaded,
            is_whole=True,
            keys_only=asked.keys_only and not asked.repair,
        )
        changes = self.inner.changes(whole)
        if asked.repair:
            _refuse_wider_read(state, changes)
        plan = _as_resync(changes.plan)
        return replace(
            changes,
            plan=plan if asked.repair else replace(plan, frozen=()),
            chunks=self._unless_empty(changes.chunks),
        )

    def _unless_empty(self, chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
        rows = 0
        with closing(chunks):
            for chunk in chunks:
                rows += len(chunk.data)
                yield chunk
        if self._asked.repair and not (rows or self._asked.allow_empty or self._has_no_rows()):
            raise SourceError(
                "The source has no rows, so a repair would empty the table. allow_empty=True lets it."
            )

    def _has_no_rows(self) -> bool:
        with self._store.cursor() as db:
            return self._store.is_empty(db, self._table)


def _as_loaded(hints: Hints, state: TableState) -> Hints:
    """The resource's hints, with the key and disposition that a run was given in their place."""
    hints = replace(hints, limit=None)
    if hints.primary_key is None and state.version and state.disposition != "replace":
        hints = replace(hints, primary_key=state.in_source_names(state.key))
    return hints.updated(write_disposition=hints.write_disposition or state.write_disposition or None)


def _as_resync(plan: Plan) -> Plan:
    """Whatever the usual disposition, a repair writes only what differs."""
    plan = replace(plan, mode=Mode.RESYNC)
    if plan.disposition != "replace":
        return plan
    if plan.has_unique_key:
        return replace(plan, disposition="merge")
    return replace(plan, disposition="append", key=())


def _refuse_wider_read(state: TableState, changes: ChangeSet) -> None:
    """A query or a callback can hide rows and columns as a map does, but has no name to compare."""
    known = state.in_source_names(state.shape.from_source) if state.shape else changes.schema.names
    added = [name for name in changes.schema.names if name not in known]
    if added or changes.is_redefined:
        how = f"without the column {added[0]}" if added else "with another query, key or disposition"
        raise ConfigError(
            f"The table was loaded {how}. Give the source that loaded it. "
            "If the change is meant, run the pipeline once, and then this again."
        )


def _difference(diff: Diff, keys_only: bool) -> Difference:
    stage, key = diff.stage, diff.delete_key
    identity = key or diff.schema.names
    differing = sets.together(
        *(sets.only(rows, identity) for rows in (stage.name, *diff.quarantine.arrivals))
    )
    departures = diff.departures
    extra = [rows.relation for rows in (diff.deletes, departures.hold and departures.rows) if rows]
    kinds = {"missing": differing, "extra": sets.together(*extra) if extra else None}
    if key:
        existing = diff.copy.rows(stage.user_columns, diff.plan.validity, RowSet(differing, key))
        places = filter(None, (existing, diff.quarantine.entries()))
        known = sets.together(*(sets.only(rows, key) for rows in places))
        kinds["missing"] = sets.without(differing, known, key)
        kinds["changed"] = None if keys_only else sets.among(differing, known, key)
    found: dict[str, Any] = {"kept": 0 if departures.are_deleted else departures.count}
    for kind, rows in kinds.items():
        if rows:
            table, found[kind] = stage.table(rows)
            found[f"{kind}_keys"] = _first_rows(stage.db, table) if found[kind] else []
    return Difference(**found)


def _first_rows(db: duck.Connection, table: str) -> list[dict[str, Any]]:
    types = [str(type_) for type_ in db.sql(f"FROM {table}").types]
    return objects.to_rows(duck.to_arrow(db, f"FROM {table} ORDER BY ALL LIMIT {_KEYS_LISTED}"), types)
