"""Make a function that builds a rule into an `expect_*` method, and check the arguments of each call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    cast,
    get_args,
)

from sql_source.checks.rules import Rows, Rule
from sql_source.checks.rules.conditions import parse_condition
from sql_source.checks.rules.fields import exact
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.results import Expectation, OnFail

if TYPE_CHECKING:
    from typing_extensions import Unpack as Unpack
else:
    Unpack = list  # appears only in annotations, and `typing` lacks it before Python 3.11

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Options(TypedDict, total=False):
    """The standard arguments, which every expectation takes."""

    mostly: float
    row_condition: str | dict[str, Any]
    on_fail: OnFail
    scope: Literal["table", "load"]
    result_format: str | dict[str, Any]
    catch_exceptions: bool
    meta: dict[str, Any]


class Receiver(Protocol[T_co]):
    def _expect(self, expectation: Expectation) -> T_co: ...


class Method(Protocol[P]):
    """For type checkers: an `expect_*` method returns whatever its object's `_expect` does."""

    def __get__(self, receiver: Receiver[T], owner: Any = None, /) -> Callable[P, T]: ...


RESULT_FORMATS = ("BOOLEAN_ONLY", "BASIC", "SUMMARY", "COMPLETE")
ON_FAIL = get_args(OnFail)
SAMPLE = 20  # unexpected rows that a result lists, unless its format says otherwise

_DEFAULTS = {"on_fail": "fail", "scope": "table"}
_STANDARD = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name))
    for name in Options.__annotations__
]
_STANDARD_HELP = """

Also takes `mostly` (the share of rows that must pass), `row_condition` (a SQL predicate),
`on_fail` ("fail", "quarantine" or "warn"), `scope`, `result_format`, `catch_exceptions` and `meta`."""
# Suites from Great Expectations carry these, and they change no verdict.
_IGNORED = (
    "batch_id",
    "include_config",
    "parse_strings_as_datetimes",
    "output_strftime_format",
    "windows",
    "allow_cross_type_comparisons",
    "auto",
    "profiler_config",
)
_FORMAT_KEYS = (
    "result_format",
    "partial_unexpected_count",
    "unexpected_index_column_names",
    "include_unexpected_rows",
    "exclude_unexpected_values",
    "return_unexpected_index_query",
)

# By expectation type: the function that builds its rule, and that function's own arguments.
_BUILDERS: dict[str, tuple[Callable[..., Rule], dict[str, inspect.Parameter]]] = {}


def expectation_types() -> list[str]:
    """The name of every expectation, the user's own among them."""
    return sorted(_BUILDERS)


def expectation(build: Callable[Concatenate[Any, P], Rule]) -> Method[P]:
    """Decorate a method that builds a rule. Calling it then hands its arguments to `self._expect`."""
    first, *rest = inspect.signature(build).parameters.values()
    own = {p.name: p for p in rest if p.kind is not p.VAR_KEYWORD}
    _BUILDERS[build.__name__] = (build, own)

    @functools.wraps(build)
    def method(self: Receiver[Any], /, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(own, args, strict=False))
        if len(args) > len(own) or by_position.keys() & kwargs.keys():
            raise ConfigError(f"{build.__name__} takes {', '.join(own)}, each once. Name any other argument.")
        return self._expect(checked(Expectation(build.__name__, by_position | kwargs)))

    method.__signature__ = inspect.Signature([first, *own.values(), *_STANDARD])  # type: ignore[attr-defined]
    method.__doc__ = inspect.cleandoc(build.__doc__ or "") + _STANDARD_HELP
    return cast("Method[P]", method)


def rule_of(expectation: Expectation) -> Rule:
    """Build an expectation's rule. It reads no data."""
    build, own = _builder(expectation.type)
    if lacking := [n for n, p in own.items() if p.default is p.empty and expectation.kwargs.get(n) is None]:
        raise ConfigError(f"{expectation.type} needs {' and '.join(lacking)}.")
    try:
        return build(None, **{name: value for name, value in expectation.kwargs.items() if name in own})
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{expectation.type}: {error}") from None


def checked(given: Expectation) -> Expectation:
    """An expectation with plain values and each option in its place. A mistake raises ConfigError."""
    if (
        given.type not in _BUILDERS and str(given.type).lower() in _BUILDERS
    ):  # GX 0.x has `..._A_to_be_greater_than_B`
        given = replace(given, type=given.type.lower())
    own = _builder(given.type)[1]
    kwargs = {k: _plain(v) for k, v in given.kwargs.items() if k not in _IGNORED and v is not None}
    if not isinstance(kwargs.get("meta", {}), dict):
        raise ConfigError(f"{given.type}: meta must be a dict, such as {{'notes': 'Why this holds.'}}.")
    meta = {**given.meta, **kwargs.pop("meta", {})}
    meta |= {name: kwargs.pop(name) for name in ("notes", "description") if name in kwargs}
    lenient = "severity" in kwargs and kwargs.pop("severity") != "critical"
    on_fail = kwargs.pop("on_fail", "warn" if lenient else given.on_fail)
    for name, value in kwargs.items():
        if name not in own and name not in Options.__annotations__ and name != "condition_parser":
            raise unknown("argument", name, [*own, *Options.__annotations__], given.type)
        annotation = str(own[name].annotation).removesuffix(" | None") if name in own else ""
        if annotation in ("int", "float") and isinstance(value, str):
            with suppress(ConfigError):
                value = kwargs[name] = exact(value)  # as a saved suite holds a long decimal
        if problem := _problem(name, value, annotation):
            raise ConfigError(f"{given.type}: {name} must be {problem}, not {value!r}.")
    one_of("on_fail", on_fail, ON_FAIL)
    one_of("scope", kwargs.get("scope", "table"), ("table", "load"))
    result_format(kwargs.get("result_format", "BASIC"))
    parse_condition(kwargs.get("row_condition"), kwargs.get("condition_parser"))
    result = Expectation(given.type, kwargs, meta, on_fail)
    if not isinstance(rule_of(result), Rows) and on_fail == "quarantine":
        raise ConfigError(
            f"{given.type} blames no rows, so it cannot quarantine. Use on_fail='fail' or 'warn'."
        )
    return result


def one_of(kind: str, value: Any, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise unknown(kind, value, choices)


def result_format(given: str | Mapping[str, Any]) -> dict[str, Any]:
    """A result format in its long form."""
    chosen = dict(given) if isinstance(given, Mapping) else {"result_format": given}
    chosen = {"result_format": "BASIC", "partial_unexpected_count": SAMPLE, **chosen}
    for key in chosen:
        one_of("result_format key", key, _FORMAT_KEYS)
    one_of("result_format", chosen["result_format"], RESULT_FORMATS)
    return chosen


def _builder(name: str) -> tuple[Callable[..., Rule], dict[str, inspect.Parameter]]:
    if name not in _BUILDERS:
        raise unknown("expectation", name, expectation_types())
    return _BUILDERS[name]


def _problem(name: str, value: Any, annotation: str) -> str | None:
    """What an argument should have been, for the mistakes that would otherwise give a wrong verdict."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if name == "mostly" and not (is_number and 0 <= value <= 1):
        return "a number from 0 to 1"
    if isinstance(value, dict) and "$PARAMETER" in value:
        return "a value (suite parameters are not supported)"
    if annotation.startswith(("Collection", "Sequence")) and not isinstance(value, list):
        return "a list"
    if annotation.endswith("[str]") and not all(isinstance(item, str) for item in value):
        return "a list of texts"
    if annotation == "str" and not isinstance(value, str):
        return "a text"
    if annotation == "bool" and value not in (True, False):
        return "True or False"
    if annotation in ("int", "float") and not (is_number or hasattr(value, "as_integer_ratio")):
        return "a number"
    return None


def _plain(value: Any) -> Any:
    """Lists in place of sets, ranges and arrays, so that an expectation can be compared and saved."""
    if isinstance(value, str | bytes | None) and not hasattr(value, "tolist"):
        return value
    if hasattr(value, "tolist"):
        if getattr(getattr(value, "dtype", None), "str", "")[1:] == "M8[ns]":  # NumPy would give integers
            value = value.astype("datetime64[us]")
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: (type(item).__name__, str(item)))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value
