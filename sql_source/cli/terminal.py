"""Print text and ask questions. Control characters are escaped, since names and values are untrusted."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from sql_source.core.errors import ConfigError

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_ANSWERS = ("", "y", "yes", "n", "no")


def echo(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        print(_escaped(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # as with `| head`. Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def one_line(text: str) -> str:
    return _escaped(text).replace("\n", r"\n")


def without_passwords(text: str) -> str:
    """Mask the passwords in text that sql-source did not write, such as a traceback."""
    return re.sub(r"(?i)(://[^:/\s]*:)[^\n]*(?=@)|(\b(?:password|pwd)=)[^&\s]+", r"\1\2***", text)


def table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    from sql_source.core.info import align

    return "\n".join(align([tuple(map(_cell, row)) for row in (heading, *rows)]))


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def ask(question: str, default: str = "", *, hidden: bool = False) -> str:
    from getpass import getpass

    prompt = one_line(f"{question} [{default}]: " if default else f"{question}: ")
    try:
        return (getpass(prompt) if hidden else input(prompt).strip()) or default
    except EOFError:
        raise ConfigError("The question got no answer, so nothing was changed.") from None


def choose(question: str, choices: dict[str, str]) -> str:
    """Ask the user to pick one of the choices, and return its key. The first is the default."""
    numbered = {str(number): key for number, key in enumerate(choices, start=1)}
    echo("\n".join([question, *(f"  {number}. {choices[key]}" for number, key in numbered.items())]))
    while (answer := ask("Choose a number", "1")) not in numbered:
        echo(f"Type a number from 1 to {len(choices)}.")
    return numbered[answer]


def confirm(question: str, *, default: bool) -> bool:
    while (answer := ask(f"{question} [{'Y/n' if default else 'y/N'}]").lower()) not in _ANSWERS:
        echo("Type y or n.")
    return answer.startswith("y") if answer else default


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else one_line(str(value))
