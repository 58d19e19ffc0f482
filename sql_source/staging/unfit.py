"""Values that no fitting type can hold. They load as NULL, and each has an entry in `_sql_source_unfit`.

An entry is open until a read shows that the source no longer has its value. The open ones are a problem.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping, Sequence

from sql_source.core import duck
from sql_source.core.audit import Problem, ProblemKind
from sql_source.core.change_set import Mode
from sql_source.core.chunk import FAILED, UNFIT
from sql_source.core.duck import literal, names, quote, same
from sql_source.destinations import journal
from sql_source.destinations.state import TableState
from sql_source.destinations.store import RowSet, Store, Write
from sql_source.staging import quarantine, versions
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.staging.quarantine import UNFIT_KEY, Quarantine
from sql_source.workspace import evolve, sets
from sql_source.workspace.stage import Stage

_NOTES = quote(UNFIT.name)
_VALUE = ("row_key", "column_name", "value")  # what tells one entry of a table from another
_NUMBER = "#entry"


class UnfitValues:
    """One load's change to its table's entries. Call the methods in the order in which they stand."""

    def __init__(self, staged: Staged, copy: Copy, *, is_newly_masked: bool) -> None:
        self.count = 0  # that no earlier run has recorded
        self.rows_read = 0  # that have an unfit value, whether or not an earlier run has recorded it
        self.problem = None if copy.is_replaced else copy.state.problem(ProblemKind.UNFIT_VALUES)
        self._staged, self._stage, self._plan, self._copy = staged, staged.upserts, staged.plan, copy
        self._is_newly_masked, plan = is_newly_masked, staged.plan
        self._key = plan.key or plan.merge_key
        # Otherwise a read may bring some of a key's rows, and say nothing of the others.
        self._reads_whole_keys = bool(plan.merges or plan.merge_key or (plan.key and plan.has_unique_key))
        may_end = self._stage.rows or staged.deletes or staged.has_every_row
        may_change = (self.problem and may_end) or is_newly_masked or not copy.state.counts_unfit
        self.is_needed = plan.mode is not Mode.REPLAY and bool(
            self._stage.has(UNFIT) or (may_change and not copy.is_replaced)
        )
        self._read = self._keys_read = self._added = self._stored = self._ended = ""  # tables

    def note_rows_read(self) -> None:
        """Call it before any row is dropped as known: one with another unfit text looks unchanged."""
        stage = self._stage
        if stage.has(UNFIT):
            self.rows_read = duck.count(stage.db, f"{stage.name} WHERE {_NOTES} NOTNULL")
        if self.is_needed:
            self._read = stage.table(self._values_in(stage))[0]
        if self.is_needed and self._key and not self._copy.is_replaced:
            self._keys_read = stage.table(sets.only(stage.name, self._key))[0]

    def reject_unfit_keys(self, waiting: Quarantine) -> None:
        stage = self._stage
        if not (stage.has(UNFIT) and self._plan.key):
            return
        lacks_key, reason = versions.lacks_key(stage, self._plan), f"{literal([UNFIT_KEY])} AS {FAILED.name}"
        keyless, rows = stage.table(f"(SELECT *, {reason} FROM {stage.name} WHERE {lacks_key})")
        stage.rows -= duck.scalar(stage.db, f"DELETE FROM {stage.name} WHERE {lacks_key}")
        waiting.add(keyless, rows)
        self._added = self._values_in(stage, keyless)

    def settle(self, deleted: RowSet | None, *, is_held: bool) -> None:
        """Find the entries to add and to end, once the stage has only the rows to write.

        If the load `is_held` back, a row that it lacks may be in the source all the same.
        """
        if not self.is_needed:
            return
        stage, copy, staged = self._stage, self._copy, self._staged
        is_whole = staged.has_every_row and not is_held
        self._stored = stage.table(self._stored_entries())[0]
        was_open = _open(self._stored, copy.pipeline)
        still_open = was_open
        if not (copy.state.counts_unfit or copy.is_replaced):
            still_open = _still_null(stage.db, copy.store, copy.name, copy.state, was_open)
        if is_whole or self._reads_whole_keys or copy.is_replaced:
            added = _surplus(self._read, still_open, _VALUE)
        else:
            added = sets.together(self._values_in(stage), *filter(None, [self._added]))
        self._added, self.count = stage.table(sets.only(added, _VALUE))
        gone = [_row_keys(deleted.relation, self._key)] if deleted and self._plan.key else []
        gone += [self._row_keys(staged.deletes)] if staged.deletes and self._key and not is_held else []
        if outdated := self._outdated(still_open, gone, is_whole):
            still_open = sets.without(still_open, outdated, [_NUMBER])
        still_open = stage.table(still_open)[0]
        ended, count = stage.table(sets.without(was_open, still_open, [_NUMBER]))
        self._ended = ended if count else ""
        new = f"(SELECT NULL::VARCHAR AS load_id, column_name FROM {self._added})"
        self.problem = _problem(
            stage.db, sets.together(sets.only(still_open, ["load_id", "column_name"]), new)
        )

    def writes(self, load_id: str, now: dt.datetime) -> list[Write]:
        table, copy, writes = journal.UNFIT, self._copy, []
        if self._stored and (self._ended or self._is_newly_masked):
            # A delete takes all the entries of a key, so they all go back in.
            rows = self._stored
            if self._ended:
                has_ended = f"{quote(_NUMBER)} IN (SELECT {quote(_NUMBER)} FROM {self._ended})"
                rows = (
                    f"(SELECT * REPLACE (if({has_ended}, {literal(now)}, ended_at) AS ended_at) FROM {rows})"
                )
            rows = rows if self._is_newly_masked else sets.among(rows, self._ended, ["row_key"])
            rows, count = self._stage.table(sets.only(rows, table.names))
            keys = self._stage.table(f"(SELECT DISTINCT table_name, row_key FROM {rows})")[0]
            if count:
                writes.append(
                    Write(table, RowSet(rows, table.names), RowSet(keys, ["table_name", "row_key"]))
                )
        if self.count:
            run = {"load_id": load_id, "pipeline_name": copy.pipeline, "table_name": copy.name}
            stamps = ", ".join(f"{literal(value)} AS {name}" for name, value in run.items())
            writes.append(Write(table, RowSet(f"(SELECT {stamps}, * FROM {self._added})", [*run, *_VALUE])))
        return writes

    def _stored_entries(self) -> str:
        copy = self._copy
        rows = _entries(copy.store, copy.name, are_kept=not copy.is_replaced)
        if self._is_newly_masked:
            rows = f"(SELECT * REPLACE (NULL::VARCHAR AS value) FROM {rows})"
        return rows

    def _outdated(self, entries: str, gone: Sequence[str], is_whole: bool) -> str | None:
        """The entries whose value this read would have shown, if the source still had it."""
        listing, key, found = self._staged.listing, self._key, self._read
        if self._copy.is_replaced:
            return None
        if is_whole and listing and key:
            unread = sets.without(self._row_keys(listing), _row_keys(self._keys_read, key), ["row_key"])
            entries = sets.without(entries, unread, ["row_key"])
        elif is_whole and listing:
            found = self._values_in(listing)
        elif not is_whole:
            keys = [*gone, *([_row_keys(self._keys_read, key)] if self._reads_whole_keys else [])]
            if not keys:
                return None
            entries = sets.among(entries, sets.together(*keys), ["row_key"])
        return _surplus(entries, found, _VALUE, "load_id")

    def _row_keys(self, keys: Stage) -> str:
        typed = [column for column in self._stage.user_columns if column.name in self._key]
        return _row_keys(evolve.reshaped(keys.name, keys.columns, typed), self._key)

    def _values_in(self, stage: Stage, rows: str | None = None) -> str:
        """The unfit values of a stage, or of some rows that have its columns."""
        if not stage.has(UNFIT):
            return journal.relation([journal.UNFIT.column(name) for name in _VALUE], [])
        return f"""(
            SELECT row_key, entry.key AS column_name, entry.value
            FROM (
                SELECT {_row_key(self._key)} AS row_key,
                    unnest(map_entries({_NOTES}::JSON::MAP(VARCHAR, VARCHAR))) AS entry
                FROM {rows or stage.name} WHERE {_NOTES} NOTNULL
            )
        )"""


def uncounted(store: Store, pipeline: str, table: str, state: TableState) -> Problem | None:
    """The problem of a table that an earlier release loaded last, as far as the copy can tell."""
    with store.cursor() as db:
        entries = _open(_entries(store, table), pipeline)
        return _problem(db, _still_null(db, store, table, state, entries))


def with_notes(store: Store, table: str, key: Sequence[str], rows: str, names: Mapping[str, str]) -> str:
    """Stored rows with an UNFIT column, which notes under other `names` the values that are still NULL."""
    present = {column.name for column in store.tables()[table.lower()].columns}
    cases = (
        f"WHEN {literal(ours)} THEN if({quote('r', ours)} IS NULL, {literal(theirs)}, NULL)"
        for ours, theirs in names.items()
        if ours in present
    )
    notes = f"""
        SELECT json_group_object(name, text) FROM (
            SELECT CASE u.column_name {" ".join(cases)} END AS name, max(u.value) AS text
            FROM {_entries(store, table)} u WHERE u.ended_at ISNULL AND u.row_key = r."#key" GROUP BY 1
        ) WHERE name IS NOT NULL"""
    keyed = f'(SELECT *, {_row_key(key)} AS "#key" FROM {rows})'
    return f"""(SELECT * EXCLUDE ("#key"), nullif(({notes})::VARCHAR, '{{}}') AS {_NOTES} FROM {keyed} r)"""


def _entries(store: Store, table: str, *, are_kept: bool = True) -> str:
    """A table's entries, numbered, and in today's columns."""
    columns = journal.UNFIT.columns
    rows = journal.relation(columns, [])
    if are_kept and (stored := store.tables().get(journal.UNFIT.name)):
        name = RowSet(f"(SELECT {literal(table)} AS table_name)", ["table_name"])
        rows = evolve.reshaped(store.relation(stored.name, name), stored.columns, columns)
    its = f"table_name = {literal(table)}"
    return f"(SELECT *, row_number() OVER () AS {quote(_NUMBER)} FROM {rows} WHERE {its})"


def _open(entries: str, pipeline: str) -> str:
    """Another pipeline may load the table from another source. An earlier release named none."""
    return f"(FROM {entries} WHERE ended_at ISNULL AND coalesce(pipeline_name = {literal(pipeline)}, true))"


def _still_null(db: duck.Connection, store: Store, table: str, state: TableState, entries: str) -> str:
    """An earlier release ended no entry. Those may stand for which the copy still has a NULL."""
    columns, nulls = {name for (name,) in duck.rows(db, f"SELECT DISTINCT column_name FROM {entries}")}, []
    for name, closed in ((table, state.validity[1:]), (table + quarantine.SUFFIX, [])):
        stored = store.tables().get(name.lower())
        if not (stored and columns and set(state.key) <= set(stored.names)):
            continue
        rows = store.projection(stored.name, {*state.key, *columns, *closed})
        nulls += [
            f"(SELECT {_row_key(state.key)} AS row_key, {literal(column)} AS column_name FROM {rows} "
            f"WHERE {' AND '.join(f'{quote(each)} ISNULL' for each in (column, *closed))})"
            for column in columns.intersection(stored.names)
        ]
    if not nulls:
        return f"(FROM {entries} LIMIT 0)"
    return _matched(entries, sets.together(*nulls), ["row_key", "column_name"], "load_id DESC", "<=")


def _surplus(rows: str, other: str, columns: Sequence[str], order: str = "1") -> str:
    """Multiset difference. Among equal rows, the first in this order are taken away."""
    return _matched(rows, other, columns, order, ">")


def _matched(rows: str, other: str, columns: Sequence[str], order: str, comparison: str) -> str:
    """The rows whose place among their equals compares so with the number of those in `other`."""
    counts = f'(SELECT {names(columns)}, count(*) AS "#count" FROM {other} GROUP BY ALL)'
    equal = ", ".join(quote("a", name) for name in columns)
    place = f"row_number() OVER (PARTITION BY {equal} ORDER BY {order})"
    is_wanted = f'{place} {comparison} coalesce("#count", 0)'
    return f"(SELECT a.* FROM {rows} a LEFT JOIN {counts} b ON {same(columns, 'a', 'b')} QUALIFY {is_wanted})"


def _problem(db: duck.Connection, entries: str) -> Problem | None:
    """It dates from the run of the oldest entry. A load's id begins with its time."""
    first = "min(try_strptime(load_id[:15], '%Y%m%dT%H%M%S'))"
    found = duck.rows(db, f"SELECT column_name, count(*), {first} FROM {entries} GROUP BY 1 ORDER BY 1")
    if not found:
        return None
    columns, counts, times = zip(*found, strict=True)
    known = (time.replace(tzinfo=dt.timezone.utc) for time in times if time)
    since = min(known, default=dt.datetime.now(dt.timezone.utc))
    return Problem(ProblemKind.UNFIT_VALUES, since, sum(counts), columns)


def _row_keys(rows: str, key: Sequence[str]) -> str:
    return f"(SELECT {_row_key(key)} AS row_key FROM {rows})"


def _row_key(key: Sequence[str]) -> str:
    pairs = ", ".join(f"{literal(name)}, {quote(name)}" for name in key)
    return f"json_object({pairs})" if key else "NULL::JSON"
