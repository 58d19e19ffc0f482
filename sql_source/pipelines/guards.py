"""Refusals that come before any row is staged: loads that would destroy rows, or mix two sources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from sql_source.core.change_set import Origin, Plan
from sql_source.core.chunk import FAILED
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import count
from sql_source.destinations.state import TableState
from sql_source.pipelines.context import TableLoad
from sql_source.sources.resource import Resource
from sql_source.staging import quarantine


def refuse_other_origin(load: TableLoad) -> None:
    before, now = load.state.origin, load.resource.source.origin
    if load.resource.source.is_catalogued and load.run.store.is_origin(load.name, now):
        raise ConfigError(
            "The destination is the source's own table, so a load would overwrite the source. "
            "Choose another dataset or table name."
        )
    is_other = before.address and now.address and before != now
    if is_other and load.existing and not load.run.options.source_moved:
        raise ConfigError(
            f"This table was loaded from {_described(before)}, and the source is now {_described(now)}. "
            "To start again, run with refresh='drop_data'. "
            "If it is the same data in a new place, run once with source_moved=True."
        )


def refuse_missing_steps(resource: Resource, state: TableState) -> None:
    """Refuse to mend a table from a resource whose rows would go in unmasked or unchecked."""
    missing = list(map(str, Counter(state.step_names) - Counter(resource.step_names)))
    if state.is_mapped and not any(step.kind == "map" for step in resource.step_names):
        missing.append("a map")
    if missing:
        raise ConfigError(
            f"The table was loaded with {missing[0]}, which its source now lacks. Put that back. "
            "If you removed it on purpose, run the pipeline once, and then this again."
        )


def refuse_names(load: TableLoad, columns: Iterable[str]) -> None:
    """Refuse names that the destination cannot hold, or that a table of the user's has."""
    taken = load.run.store.tables().get((load.name + quarantine.SUFFIX).lower())
    if taken and FAILED.name not in taken.names:
        raise ConfigError(
            f"{taken.name} is where this table's quarantine goes, and another table has that name. "
            "Rename it, or load this one under another name with with_name(...)."
        )
    kept_out = [load.name + quarantine.SUFFIX] if load.resource.suite.quarantines else []
    load.run.store.admit([load.name, *columns, *kept_out])


def refuse_loss(load: TableLoad, plan: Plan) -> None:
    """Refuse to destroy rows, unless that is what the user asked for."""
    replaces, options = plan.disposition == "replace", load.run.options
    if not load.existing or (replaces and load.resource.hints.write_disposition):
        return
    if replaces and not (load.saved.is_ours or options.refresh):
        raise ConfigError(
            "The destination already has a table of this name, which this pipeline did not create. "
            "To overwrite it, set write_disposition='replace'. Or choose another dataset or table name."
        )
    is_comparison = plan.mode.mends and options.dry_run
    if (replaces or options.refresh or plan.deletes_absent_rows) and not is_comparison:
        _refuse_shared_table(load)
    if not options.refresh:
        _refuse_broken_history(load, plan)
        if replaces:
            _refuse_trial(load)


def _refuse_shared_table(load: TableLoad) -> None:
    for other in load.sharers:
        raise ConfigError(
            f"Pipeline {other} also loads this table, and its rows would be deleted. Give each pipeline a "
            f"table of its own. If {other} is retired, release its claim, which keeps the rows: "
            f"sql-source pipeline {other} drop {load.name}"
        )


def _refuse_broken_history(load: TableLoad, plan: Plan) -> None:
    states = [load.saved] if load.saved.version else [load.saved, *load.sharers.values()]
    if any(state.validity and state.validity != list(plan.validity) for state in states):
        raise ConfigError(
            "This table holds scd2 history, which a load of another kind would break. Keep its "
            "write_disposition, or drop the history with refresh='drop_data'."
        )


def _refuse_trial(load: TableLoad) -> None:
    """A limited read is a trial, and must not take the place of a larger table."""
    if (limit := load.resource.hints.limit) is None or load.run.options.dry_run:
        return
    with load.run.store.cursor() as db:
        rows = load.run.store.count(db, load.name)
    if rows > limit:
        raise ConfigError(
            f"add_limit would replace this table's {count(rows, 'row')} with at most {limit:,}. Try it in "
            "another table or dataset, or with dry_run=True. To mean it, set write_disposition='replace'."
        )


def _described(origin: Origin) -> str:
    return f"{'.'.join(filter(None, (origin.schema, origin.table)))} in {origin.address}"


def lost_masks(tables: Mapping[str, Resource]) -> list[Origin]:
    """The tables that have maps or filters, and that have left their source."""
    found = []
    for resource in tables.values():
        origin = resource.source.origin
        with suppress(SourceError):  # its own load will report that
            if resource.hints.step_names and resource.source.departed([origin.table], origin.schema):
                found.append(origin)
    return found


def refuse_renamed(load: TableLoad, lost_masks: Iterable[Origin]) -> None:
    """A new table may be a masked one with a new name or schema, and would then load in the clear."""
    origin = load.resource.source.origin
    for lost in () if load.saved.version else lost_masks:
        if lost.address == origin.address and lost != origin:
            name = lost.table if lost.schema == origin.schema else f"{lost.schema}.{lost.table}"
            raise ConfigError(
                f"This table is new, and {name} has left the source. If that is a rename, it would load "
                f"without the maps, filters and column choices of {name}. Move them, or take {name} out of "
                "the script."
            )
