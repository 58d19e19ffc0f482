"""Try expectations on data in memory, and collect them in a suite."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from sql_source.checks import Expectations, Subject, Suite, expectation_types, judge
from sql_source.core.duck import connect
from sql_source.core.errors import ConfigError
from sql_source.core.results import CheckResult, Expectation, Validation
from sql_source.core.schema import Column, TableSchema


class Validator(Expectations[CheckResult]):
    """Checks an Arrow table, or a pandas or Polars DataFrame.

    Each `expect_*` call returns its result, and adds to or updates `expectation_suite`.
    """

    def __init__(self, data: Any, suite: Suite | None = None) -> None:
        self.expectation_suite = Suite() if suite is None else suite
        self._data = _to_arrow(data)
        self._db = connect()
        self._db.register("data", self._data)
        columns = [
            # DuckDB 1.x takes a column of nothing but nulls for integers.
            Column(field.name, '"NULL"' if pa.types.is_null(field.type) else str(type_))
            for field, type_ in zip(self._data.schema, self._db.sql("FROM data").types, strict=True)
        ]
        self._schema = TableSchema("data", tuple(columns))

    def _expect(self, expectation: Expectation) -> CheckResult:
        (result,) = self.validate(Suite(self.expectation_suite.name, [expectation])).results
        self.expectation_suite.add(expectation)
        return result

    def validate(
        self,
        suite: Suite | str | os.PathLike[str] | Mapping[str, Any] | None = None,
        result_format: str | dict[str, Any] = "BASIC",
    ) -> Validation:
        """Run a whole suite, by default the one collected here."""
        subject = Subject(
            self._db,
            self._schema,
            new="data",
            new_rows=len(self._data),
            label="data",
            read_only=True,
            positions=True,
            result_format=result_format,
        )
        return judge(Suite.load(self.expectation_suite if suite is None else suite), subject).validation

    def list_available_expectation_types(self) -> list[str]:
        return expectation_types()


def _to_arrow(data: Any) -> pa.Table:
    library = type(data).__module__.partition(".")[0]
    if isinstance(data, pa.Table):
        return data
    if library == "pandas":
        return pa.Table.from_pandas(data, preserve_index=False)
    if library == "polars":
        return data.to_arrow()
    if hasattr(data, "__arrow_c_stream__"):
        return pa.table(data)
    raise ConfigError(f"A Validator takes an Arrow table or a DataFrame, not a {type(data).__name__}.")
