"""How far a read in pieces has got, kept on disk with its parts so that the next run can go on from there."""

from __future__ import annotations

import inspect
import marshal
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sql_source.core.file_lock import locked
from sql_source.extract.pieces import Boundary
from sql_source.flow.feeds import parts

_KEPT_FOR_SECONDS = 86_400  # older pieces would make a stale copy


@dataclass
class Bookmark:
    fingerprint: str  # of all that decides which rows are read, and how they are mapped
    size: int  # rows in a piece
    ceiling: Any = None  # the cursor's furthest value before the first piece
    settled: list[Any] | None = None  # the cursor's tally before the first piece
    extents: dict[str, Any] = field(default_factory=dict)  # so that later pieces get the same types
    last: Boundary = None
    parts: int = 0  # they are numbered from 0

    @property
    def is_at_end(self) -> bool:
        return self.parts > 0 and self.last is None

    @classmethod
    def find(cls, folder: Path, fingerprint: str) -> Bookmark | None:
        """The bookmark of this very read, if it is recent and has all its parts."""
        if not (facts := parts.read_manifest(folder)):
            return None
        found = cls(**facts["bookmark"])
        is_recent = time.time() - facts["saved_at"] < _KEPT_FOR_SECONDS
        is_whole = all((folder / part_name(number)).exists() for number in range(found.parts))
        return found if found.fingerprint == fingerprint and is_recent and is_whole else None

    def save(self, folder: Path) -> None:
        parts.write_manifest(folder, {"bookmark": asdict(self), "saved_at": time.time()})


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """The folder, for this read alone. If an overlapping run has it, a spare one that is not kept."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(Path(f"{folder}.lock"), patience=0))
        except OSError:
            folder = Path(
                held.enter_context(tempfile.TemporaryDirectory(prefix=".spare-", dir=folder.parent))
            )
        yield folder


def discard(folder: Path) -> None:
    if folder.exists():
        with claimed(folder) as ours:
            shutil.rmtree(ours, ignore_errors=True)


def part_name(number: int) -> str:
    return f"{number}.parquet"


def behaviour(fn: Callable[..., Any]) -> list[Any]:
    """What can be seen of a map's behaviour: its code, and the plain values that it uses, such as a salt."""
    if not inspect.isfunction(fn):
        return [type(fn).__qualname__]
    outside = inspect.getclosurevars(fn)
    values = [*outside.nonlocals.values(), *outside.globals.values(), *(fn.__defaults__ or ())]
    return [marshal.dumps(fn.__code__, 2), *(v for v in values if isinstance(v, str | bytes | int | float))]
