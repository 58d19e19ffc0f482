"""Find the values that occur more than once."""

from __future__ import annotations

from collections.abc import Sequence

from sql_source.checks.rules import Skip
from sql_source.checks.table import Table


def is_unique(table: Table, columns: Sequence[str], skip: Skip) -> str:
    """SQL that is true for a row whose values in these columns no other row has. NULL equals NULL."""
    values = [str(table[column]) for column in columns]
    present = (" AND " if skip == "any" else " OR ").join(f"{value} IS NOT NULL" for value in values)
    rows = table.sql if skip == "never" else f"{table.sql} WHERE {present}"
    # Inside a list, a missing part compares equal to another.
    key = values[0] if len(values) == 1 and skip != "never" else f"[row({', '.join(values)})]"
    parts = [f"k{i}" for i in range(len(values))]
    named = ", ".join(f"{value} AS {part}" for value, part in zip(values, parts, strict=True))
    clashes = table.scratch.keep(
        f"SELECT * FROM (SELECT {named} FROM {rows}) GROUP BY ALL HAVING count(*) > 1"
    )
    if not table.fetch(f"FROM {clashes} LIMIT 1"):
        return "true"
    clash = parts[0] if key == values[0] else f"[row({', '.join(parts)})]"
    return f"{key} NOT IN (SELECT {clash} FROM {clashes})"
