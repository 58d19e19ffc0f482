"""Show a run as it goes: a bar on a terminal, and plain lines in a log. Both go to standard error."""

from __future__ import annotations

import sys
import time
from typing import Any

from sql_source.core.errors import unknown
from sql_source.core.info import TableInfo, count

_BARS = ("bar", "tqdm", "enlighten", "alive_progress")  # dlt's names all get our one bar
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """The base class, which shows nothing."""

    def advance(self, table: str, rows: int) -> None:
        """Report how many of the table's rows have been read so far."""

    def finish(self, table: TableInfo) -> None:
        pass

    def close(self) -> None:
        pass


class Lines(Progress):
    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def advance(self, table: str, rows: int) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._write(f"{table}: {count(rows, 'row')} read so far")

    def finish(self, table: TableInfo) -> None:
        self._write(f"{table.name}: {table.status}, {count(table.rows_loaded, 'row')}, {table.seconds:.2f} s")

    def _write(self, line: str) -> None:
        self._last_line = time.monotonic()
        print(time.strftime("%Y-%m-%d %H:%M:%S"), line, file=sys.stderr)


class Bar(Progress):
    def __init__(self) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,.0f} rows"),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[str, Any] = {}
        self._bar.start()

    def advance(self, table: str, rows: int) -> None:
        if table not in self._tasks:
            self._tasks[table] = self._bar.add_task(table, total=None, visible=False)
        self._bar.update(self._tasks[table], completed=rows, visible=True)

    def finish(self, table: TableInfo) -> None:
        self._bar.remove_task(self._tasks.pop(table.name))

    def close(self) -> None:
        self._bar.stop()


def choose(name: str | bool | None) -> Progress:
    if name is None or name is False or name == "none":
        return Progress()
    if name not in (True, "auto", "log", *_BARS):
        raise unknown("progress", name, ("auto", "log", "none"))
    return Bar() if name != "log" and sys.stderr.isatty() else Lines()
