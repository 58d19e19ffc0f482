"""The pipeline: a name, a destination and a dataset, and the runs that load it."""

from __future__ import annotations

import datetime as dt
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sql_source.core import naming
from sql_source.core.attempt import supervisor
from sql_source.core.config import Config, flag, running_script
from sql_source.core.errors import ConfigError, SqlSourceError, unknown
from sql_source.core.health import PipelineHealth
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.destinations import registry, state
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Destination, Store
from sql_source.pipelines import last_run, news, packages
from sql_source.pipelines.context import RunContext, RunOptions
from sql_source.pipelines.dataset import Dataset, SqlClient
from sql_source.pipelines.gathering import for_run
from sql_source.pipelines.monitor import Monitor
from sql_source.pipelines.reconcile import Comparison, Reconciliation, reconcile
from sql_source.pipelines.replay import QuarantineSource
from sql_source.pipelines.run import Run
from sql_source.pipelines.table_names import table_names
from sql_source.pipelines.watch import Watch
from sql_source.report import archive, progress, retention, site
from sql_source.sources.hints import Contract, WriteDisposition
from sql_source.sources.resource import Resource, Source
from sql_source.sources.sql.log.subscriber import remember
from sql_source.sources.sql.source import SqlTableSource
from sql_source.staging import quarantine

_REFRESH_MODES = ("drop_data", "drop_resources", "drop_sources")
_STOPPED = "The run was stopped."


@dataclass
class Activity:
    """What this process has done, by which `attempts` tells whose failure an error is."""

    latest: Pipeline | None = None  # the last that was made or run
    # The sources that each pipeline has loaded from, by its project's folder and its name.
    addresses: dict[tuple[Path, str], set[str]] = field(default_factory=dict)
    error: BaseException | None = None  # the last that a pipeline recorded


activity = Activity()


class Pipeline:
    """Loads sources into one dataset. Its state is in the destination, under its name, so keep both the same.

    Args:
        pipeline_name: By default, the script's name.
        destination: A name such as "duckdb", or `registry.duckdb("out.duckdb")`.
        dataset_name: The schema in the destination. By default, `<pipeline_name>_dataset`.
        pipelines_dir: Where pending packages wait. By default, `.dlt/pipelines` in the project.
        progress: "auto" for a bar on a terminal and lines in a log, "log" for lines, or None.
        load_columns: Add `_dlt_load_id` and `_loaded_at` to every row that a run writes.
    """

    def __init__(
        self,
        pipeline_name: str | None = None,
        destination: str | Destination | None = None,
        dataset_name: str | None = None,
        pipelines_dir: str | Path | None = None,
        progress: str | bool | None = "auto",
        *,
        load_columns: bool | None = None,
    ) -> None:
        self.config = config = Config()
        script = running_script()
        self.pipeline_name: str = (
            pipeline_name or config.get("pipeline_name") or (script.stem if script else "pipeline")
        )
        if set(self.pipeline_name) & set("/\\\0") or self.pipeline_name.startswith("."):
            raise ConfigError(
                f"The pipeline name {self.pipeline_name!r} names a file too. Use letters, digits and _."
            )
        self.destination = registry.resolve(destination or config.get("destination_name") or "duckdb")
        self._naming = naming.convention(
            config.get("naming") or config.get("schema", "naming") or "snake_case"
        )
        self.dataset_name = self._naming(
            dataset_name or config.get("dataset_name") or f"{self.pipeline_name}_dataset"
        )
        self.pipelines_dir = Path(
            pipelines_dir or config.folder / (config.get("pipelines_dir") or ".dlt/pipelines")
        ).resolve()
        self.progress = config.get("progress") or progress if progress == "auto" else progress
        if load_columns is None:
            load_columns = config.value("load_columns", kind=flag, default=False)
        self.load_columns = load_columns
        self.made_by: dict[str, Any] = {"script": script and config.portable(script)}
        self._extracted: list[Resource] = []
        activity.latest = self
        activity.addresses.pop((config.folder, self.pipeline_name), None)

    def __repr__(self) -> str:
        return f"<Pipeline {self.pipeline_name}, dataset {self.dataset_name}>"

    def run(
        self,
        data: Any = None,
        *,
        write_disposition: WriteDisposition | None = None,
        table_name: str | None = None,
        primary_key: str | Sequence[str] | None = None,
        refresh: str | bool | None = None,
        schema_contract: Contract | None = None,
        atomic: bool = False,
        dry_run: bool = False,
        executor: Executor | None = None,
        source_moved: bool = False,
    ) -> LoadInfo:
        """Read, check and load. A table that fails stays as it was, the others go on, and then this raises.

        Args:
            data: A source, a resource or a list of them; or rows in memory, with `table_name`.
            refresh: "drop_data" or "drop_resources" reloads these tables from nothing. "drop_sources" also
                drops the other tables that came from the same schema.
            schema_contract: "freeze" refuses a change of columns or types.
            atomic: Publish every table, or none.
            dry_run: Read and judge, but write nothing.
            executor: Read large tables in ranges, on its workers.
            source_moved: The source is the same data at a new address, so the marks still hold.

        The other arguments override each resource's hints.
        """
        if data is None:
            return self._load_packages([], dry_run)
        resources = for_run(data, self.config, table_name, write_disposition, primary_key, schema_contract)
        if (script := supervisor.get()) and script.refresh is not None:
            resources, refresh = _named(resources, script.refresh), refresh or True
        options = RunOptions(atomic, dry_run, _is_refresh(refresh), source_moved, executor)
        if not dry_run and packages.pending(self.packages_dir):
            self.load(resources)
        with self._running(options, None if dry_run else resources) as run:
            run.load(tables := run.tables(resources))
            if not dry_run:
                self._note_last_run(run.info, tables)
            if refresh == "drop_sources" and not (dry_run or run.errors):
                schemas = {resource.source.origin[:2] for resource in resources}
                others = [name for name in run.states if name not in run.info.tables]
                run.drop(
                    [name for name in others if run.states[name].origin[:2] in schemas], with_archives=False
                )
        return run.info

    def extract(
        self,
        data: Any,
        *,
        write_disposition: WriteDisposition | None = None,
        table_name: str | None = None,
        primary_key: str | Sequence[str] | None = None,
        refresh: str | bool | None = None,
        schema_contract: Contract | None = None,
        executor: Executor | None = None,
    ) -> LoadInfo:
        """Read and check into a pending package on disk. `load`, or the next `run`, commits it."""
        resources = for_run(data, self.config, table_name, write_disposition, primary_key, schema_contract)
        options = RunOptions(dry_run=True, is_extract=True, refresh=_is_refresh(refresh), executor=executor)
        self._extracted = resources + self._extracted
        with self._running(options, resources) as run:
            tables = run.tables(resources)
            packages.extract(run, tables, self.packages_dir)
            for table in run.info.tables.values():
                table.status = "extracted" if table.status == "checked" else table.status
            self._note_last_run(run.info, tables)
        return run.info

    def load(self, source: Any = None) -> LoadInfo:
        """Commit the pending packages. In a new process, one with an `add_check` needs its `source`."""
        return self._load_packages([] if source is None else for_run(source, self.config), dry_run=False)

    def drop_pending_packages(self) -> None:
        for extract in packages.pending(self.packages_dir):
            for package in extract:
                package.remove()

    def reconcile(
        self, source: Any, repair: bool = False, *, keys_only: bool = False, allow_empty: bool = False
    ) -> Reconciliation:
        """Compare each table with its whole source, and report missing, extra and changed rows.

        Args:
            repair: Mend them, through the maps and checks.
            keys_only: Read only the keys, which finds missing and extra rows but not changed ones.
            allow_empty: Let a repair empty a table whose source has no rows.
        """
        asked, differences = Comparison(repair, keys_only, allow_empty), None
        try:
            with self._running(RunOptions(dry_run=not repair)) as run:
                found = reconcile(run, for_run(source, self.config), asked)
                differences = None if repair else news.of_differences(run, found.tables, keys_only)
        finally:  # one table's error must not hide how the others differ
            if differences:
                self._monitor.record_alone(differences)
                site.keep_current(self.config)
        return found

    def replay_quarantine(self, source: Any) -> LoadInfo:
        """Judge the quarantined rows again under the source's checks, and load those that pass now."""
        with self._running(RunOptions()) as run:
            present = run.store.tables().keys()
            tables = {
                name: each.with_source(QuarantineSource(each.source, run.store, name, run.states[name]))
                for name, each in self.by_table(source, run.states).items()
                if name in run.states and {name.lower(), name.lower() + quarantine.SUFFIX} <= present
            }
            run.load(tables)
        return run.info

    def drop(self, *tables: str, source: Any = None) -> list[str]:
        """Drop these tables, or all that the pipeline loaded, with their quarantine, archive and marks.

        A table that another pipeline also loads stays, and only this pipeline's claim on it goes.
        A replication slot goes with its last table. `source` gives the credentials for that, if they are not
        configured. Returns the tables that were dropped.
        """
        known = self.state["tables"].keys() | self.status().tables.keys()  # some may have only ever failed
        self._refuse_unknown(tables, known)
        chosen = list(tables or sorted(known))
        for resource in [] if source is None else for_run(source, self.config):
            if isinstance(resource.source, SqlTableSource):
                remember(resource.source.database)
        with self._running(RunOptions(), dropping=chosen) as run:
            shared = run.drop([name for name in chosen if name in run.states], with_archives=True)
        return [name for name in chosen if name not in shared]

    def purge(self, *tables: str) -> list[str]:
        """Drop the `<table>__deleted` of these tables, or of all. Returns the tables that had one."""
        self._refuse_unknown(tables, self.state["tables"])
        with self._running(RunOptions()) as run:
            return run.purge(list(tables or run.states))

    def status(self) -> PipelineHealth:
        """Whether each table is right now, and if not, since when, why, and what to do.

        While the destination cannot be read, as when a run holds its file, the local record answers.
        """
        return self._monitor.status()

    def record_failure(
        self, error: BaseException, tables: Collection[str] | None = None, *, is_local: bool = False
    ) -> None:
        """Record and post that a scheduled load failed before `run`, as `scheduled` does for a script.

        Args:
            tables: Those that it would have loaded. By default, all that this script loads.
            is_local: Leave the destination alone. The next run brings it up to date.
        """
        activity.error = error
        if tables is None and (last := last_run.read(self.config, self.pipeline_name)):
            tables = last.made_by(self.made_by)
        info = self._new_info()
        info.error = news.text_of(error) or _STOPPED
        archive.save_run(self.config, info)
        record = self._monitor.record_locally if is_local else self._monitor.record_alone
        record(news.of_failure(error, tables))
        site.keep_current(self.config)

    @property
    def state(self) -> dict[str, Any]:
        """What the destination remembers, by table. `mark` is how far its cursor has got."""
        with self.open() as store:
            states = state.read(store, self.pipeline_name)
        tables = {
            name: {"mark": saved.position.mark, "version": saved.version, **saved.to_json()}
            for name, saved in states.items()
        }
        names = {"pipeline_name": self.pipeline_name, "dataset_name": self.dataset_name}
        return {**names, "format_version": state.FORMAT_VERSION, "tables": tables}

    def sql_client(self) -> SqlClient:
        return SqlClient(lambda: self.open(write=True))

    def dataset(self) -> Dataset:
        return Dataset(self.open)

    def open(self, *, write: bool = False) -> closing[Store]:
        """The destination, for a `with` block."""
        return closing(self.destination.open(self.pipeline_name, self.dataset_name, self.config, write=write))

    def by_table(self, source: Any, states: dict[str, TableState]) -> dict[str, Resource]:
        """The source's resources with their configured hints, by their tables' names in the destination."""
        return table_names(for_run(source, self.config), states, self._naming)

    @property
    def working_dir(self) -> Path:
        return self.pipelines_dir / self.pipeline_name / naming.file_name(self.dataset_name)

    @property
    def packages_dir(self) -> Path:
        return self.working_dir / "packages"

    @property
    def _monitor(self) -> Monitor:
        return Monitor(self.config, self.pipeline_name, self.dataset_name, self.destination)

    def _refuse_unknown(self, tables: Sequence[str], known: Collection[str]) -> None:
        for name in set(tables).difference(known):
            raise unknown("table", name, known, f"pipeline {self.pipeline_name}")

    def _load_packages(self, sources: list[Resource], dry_run: bool) -> LoadInfo:
        tables: dict[str, TableInfo] = {}
        for extract in packages.pending(self.packages_dir) or [[]]:
            options = RunOptions(dry_run=dry_run, refresh=any(each.manifest.is_refresh for each in extract))
            with self._running(
                options, None if dry_run else [], extract[0].load_id if extract else None
            ) as run:
                packages.load(run, extract, sources + self._extracted)
            run.info.tables = tables = tables | run.info.tables
        if not dry_run:
            self._extracted = []
        return run.info

    def _note_last_run(self, info: LoadInfo, tables: dict[str, Resource]) -> None:
        config = self.config
        kind = next((kind for kind, made in registry.BY_NAME.items() if made is type(self.destination)), "")
        notes = {
            name: {
                "made_by": self.made_by,
                "origin": last_run.digest(each.source.origin),
                "rules": bool(each.step_names),
            }
            for name, each in tables.items()
        }
        loaded = [
            name
            for name, each in tables.items()
            if info.tables[name].status in ("loaded", "extracted") and not each.hints.is_backfill
        ]
        place = (
            kind,
            config.portable(info.destination),
            self.dataset_name,
            config.portable(self.pipelines_dir),
        )
        last_run.save(config, self.pipeline_name, last_run.LastRun(*place, notes), loaded)

    def _new_info(self, load_id: str | None = None) -> LoadInfo:
        now = dt.datetime.now(dt.timezone.utc)
        load_id = load_id or f"{now:%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:6]}"
        return LoadInfo(self.pipeline_name, self.dataset_name, "the destination", load_id, now)

    @contextmanager
    def _running(
        self,
        options: RunOptions,
        loading: list[Resource] | None = None,
        load_id: str | None = None,
        dropping: Collection[str] = (),
    ) -> Iterator[Run]:
        """Open the destination for a run, and record how that ends.

        `loading` is given if the run is a load, and not a dry run, a replay, a repair or a drop.
        """
        started, info = time.monotonic(), self._new_info(load_id)
        if self.config.value("source_moved", kind=flag, default=False):
            options = replace(options, source_moved=True)
        activity.latest = self
        addresses = activity.addresses.setdefault((self.config.folder, self.pipeline_name), set())
        addresses.update(resource.source.origin.address for resource in loading or ())
        watch = Watch(self._monitor, info, loading, self._naming, is_dry=options.dry_run)
        try:
            with watch:
                with (
                    closing(progress.choose(self.progress)) as shown,
                    self.open(write=not options.dry_run) as store,
                ):
                    info.destination = store.location
                    context = RunContext(
                        store, self.config, options, info, shown, self._naming, self.working_dir
                    )
                    context.adds_load_columns = self.load_columns
                    run = watch.follow(Run(context))
                    loaded = set(run.committed)
                    yield run
                    run.release_logs()
                    dropped = {*loaded, *dropping} - run.committed.keys()
                    watch.finish(dropped)
                if dropped:
                    last_run.forget(self.config, self.pipeline_name, dropped)
            if tables := run.tables_to_forget():
                retention.forget_samples(self.config, self.pipeline_name, tables)
            run.raise_errors()
        except BaseException as error:
            activity.error = error
            _explain(info, error)
            raise
        finally:
            info.seconds = time.monotonic() - started
            if not options.dry_run and (info.tables or info.error):
                archive.save_run(self.config, info)
            if watch.is_watched:
                site.keep_current(self.config)  # last, since it shows the result and the health just saved


def _explain(info: LoadInfo, error: BaseException) -> None:
    """Put the error that ended a run into its summary."""
    if isinstance(error, SqlSourceError):
        error.info, info.error = info, None if any(t.error for t in info.tables.values()) else str(error)
        return
    info.error = (
        f"The run was stopped by {type(error).__name__}." if isinstance(error, Exception) else _STOPPED
    )
    for table in info.tables.values():
        if table.status == "skipped":  # it was read, and was waiting for its commit
            table.status, table.error = "failed", info.error


def _named(resources: list[Resource], names: Sequence[str]) -> list[Resource]:
    """The resources with these names, or all if there are none."""
    return list(Source(resources).with_resources(*names).resources.values()) if names else resources


def _is_refresh(refresh: str | bool | None) -> bool:
    if refresh and refresh is not True and refresh not in _REFRESH_MODES:
        raise unknown("refresh", refresh, _REFRESH_MODES)
    return bool(refresh)
