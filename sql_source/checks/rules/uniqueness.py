"""Find the values that occur more than once.

Grouping a large table by a unique column is slow, so two cheaper proofs that nothing clashes are tried first.
"""

from __future__ import annotations

from collections.abc import Sequence

from sql_source.checks.rules.cascades import cascading_clashes
from sql_source.checks.rules.table import Skip, Table
from sql_source.core.duck import stream

_WORTH_A_PROOF = 50_000  # rows
_HASHES_AT_ONCE = 4_000_000  # 32 MB
_MOST_PASSES = 16  # beyond this, grouping is quicker


def is_unique(table: Table, columns: Sequence[str], skip: Skip) -> str:
    """SQL that is true for a row whose values in these columns no other row has. NULL equals NULL."""
    values = [table[column].identity for column in columns]
    parts = ", ".join(f"k{i}" for i in range(len(values)))
    keys = f"(SELECT {', '.join(values)} FROM {table.sql} WHERE {table.present(columns, skip)}) keys({parts})"
    (rows,) = table.measure("count(*)")
    if rows > _WORTH_A_PROOF and (_ascend(table, keys, parts) or _hashes_differ(table, keys, parts, rows)):
        return "true"
    clashes = table.scratch.keep(f"SELECT {parts} FROM {keys} GROUP BY ALL HAVING count(*) > 1")
    if not table.fetch(f"FROM {clashes} LIMIT 1"):
        return "true"
    if len(values) == 1 and skip != "never":
        value, repeated = values[0], f"FROM {clashes}"
    else:  # inside a list, a missing part compares equal to another
        fields = ", ".join(f"k{i} := {sql}" for i, sql in enumerate(values))
        value, repeated = f"[struct_pack({fields})]", f"SELECT [struct_pack({parts})] FROM {clashes}"
    tested = f"{table.condition} AND {table.present(columns, skip)}"
    if cascade := cascading_clashes(table, value, tested, f"{value} IN ({repeated})"):
        repeated += f" UNION ALL FROM {cascade}"
    return f"{value} NOT IN ({repeated})"


def _ascend(table: Table, keys: str, parts: str) -> bool:
    """Whether each key is above the one before it, as when a table was read in the order of its key."""
    steps = f"SELECT row({parts}) AS key, lag(row({parts})) OVER () AS previous FROM {keys}"
    unsure = "(key > previous) IS NOT TRUE AND previous IS DISTINCT FROM NULL"
    return not table.fetch(f"SELECT 1 FROM ({steps}) WHERE {unsure} LIMIT 1")


def _hashes_differ(table: Table, keys: str, parts: str, rows: int) -> bool:
    """Sort the keys' hashes, a share of them at a time so that memory stays flat."""
    import numpy as np

    passes = -(-rows // _HASHES_AT_ONCE)
    if passes > _MOST_PASSES:
        return False
    hashes = np.empty(int(rows / passes * 1.05), np.uint64)
    for share in range(passes):
        filled = 0
        query = f"FROM (SELECT hash({parts}) AS h FROM {keys}) WHERE {passes} = 1 OR h % {passes} = {share}"
        for batch in stream(table.target.db, query):
            if filled + len(batch) <= len(hashes):
                hashes[filled : filled + len(batch)] = np.frombuffer(
                    batch[0].buffers()[1], np.uint64, len(batch)
                )
            filled += len(batch)
        taken = hashes[:filled]
        taken.sort()
        if filled > len(hashes) or (taken[1:] == taken[:-1]).any():
            return False
    return True
