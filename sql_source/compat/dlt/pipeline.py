"""A pipeline with the arguments and methods of dlt's."""

from __future__ import annotations

import datetime as dt
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sql_source.compat.dlt import columns as column_hints
from sql_source.compat.dlt import decorators, destinations, left_out
from sql_source.compat.dlt.arguments import check_table_format, refusal, translated
from sql_source.compat.dlt.dataset import DltDataset, DltSqlClient
from sql_source.compat.dlt.resources import DltResource
from sql_source.compat.dlt.results import DltLoadInfo, DltSchema
from sql_source.core.config import Config, flag, project_folder
from sql_source.core.errors import ConfigError, SqlSourceError, unknown
from sql_source.core.info import LoadInfo
from sql_source.destinations import registry, state
from sql_source.destinations.duck.store import DuckDb
from sql_source.pipelines import attempts, last_run, packages
from sql_source.pipelines.gathering import gather, is_loadable
from sql_source.pipelines.pipeline import Pipeline, activity
from sql_source.sources.resource import Resource

logger = logging.getLogger("sql_source")


class DltPipeline(Pipeline):
    @translated(
        "pipeline_salt", "staging", "import_schema_path", "export_schema_path", onto=Pipeline.__init__
    )
    def __init__(
        self,
        *,
        dev_mode: bool = False,
        full_refresh: bool = False,
        refresh: str | None = None,
        **options: Any,
    ) -> None:
        destination = options.get("destination") or Config().get("destination_type")
        super().__init__(**options | {"destination": destinations.named(destination)})
        self.refresh = refresh
        self.dev_mode = bool(
            dev_mode or full_refresh or self.config.value("dev_mode", kind=flag, default=False)
        )
        self.last_trace: DltLoadInfo | None = None
        self._has_arguments = any(options.values())  # one with none is made anew, from today's settings
        self._suffix = f"_{dt.datetime.now(dt.timezone.utc):%Y%m%d%H%M%S%f}" if self.dev_mode else ""
        self.dataset_name += self._suffix
        _refuse_unread_settings(self.config, self.pipeline_name)

    def __getattr__(self, name: str) -> Any:
        return left_out.attribute(self, name, left_out.PIPELINE)

    @translated("staging", "schema", onto=Pipeline.run)
    def run(
        self,
        *,
        destination: Any = None,
        dataset_name: str | None = None,
        credentials: Any = None,
        columns: Any = None,
        loader_file_format: str | None = None,
        table_format: str | None = None,
        **options: Any,
    ) -> DltLoadInfo:
        """`destination`, `dataset_name` and `credentials` hold for later runs too."""
        self._move(destination, dataset_name, credentials)
        return _as_dlt_info(
            super().run(**self._translated(options, columns, loader_file_format, table_format))
        )

    @translated("parent_table_name", "schema", "max_parallel_items", "workers", onto=Pipeline.extract)
    def extract(
        self,
        *,
        columns: Any = None,
        loader_file_format: str | None = None,
        table_format: str | None = None,
        **options: Any,
    ) -> DltLoadInfo:
        return _as_dlt_info(
            super().extract(**self._translated(options, columns, loader_file_format, table_format))
        )

    @translated("workers")
    def normalize(self) -> DltLoadInfo | None:
        """`extract` has done this step already, and this returns its summary."""
        return self.last_trace

    @translated("workers", onto=Pipeline.load)
    def load(
        self,
        *,
        destination: Any = None,
        dataset_name: str | None = None,
        credentials: Any = None,
        raise_on_failed_jobs: bool = True,
        **options: Any,
    ) -> DltLoadInfo:
        """With `raise_on_failed_jobs=False`, a table that fails shows only in the summary."""
        place = self.destination, self.dataset_name
        has_packages = self.has_pending_data
        self._move(destination, dataset_name, credentials)
        if has_packages and place != (self.destination, self.dataset_name):
            self.destination, self.dataset_name = place
            raise ConfigError(
                "A package loads where it was extracted for. Give pipeline() the destination and dataset."
            )
        try:
            return _as_dlt_info(super().load(**options))
        except SqlSourceError as error:
            if raise_on_failed_jobs is not False or not (error.info and error.info.tables):
                raise
            return _as_dlt_info(error.info)

    def drop(self, *tables: str, source: Any = None, pipeline_name: str | None = None) -> list[str]:
        """Drop these tables, with their quarantine, archive and marks. See `drop_all`."""
        if pipeline_name or not tables:
            raise ConfigError(
                "In dlt, drop() only forgets local files, and ours drops tables. Name the tables, or call "
                "drop_all(). To load again from nothing, run with refresh='drop_data'."
            )
        return super().drop(*tables, source=source)

    def drop_all(self, source: Any = None) -> list[str]:
        """Drop every table that the pipeline has loaded. `source` is for removing a replication slot."""
        return super().drop(source=source)

    @translated("with_partial_loads")
    def drop_pending_packages(self) -> None:
        super().drop_pending_packages()

    @translated("schema_name")
    def sql_client(self) -> DltSqlClient:
        is_duckdb = isinstance(self.destination, DuckDb)
        return DltSqlClient(lambda: self.open(write=True), self.dataset_name, is_duckdb)

    @translated("schema")
    def dataset(self) -> DltDataset:
        return DltDataset(self.open)

    @translated("staging")
    def sync_destination(self, destination: Any = None, *, dataset_name: str | None = None) -> None:
        """The state is only in the destination, so there is nothing to bring from there."""
        self._move(destination, dataset_name, None)

    def activate(self) -> None:
        activity.latest = self

    def deactivate(self) -> None:
        activity.latest = None if activity.latest is self else activity.latest

    @property
    def has_pending_data(self) -> bool:
        return bool(packages.pending(self.packages_dir))

    @property
    def first_run(self) -> bool:
        return not self.state["tables"]

    @property
    def has_data(self) -> bool:
        return self.has_pending_data or not self.first_run

    @property
    def default_schema(self) -> DltSchema:
        with self.open() as store:
            found = {name: store.tables().get(name.lower()) for name in state.read(store, self.pipeline_name)}
        tables = {
            name: {"name": name, "columns": column_hints.described(t.columns)}
            for name, t in found.items()
            if t
        }
        return DltSchema(self.pipeline_name, tables)

    def _move(self, destination: Any, dataset_name: str | None, credentials: Any) -> None:
        if destination:
            self.destination = registry.resolve(destinations.named(destination))
        if credentials:
            self.destination = replace(self.destination, credentials=credentials)  # type: ignore[type-var]
        if dataset_name:
            self.dataset_name = self._naming(dataset_name) + self._suffix

    def _translated(
        self, options: dict[str, Any], columns: Any, file_format: str | None, table_format: str | None
    ) -> dict[str, Any]:
        check_table_format(table_format)
        if file_format not in (None, "parquet") and isinstance(self.destination, registry.Filesystem):
            raise refusal(
                f"loader_file_format {file_format!r}", "The files are Parquet, in Delta Lake tables."
            )
        if options.get("data") is None:
            return options
        resources = [DltResource.of(each) for each in _gathered(options["data"], options.get("table_name"))]
        if not resources and options.get("table_name") and options.get("write_disposition") == "replace":
            resources = [decorators.resource([], options["table_name"])]  # no rows, which empty the table
        for each in resources:
            each.apply_hints(columns=columns)
            if self.dev_mode and each.hints.changes == "log":  # its slot would outlive the trial
                each.apply_hints(changes="scan")
                each.hints = replace(each.hints, may_lack_key=True)
        return options | {"data": resources, "refresh": options.get("refresh") or self.refresh}

    def _new_info(self, load_id: str | None = None) -> LoadInfo:
        self.last_trace = DltLoadInfo(**vars(super()._new_info(load_id)))
        return self.last_trace


def _refuse_unread_settings(config: Config, name: str) -> None:
    """Refuse dlt's per-pipeline settings. Ignoring them would use the wrong source or destination."""
    for path in ((name, "sources"), (name, "destination"), ("pipelines", name), ("dataset_name_layout",)):
        if config.get(*path):
            remedy = "Settings are the same for every pipeline. Pass what is this one's own as arguments."
            raise refusal(f"setting {'.'.join(path)}", remedy)


def _gathered(data: Any, table_name: str | None) -> list[Resource]:
    """dlt also takes a source or a generator function that is yet to be called, and rows in batches."""
    if hasattr(data, "clone") and callable(data) and not is_loadable(data):
        data = data()
    if callable(data) and not is_loadable(data):
        return gather(decorators.resource(data, table_name), None)
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        table_name, data = (
            table_name or getattr(data, "__name__", "").strip("<>").replace("genexpr", ""),
            list(data),
        )
    if isinstance(data, list | tuple) and data and not isinstance(data[0], dict):
        if is_loadable(data[0]) or callable(data[0]):
            return [each for item in data for each in _gathered(item, None)]
        return [decorators.resource(data, table_name)]
    return gather(data, table_name)


def _as_dlt_info(info: LoadInfo) -> DltLoadInfo:
    assert isinstance(info, DltLoadInfo)
    return info


@translated(onto=DltPipeline)
def pipeline(**options: Any) -> DltPipeline:
    """With `dev_mode`, the dataset is a new one. `refresh` holds for every run.

    With no arguments, this is the pipeline that was made or run last, as in dlt.
    """
    latest = activity.latest
    if options or not (isinstance(latest, DltPipeline) and latest._has_arguments):
        return DltPipeline(**options)
    return latest if latest.config.folder == project_folder() else DltPipeline()


@translated("pipeline_salt", "staging", onto=Pipeline)
def attach(**options: Any) -> DltPipeline:
    """A pipeline that has run in this project, with the destination and dataset of its last run."""
    config, name = Config(), options.get("pipeline_name") or pipeline().pipeline_name
    if not (last := last_run.read(config, name)):
        raise unknown("pipeline", name, last_run.names(config), "this project")
    found = attempts.as_last_run(
        config, name, last, destinations.named(options.get("destination")), options.get("dataset_name")
    )
    place = {"destination": found.destination, "dataset_name": found.dataset_name}
    return DltPipeline(**{"pipeline_name": name, "pipelines_dir": found.pipelines_dir} | options | place)


def run(data: Any, **options: Any) -> DltLoadInfo:
    """Run the current pipeline. It takes the arguments of `Pipeline.run`."""
    return pipeline().run(data, **options)


def log_progress(*args: Any, **options: Any) -> str:
    """dlt's options for the look of its progress have no effect."""
    return "log"


def bar(*args: Any, **options: Any) -> str:
    return "auto"
