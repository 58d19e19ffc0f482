"""The `sql-source` command. Only the chosen command's module is imported, so `--help` is quick."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sql_source.cli import arguments
from sql_source.cli.result import CommandResult, run_command
from sql_source.core.attempt import Supervisor, supervised
from sql_source.core.lazy_import import imported

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = arguments.command_line().parse_args(argv, arguments.defaults())
    module, _, function = args.command.partition(":")

    def work() -> CommandResult:
        command: Callable[..., CommandResult] = getattr(imported(f"cli.{module}"), function)
        if argv is None:  # the process is ours, and its exit need not visit each object of the libraries
            gc.freeze()
        return command(args)

    with supervised(Supervisor()):
        return run_command(work, args)


def scheduled(load: Callable[[], LoadInfo], argv: Sequence[str] | None = None) -> int:
    """Run a script's load as the command line would, and return the code for `sys.exit`.

    The script then takes `--strict`, `--json`, `--debug` and `--refresh`, and stops cleanly on SIGTERM.
    A failure is recorded and posted, even if it comes before the pipeline runs.
    """
    args = arguments.script().parse_args(argv, arguments.defaults())
    attempts = imported("pipelines.attempts")

    def work() -> CommandResult:
        attempts.begin()
        try:
            result = CommandResult.of_load(load())
        except (Exception, KeyboardInterrupt) as error:
            attempts.fail(error)
            raise
        attempts.succeed()
        return result

    with supervised(Supervisor(args.refresh)):
        return run_command(work, args, on_stuck=attempts.fail_stuck)
