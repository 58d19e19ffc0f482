"""A table or a query as an asset. Splitting and sampling run in the source, which needs only SELECT."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.assets.base import Asset, AssetOwner, Batch
from sql_source.explore.assets.keys import SourceField
from sql_source.explore.assets.samplers import SAMPLERS
from sql_source.explore.assets.splitters import SPLITTERS, DatePart, Key, split
from sql_source.explore.sql_rows import SqlRows
from sql_source.sources.hints import Hints
from sql_source.sources.resource import Resource
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.source import SqlTableSource

_COUNT = ("a whole number above 0", lambda value: isinstance(value, int) and value > 0)
_LIST = ("a list", lambda value: isinstance(value, list | tuple) and len(value) > 0)
_ARGUMENTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("divisor", "mod", "n"), _COUNT),
    **dict.fromkeys(("column_names", "date_parts", "value_list"), _LIST),
    "value": ("a whole number", lambda value: isinstance(value, int)),
    "hash_digits": ("from 1 to 32", lambda value: value in range(1, 33)),
    "p": ("a number from 0 to 1", lambda value: isinstance(value, int | float) and 0 <= value <= 1),
}


class SqlAssetOwner(AssetOwner, Protocol):
    @property
    def database(self) -> Database: ...


class SqlAsset(Asset):
    SETTINGS = ("table", "schema", "query", "splitter", "sampler", "sorters")
    datasource: SqlAssetOwner

    @functools.cached_property
    def selection(self) -> Selection:
        """All its rows, before splitting and sampling."""
        database, schema = self.datasource.database, self.definition.get("schema")
        if query := self.definition.get("query"):
            return catalog.select_query(database, self.name, query)
        (name,) = catalog.resolve(database, schema, [self.definition.get("table", self.name)])
        return catalog.select_table(database, catalog.reflect(database, schema, [name])[name])

    @property
    def batch_request_options(self) -> tuple[str, ...]:
        return tuple(key.name for key in self._keys())

    def probe(self) -> None:
        """Raise if the login may not read the table, or its splitter or sampler does not suit it."""
        rows = self._sampled(self.selection).first(0)
        with self.datasource.database.connect(f"read {self.name}") as connection:
            keys = [key.sql for key in self._keys()]
            connection.execute(rows.select(rows.column(rows.schema.names[0]), *keys)).all()

    def add_splitter(self, method: str, **arguments: Any) -> SqlAsset:
        """Split by a method's name, such as `"year"`. It replaces the splitter before it, and its sorters."""
        splitter = checked("splitter", {"method": method, **arguments})
        SqlAsset(self.datasource, self.name, self.definition | {"splitter": splitter}).probe()
        self.definition.pop("sorters", None)
        return self._change(splitter=splitter)

    def add_sampler(self, method: str, **arguments: Any) -> SqlAsset:
        """Keep part of each batch, by `"limit"`, `"random"`, `"mod"`, `"a_list"` or `"hash"`."""
        sampler = checked("sampler", {"method": method, **arguments})
        SqlAsset(self.datasource, self.name, self.definition | {"sampler": sampler}).probe()
        return self._change(sampler=sampler)

    def add_splitter_whole_table(self) -> SqlAsset:
        return self.add_splitter("whole_table")

    def add_splitter_column_value(self, column_name: str) -> SqlAsset:
        return self.add_splitter("column_value", column_name=column_name)

    def add_splitter_multi_column_values(self, column_names: Sequence[str]) -> SqlAsset:
        return self.add_splitter("multi_column_values", column_names=column_names)

    def add_splitter_year(self, column_name: str) -> SqlAsset:
        return self.add_splitter("year", column_name=column_name)

    def add_splitter_year_and_month(self, column_name: str) -> SqlAsset:
        return self.add_splitter("year_and_month", column_name=column_name)

    def add_splitter_year_and_month_and_day(self, column_name: str) -> SqlAsset:
        return self.add_splitter("year_and_month_and_day", column_name=column_name)

    def add_splitter_date_parts(self, column_name: str, date_parts: Sequence[str]) -> SqlAsset:
        return self.add_splitter("date_parts", column_name=column_name, date_parts=date_parts)

    def add_splitter_converted_datetime(
        self, column_name: str, date_format_string: str = "%Y-%m-%d"
    ) -> SqlAsset:
        return self.add_splitter(
            "converted_datetime", column_name=column_name, date_format_string=date_format_string
        )

    def add_splitter_divided_integer(self, column_name: str, divisor: int) -> SqlAsset:
        return self.add_splitter("divided_integer", column_name=column_name, divisor=divisor)

    def add_splitter_mod_integer(self, column_name: str, mod: int) -> SqlAsset:
        return self.add_splitter("mod_integer", column_name=column_name, mod=mod)

    def add_splitter_hashed_column(self, column_name: str, hash_digits: int) -> SqlAsset:
        return self.add_splitter("hashed_column", column_name=column_name, hash_digits=hash_digits)

    @property
    def rows(self) -> SqlRows:
        return SqlRows(self.datasource.database, self._sampled(self.selection))

    def as_resource(self) -> Resource:
        def select(hints: Hints) -> Selection:  # afresh for each run, as the table may have changed
            return SqlAsset(self.datasource, self.name, self.definition).rows.selection

        rows = self.rows
        return Resource(self.name, SqlTableSource(rows.database, rows.origin, select))

    def _batches(self) -> list[Batch]:
        database = self.datasource.database
        return [
            Batch(self, identifiers, SqlRows(database, self._sampled(rows)))
            for identifiers, rows in split(database, self.selection, self._keys())
        ]

    def _keys(self) -> list[Key]:
        arguments = checked("splitter", self.definition.get("splitter") or {"method": "whole_table"})
        field = functools.partial(SourceField, self.datasource.database, self.selection)
        return SPLITTERS[arguments.pop("method")](field, **arguments)

    def _sampled(self, rows: Selection) -> Selection:
        if not self.definition.get("sampler"):
            return rows
        arguments = checked("sampler", self.definition["sampler"])
        return SAMPLERS[arguments.pop("method")](self.datasource.database, rows, **arguments)

    def _flattened(self, identifiers: Mapping[str, Any]) -> dict[str, Any]:
        """A lone identifier, such as the remainder, also answers to its column's name."""
        column, names = self.definition.get("splitter", {}).get("column_name"), self.batch_request_options
        renamed = {
            names[0] if name == column and len(names) == 1 else name: v for name, v in identifiers.items()
        }
        return super()._flattened(renamed)


def checked(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A splitter or a sampler in its plain form. The method may be written as `_split_on_year`, too."""
    methods: Mapping[str, Callable[..., Any]] = SPLITTERS if kind == "splitter" else SAMPLERS
    arguments = dict(given)
    method = (
        str(arguments.pop("method", "")).lstrip("_").removeprefix("split_on_").removeprefix("sample_using_")
    )
    if method not in methods:
        raise unknown(kind, method, methods)
    ours = 1 if kind == "splitter" else 2  # the leading parameters, which the user does not give
    parameters = list(inspect.signature(methods[method]).parameters.values())[ours:]
    for name, value in arguments.items():
        if name not in (known := [parameter.name for parameter in parameters]):
            raise unknown("argument", name, known, f"the {kind} {method}")
        if name in _ARGUMENTS and not _ARGUMENTS[name][1](value):
            raise ConfigError(f"In the {kind} {method}, {name} must be {_ARGUMENTS[name][0]}, not {value!r}.")
    if lacking := [p.name for p in parameters if p.default is p.empty and p.name not in arguments]:
        raise ConfigError(f"The {kind} {method} needs {' and '.join(lacking)}.")
    if "date_parts" in arguments:
        arguments["date_parts"] = [
            str(getattr(part, "value", part)).lower() for part in arguments["date_parts"]
        ]
        for part in set(arguments["date_parts"]) - set(parts := [part.value for part in DatePart]):
            raise unknown("date part", part, parts)
    return {"method": method, **arguments}
