"""`<table>__quarantine`: the rows that checks kept out, each with all of its reasons.

In a merge, a load that writes a key clears that key's entries. So an entry is always newer than the table's
row, whatever their cursors say, and a replay may overwrite that row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sql_source.core import duck
from sql_source.core.audit import Coverage
from sql_source.core.change_set import Mode, Plan
from sql_source.core.chunk import FAILED, LOAD_ID
from sql_source.core.condition import Waiting
from sql_source.core.duck import literal, names
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations.store import RowSet, Write
from sql_source.staging import versions
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.workspace import evolve, sets
from sql_source.workspace.stage import Stage

SUFFIX = "__quarantine"
UNFIT_KEY = "unfit_key"  # the reason for a row whose key no type can hold


def with_keys(entries: str) -> str:
    return f"(FROM {entries} WHERE NOT list_contains({FAILED.name}, '{UNFIT_KEY}'))"


def may_hold_old_versions(plan: Plan, copy: Copy) -> bool:
    """Before the first merge on its key, a table could take a later version and leave an entry behind.

    An earlier release's first merge did not clear those.
    """
    is_unsettled = copy.state.merged_on != list(plan.key) or copy.state.is_from_earlier_release
    return bool(plan.merges and plan.cursor and is_unsettled)


def not_superseded(rows: str, stage: Stage, plan: Plan, copy: Copy) -> str:
    """Those of these rows that the table does not have in a later version."""
    assert plan.cursor
    loaded = copy.rows(stage.user_columns, plan.validity, RowSet(rows, plan.key))
    return sets.not_superseded(rows, loaded, plan.key, plan.cursor, plan.direction == "falling")


class Quarantine:
    """One run's change to a table's quarantine."""

    def __init__(self, staged: Staged, copy: Copy) -> None:
        self.name, self._store = copy.name + SUFFIX, copy.store
        self._stage, self._key, self._rejected = staged.upserts, staged.plan.key, staged.rejected
        found = copy.store.tables().get(self.name.lower())
        self._existing = None if copy.is_replaced else found
        self._is_emptied = bool(copy.is_replaced and found)
        self.arrivals = [staged.rejected.name] if staged.rejected else []  # tables of rows to add
        self.added = staged.rejected.rows if staged.rejected else 0
        self._cleared: list[str] = []

    def entries(self) -> str | None:
        """The rows kept so far, in the stage's columns."""
        if not self._existing:
            return None
        return evolve.reshaped(self._stored(), self._existing.columns, (*self._stage.user_columns, FAILED))

    def remaining_entries(self, columns: Sequence[Column]) -> str | None:
        """The earlier entries that this load leaves here, in these columns."""
        if not self._existing:
            return None
        rows = evolve.reshaped(self._stored(), self._existing.columns, columns)
        own = [column.name for column in self._stage.user_columns]
        return sets.without(rows, sets.together(*self._cleared), own) if self._cleared else rows

    def drop_waiting_rows(self, plan: Plan, steady: list[Column], doubtful_keys: str | None) -> None:
        """Drop the staged rows that wait here already, and clear the entries that the source corrected."""
        if not (entries := self.entries()):
            return
        stage, columns = self._stage, self._stage.user_columns
        if plan.key:
            keyed = with_keys(entries)
            if plan.merges:
                versions.drop_superseded(stage, plan, doubtful_keys, lambda: keyed)
            # Where a key has many rows, only a row with the same cursor is a correction.
            same_row = plan.key if plan.merges or plan.has_unique_key else plan.key_and_cursor
            corrected = sets.unlike(sets.among(keyed, stage.name, same_row), stage.name, columns)
            if cleared := self.clear(corrected):  # by `=`, a correction may equal its entry
                entries = sets.unlike(entries, cleared, columns)
        elif self._cleared:  # all equal entries go, so their rows are judged again
            entries = sets.without(entries, sets.together(*self._cleared), [c.name for c in columns])
        stage.keep(sets.surplus(stage.name, entries, columns if plan.key else steady, columns))

    def clear_old_versions(self, plan: Plan, copy: Copy) -> None:
        """Clear the entries that the table has in a later version, unless their key's newest was read."""
        if may_hold_old_versions(plan, copy) and (entries := self.entries()):
            stage, key, keyed = self._stage, plan.key, with_keys(entries)
            unread = stage.table(
                keyed if plan.mode is Mode.BACKFILL else sets.without(keyed, stage.name, key)
            )[0]
            self.clear(sets.without(unread, not_superseded(unread, stage, plan, copy), plan.key_and_cursor))

    def keep_only(self, source: str, groups: RowSet | None = None) -> None:
        """Clear the entries of rows that have left the source, so that no replay brings them back.

        With `groups`, `source` has only the rows that match one of them, and other entries stay.
        """
        if not (entries := self.entries()):
            return
        key, columns = self._key, self._stage.user_columns
        kept = with_keys(sets.among(entries, groups.relation, groups.columns) if groups else entries)
        self.clear(sets.without(kept, source, key) if key else sets.surplus(kept, source, columns, columns))

    def clear_mended_keys(self, staged: Staged) -> None:
        """Clear the entries with an unfit key whose rows the source no longer has.

        No key finds such a row, and a slice may miss it, so that takes a look at every row or every key.
        """
        gone = staged.deletes if staged.audit.coverage is Coverage.KEYS else None
        if not ((staged.has_every_row or gone) and (entries := self.entries())):
            return
        stage, key = self._stage, self._key
        typed = [column for column in stage.user_columns if column.name in key]
        keyless = f"(FROM {entries} WHERE list_contains({FAILED.name}, '{UNFIT_KEY}'))"
        mended = sets.unlike(keyless, stage.name, stage.user_columns)
        if gone:
            mended = sets.among(mended, evolve.reshaped(gone.name, gone.columns, typed), key)
        elif listing := staged.listing:  # the rows beyond the cursor's bounds were not read
            listed = sets.among(evolve.reshaped(listing.name, listing.columns, typed), keyless, key)
            mended = sets.without(mended, sets.surplus(listed, stage.name, typed, typed), key)
        self.clear(mended)

    def clear_keys(self, keys: str) -> None:
        if entries := self.entries():
            self.clear(sets.among(with_keys(entries), keys, self._key))

    def release(self) -> None:
        """The stage holds the entries themselves, to be judged again."""
        if entries := self.entries():
            self.clear(with_keys(entries))

    def clear(self, entries: str) -> str | None:
        """Delete some of `entries()`. Returns a table of them, if there are any."""
        table, rows = self._stage.table(entries)
        self._cleared += [table] if rows else []
        return table if rows else None

    def add(self, table: str, rows: int) -> None:
        """Keep the rows of a table that has the stage's columns and `_failed`."""
        self.arrivals += [table] if rows else []
        self.added += rows

    def totals(self, last: Waiting | None) -> tuple[int, dict[str, int]]:
        """How many rows will wait after this load, in all and for each reason."""
        db, rows, reasons, unknown = self._stage.db, self.added, Counter[str](), list(self.arrivals)
        stored = self._store.count(db, self.name) if self._existing else 0
        if last and last.rows == stored and not self._cleared:
            rows, reasons = rows + stored, Counter(last.reasons)
        elif stored and (entries := self.remaining_entries((*self._stage.user_columns, FAILED))):
            table, staying = self._stage.table(sets.only(entries, [FAILED.name]))
            rows, unknown = rows + staying, [*unknown, table]
        for table in unknown:
            listed = f"(SELECT unnest({FAILED.name}) AS reason FROM {table})"
            reasons.update(dict(duck.rows(db, f"SELECT reason, count(*) FROM {listed} GROUP BY ALL")))
        return rows, dict(sorted(reasons.items()))

    def writes(self, load_id: str) -> list[Write]:
        if not (self.arrivals or self._cleared or self._is_emptied):
            return []
        stage, own = self._stage, self._stage.user_columns
        arriving = (*own, LOAD_ID, FAILED)
        select = f"SELECT {names(c.name for c in own)}, {literal(load_id)} AS {LOAD_ID.name}, {FAILED.name}"
        if self._rejected and self._rejected.columns == arriving:  # that stage can become the quarantine
            for later in self.arrivals[1:]:
                stage.db.execute(f"INSERT INTO {self._rejected.name} {select} FROM {later}")
            table = TableSchema(self.name, arriving)
            return [Write(table, RowSet.of(self._rejected, table.names), replace=True)]
        new = sets.together(*(f"({select} FROM {t})" for t in self.arrivals)) if self.arrivals else stage.name
        after = evolve.union(
            stage.db, self._existing.columns if self._existing else (), self._stored, arriving, new
        )

        def widened(relation: str, columns: tuple[Column, ...]) -> RowSet:
            wanted = [column for column in after if column.name in {c.name for c in columns}]
            return RowSet(evolve.reshaped(relation, columns, wanted), [column.name for column in wanted])

        insert = widened(new, arriving) if self.arrivals else None
        delete = widened(sets.together(*self._cleared), own) if self._cleared else None
        return [Write(TableSchema(self.name, after), insert, delete, replace=not self._existing)]

    def _stored(self) -> str:
        return self._store.relation(self.name)
