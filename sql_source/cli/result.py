"""How every command ends: text or JSON, a short error, and an exit code that a scheduler can act on."""

from __future__ import annotations

import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from sql_source.cli.signals import Terminated, on_sigterm
from sql_source.cli.terminal import echo, without_passwords
from sql_source.core.errors import CheckFailed, DestinationError, SourceError, SqlSourceError

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo

SUCCESS, CHECK_FAILED, USAGE_ERROR, IO_ERROR = range(4)

_REFRESH = "refresh='drop_data'"
_FLAGS = {
    "repair=True": "--repair",
    "allow_empty=True": "--allow-empty",
    "source_moved=True": "--source-moved",
    _REFRESH: "--refresh",
    "write_disposition='replace'": "--write-disposition replace",
    "on_delete='keep'": "--on-delete keep",
    "on_delete to '": "--on-delete to '",
    "Raise audit_rows": "Raise --audit-rows",
    "Lower audit_rows": "Lower --audit-rows",
}


class CommandResult(NamedTuple):
    text: str
    facts: dict[str, Any]  # for --json
    code: int = SUCCESS
    has_warnings: bool = False  # --strict makes this a failure

    @classmethod
    def of_load(cls, info: LoadInfo) -> CommandResult:
        tables = info.tables.values()
        warned = any(t.rows_quarantined or t.warnings or not t.validation.success for t in tables)
        return cls(str(info), info.asdict(), SUCCESS, warned)


def run_command(
    work: Callable[[], CommandResult],
    args: Namespace,
    on_stuck: Callable[[KeyboardInterrupt], None] | None = None,
) -> int:
    """Run `work`, print its result or its error, and return the exit code.

    `on_stuck` is called on another thread if the process must exit because `work` does not stop.
    """
    stdout = sys.stdout

    def give_up(stop: KeyboardInterrupt) -> int:
        if on_stuck:
            on_stuck(stop)
        return _report(*_failure(stop), args, stdout)

    try:
        with (
            on_sigterm(give_up),
            # With --json, standard output holds one object and nothing that a user's map may print.
            redirect_stdout(sys.stderr if args.json else stdout),
        ):
            result, problem = work(), None
    except (Exception, KeyboardInterrupt) as error:
        if args.debug:
            echo(without_passwords(traceback.format_exc()), sys.stderr)
        if args.command and isinstance(error, SqlSourceError) and error.info:
            error.info = warning_with_flags(error.info)
        result, problem = _failure(error)
    return _report(result, problem, args, stdout)


def _report(result: CommandResult, problem: str | None, args: Namespace, stdout: TextIO) -> int:
    code = result.code
    if args.command and problem:
        problem = with_flags(problem)
    elif problem:  # of those flags, a script has only this one
        problem = problem.replace(_REFRESH, f"{_REFRESH}, or the script's --refresh TABLE")
    if code == SUCCESS and args.strict and result.has_warnings:
        code, problem = CHECK_FAILED, "There are warnings or quarantined rows, and --strict allows none."
    if args.json:
        from sql_source.core.results import jsonable, strict_json

        echo(strict_json(jsonable({**result.facts, "error": problem, "exit_code": code}), indent=2), stdout)
    elif result.text:
        echo(result.text, stdout)
    if problem:
        echo(f"Error: {problem}", sys.stderr)
    return code


def with_flags(message: str) -> str:
    """Replace the Python arguments that an error message suggests with the matching flags."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


def warning_with_flags(info: LoadInfo) -> LoadInfo:
    """A copy of a run's summary whose warnings suggest flags, and not Python arguments."""
    tables = {name: replace(t, warnings=[*map(with_flags, t.warnings)]) for name, t in info.tables.items()}
    return replace(info, tables=tables)


def exit_code(error: BaseException) -> int:
    if isinstance(error, CheckFailed):
        return CHECK_FAILED
    return IO_ERROR if isinstance(error, SourceError | DestinationError | OSError) else USAGE_ERROR


def _failure(error: BaseException) -> tuple[CommandResult, str]:
    # DuckDB raises an error of its own for Ctrl-C.
    if isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, KeyboardInterrupt):
        cause = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        return CommandResult("", {}, 128 + cause), f"Stopped by {cause.name}. No table is left half loaded."
    if not isinstance(error, SqlSourceError):
        reason = without_passwords(str(error)).partition("\n")[0].rstrip(".")
        problem = f"{type(error).__name__}: {reason}. Run with --debug to see where."
        return CommandResult("", {}, exit_code(error)), problem
    if not (info := error.info):
        return CommandResult("", {}, exit_code(error)), str(error)
    text = str(info) if info.tables else ""
    for table in info.tables.values():  # these errors are printed separately
        text = text.replace(f"\n{table.name}: {table.error}", "")
    return CommandResult(text, info.asdict(), exit_code(error)), str(error)
