"""Commit tables' writes together with their state and their records.

A transaction costs more than a small table does, so small tables share one. It takes effect only if each
table's state still has the version that its load began with. If another run got there first, that table is
loaded again. If the destination refuses the batch, its tables are tried one at a time.
"""

from __future__ import annotations

import datetime as dt
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from sql_source.core.audit import ProblemKind
from sql_source.core.errors import CheckFailed, DestinationError, SourceError
from sql_source.core.schema import TableSchema
from sql_source.destinations import dlt_tables, journal, state
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Conflict, Guard, Write
from sql_source.pipelines.context import RunContext, TableLoad
from sql_source.pipelines.retries import retrying
from sql_source.pipelines.table_load import Commit
from sql_source.pipelines.table_names import referred_to
from sql_source.staging import quarantine
from sql_source.staging.deletes import ARCHIVE_SUFFIX, archive_of

# A batch is due once it passes one of these.
_BATCH_SECONDS, _BATCH_ROWS, _BATCH_TABLES = 2, 100_000, 50
_CONFLICT_TRIES = 3


class Committer:
    def __init__(self, run: RunContext, reload: Callable[[Sequence[TableLoad]], list[TableLoad]]) -> None:
        """`reload` loads again those of some tables that another run has committed meanwhile."""
        self._run, self._reload = run, reload
        self.pending: dict[str, Commit] = {}  # by table
        self.batch: dict[str, TableLoad] = {}  # the finished loads that are not yet recorded, failed ones too
        self._since = time.monotonic()

    def submit(self, commit: Commit) -> None:
        """Hold a table's commit for the next transaction. Any thread may call it."""
        self.pending[commit.diff.copy.name] = commit

    @property
    def is_due(self) -> bool:
        if self._run.options.atomic or self._run.options.dry_run:
            return False
        rows = sum(load.info.rows_read for load in self.batch.values())
        is_old = time.monotonic() - self._since > _BATCH_SECONDS
        return is_old or rows > _BATCH_ROWS or len(self.batch) >= _BATCH_TABLES

    def flush(self) -> list[TableLoad]:
        """Commit the batch, and return its loads."""
        if self.batch and not self._run.options.dry_run:
            self._commit(list(self.batch))
        loads, self.batch, self._since = list(self.batch.values()), {}, time.monotonic()
        for load in loads:
            self.pending.pop(load.name, None)
        return loads

    def _commit(self, tables: list[str], tries: int = _CONFLICT_TRIES) -> None:
        loads, is_atomic = [self.batch[name] for name in tables], self._run.options.atomic
        if is_atomic and any(load.error for load in loads):
            for load in loads:
                load.withdraw()
        good = [load for load in loads if load.info.status == "loaded"]
        # A check may have failed only because it saw a part of another run's work.
        doubted = [load for load in loads if isinstance(load.error, CheckFailed) and tries and not is_atomic]
        try:
            self._transact(loads, doubted)
        except DestinationError as error:
            if isinstance(error, Conflict) and tries:
                self.batch |= {load.name: load for load in self._reload(good + doubted)}
                self._commit(tables, tries - 1)
            elif len(good) > 1 and not is_atomic:
                for name in tables:  # find the table at fault, and let the others through
                    self._fail_with_parent(self.batch[name])
                    self._commit([name], tries)
            else:
                for load in good:
                    load.fail(error)
                with suppress(DestinationError):
                    self._transact(loads)  # the record of the failure
            return
        for load in good:
            self._acknowledge(load)

    def _fail_with_parent(self, load: TableLoad) -> None:
        """Its checks may have passed only thanks to another table's new rows, which are now not committed."""
        parents = referred_to(load.resource, self._run.naming)
        for name, other in self.batch.items():
            if name.lower() in parents and name in self.pending and other.error and not load.error:
                load.fail(DestinationError(f"Its checks need the new rows of {name}, which did not load."))

    def _transact(self, loads: Sequence[TableLoad], doubted: Sequence[TableLoad] = ()) -> None:
        """Write the rows and state of the good loads, and the record of them all."""
        run, good = self._run, [load for load in loads if load.info.status == "loaded"]
        commits = {load.name: self.pending[load.name] for load in good}
        replaced = [name for name, commit in commits.items() if commit.diff.copy.is_replaced]
        writes = _state_deletions(run, replaced)
        writes += [write for commit in commits.values() for write in commit.writes]
        if states := {name: commit.state for name, commit in commits.items()}:
            writes.append(state.write(run.info.pipeline_name, states, dt.datetime.now(dt.timezone.utc)))
        if any(commit.is_in_dlt_loads for commit in commits.values()):
            adoption = next(filter(None, (commit.state.adoption for commit in commits.values())), None)
            writes.append(dlt_tables.record_load(run.info, adoption))
        writes += journal.record(run.info, [load.info for load in loads])
        unclaimed = [load.name for load in good if load.name in replaced and not load.sharers]
        _commit(run, writes, {load.name: load.saved.version for load in (*good, *doubted)}, unclaimed)

    def _acknowledge(self, load: TableLoad) -> None:
        try:
            self.pending[load.name].acknowledge()
        except SourceError as error:  # the rows are safe, and the next run acknowledges a later position
            load.info.warnings.append(f"The load is committed, but the source was not told. {error}")


def drop(run: RunContext, versions: Mapping[str, int], shared: Sequence[str], with_archives: bool) -> None:
    """Drop tables with their quarantine and state. Of the `shared` ones, only this pipeline's state goes."""
    own = [table for table in versions if table not in shared]
    names = [table + suffix for table in own for suffix in ("", quarantine.SUFFIX)]
    writes = [
        Write(TableSchema(name, ()), erases=True) for name in names if name.lower() in run.store.tables()
    ]
    writes += [
        Write(TableSchema(table + ARCHIVE_SUFFIX, ()))
        for table in own
        if with_archives and archive_of(run.store, table)
    ]
    writes += [state.release(run.info.pipeline_name, shared)] if shared else []
    _commit(run, writes + _state_deletions(run, own), versions)


def purge(run: RunContext, states: Mapping[str, TableState]) -> list[str]:
    """Drop these tables' archives, and with them the problem of unmasked values there."""
    purged = {
        table: replace(
            saved,
            version=saved.version + 1,
            problems=[each for each in saved.problems if each.kind is not ProblemKind.UNMASKED_ARCHIVE],
        )
        for table, saved in states.items()
        if archive_of(run.store, table)
    }
    if purged:
        writes = [Write(TableSchema(table + ARCHIVE_SUFFIX, ()), erases=True) for table in purged]
        writes.append(state.write(run.info.pipeline_name, purged, dt.datetime.now(dt.timezone.utc)))
        _commit(run, writes, {table: states[table].version for table in purged})
    return list(purged)


def _commit(
    run: RunContext, writes: list[Write], versions: Mapping[str, int], unclaimed: Sequence[str] = ()
) -> None:
    retrying(run, lambda: run.store.commit(writes, Guard(run.info.pipeline_name, versions, unclaimed)))


def _state_deletions(run: RunContext, tables: list[str]) -> list[Write]:
    """Delete what any pipeline knew of these tables' old rows."""
    ours = [table for table in (state.TABLE, journal.UNFIT) if table.name in run.store.tables()]
    return [state.forget(table, tables) for table in ours] if tables else []
