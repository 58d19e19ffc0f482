"""A named list of expectations, which Great Expectations can read and write."""

from __future__ import annotations

import copy
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.checks import parameters
from sql_source.checks.check import Check
from sql_source.checks.declare import ON_FAIL, checked, known_to_gx, one_of, rule_of
from sql_source.checks.expectations import Expectations
from sql_source.checks.limits import refuse_excess, too_deep
from sql_source.checks.rules import Rows
from sql_source.core.errors import ConfigError
from sql_source.core.info import count
from sql_source.core.results import Expectation, OnFail, jsonable

_LARGEST_FILE = 32 * 2**20  # bytes

# Beside the columns, these arguments say what a check is about. The others say how strict it is.
_TOPIC = (
    "row_condition",
    "condition",
    "metric",
    "table",
    "other_table_name",
    "unexpected_rows_query",
    "base_query",
)


class Suite(Expectations["Suite"]):
    """Checks that belong together. Each `expect_*` call adds one, and returns the suite."""

    def __init__(self, name: str = "default", expectations: Iterable[Expectation] = ()) -> None:
        self.name = name
        self.expectations = [checked(expectation) for expectation in expectations]
        self.meta: dict[str, Any] = {}
        self.parameters: dict[str, Any] = {}  # the values of suite parameters, unless a run gives others

    def _expect(self, expectation: Expectation) -> Suite:
        return self.add(expectation)

    def __repr__(self) -> str:
        lines = [f"  {check.rule.sentence}" for check in self.checks()]
        return "\n".join([f"Suite {self.name!r} with {count(len(lines), 'expectation')}", *lines])

    def add(self, expectation: Expectation) -> Suite:
        """Add an expectation, or update the same check on the same columns.

        One that differs in both its arguments and `on_fail` is kept beside the other, as a second threshold.
        """
        new = checked(expectation)
        column = new.kwargs.get("column")
        for place, old in enumerate(self.expectations):
            if old.kwargs.get("column") != column:  # the quick test, for suites of thousands
                continue
            if topic(old) == topic(new) and (old.on_fail == new.on_fail or old.kwargs == new.kwargs):
                self.expectations[place] = new
                return self
        self.expectations.append(new)
        return self

    def extend(self, other: Suite) -> Suite:
        """Take every expectation of another suite, even several of one kind on one column."""
        # Each takes its values along, since the two suites may use one name for different things.
        theirs = [parameters.with_values(each, other.parameters) for each in other.expectations]
        self.expectations += [each for each in theirs if each not in self.expectations]
        return self

    def remove(self, expectation: Expectation) -> Suite:
        """Remove this expectation, or else the same check on the same columns."""
        found = [each for each in self.expectations if each == expectation]
        found = found or [each for each in self.expectations if topic(each) == topic(expectation)]
        if not found:
            raise ConfigError(f"The suite {self.name!r} has no {_name(expectation)}.")
        self.expectations.remove(found[0])
        return self

    def filled(self, values: Mapping[str, Any] | None = None) -> Suite:
        """A copy for one run, with its parameters computed. A check that lacks a value will say so."""
        suite, values = copy.copy(self), {**self.parameters, **(values or {})}
        suite.expectations = [_filled(each, values) for each in self.expectations]
        return suite

    def checks(self) -> list[Check]:
        """Each expectation with its rule, under a name that is unique in this suite."""
        seen: Counter[str] = Counter()
        checks = []
        for expectation in self.expectations:
            name = _name(expectation)
            seen[name] += 1
            unique = name if seen[name] == 1 else f"{name} #{seen[name]}"
            rule = rule_of(expectation)
            if later := parameters.markers(expectation):
                known = {name: value for name, value in expectation.kwargs.items() if name not in later}
                expectation = replace(expectation, kwargs=known)
            checks.append(Check(unique, expectation, rule))
        return checks

    def tables(self) -> list[str]:
        """The other tables that the checks read, which must load first."""
        return list(dict.fromkeys(table for check in self.checks() for table in check.rule.tables))

    @property
    def quarantines(self) -> bool:
        return any(each.on_fail == "quarantine" for each in self.expectations)

    @property
    def needs_arrival_order(self) -> bool:
        """Whether a check compares neighbouring rows, so that a table with no key must keep their order."""
        return any(check.among == "neighbours" for check in self.checks())

    def to_json_dict(self) -> dict[str, Any]:
        """Expectations that Great Expectations lacks go in `meta`, so that it can still read the rest."""
        saved = list(map(_saved, self.expectations))
        ours = [
            {**each, "position": place} for place, each in enumerate(saved) if not known_to_gx(each["type"])
        ]
        meta = jsonable(self.meta) | ({"sql_source": {"expectations": ours}} if ours else {})
        theirs = [each for each in saved if known_to_gx(each["type"])]
        values = {"suite_parameters": jsonable(self.parameters)} if self.parameters else {}
        return {"name": self.name, "expectations": theirs, **values, "meta": meta}

    def save(self, path: str | os.PathLike[str]) -> Path:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(
            json.dumps(self.to_json_dict(), indent=2, ensure_ascii=False) + "\n", encoding="utf-8"
        )
        return file

    @classmethod
    def load(
        cls, source: Suite | str | os.PathLike[str] | Mapping[str, Any], on_fail: OnFail | None = None
    ) -> Suite:
        """A copy of a suite, or one from Great Expectations' JSON, old or new.

        `on_fail` replaces that of every expectation. An aggregate cannot quarantine, so it fails instead.
        """
        one_of("on_fail", on_fail or "fail", ON_FAIL)
        if isinstance(source, Suite):
            name, expectations = source.name, source.expectations
            meta, values = source.meta, source.parameters
        else:
            name, expectations, meta, values = _read(source)
        suite = cls(name, [on_failure(each, on_fail or each.on_fail) for each in expectations])
        suite.meta, suite.parameters = dict(meta), dict(values)
        return suite


def on_failure(expectation: Expectation, wanted: OnFail) -> Expectation:
    """The expectation with this `on_fail`, or with "fail" if it identifies no rows to quarantine."""
    failing = replace(expectation, on_fail="fail")
    is_known = not parameters.markers(expectation)  # or else `_filled` decides
    if wanted == "quarantine" and is_known and not isinstance(rule_of(checked(failing)), Rows):
        return failing
    return replace(expectation, on_fail=wanted)


def _filled(expectation: Expectation, values: Mapping[str, Any]) -> Expectation:
    if not parameters.markers(expectation):
        return expectation
    if parameters.lacking(expectation := parameters.with_values(expectation, values)):
        return expectation
    return checked(on_failure(parameters.evaluated(expectation), expectation.on_fail))


def _saved(expectation: Expectation) -> dict[str, Any]:
    """Great Expectations 1.x refuses the arguments that it has dropped, so they travel in `meta`."""
    saved = expectation.to_json_dict()
    for name in ("parse_strings_as_datetimes", "output_strftime_format"):
        if name in saved["kwargs"]:
            saved["meta"].setdefault("sql_source", {})[name] = saved["kwargs"].pop(name)
    return saved


def _read(source: Any) -> tuple[str, list[Expectation], dict[str, Any], dict[str, Any]]:
    is_file = isinstance(source, str | os.PathLike)
    what = f"the suite {source}" if is_file else "the suite"
    try:
        if is_file:
            with Path(source).open("rb") as file:
                text = file.read(_LARGEST_FILE + 1)
            if len(text) > _LARGEST_FILE:
                raise ConfigError(
                    f"It is over {_LARGEST_FILE >> 20} MB. Keep long lists of values in a table."
                )
            data = json.loads(text.decode("utf-8-sig"))
        else:
            data = source.to_json_dict() if hasattr(source, "to_json_dict") else source
        refuse_excess("It", data)
        meta, saved = dict(data.get("meta") or {}), list(data["expectations"])
        for ours in meta.pop("sql_source", {}).get("expectations", []):
            saved.insert(ours["position"], ours)
        name = data.get("name") or data.get("expectation_suite_name") or "default"
        values = dict(data.get("suite_parameters") or data.get("evaluation_parameters") or {})
        if data.get("notes"):
            meta["notes"] = data["notes"]
        return name, [Expectation.from_json_dict(each) for each in saved], meta, values
    except RecursionError:
        raise ConfigError(f"Cannot read {what}: {too_deep('It')}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {what}: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(
            f"Cannot read {what}: it needs a list 'expectations', each with a 'type'."
        ) from None


def topic(expectation: Expectation) -> tuple[Any, ...]:
    """What a check is about, however strict it is."""
    about = [expectation.kwargs.get(name) for name in _TOPIC]
    return expectation.type, expectation.columns, expectation.kwargs.get("scope", "table"), about


def _name(expectation: Expectation) -> str:
    about = [expectation.kwargs[name] for name in ("metric", "condition") if name in expectation.kwargs]
    return f"{expectation.type}({', '.join(map(str, [*about, *expectation.columns]))})"
