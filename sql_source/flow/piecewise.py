"""Read a table in ranges of its key, keeping each range on disk, so that a long read survives a cancel or a kill."""

from __future__ import annotations

import datetime as dt
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sql_source.core.chunk import Chunk
from sql_source.core.errors import SourceError
from sql_source.extract import pieces
from sql_source.extract.database import Cancelled, Database, Interrupted
from sql_source.extract.selection import Selection
from sql_source.flow import parts
from sql_source.flow.feed import ReadAgain
from sql_source.flow.retry import Retries

_KEPT_FOR = dt.timedelta(days=1)  # older pieces would make a stale copy
_GROW_AFTER = 8  # pieces in a row that were not cancelled


@dataclass
class Pieces:
    """How far such a read has got. It is saved after each piece."""

    fingerprint: str  # of all that decides which rows are read, and how they are mapped
    rows: int  # in the next piece
    ceiling: Any = None  # the cursor's furthest value when the first piece was read
    last: Sequence[Any] | None = None
    is_done: bool = False
    parts: list[str] = field(default_factory=list)
    saved_at: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.timezone.utc))

    @classmethod
    def resume(cls, folder: Path, fingerprint: str) -> Pieces | None:
        if facts := parts.read_manifest(folder):
            found = cls(**facts["pieces"])
            if (
                found.fingerprint == fingerprint
                and dt.datetime.now(dt.timezone.utc) - found.saved_at < _KEPT_FOR
            ):
                return found
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def save(self, folder: Path) -> None:
        self.saved_at = dt.datetime.now(dt.timezone.utc)
        parts.write_manifest(folder, {"pieces": asdict(self)})


def read(
    done: Pieces,
    folder: Path,
    database: Database,
    selection: Selection,
    key: Sequence[str],
    read_piece: Callable[[Selection], Iterable[Chunk]],
    retries: Retries,
) -> Generator[Chunk, None, None]:
    for name in done.parts:
        yield parts.read(folder, name)
    smooth, usual = 0, done.rows
    while not done.is_done:
        try:
            last = pieces.next_boundary(database, selection, key, done.last, done.rows)
            piece = pieces.piece(database, selection, key, done.last, last)
            written = [parts.write(folder, chunk) for chunk in read_piece(piece)]
        except ReadAgain:
            continue
        except Interrupted as error:
            if isinstance(error, Cancelled) and done.rows > 1:
                done.rows, smooth = max(1, done.rows // 4), 0
            else:
                retries.wait(error)
            continue
        retries.reset()
        done.last, done.is_done, done.parts = last, last is None, done.parts + written
        if (smooth := smooth + 1) % _GROW_AFTER == 0:
            done.rows = min(usual, 2 * done.rows)
        done.save(folder)
        for name in written:
            yield parts.read(folder, name)


def refuse_without_key(error: SourceError) -> SourceError:
    return SourceError(
        f"{error} It has no key or cursor by which to read it in pieces. Give it a primary_key, "
        "or allow this login longer statements."
    )
