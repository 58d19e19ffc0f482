"""Follow a source's columns from one load to the next, and make room for them in the table."""

from __future__ import annotations

import functools
from dataclasses import replace

from sql_source.core import duck, types
from sql_source.core.duck import quote
from sql_source.core.errors import CheckFailed, ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.load import evolve
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.state import Shape


class Reshaping:
    """Gives the stage the types that the table will have, and refuses a change that would repeat rows."""

    def __init__(
        self, stage: Stage, plan: Plan, table: TableSchema | None, last: Shape | None, *, keeps_rows: bool
    ) -> None:
        self._stage, self._plan, self._table = stage, plan, table
        stored = {column.name: column.type for column in table.columns} if table else {}
        own = {name: type_ for name, type_ in stored.items() if name not in plan.validity}
        self._last = last = last if last and table else Shape(own, list(own), list(own))
        self.before = table.columns if table and keeps_rows else ()
        self._complete(stored)
        read = {column.name: column.type for column in stage.user_columns}
        self.after = self._make_room()
        self.warnings = self._changes(read)
        steady = [name for name in read if not self.before or self._is_steady(name, read[name])]
        from_source = sorted({*plan.source_columns, *(last.from_source if self.before else ())})
        altered = sorted({*plan.altered, *(last.altered or () if self.before else ())})
        self.shape = Shape(read, steady, from_source, altered if plan.is_mapped else None)
        if self.before and stage.rows and (plan.merges or plan.rereads):
            self._refuse_other_identity()

    @property
    def retired(self) -> list[str]:
        """The table's columns that have left the source."""
        present = {*self._plan.source_columns, *self._plan.validity, *self.shape.columns}
        return [column.name for column in self.after if column.name not in present]

    def _complete(self, stored: dict[str, str]) -> None:
        """A map may set a column on only some rows. Where these rows give no type, the table's holds."""
        stage, last = self._stage, self._last
        guessed = [c for c in stage.columns if c.name in stage.guessed and c.name in stored]
        stage.retype(replace(column, type=stored[column.name]) for column in guessed)
        if self._plan.is_mapped and self.before:
            made = [c for c in self.before if c.name in last.columns and c.name not in last.from_source]
            stage.retype(column for column in made if not stage.has(column))

    def _make_room(self) -> tuple[Column, ...]:
        stage, before = self._stage, self.before
        stored = functools.partial(stage.store.relation, self._table.name if self._table else "")
        if self._plan.is_mapped:  # a column that the maps have only left NULL so far has no type of its own
            arriving = {column.name: column for column in stage.columns}
            other = [c.name for c in before if c.name in arriving and arriving[c.name].type != c.type]
            empty = [
                n for n in other if not duck.count(stage.db, f"(FROM {stored()} WHERE {quote(n)} NOTNULL)")
            ]
            before = tuple(arriving[c.name] if c.name in empty else c for c in before)
        columns = evolve.union(stage.db, before, stored, stage.user_columns, stage.name)
        staged = {column.name for column in stage.columns}
        stage.retype(column for column in columns if column.name in staged)
        lacking = [name for name in self._plan.validity if name not in {column.name for column in columns}]
        return (*columns, *(Column(name, TIMESTAMPTZ) for name in lacking))

    def _changes(self, read: dict[str, str]) -> list[str]:
        """A sentence for each change to the schema. One of a frozen kind fails the load instead."""
        if not self._table:
            changes = [("tables", "The table is new.", "")]
        elif self._plan.is_mapped:  # its types follow the values of each run, so only the table's count
            stored = {c.name: c.type for c in self._table.columns if c.name in self._last.columns}
            changes = _differences(stored, {c.name: c.type for c in self._stage.user_columns})
        else:
            changes = _differences(self._last.columns, read)
        if refused := " ".join(change for kind, change, _ in changes if kind in self._plan.frozen):
            raise CheckFailed(
                f"The schema is frozen. {refused} To accept it, run with schema_contract='evolve'."
            )
        return [change + (effect if self.before else "") for _, change, effect in changes if self._table]

    def _is_steady(self, name: str, type_: str) -> bool:
        """Whether a held row has in this column what the source would give for it today."""
        if name not in self._last.steady:
            return False
        old = self._last.columns[name]
        are_exact = all(types.digits(each) for each in (old, type_))
        stored = next(column.type for column in self.after if column.name == name)
        return old == type_ or (stored != "VARCHAR" and (are_exact or old in types.INTEGERS))

    def _refuse_other_identity(self) -> None:
        plan, last, stage = self._plan, self._last, self._stage
        stored = {column.name.lower() for column in self.before}

        def lacks(name: str) -> bool:
            rows = stage.store.relation(self._table.name if self._table else "")
            return bool(
                duck.count(stage.db, f"{rows} WHERE {quote(name)} ISNULL" if name.lower() in stored else rows)
            )

        problems = [f"lack the key {name}" for name in plan.key if name not in last.steady and lacks(name)]
        if (last.altered is None) == plan.is_mapped:  # maps have come or gone
            identity = set(plan.key or self.shape.steady)
            changed = identity.intersection(last.altered or plan.altered)
            problems += [f"hold {name} as it was with other maps" for name in sorted(changed)]
        if problems:
            raise ConfigError(
                f"The rows loaded so far {problems[0]}, so they would be loaded a second time. "
                "Load the table again with refresh='drop_data'."
            )


def _differences(old: dict[str, str], new: dict[str, str]) -> list[tuple[str, str, str]]:
    """Each change's kind, what it is, and what it means for the rows that the table keeps."""
    lack = " The rows loaded before this run have NULL in it, until they change or the table is refreshed."
    stays = " It stays here, and is NULL in new rows."
    retyped = [name for name in new if old.get(name, new[name]) != new[name]]
    return [
        *(("columns", f"Column {name} is new.", lack) for name in new if name not in old),
        *(("columns", f"Column {name} has left the source.", stays) for name in old if name not in new),
        *(("data_type", f"Column {n} has changed from {old[n]} to {new[n]}.", "") for n in retyped),
    ]
