"""Edit the CREATE statements that SQLite and DuckDB keep, where ALTER TABLE cannot make a change."""

from __future__ import annotations

import re

from sql_source.core.errors import DestinationError

_TOKEN = re.compile(
    r"""\s+|--[^\n]*|/\*.*?\*/|'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]|[\w$]+|.""", re.DOTALL
)


def retyped(statement: str, column: str, old: str, new: str) -> str:
    """A CREATE TABLE statement in which one column has a new type, and all else is as it was."""
    depth, is_name = 0, False
    for token in _TOKEN.finditer(statement):
        text = token[0]
        if text.isspace() or text.startswith(("--", "/*")):
            continue
        if is_name and _unquoted(text).lower() == column.lower():
            rest = statement[token.end() :].lstrip()
            if rest.lower().startswith(old.lower()):
                return f"{statement[: token.end()]} {new} {rest[len(old) :]}"
        depth += (text == "(") - (text == ")")
        is_name = depth == 1 and text in ("(", ",")
    raise DestinationError(f"the definition of {column} could not be read")


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[-1] * 2, name[-1]) if name[0] in "\"'`[" else name
