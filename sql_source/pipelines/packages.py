"""Pending packages: a change set that `extract` has read and checked, and that waits on disk for `load`."""

from __future__ import annotations

import datetime as dt
import shutil
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.core import duck, naming
from sql_source.core.audit import AuditReport, StepName
from sql_source.core.change_set import ChangeSet, Mode, Origin, Plan, Position
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import journal, state
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Store
from sql_source.pipelines.context import TableLoad
from sql_source.pipelines.run import Run
from sql_source.pipelines.table_load import Commit
from sql_source.sources import parts
from sql_source.sources.hints import Hints
from sql_source.sources.resource import Resource
from sql_source.sources.source import ScanOptions, TableSource, WrappedSource


@dataclass(frozen=True)
class PackageManifest:
    table: str
    origin: Origin
    hints: Hints  # only those for the table's name, the disposition, `on_delete` and the chunk size
    columns: tuple[Column, ...]
    plan: Plan
    suite: dict[str, Any]
    step_names: list[StepName]  # the maps and filters that its rows have been through
    has_hooks: bool
    is_refresh: bool
    destination: str
    continues: int  # the version of the state that its rows add to, or 0 if they need none
    position: Position
    audit: AuditReport | None
    read_at: dt.datetime
    respelled: list[str]  # loaded keys that the source now spells otherwise
    parts: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "origin": self.origin.to_json(),
            "hints": self.hints.to_settings(),
            "schema_prefix": self.hints.schema_prefix,
            "columns": [column.to_json() for column in self.columns],
            "plan": self.plan.to_json(),
            "suite": self.suite,
            "steps": [step.to_json() for step in self.step_names],
            "has_hooks": self.has_hooks,
            "refresh": self.is_refresh,
            "destination": self.destination,
            "continues": self.continues,
            "position": self.position.to_json(),
            "audit": self.audit and self.audit.to_json(),
            "read_at": self.read_at,
            "respelled": self.respelled,
            "parts": self.parts,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> PackageManifest:
        data = _from_format_1(data) if data["format_version"] == 1 else data
        return cls(
            table=data["table"],
            origin=Origin.from_json(data["origin"]),
            hints=Hints.from_settings(data["hints"]).updated(schema_prefix=data.get("schema_prefix")),
            columns=tuple(map(Column.from_json, data["columns"])),
            plan=Plan.from_json(data["plan"]),
            suite=data["suite"],
            step_names=list(map(StepName.from_json, data["steps"])),
            has_hooks=data["has_hooks"],
            is_refresh=data["refresh"],
            destination=data["destination"],
            continues=int(data["continues"]),
            position=Position.from_json(data["position"]),
            audit=data["audit"] and AuditReport.from_json(data["audit"]),
            read_at=data["read_at"],
            respelled=data["respelled"],
            parts=data["parts"],
        )


class Package(TableSource):
    def __init__(self, folder: Path, manifest: PackageManifest) -> None:
        self.folder, self.manifest, self.load_id = folder, manifest, folder.parent.name
        self.origin, self.step_names = manifest.origin, manifest.step_names

    def changes(self, options: ScanOptions) -> ChangeSet:
        manifest, report = self.manifest, self.manifest.audit or AuditReport()
        position = options.position if manifest.plan.mode is Mode.BACKFILL else manifest.position
        return ChangeSet(
            TableSchema(manifest.table, manifest.columns),
            manifest.plan,
            (parts.read(self.folder, name) for name in manifest.parts),
            lambda marks: position,
            audit=(lambda: report) if manifest.audit else None,
            read_at=manifest.read_at,
            look_up=(lambda old, new: manifest.respelled) if manifest.respelled else None,
        )

    def resource(self, originals: Iterable[Resource]) -> Resource:
        """Checks in Python cannot be stored, so they come from the resource that was extracted."""
        manifest = self.manifest
        resource = Resource(manifest.table, self, manifest.hints)
        for original in originals:
            if (original.source.origin, original.hints.table_name) == (
                self.origin,
                manifest.hints.table_name,
            ):
                resource.suite, resource.hooks = original.suite, original.hooks
                return resource
        if manifest.has_hooks:
            raise ConfigError(
                f"The package for {manifest.table} needs its add_check functions. Pass its source: "
                "load(source) or run(source). Or discard it with drop_pending_packages()."
            )
        return resource.add_suite(Suite.load(manifest.suite))

    def is_outdated(self, store: Store, saved: TableState) -> bool:
        """Whether it is committed already, was overtaken by a later read, or adds to rows that are gone."""
        manifest, tables = self.manifest, store.tables()
        table, plan = manifest.table, manifest.plan
        record = ", ".join(map(duck.literal, (self.load_id, table, "loaded")))
        with store.cursor() as db:
            if manifest.continues > saved.version:
                return True
            if manifest.continues and (
                table.lower() not in tables or (store.is_empty(db, table) and not saved.is_emptied)
            ):
                return True
            if journal.LOADS.name in tables and duck.count(
                db, f"{store.relation(journal.LOADS.name)} WHERE (load_id, table_name, status) = ({record})"
            ):
                return True
        only_adds = plan.mode is Mode.BACKFILL or (plan.disposition == "append" and not plan.mode.overlaps)
        return not only_adds and saved.read_at is not None and saved.read_at > manifest.read_at

    def remove(self) -> None:
        _remove(self.folder)


def extract(run: Run, tables: Mapping[str, Resource], packages: Path) -> None:
    """In a dry run, keep a copy of each table's chunks. They become a package if they pass the checks."""
    folder = packages / run.info.load_id
    recorders = {
        name: _Recorder(each.source, folder / naming.file_name(name)) for name, each in tables.items()
    }
    unfinished = dict(recorders)

    def observe(load: TableLoad, commit: Commit) -> None:
        unfinished.pop(load.name, recorders[load.name]).write_manifest(load, commit.state.position)

    try:
        run.load({name: each.with_source(recorders[name]) for name, each in tables.items()}, observe)
    finally:
        for recorder in unfinished.values():
            _remove(recorder.folder)


def load(run: Run, packages: list[Package], originals: list[Resource]) -> None:
    # Two destinations may share a pipeline's name, such as one for tests and the real one.
    destination = run.context.config.portable(run.store.location)
    ours = {each.manifest.table: each for each in packages if each.manifest.destination == destination}
    current = [
        package.resource(originals)
        for table, package in ours.items()
        if not package.is_outdated(run.store, run.states.get(table, TableState()))
    ]
    run.load(run.tables(current))
    # Rows that failed a check are read again by the next run, since no mark has moved.
    for table, package in ours.items():
        if not (run.context.options.dry_run or isinstance(run.errors.get(table), DestinationError)):
            package.remove()


def pending(packages: Path) -> list[list[Package]]:
    """The packages of each extract, oldest first."""
    extracts = [
        [
            Package(folder, PackageManifest.from_json(data))
            for folder in sorted(extracted.glob("*/"))
            if (data := parts.read_manifest(folder))
        ]
        for extracted in sorted(packages.glob("*/"))
    ]
    return [found for found in extracts if found]


class _Recorder(WrappedSource):
    """Writes a source's chunks to a folder as they pass."""

    def __init__(self, source: TableSource, folder: Path) -> None:
        super().__init__(source)
        self.folder = folder

    def changes(self, options: ScanOptions) -> ChangeSet:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._parts: list[str] = []
        self._respelled: list[str] = []
        self._changes = changes = self.inner.changes(options)
        is_increment = changes.plan.mode is Mode.INCREMENT and changes.plan.disposition != "replace"
        self._continues = is_increment and bool(options.position.data)
        return replace(changes, chunks=self._recorded(), look_up=changes.look_up and self._look_up)

    def write_manifest(self, load: TableLoad, position: Position) -> None:
        hints, run, changes = load.resource.hints, load.run, self._changes
        disposition = hints.write_disposition and changes.plan.disposition.replace("scd2", "merge")
        manifest = PackageManifest(
            table=load.name,
            origin=self.origin,
            hints=Hints(
                hints.table_name,
                disposition,
                chunk_size=hints.chunk_size,
                on_delete=hints.on_delete,
                schema_prefix=hints.schema_prefix,
            ),
            columns=changes.schema.columns,
            plan=changes.plan,
            suite=load.resource.suite.to_json_dict(),
            step_names=[*self.step_names, *hints.step_names],
            has_hooks=bool(load.resource.hooks),
            is_refresh=run.options.refresh,
            destination=run.config.portable(run.store.location),
            continues=load.saved.version if self._continues else 0,
            position=position,
            audit=changes.audit() if changes.audit else None,
            read_at=changes.read_at,
            respelled=self._respelled,
            parts=self._parts,
        )
        parts.write_manifest(self.folder, manifest.to_json())

    def _look_up(self, old: pa.Table, new: pa.Table) -> list[str]:
        assert self._changes.look_up
        self._respelled += self._changes.look_up(old, new)
        return self._respelled

    def _recorded(self) -> Generator[Chunk, None, None]:
        with closing(self._changes.chunks) as chunks:
            for chunk in chunks:
                self._parts.append(parts.write(self.folder, chunk))
                yield chunk


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent.exists() and not any(folder.parent.iterdir()):
        folder.parent.rmdir()


def _from_format_1(data: Mapping[str, Any]) -> dict[str, Any]:
    plan = data["plan"]
    if plan["rereads"]:
        mode = Mode.BACKFILL if plan["may_be_stale"] else Mode.INCREMENT
    else:
        mode = Mode.FULL if plan["is_whole"] else Mode.BATCH
    order_by, is_descending = plan["order"][0] if plan["order"] else (None, None)
    return {
        **data,
        "origin": Origin(*data["origin"]).to_json(),
        "columns": [Column(*column).to_json() for column in data["columns"]],
        "plan": {
            **plan,
            "mode": mode.value,
            "key_kind": "unique" if plan["key_is_enforced"] else "versioned",
            "direction": "falling" if plan["falling"] else "rising",
            "row_order": order_by and ("desc" if is_descending else "asc"),
            "order_by": order_by,
            "on_delete": "keep" if data["hints"]["write_disposition"] else "archive",
        },
        "steps": state.steps_from_format_2(data.get("rules", ())),
        "position": state.position_from_format_2(data["progress"]),
        "audit": None,
        "respelled": data.get("respelled", []),
    }
