"""Rows that come back under another key, and so would be in the table twice."""

from __future__ import annotations

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.extract.spelling import identities
from sql_source.flow.feeds.feed import KeyLookUp
from sql_source.load import sets
from sql_source.load.change import Change

_FEWEST_COPIES = 3


def refuse_other_mask(change: Change) -> None:
    """Before sifting. Fails if no row that was read again is known, though some differ only by the maps."""
    stage, plan, shape = change.stage, change.plan, change.shape
    if not (plan.is_mapped and stage.rows and (plan.merges or plan.rereads)) or change.replaces:
        return
    identity = list(plan.key or shape.steady)
    untouched = set(plan.source_columns) - set(shape.altered or ())
    plain = [name for name in shape.steady if name in untouched]
    masked = [name for name in identity if name not in plain]
    # With its cursor masked too, a new row could look like an old one.
    if not (masked and plain) or (plan.rereads and not plan.cursor):
        return

    def has_copies(columns: list[str], least: int = 1) -> bool:
        held = change.current([name for name in plan.key_and_cursor if name in columns])
        places = filter(None, (held, change.quarantine.entries()))
        copies = sets.among(
            sets.together(*(sets.only(rows, columns) for rows in places)), stage.name, columns
        )
        return duck.count(stage.db, f"(SELECT DISTINCT * FROM {copies} LIMIT {least})") == least

    if has_copies(identity):
        return
    # With no cursor, a batch of new rows may look like old ones, unless the plain columns tell those apart.
    least = (
        1
        if plan.cursor
        else max(_FEWEST_COPIES, duck.count(stage.db, change.current(read=plan.key)) // 2 + 1)
    )
    if has_copies(plain, least):
        raise ConfigError(
            f"The maps now give another {masked[0]} for rows that are loaded, which would load them twice. "
            "Make the maps answer as before, salt included, or start again with refresh='drop_data'."
        )


def drop_old_spellings(change: Change, look_up: KeyLookUp) -> None:
    """After sifting. Take a held `bob` out if `Bob` has arrived, and the source has only that one."""
    key = change.plan.key
    is_masked = {*key} & {*(change.shape.altered or ())}  # in any run: the source never had such a held key
    if not change.stage.rows or change.replaces or change.rows_removed or is_masked:
        return
    if old := _old_spellings(change, change.current(read=key), look_up):
        change.remove(old)
    if (entries := change.quarantine.entries()) and (old := _old_spellings(change, entries, look_up)):
        change.quarantine.clear(sets.among(entries, old, key))


def _old_spellings(change: Change, held: str, look_up: KeyLookUp) -> str | None:
    stage, key = change.stage, change.plan.key
    texts = {column.name for column in stage.columns if column.type == "VARCHAR"}

    def folded(side: str, name: str) -> str:
        return f"rtrim(lower(strip_accents({quote(side, name)})))" if name in texts else quote(side, name)

    def keys(side: str) -> str:
        return ", ".join(quote(side, name) for name in key)

    is_alike = " AND ".join(f"{folded('old', name)} = {folded('new', name)}" for name in key)
    pairs = duck.to_arrow(
        stage.db,
        f"""SELECT {keys("old")}, {keys("new")} FROM {held} old JOIN {stage.name} new
        ON {is_alike} WHERE NOT ({duck.same(key, "old", "new")})""",
    )
    if not len(pairs):
        return None
    old, new = (pa.table(part, key) for part in (pairs.columns[: len(key)], pairs.columns[len(key) :]))
    respelled = set(look_up(old, new))
    gone = old.filter([each in respelled for each in identities(old)])
    with duck.registered(stage.db, gone) as rows:
        typed = duck.typed(rows, [change.schema.column(name) for name in key])
        return stage.table(f"(SELECT DISTINCT * FROM {typed})")[0]
