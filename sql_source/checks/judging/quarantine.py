"""Move unexpected rows out of the load, each with the name of every check that it failed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import duckdb

from sql_source.checks.rules.table import Scratch, fetch
from sql_source.checks.subject import ROW, Subject
from sql_source.core.duck import literal, names, quote

_ROWS_AT_ONCE = 1_000_000  # a DELETE cannot spill to disk


@contextmanager
def steady_row_numbers(subject: Subject) -> Iterator[None]:
    """A checkpoint renumbers a table that has had rows deleted, but not under an open transaction."""
    with subject.db.cursor() as reader:
        with suppress(duckdb.CatalogException):  # a temporary table, which has no checkpoints
            reader.execute(f"BEGIN; SELECT 1 FROM {subject.new} LIMIT 1").fetchall()
        yield


def move_rows(subject: Subject, scratch: Scratch, blames: Mapping[str, str], rejecting: Sequence[str]) -> int:
    """Move the rows that the `rejecting` checks blame from `new` to `rejects`, and count them.

    `blames` has a predicate over the marked new rows for each check that found any, by its name.
    """
    db, rows = subject.db, subject.marked()
    # Each predicate is evaluated once, so that the rows copied are exactly the rows deleted.
    flags = {name: f'"#failed {i}"' for i, name in enumerate(blames)}
    flagged = ", ".join(f"{blames[name]} AS {flag}" for name, flag in flags.items())
    rejected = " OR ".join(flags[name] for name in rejecting)
    marks = scratch.keep(f"FROM (SELECT {ROW}, {flagged} FROM {rows}) WHERE {rejected}")

    failed = f"{reasons(flags)} AS _failed"
    parts = fetch(
        db, f"SELECT min({ROW}), max({ROW}), count(*) FROM {marks} GROUP BY {ROW} // {_ROWS_AT_ONCE}"
    )
    for first, last, _ in parts:
        some = f"(FROM {marks} WHERE {ROW} BETWEEN {first} AND {last})"
        select = f"SELECT {names(subject.names)}, {failed} FROM {rows} JOIN {some} USING ({ROW})"
        db.execute(f"CREATE TABLE IF NOT EXISTS {subject.rejects} AS {select} LIMIT 0")
        db.execute(f"INSERT INTO {subject.rejects} {select}")
        _delete(subject, f"SELECT {ROW} FROM {some}")
    return sum(count for _, _, count in parts)


def reasons(blames: Mapping[str, str]) -> str:
    """SQL for the names of the checks whose predicate is true of a row."""
    listed = ", ".join(f"CASE WHEN {blame} THEN {literal(name)} END" for name, blame in blames.items())
    return f"list_filter([{listed}], lambda reason: reason IS NOT NULL)::VARCHAR[]"


def _delete(subject: Subject, numbers: str) -> None:
    delete = f"DELETE FROM {subject.new} WHERE rowid IN ({numbers})"
    for name in subject.schema.names:
        if name.lower() == "rowid":  # it hides DuckDB's own, and DELETE takes no aliases for columns
            rename = f"ALTER TABLE {subject.new} RENAME"
            delete = f'{rename} {quote(name)} TO "#rowid"; {delete}; {rename} "#rowid" TO {quote(name)}'
    subject.db.execute(delete)
