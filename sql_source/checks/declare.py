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

from sql_source.checks import parameters
from sql_source.checks.limits import refuse_excess
from sql_source.checks.rules import Outcome, Reads, Rows, Rule, Whole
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
Builder = TypeVar("Builder", bound=Callable[..., Rule])


class Options(TypedDict, total=False):
    """The standard arguments, which every expectation takes."""

    mostly: float
    row_condition: str | dict[str, Any]
    on_fail: OnFail
    scope: Literal["table", "load"]
    result_format: str | dict[str, Any]
    catch_exceptions: bool
    meta: dict[str, Any]
    parse_strings_as_datetimes: bool
    output_strftime_format: str


class Receiver(Protocol[T_co]):
    def _expect(self, expectation: Expectation) -> T_co: ...


class Method(Protocol[P]):
    """For type checkers: an `expect_*` method returns whatever its object's `_expect` does."""

    def __get__(self, receiver: Receiver[T], owner: Any = None, /) -> Callable[P, T]: ...


RESULT_FORMATS = ("BOOLEAN_ONLY", "BASIC", "SUMMARY", "COMPLETE")
ON_FAIL = get_args(OnFail)
SAMPLE = 20  # unexpected rows that a result lists, unless its format says otherwise

_DEFAULTS = {"on_fail": "fail", "scope": "table"}
_TYPES = {"catch_exceptions": "bool", "parse_strings_as_datetimes": "bool", "output_strftime_format": "str"}
_STANDARD = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name))
    for name in Options.__annotations__
]
_STANDARD_HELP = """

Also takes `mostly` (the share of rows that must pass), `row_condition` (a SQL predicate),
`on_fail` ("fail", "quarantine" or "warn"), `scope`, `result_format`, `catch_exceptions` and `meta`."""
# Suites from Great Expectations carry these, and they change no verdict.
_IGNORED = ("batch_id", "include_config", "allow_cross_type_comparisons", "profiler_config")
_CONDITION_PARSERS = ("sql", "pandas", "spark", "great_expectations", "great_expectations__experimental__")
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
_NOT_IN_GX: set[str] = set()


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


def not_in_gx(build: Builder) -> Builder:
    """Decorate an expectation that Great Expectations lacks. A saved suite keeps it under `meta`."""
    _NOT_IN_GX.add(build.__name__)
    return build


def known_to_gx(name: str) -> bool:
    return name in _BUILDERS and name not in _NOT_IN_GX


def rule_of(expectation: Expectation) -> Rule:
    """Build an expectation's rule. It reads no data."""
    build, own = _builder(expectation.type)
    if lacking := [n for n, p in own.items() if p.default is p.empty and n not in expectation.kwargs]:
        raise ConfigError(f"{expectation.type} needs {' and '.join(lacking)}.")
    if parameters.markers(expectation):
        return _awaiting_parameters(expectation)
    try:
        return build(None, **{name: value for name, value in expectation.kwargs.items() if name in own})
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{expectation.type}: {error}") from None


def _awaiting_parameters(expectation: Expectation) -> Whole:
    """A rule that describes an expectation whose parameters are not filled in, and that cannot run."""
    lacking, markers = parameters.lacking(expectation), parameters.markers(expectation)

    def decide(table: Any) -> Outcome:
        raise ConfigError(
            f"The suite parameter {', '.join(lacking)} has no value. "
            "Give it as parameters={...}, or under suite_parameters in the suite's file."
        )

    uses = " and ".join(f"{name} = {marker[parameters.MARKER]}" for name, marker in markers.items())
    sentence = f"{expectation.type}({', '.join(expectation.columns)}) must hold with {uses}"
    return Whole(sentence, decide, volatile=True, reads=Reads(columns="none", schema_only=True))


def own_arguments(type_: str) -> dict[str, inspect.Parameter]:
    """The arguments of an expectation, other than the standard ones."""
    return _builder(type_)[1]


def checked(given: Expectation) -> Expectation:
    """Validate an expectation's arguments, and return it in normal form. A mistake raises ConfigError."""
    # GX 0.x has `..._A_to_be_greater_than_B`.
    if given.type not in _BUILDERS and str(given.type).lower() in _BUILDERS:
        given = replace(given, type=given.type.lower())
    own = _builder(given.type)[1]
    for name, value in (*given.kwargs.items(), ("meta", given.meta)):
        refuse_excess(f"{given.type}: {name}", value)
    kwargs = {
        name: _plain(value)
        for name, value in given.kwargs.items()
        if name not in _IGNORED and (value is not None or _none_is_a_value(own.get(name)))
    }
    if not isinstance(kwargs.get("meta", {}), dict):
        raise ConfigError(f"{given.type}: meta must be a dict, such as {{'notes': 'Why this holds.'}}.")
    meta = {**given.meta, **kwargs.pop("meta", {})}
    meta |= {name: kwargs.pop(name) for name in ("notes", "description") if name in kwargs}
    _drop_gx_flags(given.type, kwargs)
    severity = kwargs.pop("severity", None)
    on_fail = kwargs.pop("on_fail", given.on_fail if severity in (None, "critical") else "warn")
    later = parameters.markers(Expectation(given.type, kwargs))  # checked again when they are filled in
    for name, value in kwargs.items():
        if name not in own and name not in Options.__annotations__ and name != "condition_parser":
            raise unknown("argument", name, [*own, *Options.__annotations__], given.type)
        if value is None or name in later:
            continue
        annotation = (
            str(own[name].annotation).removesuffix(" | None") if name in own else _TYPES.get(name, "")
        )
        if annotation in ("int", "float") and isinstance(value, str):
            with suppress(ConfigError):
                value = kwargs[name] = exact(value)  # as a saved suite holds a long decimal
        if problem := _problem(name, value, annotation):
            raise ConfigError(f"{given.type}: {name} must be {problem}, not {value!r}.")
    one_of("on_fail", on_fail, ON_FAIL)
    one_of("scope", kwargs.get("scope", "table"), ("table", "load"))
    one_of("condition_parser", kwargs.get("condition_parser", "sql"), _CONDITION_PARSERS)
    normal = Expectation(given.type, kwargs, meta, on_fail, given.is_info or severity == "info")
    rule = rule_of(normal)
    if later:
        return normal
    result_format(kwargs.get("result_format", "BASIC"))
    parse_condition(kwargs.get("row_condition"), kwargs.get("condition_parser"))
    if not rule.compares:
        kwargs.pop("parse_strings_as_datetimes", None)
    if not isinstance(rule, Rows) and on_fail == "quarantine":
        raise ConfigError(
            f"{given.type} blames no rows, so it cannot quarantine. Use on_fail='fail' or 'warn'."
        )
    return normal


def _none_is_a_value(argument: inspect.Parameter | None) -> bool:
    """Whether None differs from leaving the argument out: `value_set=None` allows every value."""
    if argument is None:
        return False
    return argument.default is argument.empty and str(argument.annotation).endswith(" | None")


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


def _drop_gx_flags(type_: str, kwargs: dict[str, Any]) -> None:
    """Remove Great Expectations' flags where they change nothing, and refuse those that we cannot honour."""
    if kwargs.pop("windows", None):
        raise ConfigError(
            f"{type_}: windows are not supported. Give fixed values, or use expect_metric_to_be_stable."
        )
    has_values = any("value" in name or name in ("regex", "quantile_ranges") for name in kwargs)
    if kwargs.pop("auto", False) and not has_values:
        raise ConfigError(f"{type_}: auto is not supported. Give the values, or let profile() propose them.")
    if kwargs.get("parse_strings_as_datetimes") is False:
        del kwargs["parse_strings_as_datetimes"]


def _builder(name: str) -> tuple[Callable[..., Rule], dict[str, inspect.Parameter]]:
    if name not in _BUILDERS:
        raise unknown("expectation", name, expectation_types())
    return _BUILDERS[name]


def _problem(name: str, value: Any, annotation: str) -> str | None:
    """What an argument should have been, for the mistakes that would otherwise give a wrong verdict."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if name == "mostly" and not (is_number and 0 <= value <= 1):
        return "a number from 0 to 1"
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
