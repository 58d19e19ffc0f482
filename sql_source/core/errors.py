"""The errors that users see. Each message names the cause and the remedy, and holds no secret."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sql_source.core.info import LoadInfo


class SqlSourceError(Exception):
    """The base of every error. One raised by `Pipeline.run` carries the run's `info`."""

    info: LoadInfo | None = None


class ConfigError(SqlSourceError, ValueError):
    """An argument, a setting or a suite is wrong."""


class MissingTable(ConfigError):
    """The source has no table of that name."""


class MissingAttribute(ConfigError, AttributeError):
    """For a `__getattr__` that explains itself, and must leave `hasattr` working."""


class SourceError(SqlSourceError):
    """The source could not be read."""


class DestinationError(SqlSourceError):
    """The destination could not be opened or written."""


class CheckFailed(SqlSourceError):
    """A check with `on_fail="fail"` stopped a table's load."""


def unknown(kind: str, name: object, valid: Iterable[str], where: str = "") -> ConfigError:
    """The error for a name that does not exist, with the nearest valid name and the choices."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    message = f"There is no {kind} {name!r}{f' in {where}' if where else ''}."
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1):
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if choices := list(by_lower_case.values()):
        more = f" and {len(choices) - 30} more" if len(choices) > 30 else ""
        message += f" Choose from: {', '.join(choices[:30])}{more}."
    return ConfigError(message)


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional library, or give the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"{purpose} needs {package}. Install it with: pip install {package}") from None
