"""Narrow a stage to the rows that are news: the newest version of each key, less what is held already."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sql_source.core import duck, types
from sql_source.core.chunk import ORIGIN, POSITION, UNFIT
from sql_source.core.duck import literal, names, quote, same
from sql_source.core.errors import CheckFailed
from sql_source.core.info import count
from sql_source.core.schema import Column
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage


def has_unfit_key(stage: Stage, plan: Plan) -> str:
    if not (plan.key and stage.has(UNFIT)):
        return "false"
    return f"coalesce(list_has_any(json_keys({quote(UNFIT.name)}), {literal(plan.key)}), false)"


def newest_versions(stage: Stage, plan: Plan) -> list[str]:
    """Leave one row for each key, and return any warning."""
    key, unfit = names(plan.key), has_unfit_key(stage, plan)
    if not _repeated_keys(stage, plan):
        return []
    newest = [f"{quote(plan.cursor)} {'ASC' if plan.falling else 'DESC'} NULLS LAST"] if plan.cursor else []
    arrival = [f"{quote(POSITION.name)} DESC"] if stage.has(POSITION) else []
    top = f"rank() OVER (PARTITION BY {key}, {unfit} ORDER BY {', '.join(newest or ['1'])}) = 1"
    rivals = f"SELECT DISTINCT {names(c.name for c in stage.user_columns)} FROM {stage.name} WHERE NOT {unfit} QUALIFY {top}"
    tied = (
        0
        if plan.rereads and not newest
        else duck.count(stage.db, f"(SELECT 1 FROM ({rivals}) GROUP BY {key} HAVING count(*) > 1)")
    )
    first = (
        f"row_number() OVER (PARTITION BY {key}, {unfit} ORDER BY {', '.join(newest + arrival or ['1'])}) = 1"
    )
    stage.keep(f"FROM {stage.name} QUALIFY {first} OR {unfit}")
    tie = f"For {count(tied, 'key')}, no cursor tells which of several rows is the newest. The last one read is kept."
    return [tie] if tied else []


def _repeated_keys(stage: Stage, plan: Plan) -> int:
    """Count the keys with several rows. Fail if those are different rows of the source, and not versions."""
    key, is_known = names(plan.key), " AND ".join(f"{quote(name)} IS NOT NULL" for name in plan.key)
    if stage.has(ORIGIN):
        distinct = f"min({quote(ORIGIN.name)}) != max({quote(ORIGIN.name)})"
    else:
        distinct = ("true" if plan.is_mapped else is_known) if plan.key_is_enforced else "false"
    repeated = f"FROM {stage.name} WHERE NOT {has_unfit_key(stage, plan)} GROUP BY {key} HAVING count(*) > 1"
    query = f"SELECT count(*), count(*) FILTER (clash) FROM (SELECT {distinct} AS clash {repeated})"
    keys, clashes = stage.db.execute(query).fetchall()[0]
    if clashes:
        remedy = (
            "Make the maps keep distinct keys distinct" if plan.is_mapped else "Choose another primary_key"
        )
        raise CheckFailed(
            f"Different rows of the source share {count(clashes, 'value')} of the key ({', '.join(plan.key)}), "
            f"so a row would be lost. {remedy}."
        )
    return int(keys)


def keys_stay_distinct(stage: Stage, plan: Plan) -> None:
    if plan.key and plan.is_mapped and (plan.key_is_enforced or stage.has(ORIGIN)):
        _repeated_keys(stage, plan)


def drop_older(stage: Stage, plan: Plan, held: str) -> None:
    """Drop the rows whose key is held with a later cursor."""
    ours, theirs = (quote(side, plan.cursor or "") for side in "sh")
    is_later = (
        f"({theirs} {'<' if plan.falling else '>'} {ours} OR ({ours} IS NULL AND {theirs} IS NOT NULL))"
    )
    stage.keep(
        f"SELECT s.* FROM {stage.name} s ANTI JOIN {held} h ON {same(plan.key, 's', 'h')} AND {is_later}"
    )


def drop_equal(stage: Stage, held: str, columns: Sequence[Column]) -> None:
    """Drop the rows that equal a held one in these columns."""
    stage.keep(f"SELECT s.* FROM {stage.name} s ANTI JOIN {held} h ON {alike(columns, 's', 'h')}")


def drop_counted(stage: Stage, held: str, identity: Sequence[Column]) -> None:
    """Drop one row for each held row with the same identity, so that equal rows are counted, not collapsed."""
    stage.keep(surplus(stage.name, held, identity, stage.user_columns))


def surplus(rows: str, other: str, identity: Sequence[Column], columns: Sequence[Column]) -> str:
    """The query for a difference of multisets. Of rows with one identity, exact copies are taken away first."""
    listed, match = names(column.name for column in identity), same((c.name for c in identity), "s", "h")
    counts = f'(SELECT {listed}, count(*) AS "#held" FROM {other} GROUP BY ALL)'
    is_copy = (
        f"EXISTS (FROM {other} o WHERE {alike(columns, 's', 'o')})"
        if len(identity) < len(columns)
        else "true"
    )
    partition = ", ".join(quote("s", column.name) for column in identity)
    return (
        f"SELECT s.* FROM {rows} s ANTI JOIN {other} h ON {match} UNION ALL "
        f"SELECT s.* FROM {rows} s JOIN {counts} h ON {match} "
        f'QUALIFY row_number() OVER (PARTITION BY {partition} ORDER BY {is_copy} DESC) > h."#held"'
    )


def alike(columns: Iterable[Column], left: str, right: str) -> str:
    """A condition that two rows hold the very same values. To `=`, a month is 30 days and -0.0 is 0.0."""
    conditions = []
    for column in columns:
        forms = ["{}::VARCHAR"] if column.type == "INTERVAL" else ["{}"]
        forms += ["(signbit({0}) AND {0} = 0)"] if column.type in types.FLOATS else []
        for form in forms:
            conditions.append(
                " IS NOT DISTINCT FROM ".join(form.format(quote(side, column.name)) for side in (left, right))
            )
    return " AND ".join(conditions)
