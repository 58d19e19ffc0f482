"""Warn, with no configuration, when a load looks unlike the ones before it."""

from __future__ import annotations

from statistics import median

from sql_source.checks.target import Target
from sql_source.checks.validation.memory import LoadHistory
from sql_source.core.duck import quote

_RUNS = 5  # how many loads are remembered
_TINY = 1000  # in fewer rows, shares swing too much to mean anything
_NULL_JUMP = 0.25


def compare_with_history(target: Target, rows: int, history: LoadHistory) -> list[str]:
    """The warnings for a load of `rows` rows, which is then noted in `history`."""
    warnings = _row_count(target, rows, history) if rows else []
    if rows >= _TINY:
        warnings += _null_shares(target, rows, history)
    return warnings


def _row_count(target: Target, rows: int, history: LoadHistory) -> list[str]:
    is_full = target.existing is None
    counts = history.full_loads if is_full else history.increments
    earlier = list(counts)
    counts[:] = [*earlier, rows][-_RUNS:]
    usual = median(earlier) if earlier else rows
    if is_full:
        unusual = max(rows, usual) >= 100 and not usual / 2 <= rows <= usual * 2
    else:  # increments vary by nature, so only a very large one is unusual
        unusual = len(earlier) >= 3 and rows >= _TINY and rows > 10 * max(earlier)
    return (
        [f"The row count is unusual: {rows:,} in this load, and about {usual:,.0f} before."]
        if unusual
        else []
    )


def _null_shares(target: Target, rows: int, history: LoadHistory) -> list[str]:
    columns = target.schema.names
    counts = ", ".join(f"count({quote(name)})" for name in columns)
    present = target.db.execute(f"SELECT {counts} FROM {target.new.sql}").fetchall()[0]
    shares = {name: 1 - count / rows for name, count in zip(columns, present, strict=True)}
    usual = history.null_shares
    # A running mean follows a lasting change within a few loads.
    history.null_shares = {
        name: round((share + usual.get(name, share)) / 2, 3) for name, share in shares.items()
    }
    return [
        f"The null share of {name} is unusual: {share:.0%} in this load, and about {usual[name]:.0%} before."
        for name, share in shares.items()
        if abs(share - usual.get(name, share)) > _NULL_JUMP
    ]
