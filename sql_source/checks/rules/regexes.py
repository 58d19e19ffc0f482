"""Give a regex Python's meaning. DuckDB's RE2 runs it where a translation is exact, and Python where not."""

from __future__ import annotations

import re

import duckdb

from sql_source.checks.rules.table import Table
from sql_source.core.duck import literal
from sql_source.core.errors import ConfigError

# RE2's own \d, \w and \s know only ASCII.
_CLASSES = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\t-\r\x1c-\x1f\x85\p{Z}"}
_TOKEN = re.compile(
    r"""(?sx) \\. | \[\^?\]?(?:\\.|[^\]\\])*\] | \(\?(?::|P<\w+>)? | (?:[*+?]|\{\d*,?\d*\})[+]? | . """
)
_ESCAPE_OR_CHARACTER = re.compile(r"(?s)\\.|.")


class _NeedsPython(Exception):
    """The regex uses something that RE2 lacks, or reads in another way."""


def compiled(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except re.error as error:
        raise ConfigError(f"{regex!r} is not a valid regex: {error}.") from None


def matches(table: Table, column: str, pattern: re.Pattern[str]) -> str:
    """SQL that is true where `pattern.search` finds a match."""
    try:
        translated = literal(to_re2(pattern.pattern))
        table.fetch(f"SELECT regexp_matches('', {translated})")  # RE2 also has limits on size
    except (_NeedsPython, duckdb.InvalidInputException):
        return table.ask_python(table[column], pattern.search)
    return f"regexp_matches({table[column].text}, {translated})"


def to_re2(regex: str) -> str:
    flags = "(?s)" if regex.startswith("(?s)") else ""
    tokens = _TOKEN.findall(regex.removeprefix(flags))
    return flags + "".join(_translate(token, tokens[place + 1 :]) for place, token in enumerate(tokens))


def _translate(token: str, rest: list[str]) -> str:
    if token == "$":
        if not _ends_the_match(rest):
            raise _NeedsPython
        return r"\n?\z"  # Python's $ also matches before a final line break
    if token == "(?" or (token.startswith(("{,", "{0", "{}")) and not token.startswith("{0,")):
        raise _NeedsPython  # flags and look-around; counts that RE2 takes for text
    if token[0] in "*+?{" and token[1:].endswith("+"):
        raise _NeedsPython  # possessive
    if token[0] == "[":
        body = token[1:-1]
        return "[" + "".join(map(_in_class, _ESCAPE_OR_CHARACTER.findall(body))) + "]"
    if token[0] == "\\" and token[1].lower() in _CLASSES:
        return f"[{'^' * token[1].isupper()}{_CLASSES[token[1].lower()]}]"
    if token in (r"\A", r"\Z"):
        return token.replace("Z", "z")
    return _in_class(token) if token[0] == "\\" else token


def _in_class(token: str) -> str:
    if token[0] != "\\":
        return r"\[" if token == "[" else token
    if token[1] in _CLASSES:
        return _CLASSES[token[1]]
    if token[1].isalnum() and token[1] not in "afnrtvx":
        raise _NeedsPython  # word boundaries, back-references and the like
    return token


def _ends_the_match(rest: list[str]) -> bool:
    """Whether nothing more has to match after a `$`, given the tokens that follow it."""
    depth, in_other_branch = 0, False
    for token in rest:
        if token == ")" and depth == 0:
            in_other_branch = False
        elif token == "|" and depth == 0:
            in_other_branch = True
        elif not in_other_branch:
            return False
        else:
            depth += token.startswith("(") - (token == ")")
    return True
