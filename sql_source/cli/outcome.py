"""How every command ends: text or JSON, a short error, and an exit code that a scheduler can act on."""

from __future__ import annotations

import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from sql_source.cli.stopping import Terminated, on_sigterm
from sql_source.cli.terminal import say, without_passwords
from sql_source.core.errors import CheckFailed, DestinationError, SourceError, SqlSourceError

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo

GOOD, CHECK_FAILED, MISUSE, UNREACHABLE = range(4)

_FLAGS = {
    "repair=True": "--repair",
    "allow_empty=True": "--allow-empty",
    "source_moved=True": "--source-moved",
    "refresh='drop_data'": "--refresh",
    "write_disposition='replace'": "--write-disposition replace",
}


class Outcome(NamedTuple):
    text: str
    facts: dict[str, Any]  # for --json
    code: int = GOOD
    has_warnings: bool = False  # which --strict takes for a failure

    @classmethod
    def of_load(cls, info: LoadInfo) -> Outcome:
        tables = info.tables.values()
        warned = any(t.rows_quarantined or t.warnings or not t.validation.success for t in tables)
        return cls(str(info), info.asdict(), GOOD, warned)


def conclude(work: Callable[[], Outcome], args: Namespace) -> int:
    stdout = sys.stdout
    try:
        with (
            on_sigterm(lambda: _report(*_failure(Terminated()), args, stdout)),
            # With --json, standard output holds one object and nothing that a user's map may print.
            redirect_stdout(sys.stderr if args.json else stdout),
        ):
            outcome, problem = work(), None
    except (Exception, KeyboardInterrupt) as error:
        if args.debug:
            say(without_passwords(traceback.format_exc()), sys.stderr)
        outcome, problem = _failure(error)
    return _report(outcome, problem, args, stdout)


def _report(outcome: Outcome, problem: str | None, args: Namespace, stdout: TextIO) -> int:
    code = outcome.code
    if args.command and problem:
        problem = with_flags(problem)
    if code == GOOD and args.strict and outcome.has_warnings:
        code, problem = CHECK_FAILED, "There are warnings or quarantined rows, and --strict allows none."
    if args.json:
        from sql_source.core.results import jsonable, strict_json

        say(strict_json(jsonable({**outcome.facts, "error": problem, "exit_code": code}), indent=2), stdout)
    elif outcome.text:
        say(outcome.text, stdout)
    if problem:
        say(f"Error: {problem}", sys.stderr)
    return code


def with_flags(message: str) -> str:
    """The library names its own arguments in a remedy. A command's user needs the flag."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


def exit_code(error: BaseException) -> int:
    if isinstance(error, CheckFailed):
        return CHECK_FAILED
    return UNREACHABLE if isinstance(error, SourceError | DestinationError | OSError) else MISUSE


def _failure(error: BaseException) -> tuple[Outcome, str]:
    # DuckDB raises an error of its own for Ctrl-C.
    if isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, KeyboardInterrupt):
        cause = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        return Outcome("", {}, 128 + cause), f"Stopped by {cause.name}. No table is left half loaded."
    if not isinstance(error, SqlSourceError):
        reason = without_passwords(str(error)).partition("\n")[0].rstrip(".")
        problem = f"{type(error).__name__}: {reason}. Run with --debug to see where."
        return Outcome("", {}, exit_code(error)), problem
    if not (info := error.info):
        return Outcome("", {}, exit_code(error)), str(error)
    text = str(info) if info.tables else ""
    for table in info.tables.values():  # these are about to be given as the error
        text = text.replace(f"\n{table.name}: {table.error}", "")
    return Outcome(text, info.asdict(), exit_code(error)), str(error)
