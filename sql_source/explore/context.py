"""A project folder, with its datasources, suites and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa

from sql_source.checks import Suite
from sql_source.core.config import Config, project_folder
from sql_source.core.credentials import ConnectionStringCredentials, to_url
from sql_source.core.errors import ConfigError, unknown
from sql_source.explore import batch_requests, data_docs, gx_config, suites
from sql_source.explore.assets.base import Asset, Batch
from sql_source.explore.assets.request import BatchRequest
from sql_source.explore.checkpoint import CheckpointResult
from sql_source.explore.datasources import Datasource, FileDatasource, SqlDatasource, datasource
from sql_source.explore.definitions import Definitions
from sql_source.explore.self_check import self_check
from sql_source.explore.validator import Validator
from sql_source.report import archive, site, slack

Request = BatchRequest | Asset | Mapping[str, Any] | None


def get_context(project_root_dir: str | os.PathLike[str] | None = None) -> DataContext:
    """Open a project folder: by default the nearest one with `.dlt/`, or else the working directory."""
    return DataContext(project_root_dir)


class DataContext:
    """What is added here is saved in the project, so that another process finds it by name."""

    def __init__(self, project_root_dir: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(project_root_dir).resolve() if project_root_dir else project_folder()
        self._definitions = Definitions(self.folder)
        self._datasources: dict[str, Datasource[Any]] = {}
        self._tested: dict[str, Datasource[Any]] = {}  # these give batches, but were never added
        self._checkpoints: dict[str, Checkpoint] = {}

    def __repr__(self) -> str:
        return f"<DataContext {self.folder}>"

    @property
    def config(self) -> Config:
        return Config(self.folder)

    # Datasources

    def add_sql(self, name: str, connection_string: Any, **engine_kwargs: Any) -> SqlDatasource:
        """Add a database, by URL or a dict of its parts. Every table and view in it is an asset."""
        if isinstance(connection_string, ConnectionStringCredentials | sa.URL):
            connection_string = to_url(connection_string).render_as_string(hide_password=False)
        definition = {"credentials": connection_string, "engine_kwargs": engine_kwargs}
        return cast(SqlDatasource, self._add(name, definition, keep=("assets",)))

    def add_files(self, name: str, folder: str | os.PathLike[str], **s3_options: Any) -> FileDatasource:
        """Add a folder, or `s3://bucket/prefix`. Every data file and subfolder in it is an asset."""
        definition = {"folder": os.fspath(folder), "s3_options": s3_options}
        return cast(FileDatasource, self._add(name, definition, keep=("assets",)))

    def add_datasource(self, name: str, **config: Any) -> Datasource[Any]:
        """Add a datasource from Great Expectations' settings. It replaces one of the same name."""
        return self._add(name, gx_config.datasource(config))

    def get_datasource(self, datasource_name: str) -> Any:
        return self._datasource(datasource_name)

    def _datasource(self, datasource_name: str) -> Datasource[Any]:
        if datasource_name not in self._datasources:
            if not (definition := self._definitions.get("datasources", datasource_name)):
                raise unknown("datasource", datasource_name, self.list_datasource_names(), str(self.folder))
            self._datasources[datasource_name] = datasource(datasource_name, definition, self._definitions)
        return self._datasources[datasource_name]

    def list_datasource_names(self) -> list[str]:
        return sorted({*self._datasources, *self._definitions.names("datasources")})

    def test_yaml_config(self, yaml_config: str, name: str | None = None) -> Datasource[Any]:
        """Connect, print the assets and their batches, and read from one. Nothing is saved."""
        config = gx_config.from_yaml(yaml_config)
        name = name or config.get("name") or "tested"
        tested = datasource(name, self.config.expand(gx_config.datasource(config)), None)
        for line in self_check(tested):
            print(line)
        self._tested[name] = tested
        return tested

    def _add(self, name: str, definition: dict[str, Any], keep: tuple[str, ...] = ()) -> Datasource[Any]:
        kept = {key: self._definitions.get("datasources", name, key) for key in keep}
        expanded = self.config.expand(definition) | kept
        datasource(name, expanded, None).check()
        is_saved = self._definitions.save(("datasources", name), definition, keep)
        added = self._datasources[name] = datasource(name, expanded, self._definitions if is_saved else None)
        self._tested.pop(name, None)
        return added

    # Batches

    def get_batch_list(self, batch_request: Request = None, **parts: Any) -> list[Batch]:
        """The batches for a request, which may also be given as its parts, such as `data_asset_name`."""
        request = _request(batch_request, parts)
        source = self._tested.get(request.datasource_name) or self._datasource(request.datasource_name)
        return batch_requests.batches_for(source, request)

    def find_batches(self, request: BatchRequest) -> list[Batch]:
        """Like `get_batch_list`, but finding none is an error, so that missing data cannot pass a check."""
        if batches := self.get_batch_list(request):
            return batches
        wanted = dict(request.batch_identifiers or request.data_connector_query)
        raise ConfigError(
            f"The asset {request.data_asset_name} has no batch{f' with {wanted}' if wanted else ''}. "
            "Check that its data has arrived; asset.batches() lists what there is."
        )

    def get_batch(self, batch_request: Request = None, **parts: Any) -> Batch:
        """The last batch that matches."""
        return self.find_batches(_request(batch_request, parts))[-1]

    def get_validator(
        self,
        batch_request: Request = None,
        expectation_suite_name: str | None = None,
        *,
        expectation_suite: Suite | None = None,
        create_expectation_suite_with_name: str | None = None,
        **parts: Any,
    ) -> Validator:
        """A validator on the last batch that matches, with the saved suite of that name or a new one."""
        request = _request(batch_request, parts)
        name = create_expectation_suite_with_name or expectation_suite_name or request.data_asset_name
        if expectation_suite is None:
            is_saved = not create_expectation_suite_with_name and suites.path(self.folder, name).exists()
            expectation_suite = self.get_expectation_suite(name) if is_saved else Suite(name)
        return Validator(self.get_batch(request), expectation_suite, self, request)

    # Suites

    def add_or_update_expectation_suite(
        self, expectation_suite_name: str | None = None, expectation_suite: Suite | None = None
    ) -> Suite:
        """Save a suite, or an empty one, in place of any of that name."""
        suite = expectation_suite or Suite()
        suite.name = expectation_suite_name or suite.name
        suite.save(suites.path(self.folder, suite.name))
        return suite

    def get_expectation_suite(self, expectation_suite_name: str) -> Suite:
        return suites.load(self.folder, expectation_suite_name)

    # Checkpoints

    def add_or_update_checkpoint(
        self,
        name: str,
        validator: Validator | None = None,
        *,
        batch_request: Request = None,
        expectation_suite_name: str | None = None,
        validations: Sequence[Mapping[str, Any]] = (),
    ) -> Checkpoint:
        """Pair batch requests with suites. A validator gives both, and its suite is saved as it stands."""
        if validator:
            validator.save_expectation_suite(suites.path(self.folder, validator.expectation_suite.name))
            batch_request = batch_request or validator.batch_request
            expectation_suite_name = validator.expectation_suite.name
        shared = {"batch_request": batch_request, "expectation_suite_name": expectation_suite_name}
        self._checkpoints[name] = checkpoint = self._checkpoint(
            name, [shared | dict(v) for v in validations or [{}]]
        )
        saved = [
            {"expectation_suite_name": suite, "batch_request": request.to_json()}
            for request, suite in checkpoint.validations
        ]
        self._definitions.save(("checkpoints", name), {"validations": saved})
        return checkpoint

    def get_checkpoint(self, name: str) -> Checkpoint:
        if name in self._checkpoints:
            return self._checkpoints[name]
        if not (definition := self._definitions.get("checkpoints", name)):
            raise unknown("checkpoint", name, self.list_checkpoints(), str(self.folder))
        return self._checkpoint(name, definition.get("validations", [definition]))

    def list_checkpoints(self) -> list[str]:
        return sorted({*self._checkpoints, *self._definitions.names("checkpoints")})

    def run_checkpoint(self, checkpoint_name: str, **options: Any) -> CheckpointResult:
        return self.get_checkpoint(checkpoint_name).run(**options)

    def _checkpoint(self, name: str, validations: Sequence[Mapping[str, Any]]) -> Checkpoint:
        if not all(each.get("batch_request") and each.get("expectation_suite_name") for each in validations):
            raise ConfigError(
                f"The checkpoint {name} needs a validator from get_validator, "
                "or else a batch_request and an expectation_suite_name."
            )
        pairs = [
            (_request(each["batch_request"], {}), each["expectation_suite_name"]) for each in validations
        ]
        return Checkpoint(self, name, pairs)

    # Data Docs

    def build_data_docs(self) -> dict[str, str]:
        """Bring the site up to date, and return its address by the site's name."""
        return {"local_site": data_docs.build_data_docs(self.config).as_uri()}


@dataclass(frozen=True)
class Checkpoint:
    context: DataContext
    name: str
    validations: Sequence[tuple[BatchRequest, str]]  # each with the name of its suite

    def run(
        self,
        batch_request: BatchRequest | None = None,
        result_format: Any = "SUMMARY",
        parameters: Mapping[str, Any] | None = None,
    ) -> CheckpointResult:
        """Validate every batch as it is now. The results go to Data Docs, and to Slack if that is set up."""
        results = []
        for request, suite_name in self.validations:
            suite: Suite = self.context.get_expectation_suite(suite_name).filled(parameters)
            for batch in self.context.find_batches(batch_request or request):
                results.append((batch, Validator(batch, suite, self.context).validate(None, result_format)))
        records = [(batch.asset.name, batch.identifiers, validation) for batch, validation in results]
        archive.save_validation(self.context.config, self.name, records)
        slack.notify_validation(self.context.config, self.name, records)
        site.keep_current(self.context.config)
        return CheckpointResult(self.name, results)


def _request(given: Request, parts: Mapping[str, Any]) -> BatchRequest:
    given = given.build_batch_request() if isinstance(given, Asset) else given
    merged = {**(vars(given) if isinstance(given, BatchRequest) else given or {}), **parts}
    known = [field.name for field in fields(BatchRequest)]
    for name in merged.keys() - known:
        raise unknown("argument", name, known, "a batch request")
    if "datasource_name" not in merged:
        raise ConfigError("Give a batch_request, or a datasource_name and a data_asset_name.")
    return BatchRequest(**{name: value for name, value in merged.items() if value is not None})
