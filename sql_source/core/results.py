"""What checks ask and what they found, in the JSON shape of Great Expectations."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

OnFail = Literal["fail", "quarantine", "warn"]


@dataclass(frozen=True)
class Expectation:
    """One call of an `expect_*` method, as data."""

    type: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    on_fail: OnFail = "fail"


@dataclass(frozen=True)
class CheckResult:
    expectation_config: Expectation
    success: bool
    result: dict[str, Any] = field(default_factory=dict)  # Great Expectations' keys
    description: str = ""  # what was expected, as a plain sentence
    finding: str = ""  # what was found, with counts and first keys
    action: Literal["none", "fail", "quarantine", "warn"] = "none"  # what it did to the load
    error: str | None = None  # why the check could not run


@dataclass(frozen=True)
class Validation:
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
