"""`sql-source pipeline NAME status | show | info | state`: a pipeline's current status."""

from __future__ import annotations

import datetime as dt
import json
from argparse import Namespace
from typing import Any

from sql_source.cli import places, samples, terminal
from sql_source.cli.result import CHECK_FAILED, SUCCESS, CommandResult
from sql_source.core.durations import in_words
from sql_source.core.errors import ConfigError
from sql_source.core.health import STATES, PipelineHealth, when
from sql_source.core.info import count, megabytes
from sql_source.core.results import jsonable
from sql_source.destinations.state import TableState
from sql_source.pipelines import history, last_run, packages
from sql_source.report import health_record
from sql_source.staging.deletes import ARCHIVE_SUFFIX
from sql_source.staging.quarantine import SUFFIX

_RECENT_RUNS = 5
_SAMPLED_TABLES = 10  # unless they are asked for by name


def status(args: Namespace) -> CommandResult:
    pipeline = places.find(args.name, args.destination, args.dataset)
    health, last = pipeline.status(), last_run.read(pipeline.config, args.name)
    if not (health.tables or health.alerts or last or args.destination or args.dataset):
        health = health_record.read(pipeline.config, args.name) or health  # its first run left no note
    if not (health.tables or health.alerts or health.running_since or last):
        raise ConfigError(places.nothing_loaded(pipeline, health.destination))
    if last and not (args.destination or health.running_since):
        places.refuse_other_place(pipeline, last, health.destination)
    rows = [
        (
            name,
            table.state,
            table.since and when(table.since),
            _time(table.last_success),
            table.rows_quarantined,
        )
        for name, table in sorted(health.tables.items(), key=lambda each: STATES.index(each[1].state))
    ]
    lines = [f"Pipeline {args.name}: {_overall(health)}", *_running(health), *_log_kept(health)]
    lines += (
        [terminal.table(("table", "state", "since", "last success", "quarantined"), rows)] if rows else []
    )
    code = SUCCESS if health.state == "ok" else CHECK_FAILED
    return CommandResult("\n".join([*lines, *_problems(health)]), health.asdict(), code)


def show(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, store, states), store.cursor() as db:
        counts = samples.row_counts(store, db, [name + suffix for name in states for suffix in ("", SUFFIX)])
        archived = samples.archived_rows(store, db, states)
        tables = {name: _table(name, saved, counts, archived) for name, saved in states.items()}
        runs = history.runs(store, args.name)[:_RECENT_RUNS]
        filled = [name for name, table in tables.items() if table["rows"] and args.rows]
        for name in filled if args.tables or args.json else filled[:_SAMPLED_TABLES]:
            tables[name]["sample"] = samples.first_rows(store, db, name, args.rows)
        for name in filter(archived.get, states) if args.tables and args.rows else ():
            tables[name]["archive_sample"] = samples.first_rows(store, db, name + ARCHIVE_SUFFIX, args.rows)
    lines = [
        (
            name,
            t["disposition"],
            t["rows"],
            t["quarantined"],
            t["archived"],
            t["cursor"] and f"{t['cursor']} = {t['mark']}",
        )
        for name, t in tables.items()
    ]
    past = [
        (_time(run.started_at), _verdict(run), run.tables, run.rows_loaded, run.rows_quarantined)
        for run in runs
    ]
    parts = [
        f"Pipeline {args.name}: dataset {pipeline.dataset_name} in {store.location}",
        "Tables\n"
        + terminal.table(("table", "written by", "rows", "quarantined", "archived", "cursor"), lines),
        "Recent runs\n" + terminal.table(("started", "result", "tables", "rows", "quarantined"), past),
        *(
            f"{name}{suffix}\n{samples.as_table(table[sample])}"
            for name, table in tables.items()
            for suffix, sample in (("", "sample"), (ARCHIVE_SUFFIX, "archive_sample"))
            if sample in table
        ),
    ]
    if not args.tables and len(filled) > _SAMPLED_TABLES:
        parts.append(f"For the rows of another table: sql-source pipeline {args.name} show TABLE")
    facts = {"pipeline_name": args.name, "dataset_name": pipeline.dataset_name, "destination": store.location}
    return CommandResult(
        "\n\n".join(parts), {**facts, "tables": tables, "runs": [run._asdict() for run in runs]}
    )


def info(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, store, states):
        runs = history.runs(store, args.name)
    health = pipeline.status()
    good = history.last_success(runs)
    # A replay or a backfill is a run too, but it does not make the copy fresh.
    reads = [saved.read_at for saved in states.values() if saved.read_at]
    succeeded = min(good.started_at, max(reads, default=good.started_at)) if good and states else None
    facts: dict[str, Any] = {
        "pipeline_name": args.name,
        "destination": store.location,
        "dataset_name": pipeline.dataset_name,
        "tables": len(states),
        "pending_packages": sum(map(len, packages.pending(pipeline.packages_dir))),
    }
    shown = facts | {
        "status": _overall(health),
        "last_run": _last_run(runs, health),
        "last_success": _time(succeeded),
    }
    lines = [f"{name.replace('_', ' ').capitalize() + ':':<18}{value}" for name, value in shown.items()]
    lines += [*_running(health), *_log_kept(health), *_problems(health)]
    is_stale, behind = False, []
    if args.max_age is not None:
        limit = dt.datetime.now(dt.timezone.utc) - args.max_age
        is_stale = succeeded is None or succeeded < limit
        behind = [name for name, saved in states.items() if saved.read_at and saved.read_at < limit]
    if is_stale:
        lines.append(
            f"No run has succeeded in the last {in_words(args.max_age)}. Check the scheduler and its log."
        )
    elif behind:
        lines.append(f"Warning: not loaded in the last {in_words(args.max_age)}: {', '.join(behind)}.")
    facts |= {"last_run": runs[0]._asdict() if runs else None, "last_success": succeeded}
    facts |= {"stale": is_stale, "stale_tables": behind}
    facts |= {"state": health.state, "status": health.asdict()}
    has_warnings = bool(behind) or health.state != "ok"
    return CommandResult("\n".join(lines), facts, CHECK_FAILED if is_stale else SUCCESS, has_warnings)


def state(args: Namespace) -> CommandResult:
    with places.opened(args) as (pipeline, _, _):
        pass
    facts = jsonable(pipeline.state)
    return CommandResult(json.dumps(facts, indent=2, ensure_ascii=False), facts)


def _table(name: str, saved: TableState, counts: dict[str, int], archived: dict[str, int]) -> dict[str, Any]:
    return {
        "disposition": saved.disposition,
        "key": saved.key,
        "rows": counts.get(name),
        "quarantined": counts.get(name + SUFFIX, 0),
        "archived": archived.get(name, 0),
        "cursor": saved.position.cursor if saved.position.mark is not None else None,
        "mark": saved.position.mark,
    }


def _overall(health: PipelineHealth) -> str:
    states = [table.state for table in health.tables.values()]
    counts = ", ".join(f"{states.count(state):,} {state}" for state in STATES if state in states)
    tables = count(len(states), "table")
    return (
        f"{health.state} ({tables})"
        if health.state == "ok" or not states
        else f"{health.state} ({tables}: {counts})"
    )


def _running(health: PipelineHealth) -> list[str]:
    if not (started := health.running_since):
        return []
    return [f"A run has been running for {in_words(dt.datetime.now(dt.timezone.utc) - started)}."]


def _log_kept(health: PipelineHealth) -> list[str]:
    tables = [table for table in health.tables.values() if table.log_bytes is not None]
    if not tables:
        return []
    last = max(tables, key=lambda table: table.last_success or health.as_of)
    limit = "no limit" if last.log_limit is None else f"a limit of {megabytes(last.log_limit)}"
    return [f"At the last run, the source kept {megabytes(last.log_bytes or 0)} of log for it, with {limit}."]


def _problems(health: PipelineHealth) -> list[str]:
    """A line for each problem. Tables that share one, as in an outage, share its line."""
    tables: dict[str, list[str]] = {}
    for name, table in health.tables.items():
        for problem in table.problems:
            tables.setdefault(problem, []).append(name)
    return [*health.problems, *(f"{', '.join(names)}: {problem}" for problem, names in tables.items())]


def _last_run(runs: list[history.PastRun], health: PipelineHealth) -> str:
    """The destination's journal lacks an attempt that failed before it got there."""
    alerts = [*health.alerts, *(alert for table in health.tables.values() for alert in table.alerts)]
    # A table can be gone, from the source or from the copy, though the run succeeded.
    has_failed = any(a.state == "failed" and a.kind not in ("table_left_failure", "vanished") for a in alerts)
    if has_failed and not (runs and (runs[0].failed_tables or runs[0].unfinished_tables)):
        return "failed"
    return f"{_time(runs[0].started_at)}, {_verdict(runs[0])}" if runs else "never"


def _verdict(run: history.PastRun) -> str:
    if run.unfinished_tables:
        return f"{count(run.unfinished_tables, 'table')} not reached"
    return f"{count(run.failed_tables, 'table')} failed" if run.failed_tables else "succeeded"


def _time(moment: dt.datetime | None) -> str:
    return when(moment) if moment else "never"
