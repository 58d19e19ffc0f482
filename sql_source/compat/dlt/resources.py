"""Resources and sources with the methods and hints of dlt's."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from sql_source.compat.dlt import columns as column_hints
from sql_source.compat.dlt import left_out
from sql_source.compat.dlt.arguments import check_table_format, translated
from sql_source.compat.dlt.rows import RowsSource, producing
from sql_source.core.errors import ConfigError
from sql_source.sources.hints import Incremental, Step
from sql_source.sources.resource import Resource, Source
from sql_source.sources.source import TableSource


def _hint(name: str, read: Callable[[Any], Any]) -> Any:
    """A property whose assignment applies a hint. A plain attribute would be silently ignored."""
    return property(read, lambda self, value: self.apply_hints(**{name: value}))


class DltResource(Resource):
    """One table. Its methods change it and return it, so calls can be chained."""

    _columns: column_hints.ColumnHints

    table_name = _hint("table_name", lambda self: self.hints.table_name or self.name)
    write_disposition = _hint("write_disposition", lambda self: self.hints.write_disposition)
    schema_contract = _hint("schema_contract", lambda self: self.hints.schema_contract)
    incremental = _hint("incremental", lambda self: self.hints.incremental)
    max_table_nesting = _hint("max_table_nesting", lambda self: 0)

    @staticmethod
    def of(resource: Resource) -> DltResource:
        """A copy of any resource."""
        made = DltResource.__new__(DltResource)
        vars(made).update({"_columns": {}} | vars(resource.copy()))
        return made

    def __getattr__(self, name: str) -> Any:
        return left_out.attribute(self, name, left_out.RESOURCE)

    def __iter__(self) -> Iterator[Any]:
        if (outer := producing.get()) and self.hints.incremental:
            raise ConfigError(
                f"{outer} iterates over {self.name}, whose cursor would then start anew in each run. "
                "Return that resource, with add_map or add_yield_map for any change to its rows."
            )
        return super().__iter__()

    @translated(
        *("parent_table_name", "additional_table_hints", "create_table_variant", "nested_hints"),
        *("max_table_nesting", "file_format", "references"),
        onto=Resource.apply_hints,
    )
    def apply_hints(
        self, *, columns: Any = None, table_format: str | None = None, **hints: Any
    ) -> DltResource:
        """`columns` gives hints for single columns, such as `{"deleted": {"hard_delete": True}}`."""
        check_table_format(table_format)
        if columns:
            self._apply_columns(column_hints.parsed(columns))
        if isinstance(hints.get("incremental"), dict):
            hints["incremental"] = Incremental.from_settings(hints["incremental"])
        super().apply_hints(**hints)
        return self

    def add_map(self, item_map: Callable[[Any], Any], insert_at: int | None = None) -> DltResource:
        """Change each row, given as a dict; with another `backend`, each chunk. Checks see the result."""
        return self._insert(Step(item_map, is_filter=False), insert_at)

    def add_filter(self, item_filter: Callable[[Any], Any], insert_at: int | None = None) -> DltResource:
        """Keep the rows for which this is true. Given a chunk, it returns one bool, or one for each row."""
        return self._insert(Step(item_filter, is_filter=True), insert_at)

    def add_yield_map(self, item_map: Callable[[Any], Any], insert_at: int | None = None) -> DltResource:
        """Turn each row into the rows that a generator function yields for it."""
        return self._insert(Step(item_map, is_filter=False, yields=True), insert_at)

    @translated("max_time")
    def add_limit(self, max_items: int | None = None, *, count_rows: bool = False) -> DltResource:
        """Read at most this many chunks of `chunk_size` rows, or with `count_rows`, this many rows."""
        super().add_limit(-1 if max_items is None else max_items, count_rows=count_rows)
        if isinstance(self._untyped_source, RowsSource):  # its chunks are the items that it yields
            counts_items = self.hints.limit is not None and not count_rows
            self.with_rows(max_items=max_items if counts_items else None)
            self.hints = replace(self.hints, limit=sys.maxsize) if counts_items else self.hints
        return self

    @translated("new_section")
    def with_name(self, new_name: str) -> Resource:
        """A copy that loads into a table of another name."""
        return super().with_name(new_name)

    def compute_table_schema(self, item: Any = None, meta: Any = None) -> dict[str, Any]:
        """The table's name, disposition and columns before any map, in dlt's terms. It asks the source."""
        trial = self.copy()
        trial.hints = replace(self.hints, limit=0)
        with closing(trial.source), closing((changes := trial.read()).chunks):
            columns = column_hints.described(changes.schema.columns)
        for name, hints in columns.items():
            hints |= self._columns.get(name, {}) | ({"primary_key": True} if name in changes.plan.key else {})
        disposition = self.write_disposition or changes.plan.disposition
        return {
            "name": self.table_name,
            "resource": self.name,
            "write_disposition": disposition,
            "columns": columns,
        }

    def with_rows(self, **changes: Any) -> DltResource:
        """Change the `RowsSource` that it reads."""
        rows = self._untyped_source
        assert isinstance(rows, RowsSource)
        self._read_from(replace(rows, **changes))
        return self

    def _insert(self, step: Step, insert_at: int | None) -> DltResource:
        """In dlt's count, step 0 is the read."""
        steps = list(self.hints.steps)
        self._add(step)
        if insert_at is not None:
            steps.insert(insert_at - (insert_at > 0), step)
            self.hints = replace(self.hints, steps=tuple(steps))
        return self

    def _apply_columns(self, given: column_hints.ColumnHints) -> None:
        for name, hints in given.items():
            if hints.get("nullable") is False and self._columns.get(name, {}).get("nullable") is not False:
                self.expect_column_values_to_not_be_null(name)
        self._columns = self._columns | {name: self._columns.get(name, {}) | given[name] for name in given}
        self.hints = self.hints.updated(**column_hints.as_hints(self._columns))
        self._read_from(self._untyped_source)

    @property
    def _untyped_source(self) -> TableSource:
        return self.source.inner if isinstance(self.source, column_hints.TypedSource) else self.source

    def _read_from(self, source: TableSource) -> None:
        has_types = any(hints.keys() & {"data_type", "timezone"} for hints in self._columns.values())
        self.source = column_hints.TypedSource(source, self._columns) if has_types else source


class _Resources(dict[str, Resource]):
    @property
    def selected(self) -> dict[str, Resource]:
        return {name: resource for name, resource in self.items() if resource.selected}

    def add(self, *resources: Resource) -> None:
        for resource in (each.as_resource() for each in resources):
            if resource.name in self:
                raise ConfigError(
                    f"Two resources are named {resource.name}. Rename one with .with_name(...)."
                )
            self[resource.name] = DltResource.of(resource)


class DltSource(Source):
    """Tables to load together. Reach one as `source.orders` or `source["orders"]`."""

    resources: _Resources

    schema_contract = _hint("schema_contract", lambda self: self._contract)
    max_table_nesting = _hint("max_table_nesting", lambda self: 0)

    def __init__(
        self,
        resources: Iterable[Resource],
        departed: Callable[[str], Resource | None] | None = None,
        name: str = "sql_database",
    ) -> None:
        super().__init__(
            (), departed and (lambda table: (found := departed(table)) and DltResource.of(found))
        )
        self.resources, self._name, self._contract = _Resources(), name, None
        self.resources.add(*resources)

    def __getattr__(self, name: str) -> Any:
        """A table goes before an attribute of dlt's with the same name."""
        if name in ("name", *left_out.SOURCE) and not self._find(name):
            return self._name if name == "name" else left_out.attribute(self, name, left_out.SOURCE)
        return super().__getattr__(name)

    @property
    def selected_resources(self) -> dict[str, Resource]:
        return self.resources.selected

    def apply_hints(self, schema_contract: Any = None, **hints: Any) -> DltSource:
        """Set hints on every table. A table's own `schema_contract` stays."""
        for resource in self.resources.values():
            is_own = resource.hints.schema_contract not in (None, self._contract)
            resource.apply_hints(schema_contract=None if is_own else schema_contract, **hints)
        self._contract = schema_contract or self._contract
        return self

    def configured(self, schema_contract: Any, parallelized: bool) -> DltSource:
        if parallelized:
            self.parallelize()
        return self.apply_hints(schema_contract)

    def with_resources(self, *resource_names: str) -> DltSource:
        """A copy with only these tables."""
        return DltSource(super().with_resources(*resource_names).resources.values(), name=self._name)

    @translated("max_time")
    def add_limit(self, max_items: int | None = None, *, count_rows: bool = False) -> Source:
        return super().add_limit(-1 if max_items is None else max_items, count_rows=count_rows)

    def clone(self, with_name: str | None = None) -> DltSource:
        other = copy.copy(self)
        other.resources, other._name = _Resources(), with_name or self._name
        other.resources.add(*self.resources.values())
        return other

    def decompose(self, strategy: str) -> list[DltSource]:
        """With "scc", a source for each table."""
        return (
            [self] if strategy == "none" else [self.with_resources(name) for name in self.selected_resources]
        )
