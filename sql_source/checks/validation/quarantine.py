"""Move unexpected rows out of the load, each with the name of every check that it failed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import duckdb

from sql_source.checks.rules.table import Scratch, fetch
from sql_source.checks.target import ROW, Target
from sql_source.core.duck import literal, names, quote

_ROWS_AT_ONCE = 1_000_000  # a DELETE cannot spill to disk


@contextmanager
def steady_row_numbers(target: Target) -> Iterator[None]:
    """Keep the new rows' numbers stable by holding a transaction open.

    Otherwise a DuckDB checkpoint renumbers a table that has had rows deleted.
    """
    with target.db.cursor() as reader:
        with suppress(duckdb.CatalogException):  # a temporary table, which has no checkpoints
            reader.execute(f"BEGIN; SELECT 1 FROM {target.new.sql} LIMIT 1").fetchall()
        yield


def move_rows(target: Target, scratch: Scratch, failing: Mapping[str, str], rejecting: Sequence[str]) -> int:
    """Move the rows that the `rejecting` checks found from the new rows to the quarantine, and count them.

    `failing` has a predicate over the numbered new rows for each check that found any, by name.
    """
    assert target.load
    db, rows, quarantine = target.db, target.numbered(), target.load.quarantine
    # Each predicate is evaluated once, so that the rows copied are exactly the rows deleted.
    flags = {name: f'"#failed {i}"' for i, name in enumerate(failing)}
    flagged = ", ".join(f"{failing[name]} AS {flag}" for name, flag in flags.items())
    rejected = " OR ".join(flags[name] for name in rejecting)
    marks = scratch.keep(f"FROM (SELECT {ROW}, {flagged} FROM {rows}) WHERE {rejected}")

    failed = f"{reasons(flags)} AS _failed"
    parts = fetch(
        db, f"SELECT min({ROW}), max({ROW}), count(*) FROM {marks} GROUP BY {ROW} // {_ROWS_AT_ONCE}"
    )
    for first, last, _ in parts:
        some = f"(FROM {marks} WHERE {ROW} BETWEEN {first} AND {last})"
        select = f"SELECT {names(target.names)}, {failed} FROM {rows} JOIN {some} USING ({ROW})"
        db.execute(f"CREATE TABLE IF NOT EXISTS {quarantine} AS {select} LIMIT 0")
        db.execute(f"INSERT INTO {quarantine} {select}")
        _delete(target, f"SELECT {ROW} FROM {some}")
    return sum(count for _, _, count in parts)


def reasons(failing: Mapping[str, str]) -> str:
    """SQL for the names of the checks whose predicate is true of a row."""
    listed = ", ".join(f"CASE WHEN {is_bad} THEN {literal(name)} END" for name, is_bad in failing.items())
    return f"list_filter([{listed}], lambda reason: reason IS NOT NULL)::VARCHAR[]"


def _delete(target: Target, numbers: str) -> None:
    delete = f"DELETE FROM {target.new.sql} WHERE rowid IN ({numbers})"
    for name in target.schema.names:
        if name.lower() == "rowid":  # it hides DuckDB's own, and DELETE takes no aliases for columns
            rename = f"ALTER TABLE {target.new.sql} RENAME"
            delete = f'{rename} {quote(name)} TO "#rowid"; {delete}; {rename} "#rowid" TO {quote(name)}'
    target.db.execute(delete)
