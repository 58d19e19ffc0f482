"""Rows of one read that share a key: versions of one row, or different rows that must not be merged."""

from __future__ import annotations

from sql_source.core import duck
from sql_source.core.chunk import ORIGIN, POSITION
from sql_source.core.duck import names, quote
from sql_source.core.errors import CheckFailed
from sql_source.core.info import count
from sql_source.load import unfit
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage


def settle(stage: Stage, plan: Plan) -> list[str]:
    """In a merge, leave only the newest row of each key. Returns any warning."""
    could_clash = plan.is_mapped and (plan.key_is_enforced or stage.has(ORIGIN))
    is_needed = plan.key and stage.rows and (plan.merges or could_clash)
    if not (is_needed and _count_repeated_keys(stage, plan) and plan.merges):
        return []
    lacks_key = unfit.in_key(stage, plan)
    by_key = f"PARTITION BY {names(plan.key)}, {lacks_key}"
    newest = f"{quote(plan.cursor)} {'ASC' if plan.falling else 'DESC'} NULLS LAST" if plan.cursor else "1"
    # With a cursor that is gone or is text, the source sent the rows in its order.
    tied = 0 if plan.rereads and not plan.cursor else _count_ties(stage, plan, f"{by_key} ORDER BY {newest}")
    last_read = f", {quote(POSITION.name)} DESC" if stage.has(POSITION) else ""
    place = f"row_number() OVER ({by_key} ORDER BY {newest}{last_read})"
    stage.keep(f"(FROM {stage.name} QUALIFY {place} = 1 OR {lacks_key})")
    if not tied:
        return []
    return [f"For {count(tied, 'key')}, no cursor tells which row is the newest. The last one read is kept."]


def _count_repeated_keys(stage: Stage, plan: Plan) -> int:
    """Fails if the rows of such a key are different rows of the source, and not versions of one."""
    if stage.has(ORIGIN):
        is_clash = f"min({quote(ORIGIN.name)}) != max({quote(ORIGIN.name)})"
    elif plan.key_is_enforced and not plan.is_mapped:  # SQLite lets a key be NULL many times
        is_clash = " AND ".join(f"{quote(name)} IS NOT NULL" for name in plan.key)
    else:
        is_clash = duck.literal(plan.key_is_enforced)
    repeated = f"""
        SELECT {is_clash} AS is_clash FROM {stage.name} WHERE NOT {unfit.in_key(stage, plan)}
        GROUP BY {names(plan.key)} HAVING count(*) > 1
    """
    ((keys, clashes),) = duck.rows(stage.db, f"SELECT count(*), count(*) FILTER (is_clash) FROM ({repeated})")
    if clashes:
        remedy = (
            "Make the maps keep distinct keys distinct" if plan.is_mapped else "Choose another primary_key"
        )
        raise CheckFailed(
            f"Different rows of the source share {count(clashes, 'value')} of the key "
            f"({', '.join(plan.key)}), so a row would be lost. {remedy}."
        )
    return int(keys)


def _count_ties(stage: Stage, plan: Plan, newest_first: str) -> int:
    newest = f"""
        SELECT DISTINCT {names(column.name for column in stage.user_columns)} FROM {stage.name}
        WHERE NOT {unfit.in_key(stage, plan)} QUALIFY rank() OVER ({newest_first}) = 1
    """
    return duck.count(stage.db, f"(SELECT 1 FROM ({newest}) GROUP BY {names(plan.key)} HAVING count(*) > 1)")
