"""A batch that validates expectations and suites."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, overload

import sqlalchemy as sa

from sql_source.checks import Suite, parameters
from sql_source.compat.gx.errors import SuiteParameterError, left_out
from sql_source.compat.gx.expectations import ExpectationConfiguration, GxExpectation, without_enums
from sql_source.compat.gx.results import ExpectationSuiteValidationResult, ExpectationValidationResult
from sql_source.compat.gx.row_conditions import as_in_sql
from sql_source.compat.gx.suite import ExpectationSuite
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.results import CheckResult, Expectation
from sql_source.explore.assets.base import Batch
from sql_source.explore.assets.sql import SqlAsset
from sql_source.explore.data import DataReader
from sql_source.explore.sql_rows import SqlRows
from sql_source.explore.validator import Validator, ValidatorContext
from sql_source.sources.sql.catalog import as_typed

Parameters = Mapping[str, Any] | None

# The arguments that hold a query on `{batch}`, which Great Expectations runs in the source.
_QUERIES = ("unexpected_rows_query", "base_query")
# In 1.x the run decides both: its format applies, and an error only fails its own expectation.
_SET_BY_THE_RUN = ("result_format", "catch_exceptions")
_PLACEHOLDER = re.compile(
    r"""(?ix) '(?:[^']|'')*' | (?P<batch>\{batch\})
    (?P<alias> \s+ (?! (?:WHERE|JOIN|INNER|LEFT|RIGHT|FULL|CROSS|NATURAL|ON|USING|GROUP|HAVING|WINDOW|ORDER
        |LIMIT|OFFSET|FETCH|UNION|EXCEPT|INTERSECT)\b ) (?=[\w"`\[]) )?"""
)


@dataclass(frozen=True)
class HeadData:
    data: Any

    def __repr__(self) -> str:
        return repr(self.data)


@dataclass(frozen=True, repr=False)
class GxBatch:
    """Each call reads the rows as they are then."""

    batch: Batch
    context: ValidatorContext
    metadata: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"

    @property
    def id(self) -> str:
        asset, identifiers = self.batch.asset, self.batch.identifiers
        parts = [f"{name}_{value}" for name, value in identifiers.items() if name != "path"]
        return "-".join([asset.datasource.name, asset.name, *parts])

    def columns(self) -> list[str]:
        return Validator(self.batch).columns()

    def head(self, n_rows: int = 5, fetch_all: bool = False) -> HeadData:
        return HeadData(self.batch.head(n_rows, fetch_all))

    @overload
    def validate(
        self, expect: GxExpectation, *, result_format: Any = ..., expectation_parameters: Parameters = ...
    ) -> ExpectationValidationResult: ...

    @overload
    def validate(
        self,
        expect: ExpectationSuite | Suite,
        *,
        result_format: Any = ...,
        expectation_parameters: Parameters = ...,
    ) -> ExpectationSuiteValidationResult: ...

    def validate(
        self, expect: Any, *, result_format: Any = "SUMMARY", expectation_parameters: Parameters = None
    ) -> Any:
        """Validate one expectation, or a suite."""
        suite = _filled(expect, expectation_parameters)
        pairs = zip(suite.expectations, self._results(suite, without_enums(result_format)), strict=True)
        results = [self._shown(expectation, result) for expectation, result in pairs]
        if isinstance(expect, GxExpectation):
            return results[0]
        described = {
            "datasource_name": self.batch.asset.datasource.name,
            "data_asset_name": self.batch.asset.name,
            "batch_identifiers": self.batch.identifiers,
        }
        meta = {"active_batch_definition": described}
        return ExpectationSuiteValidationResult(suite.name, _in_gx_order(results), self.id, meta)

    @property
    def data(self) -> NoReturn:
        raise left_out("Batch.data", "Use head(fetch_all=True).data, which is a DataFrame.")

    def compute_metrics(self, metrics: Any) -> NoReturn:
        raise left_out("compute_metrics", "Use a result's observed_value, or sql_source.profile(data).")

    def unexpected_rows(self, expectation: GxExpectation, values: Parameters) -> list[dict[str, Any]]:
        query = _filled(expectation, values).expectations[0].kwargs.get("unexpected_rows_query")
        if not (query and isinstance(self.batch.rows, SqlRows)):
            raise ConfigError("get_unexpected_rows needs an UnexpectedRowsExpectation and a SQL asset.")
        return list(DataReader(self._queried(query).rows).read().to_arrow().to_pylist())

    def _results(self, suite: Suite, result_format: Any) -> list[CheckResult]:
        """In the suite's order. All but the queries share one read of the batch."""
        expectations = list(map(self._as_gx_runs_it, suite.expectations))
        queries = [self._query_argument(each) for each in expectations]
        local = Suite(suite.name, [e for e, query in zip(expectations, queries, strict=True) if not query])
        validator = Validator(self.batch, local, self.context)
        shared = iter(validator.validate(None, result_format).results if local.expectations else ())
        return [
            self._query_result(each, query, result_format) if query else next(shared)
            for each, query in zip(expectations, queries, strict=True)
        ]

    def _as_gx_runs_it(self, expectation: Expectation) -> Expectation:
        kwargs = {name: value for name, value in expectation.kwargs.items() if name not in _SET_BY_THE_RUN}
        if "row_condition" in kwargs and isinstance(self.batch.rows, SqlRows):
            kwargs["row_condition"] = as_in_sql(kwargs["row_condition"])
        return replace(expectation, kwargs=kwargs)

    def _query_argument(self, expectation: Expectation) -> str | None:
        is_sql = isinstance(self.batch.rows, SqlRows)
        return next((name for name in _QUERIES if is_sql and name in expectation.kwargs), None)

    def _query_result(self, expectation: Expectation, argument: str, result_format: Any) -> CheckResult:
        """Run the query in the source, and let the expectation judge all the rows that it returns."""
        (check,) = Suite("", [expectation]).checks()
        judging = replace(expectation, kwargs=expectation.kwargs | {argument: "SELECT * FROM {batch}"})
        try:
            validator = Validator(self._queried(expectation.kwargs[argument]), None, self.context)
            (result,) = validator.validate(Suite("", [judging]), result_format).results
        except (SourceError, ConfigError) as error:
            return check.could_not_run(error)
        return replace(result, description=check.description)

    def _queried(self, query: str) -> Batch:
        selection, dialect = self.batch.rows.selection, self.batch.rows.database.engine.dialect
        numbers = itertools.count(1)

        def relation(found: re.Match[str]) -> str:
            if not found["batch"]:
                return found[0]
            if isinstance(selection.source, sa.Table) and not selection.filters:
                name = as_typed(selection.select(sa.literal_column("1")), dialect).partition("FROM ")[2]
                return f"{name}{found['alias'] or ''}"
            rows = as_typed(selection.select(*map(selection.column, selection.schema.names)), dialect)
            return f"({rows}){found['alias'] or f' batch_{next(numbers)}'}"

        asset = self.batch.asset
        return SqlAsset(asset.datasource, asset.name, {"query": _PLACEHOLDER.sub(relation, query)}).batches()[
            0
        ]

    def _shown(self, expectation: Expectation, result: CheckResult) -> ExpectationValidationResult:
        config = replace(expectation, kwargs={"batch_id": self.id, **expectation.kwargs})
        members: dict[str, Any] = vars(result) | {"expectation_config": ExpectationConfiguration.of(config)}
        return ExpectationValidationResult(**members)


def _filled(expect: Any, values: Parameters) -> Suite:
    if isinstance(expect, GxExpectation):
        expect = Suite("default", [expect.to_expectation()])
    elif isinstance(expect, ExpectationSuite):
        expect = expect.to_suite()
    elif not isinstance(expect, Suite):
        raise ConfigError(f"validate takes an expectation or a suite, not a {type(expect).__name__}.")
    suite: Suite = expect.filled(values)
    if lacking := dict.fromkeys(name for each in suite.expectations for name in parameters.lacking(each)):
        raise SuiteParameterError(
            f"The suite parameter {', '.join(lacking)} has no value. Give it in expectation_parameters."
        )
    return suite


def _in_gx_order(results: list[ExpectationValidationResult]) -> list[ExpectationValidationResult]:
    """Those that could not run come first, and the rest are grouped by column. Programs index them."""
    places: dict[str | None, int] = {}
    for result in results:
        places.setdefault(result.expectation_config.kwargs.get("column"), len(places))
    return sorted(results, key=lambda r: (not r.error, places[r.expectation_config.kwargs.get("column")]))
