"""Pending packages: a table's rows, read and checked by `extract`, that wait on disk for `load`."""

from __future__ import annotations

import shutil
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.core import duck, naming
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.flow.feeds import parts
from sql_source.flow.feeds.feed import Feed, Origin, Reading, Request
from sql_source.flow.hints import Hints
from sql_source.flow.resource import Resource
from sql_source.flow.running.context import Context
from sql_source.flow.running.run import Run
from sql_source.flow.running.table_load import TableLoad
from sql_source.load import journal
from sql_source.load.plan import Plan
from sql_source.load.state import TableState
from sql_source.load.store import Store


def extract(load: TableLoad, packages: Path) -> None:
    """Prepare a load, keeping a copy of its rows. They become a package only if they pass the checks."""
    folder = packages / load.context.info.load_id / naming.file_name(load.name)
    resource, recorder = load.resource, _Recorder(load.resource.feed, folder)
    load.resource = resource.with_feed(recorder)
    try:
        finish = load.begin()
        finish()
    except BaseException:
        remove(folder)
        raise
    hints, reading = resource.hints, recorder.reading
    manifest = {
        "table": load.name,
        "origin": resource.feed.origin,
        "hints": {
            "table_name": hints.table_name,
            "write_disposition": hints.write_disposition
            and reading.plan.disposition.replace("scd2", "merge"),
            "chunk_size": hints.chunk_size,
        },
        "columns": list(map(astuple, reading.schema.columns)),
        "plan": asdict(reading.plan),
        "suite": resource.suite.to_json_dict(),
        "rules": hints.rules,
        "has_hooks": bool(resource.hooks),
        "refresh": load.context.options.refresh,
        "destination": load.context.config.portable(load.context.store.location),
        "continues": recorder.continues and load.state.version,  # the state that its rows add to
        "progress": load.next_state.progress,
        "read_at": reading.read_at,
        "respelled": recorder.respelled,
        "parts": recorder.parts,
    }
    parts.write_manifest(folder, manifest)


def commit(run: Run, packages: list[Package], originals: list[Resource]) -> None:
    packages = [package for package in packages if package.is_for(run.context)]
    current = [p for p in packages if not p.is_outdated(run.store, run.states.get(p.table, TableState()))]
    run.load([package.resource(originals) for package in current])
    # Rows that failed a check are read again by the next run, since no mark has moved.
    for package in packages:
        if not isinstance(run.errors.get(package.table), DestinationError):
            remove(package.folder)


def pending(packages: Path) -> list[list[Package]]:
    """The packages of each extract, oldest first."""
    extracts = [sorted(folder.glob("*/")) for folder in sorted(packages.glob("*/"))]
    found = [
        [Package(folder, facts) for folder in folders if (facts := parts.read_manifest(folder))]
        for folders in extracts
    ]
    return [packages for packages in found if packages]


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent.exists() and not any(folder.parent.iterdir()):
        folder.parent.rmdir()


class Package(Feed):
    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.facts, self.origin = folder, facts, Origin(*facts["origin"])
        self.table: str = facts["table"]
        self.rules = facts.get("rules", ())
        self.load_id = folder.parent.name

    def resource(self, originals: Iterable[Resource]) -> Resource:
        """Checks in Python cannot be stored, so they come from the resource that was extracted."""
        resource = Resource(self.table, self, Hints(**self.facts["hints"]))
        if original := next(
            (
                other
                for other in originals
                if other.feed.origin == self.origin and other.hints.table_name == resource.hints.table_name
            ),
            None,
        ):
            resource.suite, resource.hooks = original.suite, original.hooks
        elif self.facts["has_hooks"]:
            raise ConfigError(
                f"The package for {self.table} needs its add_check functions. Pass its source: "
                "load(source) or run(source). Or discard it with drop_pending_packages()."
            )
        else:
            resource.add_suite(Suite.load(self.facts["suite"]))
        return resource

    def is_for(self, context: Context) -> bool:
        """Two destinations may share a pipeline's name, such as one for tests and the real one."""
        return bool(self.facts["destination"] == context.config.portable(context.store.location))

    def is_outdated(self, store: Store, saved: TableState) -> bool:
        """Whether it is committed already, was overtaken by a later read, or adds to rows that are gone."""
        plan, tables = Plan(**self.facts["plan"]), store.tables()
        with store.cursor() as db:
            if self.facts["continues"] > saved.version:
                return True
            if self.facts["continues"] and (
                self.table.lower() not in tables or store.is_empty(db, self.table)
            ):
                return True
            record = ", ".join(map(duck.literal, (self.load_id, self.table, "loaded")))
            mine = f"(load_id, table_name, status) = ({record})"
            if journal.LOADS.name in tables and duck.count(
                db, f"{store.relation(journal.LOADS.name)} WHERE {mine}"
            ):
                return True
        only_adds = plan.may_be_stale or (plan.disposition == "append" and not plan.rereads)
        return not only_adds and saved.read_at is not None and saved.read_at > self.facts["read_at"]

    def open(self, request: Request) -> Reading:
        facts, plan = self.facts, Plan(**self.facts["plan"])
        schema = TableSchema(self.table, tuple(Column(*column) for column in facts["columns"]))
        chunks = (parts.read(self.folder, name) for name in facts["parts"])
        progress = request.progress if plan.may_be_stale else facts["progress"]
        look_up = (lambda old, new: facts["respelled"]) if facts.get("respelled") else None
        return Reading(schema, plan, chunks, lambda marks: progress, facts["read_at"], look_up=look_up)


class _Recorder(Feed):
    def __init__(self, feed: Feed, folder: Path) -> None:
        self.origin, self._feed, self._folder = feed.origin, feed, folder
        self.parts: list[str] = []
        self.respelled: list[str] = []  # held keys that the source now spells otherwise

    def query(self, sql: str) -> pa.Table:
        return self._feed.query(sql)

    def open(self, request: Request) -> Reading:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.parts, self.reading = [], self._feed.open(request)
        plan = self.reading.plan
        self.continues = (
            bool(request.progress)
            and plan.disposition != "replace"
            and plan.rereads
            and not plan.may_be_stale
        )
        return replace(self.reading, chunks=self._recorded(), look_up=self.reading.look_up and self._look_up)

    def _look_up(self, old: pa.Table, new: pa.Table) -> list[str]:
        assert self.reading.look_up
        self.respelled += self.reading.look_up(old, new)
        return self.respelled

    def _recorded(self) -> Generator[Chunk, None, None]:
        with closing(self.reading.chunks) as chunks:
            for chunk in chunks:
                self.parts.append(parts.write(self._folder, chunk))
                yield chunk
