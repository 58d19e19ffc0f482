"""`<table>__quarantine`: the rows that checks kept out, each with all of its reasons."""

from __future__ import annotations

from sql_source.core.duck import literal, names
from sql_source.core.schema import Column, TableSchema
from sql_source.load import evolve, sets, versions
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.store import Rows, Write

SUFFIX = "__quarantine"
LOAD_ID, FAILED = Column("_load_id", "VARCHAR"), Column("_failed", "VARCHAR[]")
UNFIT_KEY = "unfit_key"  # the reason for a row whose key no type can hold


def with_keys(entries: str) -> str:
    return f"(FROM {entries} WHERE NOT list_contains({FAILED.name}, '{UNFIT_KEY}'))"


class Quarantine:
    """One run's change to a table's quarantine."""

    def __init__(self, stage: Stage, table: str, plan: Plan, *, reset: bool) -> None:
        self.name = table + SUFFIX
        self.added = 0
        self._stage, self._plan = stage, plan
        found = stage.store.tables().get(self.name.lower())
        self._existing = None if reset else found
        self._is_emptied = bool(reset and found)
        self._is_released = False
        self._arrivals: list[str] = []
        self._cleared: list[str] = []
        self.aside: Stage | None = None  # rows that came straight from the read

    def entries(self) -> str | None:
        """The rows kept so far, in the stage's columns."""
        if not self._existing:
            return None
        return evolve.reshaped(self._stored(), self._existing.columns, (*self._stage.user_columns, FAILED))

    def sift(self, steady: list[Column]) -> None:
        """Drop the staged rows that are here already, and clear the entries that the source has corrected."""
        if self._is_released or not (entries := self.entries()):
            return
        stage, plan, columns = self._stage, self._plan, self._stage.user_columns
        if plan.key:
            keyed = with_keys(entries)
            if plan.merges:
                versions.drop_superseded(stage, plan, lambda: keyed)
            # Where a key has many rows, only a row with the same cursor is a correction.
            same_row = plan.key if plan.merges or plan.key_is_enforced else plan.key_and_cursor
            self.clear(sets.unlike(sets.among(keyed, stage.name, same_row), stage.name, columns))
        elif self._cleared:  # all equal entries go, so their rows are judged again
            entries = sets.without(entries, sets.together(*self._cleared), [c.name for c in columns])
        stage.keep(sets.surplus(stage.name, entries, columns if plan.key else steady, columns))

    def keep_only(self, source: str) -> None:
        """Clear the entries of rows that have left the source, so that no replay brings them back."""
        if not (entries := self.entries()):
            return
        key, columns = self._plan.key, self._stage.user_columns
        kept = with_keys(entries)
        self.clear(sets.without(kept, source, key) if key else sets.surplus(kept, source, columns, columns))

    def release(self) -> None:
        """The stage holds the entries themselves, to be judged again."""
        self._is_released = True
        if entries := self.entries():
            self.clear(with_keys(entries))

    def clear(self, entries: str) -> None:
        """Delete some of `entries()`."""
        table, rows = self._stage.table(entries)
        self._cleared += [table] if rows else []

    def add(self, table: str, rows: int) -> None:
        """Keep the rows of a table that has the stage's columns and `_failed`."""
        self._arrivals += [table] if rows else []
        self.added += rows

    def start_with(self, aside: Stage) -> None:
        """Before any `add`, keep a stage that has the quarantine's columns, and so can become it."""
        if aside.rows:
            self.add(aside.name, aside.rows)
            self.aside = aside

    def writes(self, load_id: str) -> list[Write]:
        if not (self._arrivals or self._cleared or self._is_emptied):
            return []
        stage, own = self._stage, self._stage.user_columns
        arriving = (*own, LOAD_ID, FAILED)
        select = f"SELECT {names(c.name for c in own)}, {literal(load_id)} AS {LOAD_ID.name}, {FAILED.name}"
        if self.aside and self.aside.columns == arriving and not self._existing:
            for later in self._arrivals[1:]:
                stage.db.execute(f"INSERT INTO {self.aside.name} {select} FROM {later}")
            table = TableSchema(self.name, arriving)
            return [Write(table, Rows(self.aside.name, table.names), replace=True)]
        new = (
            sets.together(*(f"({select} FROM {t})" for t in self._arrivals)) if self._arrivals else stage.name
        )
        after = evolve.union(
            stage.db, self._existing.columns if self._existing else (), self._stored, arriving, new
        )

        def widened(relation: str, columns: tuple[Column, ...]) -> Rows:
            wanted = [column for column in after if column.name in {c.name for c in columns}]
            return Rows(evolve.reshaped(relation, columns, wanted), [column.name for column in wanted])

        insert = widened(new, arriving) if self._arrivals else None
        delete = widened(sets.together(*self._cleared), own) if self._cleared else None
        return [Write(TableSchema(self.name, after), insert, delete, replace=not self._existing)]

    def _stored(self) -> str:
        return self._stage.store.relation(self.name)
