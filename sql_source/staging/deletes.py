"""Find the rows that have left the source, and decide what becomes of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sql_source.core import duck, naming
from sql_source.core.audit import MASS_DELETE_ROWS, Coverage, ProblemKind
from sql_source.core.change_set import Mode
from sql_source.core.chunk import LOAD_ID
from sql_source.core.duck import literal, quote
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations.store import RowSet, Store, Write
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.staging.quarantine import Quarantine
from sql_source.staging.safeguards import Safeguards
from sql_source.workspace import evolve, sets
from sql_source.workspace.stage import Stage

ARCHIVE_SUFFIX = "__deleted"
DELETED_AT = Column("_deleted_at", TIMESTAMPTZ)


@dataclass(frozen=True)
class Departures:
    """The table's rows that the source no longer has."""

    rows: RowSet | None = None  # their keys; or with no key, the rows themselves
    count: int = 0
    are_deleted: bool = False
    are_archived: bool = False
    hold: ProblemKind | None = None  # why they stay against `on_delete`


def find_departures(
    staged: Staged, copy: Copy, quarantine: Quarantine, safeguards: Safeguards, respelled: str | None
) -> Departures:
    """If they are to be deleted, their entries in the quarantine go too. `respelled` keys have not left."""
    stage, plan, columns = staged.upserts, staged.plan, staged.upserts.user_columns
    identity = [column for column in columns if column.name in plan.key] or list(columns)
    names = [column.name for column in identity]

    def in_staged_types(keys: Stage) -> str:
        return evolve.reshaped(keys.name, keys.columns, identity)

    present = gone = None
    if plan.deletes_absent_rows or (staged.audit.coverage is Coverage.ROWS and plan.key):
        present = in_staged_types(staged.listing) if staged.listing else stage.name
        if plan.key:
            present = sets.together(
                *(sets.only(rows, names) for rows in dict.fromkeys([present, stage.name]))
            )
            left = sets.without(copy.rows(columns, plan.validity, read=names), present, names)
        else:
            left = sets.surplus(copy.rows(columns, plan.validity), present, columns, columns)
    elif staged.deletes and plan.key:
        gone = sets.without(in_staged_types(staged.deletes), stage.name, names)
        left = sets.among(copy.rows(columns, plan.validity, RowSet(gone, names)), gone, names)
    else:
        return Departures()

    table, count = stage.table(sets.only(sets.without(left, respelled, names) if respelled else left, names))
    found = Departures(RowSet(table, names) if count else None, count)
    if safeguards.on_delete == "keep" and not safeguards.delete_hold:
        return found
    # An scd2 table keeps its own history.
    is_archived = safeguards.on_delete == "archive" and plan.disposition != "scd2"
    if count and (hold := safeguards.delete_hold or _hold(staged, copy, count, is_archived)):
        return replace(found, hold=hold)
    if not safeguards.delete_hold:
        if present:
            quarantine.keep_only(present)
        elif gone:
            quarantine.clear_keys(gone)
    return replace(found, are_deleted=bool(count), are_archived=is_archived and bool(count))


def archive_write(
    stage: Stage, copy: Copy, rows: str, columns: tuple[Column, ...], load_id: str, now: str
) -> Write:
    """Add rows to `<table>__deleted`. Give them in the table's columns, with `now` as SQL."""
    name, taken = copy.name + ARCHIVE_SUFFIX, {c.name.lower() for c in (*columns, DELETED_AT, LOAD_ID)}
    # A column of the table that has one of our two names gets another here.
    own = [
        replace(c, name=naming.unused(c.name, taken))
        if c.name.lower() in (DELETED_AT.name, LOAD_ID.name)
        else c
        for c in columns
    ]
    selected = [f"{quote(old.name)} AS {quote(new.name)}" for old, new in zip(columns, own, strict=True)]
    stamps = f"{now} AS {DELETED_AT.name}, {literal(load_id)} AS {LOAD_ID.name}"
    table, _ = stage.table(f"(SELECT {', '.join(selected)}, {stamps} FROM {rows})")
    arriving, existing = (*own, DELETED_AT, LOAD_ID), copy.store.tables().get(name.lower())
    before = existing.columns if existing else ()
    after = evolve.union(stage.db, before, lambda: copy.store.relation(name), arriving, table)
    wanted = [column for column in after if column.name in {each.name for each in arriving}]
    insert = RowSet(evolve.reshaped(table, arriving, wanted), [column.name for column in wanted])
    return Write(TableSchema(name, after), insert)


def archive_of(store: Store, table: str) -> TableSchema | None:
    found = store.tables().get(table.lower() + ARCHIVE_SUFFIX)
    return found if found and _is_archive(found) else None


def _is_archive(table: TableSchema) -> bool:
    """Whether a table with an archive's name is one, and not a table of the user's."""
    return {DELETED_AT.name, LOAD_ID.name} <= {name.lower() for name in table.names}


def is_mass_delete(staged: Staged, copy: Copy, count: int) -> bool:
    """Whether so many rows are more than an audit may delete unasked."""
    is_unattended = staged.plan.mode is Mode.INCREMENT and staged.audit.coverage is not Coverage.NONE
    if staged.audit.was_truncated or not (is_unattended and count > MASS_DELETE_ROWS):
        return False
    if copy.state.problem(ProblemKind.MASS_DELETE):  # they wait for a repair, however the table grows
        return True
    keys = copy.rows(staged.upserts.user_columns, staged.plan.validity, read=staged.plan.key)
    return 2 * count > duck.count(staged.upserts.db, keys)


def _hold(staged: Staged, copy: Copy, count: int, is_archived: bool) -> ProblemKind | None:
    if is_archived and not _can_archive(copy):
        return ProblemKind.NO_ARCHIVE
    is_slice_of_loss = staged.audit.hold is ProblemKind.MASS_DELETE
    return ProblemKind.MASS_DELETE if is_slice_of_loss or is_mass_delete(staged, copy, count) else None


def _can_archive(copy: Copy) -> bool:
    name = copy.name + ARCHIVE_SUFFIX
    try:
        copy.store.admit([name])
    except ConfigError:
        return False
    existing = copy.store.tables().get(name.lower())
    return existing is None or _is_archive(existing)
