"""Warn, with no configuration, when a load looks unlike the ones before it."""

from __future__ import annotations

from statistics import median
from typing import Any

from sql_source.checks.subject import Subject
from sql_source.core.duck import quote

_RUNS = 5  # how many loads are remembered
_TINY = 1000  # in fewer rows, shares swing too much to mean anything
_NULL_JUMP = 0.25


def compare_with_history(subject: Subject, rows: int, history: dict[str, Any]) -> list[str]:
    """The warnings for a load of `rows` rows, which is then noted in `history`."""
    warnings = _row_count(subject, rows, history) if rows else []
    if rows >= _TINY:
        warnings += _null_shares(subject, rows, history)
    return warnings


def _row_count(subject: Subject, rows: int, history: dict[str, Any]) -> list[str]:
    kind = "full" if subject.held is None else "increments"
    earlier = history.get(kind, [])
    history[kind] = [*earlier, rows][-_RUNS:]
    usual = median(earlier) if earlier else rows
    if kind == "full":
        unusual = max(rows, usual) >= 100 and not usual / 2 <= rows <= usual * 2
    else:  # increments vary by nature, and a quiet hour is no news
        unusual = len(earlier) >= 3 and rows >= _TINY and rows > 10 * max(earlier)
    return (
        [f"The row count is unusual: {rows:,} in this load, and about {usual:,.0f} before."]
        if unusual
        else []
    )


def _null_shares(subject: Subject, rows: int, history: dict[str, Any]) -> list[str]:
    columns = subject.schema.names
    counts = ", ".join(f"count({quote(name)})" for name in columns)
    present = subject.db.execute(f"SELECT {counts} FROM {subject.new}").fetchall()[0]
    shares = {name: 1 - count / rows for name, count in zip(columns, present, strict=True)}
    usual = history.get("null_shares", {})
    # A running mean follows a lasting change within a few loads.
    history["null_shares"] = {
        name: round((share + usual.get(name, share)) / 2, 3) for name, share in shares.items()
    }
    return [
        f"The null share of {name} is unusual: {share:.0%} in this load, and about {usual[name]:.0%} before."
        for name, share in shares.items()
        if abs(share - usual.get(name, share)) > _NULL_JUMP
    ]
