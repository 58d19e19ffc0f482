"""Follow a source's columns from one load to the next, and make room for them in the table."""

from __future__ import annotations

import datetime as dt
import functools
from dataclasses import dataclass, replace

from sql_source.core import duck, types
from sql_source.core.audit import Coverage
from sql_source.core.change_set import Mode
from sql_source.core.duck import quote
from sql_source.core.errors import CheckFailed, ConfigError
from sql_source.core.health import Event
from sql_source.core.schema import Column
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations.state import Shape
from sql_source.staging import quarantine
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.staging.stored_types import unreliable_columns
from sql_source.workspace import evolve

_LACKING = " The rows loaded before this run have NULL in it, until they change or the table is refreshed."
_STAYS = " It stays here, and is NULL in new rows."
_FROZEN_AS = {
    "new_table": "tables",
    "new_column": "columns",
    "column_left": "columns",
    "new_type": "data_type",
}


@dataclass(frozen=True)
class SchemaChange:
    columns: tuple[Column, ...]  # of the table after the load
    retired: list[str]  # those of them that have left the source
    load_columns: tuple[Column, ...]  # those of them that say which run wrote a row
    shape: Shape  # to remember
    events: list[Event]
    warnings: list[str]


def evolve_schema(staged: Staged, copy: Copy) -> SchemaChange:
    """Give the stage the types that the table will have. A change that would repeat rows is refused."""
    stage, plan, last = staged.upserts, staged.plan, _last_shape(staged, copy)
    _fill_in_types(staged, copy, last)
    read = {column.name: column.type for column in stage.user_columns}
    # A name that the source has stays the source's.
    taken = {name.lower() for name in staged.names.values()}
    load_columns = tuple(column for column in copy.load_columns if column.name not in taken)
    ours = [*(Column(name, TIMESTAMPTZ) for name in plan.validity), *load_columns]
    columns = _widen(staged, copy, last, ours)
    events = _changes(staged, copy, last, read)
    warnings = [_warning(event, staged, copy) for event in events]
    earlier = last if copy.kept_columns else Shape({}, [], [])
    if plan.mode is Mode.RESYNC:  # every row is now as today's maps give it
        earlier = replace(earlier, altered=[name for name in earlier.altered or () if name in plan.key])
    final = {column.name: column.type for column in columns}
    shape = Shape(
        read,
        [name for name in read if not copy.kept_columns or _is_steady(last, name, read[name], final[name])],
        sorted({*staged.source_columns, *earlier.from_source}),
        sorted({*staged.altered, *(earlier.altered or ())}) if plan.is_mapped else None,
        [column.name for column in stage.user_columns if column.is_padded],
    )
    if copy.kept_columns and stage.rows and plan.matches_rows:
        _refuse_other_identity(staged, copy, last, shape)
    present = {*staged.source_columns, *plan.validity, *read, *(column.name for column in load_columns)}
    retired = [name for name in final if name not in present]
    return SchemaChange(columns, retired, load_columns, shape, events, warnings)


def _last_shape(staged: Staged, copy: Copy) -> Shape:
    """The shape of the last load. For a table that somebody else made, that of the table."""
    if copy.schema and copy.state.shape:
        return copy.state.shape
    columns = copy.schema.columns if copy.schema else ()
    ours = {*staged.plan.validity, *{column.name for column in copy.load_columns} - {*staged.names.values()}}
    own = {column.name: column.type for column in columns if column.name not in ours}
    if not copy.state.adoption:
        return Shape(own, list(own), list(own))
    unreliable = unreliable_columns(staged, copy)
    made = {column.name for column in staged.upserts.columns} - set(staged.source_columns)
    return Shape(
        own,
        steady=[name for name in own if name not in unreliable],
        from_source=[name for name in own if name not in made],
        altered=list(staged.altered) if staged.plan.is_mapped else None,  # dlt ran the same maps
    )


def _fill_in_types(staged: Staged, copy: Copy, last: Shape) -> None:
    """A map may set a column on only some rows. Where these rows give it no type, it gets the table's."""
    stage = staged.upserts
    stored = {column.name: column.type for column in copy.schema.columns} if copy.schema else {}
    guessed = [column for column in stage.columns if column.name in stage.guessed & stored.keys()]
    stage.retype(replace(column, type=stored[column.name]) for column in guessed)
    if staged.plan.is_mapped:
        made = [c for c in copy.kept_columns if c.name in last.columns and c.name not in last.from_source]
        stage.retype(column for column in made if not stage.has(column))


def _widen(staged: Staged, copy: Copy, last: Shape, ours: list[Column]) -> tuple[Column, ...]:
    """Columns that hold both the table's rows and the stage's, and `ours`. The stage gets their types."""
    stage, before = staged.upserts, copy.kept_columns
    stored = functools.partial(copy.store.relation, copy.name)
    # Where types are inferred from values, a column that has only been NULL so far has none of its own.
    arriving = {
        c.name: c
        for c in stage.columns
        if staged.plan.is_mapped
        or (copy.state.is_ours and not c.source_type and last.columns.get(c.name) != c.type)
    }
    other = [c.name for c in before if c.name in arriving and arriving[c.name].type != c.type]
    empty = [name for name in other if not _has_values(stage.db, copy, name)]
    before = tuple(arriving[column.name] if column.name in empty else column for column in before)
    columns = evolve.union(stage.db, before, stored, stage.user_columns, stage.name)
    present = {column.name for column in stage.columns}
    stage.retype(column for column in columns if column.name in present)
    return (*columns, *(each for each in ours if each.name not in {column.name for column in columns}))


def _has_values(db: duck.Connection, copy: Copy, column: str) -> bool:
    """Whether any row has a value in this column. Those in quarantine are read in the table's types."""
    tables = (copy.store.tables().get(name.lower()) for name in (copy.name, copy.name + quarantine.SUFFIX))
    places = (copy.store.projection(each.name, [column]) for each in tables if each and column in each.names)
    return any(duck.count(db, f"(FROM {rows} WHERE {quote(column)} NOTNULL LIMIT 1)") for rows in places)


def _changes(staged: Staged, copy: Copy, last: Shape, read: dict[str, str]) -> list[Event]:
    """Each change to the table's columns. One of a frozen kind fails the load instead."""
    now = dt.datetime.now(dt.timezone.utc)
    if not copy.schema:
        changes = [Event("new_table", now)]
    elif staged.plan.is_mapped:  # the types that a map gives vary with its values, so compare the table's
        stored = {c.name: c.type for c in copy.schema.columns if c.name in last.columns}
        changes = _differences(stored, {c.name: c.type for c in staged.upserts.user_columns}, now)
    else:
        changes = _differences(last.columns, read, now)
    if refused := " ".join(str(each) for each in changes if _FROZEN_AS[each.kind] in staged.plan.frozen):
        raise CheckFailed(f"The schema is frozen. {refused} To accept it, run with schema_contract='evolve'.")
    return changes if copy.schema else []


def _differences(old: dict[str, str], new: dict[str, str], now: dt.datetime) -> list[Event]:
    retyped = [name for name in new if old.get(name, new[name]) != new[name]]
    return [
        *(Event("new_column", now, column=name) for name in new if name not in old),
        *(Event("column_left", now, column=name) for name in old if name not in new),
        *(Event("new_type", now, column=name, old_type=old[name], new_type=new[name]) for name in retyped),
    ]


def _warning(change: Event, staged: Staged, copy: Copy) -> str:
    """The change, and what it means for the rows that the table keeps."""
    is_mended = staged.plan.merges and (staged.plan.mode.is_whole or staged.audit.coverage is Coverage.ROWS)
    effects = {"new_column": "" if is_mended else _LACKING, "column_left": _STAYS}
    return f"{change}{effects.get(change.kind, '') if copy.kept_columns else ''}"


def _is_steady(last: Shape, name: str, read_as: str, stored_as: str) -> bool:
    """Whether a loaded row has in this column what the source would give for it today."""
    if name not in last.steady:
        return False
    old = last.columns[name]
    are_exact = all(types.digits(each) for each in (old, read_as))
    return old == read_as or (stored_as != "VARCHAR" and (are_exact or old in types.INTEGERS))


def _refuse_other_identity(staged: Staged, copy: Copy, last: Shape, shape: Shape) -> None:
    """Refuse a key or maps under which loaded rows would not be recognised."""
    plan, stored = staged.plan, {column.name.lower() for column in copy.kept_columns}

    def some_rows_lack(name: str) -> bool:
        rows = copy.store.relation(copy.name)
        lacking = f"{rows} WHERE {quote(name)} ISNULL" if name.lower() in stored else rows
        return bool(duck.count(staged.upserts.db, lacking))

    problems = [
        f"lack the key {name}" for name in plan.key if name not in last.steady and some_rows_lack(name)
    ]
    if (last.altered is None) == plan.is_mapped:  # maps have come or gone
        changed = set(plan.key or shape.steady).intersection(last.altered or staged.altered)
        problems += [f"hold {name} as it was with other maps" for name in sorted(changed)]
    if problems:
        raise ConfigError(
            f"The rows loaded so far {problems[0]}, so they would be loaded a second time. "
            "Load the table again with refresh='drop_data'."
        )
