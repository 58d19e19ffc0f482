"""Run saved suites over the batches of assets, and keep what they found."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sql_source.checks import Suite
from sql_source.core.results import Validation, jsonable
from sql_source.explore.assets.batch import Batch, BatchRequest
from sql_source.explore.validator import Validator
from sql_source.report import archive, notebook, slack

if TYPE_CHECKING:
    from sql_source.explore.context import DataContext


@dataclass(frozen=True, repr=False)
class CheckpointResult:
    name: str
    batches: Sequence[tuple[Batch, Validation]]

    @property
    def success(self) -> bool:
        return all(validation.success for _, validation in self.batches)

    @property
    def run_results(self) -> dict[str, dict[str, Validation]]:
        return {
            f"{found.suite_name}: {batch.file or batch.id}": {"validation_result": found}
            for batch, found in self.batches
        }

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def list_validation_results(self) -> list[Validation]:
        return [validation for _, validation in self.batches]

    def to_json_dict(self) -> dict[str, Any]:
        results = [
            {
                "asset": batch.asset.name,
                "batch_identifiers": jsonable(batch.identifiers),
                **found.to_json_dict(),
            }
            for batch, found in self.batches
        ]
        return {"name": self.name, "success": self.success, "validation_results": results}

    def _repr_html_(self) -> str:
        tables = (
            notebook.render("notebook_checks", headline=batch.file or batch.id, checks=found.results)
            for batch, found in self.batches
            if not found.success
        )
        return f"<p>{html.escape(repr(self).splitlines()[0])}</p>{''.join(tables)}"

    def __repr__(self) -> str:
        failed = [f"{batch.id}, {found}" for batch, found in self.batches if not found.success]
        total = len(self.batches)
        return "\n".join([f"{self.name}: {total - len(failed)} of {total} batches passed", *failed])


@dataclass(frozen=True)
class Checkpoint:
    context: DataContext
    name: str
    validations: Sequence[tuple[BatchRequest, str]]  # each with the name of its suite

    def run(
        self, batch_request: BatchRequest | None = None, result_format: Any = "SUMMARY"
    ) -> CheckpointResult:
        """Judge every batch as it is now. The results go to Data Docs, and to Slack if that is set up."""
        judged = []
        for request, suite_name in self.validations:
            suite: Suite = self.context.get_expectation_suite(suite_name)
            for batch in self.context.find_batches(batch_request or request):
                judged.append((batch, Validator(batch, suite, self.context).validate(None, result_format)))
        records = [(batch.asset.name, batch.identifiers, validation) for batch, validation in judged]
        archive.save_validation(self.context.config, self.name, records)
        slack.notify_validation(self.context.config, self.name, records)
        return CheckpointResult(self.name, judged)
