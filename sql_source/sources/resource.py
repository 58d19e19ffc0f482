"""A resource is one table to load, with its hints, maps and checks. A source is a set of them."""

from __future__ import annotations

import copy
import difflib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sql_source.checks import Expectations, Hook, Suite
from sql_source.core.audit import OnDelete, StepName
from sql_source.core.change_set import ChangeSet
from sql_source.core.chunk import WORKING
from sql_source.core.config import Config, project_folder
from sql_source.core.errors import ConfigError, MissingAttribute, unknown
from sql_source.core.naming import snake_case
from sql_source.core.results import Expectation, OnFail
from sql_source.sources import maps
from sql_source.sources.hints import Contract, Hints, Incremental, Step, WriteDisposition, hints_among
from sql_source.sources.source import ScanOptions, TableSource
from sql_source.sources.values import objects

log = logging.getLogger("sql_source")


class Resource(Expectations["Resource"]):
    """One table. Its methods change it and return it, so calls can be chained."""

    def __init__(self, name: str, source: TableSource, hints: Hints | None = None) -> None:
        self.name, self.source, self.hints = name, source, hints or Hints()
        self.suite = Suite(name)
        self.hooks: list[Hook] = []
        self.selected = True  # a run of its source takes it

    def __repr__(self) -> str:
        return f"<Resource {self.name}>"

    def apply_hints(
        self,
        table_name: str | None = None,
        *,
        write_disposition: WriteDisposition | None = None,
        primary_key: str | Sequence[str] | None = None,
        merge_key: str | Sequence[str] | None = None,
        incremental: Incremental[Any] | None = None,
        initial_value: Any = None,
        schema_contract: Contract | None = None,
        changes: str | None = None,
        on_delete: OnDelete | None = None,
        audit_rows: int | None = None,
    ) -> Resource:
        """Set how the table loads. Hints that are left out stay as they were."""
        hints = self.hints.updated(**hints_among(locals()))
        if changes:
            hints = replace(hints, may_lack_key=False)
        if initial_value is not None:
            cursor = replace(hints.incremental or Incremental(), initial_value=initial_value)
            hints = hints.updated(incremental=cursor)
        self.hints = hints
        return self

    def add_map(self, item_map: Callable[[Any], Any]) -> Resource:
        """Change each row, given as a dict; with another `backend`, each chunk. Checks see the result."""
        return self._add(Step(item_map, is_filter=False))

    def add_filter(self, item_filter: Callable[[Any], Any]) -> Resource:
        """Keep the rows for which this is true. Given a chunk, it returns one bool, or one for each row."""
        return self._add(Step(item_filter, is_filter=True))

    def add_limit(self, max_items: int, *, count_rows: bool = False) -> Resource:
        """Read at most this many chunks of `chunk_size` rows, or with `count_rows`, this many rows."""
        rows = max_items if count_rows else max_items * self.hints.chunk_size
        self.hints = replace(self.hints, limit=None if max_items < 0 else rows)
        return self

    def with_name(self, new_name: str) -> Resource:
        """A copy that loads into a table of another name."""
        renamed = self.copy()
        renamed.name, renamed.hints = new_name, replace(self.hints, table_name=new_name)
        return renamed

    def parallelize(self) -> Resource:
        """Let a run read this table in a thread, beside others."""
        self.hints = replace(self.hints, parallel=True)
        return self

    def add_suite(
        self,
        suite: Suite | str | os.PathLike[str] | dict[str, Any],
        on_fail: OnFail | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Resource:
        """Add the checks of a `Suite`, or of a suite's JSON, which may come from Great Expectations."""
        added = Suite.load(_in_project(suite) if isinstance(suite, str | os.PathLike) else suite, on_fail)
        added.parameters.update(parameters or {})
        self.suite.extend(added)
        return self

    def add_check(
        self, fn: Callable[[pa.Table, dict[str, Any]], Any], name: str = "", on_fail: OnFail = "fail"
    ) -> Resource:
        """Check new rows with `fn(chunk, state)`, which returns a bool, or one for each row. True is good."""
        self.hooks.append(Hook(fn, name, on_fail))
        return self

    @property
    def step_names(self) -> list[StepName]:
        """The names of every map, filter, column selection and check that the rows pass through."""
        checks = [f"{each.type}({', '.join(map(str, each.columns))})" for each in self.suite.expectations]
        checks += [hook.name for hook in self.hooks]
        return [
            *self.source.step_names,
            *self.hints.step_names,
            *(StepName("check", name) for name in checks),
        ]

    def as_resource(self) -> Resource:
        return self

    def copy(self) -> Resource:
        other = copy.copy(self)
        other.suite, other.hooks = Suite(self.name).extend(self.suite), list(self.hooks)
        return other

    def with_source(self, source: TableSource) -> Resource:
        other = self.copy()
        other.source = source
        return other

    def read(self) -> ChangeSet:
        """Start reading every row, with no pipeline and no saved mark. Close `source` afterwards."""
        config = Config()
        return self.source.changes(
            ScanOptions(self.hints.configured(config, self.source.origin.table), config, can_restart=False)
        )

    def __iter__(self) -> Iterator[Any]:
        """The rows as dicts; with another `backend`, the chunks."""
        with closing(self.source), closing(self.read().chunks) as chunks:
            for whole in chunks:
                columns = [column for column in whole.columns if column.name not in WORKING]
                for chunk in maps.sliced(whole, self.hints.chunk_size):
                    data = chunk.data.select([column.name for column in columns])
                    if self.hints.backend == "sqlalchemy":
                        yield from objects.to_rows(data, [column.type for column in columns])
                    else:
                        yield maps.as_backend(data, self.hints.backend)

    def _add(self, step: Step) -> Resource:
        if not callable(step.fn):
            raise ConfigError(f"add_map and add_filter take a function, not {step.fn!r}.")
        self.hints = replace(self.hints, steps=(*self.hints.steps, step))
        return self

    def _expect(self, expectation: Expectation) -> Resource:
        self.suite.add(expectation)
        return self


class Source:
    """Tables to load together. Reach one as `source.orders` or `source["orders"]`."""

    def __init__(
        self, resources: Iterable[Resource], departed: Callable[[str], Resource | None] | None = None
    ) -> None:
        """`departed` gives the resource of a table that was loaded once, and has left the database."""
        self.resources = {resource.name: resource for resource in resources}
        self._departed = departed

    def __repr__(self) -> str:
        return f"<Source with {', '.join(self.resources) or 'no tables'}>"

    def __getitem__(self, name: str) -> Resource:
        if (resource := self._find(name)) is not None:
            return resource
        if self._departed and (resource := self._departed(name)):  # it fails alone, when it is run
            return self.resources.setdefault(name, resource)
        raise unknown("table", name, self.resources, "this source")

    def __getattr__(self, name: str) -> Resource:
        if name.startswith("__") or name in ("resources", "_departed"):
            raise AttributeError(name)
        try:
            return self[name]
        except ConfigError as error:
            raise MissingAttribute(*error.args) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.resources]

    def __iter__(self) -> Iterator[Any]:
        return (item for resource in self.resources.values() if resource.selected for item in resource)

    def with_resources(self, *names: str) -> Source:
        """A copy with only these tables."""
        if not all(isinstance(name, str) for name in names):
            raise ConfigError("Give each name by itself, as in with_resources(*names).")
        chosen = [self[name].copy() for name in names]
        for resource in chosen:
            resource.selected = True
        return Source(chosen)

    def parallelize(self) -> Source:
        """Read the tables in threads, up to `max_connections` at once."""
        for resource in self.resources.values():
            resource.parallelize()
        return self

    def add_limit(self, max_items: int, *, count_rows: bool = False) -> Source:
        for resource in self.resources.values():
            resource.add_limit(max_items, count_rows=count_rows)
        return self

    def add_suites(
        self,
        folder: str | os.PathLike[str] = "expectations",
        on_fail: OnFail | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Source:
        """Add `<table>.json` in a folder to each table that has such a file."""
        if not (path := _in_project(folder)).is_dir():
            raise ConfigError(f"There is no folder of suites at {path}. Create it, or name another.")
        unchecked, unused = set(self.resources.values()), []
        for file in sorted(path.glob("*.json")):
            found = self._find(file.stem)
            if not (tables := [found] if found else self._in_any_schema(file.stem)):
                unused.append(file)
            for resource in tables:
                resource.add_suite(file, on_fail, parameters)
                unchecked.discard(resource)
        names = [name.lower() for name, each in self.resources.items() if each in unchecked]
        for file in unused:  # it may be for another script's table, so only a near miss is worth a word
            for name in difflib.get_close_matches(file.stem.lower(), names, 1, 0.85):
                log.warning("No table here uses %s. If it is for %s, rename it %s.json.", file, name, name)
        return self

    def _find(self, name: str) -> Resource | None:
        """Find a table by its name in the source, or by its name in the destination."""
        if name in self.resources:
            return self.resources[name]
        alike = [
            resource
            for other, resource in self.resources.items()
            if name.lower() in (other.lower(), snake_case(other))
            or name == f"{resource.hints.schema_prefix}.{resource.source.origin.table}"
        ] or self._in_any_schema(name)
        return alike[0] if len(alike) == 1 else None

    def _in_any_schema(self, name: str) -> list[Resource]:
        """In a source of several schemas, the tables that have this name without their schema's."""
        tables = {
            each: each.source.origin.table for each in self.resources.values() if each.hints.schema_prefix
        }
        return [each for each, table in tables.items() if name.lower() in (table.lower(), snake_case(table))]


def _in_project(path: str | os.PathLike[str]) -> Path:
    """A scheduler may start the script anywhere, so a relative path is also tried from the project folder."""
    return Path(path) if Path(path).exists() else project_folder() / path
