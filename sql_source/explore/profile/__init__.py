"""Describe each column of a table, and propose a suite that later data of the same kind will pass."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sql_source.checks import Suite, judge
from sql_source.checks.declare import ON_FAIL, one_of
from sql_source.checks.rules.fields import show
from sql_source.checks.suite import on_failure
from sql_source.core.errors import ConfigError
from sql_source.core.info import TableInfo, align, count
from sql_source.core.results import CheckResult, Expectation, OnFail, Validation, jsonable
from sql_source.core.schema import Column
from sql_source.explore.data import Relation, to_relation
from sql_source.explore.profile import proposals
from sql_source.explore.profile.statistics import read_columns
from sql_source.report import notebook
from sql_source.report.record import ColumnProfile, Record

_PRINTED_COLUMNS = 60
# Columns are studied in groups: DuckDB plans narrow queries faster, and a long table need not fit in memory.
_COLUMNS_AT_ONCE = 42
_CELLS_AT_ONCE = 4_000_000


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` found. `columns` holds real values, while `suite` is fit to commit."""

    name: str
    rows: int  # that the statistics describe
    sampled: bool  # whether the data has more rows than that
    columns: dict[str, ColumnProfile]
    suite: Suite
    validation: Validation  # of the suite, on every row that was read

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rows": self.rows,
            "sampled": self.sampled,
            "columns": {name: jsonable(vars(column)) for name, column in self.columns.items()},
            "suite": self.suite.to_json_dict(),
        }

    def to_record(self) -> Record:
        table = TableInfo(self.name, "checked", rows_read=self.rows, validation=self.validation)
        about = {"A sample of": count(self.rows, "row")} if self.sampled else {}
        return Record("profile", self.name, {self.name: table}, about, columns=list(self.columns.values()))

    def __repr__(self) -> str:
        lines: list[tuple[str, ...]] = [("column", "type", "nulls", "distinct", "values")]
        for c in list(self.columns.values())[:_PRINTED_COLUMNS]:
            commonest = ", ".join(show(value) for value, _ in c.top_values[:3])
            values = commonest if c.min is None else f"{c.min} to {c.max}"
            lines.append((c.name, c.type[:24], f"{c.null_share:.1%}", f"{c.distinct:,}", values[:60]))
        more = len(self.columns) - _PRINTED_COLUMNS
        return "\n".join([self._headline, *align(lines), *[f"  and {more:,} more in .columns"] * (more > 0)])

    def _repr_html_(self) -> str:
        return notebook.render("notebook", headline=self._headline, columns=self.columns.values())

    @property
    def _headline(self) -> str:
        size = (
            f"{'a sample of ' * self.sampled}{count(self.rows, 'row')}, {count(len(self.columns), 'column')}"
        )
        return f"Profile of {self.name}: {size}, {count(len(self.suite.expectations), 'proposed check')}"


def profile(
    data: Any,
    *,
    name: str | None = None,
    sample: int | None = None,
    limit: int | None = None,
    on_fail: OnFail = "fail",
) -> Profile:
    """Profile anything that a `Validator` takes.

    `limit` reads only the first rows, which spares a large source. `sample` takes the statistics from that
    many rows, drawn at random from those read. `on_fail` goes to every proposed check.
    """
    for argument, value in {"sample": sample, "limit": limit}.items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ConfigError(f"{argument} must be a number of rows above zero, not {value!r}.")
    one_of("on_fail", on_fail, ON_FAIL)
    whole = to_relation(data, limit=limit)
    schema, rows = whole.schema, min(whole.rows, sample or whole.rows)
    sampled = rows < whole.rows or whole.rows == limit

    def study(group: tuple[Column, ...]) -> tuple[list[ColumnProfile], list[CheckResult]]:
        with whole.db.cursor() as db:
            part = whole.only(db, group)
            profiles: list[ColumnProfile] = []
            proposed: list[Expectation] = []
            for values in read_columns(part, rows):
                profiles.append(values.profile)
                proposed += proposals.for_column(values, schema, sampled)
            return profiles, _passing(proposed, part, on_fail)

    width = max(1, min(_COLUMNS_AT_ONCE, _CELLS_AT_ONCE // max(1, rows)))
    groups = [schema.columns[start : start + width] for start in range(0, len(schema.columns), width)]
    columns: dict[str, ColumnProfile] = {}
    with whole.db, ThreadPoolExecutor(2) as pool:
        results = _passing(proposals.for_table(schema, whole.rows), whole, on_fail)
        for profiles, passed in pool.map(study, groups):
            columns |= {column.name: column for column in profiles}
            results += passed
    suite = Suite(name or schema.name)
    suite.expectations = [result.expectation_config for result in results]
    return Profile(suite.name, rows, sampled, columns, suite, Validation(suite.name, tuple(results)))


def _passing(proposed: Iterable[Expectation], data: Relation, on_fail: OnFail) -> list[CheckResult]:
    """Run the candidates, and drop any that the data itself refutes."""
    candidates = Suite()
    candidates.expectations += [on_failure(each, on_fail) for each in proposed]
    results = judge(candidates, data.subject()).validation.results
    return [result for result in results if result.success]
