"""Suite parameters: an argument such as `{"$PARAMETER": "rows * 2"}`, whose value is known only at run time.

A marker may carry values with it, as `{"$PARAMETER": "rows * 2", "$PARAMETER.rows": 50}`.
"""

from __future__ import annotations

import ast
import datetime as dt
import math
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from sql_source.checks.limits import refuse_excess
from sql_source.checks.rules.fields import moment, show
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation

MARKER = "$PARAMETER"

_LONGEST = 1000  # characters in an expression
_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # a float, so that a huge power overflows at once
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (math.sin, math.cos, math.tan, math.exp, math.trunc)},
    "abs": abs,
    "round": lambda number, digits=None: round(number) if digits is None else round(float(number), digits),
    "sgn": lambda number: (number > 0) - (number < 0),
    "now": lambda: moment(dt.datetime.now(dt.timezone.utc)),
    "datetime": dt.datetime,
    "timedelta": dt.timedelta,
}


def markers(expectation: Expectation) -> dict[str, dict[str, Any]]:
    """The arguments that are still parameters."""
    return {name: v for name, v in expectation.kwargs.items() if isinstance(v, dict) and MARKER in v}


def lacking(expectation: Expectation) -> list[str]:
    """The names of its parameters that have no value yet."""
    names = (n for marker in markers(expectation).values() for n in _names(marker) if n not in _held(marker))
    return list(dict.fromkeys(names))


def with_values(expectation: Expectation, values: Mapping[str, Any]) -> Expectation:
    """The expectation, whose markers now carry those of the values that they use."""
    if not (values and (found := markers(expectation))):
        return expectation
    carrying = {
        argument: marker
        | {f"{MARKER}.{name}": values[name] for name in (marker[MARKER], *_used(marker)) if name in values}
        for argument, marker in found.items()
    }
    return replace(expectation, kwargs=expectation.kwargs | carrying)


def evaluated(expectation: Expectation) -> Expectation:
    """The expectation with a value in place of each marker. None of its parameters may be lacking."""
    values = {argument: _value(marker) for argument, marker in markers(expectation).items()}
    return replace(expectation, kwargs=expectation.kwargs | values)


def _held(marker: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{MARKER}."): value for key, value in marker.items() if key != MARKER}


def _parsed(expression: str) -> ast.expr | None:
    """The tree of an expression, or None for a text that can only be a name, such as a URN of GX 0.x."""
    if len(expression) > _LONGEST:
        raise ConfigError(f"A suite parameter has over {_LONGEST:,} characters. Compute its value in Python.")
    try:
        tree = ast.parse(expression.replace("^", "**").strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    refuse_excess("A suite parameter", tree, lambda node: list(ast.iter_child_nodes(node)))
    return tree


def _used(marker: Mapping[str, Any]) -> list[str]:
    """Each name in the expression that a value can be given for."""
    if not isinstance(expression := marker[MARKER], str):
        raise ConfigError(f"{MARKER} must be a name or an expression, as a text, not {show(expression)}.")
    if re.fullmatch(r"[\w.]+", expression) or not (tree := _parsed(expression)):
        return [expression]
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called]


def _names(marker: Mapping[str, Any]) -> list[str]:
    """The names that need a value."""
    used = _used(marker)
    if marker[MARKER] in _held(marker):
        return []
    return [name for name in used if name == marker[MARKER] or name.lower() not in _CONSTANTS]


def _value(marker: Mapping[str, Any]) -> Any:
    expression, values = marker[MARKER], _held(marker)
    if expression in values:
        return values[expression]

    def compute(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return _operand(values[name]) if name in values else _CONSTANTS[name.lower()]
            case ast.UnaryOp(ast.USub(), operand):
                return -compute(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](compute(left), compute(right))
            case ast.Call(ast.Name(name), given, named) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(compute, given), **{str(k.arg): compute(k.value) for k in named})
        raise ValueError(f"it may use numbers, names, + - * / ^ and {', '.join(_FUNCTIONS)}")

    try:
        return compute(_parsed(expression))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The suite parameter {show(expression)} cannot be computed: {str(error).rstrip('.')}."
        ) from None


def _operand(value: Any) -> Any:
    """A value to compute with: a number, or a time in UTC. A saved suite holds either as text."""
    if isinstance(value, int | float | dt.timedelta):
        return value
    if isinstance(value, dt.date):
        return moment(value)
    for number in (int, float) if isinstance(value, str | Decimal) else ():
        with suppress(ValueError):
            return number(str(value))
    return moment(value)
