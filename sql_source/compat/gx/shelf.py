"""Keep the definitions of one kind by name: in memory or in the project, over those of a `gx/` folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from sql_source.checks import Suite
from sql_source.compat.gx.errors import DataContextError, not_found
from sql_source.explore import suites
from sql_source.explore.definitions import Definitions

D = TypeVar("D")
D_co = TypeVar("D_co", covariant=True)


class ReadOnlyPlace(Protocol[D_co]):
    def names(self) -> list[str]: ...

    def read(self, name: str) -> D_co: ...


class Place(ReadOnlyPlace[D], Protocol[D]):
    def write(self, name: str, definition: D | None) -> bool:
        """Save a definition, or with None delete it. Returns False if it cannot be stored."""


@dataclass(frozen=True)
class TomlSection:
    definitions: Definitions
    section: str

    def names(self) -> list[str]:
        return self.definitions.names(self.section)

    def read(self, name: str) -> dict[str, Any]:
        return self.definitions.as_written(self.section, name)

    def write(self, name: str, definition: dict[str, Any] | None) -> bool:
        return self.definitions.save((self.section, name), definition or {})


@dataclass(frozen=True)
class SuiteFiles:
    project: Path

    def names(self) -> list[str]:
        return suites.names(self.project)

    def read(self, name: str) -> Suite:
        return suites.load(self.project, name)

    def write(self, name: str, definition: Suite | None) -> bool:
        if definition is None:
            suites.path(self.project, name).unlink(missing_ok=True)
        else:
            definition.save(suites.path(self.project, name))
        return True


class Shelf(Generic[D]):
    """Definitions by name. Outside file mode, a new one stays in memory, and hides the project's own."""

    def __init__(
        self, kind: str, project: Place[D], gx_folder: ReadOnlyPlace[D] | None, mode: str | None
    ) -> None:
        self.kind, self.persists, self._project = kind, mode == "file", project
        self._places = [place for place in (project, gx_folder) if place and mode != "ephemeral"]
        self._memory: dict[str, D | None] = {}  # None hides a deleted one, since `gx/` is never changed

    def names(self) -> list[str]:
        names = {*self._memory, *(name for place in self._places for name in place.names())}
        return sorted(name for name in names if self._memory.get(name, True) is not None)

    def read(self, name: str) -> D:
        if (held := self._memory.get(name)) is not None:
            return held
        for place in [] if name in self._memory else self._places:
            if name in place.names():
                return place.read(name)
        raise not_found(self.kind, name, self.names())

    def is_outside_project(self, name: str) -> bool:
        """Whether the definition is in memory or in `gx/`."""
        return name in self.names() and (name in self._memory or name not in self._project.names())

    def is_taken(self, name: str) -> bool:
        return name in self.names() if self.persists else self._memory.get(name) is not None

    def refuse_if_taken(self, name: str) -> None:
        if self.is_taken(name):
            raise DataContextError(f"The {self.kind} {name!r} already exists. Use add_or_update, or get.")

    def add(self, name: str, definition: D, replaces: bool) -> None:
        if not replaces:
            self.refuse_if_taken(name)
        self._put(name, definition, self.persists)

    def update(self, name: str, definition: D) -> None:
        """Save a change. One that was read from the project goes back there."""
        self._put(name, definition, self.persists or name not in self._memory)

    def delete(self, name: str) -> None:
        if name not in self.names():
            raise not_found(self.kind, name, self.names())
        if self.persists:
            self._project.write(name, None)
        self._memory[name] = None

    def persist(self) -> None:
        """Move what is in memory to the project, and save there from now on."""
        self.persists, self._places = True, self._places or [self._project]
        for name, definition in list(self._memory.items()):
            if definition is not None:
                self._put(name, definition, True)

    def refuse_to_overwrite(self) -> None:
        for name in self._project.names():
            if self._memory.get(name) is not None and not self.persists:
                raise DataContextError(f"The project already has the {self.kind} {name!r}. Rename either.")

    def _put(self, name: str, definition: D, in_project: bool) -> None:
        if in_project and self._project.write(name, definition):
            self._memory.pop(name, None)
        else:
            self._memory[name] = definition
