"""The actions of `sql-source pipeline` that may change a dataset: replay, reconcile, prune, purge, drop."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress
from typing import Any

from sql_source.cli import places, samples, table_sources, terminal
from sql_source.cli.result import CHECK_FAILED, SUCCESS, CommandResult, warning_with_flags, with_flags
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.info import count
from sql_source.pipelines import guards, history
from sql_source.pipelines.reconcile import Difference
from sql_source.sources.sql.log.subscriber import Subscription
from sql_source.staging.deletes import ARCHIVE_SUFFIX
from sql_source.staging.quarantine import SUFFIX


def replay(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, store, states):
        states = {name: saved for name, saved in states.items() if name.lower() + SUFFIX in store.tables()}
    if not states:
        return CommandResult("No rows are in quarantine.", {"tables": {}})
    resources = table_sources.resources(pipeline, states, args)
    for table, resource in resources.items():  # the script's checks may lie outside its source()
        try:
            guards.refuse_missing_steps(resource, states[table])
        except ConfigError as error:
            raise ConfigError(f"{table}: {error}") from None
    return CommandResult.of_load(warning_with_flags(pipeline.replay_quarantine(resources.values())))


def reconcile(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, _, states):
        if not states:
            raise ConfigError(f"Pipeline {args.name} has no tables to compare. Run it first.")
    resources = table_sources.resources(pipeline, states, args).values()
    found = pipeline.reconcile(resources, args.repair, keys_only=args.keys_only, allow_empty=args.allow_empty)
    facts = {
        "in_sync": found.in_sync,
        "tables": {name: _to_json(each) for name, each in found.tables.items()},
    }
    if not found.repair:
        return CommandResult(with_flags(str(found)), facts, SUCCESS if found.in_sync else CHECK_FAILED)
    repair = CommandResult.of_load(warning_with_flags(found.repair))
    return repair._replace(text=f"{found}\n{repair.text}", facts={**facts, "repair": repair.facts})


def _to_json(difference: Difference) -> dict[str, Any]:
    return {
        "missing": difference.missing,
        "extra": difference.extra,
        "changed": difference.changed,
        "unmasked": difference.unmasked,
        "kept": difference.kept,
        "quarantined": difference.quarantined,
        "unfit": difference.unfit,
        "missing_keys": difference.missing_keys,
        "extra_keys": difference.extra_keys,
        "changed_keys": difference.changed_keys,
    }


def prune(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, _, _):
        pass
    pruned = history.prune(pipeline, args.older_than)
    return CommandResult(
        f"Removed the records of {count(pruned.runs, 'run')} from the destination, "
        f"{count(pruned.results, 'result')} from Data Docs, and {count(pruned.packages, 'pending package')}.",
        pruned._asdict(),
    )


def purge(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, store, states), store.cursor() as db:
        place = f"dataset {pipeline.dataset_name} in {store.location}"
        archived = samples.archived_rows(store, db, states)
    if not archived:
        return CommandResult("There is no archive of deleted rows to purge.", {"purged": []})
    archives = (f"{name}{ARCHIVE_SUFFIX} ({count(rows, 'row')})" for name, rows in archived.items())
    what = f"{', '.join(archives)} from {place}"
    if not _may_drop(what, args):
        return CommandResult("Nothing was dropped.", {"purged": []})
    return CommandResult(f"Dropped {what}.", {"purged": pipeline.purge(*archived)})


def drop(args: Namespace) -> CommandResult:
    with places.opened(args, with_failed=True) as (pipeline, store, states):
        place = f"dataset {pipeline.dataset_name} in {store.location}"
    what = f"{', '.join(states)} from {place}, with quarantine, cursors and archives of deleted rows"
    if not states:
        return CommandResult(f"Pipeline {args.name} has no tables to drop.", {"dropped": []})
    if not _may_drop(what, args):
        return CommandResult("Nothing was dropped.", {"dropped": []})
    source = None
    if logged := {name: saved for name, saved in states.items() if Subscription.of(saved.position)}:
        with suppress(SqlSourceError):  # the drop then says how to remove the slot by hand
            source = list(table_sources.resources(pipeline, logged, args).values())
    dropped = pipeline.drop(*states, source=source)
    lines = [f"Dropped {', '.join(dropped)} from {place}."] if dropped else []
    if shared := [name for name in states if name not in dropped]:
        lines.append(f"Released {', '.join(shared)}. Another pipeline also loads there, so the rows stay.")
    return CommandResult("\n".join(lines), {"dropped": dropped, "released": shared})


def _may_drop(what: str, args: Namespace) -> bool:
    if not (args.yes or terminal.can_ask()):
        raise ConfigError(f"This would drop {what}. With no terminal to ask on, confirm it with --yes.")
    return bool(args.yes) or terminal.confirm(f"Drop {what}?", default=False)
