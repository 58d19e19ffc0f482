"""Pending packages: a table's rows, read and checked by `extract`, that wait on disk for `load`."""

from __future__ import annotations

import datetime as dt
import shutil
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from sql_source.checks import Suite
from sql_source.core import duck, naming
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.flow import parts
from sql_source.flow.feed import Feed, Origin, Reading, Request
from sql_source.flow.hints import Hints
from sql_source.flow.resource import Resource
from sql_source.flow.table_load import TableLoad
from sql_source.load import journal
from sql_source.load.plan import Plan
from sql_source.load.store import Store


def extract(load: TableLoad, packages: Path) -> None:
    """Prepare a load, keeping a copy of its rows. They become a package only if they pass the checks."""
    folder = packages / load.context.info.load_id / naming.file_name(load.name)
    resource, recorder = load.resource, _Recorder(load.resource.feed, folder)
    load.resource = resource.copy()
    load.resource.feed = recorder
    try:
        load.prepare()
    except BaseException:
        remove(folder)
        raise
    hints, reading = resource.hints, recorder.reading
    manifest = {
        "table": load.name,
        "origin": resource.feed.origin,
        "hints": {
            "table_name": hints.table_name,
            "write_disposition": hints.write_disposition and "append",
            "chunk_size": hints.chunk_size,
        },
        "columns": list(map(astuple, reading.schema.columns)),
        "plan": asdict(reading.plan),
        "suite": resource.suite.to_json_dict(),
        "has_hooks": bool(resource.hooks),
        "refresh": load.context.refresh,
        "continues": recorder.continues,
        "progress": load.next_state.progress,
        "read_at": reading.read_at,
        "parts": recorder.parts,
    }
    parts.write_manifest(folder, manifest)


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

    def is_outdated(self, store: Store, read_at: dt.datetime | None) -> bool:
        """Whether it is committed already, was overtaken by a later read, or adds to rows that are gone."""
        plan, tables = Plan(**self.facts["plan"]), store.tables()
        with store.cursor() as db:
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
        return not only_adds and read_at is not None and read_at > self.facts["read_at"]

    def open(self, request: Request) -> Reading:
        facts, plan = self.facts, Plan(**self.facts["plan"])
        schema = TableSchema(self.table, tuple(Column(*column) for column in facts["columns"]))
        chunks = (parts.read(self.folder, name) for name in facts["parts"])
        progress = request.progress if plan.may_be_stale else facts["progress"]
        return Reading(schema, plan, chunks, lambda marks: progress, facts["read_at"])


class _Recorder(Feed):
    def __init__(self, feed: Feed, folder: Path) -> None:
        self.origin, self._feed, self._folder = feed.origin, feed, folder
        self.parts: list[str] = []
        self.query = feed.query  # type: ignore[method-assign]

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
        return replace(self.reading, chunks=self._recorded())

    def _recorded(self) -> Generator[Chunk, None, None]:
        with closing(self.reading.chunks) as chunks:
            for chunk in chunks:
                self.parts.append(parts.write(self._folder, chunk))
                yield chunk
