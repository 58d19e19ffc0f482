"""A user's T-SQL query as a subquery, in which SQL Server allows neither WITH nor a bare ORDER BY."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

_TOKEN = re.compile(r"--[^\n]*|/\*|'(?:[^']|'')*'|\"(?:[^\"]|\"\")*\"|\[(?:[^\]]|\]\])*\]|[\w@#$]+|\S")
_COMMENT_EDGE = re.compile(r"/\*|\*/")


def subquery(query: str, columns: Sequence[sa.ColumnClause[Any]]) -> sa.Subquery:
    """Common table expressions move to the start of whichever statement selects from the result."""
    tokens = [token for token in _outer_tokens(query) if token[0] != ";"]
    words = [token[0].upper() for token in tokens]
    expressions, start = [], 0
    # Each is `name [(columns)] AS (body)`, after WITH or a comma.
    while words[start : start + 1] == ["," if start else "WITH"] and "AS" in words[start:]:
        at = words.index("AS", start)
        if words[at + 1 : at + 3] != ["(", ")"]:
            break
        head = query[tokens[start + 1].start() : tokens[at - 1].end()].replace(r"\:", ":")
        body = query[tokens[at + 1].end() : tokens[at + 2].start()]
        expressions.append(sa.text(body).columns().cte(sa.quoted_name(head, quote=False)))
        start = at + 3
    body = query[tokens[start].start() :] if start < len(tokens) else query
    is_only_ordered = "ORDER" in words[start:] and not {"TOP", "OFFSET", "FOR"} & set(words[start:])
    text = sa.text(f"{body}\n{'OFFSET 0 ROWS' if is_only_ordered else ''}")
    return text.columns(*columns).add_cte(*expressions).subquery("q")


def _outer_tokens(query: str) -> Iterator[re.Match[str]]:
    """The tokens that are in no comment and no parentheses, with the outermost parentheses themselves."""
    position = depth = 0
    while token := _TOKEN.search(query, position):
        position = _comment_end(query, token.start()) if token[0] == "/*" else token.end()
        depth -= token[0] == ")"
        if depth == 0 and not token[0].startswith(("--", "/*")):
            yield token
        depth += token[0] == "("


def _comment_end(query: str, start: int) -> int:
    """T-SQL's comments nest."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(query, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(query)
