"""Try expectations on data, and collect them in a suite."""

from __future__ import annotations

import functools
import importlib.util
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sql_source.checks import Expectations, Suite, expectation_types, judge
from sql_source.core import duck
from sql_source.core.config import project_folder
from sql_source.core.errors import ConfigError
from sql_source.core.results import CheckResult, Expectation, Validation
from sql_source.explore import suites
from sql_source.explore.assets.batch import Batch, BatchRequest
from sql_source.explore.data import to_relation
from sql_source.explore.view import View
from sql_source.report import notebook

if TYPE_CHECKING:
    from sql_source.explore.context import DataContext

SavedSuite = Suite | str | os.PathLike[str] | Mapping[str, Any]


class Validator(Expectations[CheckResult]):
    """Checks an Arrow table, a pandas, Polars or Spark DataFrame, a file, a resource, an asset or a batch.

    Each `expect_*` call returns its result, and adds to or updates `expectation_suite`.
    The rows that it reads are kept, so make a new validator to see later ones.
    """

    def __init__(
        self,
        data: Any,
        suite: Suite | None = None,
        context: DataContext | None = None,
        batch_request: BatchRequest | None = None,
    ) -> None:
        self.expectation_suite = Suite() if suite is None else suite
        self.active_batch = data if isinstance(data, Batch) else None
        self.batch_request = batch_request
        self._context = context
        self._view = View(data)

    def __repr__(self) -> str:
        name = self.active_batch.id if self.active_batch else self._view.schema.name
        return f"Validator of {name}, with the columns {', '.join(self.columns())}\n{self.expectation_suite}"

    def _expect(self, expectation: Expectation) -> CheckResult:
        suite = Suite(self.expectation_suite.name, [expectation])
        (result,) = self._judge(suite, "BASIC", more_to_come=True).results
        self.expectation_suite.add(expectation)
        return result

    def validate(
        self,
        suite: SavedSuite | None = None,
        result_format: str | dict[str, Any] = "BASIC",
        *,
        expectation_suite: SavedSuite | None = None,  # as Great Expectations calls it
    ) -> Validation:
        """Run a whole suite, by default the one collected here. It reads only the columns that it needs."""
        given = next(s for s in (suite, expectation_suite, self.expectation_suite) if s is not None)
        return self._judge(given if isinstance(given, Suite) else Suite.load(given), result_format)

    def head(self, n_rows: int = 5, fetch_all: bool = False) -> Any:
        """The first rows, as a pandas DataFrame, or as an Arrow table if pandas is not installed."""
        rows = to_relation(self._view.source, limit=None if fetch_all else n_rows).to_arrow()
        # Integers beside a NULL would otherwise become floats, and long ones would change.
        return rows.to_pandas(integer_object_nulls=True) if importlib.util.find_spec("pandas") else rows

    def columns(self) -> list[str]:
        return self._view.schema.names

    def list_available_expectation_types(self) -> list[str]:
        return expectation_types()

    def remove_expectation(self, expectation_configuration: Expectation) -> None:
        """Take an expectation out of the suite. A result holds it as `expectation_config`."""
        self.expectation_suite.remove(expectation_configuration)

    def get_expectation_suite(self, discard_failed_expectations: bool = False) -> Suite:
        """A copy of the suite; if asked, without the expectations that this data fails."""
        suite = Suite.load(self.expectation_suite)
        if discard_failed_expectations:
            suite.expectations = [each.expectation_config for each in self.validate().results if each.success]
        return suite

    def save_expectation_suite(
        self, filepath: str | os.PathLike[str] | None = None, discard_failed_expectations: bool = False
    ) -> Path:
        """Write the suite, by default to `expectations/<name>.json` in the project."""
        project = self._context.folder if self._context else project_folder()
        suite = self.get_expectation_suite(discard_failed_expectations)
        return suite.save(filepath or suites.path(project, suite.name))

    def _judge(
        self, suite: Suite, result_format: str | dict[str, Any], more_to_come: bool = False
    ) -> Validation:
        rows = self._view.relation(suite, result_format, more_to_come)
        subject = rows.subject(
            label=self._view.label,
            row_labels=self._view.row_labels,
            source_query=self._view.source_query,
            result_format=result_format,
            other_source=self._other_source,
        )
        if self.active_batch:
            subject = replace(subject, other_table=_neighbours(self.active_batch, rows.db))
        return notebook.shown(judge(suite, subject).validation)

    def _other_source(self, name: str, query: str) -> pa.Table:
        if not self._context:
            raise ConfigError(f"The datasource {name!r} is out of reach. Use context.get_validator.")
        batch = self._context.get_batch(datasource_name=name, runtime_parameters={"query": query})
        return to_relation(batch).to_arrow()


def _neighbours(batch: Batch, db: duck.Connection) -> Callable[[str], str]:
    """Lends other tables of the batch's datasource to `db`, each once."""

    @functools.cache
    def lend(name: str) -> str:
        other, lent = to_relation(batch.neighbour(name)), f"other_{uuid.uuid4().hex}"
        db.register(lent, other.to_arrow())
        return duck.typed(lent, other.schema.columns)

    return lend
