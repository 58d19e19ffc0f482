"""The errors that programs written for Great Expectations catch, and the refusal of what is left out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from sql_source.core.errors import ConfigError, MissingAttribute, unknown


class DataContextError(ConfigError):
    """A name is taken, or an object is not saved as it stands."""


class NotFoundError(DataContextError, KeyError):
    """Great Expectations raises DataContextError, KeyError or LookupError, by the kind of object."""

    __str__ = Exception.__str__  # a KeyError would put the message in quotes


class NoAvailableBatchesError(ConfigError):
    """No batch has the wanted parameters."""


class SuiteParameterError(ConfigError):
    """A suite parameter has no value."""


def not_found(kind: str, name: str, names: Iterable[str], where: str = "") -> NotFoundError:
    return NotFoundError(*unknown(kind, name, names, where).args)


def left_out(what: str, advice: str) -> MissingAttribute:
    return MissingAttribute(f"{what} of Great Expectations is not supported. {advice}")


def left_out_class(name: str, advice: str) -> type:
    """A class that can be imported, and that says what to do instead once it is called or subclassed."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise left_out(name, advice)

    return type(name, (), {"__new__": refuse, "__init_subclass__": refuse})
