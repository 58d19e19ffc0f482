"""Give a regex Python's meaning. DuckDB's RE2 runs it where a translation is exact, in linear time.

The rest goes to the `regex` library, which unlike `re` can be stopped when it backtracks without end.
"""

from __future__ import annotations

import re
import time

import duckdb

from sql_source.checks.rules.fields import show
from sql_source.checks.rules.table import Table
from sql_source.core.duck import literal
from sql_source.core.errors import ConfigError

# RE2's own \d, \w and \s know only ASCII.
_CLASSES = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\t-\r\x1c-\x1f\x85\p{Z}"}
_TOKEN = re.compile(
    r"""(?sx) \\. | \[\^?\]?(?:\\.|[^\]\\])*\] | \(\?(?::|P<\w+>)? | (?:[*+?]|\{\d*,?\d*\})[+]? | . """
)
_ESCAPE_OR_CHARACTER = re.compile(r"(?s)\\.|.")
_FLAGS = re.compile(r"\(\?[ims]+\)")
_WORD = f"[{_CLASSES['w']}]"
_BOUNDARIES = {
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD})(?!\\A\\Z))",
}
_COUNT = re.compile(r"\{(\d+|\d*,\d*)\}\+?")
_LARGEST = 200_000  # parts, once the library has written out each counted repeat

# A regex may fall this far behind a pace that is hundreds of times slower than an ordinary one's.
PATIENCE = 2.0  # seconds
_SECONDS_A_VALUE = 0.0002
_SECONDS_A_CHARACTER = 0.000_002


class Search:
    """Tells whether `re.search` finds a regex in a text, and raises ConfigError if that takes too long.

    The time is counted over all texts, so that many slow ones cannot stall a load either.
    """

    def __init__(self, pattern: re.Pattern[str]) -> None:
        import regex  # type: ignore[import-untyped]

        self._shown, self._seconds_left = show(pattern.pattern), PATIENCE
        if _unrolled_size(pattern.pattern) > _LARGEST:
            raise ConfigError(
                f"The regex {self._shown} repeats over {_LARGEST:,} parts. Check a length instead."
            )
        try:
            flags = pattern.flags & (re.I | re.M | re.S)  # Python 3.10 takes them from anywhere in the regex
            self._search = regex.compile(_to_regex_library(pattern), regex.VERSION0 | flags).search
        except (regex.error, RecursionError) as error:
            raise ConfigError(f"The regex {self._shown} cannot be run: {error}.") from None

    def __call__(self, text: str) -> bool:
        earned = _SECONDS_A_VALUE + _SECONDS_A_CHARACTER * len(text)
        self._seconds_left = min(self._seconds_left, PATIENCE) + earned
        # The library's clock also counts other threads, so its time-out alone proves nothing.
        while self._seconds_left > 0:
            start = time.thread_time()
            try:
                return self._search(text, concurrent=False, timeout=self._seconds_left) is not None
            except TimeoutError:
                continue
            finally:
                self._seconds_left -= time.thread_time() - start
        raise ConfigError(
            f"The regex {self._shown} took over {PATIENCE:g} s, and was stopped. "
            "Rewrite it so that no repeated part can match the same text in several ways, as (a+)+ does."
        )


class NeedsPython(Exception):
    """The regex uses something that RE2 lacks, or reads in another way."""


def compiled(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except (re.error, OverflowError) as error:
        raise ConfigError(f"{regex!r} is not a valid regex: {error}.") from None
    except RecursionError:
        raise ConfigError(f"The regex {show(regex)} has too many nested groups. Simplify it.") from None


def matches(table: Table, column: str, pattern: re.Pattern[str]) -> str:
    """SQL that is true where `pattern.search` finds a match."""
    text = table[column].text

    def in_re2(for_ascii: bool) -> str | None:
        try:
            translated = literal(to_re2(pattern.pattern, for_ascii))
            table.fetch(f"SELECT regexp_matches('', {translated})")  # RE2 also has limits on size
        except (NeedsPython, duckdb.InvalidInputException):
            return None
        return f"regexp_matches({text}, {translated})"

    if always := in_re2(for_ascii=False):
        return always
    often = in_re2(for_ascii=True)
    sure = f"CASE WHEN strlen({text}) = length({text}) THEN {often} END" if often else "NULL"
    return table.ask_python(table[column], Search(pattern), sure)


def like(text: str, pattern: str, escape: str | None) -> str:
    """SQL for `text LIKE pattern`. DuckDB's LIKE backtracks at each `%` if there is a `_` or an escape."""
    tokens = re.findall(f"(?s){re.escape(escape)}.|." if escape else "(?s).", pattern)
    if tokens[:-1].count("%") > 1 and (escape or "_" in tokens) and tokens[-1] != escape:
        parts = ({"%": ".*", "_": "."}.get(token) or rf"\x{{{ord(token[-1]):x}}}" for token in tokens)
        return f"regexp_full_match({text}, '(?s){''.join(parts)}')"
    return f"{text} LIKE {literal(pattern)}" + (f" ESCAPE {literal(escape)}" if escape else "")


def to_re2(regex: str, for_ascii: bool = False) -> str:
    """The regex in RE2's syntax. On ASCII text, RE2 also agrees on letter case and on word boundaries."""
    flags = found[0] if (found := _FLAGS.match(regex)) else ""
    if "i" in flags and not (for_ascii and regex.isascii() and r"\x" not in regex):
        raise NeedsPython
    tokens = _TOKEN.findall(regex.removeprefix(flags))

    def translated(place: int, token: str) -> str:
        if (token == "$" and "m" in flags) or (token == r"\b" and for_ascii):
            return token
        if token == "$" and _ends_the_match(tokens[place + 1 :]):
            return r"\n?\z"  # Python's $ also matches before a final line break
        return _translate(token)

    return flags + "".join(translated(place, token) for place, token in enumerate(tokens))


def _unrolled_size(regex: str) -> int:
    groups = [[0]]  # the size of each part of each open group
    for token in _TOKEN.findall(regex):
        if token[0] == "(":
            groups.append([0])
        elif token == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif least := re.match(r"\{(\d+)", token):
            groups[-1][-1] *= max(1, int(least[1]))
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))


def _to_regex_library(pattern: re.Pattern[str]) -> str:
    """The library has other classes of letters and spaces than `re`, and gives `[:` and `{` more meanings."""
    is_unicode = not re.search(r"\(\?[a-z]*a[a-z]*[-:)]", pattern.pattern)

    def in_class(token: str) -> str:
        if is_unicode and token in (r"\w", r"\s"):
            return _CLASSES[token[1]]
        return r"\[" if token == "[" else token

    def translated(found: re.Match[str]) -> str:
        token = found[0]
        if token[0] == "[" and len(token) > 1:
            parts = _ESCAPE_OR_CHARACTER.findall(token[1:-1])
            opposites = [part for part in parts if part in (r"\W", r"\S") and is_unicode]
            if not opposites:
                return f"[{''.join(map(in_class, parts))}]"
            is_negated = parts[0] == "^"
            # A class that is always false keeps the place of \W and \S.
            rest = "".join(r"\P{Any}" if part in opposites else in_class(part) for part in parts[is_negated:])
            member = "|".join([f"[{rest}]", *map(_translate, opposites)])
            return f"(?:(?!{member})(?s:.))" if is_negated else f"(?:{member})"
        if is_unicode and token in (r"\w", r"\W", r"\s", r"\S"):
            return _translate(token)
        if token[0] == "{" and not _COUNT.fullmatch(token):
            return "\\" + token
        return _BOUNDARIES.get(token, token) if is_unicode else token

    # A named character and a comment are passed over whole.
    whole = r"\\N\{[^}]*\}|\(\?\#[^)]*\)" + (r"|\#[^\n]*" if pattern.flags & re.VERBOSE else "")
    return re.sub(_TOKEN.pattern.replace("(?sx)", f"(?sx){whole}|"), translated, pattern.pattern)


def _translate(token: str) -> str:
    if token == "$":
        raise NeedsPython
    if token == "(?" or (token.startswith(("{,", "{0", "{}")) and not token.startswith("{0,")):
        raise NeedsPython  # flags and look-around; counts that RE2 takes for text
    if token[0] in "*+?{" and token[1:].endswith("+"):
        raise NeedsPython  # possessive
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
        raise NeedsPython  # word boundaries, back-references and the like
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
