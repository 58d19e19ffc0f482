"""Find the rows that must follow a quarantined row, all at once.

Rejecting an update brings its older version back, which may clash with another new row. Rejecting a parent
orphans its children. Following such a chain one row at a time would take a round of checks for each link.
"""

from __future__ import annotations

from sql_source.checks.rules.table import Table
from sql_source.checks.target import ROW
from sql_source.core.duck import count, names, same, to_arrow


def cascading_clashes(table: Table, value: str, tested: str, clashes: str) -> str | None:
    """A table of the new values that clash once the rows where `clashes` is true are rejected.

    `value` is SQL for what must be unique, and `tested` is true of the rows that take part.
    """
    target, key = table.target, table.target.schema.key
    if not (table.quarantines and key and target.existing and table.relation == target.whole):
        return None
    if not table.fetch(f"SELECT 1 FROM {target.new.sql} WHERE {tested} AND {clashes} LIMIT 1"):
        return None
    new = table.scratch.keep(
        f'SELECT {ROW}, {names(key)}, {value} AS "#value", {clashes} AS "#rejected" '
        f"FROM {target.numbered()} WHERE {tested}"
    )
    older = f'(SELECT {names(key)}, {value} AS "#value" FROM {target.existing} WHERE {tested})'
    causes = _with_older_versions(
        table,
        f"SELECT victim.{ROW}, min(newer.{ROW}) AS cause FROM {older} older "
        f"JOIN {new} newer ON {same(key, 'older', 'newer')} "
        f'JOIN {new} victim ON victim."#value" = older."#value" GROUP BY 1',
    )
    rejected = _spread(
        table,
        f'SELECT {ROW} AS id, c.cause, "#rejected" AS rejected FROM {new} LEFT JOIN {causes} c USING ({ROW})',
    )
    return table.scratch.keep(f'SELECT "#value" FROM {new} WHERE {ROW} IN ({rejected})')


def cascading_orphans(table: Table, reference: str, key: str, orphan: str) -> str | None:
    """A table of the values of `key` that are gone once the rows where `orphan` is true are rejected.

    `reference` is SQL for the column that refers to `key`, in the same table.
    """
    target = table.target
    if not (table.quarantines and table.fetch(f"SELECT 1 FROM {target.new.sql} WHERE {orphan} LIMIT 1")):
        return None
    new = table.scratch.keep(
        f"SELECT {ROW} AS id, {key} AS key, CASE WHEN {table.condition} THEN {reference} END AS reference, "
        f"({orphan}) IS TRUE AS rejected FROM {target.numbered()}"
    )
    only_rows = f"SELECT min(id) AS id FROM {new} WHERE key IS NOT NULL GROUP BY key HAVING count(*) = 1"
    if target.existing:
        never_loaded = f"FROM {new} ANTI JOIN (SELECT {key} AS key FROM {target.existing}) USING (key)"
        only_rows = f"FROM {_with_older_versions(table, f'SELECT id {never_loaded}')} INTERSECT ({only_rows})"
    parents = table.scratch.keep(f"SELECT id, key FROM {new} WHERE id IN ({only_rows})")
    rejected = _spread(
        table,
        f"SELECT child.id, parent.id AS cause, rejected FROM {new} child "
        f"LEFT JOIN {parents} parent ON parent.key = child.reference",
    )
    return table.scratch.keep(f"SELECT key FROM {parents} WHERE id IN ({rejected})")


def _with_older_versions(table: Table, query: str) -> str:
    """Store a query's rows as they would be if every new row were rejected."""
    db = table.target.db
    db.execute("BEGIN")
    try:
        db.execute(f"DELETE FROM {table.target.new.sql}")
        rows = to_arrow(db, query)
    finally:
        db.execute("ROLLBACK")
    return table.scratch.keep(rows)


def _spread(table: Table, query: str) -> str:
    """A query for the ids that end up rejected, from rows (id, cause, rejected). A row follows its cause.

    Each round looks twice as far back along a chain as the one before, so a million links take 20 rounds.
    """
    db, links, before = table.target.db, table.scratch.keep(query), 0
    while (rejected := count(db, f"{links} WHERE rejected")) > before:
        further = table.scratch.keep(
            "SELECT near.id, far.cause, near.rejected OR far.rejected IS TRUE AS rejected "
            f"FROM {links} near LEFT JOIN {links} far ON far.id = near.cause"
        )
        db.execute(f"DROP TABLE {links}")
        links, before = further, rejected
    return f"SELECT id FROM {links} WHERE rejected"
