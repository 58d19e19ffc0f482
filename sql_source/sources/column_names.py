"""Give a table's columns their names in the destination."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from sql_source.core import naming
from sql_source.core.chunk import FAILED, LOAD_ID, UNFIT, WORKING, Chunk


@dataclass
class ColumnNames:
    convention: naming.Convention
    given: dict[str, str]  # by the source's name. A name that was given once stays
    reserved: Sequence[str] = ()

    def follow_letter_case(self, before: Collection[str], now: Collection[str]) -> None:
        """Where one of the source's columns has changed only its letter case, it keeps its name here."""
        left = [name for name in before if name not in now]
        for new in (name for name in now if name not in self.given) if left else ():
            old = [name for name in left if name.lower() == new.lower()]
            if len(old) == 1 and sum(name.lower() == new.lower() for name in now) == 1:
                self.given = {new if name in old else name: ours for name, ours in self.given.items()}

    def learn(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.given and name not in WORKING]:
            reserved = (LOAD_ID.name, FAILED.name, *self.reserved)
            self.given = naming.assign(new, self.convention, self.given, reserved)

    def renamed(self, chunk: Chunk) -> Chunk:
        self.learn(column.name for column in chunk.columns)
        columns = tuple(
            c
            if c.name in WORKING
            else replace(c, name=self.given[c.name], source_name=c.source_name or c.name)
            for c in chunk.columns
        )
        data = chunk.data.rename_columns([column.name for column in columns])
        if UNFIT in columns:
            notes = [note and self._renamed_note(note) for note in data[UNFIT.name].to_pylist()]
            data = data.set_column(columns.index(UNFIT), UNFIT.name, pa.array(notes, pa.string()))
        return replace(chunk, data=data, columns=columns)

    def _renamed_note(self, note: str) -> str:
        return json.dumps({self.given[name]: text for name, text in json.loads(note).items()})
