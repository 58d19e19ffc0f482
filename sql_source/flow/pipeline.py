"""The pipeline: a name, a destination and a dataset, and the runs that load it."""

from __future__ import annotations

import datetime as dt
import functools
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sql_source.core import naming
from sql_source.core.config import Config, flag, running_script
from sql_source.core.errors import ConfigError, SqlSourceError, unknown
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.flow import last_run
from sql_source.flow.dataset import Dataset, SqlClient
from sql_source.flow.gathering import for_run
from sql_source.flow.hints import Contract, WriteDisposition
from sql_source.flow.resource import Resource
from sql_source.flow.running import package, reconcile, replay
from sql_source.flow.running.context import Context, Options
from sql_source.flow.running.run import Begin, Run
from sql_source.flow.running.table_load import TableLoad
from sql_source.flow.running.table_names import table_names
from sql_source.load import quarantine, state
from sql_source.load.state import TableState
from sql_source.load.store import Destination, Store
from sql_source.report import archive, progress, slack
from sql_source.stores import destinations

_REFRESH_MODES = ("drop_data", "drop_resources", "drop_sources")


class Pipeline:
    """Loads sources into one dataset. Its state is in the destination, under its name, so keep both the same.

    Args:
        pipeline_name: By default, the script's name.
        destination: A name such as "duckdb", or `destinations.duckdb("out.duckdb")`.
        dataset_name: The schema in the destination. By default, `<pipeline_name>_dataset`.
        pipelines_dir: Where pending packages wait. By default, `.dlt/pipelines` in the project.
        progress: "auto" for a bar on a terminal and lines in a log, "log" for lines, or None.
    """

    def __init__(
        self,
        pipeline_name: str | None = None,
        destination: str | Destination | None = None,
        dataset_name: str | None = None,
        pipelines_dir: str | Path | None = None,
        progress: str | bool | None = "auto",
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
        self.destination = destinations.resolve(destination or config.get("destination_name") or "duckdb")
        self._spell = naming.convention(
            config.get("naming") or config.get("schema", "naming") or "snake_case"
        )
        self.dataset_name = self._spell(
            dataset_name or config.get("dataset_name") or f"{self.pipeline_name}_dataset"
        )
        self.pipelines_dir = Path(
            pipelines_dir or config.folder / (config.get("pipelines_dir") or ".dlt/pipelines")
        ).resolve()
        self.progress = config.get("progress") or progress if progress == "auto" else progress
        self.made_by: dict[str, Any] = {"script": script and config.portable(script)}
        self._extracted: list[Resource] = []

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
            return self.load()
        resources = for_run(data, self.config, table_name, write_disposition, primary_key, schema_contract)
        options = Options(atomic, dry_run, _is_refresh(refresh), source_moved, executor)
        if not dry_run and package.pending(self._packages):
            self.load(resources)
        with self._running(options) as run:
            run.load(resources)
            if not dry_run:
                last_run.save(self, run.info, self.by_table(resources, run.states))
            if refresh == "drop_sources" and not (dry_run or run.errors):
                schemas = {resource.feed.origin[:2] for resource in resources}
                others = [name for name in run.states if name not in run.info.tables]
                run.drop([name for name in others if tuple(run.states[name].origin[:2]) in schemas])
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
        options = Options(dry_run=True, refresh=_is_refresh(refresh), executor=executor)
        self._extracted = resources + self._extracted
        with self._running(options, functools.partial(package.extract, packages=self._packages)) as run:
            run.load(resources)
            for table in run.info.tables.values():
                table.status = "extracted" if table.status == "checked" else table.status
            last_run.save(self, run.info, self.by_table(resources, run.states))
        return run.info

    def normalize(self) -> None:
        """For dlt scripts. `extract` has done this step already."""

    def load(self, source: Any = None) -> LoadInfo:
        """Commit the pending packages. In a new process, one with an `add_check` needs its `source`."""
        originals = [*(for_run(source, self.config) if source is not None else ()), *self._extracted]
        tables: dict[str, TableInfo] = {}
        for packages in package.pending(self._packages) or [[]]:
            options = Options(refresh=any(waiting.facts["refresh"] for waiting in packages))
            with self._running(options, load_id=packages[0].load_id if packages else None) as run:
                package.commit(run, packages, originals)
            run.info.tables = tables = tables | run.info.tables
        self._extracted = []
        return run.info

    def drop_pending_packages(self) -> None:
        for packages in package.pending(self._packages):
            for waiting in packages:
                package.remove(waiting.folder)

    def reconcile(
        self, source: Any, repair: bool = False, *, keys_only: bool = False, allow_empty: bool = False
    ) -> reconcile.Reconciliation:
        """Compare each table with its whole source, and report missing, extra and changed rows.

        Args:
            repair: Mend them, through the maps and checks.
            keys_only: Read only the keys, which finds missing and extra rows but not changed ones.
            allow_empty: Let a repair empty a table whose source has no rows.
        """
        found = {}

        def compare(load: TableLoad) -> None:
            found[load.name] = reconcile.reconcile(
                load, repair=repair, keys_only=keys_only, allow_empty=allow_empty
            )

        with self._running(Options(dry_run=not repair), compare) as run:
            run.load(for_run(source, self.config))
        return reconcile.Reconciliation(found, run.info if repair else None)

    def replay_quarantine(self, source: Any) -> LoadInfo:
        """Judge the quarantined rows again under the source's checks, and load those that pass now."""
        with self._running(Options(), replay.replay) as run:
            present = run.store.tables().keys()
            kept = {
                name for name in run.states if {name.lower(), name.lower() + quarantine.SUFFIX} <= present
            }
            run.load([each for name, each in self.by_table(source, run.states).items() if name in kept])
        return run.info

    def drop(self, *tables: str) -> list[str]:
        """Drop these tables, or all that the pipeline loaded, with their quarantine and marks."""
        known = self.state["tables"]
        for name in set(tables) - known.keys():
            raise unknown("table", name, known, f"pipeline {self.pipeline_name}")
        with self._running(Options()) as run:
            run.drop(dropped := list(tables or run.states))
        return dropped

    @property
    def state(self) -> dict[str, Any]:
        """What the destination remembers, by table. `mark` is how far its cursor has got."""
        with self.open() as store:
            states = state.read(store, self.pipeline_name)
        tables = {name: {"mark": saved.mark, **asdict(saved)} for name, saved in states.items()}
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
        return table_names(for_run(source, self.config), states, self._spell)

    @property
    def working_dir(self) -> Path:
        return self.pipelines_dir / self.pipeline_name / naming.file_name(self.dataset_name)

    @property
    def _packages(self) -> Path:
        return self.working_dir / "packages"

    @contextmanager
    def _running(
        self,
        options: Options,
        begin: Begin = TableLoad.begin,
        *,
        load_id: str | None = None,
    ) -> Iterator[Run]:
        started, now = time.monotonic(), dt.datetime.now(dt.timezone.utc)
        load_id = load_id or f"{now:%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:6]}"
        info = LoadInfo(self.pipeline_name, self.dataset_name, "the destination", load_id, now)
        if self.config.value("source_moved", kind=flag, default=False):
            options = replace(options, source_moved=True)
        try:
            with (
                closing(progress.choose(self.progress)) as shown,
                self.open(write=not options.dry_run) as store,
            ):
                info.destination = store.location
                context = Context(store, self.config, options, info, shown, self._spell, self.working_dir)
                yield (run := Run(context, begin))
            run.raise_errors()
        except SqlSourceError as error:
            error.info, info.error = info, None if any(t.error for t in info.tables.values()) else str(error)
            raise
        except BaseException as error:
            info.error = f"The run was stopped by {type(error).__name__}."
            raise
        finally:
            info.seconds = time.monotonic() - started
            if not options.dry_run and (info.tables or info.error):
                archive.save_run(self.config, info)
                slack.notify_run(self.config, info)


pipeline = Pipeline  # as dlt scripts spell it


def _is_refresh(refresh: str | bool | None) -> bool:
    if refresh and refresh is not True and refresh not in _REFRESH_MODES:
        raise unknown("refresh", refresh, _REFRESH_MODES)
    return bool(refresh)
