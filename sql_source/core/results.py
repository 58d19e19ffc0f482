"""Expectations and their results, in the JSON shape of Great Expectations."""

from __future__ import annotations

import datetime as dt
import decimal
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

OnFail = Literal["fail", "quarantine", "warn"]
Action = Literal["none", "fail", "quarantine", "warn"]


def jsonable(value: Any) -> Any:
    """A value as JSON holds it. A decimal becomes text only where a float would change it."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return None if value != value else value
        case decimal.Decimal():
            return float(value) if decimal.Decimal(repr(float(value))) == value else str(value)
        case dt.date() | dt.time():
            return value.isoformat()
        case dt.timedelta():
            return value.total_seconds()
        case bytes():
            return value.hex()
        case Mapping():
            return {str(key): jsonable(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [jsonable(item) for item in value]
    return str(value)


def strict_json(value: Any, **options: Any) -> str:
    """Standard JSON, in which an infinite number becomes text."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), **options)


class _Subscriptable:
    """Code written for Great Expectations reads `result["success"]` as well as `result.success`."""

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and hasattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)


@dataclass(frozen=True)
class Expectation(_Subscriptable):
    """One call of an `expect_*` method, as data."""

    type: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    on_fail: OnFail = "fail"
    is_info: bool = False  # Great Expectations' lowest severity, which also only warns

    @property
    def severity(self) -> str:
        return "critical" if self.on_fail != "warn" else "info" if self.is_info else "warning"

    @property
    def expectation_type(self) -> str:
        return self.type

    @property
    def columns(self) -> list[str]:
        """The columns that it checks, as the caller wrote them."""
        given = {name: v for name, v in self.kwargs.items() if not isinstance(v, dict)}  # nor a parameter
        named = [given[name] for name in ("column", "column_A", "column_B") if given.get(name)]
        if self.type.startswith("expect_table_columns"):
            return named
        return named + list(given.get("column_list") or ())

    def to_json_dict(self) -> dict[str, Any]:
        """Great Expectations refuses keys that it does not know, so ours are stored in `meta`."""
        kwargs, meta = jsonable(self.kwargs), jsonable(self.meta)
        ours = {"scope": kwargs.pop("scope")} if "scope" in kwargs else {}
        if self.on_fail == "quarantine":
            ours["on_fail"] = self.on_fail
        return {
            "type": self.type,
            "kwargs": kwargs,
            "meta": {**meta, "sql_source": ours} if ours else meta,
            "severity": self.severity,
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> Expectation:
        """Read the JSON of Great Expectations 1.x, or the older one with `expectation_type`."""
        kwargs, meta = dict(data.get("kwargs") or {}), dict(data.get("meta") or {})
        ours = dict(meta.pop("sql_source", {}))
        severity = str(data.get("severity") or kwargs.get("severity") or "critical").lower()
        on_fail = ours.pop("on_fail", data.get("on_fail") or ("fail" if severity == "critical" else "warn"))
        kwargs.pop("severity", None)
        meta |= {name: data[name] for name in ("notes", "description") if data.get(name)}
        return cls(
            data.get("type") or data["expectation_type"], kwargs | ours, meta, on_fail, severity == "info"
        )


@dataclass(frozen=True, repr=False)
class CheckResult(_Subscriptable):
    """What one check found."""

    expectation_config: Expectation
    success: bool
    result: dict[str, Any] = field(default_factory=dict)  # Great Expectations' keys
    description: str = ""  # what was expected, as a plain sentence
    finding: str = ""  # what was found, with counts and first keys
    action: Action = "none"  # what it did to the load
    error: str | None = None  # why the check could not run
    name: str = ""  # unique in its suite, and what a quarantined row's `_failed` holds

    @property
    def meta(self) -> dict[str, Any]:
        return self.expectation_config.meta

    @property
    def exception_info(self) -> dict[str, Any]:
        raised = self.error is not None
        return {"raised_exception": raised, "exception_traceback": None, "exception_message": self.error}

    def to_json_dict(self) -> dict[str, Any]:
        ours = {
            "name": self.name,
            "description": self.description,
            "finding": self.finding,
            "action": self.action,
        }
        return {
            "success": self.success,
            "expectation_config": self.expectation_config.to_json_dict(),
            "result": jsonable(self.result),
            "meta": {**jsonable(self.meta), "sql_source": ours},
            "exception_info": self.exception_info,
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> CheckResult:
        ours = (data.get("meta") or {}).get("sql_source", {})
        return cls(
            Expectation.from_json_dict(data["expectation_config"]),
            bool(data["success"]),
            dict(data.get("result") or {}),
            error=(data.get("exception_info") or {}).get("exception_message"),
            name=ours.get("name", ""),
            description=ours.get("description", ""),
            finding=ours.get("finding", ""),
            action=ours.get("action", "none"),
        )

    def __str__(self) -> str:
        sentence = self.description or self.expectation_config.type
        return f"{'passed' if self.success else 'FAILED'}: {sentence} {self.finding}".rstrip()

    def __repr__(self) -> str:
        details = json.dumps(jsonable(self.result), indent=2, ensure_ascii=False)
        return f"{self}\n{details}" if self.result else str(self)


@dataclass(frozen=True, repr=False)
class Validation(_Subscriptable):
    """The results of one suite on one table or batch."""

    suite_name: str = ""
    results: tuple[CheckResult, ...] = ()

    @property
    def success(self) -> bool:
        return all(result.success for result in self.results)

    @property
    def blocking(self) -> list[CheckResult]:
        """The failures that stop a load."""
        return [result for result in self.results if result.action == "fail"]

    @property
    def statistics(self) -> dict[str, Any]:
        passed = sum(result.success for result in self.results)
        return {
            "evaluated_expectations": len(self.results),
            "successful_expectations": passed,
            "unsuccessful_expectations": len(self.results) - passed,
            "success_percent": passed / len(self.results) * 100 if self.results else None,
        }

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "success": self.success,
            "results": [result.to_json_dict() for result in self.results],
            "suite_name": self.suite_name,
            "suite_parameters": {},
            "statistics": self.statistics,
            "meta": {},
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> Validation:
        return cls(data.get("suite_name") or "", tuple(map(CheckResult.from_json_dict, data["results"])))

    def __repr__(self) -> str:
        failed = [f"  {result}" for result in self.results if not result.success]
        passed = f"{len(self.results) - len(failed)} of {len(self.results)} checks passed"
        return "\n".join([f"{self.suite_name}: {passed}" if self.suite_name else passed, *failed])
