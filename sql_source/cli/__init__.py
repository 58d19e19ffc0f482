"""The `sql-source` command. Only the chosen command's module is imported, so `--help` is quick."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sql_source.cli import arguments
from sql_source.cli.outcome import Outcome, conclude

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = arguments.command_line().parse_args(argv, arguments.defaults())
    module, _, function = args.command.partition(":")
    return conclude(lambda: getattr(importlib.import_module(f"{__name__}.{module}"), function)(args), args)


def scheduled(load: Callable[[], LoadInfo], argv: Sequence[str] | None = None) -> int:
    """Run a script's load as the command line would, and return the code for `sys.exit`.

    The script then takes `--strict`, `--json` and `--debug`, and stops cleanly on SIGTERM.
    """
    args = arguments.script().parse_args(argv, arguments.defaults())
    return conclude(lambda: Outcome.of_load(load()), args)
