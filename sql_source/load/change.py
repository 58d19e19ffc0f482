"""What a stage's rows will do to a table. Nothing here writes to the destination."""

from __future__ import annotations

import datetime as dt
import functools
from collections.abc import Sequence
from dataclasses import replace

from sql_source.core.chunk import POSITION, UNFIT
from sql_source.core.duck import literal, names, quote, same
from sql_source.core.errors import CheckFailed
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.load import evolve, journal, sets, unfit, versions
from sql_source.load.plan import Plan
from sql_source.load.quarantine import Quarantine
from sql_source.load.stage import Stage
from sql_source.load.state import TableState
from sql_source.load.store import Rows, Write


class Change:
    """Call `sift`, have the stage judged against `held()`, and then take the `writes`."""

    def __init__(self, stage: Stage, table: str, plan: Plan, state: TableState, *, afresh: bool) -> None:
        """With `afresh`, the table and its quarantine are replaced, whatever the disposition."""
        self.stage, self.table, self.plan, self._state = stage, table, plan, state
        self.replaces = afresh
        self.quarantine = Quarantine(stage, table, plan, reset=afresh)
        self.rows_removed = self.unfit_values = 0
        self._removed: Rows | None = None
        self._unfit = ""
        previous = stage.store.tables().get(table.lower())
        self._before = previous.columns if previous and not afresh else ()
        self._after = self._make_room(previous)
        self.warnings = self._schema_changes(previous) + versions.settle(stage, plan)

    @property
    def schema(self) -> TableSchema:
        """Of the rows as the source has them now."""
        return TableSchema(self.table, self.stage.user_columns, tuple(self.plan.key))

    @property
    def steady(self) -> list[Column]:
        """The columns that tell a keyless row. One that was added later is NULL in the older copies."""
        before = {column.name: column.type for column in self._before}
        columns = self.stage.user_columns
        # A number that became text is spelled as DuckDB spells it, which may not be how the source does.
        respelled = {c.name for c in columns if c.type == "VARCHAR" != before.get(c.name)}
        steady = set(self._state.steady or before) & before.keys() - respelled
        return [column for column in columns if column.name in steady] or list(columns)

    def current(self, matching: Sequence[str] = ()) -> str:
        """The table's current rows in the stage's columns: at least those that match a staged one."""
        return self._current(Rows(self.stage.name, matching), self.stage.user_columns)

    def remove(self, rows: str) -> None:
        """Take some of `current()` out of the table: by key, or whole if there is none."""
        columns = self.plan.key or self.schema.names
        table, self.rows_removed = self.stage.table(sets.only(rows, columns))
        self._removed = Rows(table, columns) if self.rows_removed else None

    def sift(self) -> None:
        """Narrow the stage to the rows that are news."""
        stage, plan = self.stage, self.plan
        if plan.disposition == "scd2" and plan.is_whole and not self.replaces:
            self.remove(sets.without(self.current(), stage.name, plan.key))
        if stage.rows:
            self.quarantine.sift(self.steady)
        without_keys = unfit.quarantine_keys(stage, plan, self.quarantine)
        if stage.rows and (plan.merges or plan.rereads) and not self.replaces:
            self._drop_held()
        if stage.has(UNFIT):
            self._unfit, self.unfit_values = stage.table(unfit.entries(plan, stage.name, *without_keys))
        if stage.has(POSITION) and not self.replaces:
            stage.sort([(POSITION.name, False)])
        stage.drop_working_columns()

    def held(self, *, is_needed: bool = True) -> str | None:
        """The rows that stay. If a check takes a row out of the stage, its older version is back in here."""
        if self.replaces:
            return None
        if not is_needed:  # spare another destination from sending them
            return f"(FROM {self.stage.name} LIMIT 0)"
        rows = self._without_removed(self.current())
        return sets.without(rows, self.stage.name, self.plan.key) if self.plan.merges else rows

    def standing(self) -> str:
        """The table's current rows as they will be."""
        return sets.together(*filter(None, (self.stage.name, self.held())))

    def writes(self, load_id: str, now: dt.datetime) -> list[Write]:
        table = TableSchema(self.table, self._after, tuple(self.plan.key))
        writes = self._history(table, now) if self.plan.disposition == "scd2" else self._rows(table)
        if self.unfit_values:
            which = f"{literal(load_id)} AS load_id, {literal(self.table)} AS table_name"
            writes.append(
                Write(journal.UNFIT, Rows(f"(SELECT {which}, * FROM {self._unfit})", journal.UNFIT.names))
            )
        return writes + self.quarantine.writes(load_id)

    def _make_room(self, previous: TableSchema | None) -> tuple[Column, ...]:
        """The table's columns afterwards. The stage gets the same types."""
        stage = self.stage
        known = {column.name: column.type for column in previous.columns} if previous else {}
        stage.retype(
            replace(c, type=known[c.name]) for c in stage.columns if c.name in stage.guessed & known.keys()
        )
        stored = functools.partial(stage.store.relation, self.table)
        columns = evolve.union(stage.db, self._before, stored, stage.user_columns, stage.name)
        stage.retype(column for column in columns if stage.has(column))
        lacking = [name for name in self.plan.validity if name not in {column.name for column in columns}]
        return (*columns, *(Column(name, TIMESTAMPTZ) for name in lacking))

    def _schema_changes(self, previous: TableSchema | None) -> list[str]:
        if previous is None:
            if "tables" in self.plan.frozen:
                raise CheckFailed(
                    "The schema is frozen, and this table is new. Run once with schema_contract='evolve'."
                )
            return []
        # A column that left the source earlier has been reported already.
        last = set(self._state.columns or previous.names) - set(self.plan.validity)
        before = [column for column in previous.columns if column.name in last or self.stage.has(column)]
        return evolve.differences(before, self.stage.user_columns, self.plan.frozen, not self.replaces)

    def _current(self, matching: Rows, columns: Sequence[Column]) -> str:
        # A column that is new, or changes type, cannot be looked up.
        unchanged = {(c.name, c.type) for c in self._before} & {(c.name, c.type) for c in self._after}
        usable = [name for name in matching.columns if name in dict(unchanged)]
        rows = self.stage.store.relation(self.table, Rows(matching.relation, usable) if usable else None)
        if closed := [name for name in self.plan.validity[1:] if name in dict(unchanged)]:
            rows = f"(FROM {rows} WHERE {names(closed)} IS NULL)"
        return evolve.reshaped(rows, self._before, columns)

    def _without_removed(self, rows: str) -> str:
        return sets.without(rows, self._removed.relation, self._removed.columns) if self._removed else rows

    def _drop_held(self) -> None:
        stage, plan, columns = self.stage, self.plan, self.stage.user_columns
        if plan.cursor and plan.keeps_newer:
            held = self.current(plan.key)
            stage.keep(sets.not_superseded(stage.name, held, plan.key, plan.cursor, plan.falling))
        if plan.merges and (self._state.disposition, self._state.key) != (plan.disposition, list(plan.key)):
            # Until now a key could have several rows. Such a key must be written again, to leave one.
            is_alone = f"count(*) OVER (PARTITION BY {names(plan.key)}) = 1"
            stage.keep(
                sets.unlike(stage.name, f"(FROM {self.current(plan.key)} QUALIFY {is_alone})", columns)
            )
            return
        # Only rows with a staged key and cursor can be copies, and the destination finds those quickly.
        near = self._without_removed(self.current(plan.key_and_cursor))
        if plan.merges:
            stage.keep(sets.unlike(stage.name, near, columns))
        elif plan.key and plan.cursor and plan.key_is_enforced:
            stage.keep(sets.without(stage.name, near, plan.key_and_cursor))
        else:
            keyed = [column for column in columns if column.name in plan.key_and_cursor]
            identity = keyed if plan.key and plan.cursor else self.steady
            stage.keep(sets.surplus(stage.name, stage.table(near)[0], identity, columns))

    def _rows(self, table: TableSchema) -> list[Write]:
        staged = Rows(self.stage.name, self.schema.names)
        if self.replaces:
            return [Write(table, staged, replace=True)]
        writes = [Write(table, delete=self._removed)] if self._removed or not self.stage.rows else []
        if self.stage.rows and self.plan.merges:
            writes.append(Write(table, self._with_retired_columns(), Rows(self.stage.name, self.plan.key)))
        elif self.stage.rows:
            writes.append(Write(table, staged))
        return writes

    def _with_retired_columns(self) -> Rows:
        """An updated row keeps its old values in columns that have left the source."""
        stage, key = self.stage, self.plan.key
        if not (retired := [column.name for column in self._after if not stage.has(column)]):
            return Rows(stage.name, self.schema.names)
        old = (
            f"(SELECT DISTINCT ON ({names(key)}) * FROM {self._current(Rows(stage.name, key), self._after)})"
        )
        kept = ", ".join(quote("b", name) for name in retired)
        table, _ = stage.table(
            f"(SELECT a.*, {kept} FROM {stage.name} a LEFT JOIN {old} b ON {same(key, 'a', 'b')})"
        )
        return Rows(table, [*self.schema.names, *retired])

    def _history(self, table: TableSchema, now: dt.datetime) -> list[Write]:
        """Slowly changing dimensions: a changed or removed row is closed, and a new version opens."""
        stage, key, (opened, closed) = self.stage, self.plan.key, self.plan.validity
        stamp = literal(now)
        opening = Rows(
            f"(SELECT *, {stamp} AS {quote(opened)} FROM {stage.name})", [*self.schema.names, opened]
        )
        if self.replaces:
            return [Write(table, opening, replace=True)]
        ending = sets.together(
            sets.only(stage.name, key), *([self._removed.relation] if self._removed else [])
        )
        ended, rows = stage.table(sets.among(self._current(Rows(ending, key), self._after), ending, key))
        closing = Rows(f"(SELECT * REPLACE ({stamp} AS {quote(closed)}) FROM {ended})", table.names)
        writes = [Write(table, closing, Rows(ended, [*key, closed]))] if rows else []
        return [*writes, Write(table, opening if stage.rows else None)]
