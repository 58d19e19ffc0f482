"""`dlt.config` and `dlt.secrets`, and the arguments that a decorated function takes from the settings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sql_source.core.config import ASSIGNED, Config, converted, flag, strings
from sql_source.core.credentials import ConnectionStringCredentials
from sql_source.core.errors import ConfigError
from sql_source.sources.hints import Incremental

# By the first type that an annotation names.
_KINDS: dict[str, Callable[[Any], Any]] = {
    "bool": flag,
    "int": int,
    "float": float,
    "str": str,
    **dict.fromkeys(("list", "List", "Sequence", "tuple"), lambda value: list(strings(value))),
    "ConnectionStringCredentials": ConnectionStringCredentials,
    **dict.fromkeys(("Incremental", "incremental"), Incremental.from_settings),
}


class Settings:
    """A script's access to the settings, as in `secrets["sources.sql_database.credentials"]`."""

    value = None  # as an argument, it means "from the settings"

    def get(self, field: str, expected_type: Any = None) -> Any:
        """The setting with this dotted name, or None."""
        path = tuple(field.split("."))
        return _as_type(Config().get(*path), expected_type, path)

    def __getitem__(self, field: str) -> Any:
        if (found := self.get(field)) is None:
            raise ConfigError(f"{field} is not set. We looked at:\n{Config().places(*field.split('.'))}")
        return found

    def __contains__(self, field: str) -> bool:
        return self.get(field) is not None

    def __setitem__(self, field: str, value: Any) -> None:
        """Set it for this process, over the files. The environment still wins."""
        *sections, name = field.split(".")
        table = ASSIGNED
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value


config = secrets = Settings()
# The sections of the source whose function is running, under `sources`.
enclosing: ContextVar[Sequence[str]] = ContextVar("enclosing", default=())


def sections(function: Callable[..., Any], name: str, section: str | None) -> list[str]:
    """Where a decorated function's settings may be, under `sources`. The first goes before the others."""
    section = section or Path(inspect.getfile(inspect.unwrap(function))).stem
    return [f"{section}.{name}", section, name]


def section_with(keys: Sequence[str], candidates: Sequence[str]) -> str | None:
    """The first of these sections under `sources` that has one of these settings."""
    found = Config()
    return next(
        (each for each in candidates for key in keys if found.get("sources", *each.split("."), key)), None
    )


def arguments(
    function: Callable[..., Any], name: str, section: str | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """A call's arguments. One that has a default and is left out comes from the settings, if it is there."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{name}: {error}.") from None
    own = [("sources", *each.split(".")) for each in sections(function, name, section)]
    places, found = [*own, ("sources",), ()], Config()
    for key, parameter in bound.signature.parameters.items():
        if key in bound.arguments or (default := parameter.default) is parameter.empty:
            continue
        if path := next(((*place, key) for place in places if found.get(*place, key) is not None), None):
            kind = type(default) if parameter.annotation is parameter.empty else parameter.annotation
            value = _as_type(found.get(*path), kind, path)
            bound.arguments[key] = value.over(default) if isinstance(default, Incremental) else value
    bound.apply_defaults()
    return bound


def type_name(annotation: Any) -> str | None:
    """The first of the types that we know in an annotation, which may be text."""
    return next(
        (word for word in re.findall(r"\w+", str(annotation)) if word in (*_KINDS, "dict", "Dict")), None
    )


def _as_type(found: Any, annotation: Any, path: tuple[str, ...]) -> Any:
    """Convert text, which is all that the environment holds. A table may be credentials or a cursor."""
    name = type_name(annotation) or ""
    is_object = name.lower() in ("connectionstringcredentials", "incremental")
    if found is None or name not in _KINDS or not (isinstance(found, str) or is_object):
        return found
    try:
        return converted(found, _KINDS[name], path)
    except ConfigError:  # its message would show the value, which may be a secret
        raise ConfigError(f"The setting {'.'.join(path)} must be of the type {name}.") from None
