"""Expectations of the text in one column. Lengths and patterns read other types as their text."""

from __future__ import annotations

import datetime as dt
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from sql_source.checks.declare import Options, Unpack, expectation, one_of
from sql_source.checks.expectations.ranges import number_range
from sql_source.checks.rules import Rows, json_schemas
from sql_source.checks.rules.fields import Bounds, Field
from sql_source.checks.rules.predicates import LengthInRange
from sql_source.checks.rules.regexes import compiled, like, matches
from sql_source.checks.rules.table import Table
from sql_source.checks.rules.times import ISO_TIME, parse
from sql_source.core.duck import literal
from sql_source.core.errors import ConfigError
from sql_source.core.quiet import ignoring_warnings

MatchOn = Literal["any", "all"]


class TextExpectations:
    """Text"""

    @number_range
    def expect_column_value_lengths_to_be_between(self, column: str, bounds: Bounds) -> Rows:
        """Each value's length, in characters, lies within the bounds."""
        return _length(column, bounds)

    @expectation
    def expect_column_value_lengths_to_equal(self, column: str, value: int, **_: Unpack[Options]) -> Rows:
        """Each value is exactly `value` characters long."""
        return _length(column, Bounds(value, value))

    @expectation
    def expect_column_values_to_match_regex(self, column: str, regex: str, **_: Unpack[Options]) -> Rows:
        """Python's `re.search` finds the regex in each value."""
        return _regexes(column, [regex], "any")

    @expectation
    def expect_column_values_to_not_match_regex(self, column: str, regex: str, **_: Unpack[Options]) -> Rows:
        """Python's `re.search` finds the regex in no value."""
        return _regexes(column, [regex], "none")

    @expectation
    def expect_column_values_to_match_regex_list(
        self, column: str, regex_list: Sequence[str], match_on: MatchOn = "any", **_: Unpack[Options]
    ) -> Rows:
        """Each value matches any of the regexes, or all of them with `match_on="all"`."""
        one_of("match_on", match_on, ("any", "all"))
        return _regexes(column, regex_list, match_on)

    @expectation
    def expect_column_values_to_not_match_regex_list(
        self, column: str, regex_list: Sequence[str], **_: Unpack[Options]
    ) -> Rows:
        """No value matches any of the regexes."""
        return _regexes(column, regex_list, "none")

    @expectation
    def expect_column_values_to_match_like_pattern(
        self, column: str, like_pattern: str, escape: str | None = None, **_: Unpack[Options]
    ) -> Rows:
        """Each value matches a SQL LIKE pattern, in the same letter case. `escape` makes `%` or `_` plain."""
        return _likes(column, [like_pattern], "any", escape)

    @expectation
    def expect_column_values_to_not_match_like_pattern(
        self, column: str, like_pattern: str, escape: str | None = None, **_: Unpack[Options]
    ) -> Rows:
        """No value matches a SQL LIKE pattern."""
        return _likes(column, [like_pattern], "none", escape)

    @expectation
    def expect_column_values_to_match_like_pattern_list(
        self,
        column: str,
        like_pattern_list: Sequence[str],
        match_on: MatchOn = "any",
        escape: str | None = None,
        **_: Unpack[Options],
    ) -> Rows:
        """Each value matches any of the LIKE patterns, or all of them with `match_on="all"`."""
        one_of("match_on", match_on, ("any", "all"))
        return _likes(column, like_pattern_list, match_on, escape)

    @expectation
    def expect_column_values_to_not_match_like_pattern_list(
        self, column: str, like_pattern_list: Sequence[str], escape: str | None = None, **_: Unpack[Options]
    ) -> Rows:
        """No value matches any of the LIKE patterns."""
        return _likes(column, like_pattern_list, "none", escape)

    @expectation
    def expect_column_values_to_match_strftime_format(
        self, column: str, strftime_format: str, **_: Unpack[Options]
    ) -> Rows:
        """Python's `datetime.strptime` reads each text with this format."""
        try:
            example = dt.datetime(2001, 2, 3, tzinfo=dt.timezone.utc).strftime(strftime_format)
            dt.datetime.strptime(example, strftime_format)
        except (ValueError, re.error) as error:
            raise ConfigError(
                f"{strftime_format!r} is not a format that can be read back: {error}."
            ) from None

        def good(t: Table) -> str:
            sure = _fits_format(_text(t[column]), strftime_format)
            return t.ask_python(
                t[column], _reads(lambda text: dt.datetime.strptime(text, strftime_format)), sure
            )

        return Rows(f"{column} must be a time in the format {strftime_format!r}", [column], good)

    @expectation
    def expect_column_values_to_be_dateutil_parseable(self, column: str, **_: Unpack[Options]) -> Rows:
        """`dateutil` reads each text as a date or a time."""

        def good(t: Table) -> str:
            text = _text(t[column])
            is_iso = (
                f"regexp_full_match({text}, '{ISO_TIME}') AND TRY_CAST(left({text}, 10) AS DATE) IS NOT NULL"
            )
            with ignoring_warnings():  # about time zones that it does not know
                return t.ask_python(
                    _with_fixed_time(t[column]), _reads(parse), f"CASE WHEN {is_iso} THEN true END"
                )

        return Rows(f"{column} must be readable as a date or a time", [column], good)

    @expectation
    def expect_column_values_to_be_json_parseable(self, column: str, **_: Unpack[Options]) -> Rows:
        """Python's `json.loads` reads each text."""

        def good(t: Table) -> str:
            if t[column].kind != "text":
                return "false"
            # DuckDB and Python disagree only on trailing commas, NaN, infinity and halves of surrogate pairs.
            disputed = literal(r",\s*[\]}]|(?i)(^|[\[:,])\s*-?(nan|inf)|\\ud")
            text = t[column].text
            sure = f"CASE WHEN NOT regexp_matches({text}, {disputed}) THEN json_valid({text}) END"
            return t.ask_python(t[column], _reads(json.loads), sure)

        return Rows(f"{column} must be valid JSON", [column], good)

    @expectation
    def expect_column_values_to_match_json_schema(
        self, column: str, json_schema: dict[str, Any], **_: Unpack[Options]
    ) -> Rows:
        """Each value is JSON that meets a JSON Schema. It needs `jsonschema`, and never fetches a `$ref`."""
        test = json_schemas.meets(json_schema)

        def good(t: Table) -> str:
            field = t[column]
            return t.ask_python(
                field if field.kind == "text" else Field(column, f"to_json({field})", "JSON"), test
            )

        return Rows(f"{column} must meet its JSON Schema", [column], good)


def _length(column: str, bounds: Bounds) -> Rows:
    if not bounds.ends:
        raise ConfigError("give min_value, max_value or both.")
    return Rows.of(f"The length of {column} must be {bounds}", column, LengthInRange(bounds))


def _regexes(column: str, regexes: Sequence[str], match_on: str) -> Rows:
    patterns = {regex: compiled(regex) for regex in regexes}
    return _patterns(column, "regex", regexes, match_on, lambda t, regex: matches(t, column, patterns[regex]))


def _likes(column: str, patterns: Sequence[str], match_on: str, escape: str | None) -> Rows:
    if escape is not None and len(escape) != 1:
        raise ConfigError(f"escape must be one character, not {escape!r}.")
    return _patterns(column, "pattern", patterns, match_on, lambda t, p: like(t[column].text, p, escape))


def _patterns(
    column: str, noun: str, patterns: Sequence[str], match_on: str, test: Callable[[Table, str], str]
) -> Rows:
    if not patterns:
        raise ConfigError(f"give at least one {noun}.")

    def good(t: Table) -> str:
        tests = (" AND " if match_on == "all" else " OR ").join(test(t, pattern) for pattern in patterns)
        return f"NOT ({tests})" if match_on == "none" else tests

    listed = ", ".join(f"'{pattern}'" for pattern in patterns)
    which = f"the {noun}" if len(patterns) == 1 else "all of" if match_on == "all" else "any of"
    sentence = f"{column} must {'not ' * (match_on == 'none')}match {which} {listed}"
    return Rows(sentence, [column], good, costly=noun == "regex")


def _text(field: Field) -> str:
    if field.kind not in ("text", "null"):
        raise ConfigError(f"{field.name} holds {field.type}, and this check needs text.")
    return field.text


def _with_fixed_time(field: Field) -> Field:
    """The text with a valid time of day set to 1:00. `dateutil` accepts both or neither, and more repeat."""
    rest, zone = r"[0-5]\d(?::[0-5]\d(?:\.\d{1,9})?)?", r"Z| UTC| GMT| ?[+-]\d\d:?\d\d|"
    # An hour past 12 goes with neither AM nor PM.
    clock = rf"( |\dT)(?:(?:0?\d|1[0-2]):{rest}( [AP]M)|(?:[01]?\d|2[0-3]):{rest})({zone})$"
    return Field(field.name, rf"regexp_replace({field.text}, '{clock}', '\11:00\2\3')", "VARCHAR")


def _fits_format(text: str, form: str) -> str:
    """SQL that is true or false where DuckDB is sure to agree with Python's `strptime`, and else NULL."""
    if not re.fullmatch(r"(%[YmdHMSf]|[^%])+", form):
        return "NULL"
    time = f"try_strptime({text}, {literal(form)})"
    unchanged = f"{time} BETWEEN '1000-01-01' AND '9999-12-31' AND strftime({time}, {literal(form)}) = {text}"
    # Python takes nothing without this outline: digits for each number, and a character for each other one.
    outline = "".join(
        r" ?\pN{1,6}" if number else r"\PN+" if space else r"[\s\S]"
        for number, space in re.findall(r"(%.)|(\s+)|.", form)
    )
    return f"CASE WHEN {unchanged} THEN true WHEN NOT regexp_full_match({text}, '{outline}') THEN false END"


def _reads(parse: Callable[[str], object]) -> Callable[[str], bool]:
    def reads(text: str) -> bool:
        try:
            parse(text)
        except (ValueError, ArithmeticError, RecursionError):
            return False
        return True

    return reads
