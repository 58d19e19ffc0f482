"""Describe each column of a table, and propose a suite that later data of the same kind will pass."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from sql_source.checks import Suite, validate
from sql_source.checks.declare import ON_FAIL, one_of
from sql_source.checks.rules.fields import show
from sql_source.checks.suite import on_failure
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.info import TableInfo, align, count
from sql_source.core.results import CheckResult, Expectation, OnFail, Validation
from sql_source.core.schema import Column, TableSchema
from sql_source.explore.assets.base import Asset, Batch, rows_of
from sql_source.explore.data import DataReader, LocalTable
from sql_source.explore.profile import proposals
from sql_source.explore.profile.statistics import read_columns
from sql_source.explore.sql_rows import SqlRows
from sql_source.report import archive, html
from sql_source.report.record import ColumnProfile, Record
from sql_source.sources.hints import Hints

_PRINTED_COLUMNS = 60
# Columns are profiled in groups: DuckDB plans narrow queries faster, and a long table need not fit in memory.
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
            "columns": {name: column.to_json_dict() for name, column in self.columns.items()},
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
        return html.render("notebook", headline=self._headline, columns=self.columns.values())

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
    config = Config()
    whole, lists_values = _read(data, limit, config), archive.shows_samples(config)
    schema, rows = whole.schema, min(whole.rows, sample or whole.rows)
    is_cut_short = whole.rows == limit
    sampled = rows < whole.rows or is_cut_short

    def profile_group(group: tuple[Column, ...]) -> tuple[list[ColumnProfile], list[CheckResult]]:
        with whole.db.cursor() as db:
            part = whole.only(db, group)
            profiles: list[ColumnProfile] = []
            proposed: list[Expectation] = []
            for values in read_columns(part, rows):
                profiles.append(values.profile)
                proposed += proposals.for_column(values, schema, sampled, lists_values)
            if is_cut_short:
                proposed = [each for each in proposed if proposals.holds_beyond_first_rows(each, schema)]
            return profiles, _passing(proposed, part, on_fail)

    width = max(1, min(_COLUMNS_AT_ONCE, _CELLS_AT_ONCE // max(1, rows)))
    groups = [schema.columns[start : start + width] for start in range(0, len(schema.columns), width)]
    columns: dict[str, ColumnProfile] = {}
    with ThreadPoolExecutor(2) as pool:
        results = _passing(proposals.for_table(schema, whole.rows), whole, on_fail)
        for profiles, passed in pool.map(profile_group, groups):
            columns |= {column.name: column for column in profiles}
            results += passed
    suite = Suite(name or schema.name)
    suite.expectations = [result.expectation_config for result in results]
    return Profile(suite.name, rows, sampled, columns, suite, Validation(suite.name, tuple(results)))


def _read(data: Any, limit: int | None, config: Config) -> LocalTable:
    """The rows, without the columns that the settings exclude. A resource applies those settings itself."""
    rows = rows_of(data)
    reader = DataReader(rows, limit)
    if not isinstance(data, Asset | Batch | SqlRows):
        return reader.read()
    schema = reader.schema
    asset = data.asset if isinstance(data, Batch) else data
    name = asset.name if isinstance(asset, Asset) and not isinstance(rows, SqlRows) else schema.name
    chosen = Hints().configured(config, name).chosen(schema)
    whole = reader.read(chosen)
    columns = tuple(c for own, c in zip(schema.names, whole.schema.columns, strict=True) if own in chosen)
    names = [column.name for column in columns]
    key = whole.schema.key if set(whole.schema.key) <= set(names) else ()
    return replace(whole, schema=TableSchema(whole.schema.name, columns, key), columns=names)


def _passing(proposed: Iterable[Expectation], data: LocalTable, on_fail: OnFail) -> list[CheckResult]:
    """Run the proposed checks, and drop those that the data fails."""
    candidates = Suite()
    candidates.expectations += [on_failure(each, on_fail) for each in proposed]
    results = validate(candidates, data.target()).validation.results
    return [result for result in results if result.success]
