"""The checkpoint of a read in pieces. It is saved beside the parts, so that the next run can resume."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sql_source.core.file_lock import locked
from sql_source.sources import parts
from sql_source.sources.sql.partitioners import Boundary

_KEPT_FOR_SECONDS = 86_400  # older pieces would make a stale copy


@dataclass
class ReadCheckpoint:
    fingerprint: str  # of all that decides which rows are read, and how they are mapped
    size: int  # rows in a piece
    ceiling: Any = None  # the cursor's furthest value before the first piece

    statistics: dict[str, Any] = field(default_factory=dict)  # so that later pieces get the same types
    last: Boundary = None
    parts: int = 0  # they are numbered from 0

    @property
    def is_at_end(self) -> bool:
        return self.parts > 0 and self.last is None

    @classmethod
    def find(cls, folder: Path, fingerprint: str) -> ReadCheckpoint | None:
        """Load the saved checkpoint, if it belongs to the same read, is recent and has all its parts."""
        facts = parts.read_manifest(folder)
        if not facts or facts.get("fingerprint") != fingerprint:
            return None
        found = cls(
            fingerprint,
            size=facts["piece_rows"],
            ceiling=facts["ceiling"],
            statistics=facts["extents"],
            last=facts["last_key"],
            parts=facts["parts"],
        )
        is_recent = time.time() - facts["saved_at"] < _KEPT_FOR_SECONDS
        is_whole = all((folder / part_name(number)).exists() for number in range(found.parts))
        return found if is_recent and is_whole else None

    def save(self, folder: Path) -> None:
        facts = {
            "fingerprint": self.fingerprint,
            "piece_rows": self.size,
            "ceiling": self.ceiling,
            "extents": self.statistics,
            "last_key": self.last,
            "parts": self.parts,
            "saved_at": time.time(),
        }
        parts.write_manifest(folder, facts)


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Lock the folder for this read. If an overlapping run has locked it, yield a temporary one instead."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(Path(f"{folder}.lock"), patience=0))
        except OSError:
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix=".spare-", dir=folder.parent))
            )
        yield folder


def can_write(folder: Path) -> bool:
    """Whether pieces can be kept in this folder. A project that is read-only must load without them."""
    try:
        with claimed(folder):
            return True
    except OSError:
        return False


def discard(folder: Path) -> None:
    if folder.exists():
        with claimed(folder) as ours:
            shutil.rmtree(ours, ignore_errors=True)


def part_name(number: int) -> str:
    return f"{number}.parquet"
