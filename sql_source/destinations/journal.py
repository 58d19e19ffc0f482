"""The tables that record each load, each check's result and each unfit value."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from sql_source.core import duck
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.results import CheckResult, jsonable, strict_json
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations.store import RowSet, Write

_json = functools.partial(strict_json, ensure_ascii=False)


def _table(name: str, **columns: str) -> TableSchema:
    return TableSchema(name, tuple(Column(*column) for column in columns.items()))


_COUNTS = (
    "rows_read",
    "rows_loaded",
    "rows_quarantined",
    "rows_filtered",
    "rows_held",
    "rows_deleted",
    "unfit_values",
)
_RUN = {"load_id": "VARCHAR", "pipeline_name": "VARCHAR", "table_name": "VARCHAR", "started_at": TIMESTAMPTZ}

LOADS = _table(
    "_sql_source_loads",
    **_RUN,
    status="VARCHAR",
    disposition="VARCHAR",
    seconds="DOUBLE",
    **dict.fromkeys(_COUNTS, "BIGINT"),
    cursor_name="VARCHAR",
    mark="VARCHAR",
    warnings="JSON",
    error="VARCHAR",
    tables_in_run="BIGINT",  # a run with fewer rows here was stopped, or is still going
    rows_found_by_audit="BIGINT",
)
CHECKS = _table(
    "_sql_source_checks",
    **_RUN,
    check_name="VARCHAR",
    expectation_type="VARCHAR",
    column_name="VARCHAR",
    success="BOOLEAN",
    on_fail="VARCHAR",
    action="VARCHAR",
    unexpected_count="BIGINT",
    observed_value="JSON",
    description="VARCHAR",
    finding="VARCHAR",
    result="JSON",
)
UNFIT = _table(
    "_sql_source_unfit",
    load_id="VARCHAR",
    table_name="VARCHAR",
    row_key="JSON",
    column_name="VARCHAR",
    value="VARCHAR",
    pipeline_name="VARCHAR",
    ended_at=TIMESTAMPTZ,  # when a load found that the source no longer has the value
)

# The columns that may quote a row's values.
QUOTING_COLUMNS = {
    LOADS.name: ("mark", "warnings", "error"),
    CHECKS.name: ("observed_value", "finding", "result"),
}


def record(run: LoadInfo, tables: Sequence[TableInfo]) -> Iterator[Write]:
    loads, checks = [], []
    for table in tables:
        which = (run.load_id, run.pipeline_name, table.name, run.started_at)
        counts = [getattr(table, name) for name in _COUNTS]
        mark = None if table.mark is None else str(table.mark)
        notes = (
            table.cursor,
            mark,
            _json(table.warnings),
            table.error,
            run.tables_in_run,
            table.rows_found_by_audit,
        )
        loads.append((*which, table.status, table.disposition, table.seconds, *counts, *notes))
        checks += [(*which, *_check_row(result)) for result in table.validation.results]
    for schema, rows in ((LOADS, loads), (CHECKS, checks)):
        yield Write(schema, RowSet(relation(schema.columns, rows), schema.names) if rows else None)
    yield Write(UNFIT)  # so that a query on it works before there is anything to find


def relation(columns: Sequence[Column], rows: Sequence[Sequence[Any]]) -> str:
    """Rows of text, numbers and times. DuckDB reads them as JSON over ten times faster than as VALUES."""
    text = duck.literal(json.dumps(rows, default=str, ensure_ascii=False))
    cells = (f"CAST(cells[{n}] AS {c.type}) AS {duck.quote(c.name)}" for n, c in enumerate(columns, start=1))
    return f"""(SELECT {", ".join(cells)} FROM unnest(from_json({text}, '[["VARCHAR"]]')) AS listed(cells))"""


def _check_row(result: CheckResult) -> tuple[Any, ...]:
    expectation, found = result.expectation_config, result.result
    observed = _json(jsonable(found["observed_value"])) if "observed_value" in found else None
    return (
        *(result.name, expectation.type, ", ".join(map(str, expectation.columns)) or None),
        *(result.success, expectation.on_fail, result.action, found.get("unexpected_count"), observed),
        *(result.description, result.error or result.finding, _json(result.to_json_dict())),
    )
