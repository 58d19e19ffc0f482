"""Move unexpected rows out of the load, each with the name of every check that it failed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sql_source.checks.subject import ROW, Subject
from sql_source.checks.table import Scratch
from sql_source.core.duck import literal, names, quote, scalar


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

    reasons = ", ".join(f"CASE WHEN {flag} THEN {literal(name)} END" for name, flag in flags.items())
    failed = f"list_filter([{reasons}], lambda reason: reason IS NOT NULL)::VARCHAR[] AS _failed"
    select = f"SELECT {names(subject.schema.names)}, {failed} FROM {rows} JOIN (FROM {marks}) USING ({ROW})"
    db.execute(f"CREATE TABLE IF NOT EXISTS {subject.rejects} AS {select} LIMIT 0")
    db.execute(f"INSERT INTO {subject.rejects} {select}")

    delete = f"DELETE FROM {subject.new} WHERE rowid IN (SELECT {ROW} FROM {marks})"
    for name in subject.schema.names:
        if name.lower() == "rowid":  # it hides DuckDB's own, and DELETE takes no aliases
            rename = f"ALTER TABLE {subject.new} RENAME"
            delete = f'{rename} {quote(name)} TO "#rowid"; {delete}; {rename} "#rowid" TO {quote(name)}'
    db.execute(delete)
    return int(scalar(db, f"SELECT count(*) FROM {marks}"))
