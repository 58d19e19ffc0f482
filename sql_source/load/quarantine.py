"""`<table>__quarantine`: the rows that checks kept out, each with all of its reasons."""

from __future__ import annotations

from sql_source.core.duck import literal, names, same
from sql_source.core.schema import Column, TableSchema
from sql_source.load import evolve, sift
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.store import Rows, Write

SUFFIX = "__quarantine"
LOAD_ID, FAILED = Column("_load_id", "VARCHAR"), Column("_failed", "VARCHAR[]")
UNFIT_KEY = "unfit_key"  # the reason for a row whose key no type can hold
HAS_KEY = f"NOT list_contains({FAILED.name}, '{UNFIT_KEY}')"


class Quarantine:
    """One run's change to a table's quarantine."""

    def __init__(self, stage: Stage, table: str, plan: Plan, *, reset: bool) -> None:
        self.name = table + SUFFIX
        self.added = 0
        self._stage, self._plan, self._reset = stage, plan, reset
        self._existing = stage.store.tables().get(self.name.lower())
        self._is_released = False
        self._arrivals: list[str] = []
        self._cleared: list[str] = []

    def entries(self) -> str | None:
        """The rows kept so far, in the stage's columns."""
        if self._reset or not self._existing:
            return None
        wanted = (*self._stage.user_columns, FAILED)
        return evolve.reshaped(self._stage.store.relation(self.name), self._existing.columns, wanted)

    def sift(self, identity: list[Column]) -> None:
        """Drop the staged rows that are kept here already, and clear the entries that the source has corrected."""
        if self._is_released or not (entries := self.entries()):
            return
        stage, plan = self._stage, self._plan
        if plan.key:
            keyed = f"(FROM {entries} WHERE {HAS_KEY})"
            if plan.merges and plan.cursor and (plan.may_be_stale or not plan.key_is_enforced):
                sift.drop_older(stage, plan, keyed)
            # Where a key has many rows, only a row with the same cursor is a correction.
            match = [
                *plan.key,
                *([plan.cursor] if plan.cursor and not (plan.merges or plan.key_is_enforced) else []),
            ]
            self.clear(
                f"SELECT q.* FROM {keyed} q SEMI JOIN {stage.name} s ON {same(match, 'q', 's')} "
                f"ANTI JOIN {stage.name} c ON {sift.alike(stage.user_columns, 'q', 'c')}"
            )
        sift.drop_counted(stage, entries, list(stage.user_columns) if plan.key else identity)

    def release(self) -> None:
        """The stage holds the entries themselves, to be judged again."""
        self.clear(f"FROM {self.entries()} WHERE {HAS_KEY}")
        self._is_released = True

    def clear(self, query: str) -> None:
        """Delete the entries that a query on `entries()` returns."""
        table, rows = self._stage.table(query)
        self._cleared += [table] if rows else []

    def add(self, table: str, rows: int) -> None:
        """Keep the rows of a table that has the stage's columns and `_failed`."""
        self._arrivals += [table] if rows else []
        self.added += rows

    def writes(self, load_id: str) -> list[Write]:
        stage, existing = self._stage, None if self._reset else self._existing
        if not (self._arrivals or self._cleared or (self._reset and self._existing)):
            return []
        columns, listed = (*stage.user_columns, LOAD_ID, FAILED), [c.name for c in stage.user_columns]
        arrivals = [
            f"SELECT {names(listed)}, {literal(load_id)} AS {LOAD_ID.name}, {FAILED.name} FROM {t}"
            for t in self._arrivals
        ]
        new = f"({' UNION ALL '.join(arrivals)})" if arrivals else stage.name
        after = evolve.union(
            stage.db,
            existing.columns if existing else (),
            lambda: stage.store.relation(self.name),
            columns,
            new,
        )
        shaped = [column for column in after if column.name in {c.name for c in columns}]
        insert = Rows(evolve.reshaped(new, columns, shaped), [c.name for c in shaped]) if arrivals else None
        cleared = f"({' UNION ALL '.join(f'FROM {table}' for table in self._cleared)})"
        user_columns = [column for column in shaped if column.name in listed]
        delete = Rows(evolve.reshaped(cleared, columns, user_columns), listed) if self._cleared else None
        return [Write(TableSchema(self.name, after), insert, delete, replace=self._reset)]
