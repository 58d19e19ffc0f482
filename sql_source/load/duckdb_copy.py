"""A copy of the DuckDB file for readers, who may then hold it open without blocking a load."""

from __future__ import annotations

import uuid
from contextlib import suppress
from pathlib import Path

import duckdb

from sql_source.core import duck
from sql_source.core.errors import DestinationError
from sql_source.load.workspace import MemoryBudget


def publish(db: duck.Connection, catalog: str, path: Path, memory: MemoryBudget) -> None:
    """Write the copy aside, and swap it in. Those who have the old one open go on reading it."""
    # DuckDB does the copying: closing a second handle on the file would release this process's lock on it.
    name, aside = f"copy_{uuid.uuid4().hex}", path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(aside)  # left by a run that was killed
        with db.cursor() as copier:
            copier.execute(f"ATTACH {duck.literal(str(aside))} AS {name} (STORAGE_VERSION 'v1.0.0')")
            try:
                copier.execute(f"COPY FROM DATABASE {duck.quote(catalog)} TO {name}; CHECKPOINT {name}")
            finally:
                copier.execute(f"DETACH {name}")
        _log(path).unlink(missing_ok=True)  # a reader's changes to the old copy would corrupt the new one
        aside.replace(path)
    except (OSError, duckdb.Error) as error:
        if memory.mends(error):
            return publish(db, catalog, path, memory)
        raise DestinationError(
            f"The load is committed, but its copy could not be published at {path}: {error}. "
            "Check that there is room there and that you may write to it. The next run tries again."
        ) from None
    finally:
        with suppress(OSError):
            _remove(aside)


def _log(file: Path) -> Path:
    return file.with_name(f"{file.name}.wal")


def _remove(file: Path) -> None:
    file.unlink(missing_ok=True)
    _log(file).unlink(missing_ok=True)
