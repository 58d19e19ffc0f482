"""Try expectations on data, and collect them in a suite."""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from sql_source.checks import Expectations, Lookups, Presentation, Suite, expectation_types, validate
from sql_source.checks.validation.projection import columns_read
from sql_source.core import duck
from sql_source.core.config import project_folder
from sql_source.core.errors import ConfigError
from sql_source.core.results import CheckResult, Expectation, Validation
from sql_source.explore import index_query, suites
from sql_source.explore.assets.base import Batch, for_display, rows_of
from sql_source.explore.assets.request import BatchRequest
from sql_source.explore.data import DataReader, LocalTable
from sql_source.explore.frames import library_of
from sql_source.explore.sql_rows import SqlRows
from sql_source.report import notebook
from sql_source.sources.files import FileSet

_WIDE = 50  # columns
_BULKY = ("BLOB", "JSON")

SavedSuite = Suite | str | os.PathLike[str] | Mapping[str, Any]


class ValidatorContext(Protocol):
    """What a validator needs of a `DataContext`."""

    folder: Path

    def get_batch(self, *, datasource_name: str, runtime_parameters: Mapping[str, Any]) -> Batch: ...


class Validator(Expectations[CheckResult]):
    """Checks an Arrow table, a pandas, Polars or Spark DataFrame, a file, a resource, an asset or a batch.

    Each `expect_*` call returns its result, and adds to or updates `expectation_suite`.
    The rows that it reads are kept, so make a new validator to see later ones.
    """

    def __init__(
        self,
        data: Any,
        suite: Suite | None = None,
        context: ValidatorContext | None = None,
        batch_request: BatchRequest | None = None,
    ) -> None:
        self.expectation_suite = Suite() if suite is None else suite
        self.active_batch = data if isinstance(data, Batch) else None
        self.batch_request = batch_request
        self._context = context
        rows = rows_of(data)
        self._reader = DataReader(rows)
        self._sql_rows = rows if isinstance(rows, SqlRows) else None
        self._index = rows.index if library_of(rows) == "pandas" else None
        self._table: LocalTable | None = None  # the rows that have been read
        self._columns_read: set[str] = set()

    def __repr__(self) -> str:
        name = self.active_batch.id if self.active_batch else self._reader.schema.name
        return f"Validator of {name}, with the columns {', '.join(self.columns())}\n{self.expectation_suite}"

    def _expect(self, expectation: Expectation) -> CheckResult:
        suite = Suite(self.expectation_suite.name, [expectation]).filled(self.expectation_suite.parameters)
        (result,) = self._validate(suite, "BASIC", read_ahead=True).results
        self.expectation_suite.add(expectation)
        return result

    def validate(
        self,
        suite: SavedSuite | None = None,
        result_format: str | dict[str, Any] = "BASIC",
        *,
        parameters: Mapping[str, Any] | None = None,
        expectation_suite: SavedSuite | None = None,  # as Great Expectations calls it
    ) -> Validation:
        """Run a whole suite, by default the one collected here. It reads only the columns that it needs."""
        given = next(s for s in (suite, expectation_suite, self.expectation_suite) if s is not None)
        loaded = given if isinstance(given, Suite) else Suite.load(given)
        return self._validate(loaded.filled(parameters), result_format)

    def head(self, n_rows: int = 5, fetch_all: bool = False) -> Any:
        """The first rows, as a pandas DataFrame, or as an Arrow table if pandas is not installed."""
        return for_display(self._reader.head(None if fetch_all else n_rows))

    def columns(self) -> list[str]:
        return [column.source_name or column.name for column in self._reader.schema.columns]

    def list_available_expectation_types(self) -> list[str]:
        return expectation_types()

    def remove_expectation(self, expectation_configuration: Expectation) -> None:
        """Take an expectation out of the suite. A result holds it as `expectation_config`."""
        self.expectation_suite.remove(expectation_configuration)

    def get_expectation_suite(self, discard_failed_expectations: bool = False) -> Suite:
        """A copy of the suite; if asked, without the expectations that this data fails."""
        suite = Suite.load(self.expectation_suite)
        if discard_failed_expectations:
            pairs = zip(suite.expectations, self.validate().results, strict=True)
            suite.expectations = [expectation for expectation, result in pairs if result.success]
        return suite

    def save_expectation_suite(
        self, filepath: str | os.PathLike[str] | None = None, discard_failed_expectations: bool = False
    ) -> Path:
        """Write the suite, by default to `expectations/<name>.json` in the project."""
        project = self._context.folder if self._context else project_folder()
        suite = self.get_expectation_suite(discard_failed_expectations)
        return suite.save(filepath or suites.path(project, suite.name))

    def _validate(
        self, suite: Suite, result_format: str | dict[str, Any], read_ahead: bool = False
    ) -> Validation:
        table, lookups = self._table_for(suite, result_format, read_ahead), Lookups(query=self._query)
        if self.active_batch:
            lookups = replace(lookups, table=_related_tables(self.active_batch, table.db))
        label = self._sql_rows.label if self._sql_rows else "data"
        presentation = Presentation(label, result_format, self._row_labels(), self._source_query)
        target = replace(table.target(), lookups=lookups, presentation=presentation)
        return notebook.shown(validate(suite, target).validation)

    def _table_for(self, suite: Suite, result_format: str | dict[str, Any], read_ahead: bool) -> LocalTable:
        """Rows on which the suite can run. The source is read again only if a needed column is missing."""
        if self._reader.is_read_whole:
            self._table = self._table or self._reader.read()
            return self._table
        schema = self._reader.schema
        needed = (columns_read(check, schema, result_format) for check in suite.checks())
        wanted = self._columns_read.union(schema.key, *needed)
        if self._table is None or wanted != self._columns_read:
            # Someone who tries one check will try more, and one read costs less than one for each.
            if read_ahead and (self._table or len(schema.columns) <= _WIDE):
                wanted |= {column.name for column in schema.columns if column.type not in _BULKY}
            wanted = wanted or {min(schema.columns, key=lambda column: column.type in _BULKY).name}
            self._table, self._columns_read = self._reader.read(wanted), wanted
        return self._table

    def _row_labels(self) -> Callable[[list[int]], list[Any]] | None:
        """Labels for rows, by position. pandas has an index, and the rows of a database have no order."""
        if (index := self._index) is not None:
            return lambda positions: list(index[positions].tolist())
        return list if isinstance(self._reader.source, pa.Table | FileSet) else None

    def _source_query(self, expectation: Expectation, columns: list[str]) -> str | None:
        """A query in the source's own SQL for the unexpected rows."""
        if not ((rows := self._sql_rows) and self._table):
            return None
        own = dict(zip(self._table.schema.names, rows.schema.names, strict=True))
        # With the types that the read found, or the source would be asked for them again.
        selection = rows.selection.retyped({own[c.name]: c.type for c in self._table.schema.columns})
        return index_query.in_source(
            SqlRows(rows.database, selection), expectation, [own[name] for name in columns]
        )

    def _query(self, datasource: str, query: str) -> pa.Table:
        if not self._context:
            raise ConfigError(f"The datasource {datasource!r} is out of reach. Use context.get_validator.")
        batch = self._context.get_batch(datasource_name=datasource, runtime_parameters={"query": query})
        return DataReader(batch.rows).read().to_arrow()


def _related_tables(batch: Batch, db: duck.Connection) -> Callable[[str], str]:
    """A function that reads another table of the batch's datasource, once, and names it in `db`."""

    @functools.cache
    def register(name: str) -> str:
        asset = batch.asset.datasource.related_asset(name, batch.asset.definition.get("schema"))
        other, alias = DataReader(asset.rows).read(), f"other_{uuid.uuid4().hex}"
        db.register(alias, other.to_arrow())
        return duck.typed(alias, other.schema.columns)

    return register
