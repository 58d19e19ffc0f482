"""Run the row checks on chunks as they are read, here or in a worker, so that a doomed read can stop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from sql_source.checks import Screen, Suite, Tally
from sql_source.core import duck
from sql_source.core.chunk import UNFIT, WORKING, Chunk
from sql_source.core.schema import Column, TableSchema
from sql_source.flow.feeds.column_names import ColumnNames


class Screened(NamedTuple):
    """What a worker found in one chunk. It counts if the load gives the columns these names."""

    columns: tuple[Column, ...]
    tally: Tally


class Screens:
    """A screen for each shape of chunk, since a map may change the shape as it goes."""

    def __init__(self, table: str, suite: Suite, cleanup: ExitStack) -> None:
        self._table, self._suite = table, suite
        self._db = cleanup.enter_context(duck.calculator())
        self._screens: dict[tuple[Column, ...], Screen] = {}

    @property
    def tally(self) -> Tally | None:
        """The counts so far, if all chunks were alike."""
        return next(iter(self._screens.values())).tally if len(self._screens) == 1 else None

    def add(self, chunk: Chunk) -> bool:
        """False means that the load will fail, whatever follows."""
        if UNFIT in chunk.columns:  # a row with an unfit key is not for the checks to judge
            return True
        screen = self.of(chunk)
        if chunk.screened and chunk.screened.columns == _own_columns(chunk):
            screen.tally += chunk.screened.tally
            return True
        return screen.add(chunk.data)

    def of(self, chunk: Chunk) -> Screen:
        if (columns := _own_columns(chunk)) not in self._screens:
            self._screens[columns] = Screen(self._suite, TableSchema(self._table, columns), self._db)
        return self._screens[columns]


@dataclass(frozen=True)
class EarlyScreen:
    """All that a worker needs to screen its chunks."""

    table: str
    suite: Suite
    names: ColumnNames

    def start(self, cleanup: ExitStack) -> Callable[[Chunk], Screened | None]:
        """A function that screens chunks. One that dooms the load is left for the committer to find."""
        screens = Screens(self.table, self.suite, cleanup)

        def screen(chunk: Chunk) -> Screened | None:
            chunk = self.names.renamed(chunk)
            screens.of(chunk).tally = Tally()
            return Screened(_own_columns(chunk), screens.of(chunk).tally) if screens.add(chunk) else None

        return screen


def _own_columns(chunk: Chunk) -> tuple[Column, ...]:
    return tuple(column for column in chunk.columns if column.name not in WORKING)
