"""`ExpectationSuite` and `context.suites`."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

from sql_source.checks import Suite
from sql_source.checks.suite import topic
from sql_source.compat.gx.errors import DataContextError, NotFoundError, left_out
from sql_source.compat.gx.expectations import GxExpectation, as_built_in, same_check
from sql_source.compat.gx.shelf import Shelf
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation

AnyExpectation = GxExpectation | Expectation | Mapping[str, Any]


class ExpectationSuite:
    """Once it is in `context.suites`, each expectation that is added or deleted is saved at once."""

    def __init__(
        self,
        name: str = "",
        expectations: Iterable[AnyExpectation] | None = None,
        suite_parameters: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        notes: str | list[str] | None = None,
        id: str | None = None,
    ) -> None:
        if not (name and isinstance(name, str)):
            raise ConfigError("An ExpectationSuite needs a name.")
        if meta and "sql_source" in meta:  # a saved suite keeps our own expectations there
            saved = Suite.load({"expectations": expectations or [], "meta": meta})
            expectations, meta = saved.expectations, saved.meta
        self.name, self.id, self.meta, self.notes = name, id, dict(meta or {}), notes
        self.suite_parameters = dict(suite_parameters or {})
        self.expectations = [self._adopted(each) for each in expectations or ()]
        self._shelf: Shelf[Suite] | None = None

    def __repr__(self) -> str:
        return json.dumps(self.to_json_dict(), indent=2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExpectationSuite) and self.to_json_dict() == other.to_json_dict()

    @classmethod
    def of(cls, suite: Suite) -> ExpectationSuite:
        meta = dict(suite.meta)
        notes = meta.pop("notes") if isinstance(meta.get("notes"), str | list) else None
        return cls(suite.name, suite.expectations, suite.parameters, meta, notes)

    @property
    def expectation_configurations(self) -> list[Expectation]:
        return [each.configuration for each in self.expectations]

    def add_expectation(self, expectation: AnyExpectation) -> GxExpectation:
        """Add an expectation, unless the suite has the same one."""
        added = self._adopted(expectation)
        if not any(same_check(each._as_saved, added._as_saved) for each in self.expectations):
            self._replace_saved(None, added._as_saved)
            self.expectations.append(added)
        return added

    def add_expectation_configuration(
        self,
        expectation_configuration: AnyExpectation,
        match_type: str = "domain",
        overwrite_existing: bool = True,
    ) -> Expectation:
        """Add an expectation, or put it in the place of the one of its type on the same columns."""
        if match_type != "domain":
            raise left_out(f"The match_type {match_type!r}", "add_expectation keeps both expectations.")
        new = self._adopted(expectation_configuration)
        about = topic(new._as_saved)
        places = [place for place, each in enumerate(self.expectations) if topic(each._as_saved) == about]
        if not places:
            return self.add_expectation(new).configuration
        if len(places) > 1 or not overwrite_existing:
            raise DataContextError(
                f"The suite {self.name!r} already has {self.expectations[places[0]]!r}. "
                "Change that one and save it, or keep both with add_expectation."
            )
        old, self.expectations[places[0]] = self.expectations[places[0]], new
        self._replace_saved(old._as_saved, new._as_saved)
        old._save = None
        return new.configuration

    def delete_expectation(self, expectation: GxExpectation) -> GxExpectation:
        if expectation not in self.expectations:
            raise NotFoundError(f"The suite {self.name!r} has no {expectation!r}.")
        removed = self.expectations.pop(self.expectations.index(expectation))
        self._replace_saved(removed._as_saved, None)
        removed._save = None
        return expectation

    def save(self) -> None:
        if not self._shelf:
            raise DataContextError(f"The suite {self.name!r} is in no context. Use context.suites.add.")
        self._shelf.update(self.name, self.to_suite())
        self._saved_on(self._shelf)

    def to_suite(self) -> Suite:
        suite = Suite(self.name)
        suite.expectations = [each.to_expectation() for each in self.expectations]
        suite.meta = self.meta | ({"notes": self.notes} if self.notes else {})
        suite.parameters = dict(self.suite_parameters)
        return suite

    def to_json_dict(self) -> dict[str, Any]:
        return self.to_suite().to_json_dict()

    def refuse_if_stale(self) -> None:
        """Two versions of a suite would give two verdicts, so neither is chosen silently."""
        saved = self._shelf and ExpectationSuite.of(self._shelf.read(self.name))
        if saved and saved.expectations != self.expectations:
            raise DataContextError(
                f"The suite {self.name!r} differs from the saved one. "
                "Call suite.save(), or take the saved one from context.suites.get."
            )

    def _adopted(self, given: AnyExpectation) -> GxExpectation:
        if isinstance(given, Mapping):
            given = Expectation.from_json_dict(as_built_in(given))
        if isinstance(given, Expectation):
            given = GxExpectation.of(given)
        if not isinstance(given, GxExpectation):
            raise ConfigError(f"A suite holds expectations, such as ExpectColumnToExist(...), not {given!r}.")
        given._save, given._as_saved = self._replace_saved, given.to_expectation()
        return given

    def _saved_on(self, shelf: Shelf[Suite]) -> ExpectationSuite:
        self._shelf, self.expectations = shelf, [self._adopted(each) for each in self.expectations]
        return self

    def _replace_saved(self, old: Expectation | None, new: Expectation | None) -> None:
        """Change one expectation of the saved suite, to which another object may have added more."""
        if not self._shelf:
            return
        saved = copy.copy(self._shelf.read(self.name))
        saved.expectations = list(saved.expectations)
        found = (place for place, each in enumerate(saved.expectations) if old and same_check(each, old))
        place = next(found, len(saved.expectations))
        saved.expectations[place : place + 1] = [new] if new else []
        self._shelf.update(self.name, saved)


class GxSuites:
    """`context.suites`. Each method also takes our own `Suite`."""

    def __init__(self, shelf: Shelf[Suite]) -> None:
        self.shelf = shelf

    def add(self, suite: ExpectationSuite | Suite) -> ExpectationSuite:
        return self._add(suite, replaces=False)

    def add_or_update(self, suite: ExpectationSuite | Suite) -> ExpectationSuite:
        return self._add(suite, replaces=True)

    def get(self, name: str) -> ExpectationSuite:
        return ExpectationSuite.of(self.shelf.read(name))._saved_on(self.shelf)

    def all(self) -> list[ExpectationSuite]:
        return [self.get(name) for name in self.shelf.names()]

    def delete(self, name: str) -> None:
        self.shelf.delete(name)

    def include(self, suite: ExpectationSuite, replaces: bool) -> None:
        """Save a suite that a validation definition is about to refer to."""
        if replaces or suite._shelf is not self.shelf:
            self._add(suite, replaces)

    def _add(self, given: ExpectationSuite | Suite, replaces: bool) -> ExpectationSuite:
        suite = ExpectationSuite.of(given) if isinstance(given, Suite) else given
        self.shelf.add(suite.name, suite.to_suite(), replaces)
        return suite._saved_on(self.shelf)
