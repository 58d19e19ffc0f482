"""`get_context`, and our context with the collections of Great Expectations 1.x on top."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sql_source.checks import Suite
from sql_source.checks.declare import one_of
from sql_source.compat.gx.assets import GxBatchRequest
from sql_source.compat.gx.batch import GxBatch
from sql_source.compat.gx.checkpoint import GxCheckpoints, ValidationDefinitions
from sql_source.compat.gx.data_sources import GxDataSource, GxDataSources
from sql_source.compat.gx.errors import left_out
from sql_source.compat.gx.gx_folder import FOLDER_NAMES, GxFolder
from sql_source.compat.gx.shelf import Shelf, SuiteFiles, TomlSection
from sql_source.compat.gx.suite import ExpectationSuite, GxSuites
from sql_source.core.errors import unknown
from sql_source.explore import data_docs
from sql_source.explore.context import DataContext
from sql_source.explore.datasources import Datasource
from sql_source.explore.validator import Validator
from sql_source.report import archive, site
from sql_source.report.record import Record

Folder = str | os.PathLike[str] | None

_SITE = "local_site"
_ONE_SITE = f"There is one site, {_SITE}, in {archive.SITE}. Copy that folder to publish it."
_STORES = "Definitions are kept in .dlt/ and expectations/, and results in uncommitted/."
_CLOUD = 'Use mode="file" or mode="ephemeral".'
_LEFT_OUT = {
    **dict.fromkeys(("add_data_docs_site", "update_data_docs_site", "delete_data_docs_site"), _ONE_SITE),
    "list_data_docs_sites": _ONE_SITE,
    **dict.fromkeys(("add_store", "stores", "update_project_config", "validation_results_store"), _STORES),
    "sources": "Use context.data_sources, or context.add_sql and context.add_files.",
    "assistants": "sql_source.profile(data) proposes a suite.",
}


def get_context(
    project_root_dir: Folder = None,
    *,
    mode: str | None = None,
    context_root_dir: Folder = None,
    runtime_environment: Mapping[str, Any] | None = None,
    **others: Any,
) -> GxContext:
    """Open a project folder: by default the nearest one with `.dlt/`, or else the working directory.

    `mode` says where `data_sources`, `suites`, `validation_definitions` and `checkpoints` are kept:
    "file" saves them in the project, and "ephemeral" keeps them in memory.
    """
    for name, value in others.items():
        if name != "project_config" and not name.startswith("cloud_"):
            raise unknown("argument", name, ("project_root_dir", "mode", "context_root_dir"), "get_context")
        if value:
            raise left_out(name, _STORES if name == "project_config" else _CLOUD)
    if mode == "cloud":
        raise left_out("The cloud mode", _CLOUD)
    one_of("mode", mode or "file", ("file", "ephemeral"))
    return GxContext(project_root_dir, mode, context_root_dir, runtime_environment or {})


class GxContext(DataContext):
    def __init__(
        self,
        project_root_dir: Folder = None,
        mode: str | None = None,
        context_root_dir: Folder = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        root = Path(context_root_dir).resolve() if context_root_dir else None
        super().__init__(project_root_dir or (root.parent if root and root.name in FOLDER_NAMES else root))
        if mode == "ephemeral":
            self._gx = None
        elif root or project_root_dir:
            self._gx = GxFolder.among([root] if root else [self.folder / name for name in FOLDER_NAMES])
        else:
            self._gx = GxFolder.nearest(self.folder)
        self._asked_mode = mode or ("file" if self._gx or root or project_root_dir else None)
        self._variables = variables or {}
        self._results: list[Record] = []  # those that wait in memory until Data Docs are built
        # Programs turn off progress bars and analytics here. There are none, so it has no effect.
        self.variables = SimpleNamespace(progress_bars=None, analytics_enabled=False, save=lambda: None)
        if mode == "file" and not self._gx:
            self._remember_file_mode()

    @functools.cached_property
    def _mode(self) -> str | None:
        """With no mode, new objects stay in memory, and the project's saved ones can be read and changed."""
        return self._asked_mode or self._definitions.get("gx").get("mode")

    @property
    def mode(self) -> str:
        return self._mode or "ephemeral"

    @property
    def root_directory(self) -> str:
        return str(self.folder)

    @functools.cached_property
    def data_sources(self) -> GxDataSources:
        shelf = self._shelf("data source", "datasources", self._gx and self._gx.data_sources)
        return GxDataSources(shelf, self, self.expand)

    @functools.cached_property
    def suites(self) -> GxSuites:
        theirs = self._gx.suites if self._gx else None
        return GxSuites(Shelf("suite", SuiteFiles(self.folder), theirs, self._mode))

    @functools.cached_property
    def validation_definitions(self) -> ValidationDefinitions:
        theirs = self._gx and self._gx.validation_definitions
        return ValidationDefinitions(self._shelf("validation definition", "gx_validations", theirs), self)

    @functools.cached_property
    def checkpoints(self) -> GxCheckpoints:
        return GxCheckpoints(
            self._shelf("checkpoint", "gx_checkpoints", self._gx and self._gx.checkpoints), self
        )

    def expand(self, value: Any) -> Any:
        """A value with each `${name}` filled in, also from `config_variables.yml`."""
        return self.config.expand(value, {**(self._gx.variables if self._gx else {}), **self._variables})

    def convert_to_file_context(self) -> GxContext:
        """Save everything in the project, and go on doing so."""
        shelves = [
            c.shelf for c in (self.data_sources, self.suites, self.validation_definitions, self.checkpoints)
        ]
        for shelf in shelves:
            shelf.refuse_to_overwrite()
        for shelf in shelves:
            shelf.persist()
        self._remember_file_mode()
        self._mode = "file"
        return self

    def enable_analytics(self, enable: bool | None = None) -> None:
        """It has no effect, since nothing is ever sent."""

    def __getattr__(self, name: str) -> Any:
        if name in _LEFT_OUT:
            raise left_out(f"context.{name}", _LEFT_OUT[name])
        return object.__getattribute__(self, name)

    # Our own methods, which also find the objects above

    def get_datasource(self, datasource_name: str = "", *, name: str = "") -> Any:
        """The kind of object that adding it gave. 0.x and 1.x differ in the argument's name."""
        name = name or datasource_name
        return self._gx_data_source(name) or super().get_datasource(name)

    def _datasource(self, datasource_name: str) -> Datasource[Any]:
        found = self._gx_data_source(datasource_name)
        return found.source if found else super()._datasource(datasource_name)

    def _gx_data_source(self, name: str) -> GxDataSource | None:
        if name in self._datasources or name not in self.data_sources.shelf.names():
            return None
        found = self.data_sources.get(name)
        return found if "type" in found.definition else None  # or else `add_sql` or `add_files` made it

    def list_datasources(self) -> list[dict[str, str]]:
        return [{"name": name, "type": each.type} for name, each in self.data_sources.all().items()]

    def get_expectation_suite(self, expectation_suite_name: str) -> Suite:
        if self.suites.shelf.is_outside_project(expectation_suite_name):
            return Suite.load(self.suites.shelf.read(expectation_suite_name))
        return super().get_expectation_suite(expectation_suite_name)

    def get_validator(
        self, batch_request: Any = None, expectation_suite_name: str | None = None, **options: Any
    ) -> Validator:
        name, suite = expectation_suite_name, options.pop("expectation_suite", None)
        if isinstance(suite, ExpectationSuite):
            suite = suite.to_suite()
        is_gx = isinstance(batch_request, GxBatchRequest) or isinstance(options.get("batch"), GxBatch)
        is_new = options.get("create_expectation_suite_with_name")
        if suite is None and name and not is_new and name in self.suites.shelf.names():
            suite = self.get_expectation_suite(name)
        if not is_gx:
            return super().get_validator(batch_request, name, expectation_suite=suite, **options)
        batch = options.get("batch") or batch_request.definition.get_batch(batch_request.options)
        return Validator(batch.batch, suite or Suite(is_new or name or batch.batch.asset.name), self)

    # Data Docs

    def keep_result(self, record: Record) -> None:
        self._results.append(record)
        if self.mode == "file":
            self._archive_results()
            site.keep_current(self.config)

    def build_data_docs(
        self,
        site_names: Sequence[str] | str | None = None,
        resource_identifiers: Any = None,
        dry_run: bool = False,
        build_index: bool = True,
    ) -> dict[str, str]:
        """Bring the whole site up to date, and return its address by the site's name."""
        for name in [site_names] if isinstance(site_names, str) else site_names or ():
            if name != _SITE:
                raise left_out(f"The Data Docs site {name}", _ONE_SITE)
        if dry_run:
            raise left_out("A dry run of build_data_docs", _ONE_SITE)
        self._archive_results()
        names = {*self.suites.shelf.names(), *SuiteFiles(self.folder).names()}
        index = data_docs.build_data_docs(self.config, sorted(names), self.get_expectation_suite)
        return {_SITE: index.as_uri()}

    def get_docs_sites_urls(
        self,
        resource_identifier: Any = None,
        site_name: str | None = None,
        only_if_exists: bool = True,
        site_names: Sequence[str] | None = None,
    ) -> list[dict[str, str]]:
        """The address is that of the first page, which leads to every suite and result."""
        sites = self.build_data_docs(site_name or site_names)
        return [{"site_name": name, "site_url": url} for name, url in sites.items()]

    def open_data_docs(
        self, resource_identifier: Any = None, site_name: str | None = None, only_if_exists: bool = True
    ) -> None:
        import webbrowser

        webbrowser.open(self.build_data_docs(site_name)[_SITE])

    def view_validation_result(self, result: Any) -> None:
        """Open Data Docs, whose first page leads to the result."""
        self.open_data_docs()

    def _archive_results(self) -> None:
        while self._results:
            archive.save_record(self.config, self._results.pop(0))

    def _shelf(self, kind: str, section: str, theirs: Any) -> Shelf[dict[str, Any]]:
        return Shelf(kind, TomlSection(self._definitions, section), theirs, self._mode)

    def _remember_file_mode(self) -> None:
        """As with a `gx/` folder, a plain `get_context()` in this project is then in file mode too."""
        self._definitions.save(("gx",), {"mode": "file"})
