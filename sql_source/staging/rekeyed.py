"""Rows that come back under another key, and so would be in the table twice."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.audit import Coverage
from sql_source.core.change_set import KeyLookUp
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.core.types import INTEGERS
from sql_source.destinations.state import Shape
from sql_source.sources.sql.collations import identities
from sql_source.staging.ingest import Staged
from sql_source.staging.quarantine import Quarantine
from sql_source.workspace import sets

_FEWEST_COPIES = 3


def refuse_other_mask(
    staged: Staged, shape: Shape, existing: Callable[..., str], quarantine: Quarantine
) -> None:
    """Fail if no row that was read again is known, though some differ only in what the maps changed."""
    stage, plan = staged.upserts, staged.plan
    if not (plan.is_mapped and stage.rows and plan.matches_rows):
        return
    identity = list(plan.key or shape.steady)
    untouched = set(staged.source_columns) - set(shape.altered or ())
    plain = [name for name in shape.steady if name in untouched]
    masked = [name for name in identity if name not in plain]
    # With its cursor masked too, a new row could look like an old one.
    if not (masked and plain) or (
        plan.mode.overlaps and not (plan.cursor or staged.audit.coverage is Coverage.ROWS)
    ):
        return

    def has_copies(columns: list[str], least: int = 1) -> bool:
        places = existing([name for name in plan.key_and_cursor if name in columns]), quarantine.entries()
        known = sets.together(*(sets.only(rows, columns) for rows in places if rows))
        copies = sets.among(known, stage.name, columns)
        return duck.count(stage.db, f"(SELECT DISTINCT * FROM {copies} LIMIT {least})") == least

    if has_copies(identity):
        return
    # With no cursor, a batch of new rows may look like old ones, unless the plain columns tell those apart.
    least = 1 if plan.cursor else max(_FEWEST_COPIES, duck.count(stage.db, existing(read=plan.key)) // 2 + 1)
    if has_copies(plain, least):
        raise ConfigError(
            f"The maps now give another {masked[0]} for rows that are loaded, which would load them twice. "
            "Make the maps answer as before, salt included, or start again with refresh='drop_data'."
        )


def retyped_keys(
    staged: Staged, last: Shape, shape: Shape, existing: Callable[..., str], quarantine: Quarantine
) -> str | None:
    """Loaded keys that the source spells otherwise since their type changed, as from char(32) to uuid.

    Only a database converts its old rows. Where a type is inferred, 501 and '00501' are two rows' keys.
    """
    stage, key = staged.upserts, staged.plan.key
    declared = {column.name for column in stage.columns if column.source_type}

    def value(side: str, name: str) -> str:
        spelled, types = quote(side, name), {last.columns.get(name, "VARCHAR"), shape.columns[name]}
        has_one_spelling = last.columns.get(name) in INTEGERS
        if len(types) > 1 and "VARCHAR" in types and name in declared and not has_one_spelling:
            return f"TRY_CAST({spelled} AS {min(types - {'VARCHAR'})})"
        is_padded = "VARCHAR" in types and name in {*last.padded, *shape.padded}
        return f"rtrim({spelled}, ' ')" if is_padded else spelled

    is_retyped = any(
        last.columns.get(name) != shape.columns[name] or (name in last.padded) != (name in shape.padded)
        for name in key
    )
    if not (is_retyped and stage.rows):
        return None
    is_alike = " AND ".join(f"{value('old', name)} = {value('new', name)}" for name in key)

    def respelled(rows: str) -> str:
        absent = sets.without(sets.only(rows, key), stage.name, key)
        return stage.table(
            f"(SELECT DISTINCT old.* FROM {absent} old SEMI JOIN {stage.name} new ON {is_alike})"
        )[0]

    if entries := quarantine.entries():
        quarantine.clear_keys(respelled(entries))
    return respelled(existing(read=key))


def old_spellings(
    staged: Staged, shape: Shape, existing: Callable[..., str], quarantine: Quarantine, look_up: KeyLookUp
) -> str | None:
    """The loaded key `bob`, if `Bob` has arrived and the source has only that one. It leaves quarantine."""
    key = staged.plan.key
    if {*key} & {*(shape.altered or ())}:  # the source never had a key that a map has changed
        return None
    if (entries := quarantine.entries()) and (old := _respelled(staged, entries, look_up)):
        quarantine.clear_keys(old)
    return _respelled(staged, existing(read=key), look_up)


def _respelled(staged: Staged, rows: str, look_up: KeyLookUp) -> str | None:
    stage, key = staged.upserts, staged.plan.key
    columns = {column.name: column for column in stage.columns}

    def folded(side: str, name: str) -> str:
        is_text = columns[name].type == "VARCHAR"
        return f"rtrim(lower(strip_accents({quote(side, name)})))" if is_text else quote(side, name)

    def keys(side: str) -> str:
        return ", ".join(quote(side, name) for name in key)

    is_alike = " AND ".join(f"{folded('old', name)} = {folded('new', name)}" for name in key)
    pairs = duck.to_arrow(
        stage.db,
        f"""SELECT {keys("old")}, {keys("new")} FROM {rows} old JOIN {stage.name} new
        ON {is_alike} WHERE NOT ({duck.same(key, "old", "new")})""",
    )
    if not len(pairs):
        return None
    old, new = (pa.table(part, key) for part in (pairs.columns[: len(key)], pairs.columns[len(key) :]))
    respelled = set(look_up(old, new))
    gone = old.filter([each in respelled for each in identities(old)])
    with duck.registered(stage.db, gone) as lent:
        return stage.table(f"(SELECT DISTINCT * FROM {duck.typed(lent, [columns[name] for name in key])})")[0]
