"""What a checkpoint found in each batch."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sql_source.core.results import Validation, jsonable
from sql_source.explore.assets.base import Batch
from sql_source.report.html import render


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
            render("notebook_checks", headline=batch.file or batch.id, checks=found.results)
            for batch, found in self.batches
            if not found.success
        )
        return f"<p>{html.escape(repr(self).splitlines()[0])}</p>{''.join(tables)}"

    def __repr__(self) -> str:
        failed = [f"{batch.id}, {found}" for batch, found in self.batches if not found.success]
        total = len(self.batches)
        return "\n".join([f"{self.name}: {total - len(failed)} of {total} batches passed", *failed])
