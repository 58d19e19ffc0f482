"""Turn a user's predicate into SQL. It is SQL already, or in one of Great Expectations' three notations."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from sql_source.checks.rules.fields import Field
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema

Condition = Callable[[TableSchema], str]

_SQL_WORD = re.compile(r"""'(?:[^']|'')*'|"((?:[^"]|"")+)"|\b([^\W\d]\w*)\b(?!\s*\()""")
_PANDAS_SIGN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]+)`|[&|]""")
_MIRROR = str.maketrans("<>", "><")
_NULL_TESTS = {"notnull": "!=", "notna": "!=", "isnull": "==", "isna": "=="}
_OPERATORS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "IN",
    ast.NotIn: "NOT_IN",
}


def with_loaded_names(sql: str, schema: TableSchema) -> str:
    """Let SQL call a column by the source's name for it."""
    renamed = {c.source_name: c.name for c in schema.columns if c.source_name.lower() not in ("", c.name)}

    def rename(word: re.Match[str]) -> str:
        name = (word[1] or word[2] or "").replace('""', '"')
        return quote(renamed[name]) if name in renamed else word[0]

    return _SQL_WORD.sub(rename, sql) if renamed else sql


def parse_condition(condition: Any, parser: str | None = None) -> Condition:
    """Check a condition's form now, and return what writes its SQL once the columns are known."""
    if isinstance(condition, dict) and condition.get("type") == "pass_through":
        condition = condition["pass_through_filter"]
    if not condition:
        return lambda schema: "true"
    try:
        if isinstance(condition, dict):
            return _from_tree(condition)
        if parser == "pandas" or re.match(r"[\s(]*col\(", condition):
            return _from_python(ast.parse(_PANDAS_SIGN.sub(_as_python, condition).strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"Cannot read the row_condition {condition!r}. Write it as a SQL predicate."
        ) from None
    # The line break ends a trailing comment.
    return lambda schema: f"({with_loaded_names(condition, schema)}{chr(10) * ('--' in condition)})"


def _from_tree(node: dict[str, Any]) -> Condition:
    if node["type"] in ("and", "or"):
        return _joined(node["type"], [_from_tree(part) for part in node["conditions"]])
    if node["type"] == "nullity":
        return _comparison(node["column"]["name"], "==" if node["is_null"] else "!=", None)
    return _comparison(node["column"]["name"], node["operator"], node["parameter"])


def _as_python(sign: re.Match[str]) -> str:
    return f"col({sign[1]!r})" if sign[1] else {"&": " and ", "|": " or "}.get(sign[0], sign[0])


def _from_python(node: ast.expr) -> Condition:
    match node:
        case ast.BoolOp(op, parts):
            return _joined("and" if isinstance(op, ast.And) else "or", [_from_python(p) for p in parts])
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            inner = _from_python(operand)
            return lambda schema: f"({inner(schema)} IS NOT TRUE)"
        case ast.Compare(left, [op], [right]):
            match right:
                case ast.Call(ast.Name("date"), [text]):
                    right = text
            return _comparison(_column(left), _OPERATORS[type(op)], ast.literal_eval(right))
        case ast.Compare(low, [first, second], [column, high]):
            lower = _comparison(
                _column(column), _OPERATORS[type(first)].translate(_MIRROR), ast.literal_eval(low)
            )
            return _joined("and", [lower, _from_python(ast.Compare(column, [second], [high]))])
        case ast.Call(ast.Attribute(column, "isin"), [values]):
            return _comparison(_column(column), "IN", ast.literal_eval(values))
        case ast.Call(ast.Attribute(column, method), []):
            return _comparison(_column(column), _NULL_TESTS[method.lower()], None)
    return _comparison(_column(node), "==", True)


def _column(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("col"), [ast.Constant(str(name))]):
            return name
    raise ValueError("not a column")


def _joined(word: str, parts: list[Condition]) -> Condition:
    return lambda schema: "(" + f" {word} ".join(part(schema) for part in parts) + ")"


def _comparison(name: str, op: str, value: Any) -> Condition:
    if op not in _OPERATORS.values():
        raise ValueError("not an operator")

    def sql(schema: TableSchema) -> str:
        column = Field.of(schema.column(name))
        if op in ("<", "<=", ">", ">="):
            return f"({column.compare(op, value)})"
        values = (
            value if isinstance(value, list | tuple | set) else [value]
        )  # pandas reads `== [1, 2]` as `in`
        found = f"{column} IS NULL" if value is None else column.is_in(values)
        return f"(({found}) IS {'TRUE' if op in ('==', 'IN') else 'NOT TRUE'})"

    return sql
