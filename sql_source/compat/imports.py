"""Serve the module paths of dlt and Great Expectations under our package's name, with no file for each.

So `from sql_source.sources.sql_database import ...` and `from sql_source.checkpoint import ...` work.
`import sql_source` runs this, so a layer is imported only when one of its names is asked for.
"""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Protocol, cast

_ROOT = "sql_source"
_SHARED = ("core", "destinations", "sources")  # our packages that have a namesake in one of the two
_GX_PACKAGES = (
    *("checkpoint", "core", "data_context", "datasource", "exceptions", "execution_engine"),
    *("expectations", "metrics", "render", "validator"),
)


class _Layer(Protocol):
    """The `modules.py` of either. A path starts below the package, as in "checkpoint.actions"."""

    def is_module(self, path: str) -> bool: ...

    def refuse_module(self, path: str) -> None:
        """Say what to do instead, if the module is one that is left out."""

    def names(self, path: str) -> list[str]: ...

    def find(self, path: str, name: str) -> Any:
        """A name in a module, or None. The name "" is what a call of the module calls."""


def install() -> None:
    sys.meta_path.append(_Finder())
    for path in _SHARED:
        vars(import_module(_full(path)))["__getattr__"] = functools.partial(own_attribute, path)


def own_attribute(path: str, name: str) -> Any:
    """For the `__getattr__` of one of our packages. Python also asks it before it imports a file of it."""
    if PathFinder.find_spec(name, sys.modules[_full(path)].__path__):
        raise _no_attribute(path, name)
    return _attribute(path, name)


def _attribute(path: str, name: str) -> Any:
    if name.startswith("_"):
        raise _no_attribute(path, name)
    if _layer(inner := f"{path}.{name}".lstrip(".")).is_module(inner):
        return import_module(_full(inner))
    if (found := _layer(path).find(path, name)) is None:
        raise _no_attribute(path, name)
    return found


def _layer(path: str) -> _Layer:
    peer = "gx" if path.partition(".")[0] in _GX_PACKAGES else "dlt"
    return cast(_Layer, import_module(f"{__package__}.{peer}.modules"))


def _full(path: str) -> str:
    return f"{_ROOT}.{path}".rstrip(".")


def _no_attribute(path: str, name: str) -> AttributeError:
    return AttributeError(f"module {_full(path)!r} has no attribute {name!r}")


class _Module(ModuleType):
    @property
    def _path(self) -> str:
        return self.__name__.removeprefix(f"{_ROOT}.")

    def __getattr__(self, name: str) -> Any:
        return dir(self) if name == "__all__" else _attribute(self._path, name)

    def __dir__(self) -> list[str]:
        return _layer(self._path).names(self._path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Importing the module `sql_source.pipeline` puts it in the place of the function of that name."""
        return _layer(self._path).find(self._path, "")(*args, **kwargs)


class _Finder:
    """Python asks it last, about the modules that have no file."""

    def find_spec(self, name: str, search_path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != _ROOT:
            return None
        if _layer(path).is_module(path):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        _layer(path).refuse_module(path)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
