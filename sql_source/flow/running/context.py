"""What the tables of one run share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

from sql_source.core import naming
from sql_source.core.config import Config
from sql_source.core.info import LoadInfo
from sql_source.load.store import Store
from sql_source.report.progress import Progress


@dataclass(frozen=True)
class Options:
    atomic: bool = False
    dry_run: bool = False
    refresh: bool = False
    source_moved: bool = False
    executor: Executor | None = None


@dataclass
class Context:
    store: Store
    config: Config
    options: Options
    info: LoadInfo
    progress: Progress
    spell: naming.Convention
    folder: Path  # the pipeline's own, on this machine
    # A table's name, and the columns to be read if not all -> its rows, as they will stand.
    other_table: Callable[[str, Collection[str] | None], str] = lambda name, read: name
    stopping: threading.Event = field(default_factory=threading.Event)
