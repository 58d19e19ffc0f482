"""Replace a file in one step, so that a reader never sees half of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(file: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty temporary file beside `file`, which replaces `file` if the block succeeds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{os.urandom(6).hex()}.tmp")
    temporary.touch(mode, exist_ok=False)
    try:
        yield temporary
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(file: Path, content: bytes, *, mode: int = 0o666, sync: bool = False) -> None:
    """Write a whole file. With `sync`, its content reaches the disk before it replaces the old one."""
    with replacing(file, mode) as temporary, temporary.open("wb") as stream:
        stream.write(content)
        if sync:
            stream.flush()
            os.fsync(stream.fileno())
