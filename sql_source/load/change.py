"""What a stage's rows will do to a table. Nothing here writes to the destination."""

from __future__ import annotations

import datetime as dt
from dataclasses import replace

from sql_source.core import duck
from sql_source.core.chunk import POSITION, UNFIT
from sql_source.core.duck import literal, names, quote, same
from sql_source.core.errors import CheckFailed
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.load import evolve, journal, sift
from sql_source.load.plan import Plan
from sql_source.load.quarantine import FAILED, UNFIT_KEY, Quarantine
from sql_source.load.stage import Stage
from sql_source.load.state import TableState
from sql_source.load.store import Rows, Write


class Change:
    """Call `sift`, have `stage.name` judged against `held()`, and then take the `writes`."""

    def __init__(self, stage: Stage, table: str, plan: Plan, state: TableState, *, afresh: bool) -> None:
        """With `afresh`, the table and its quarantine are replaced, whatever the disposition."""
        self.stage, self.table, self.plan, self._state = stage, table, plan, state
        self.warnings: list[str] = []
        self.unfit_values = 0
        self.removed: Rows | None = None  # rows that have left the source
        self.rows_removed = 0
        self._unfit: str | None = None
        previous = stage.store.tables().get(table.lower())
        self._existing = None if afresh else previous
        self.quarantine = Quarantine(stage, table, plan, reset=afresh)
        self._columns = self._evolve(previous)

    @property
    def schema(self) -> TableSchema:
        """Of the rows as the source has them now."""
        return TableSchema(self.table, self.stage.user_columns, tuple(self.plan.key))

    @property
    def replaces(self) -> bool:
        return self._existing is None

    @property
    def steady(self) -> list[Column]:
        """The columns that tell a keyless row: a column added later is NULL in the older copies of it."""
        if self._existing is None:
            return list(self.stage.user_columns)
        before = {column.name: column.type for column in self._existing.columns}
        known = self._state.steady or before
        # A number that became text is spelled as DuckDB spells it, which may not be how the source does.
        steady = [
            c
            for c in self.stage.user_columns
            if c.name in known and (c.type != "VARCHAR" or before.get(c.name) == c.type)
        ]
        return steady or list(self.stage.user_columns)

    def current(self, matching: Rows | None = None) -> str:
        """The table's current rows before this change, in the stage's columns."""
        assert self._existing
        return evolve.reshaped(self._current(matching), self._existing.columns, self.stage.user_columns)

    def newest_versions(self) -> None:
        if self.plan.merges and self.stage.rows:
            self.warnings += sift.newest_versions(self.stage, self.plan)
        else:
            sift.keys_stay_distinct(self.stage, self.plan)

    def remove(self, query: str) -> None:
        """Take out the rows that a query on `current()` returns: by key, or whole if there is none."""
        columns = self.plan.key or self.schema.names
        table, self.rows_removed = self.stage.table(f"SELECT {names(columns)} FROM ({query})")
        self.removed = Rows(table, columns) if self.rows_removed else None

    def sift(self) -> None:
        stage, plan = self.stage, self.plan
        if self._existing and plan.disposition == "scd2" and plan.is_whole:
            self.remove(
                f"SELECT h.* FROM {self.current()} h ANTI JOIN {stage.name} s ON {same(plan.key, 'h', 's')}"
            )
        if stage.rows:
            self.quarantine.sift(self.steady)
        keyless = self._set_aside_unfit_keys()
        if self._existing and stage.rows and (plan.merges or plan.rereads):
            self._drop_held()
        self._note_unfit(keyless)
        if self._existing and stage.has(POSITION):
            stage.keep(f"FROM {stage.name} ORDER BY {quote(POSITION.name)}")
        stage.drop_working_columns()

    def held(self, *, is_needed: bool = True) -> str | None:
        """The rows that stay. If a check takes a row out of the stage, its older version is back in here."""
        if self._existing is None:
            return None
        if not is_needed:  # spare another destination from sending them
            return f"(FROM {self.stage.name} LIMIT 0)"
        rows = self._without_removed(self.current())
        if not self.plan.merges:
            return rows
        return f"(SELECT h.* FROM {rows} h ANTI JOIN {self.stage.name} s ON {same(self.plan.key, 'h', 's')})"

    def standing(self) -> str:
        """The table's current rows as they will be."""
        held = self.held()
        return f"(FROM {self.stage.name} UNION ALL FROM {held})" if held else self.stage.name

    def writes(self, load_id: str, now: dt.datetime) -> list[Write]:
        table = TableSchema(self.table, self._columns, tuple(self.plan.key))
        writes = self._history(table, now) if self.plan.disposition == "scd2" else self._rows(table)
        if self._unfit:
            rows = f"(SELECT {literal(load_id)} AS load_id, {literal(self.table)} AS table_name, * FROM {self._unfit})"
            writes.append(Write(journal.UNFIT, Rows(rows, journal.UNFIT.names)))
        return writes + self.quarantine.writes(load_id)

    def _evolve(self, previous: TableSchema | None) -> tuple[Column, ...]:
        stage, plan = self.stage, self.plan
        if previous is None and "tables" in plan.frozen:
            raise CheckFailed(
                "The schema is frozen, and this table is new. Run once with schema_contract='evolve'."
            )
        old = {column.name: column for column in previous.columns} if previous else {}
        stage.retype(
            replace(c, type=old[c.name].type) for c in stage.columns if c.name in stage.guessed & old.keys()
        )
        columns = stage.user_columns
        if self._existing:
            columns = evolve.union(
                stage.db,
                self._existing.columns,
                lambda: stage.store.relation(self.table),
                columns,
                stage.name,
            )
            stage.retype(column for column in columns if stage.has(column))
        if previous:
            last = self._state.columns or [name for name in old if name not in plan.validity]
            before = [column for column in previous.columns if column.name in last or stage.has(column)]
            self.warnings += evolve.differences(before, stage.user_columns, plan.frozen, bool(self._existing))
        present = {column.name for column in columns}
        return (*columns, *(Column(name, TIMESTAMPTZ) for name in plan.validity if name not in present))

    def _current(self, matching: Rows | None) -> str:
        assert self._existing
        types = {column.name: column.type for column in self._existing.columns}
        if matching:  # a column that is new, or changes type, cannot be looked up
            wanted = [
                c.name
                for c in self.stage.columns
                if c.name in matching.columns and types.get(c.name) == c.type
            ]
            matching = Rows(matching.relation, wanted) if wanted else None
        rows = self.stage.store.relation(self.table, matching)
        closed = self.plan.validity[1] if self.plan.validity else None
        return f"(FROM {rows} WHERE {quote(closed)} IS NULL)" if closed and closed in types else rows

    def _without_removed(self, rows: str) -> str:
        if not self.removed:
            return rows
        return f"(SELECT h.* FROM {rows} h ANTI JOIN {self.removed.relation} r ON {same(self.removed.columns, 'h', 'r')})"

    def _drop_held(self) -> None:
        stage, plan = self.stage, self.plan
        cursor = [plan.cursor] if plan.cursor else []
        if plan.merges and cursor and (plan.may_be_stale or not plan.key_is_enforced):
            sift.drop_older(stage, plan, self.current(Rows(stage.name, plan.key)))
        # Only rows with a staged key and cursor can be copies, and the destination finds those quickly.
        near = self._without_removed(self.current(Rows(stage.name, [*plan.key, *cursor])))
        if plan.merges:
            if (self._state.disposition, self._state.key) != (plan.disposition, list(plan.key)):
                # Until now a key could have several rows. Such a key must be written again, to leave one.
                alone = f"count(*) OVER (PARTITION BY {names(plan.key)}) = 1"
                near = f"(FROM {self.current(Rows(stage.name, plan.key))} QUALIFY {alone})"
            sift.drop_equal(stage, near, stage.user_columns)
        elif plan.key and cursor:
            identity = [column for column in stage.columns if column.name in (*plan.key, *cursor)]
            (sift.drop_equal if plan.key_is_enforced else sift.drop_counted)(stage, near, identity)
        else:
            sift.drop_counted(stage, stage.table(f"FROM {near}")[0], self.steady)

    def _set_aside_unfit_keys(self) -> str | None:
        stage, condition = self.stage, sift.has_unfit_key(self.stage, self.plan)
        if condition == "false":
            return None
        table, rows = stage.table(
            f"SELECT *, {literal([UNFIT_KEY])} AS {FAILED.name} FROM {stage.name} WHERE {condition}"
        )
        stage.rows -= duck.scalar(stage.db, f"DELETE FROM {stage.name} WHERE {condition}")
        self.quarantine.add(table, rows)
        return table

    def _note_unfit(self, set_aside: str | None) -> None:
        if not self.stage.has(UNFIT):
            return
        pairs = ", ".join(f"{literal(name)}, {quote(name)}" for name in self.plan.key)
        key, notes = f"json_object({pairs})" if pairs else "NULL::JSON", quote(UNFIT.name)
        entries = f"unnest(map_entries({notes}::JSON::MAP(VARCHAR, VARCHAR)))"
        rows = " UNION ALL ".join(
            f"SELECT {key} AS row_key, {entries} AS entry FROM {table} WHERE {notes} IS NOT NULL"
            for table in filter(None, (self.stage.name, set_aside))
        )
        query = f"SELECT row_key, entry.key AS column_name, entry.value AS value FROM ({rows})"
        self._unfit, self.unfit_values = self.stage.table(query)

    def _arriving(self) -> Rows:
        """The staged rows. In a merge, they keep their old values in columns that have left the source."""
        stage, plan = self.stage, self.plan
        retired = [c.name for c in self._columns if not stage.has(c) and c.name not in plan.validity]
        if not (self._existing and retired and plan.disposition == "merge"):
            return Rows(stage.name, self.schema.names)
        old = evolve.reshaped(
            self._current(Rows(stage.name, plan.key)), self._existing.columns, self._columns
        )
        one_each = f"(SELECT DISTINCT ON ({names(plan.key)}) * FROM {old})"
        kept = ", ".join(quote("h", name) for name in retired)
        table, _ = stage.table(
            f"SELECT s.*, {kept} FROM {stage.name} s LEFT JOIN {one_each} h ON {same(plan.key, 's', 'h')}"
        )
        return Rows(table, [*self.schema.names, *retired])

    def _rows(self, table: TableSchema) -> list[Write]:
        if self._existing is None:
            return [Write(table, Rows(self.stage.name, self.schema.names), replace=True)]
        removal = [Write(table, delete=self.removed)] if self.removed else []
        if not self.stage.rows:
            return removal or [Write(table)]
        superseded = Rows(self.stage.name, self.plan.key) if self.plan.merges else None
        return [*removal, Write(table, self._arriving(), superseded)]

    def _history(self, table: TableSchema, now: dt.datetime) -> list[Write]:
        """Slowly changing dimensions: a changed or removed row is closed, and a new version opens."""
        stage, key, (opened, closed) = self.stage, self.plan.key, self.plan.validity
        fresh = Rows(
            f"(SELECT *, {literal(now)} AS {quote(opened)} FROM {stage.name})", [*self.schema.names, opened]
        )
        if self._existing is None:
            return [Write(table, fresh, replace=True)]
        ending = " UNION ALL ".join(
            f"SELECT {names(key)} FROM {rows}"
            for rows in (stage.name, *([self.removed.relation] if self.removed else []))
        )
        old = evolve.reshaped(self._current(Rows(f"({ending})", key)), self._existing.columns, self._columns)
        ended, rows = stage.table(f"SELECT h.* FROM {old} h SEMI JOIN ({ending}) e ON {same(key, 'h', 'e')}")
        stamped = Rows(f"(SELECT * REPLACE ({literal(now)} AS {quote(closed)}) FROM {ended})", table.names)
        closing = [Write(table, stamped, Rows(ended, [*key, closed]))] if rows else []
        return [*closing, Write(table, fresh if stage.rows else None)]
