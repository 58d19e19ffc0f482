"""Our results, with the further members that Great Expectations gives them. They print as its JSON."""

from __future__ import annotations

import datetime as dt
import json
from dataclasses import dataclass, field, replace
from typing import Any

from sql_source.compat.gx.expectations import FailureSeverity, GxExpectation
from sql_source.core.results import CheckResult, Validation, jsonable
from sql_source.report.notebook import ShownResult, ShownValidation


@dataclass(frozen=True)
class RunIdentifier:
    run_name: str | None = None
    run_time: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.timezone.utc))

    def to_json_dict(self) -> dict[str, Any]:
        return {"run_name": self.run_name, "run_time": jsonable(self.run_time)}


class ExpectationValidationResult(ShownResult):
    @property
    def expectation(self) -> GxExpectation:
        return GxExpectation.of(self.expectation_config)

    def describe_dict(self) -> dict[str, Any]:
        return {
            "expectation_type": self.expectation_config.type,
            "success": self.success,
            "kwargs": jsonable(self.expectation_config.kwargs),
            "result": jsonable(self.result),
            **({"exception_info": self.exception_info} if self.error else {}),
        }

    def describe(self) -> str:
        return json.dumps(self.describe_dict(), indent=4)

    def __str__(self) -> str:
        return json.dumps(self.to_json_dict(), indent=2)

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class ExpectationSuiteValidationResult(ShownValidation):
    results: list[ExpectationValidationResult] = field(default_factory=list)  # type: ignore[assignment]
    batch_id: str = ""
    meta: dict[str, Any] = field(default_factory=dict)
    result_url = None  # only GX Cloud has one

    @property
    def asset_name(self) -> str:
        return str(self.meta["active_batch_definition"]["data_asset_name"])

    @property
    def batch_parameters(self) -> dict[str, Any] | None:
        return self.meta.get("batch_parameters")

    def get_failed_validation_results(self) -> ExpectationSuiteValidationResult:
        return replace(self, results=[each for each in self.results if not each.success])

    def get_max_severity_failure(self) -> FailureSeverity | None:
        failed = (FailureSeverity(r.expectation_config.severity) for r in self.results if not r.success)
        return max(failed, default=None)

    def _repr_html_(self) -> str:
        return ShownValidation(self.suite_name, self.to_validation().results)._repr_html_()

    def to_validation(self) -> Validation:
        """In our own classes, which print as sentences."""
        return Validation(self.suite_name, tuple(CheckResult(**vars(each)) for each in self.results))

    def describe_dict(self) -> dict[str, Any]:
        return {
            "success": self.success,
            "statistics": self.statistics,
            "expectations": [each.describe_dict() for each in self.results],
            "result_url": self.result_url,
        }

    def describe(self) -> str:
        return json.dumps(self.describe_dict(), indent=4)

    def to_json_dict(self) -> dict[str, Any]:
        run = {"run_id": self.meta["run_id"].to_json_dict()} if "run_id" in self.meta else {}
        return super().to_json_dict() | {"meta": jsonable(self.meta | run)}

    def __str__(self) -> str:
        return json.dumps(self.to_json_dict(), indent=2)

    __repr__ = __str__
