"""Translate Great Expectations' row conditions into SQL: a pandas query, `col("x") > 1`, or a JSON tree.

As in pandas, a test is never NULL: on a missing value `!=` and `not in` are true, and every other is false.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sql_source.checks.limits import LONGEST_SQL, refuse_excess
from sql_source.checks.rules.fields import NUMBERS, Field, show
from sql_source.checks.rules.regexes import NeedsPython, compiled, to_re2
from sql_source.core.duck import literal
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema

# A column, or a value computed from columns. Its SQL can be written once the columns' types are known.
Term = Callable[[TableSchema], Field]

_PANDAS_SIGN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]+)`|[&|]""")
_MIRROR = str.maketrans("<>", "><")
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "IN",
    ast.NotIn: "NOT_IN",
}
_COMPARING_METHODS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "isin": "IN"}
_NULL_TESTS = {"notnull": "!=", "notna": "!=", "isnull": "==", "isna": "=="}
_BETWEEN = {"both": (">=", "<="), "neither": (">", "<"), "left": (">=", "<"), "right": (">", "<=")}
# Python's remainder takes the sign of the divisor, and SQL's that of the dividend.
_REMAINDER = "CASE WHEN sign({a} % {b}) = -sign({b}) THEN {a} % {b} + {b} ELSE {a} % {b} END"
_ARITHMETIC = {
    ast.Add: "{a} + {b}",
    ast.Sub: "{a} - {b}",
    ast.Mult: "{a} * {b}",
    ast.Div: "{a} / {b}",
    ast.FloorDiv: f"round(({{a}} - {_REMAINDER}) // {{b}})",
    ast.Mod: _REMAINDER,
    ast.Pow: "pow({a}, {b})",
}
_TEXT_FUNCTIONS = {
    "len": ("length({})", "BIGINT"),
    "lower": ("lower({})", "VARCHAR"),
    "upper": ("upper({})", "VARCHAR"),
    "strip": (r"regexp_replace({}, '^[\s\pZ]+|[\s\pZ]+$', '', 'g')", "VARCHAR"),
    "lstrip": (r"regexp_replace({}, '^[\s\pZ]+', '')", "VARCHAR"),
    "rstrip": (r"regexp_replace({}, '[\s\pZ]+$', '')", "VARCHAR"),
    "isdigit": (r"(regexp_full_match({}, '\p{{Nd}}+') IS TRUE)", "BOOLEAN"),
    "isnumeric": (r"(regexp_full_match({}, '\pN+') IS TRUE)", "BOOLEAN"),
    "isalpha": (r"(regexp_full_match({}, '\pL+') IS TRUE)", "BOOLEAN"),
}
_DATE_PARTS = {
    **{part: f"{part}({{}})" for part in ("year", "quarter", "month", "day", "hour", "minute", "second")},
    **dict.fromkeys(("dayofweek", "day_of_week", "weekday"), "(isodow({}) - 1)"),
    **dict.fromkeys(("dayofyear", "day_of_year"), "dayofyear({})"),
}


class Untranslatable(ValueError):
    """A part of a condition that has no translation."""


@dataclass(frozen=True)
class _Constant:
    """A term whose value is known, so that a column can be compared with it exactly."""

    value: Any

    def __call__(self, schema: TableSchema) -> Field:
        type_ = {bool: "BOOLEAN", int: "HUGEINT", float: "DOUBLE", str: "VARCHAR"}.get(type(self.value))
        if not type_:
            raise ConfigError(f"{show(self.value)} can only be compared with a column.")
        return Field(show(self.value), f"({literal(self.value)})::{type_}", type_)


def python_tree(condition: str) -> ast.expr:
    """Parse a pandas query, in which `&` and `|` bind as loosely as `and` and `or`."""

    def as_python(sign: re.Match[str]) -> str:
        return f"col({sign[1]!r})" if sign[1] else {"&": " and ", "|": " or "}.get(sign[0], sign[0])

    tree = ast.parse(f"({_PANDAS_SIGN.sub(as_python, condition)}\n)", mode="eval").body
    refuse_excess("The condition", tree, lambda node: list(ast.iter_child_nodes(node)))
    return tree


def from_python(node: ast.expr) -> Term:
    """A test. Any other term must equal True."""
    term = _term(node)
    is_test = isinstance(node, ast.BoolOp | ast.Compare)
    return term if is_test else _comparison(term, "==", _Constant(True))


def from_json(node: dict[str, Any]) -> Term:
    if node["type"] in ("and", "or"):
        return _joined(node["type"], [from_json(part) for part in node["conditions"]])
    column = _column(node["column"]["name"])
    if node["type"] == "nullity":
        return _comparison(column, "==" if node["is_null"] else "!=", _Constant(None))
    if node["type"] == "column_comparison":  # it leaves out missing values, even under `!=`
        other = _column(node["other_column"]["name"])
        present = [_comparison(each, "!=", _Constant(None)) for each in (column, other)]
        return _joined("and", [*present, _comparison(column, node["operator"], other)])
    return _comparison(column, node["operator"], _Constant(node["parameter"]))


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("col"), [ast.Constant(str(name))]):
            return _column(name)
        case ast.Constant() | ast.List() | ast.Tuple() | ast.Set() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return _Constant(ast.literal_eval(node))
        case ast.Call(ast.Name("date"), [ast.Constant(text)]):
            return _Constant(text)
        case ast.BoolOp(op, parts):
            return _joined("and" if isinstance(op, ast.And) else "or", list(map(from_python, parts)))
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            return _computed(from_python(operand), lambda test: f"(NOT {test})", "BOOLEAN")
        case ast.Compare(first, ops, rest):
            pairs = zip(itertools.pairwise(map(_term, [first, *rest])), ops, strict=True)
            return _joined("and", [_comparison(a, _COMPARISONS[type(op)], b) for (a, b), op in pairs])
        case ast.UnaryOp(ast.USub(), operand):
            return _arithmetic(_Constant(0), ast.Sub, _term(operand))
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _arithmetic(_term(left), type(op), _term(right))
        case ast.Call(ast.Name("abs"), [operand]) | ast.Call(ast.Attribute(operand, "abs"), []):
            return _computed(_term(operand), lambda field: f"abs({field.number})")
        case ast.Attribute(ast.Attribute(operand, "dt"), part) if part in _DATE_PARTS:
            return _computed(_term(operand), _DATE_PARTS[part].format, "BIGINT")
        case ast.Call(ast.Attribute(ast.Attribute(operand, "str"), method), given, named):
            options = {str(each.arg): ast.literal_eval(each.value) for each in named}
            if found := _text_method(_term(operand), method, list(map(ast.literal_eval, given)), options):
                return found
        case ast.Call(ast.Attribute(operand, method), given, named):
            terms = {str(each.arg): _term(each.value) for each in named}
            if found := _method(_term(operand), method, list(map(_term, given)), terms):
                return found
    raise Untranslatable(f"{ast.unparse(node)} is not supported")


def _column(name: str) -> Term:
    return lambda schema: Field.of(schema.column(name))


def _computed(term: Term, write: Callable[[Field], str], type_: str = "") -> Term:
    """A function of one term. By default it keeps the type."""

    def field(schema: TableSchema) -> Field:
        operand = term(schema)
        return _field(operand.name, write(operand), type_ or operand.type)

    return field


def _field(name: str, sql: str, type_: str) -> Field:
    if len(sql) > LONGEST_SQL:  # some operators repeat their operands, so nesting multiplies the length
        raise ConfigError("The condition is too complex. Write it as a SQL predicate.")
    return Field(name, sql, type_)


def _joined(word: str, tests: Sequence[Term]) -> Term:
    return lambda schema: _field(word, f"({f' {word} '.join(t(schema).sql for t in tests)})", "BOOLEAN")


def _comparison(left: Term, op: str, right: Term) -> Term:
    if op not in _COMPARISONS.values():
        raise Untranslatable(f"{op} is not an operator")
    if isinstance(left, _Constant) and not isinstance(right, _Constant):
        left, op, right = right, op.translate(_MIRROR), left
    if op.endswith("IN") and not isinstance(right, _Constant):
        raise Untranslatable("`in` needs a list of values")

    def field(schema: TableSchema) -> Field:
        column = left(schema)
        if isinstance(right, _Constant):
            found = _against_value(column, op, right.value)
        else:
            found = _against_column(column, op, right(schema))
        return _field(column.name, f"(({found}) IS {'NOT ' * (op in ('!=', 'NOT_IN'))}TRUE)", "BOOLEAN")

    return field


def _against_value(column: Field, op: str, value: Any) -> str:
    """SQL for the comparison, or for its opposite if that is `!=` or `not in`."""
    if op[0] in "<>":
        return column.compare(op, value)
    if value is None:
        return f"{column} IS NULL"
    return column.is_in(value if isinstance(value, list | tuple | set) else [value])  # `== [1, 2]` is `in`


def _against_column(left: Field, op: str, right: Field) -> str:
    if op[0] not in "<>":
        return f"{left} IS NOT NULL AND {left.same_as(right)}"
    if "null" in (left.kind, right.kind):
        return "NULL"
    if left.kind == right.kind:
        return f"{left.beside(right)} {op} {right.beside(left)}"
    return f"{left.number} {op} {right.number}"


def _arithmetic(left: Term, op: type[ast.operator], right: Term) -> Term:
    """Whole numbers are exact. Others are floats, as in pandas."""

    def field(schema: TableSchema) -> Field:
        a, b = left(schema), right(schema)
        name = f"The arithmetic on {a.name} and {b.name}"[:200]
        is_whole = op not in (ast.Div, ast.Pow) and not {a.kind, b.kind} & set(NUMBERS[1:])
        type_ = "HUGEINT" if is_whole else "DOUBLE"
        sql = _ARITHMETIC[op].format(a=f"({a.number})::{type_}", b=f"({b.number})::{type_}")
        return _field(name, f"({sql})" if is_whole else f"nullif({sql}, 'NaN'::DOUBLE)", type_)

    return field


def _method(term: Term, name: str, given: list[Term], named: dict[str, Term]) -> Term | None:
    """A method of a pandas Series, or None if it or its arguments are not supported."""
    if name == "between":
        named = dict(zip(("left", "right", "inclusive"), given, strict=False)) | named
        match named.pop("inclusive", _Constant("both")), sorted(named):
            case _Constant(inclusive), ["left", "right"] if inclusive in _BETWEEN:
                ends = zip(_BETWEEN[inclusive], (named["left"], named["right"]), strict=True)
                return _joined("and", [_comparison(term, op, end) for op, end in ends])
    match [*given, *named.values()]:
        case [] if name.lower() in _NULL_TESTS:
            return _comparison(term, _NULL_TESTS[name.lower()], _Constant(None))
        case [other] if name in _COMPARING_METHODS:
            return _comparison(term, _COMPARING_METHODS[name], other)
        case [_Constant(value)] if name == "fillna" and value is not None:
            return functools.partial(_filled, term, _Constant(value))
    return None


def _filled(term: Term, default: _Constant, schema: TableSchema) -> Field:
    field, value = term(schema), default(schema)
    if field.kind == "null":
        return value
    is_mixed = field.kind != value.kind and {field.kind, value.kind} <= set(NUMBERS)
    type_ = "DOUBLE" if is_mixed else field.type
    return _field(field.name, f"coalesce({field}::{type_}, {value}::{type_})", type_)


def _text_method(term: Term, name: str, given: list[Any], named: dict[str, Any]) -> Term | None:
    """A method of `Series.str`, or None if it or its arguments are not supported."""
    if name in _TEXT_FUNCTIONS and not (given or named):
        template, type_ = _TEXT_FUNCTIONS[name]
        return _computed(term, lambda field: template.format(field.text), type_)
    given = [*given, named.pop("pat")] if "pat" in named else given
    if_missing = "NOT FALSE" if named.pop("na", None) else "TRUE"
    flags = "c" if named.pop("case", True) else "i"
    is_regex = named.pop("regex", True)
    match name, given:
        case (("startswith" | "endswith"), [str() | tuple() as ends]) if ends != ():
            either = "|".join(map(re.escape, [ends] if isinstance(ends, str) else ends))
            regex = rf"\A(?:{either})" if name == "startswith" else rf"(?:{either})\Z"
        case (("contains" | "match" | "fullmatch"), [str(pattern)]):
            regex = pattern if is_regex else re.escape(pattern)
        case _:
            return None
    try:
        regex = to_re2(compiled(regex).pattern, for_ascii=True)
    except NeedsPython:
        return None
    regex = {"match": rf"\A(?:{regex})", "fullmatch": rf"\A(?:{regex})\z"}.get(name, regex)
    rest = f"{literal(regex)}, '{flags}') IS {if_missing}"
    return None if named else _computed(term, lambda f: f"(regexp_matches({f.text}, {rest})", "BOOLEAN")
