"""`ValidationDefinition` and `Checkpoint`, with the context's collections of them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from sql_source.compat.gx.actions import ActionContext, ActionHost, UpdateDataDocsAction, ValidationAction
from sql_source.compat.gx.assets import BatchDefinition, DataAsset
from sql_source.compat.gx.batch import Parameters
from sql_source.compat.gx.data_sources import Definition, GxDataSources
from sql_source.compat.gx.expectations import FailureSeverity, GxExpectation, without_enums
from sql_source.compat.gx.results import ExpectationSuiteValidationResult, RunIdentifier
from sql_source.compat.gx.shelf import Shelf
from sql_source.compat.gx.suite import ExpectationSuite, GxSuites
from sql_source.core.errors import ConfigError
from sql_source.report.record import Record


class CheckpointHost(ActionHost, Protocol):
    """What validation definitions and checkpoints need of the context."""

    @property
    def data_sources(self) -> GxDataSources: ...

    @property
    def suites(self) -> GxSuites: ...

    @property
    def validation_definitions(self) -> ValidationDefinitions: ...

    @property
    def checkpoints(self) -> GxCheckpoints: ...

    def keep_result(self, record: Record) -> None: ...


@dataclass(kw_only=True)
class ValidationDefinition:
    """A batch definition with the suite that its batches must meet."""

    name: str
    data: BatchDefinition
    suite: ExpectationSuite
    id: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.data, BatchDefinition) and isinstance(self.suite, ExpectationSuite)):
            raise ConfigError(f"{self.name} needs a batch definition as data, and an ExpectationSuite.")

    @property
    def batch_definition(self) -> BatchDefinition:
        return self.data

    @property
    def asset(self) -> DataAsset:
        return self.data.data_asset

    @property
    def data_source(self) -> Any:
        return self.asset.datasource

    def run(
        self,
        *,
        batch_parameters: Parameters = None,
        expectation_parameters: Parameters = None,
        result_format: Any = "SUMMARY",
        run_id: RunIdentifier | None = None,
    ) -> ExpectationSuiteValidationResult:
        """Validate the last batch that has these parameters, and keep the result for Data Docs."""
        run = _Run(batch_parameters, expectation_parameters, result_format, run_id or RunIdentifier())
        result = self._validate(run)
        self._host.keep_result(_record(self.name, [result]))
        return result

    def get_unexpected_rows(
        self,
        expectation: GxExpectation,
        batch_parameters: Parameters = None,
        expectation_parameters: Parameters = None,
    ) -> list[dict[str, Any]]:
        """Every row that the query of an `UnexpectedRowsExpectation` returns."""
        return self.data.get_batch(batch_parameters).unexpected_rows(expectation, expectation_parameters)

    def save(self) -> None:
        self._host.validation_definitions.add_or_update(self)

    @property
    def _host(self) -> CheckpointHost:
        return cast(CheckpointHost, self.data_source.context)

    def _validate(self, run: _Run) -> ExpectationSuiteValidationResult:
        self.suite.refuse_if_stale()
        result = self.data.get_batch(run.batch_parameters).validate(
            self.suite, result_format=run.result_format, expectation_parameters=run.expectation_parameters
        )
        shown = {n: "<DATAFRAME>" if n == "dataframe" else v for n, v in (run.batch_parameters or {}).items()}
        meta = {"run_id": run.id, "validation_time": run.id.run_time, "batch_parameters": shown or None}
        return replace(result, meta=result.meta | meta)


class _Run(NamedTuple):
    batch_parameters: Parameters
    expectation_parameters: Parameters
    result_format: Any
    id: RunIdentifier


@dataclass(kw_only=True)
class GxCheckpoint:
    name: str
    validation_definitions: Sequence[ValidationDefinition]
    actions: Sequence[ValidationAction] = field(default_factory=list)
    result_format: Any = "SUMMARY"
    id: str | None = None

    def __post_init__(self) -> None:
        self.actions = [ValidationAction.of(a) if isinstance(a, Mapping) else a for a in self.actions]

    def run(
        self,
        batch_parameters: Parameters = None,
        expectation_parameters: Parameters = None,
        run_id: RunIdentifier | None = None,
    ) -> GxCheckpointResult:
        """Run each validation definition, and then the actions: Data Docs first, and the rest in order."""
        host = self._host
        run = _Run(batch_parameters, expectation_parameters, self.result_format, run_id or RunIdentifier())
        results = {}
        for place, definition in enumerate(self.validation_definitions):
            found = definition._validate(run)
            suite = ExpectationSuiteIdentifier(found.suite_name)
            results[ValidationResultIdentifier(suite, run.id, found.batch_id, place)] = found
        result, done = GxCheckpointResult(run.id, results, self), ActionContext()
        host.keep_result(result.to_record())
        for action in sorted(self.actions, key=lambda action: not isinstance(action, UpdateDataDocsAction)):
            action._host = host
            done.data.append((action, action.run(checkpoint_result=result, action_context=done)))
        return result

    def save(self) -> None:
        self._host.checkpoints.add_or_update(self)

    @property
    def _host(self) -> CheckpointHost:
        if not self.validation_definitions:
            raise ConfigError(f"The checkpoint {self.name} checks nothing. Give it validation_definitions.")
        return self.validation_definitions[0]._host


class ExpectationSuiteIdentifier(NamedTuple):
    name: str


class ValidationResultIdentifier(NamedTuple):
    expectation_suite_identifier: ExpectationSuiteIdentifier
    run_id: RunIdentifier
    batch_identifier: str
    position: int  # two definitions may share a suite and a batch's id, and neither result may be lost


@dataclass(frozen=True, repr=False)
class GxCheckpointResult:
    run_id: RunIdentifier
    run_results: dict[ValidationResultIdentifier, ExpectationSuiteValidationResult]
    checkpoint_config: GxCheckpoint

    def __repr__(self) -> str:
        found = [repr(result.to_validation()) for result in self.run_results.values()]
        return "\n".join([f"{self.name}: success={self.success}", *found])

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    @property
    def name(self) -> str:
        return self.checkpoint_config.name

    @property
    def success(self) -> bool:
        return all(result.success for result in self.run_results.values())

    def get_max_severity_failure(self) -> FailureSeverity | None:
        return max(
            filter(None, (r.get_max_severity_failure() for r in self.run_results.values())), default=None
        )

    def describe_dict(self) -> dict[str, Any]:
        results = list(self.run_results.values())
        passed = sum(result.success for result in results)
        return {
            "success": self.success,
            "statistics": {
                "evaluated_validations": len(results),
                "success_percent": passed / len(results) * 100,
                "successful_validations": passed,
                "unsuccessful_validations": len(results) - passed,
            },
            "validation_results": [result.describe_dict() for result in results],
        }

    def describe(self) -> str:
        return json.dumps(self.describe_dict(), indent=4)

    def to_record(self) -> Record:
        return _record(self.name, list(self.run_results.values()))


def _record(name: str, results: Sequence[ExpectationSuiteValidationResult]) -> Record:
    batches = (
        (each.asset_name, each.meta["active_batch_definition"]["batch_identifiers"], each.to_validation())
        for each in results
    )
    return Record.of_validation(name, batches)


T = TypeVar("T", ValidationDefinition, GxCheckpoint)


class _Collection(Generic[T]):
    """Validation definitions or checkpoints. Adding one also saves the parts that it refers to by name."""

    def __init__(self, shelf: Shelf[Definition], host: CheckpointHost) -> None:
        self.shelf, self._host = shelf, host

    def get(self, name: str) -> T:
        saved = self.shelf.read(name)
        try:
            return self._built(name, saved)
        except KeyError as error:
            if isinstance(error, ConfigError):  # its own kind would read as "no such checkpoint"
                raise ConfigError(f"The {self.shelf.kind} {name!r} cannot be opened. {error}") from None
            raise ConfigError(f"The saved {self.shelf.kind} {name!r} lacks {error}. Add it again.") from None

    def all(self) -> list[T]:
        return [self.get(name) for name in self.shelf.names()]

    def delete(self, name: str) -> None:
        self.shelf.delete(name)

    def _add(self, item: T, replaces: bool) -> T:
        if not replaces:
            self.shelf.refuse_if_taken(item.name)
        self.shelf.add(item.name, self._saved(item, replaces), replaces=True)
        return item

    def _built(self, name: str, saved: Definition) -> T:
        raise NotImplementedError

    def _saved(self, item: T, replaces: bool) -> Definition:
        raise NotImplementedError


class ValidationDefinitions(_Collection[ValidationDefinition]):
    def add(self, validation: ValidationDefinition) -> ValidationDefinition:
        return self._add(validation, replaces=False)

    def add_or_update(self, validation: ValidationDefinition) -> ValidationDefinition:
        return self._add(validation, replaces=True)

    def _built(self, name: str, saved: Definition) -> ValidationDefinition:
        asset = self._host.data_sources.get(saved["data_source"]).get_asset(saved["asset"])
        data = asset.get_batch_definition(saved["batch_definition"])
        return ValidationDefinition(name=name, data=data, suite=self._host.suites.get(saved["suite"]))

    def include(self, item: ValidationDefinition, replaces: bool) -> None:
        """Save one that a checkpoint is about to refer to."""
        is_saved = self.shelf.is_taken(item.name) and self.shelf.read(item.name) == self._saved(
            item, replaces
        )
        if not is_saved:
            self._add(item, replaces)

    def _saved(self, item: ValidationDefinition, replaces: bool) -> Definition:
        self._host.suites.include(item.suite, replaces)
        names = {"data_source": item.data_source.name, "asset": item.asset.name}
        return names | {"batch_definition": item.data.name, "suite": item.suite.name}


class GxCheckpoints(_Collection[GxCheckpoint]):
    def add(self, checkpoint: GxCheckpoint) -> GxCheckpoint:
        return self._add(checkpoint, replaces=False)

    def add_or_update(self, checkpoint: GxCheckpoint) -> GxCheckpoint:
        return self._add(checkpoint, replaces=True)

    def _built(self, name: str, saved: Definition) -> GxCheckpoint:
        actions = saved.get("actions", {})
        return GxCheckpoint(
            name=name,
            validation_definitions=list(map(self._host.validation_definitions.get, saved["validations"])),
            actions=[actions[place] for place in sorted(actions, key=int)],
            result_format=saved.get("result_format", "SUMMARY"),
        )

    def _saved(self, item: GxCheckpoint, replaces: bool) -> Definition:
        # A table and not a list, so that each action's secrets can go to the other file.
        actions = {str(place): action.to_definition() for place, action in enumerate(item.actions, 1)}
        for validation in item.validation_definitions:
            self._host.validation_definitions.include(validation, replaces)
        return {
            "validations": [validation.name for validation in item.validation_definitions],
            "result_format": without_enums(item.result_format),
            "actions": actions,
        }
