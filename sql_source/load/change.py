"""What a stage's rows will do to a table. Nothing here writes to the destination."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Sequence
from dataclasses import replace

from sql_source.core.chunk import POSITION
from sql_source.core.duck import literal, names, quote, same
from sql_source.core.schema import Column, TableSchema
from sql_source.load import evolve, sets, versions
from sql_source.load.plan import Plan
from sql_source.load.quarantine import Quarantine
from sql_source.load.shape import Reshaping
from sql_source.load.stage import Stage
from sql_source.load.state import TableState
from sql_source.load.store import Rows, Write
from sql_source.load.unfit import UnfitValues


class Change:
    """Call `sift`, have the stage judged against `held()`, and then take the `writes`."""

    def __init__(
        self,
        stage: Stage,
        table: str,
        plan: Plan,
        state: TableState,
        existing: TableSchema | None,
        *,
        afresh: bool,
    ) -> None:
        """With `afresh`, the table and its quarantine are replaced, whatever the disposition."""
        self.stage, self.table, self.plan, self.replaces = stage, table, plan, afresh
        self.quarantine = Quarantine(stage, table, plan, reset=afresh)
        self.unfit = UnfitValues(stage, table, plan, reset=afresh)
        self.rows_removed = 0
        self._removed: Rows | None = None
        self._merged_on = state.key if state.disposition in ("merge", "scd2") else None
        self._reshaping = Reshaping(stage, plan, existing, state.shape, keeps_rows=not afresh)
        self._before, self._after = self._reshaping.before, self._reshaping.after
        self.shape = self._reshaping.shape
        self.warnings = self._reshaping.warnings + versions.settle(stage, plan)

    @property
    def schema(self) -> TableSchema:
        """Of the rows as the source has them now."""
        return TableSchema(self.table, self.stage.user_columns, tuple(self.plan.key))

    def current(self, matching: Sequence[str] = (), read: Collection[str] | None = None) -> str:
        """The table's current rows in the stage's columns: at least those that match a staged one.

        If only some columns will be `read`, the others may be NULL.
        """
        return self._current(Rows(self.stage.name, matching), self.stage.user_columns, read)

    def remove(self, rows: str) -> None:
        """Take some of `current()` out of the table: by key, or one by one if there is none."""
        table, self.rows_removed = self.stage.table(sets.only(rows, self.plan.key or self.schema.names))
        self._removed = Rows(table, self.plan.key or self.schema.names) if self.rows_removed else None

    def overwrite_on(self, columns: Sequence[str]) -> None:
        """Have staged rows replace the held ones that equal them in these columns."""
        self.plan, self._merged_on = replace(self.plan, disposition="merge", key=columns), list(columns)

    def sift(self) -> None:
        """Narrow the stage to the rows that are news."""
        stage, plan = self.stage, self.plan
        if plan.disposition == "scd2" and plan.is_whole and not self.replaces:
            self.remove(sets.without(self.current(), stage.name, plan.key))
            self.quarantine.keep_only(stage.name)
        if stage.rows:
            self.quarantine.sift(self._steady)
        self.unfit.note_keyed_rows(self.quarantine)
        if stage.rows and (plan.merges or plan.rereads) and not self.replaces:
            self._drop_held()
        self.unfit.note_keyless_rows()
        if stage.has(POSITION) and not self.replaces:
            stage.sort([(POSITION.name, False)])
        stage.drop_working_columns()

    def held(self, read: Collection[str] | None = None) -> str | None:
        """The rows that stay. If a check takes a row out of the stage, its older version is back in here."""
        if self.replaces:
            return None
        if read is not None:
            read = {*read, *self.plan.key, *(self._removed.columns if self._removed else ())}
        rows = self._without_removed(self.current(read=read))
        return sets.without(rows, self.stage.name, self.plan.key) if self.plan.merges else rows

    def standing(self, read: Collection[str] | None = None) -> str:
        """The table's current rows as they will be."""
        return sets.together(*filter(None, (self.stage.name, self.held(read))))

    def writes(self, load_id: str, now: dt.datetime) -> list[Write]:
        table = TableSchema(self.table, self._after, self.plan.lookup)
        writes = self._history(table, now) if self.plan.disposition == "scd2" else self._rows(table)
        return writes + self.unfit.writes(load_id) + self.quarantine.writes(load_id)

    @property
    def _steady(self) -> list[Column]:
        columns = self.stage.user_columns
        return [column for column in columns if column.name in self.shape.steady] or list(columns)

    @property
    def _may_repeat_keys(self) -> bool:
        """Whether a table that is merged from now on could hold several rows for a key."""
        return self.plan.merges and self._merged_on != list(self.plan.key)

    def _current(self, matching: Rows, columns: Sequence[Column], read: Collection[str] | None = None) -> str:
        # A column that is new, or changes type, cannot be looked up.
        unchanged = dict({(c.name, c.type) for c in self._before} & {(c.name, c.type) for c in self._after})
        usable = [name for name in matching.columns if name in unchanged]
        closed = [name for name in self.plan.validity[1:] if name in unchanged]
        if read is None:
            rows = self.stage.store.relation(self.table, Rows(matching.relation, usable) if usable else None)
        else:
            rows = self.stage.store.projection(self.table, {*read, *closed})
        if closed:
            rows = f"(FROM {rows} WHERE {names(closed)} IS NULL)"
        return evolve.reshaped(rows, self._before, columns)

    def _without_removed(self, rows: str) -> str:
        if not self._removed:
            return rows
        if self.plan.key:
            return sets.without(rows, self._removed.relation, self._removed.columns)
        return sets.surplus(rows, self._removed.relation, self.stage.user_columns, self.stage.user_columns)

    def _drop_held(self) -> None:
        stage, plan, columns = self.stage, self.plan, self.stage.user_columns
        if plan.merges:
            versions.drop_superseded(stage, plan, lambda: self.current(plan.key))
        if self._may_repeat_keys:  # a key with several rows must be written again, to leave one
            is_alone = f"count(*) OVER (PARTITION BY {names(plan.key)}) = 1"
            stage.keep(
                sets.unlike(stage.name, f"(FROM {self.current(plan.key)} QUALIFY {is_alone})", columns)
            )
            return
        # Only rows with a staged key and cursor can be copies, and the destination finds those quickly.
        lookup = [name for name in plan.key_and_cursor if name in self.shape.steady or plan.merges]
        near = self._without_removed(self.current(lookup))
        if plan.merges:
            stage.keep(sets.unlike(stage.name, near, columns))
        elif not (plan.key and plan.cursor):
            stage.keep(sets.surplus(stage.name, stage.table(near)[0], self._steady, columns))
        elif plan.key_is_enforced:
            stage.keep(sets.without(stage.name, near, plan.key_and_cursor))
        else:
            identity = [column for column in columns if column.name in plan.key_and_cursor]
            stage.keep(sets.surplus(stage.name, stage.table(near)[0], identity, columns))
        if plan.key and plan.cursor and plan.cursor not in lookup:  # older rows came without this cursor
            older = f"(FROM {self.current(plan.key)} WHERE {quote(plan.cursor)} IS NULL)"
            stage.keep(sets.unlike(stage.name, older, self._steady))

    def _rows(self, table: TableSchema) -> list[Write]:
        stage, staged = self.stage, Rows(self.stage.name, self.schema.names)
        if self.replaces:
            return [Write(table, staged, replace=True)]
        writes = self._one_row_a_key(table) if self._may_repeat_keys else []
        writes += [self._removal(table, self._removed)] if self._removed else []
        if stage.rows and self.plan.merges:
            writes.append(Write(table, self._with_retired_columns(), Rows(stage.name, self.plan.key)))
        elif stage.rows:
            writes.append(Write(table, staged))
        return writes or [Write(table)]

    def _removal(self, table: TableSchema, gone: Rows) -> Write:
        if self.plan.key:
            return Write(table, delete=gone)
        # A delete takes all equal rows, so those that are to stay go back in.
        equal = sets.among(self._current(gone, self._after), gone.relation, gone.columns)
        return Write(table, Rows(self.stage.table(self._without_removed(equal))[0], table.names), gone)

    def _one_row_a_key(self, table: TableSchema) -> list[Write]:
        by_key, plan = f"PARTITION BY {names(self.plan.key)}", self.plan
        is_newest = f"row_number() OVER ({by_key} ORDER BY {versions.newest_first(plan)}) = 1"
        rows = self._current(Rows(self.stage.name, ()), self._after)
        newest, found = self.stage.table(
            f"(FROM {rows} QUALIFY count(*) OVER ({by_key}) > 1 AND {is_newest})"
        )
        return [Write(table, Rows(newest, table.names), Rows(newest, plan.key))] if found else []

    def _with_retired_columns(self) -> Rows:
        """An updated row keeps its old values in columns that have left the source."""
        stage, key, retired = self.stage, self.plan.key, self._reshaping.retired
        if not retired:
            return Rows(stage.name, self.schema.names)
        old = (
            f"(SELECT DISTINCT ON ({names(key)}) * FROM {self._current(Rows(stage.name, key), self._after)})"
        )
        kept = ", ".join(quote("b", name) for name in retired)
        joined = f"(SELECT a.*, {kept} FROM {stage.name} a LEFT JOIN {old} b ON {same(key, 'a', 'b')})"
        return Rows(stage.table(joined)[0], [*self.schema.names, *retired])

    def _history(self, table: TableSchema, now: dt.datetime) -> list[Write]:
        """Slowly changing dimensions: a changed or removed row is closed, and a new version opens."""
        stage, key, (opened, closed) = self.stage, self.plan.key, self.plan.validity
        stamped = f"(SELECT *, {literal(now)} AS {quote(opened)} FROM {stage.name})"
        opening = Rows(stamped, [*self.schema.names, opened])
        if self.replaces:
            return [Write(table, opening, replace=True)]
        ending = sets.together(
            sets.only(stage.name, key), *([self._removed.relation] if self._removed else [])
        )
        ended, rows = stage.table(sets.among(self._current(Rows(ending, key), self._after), ending, key))
        closing = Rows(f"(SELECT * REPLACE ({literal(now)} AS {quote(closed)}) FROM {ended})", table.names)
        writes = [Write(table, closing, Rows(ended, [*key, closed]))] if rows else []
        return [*writes, Write(table, opening if stage.rows else None)]
