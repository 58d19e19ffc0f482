"""Row checks in a worker, so that the committing process need not run them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from sql_source.checks import Screen, Suite, Tally
from sql_source.core import duck, naming
from sql_source.core.chunk import UNFIT, WORKING, Chunk
from sql_source.core.schema import Column, TableSchema


class Screened(NamedTuple):
    """What the row checks found in one chunk. It counts if the load gives the columns these names."""

    columns: tuple[Column, ...]
    tally: Tally


@dataclass(frozen=True)
class EarlyScreen:
    table: str
    suite: Suite
    spell: naming.Convention
    names: Mapping[str, str]  # that the table's columns have already

    def start(self, cleanup: ExitStack) -> Callable[[Chunk], Screened | None]:
        """A function that screens chunks. One that dooms the load is left for the committer to find."""
        db = cleanup.enter_context(duck.calculator())
        screens: dict[tuple[Column, ...], Screen] = {}

        def screen(chunk: Chunk) -> Screened | None:
            if UNFIT in chunk.columns or not len(chunk.data):
                return None
            own = [column for column in chunk.columns if column.name not in WORKING]
            names = naming.assign([column.name for column in own], self.spell, self.names)
            columns = tuple(replace(c, name=names[c.name], source_name=c.source_name or c.name) for c in own)
            data = chunk.data.select([c.name for c in own]).rename_columns([c.name for c in columns])
            if columns not in screens:
                screens[columns] = Screen(self.suite, TableSchema(self.table, columns), db)
            screens[columns].tally = Tally()
            may_pass = screens[columns].add(data)
            return Screened(columns, screens[columns].tally) if may_pass else None

        return screen
