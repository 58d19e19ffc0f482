"""A class for each expectation in the registry, such as `ExpectColumnValuesToBeBetween`."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

from sql_source.checks import Expectations, expectation_types
from sql_source.checks.declare import Options, checked, one_of, own_arguments
from sql_source.compat.gx.errors import DataContextError
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.results import Expectation

_CAPITALS = {"kl": "KL"}
# The arguments that every class takes, with their defaults.
_STANDARD: dict[str, Any] = {
    **dict.fromkeys(Options.__annotations__),
    **dict.fromkeys(("condition_parser", "notes", "description", "windows", "batch_id", "id")),
    "mostly": 1,
    "severity": "critical",
}
_SUBCLASSES: dict[str, type[GxExpectation]] = {}  # the user's, by the type that Great Expectations saves


class _Text(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class ResultFormat(_Text):
    BOOLEAN_ONLY = "BOOLEAN_ONLY"
    BASIC = "BASIC"
    SUMMARY = "SUMMARY"
    COMPLETE = "COMPLETE"


class FailureSeverity(_Text):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    # They are ordered by their weight, where a text would go by the alphabet.
    def __lt__(self, other: str) -> bool:
        return _SEVERITIES.index(self) < _SEVERITIES.index(other)

    def __gt__(self, other: str) -> bool:
        return _SEVERITIES.index(self) > _SEVERITIES.index(other)

    def __le__(self, other: str) -> bool:
        return not self > other

    def __ge__(self, other: str) -> bool:
        return not self < other


_SEVERITIES = [each.value for each in FailureSeverity]


def without_enums(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item.value if isinstance(item, _Text) else item for key, item in value.items()}
    return value.value if isinstance(value, _Text) else value


class ExpectationConfiguration(Expectation):
    """Our `Expectation`, with the arguments and members that Great Expectations gives it."""

    id = None

    def __init__(
        self,
        type: str = "",
        kwargs: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        **rest: Any,
    ) -> None:
        given = {"type": type, "kwargs": kwargs, "meta": meta, **rest}
        if rest.get("is_info"):  # as our own class has it
            given["severity"] = "info"
        super().__init__(**vars(Expectation.from_json_dict(given)))

    @classmethod
    def of(cls, expectation: Expectation) -> ExpectationConfiguration:
        return cls(**vars(expectation))

    @property
    def severity(self) -> FailureSeverity:
        return FailureSeverity(super().severity)

    @property
    def description(self) -> str | None:
        return self.meta.get("description")

    @property
    def notes(self) -> Any:
        return self.meta.get("notes")

    def to_domain_obj(self) -> GxExpectation:
        return GxExpectation.of(self)


class GxExpectation:
    """An expectation whose arguments are attributes. A subclass may give them other defaults."""

    expectation_type: ClassVar[str]
    _defaults: ClassVar[dict[str, Any]]  # `Parameter.empty` for an argument that must be given
    _save: Callable[[Expectation, Expectation], None] | None = None  # its suite's: from old to new
    _as_saved: Expectation

    def __init__(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            setattr(self, name, list(value) if isinstance(value, Iterator) else value)
        self._as_saved = self.to_expectation()

    def __init_subclass__(cls) -> None:
        # Such a method would never be called, and the check would silently be another than its author's.
        if own := {"_validate", "map_metric", "metric_dependencies"} & vars(cls).keys():
            raise ConfigError(
                f"{cls.__name__} defines {min(own)}, which is not supported. "
                "A subclass may only set defaults. For a rule of your own, use register_expectation."
            )
        if "expectation_type" not in vars(cls):
            _SUBCLASSES[re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._defaults and not name.startswith("_"):
            raise unknown("argument", name, self._defaults, type(self).__name__)
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GxExpectation) and same_check(self.to_expectation(), other.to_expectation())

    def __hash__(self) -> int:
        return hash(self.expectation_type)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._given().items())
        return f"{type(self).__name__}({arguments})"

    @staticmethod
    def of(expectation: Expectation) -> GxExpectation:
        expectation = checked(expectation)
        meta = dict(expectation.meta)
        texts = {n: meta.pop(n) for n in ("notes", "description") if isinstance(meta.get(n), str | list)}
        more = {"on_fail": "quarantine"} if expectation.on_fail == "quarantine" else {}
        severity = FailureSeverity(expectation.severity)
        return class_of(expectation.type)(
            **expectation.kwargs, **texts, **more, meta=meta or None, severity=severity
        )

    @property
    def configuration(self) -> ExpectationConfiguration:
        return ExpectationConfiguration.of(self.to_expectation())

    def to_expectation(self) -> Expectation:
        given = {name: without_enums(value) for name, value in self._given().items() if name != "id"}
        one_of("severity", given.get("severity", "critical"), _SEVERITIES)
        return checked(Expectation(self.expectation_type, given))

    def save(self) -> None:
        """Save its changed attributes in its suite."""
        if not self._save:
            raise DataContextError("The expectation is in no suite. Give it to suite.add_expectation first.")
        self._save(self._as_saved, now := self.to_expectation())
        self._as_saved = now

    def copy(self, update: Mapping[str, Any] | None = None, deep: bool = False) -> GxExpectation:
        """The same expectation, in no suite."""
        return type(self)(**copy.deepcopy(self._given()) | {**(update or {})})

    def _given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        values = {name: getattr(self, name) for name in self._defaults if hasattr(self, name)}
        return {
            name: value
            for name, value in values.items()
            if not (isinstance(value, str | int | float | None) and value == self._defaults[name])
        }

    def dict(self, *, exclude: Collection[str] = (), exclude_none: bool = False) -> Mapping[str, Any]:
        values = {name: getattr(self, name) for name in self._defaults if name not in exclude}
        return {name: value for name, value in values.items() if not (exclude_none and value is None)}


def as_built_in(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """An expectation's JSON. One of a subclass gets the parent's type, and the subclass's defaults."""
    if not (subclass := _SUBCLASSES.get(saved.get("type", ""))):
        return saved
    extras = {name: saved[name] for name in ("meta", "notes", "description", "severity") if saved.get(name)}
    return subclass(**saved.get("kwargs", {}), **extras).to_expectation().to_json_dict()


def same_check(a: Expectation, b: Expectation) -> bool:
    """Whether two differ at most in their notes. A date is the same as the text that it is saved as."""
    if (a.type, a.columns, a.severity, a.on_fail) != (b.type, b.columns, b.severity, b.on_fail):
        return False
    same_description = a.meta.get("description") == b.meta.get("description")
    return same_description and a.to_json_dict()["kwargs"] == b.to_json_dict()["kwargs"]


@functools.cache
def class_of(type_: str) -> type[GxExpectation]:
    own = {name: argument.default for name, argument in own_arguments(type_).items()}
    defaults = own | _STANDARD
    keywords = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=v) for n, v in defaults.items()]
    members = {
        **{name: value for name, value in defaults.items() if value is not inspect.Parameter.empty},
        "severity": FailureSeverity.CRITICAL,
        "expectation_type": type_,
        "_defaults": defaults,
        "__doc__": getattr(Expectations, type_).__doc__,
        "__module__": __name__,
        "__signature__": inspect.Signature(keywords),
    }
    return type(_class_name(type_), (GxExpectation,), members)


def class_names() -> dict[str, str]:
    """Each expectation's type by the name of its class, also for those that the user has registered."""
    return {_class_name(type_): type_ for type_ in expectation_types()}


def _class_name(type_: str) -> str:
    return "".join(_CAPITALS.get(word, word.capitalize()) for word in type_.split("_"))


def __getattr__(name: str) -> type[GxExpectation]:
    if name not in (types := class_names()):
        raise AttributeError(*unknown("expectation", name, types).args)
    return class_of(types[name])
