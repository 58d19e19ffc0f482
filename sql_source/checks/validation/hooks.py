"""The user's own checks in Python, which see the new rows a chunk at a time and keep state between runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sql_source.checks.check import Check
from sql_source.checks.declare import ON_FAIL, SAMPLE, one_of
from sql_source.checks.rules import Rows
from sql_source.checks.rules.table import Scratch, fetch, mask_of, records
from sql_source.checks.target import ROW, Target
from sql_source.checks.validation.evidence import finding_of
from sql_source.checks.validation.rows import action_for
from sql_source.core.chunk import Count
from sql_source.core.duck import names, to_arrow
from sql_source.core.errors import ConfigError
from sql_source.core.info import count
from sql_source.core.results import CheckResult, Expectation, OnFail


@dataclass(frozen=True)
class Hook:
    """`fn(chunk, state)` returns one bool for the chunk, or one for each row. True is good."""

    fn: Callable[[pa.Table, dict[str, Any]], Any]
    name: str = ""
    on_fail: OnFail = "fail"

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ConfigError(f"add_check takes a function of (chunk, state), not {self.fn!r}.")
        one_of("on_fail", self.on_fail, ON_FAIL)
        object.__setattr__(self, "name", self.name or getattr(self.fn, "__name__", "check"))


def run_hook(
    hook: Hook, name: str, state: dict[str, Any], target: Target, scratch: Scratch
) -> tuple[CheckResult, str]:
    """Run a hook. Return its result, and SQL over the numbered new rows that is true for those that fail."""
    expectation = Expectation("add_check", {"name": name}, on_fail=hook.on_fail)
    check = Check(name, expectation, Rows(f"The rows must pass {name}", (), lambda table: "true"))
    tested, refused_chunks, bad_rows = 0, 0, []
    for chunk in _chunks(target):
        tested += len(chunk)
        try:
            answer = _flags(hook.fn(chunk.drop_columns("#row"), state), len(chunk))
        except Exception as error:
            return check.could_not_run(ValueError(f"{type(error).__name__}: {error}")), "false"
        if isinstance(answer, bool):
            refused_chunks += not answer
        elif not all(answer):
            bad_rows.append(chunk.select(["#row"]).filter(mask_of(not good for good in answer)))
    try:
        json.dumps(state)
    except (TypeError, ValueError) as error:
        return check.could_not_run(ValueError(f"Its state must be JSON. {error}.")), "false"

    found = Count(tested, tested, sum(map(len, bad_rows)))
    result: dict[str, Any] = {"element_count": tested, "unexpected_count": found.unexpected}
    if refused_chunks:
        # Quarantining whole chunks would make the outcome depend on their size.
        finding = f"It returned False for {count(refused_chunks, 'chunk')}."
        if hook.on_fail == "quarantine":
            finding += " To quarantine rows, return one bool for each."
        return check.result(False, finding, result, check.on_failure), "false"
    failing = f"({ROW} IN (FROM {scratch.keep(pa.concat_tables(bad_rows))}))" if bad_rows else "false"
    first = []
    if bad_rows and (key := target.schema.key):
        first = records(
            target.db, key, f"FROM {target.numbered()} WHERE {failing} ORDER BY ALL LIMIT {SAMPLE}"
        )
        result["partial_unexpected_index_list"] = first
    finding = finding_of(target, found, first, ())
    return check.result(not bad_rows, finding, result, action_for(check, found, not bad_rows)), failing


def _chunks(target: Target) -> Iterator[pa.Table]:
    """The new rows in their stored order. Each chunk is a query, so the connection is free between them."""
    assert target.load
    rows, size = target.numbered(), target.load.chunk_size
    ((first, last),) = fetch(target.db, f"SELECT min({ROW}), max({ROW}) FROM {rows}")
    for start in range(first, last + 1, size) if last is not None else ():
        span = f"{ROW} >= {start} AND {ROW} < {start + size}"
        query = f"SELECT {names(target.schema.names)}, {ROW} FROM {rows} WHERE {span} ORDER BY {ROW}"
        if len(chunk := to_arrow(target.db, query)):
            yield chunk


def _flags(answer: Any, rows: int) -> bool | list[Any]:
    """A hook's answer in plain Python, be it from Arrow, NumPy, pandas or Polars."""
    for convert in ("as_py", "to_pylist", "to_list", "tolist"):
        if hasattr(answer, convert):
            answer = getattr(answer, convert)()
            break
    if isinstance(answer, bool):
        return answer
    if not isinstance(answer, list | tuple) or len(answer) != rows:
        got = f"{len(answer):,} values" if isinstance(answer, list | tuple) else type(answer).__name__
        raise TypeError(f"it must return a bool, or one for each of the {rows:,} rows, and returned {got}.")
    if odd := [kind for kind in set(map(type, answer)) if kind.__name__ not in ("bool", "bool_", "NoneType")]:
        raise TypeError(f"it must return bools, and returned a {odd[0].__name__}.")
    # As in the other checks, a missing value is not an unexpected one.
    return [good is None or good for good in answer]
