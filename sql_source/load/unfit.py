"""Values that no fitting type can hold. They load as NULL, and their text goes to `_sql_source_unfit`."""

from __future__ import annotations

from sql_source.core import duck
from sql_source.core.chunk import UNFIT
from sql_source.core.duck import literal, quote
from sql_source.load import sets
from sql_source.load.plan import Plan
from sql_source.load.quarantine import FAILED, UNFIT_KEY, Quarantine
from sql_source.load.stage import Stage

_NOTES = quote(UNFIT.name)


def in_key(stage: Stage, plan: Plan) -> str:
    """The condition that part of a staged row's key is unfit."""
    if not (plan.key and stage.has(UNFIT)):
        return "false"
    return f"coalesce(list_has_any(json_keys({_NOTES}), {literal(plan.key)}), false)"


def quarantine_keys(stage: Stage, plan: Plan, quarantine: Quarantine) -> list[str]:
    """Move out the rows that have no usable key. Returns the table that holds them, if there can be any."""
    if (condition := in_key(stage, plan)) == "false":
        return []
    reason = f"{literal([UNFIT_KEY])} AS {FAILED.name}"
    table, rows = stage.table(f"(SELECT *, {reason} FROM {stage.name} WHERE {condition})")
    stage.rows -= duck.scalar(stage.db, f"DELETE FROM {stage.name} WHERE {condition}")
    quarantine.add(table, rows)
    return [table]


def entries(plan: Plan, *tables: str) -> str:
    """A relation with the key, column and text of each unfit value in these tables."""
    pairs = ", ".join(f"{literal(name)}, {quote(name)}" for name in plan.key)
    key = f"json_object({pairs})" if pairs else "NULL::JSON"
    entry = f"unnest(map_entries({_NOTES}::JSON::MAP(VARCHAR, VARCHAR)))"
    found = (f"(SELECT {key} AS row_key, {entry} AS entry FROM {t} WHERE {_NOTES} NOTNULL)" for t in tables)
    return f"(SELECT row_key, entry.key AS column_name, entry.value AS value FROM {sets.together(*found)})"
