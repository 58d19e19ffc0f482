"""Turn a user's predicate into SQL. It is SQL already, or in one of Great Expectations' three notations."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from sql_source.checks.limits import LONGEST_SQL, MOST_LEVELS, too_deep
from sql_source.checks.rules.fields import Field, show
from sql_source.checks.rules.gx_conditions import Untranslatable, from_json, from_python, python_tree
from sql_source.core.duck import literal, quote
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema

Condition = Callable[[TableSchema], str]

_SQL_WORD = re.compile(r"""'(?:[^']|'')*'|"((?:[^"]|"")+)"|\b([^\W\d]\w*)\b(?!\s*\()""")
_TEXT = r"'(?:[^']|'')*'"
# A name that stands for a column, and the texts that it is compared with.
_COLUMN_USE = re.compile(
    rf"""(?ix) {_TEXT} | --.* | (?: \. | :: | \b(?:AS|EXTRACT\s*\() ) \s* (?: \w+ | "[^"]*" )
    | (?: "(?P<quoted>(?:[^"]|"")+)" | \b(?P<bare>[^\W\d]\w*)\b(?!\s*[('])  )
      (?P<texts> \s* (?: [=<>!]+ | (?:NOT\s+)?IN\s*\( ) \s* {_TEXT} (?!\s*\|\|)
        (?:\s*,\s*{_TEXT}(?=\s*[,)]))* )?"""
)
_BRACKET = re.compile(rf"""{_TEXT}|"[^"]*"|--.*|([(\[{{])|([)\]}}])""")
_SPARK_QUOTES = re.compile(rf"""{_TEXT}|"([^"]*)"|`([^`]*)`""")


def with_loaded_names(sql: str, schema: TableSchema) -> str:
    """Let SQL call a column by the source's name for it."""
    renamed = {c.source_name: c.name for c in schema.columns if c.source_name.lower() not in ("", c.name)}

    def rename(word: re.Match[str]) -> str:
        name = (word[1] or word[2] or "").replace('""', '"')
        return quote(renamed[name]) if name in renamed else word[0]

    return _SQL_WORD.sub(rename, sql) if renamed else sql


def refuse_excess_sql(what: str, sql: str) -> None:
    """Raise ConfigError for SQL that is too long or too deeply nested to be parsed in good time."""
    if len(sql) > LONGEST_SQL:
        raise ConfigError(
            f"{what} has over {LONGEST_SQL:,} characters. Keep long lists of values in a table."
        )
    steps = (bool(opens) - bool(closes) for opens, closes in _BRACKET.findall(sql))
    if max(itertools.accumulate(steps), default=0) > MOST_LEVELS:
        raise too_deep(what)


def _without_padding(predicate: str, columns: Iterable[Column]) -> str:
    """Let a predicate compare char(n) columns as the source does."""
    padded = {column.name.lower(): Field.of(column) for column in columns if column.is_padded}

    def trim(use: re.Match[str]) -> str:
        field = padded.get((use["quoted"] or use["bare"] or "").replace('""', '"').lower())
        texts = re.sub(_TEXT, lambda text: text[0][:-1].rstrip(" ") + "'", use["texts"] or "")
        return f"{field}{texts}" if field else use[0]

    return _COLUMN_USE.sub(trim, predicate) if padded else predicate


def parse_condition(condition: Any, parser: str | None = None) -> Condition:
    """Check a condition's form now, and return what writes its SQL once the columns are known."""
    if isinstance(condition, dict) and condition.get("type") == "pass_through":
        condition = condition.get("pass_through_filter")
        parser = parser or _guess_parser(str(condition))
    if not condition:
        return lambda schema: "true"
    if isinstance(condition, str):
        refuse_excess_sql("The condition", condition)
        if parser != "pandas" and not re.match(r"[\s(~]*col\(", condition):
            return _from_sql(_SPARK_QUOTES.sub(_requoted, condition) if parser == "spark" else condition)
    try:
        test = from_python(python_tree(condition)) if isinstance(condition, str) else from_json(condition)
    except ConfigError:
        raise
    except (RecursionError, MemoryError):  # Python's parser raises either when it runs out of stack
        raise too_deep("The condition") from None
    except (SyntaxError, ValueError, KeyError, TypeError) as error:
        reason = f": {error}" if isinstance(error, Untranslatable) else ""
        raise ConfigError(
            f"Cannot read the row_condition {show(condition)}{reason}. Write it as a SQL predicate."
        ) from None
    return lambda schema: test(schema).sql


def _from_sql(sql: str) -> Condition:
    end = "\n)" if "--" in sql else ")"  # the line break ends a trailing comment
    return lambda schema: f"({_without_padding(with_loaded_names(sql, schema), schema.columns)}{end}"


def _guess_parser(condition: str) -> str:
    """Great Expectations saves pandas' and Spark's conditions alike, without their parser."""
    refuse_excess_sql("The condition", condition)
    try:
        from_python(python_tree(condition))
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        return "spark"
    return "pandas"


def _requoted(quoted: re.Match[str]) -> str:
    """Spark's SQL has texts in double quotes too, and names in backticks."""
    if quoted[1] is not None:
        return literal(quoted[1])
    return quote(quoted[2]) if quoted[2] else quoted[0]
