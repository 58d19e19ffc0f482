"""Test the right to write on this machine's disks, and leave nothing there."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from sql_source.core.errors import DestinationError


def require_writable_folder(folder: Path) -> None:
    """A folder that is missing would be created, so the nearest one that exists is tried."""
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise DestinationError(
            f"Could not write to {folder}: {error.strerror}. Choose a folder that you may write to."
        ) from None


def require_writable_database(file: Path) -> None:
    """Its journal goes beside it. The file is not opened, since closing it would drop this process's lock."""
    require_writable_folder(file.parent)
    if file.exists() and not os.access(file, os.W_OK):
        raise DestinationError(f"{file} is read-only. Choose a file that you may write to.")
