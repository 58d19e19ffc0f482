"""How every command ends: text or JSON, a short error, and an exit code that a scheduler can act on."""

from __future__ import annotations

import json
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, NamedTuple

from sql_source.cli.terminal import say, without_passwords
from sql_source.core.errors import CheckFailed, DestinationError, SourceError, SqlSourceError

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo

GOOD, CHECK_FAILED, MISUSE, UNREACHABLE = range(4)

# The library names its own arguments in a remedy. A command's user needs the flag.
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
    signals: list[int] = []
    try:
        # With --json, standard output holds one object and nothing that a user's map may print.
        with _stoppable(signals), redirect_stdout(sys.stderr if args.json else sys.stdout):
            outcome, problem = work(), None
    except (Exception, KeyboardInterrupt) as error:
        if args.debug:
            say(without_passwords(traceback.format_exc()), sys.stderr)
        outcome, problem = _failure(error, signals)
    text, code = outcome.text, outcome.code
    if args.command:
        for argument, flag in _FLAGS.items():
            text, problem = text.replace(argument, flag), problem and problem.replace(argument, flag)
    if code == GOOD and args.strict and outcome.has_warnings:
        code, problem = CHECK_FAILED, "There are warnings or quarantined rows, and --strict allows none."
    if args.json:
        from sql_source.core.results import jsonable

        facts = json.dumps(jsonable({**outcome.facts, "error": problem, "exit_code": code}))
        say(json.dumps(json.loads(facts, parse_constant=str), indent=2))  # JSON has no infinite numbers
    elif text:
        say(text)
    if problem:
        say(f"Error: {problem}", sys.stderr)
    return code


def exit_code(error: BaseException) -> int:
    if isinstance(error, CheckFailed):
        return CHECK_FAILED
    return UNREACHABLE if isinstance(error, SourceError | DestinationError | OSError) else MISUSE


def _failure(error: BaseException, signals: list[int]) -> tuple[Outcome, str]:
    if signals or isinstance(error, KeyboardInterrupt):  # a driver may have turned it into its own error
        cause = signal.Signals(signals[0] if signals else signal.SIGINT)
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


@contextmanager
def _stoppable(signals: list[int]) -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, which rolls back and releases the destination. A second one kills."""

    def stop(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
