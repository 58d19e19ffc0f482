"""`sql-source pipeline NAME replay | reconcile | prune | drop`: the commands that may change a dataset."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from sql_source.cli import origin, places, terminal
from sql_source.cli.outcome import CHECK_FAILED, GOOD, Outcome, with_flags
from sql_source.core.errors import ConfigError
from sql_source.core.info import count
from sql_source.flow import history, rules
from sql_source.load.quarantine import SUFFIX


def replay(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, store, states):
        states = {name: saved for name, saved in states.items() if name.lower() + SUFFIX in store.tables()}
    if not states:
        return Outcome("No rows are in quarantine.", {"tables": {}})
    resources = origin.resources(pipeline, states, args)
    for table, resource in resources.items():  # the script's checks may lie outside its source()
        if reason := rules.lacking(resource, states[table]):
            raise ConfigError(f"{table}: {reason}")
    return Outcome.of_load(pipeline.replay_quarantine(resources.values()))


def reconcile(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, _, states):
        if not states:
            raise ConfigError(f"Pipeline {args.name} has no tables to compare. Run it first.")
    resources = origin.resources(pipeline, states, args).values()
    found = pipeline.reconcile(resources, args.repair, keys_only=args.keys_only, allow_empty=args.allow_empty)
    facts = {"in_sync": found.in_sync, "tables": {name: asdict(each) for name, each in found.tables.items()}}
    if not found.repair:
        return Outcome(with_flags(str(found)), facts, GOOD if found.in_sync else CHECK_FAILED)
    repair = Outcome.of_load(found.repair)
    return repair._replace(text=f"{found}\n{repair.text}", facts={**facts, "repair": repair.facts})


def prune(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, _, _):
        pass
    pruned = history.prune(pipeline, args.older_than)
    return Outcome(
        f"Removed the records of {count(pruned.runs, 'run')} from the destination, "
        f"{count(pruned.results, 'result')} from Data Docs, and {count(pruned.packages, 'pending package')}.",
        pruned._asdict(),
    )


def drop(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, store, states):
        what = f"{', '.join(states)} from dataset {pipeline.dataset_name} in {store.location}"
    if not states:
        return Outcome(f"Pipeline {args.name} has no tables to drop.", {"dropped": []})
    if not args.yes:
        if not terminal.can_ask():
            raise ConfigError(f"This would drop {what}. With no terminal to ask on, confirm it with --yes.")
        if not terminal.confirm(f"Drop {what}, with quarantine and cursors?", default=False):
            return Outcome("Nothing was dropped.", {"dropped": []})
    return Outcome(f"Dropped {what}.", {"dropped": pipeline.drop(*states)})
