"""Put tables' writes together with their state and records, and commit them as one."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import duckdb

from sql_source.core.errors import DestinationError
from sql_source.core.schema import TableSchema
from sql_source.flow.running.context import Context
from sql_source.flow.running.table_load import TableLoad
from sql_source.load import journal, quarantine, state
from sql_source.load.store import Guard, Write


def publish(context: Context, loads: Sequence[TableLoad], doubted: Sequence[TableLoad] = ()) -> None:
    """The rows and state of the good loads, and the record of them all. `doubted` can conflict too."""
    good = [load for load in loads if load.info.status == "loaded"]
    writes = _forgetting(context, [load.name for load in good if load.change and load.change.replaces])
    writes += [write for load in good for write in load.writes]
    if states := {load.name: load.next_state for load in good}:
        writes.append(state.write(context.info.pipeline_name, states, dt.datetime.now(dt.timezone.utc)))
    writes += journal.record(context.info, [load.info for load in loads])
    _commit(context, writes, {load.name: load.state.version for load in (*good, *doubted)})


def drop(context: Context, versions: Mapping[str, int]) -> None:
    names = [table + suffix for table in versions for suffix in ("", quarantine.SUFFIX)]
    writes = [Write(TableSchema(name, ())) for name in names if name.lower() in context.store.tables()]
    _commit(context, writes + _forgetting(context, list(versions)), versions)


def attempts(context: Context) -> Iterator[AbstractContextManager[None]]:
    """Do work in DuckDB inside each of these. Another comes only if the work needs more memory."""
    is_due = True

    @contextmanager
    def attempt() -> Iterator[None]:
        nonlocal is_due
        try:
            yield
        except (duckdb.Error, OSError) as error:
            is_due = context.store.memory.mends(error)
            if not is_due:
                raise _explained(context, error) from None

    while is_due:
        is_due = False
        yield attempt()


def _commit(context: Context, writes: list[Write], versions: Mapping[str, int]) -> None:
    for attempt in attempts(context):
        with attempt:
            context.store.commit(writes, Guard(context.info.pipeline_name, versions))


def _forgetting(context: Context, tables: list[str]) -> list[Write]:
    """Whatever any pipeline knew of these tables' old rows no longer holds."""
    present = context.store.tables()
    return [
        state.forget(ours, tables) for ours in (state.TABLE, journal.UNFIT) if tables and ours.name in present
    ]


def _explained(context: Context, error: Exception) -> DestinationError:
    # After a checkpoint has failed, DuckDB refuses all work, and quotes the cause at the end.
    reason = str(error).rpartition("Original error: ")[2].splitlines()[0].strip('"').rstrip(".")
    doing = "work in" if context.options.dry_run else "write to"
    is_full = "space" in reason or "too large" in reason
    remedy = " Free some disk space, and run again." if is_full else ""
    return DestinationError(f"Could not {doing} {context.store.location}: {reason}.{remedy}")
