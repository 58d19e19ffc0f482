"""`sql-source pipeline NAME show | info | state`: how a pipeline stands."""

from __future__ import annotations

import datetime as dt
import json
from argparse import Namespace
from typing import Any

from sql_source.cli import peek, places, terminal
from sql_source.cli.outcome import CHECK_FAILED, GOOD, Outcome
from sql_source.core.info import count
from sql_source.core.results import jsonable
from sql_source.flow import history
from sql_source.flow.running import package
from sql_source.load.quarantine import SUFFIX
from sql_source.load.state import TableState

_RECENT_RUNS = 5
_SAMPLED_TABLES = 10  # unless they are asked for by name


def show(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, store, states), store.cursor() as db:
        counts = peek.row_counts(store, db, [name + suffix for name in states for suffix in ("", SUFFIX)])
        tables = {name: _table(name, saved, counts) for name, saved in states.items()}
        runs = history.runs(store, args.name)[:_RECENT_RUNS]
        filled = [name for name, table in tables.items() if table["rows"] and args.rows]
        for name in filled if args.tables or args.json else filled[:_SAMPLED_TABLES]:
            tables[name]["sample"] = peek.first_rows(store, db, name, args.rows)
    lines = [
        (name, t["disposition"], t["rows"], t["quarantined"], t["cursor"] and f"{t['cursor']} = {t['mark']}")
        for name, t in tables.items()
    ]
    past = [
        (_time(run.started_at), _verdict(run), run.tables, run.rows_loaded, run.rows_quarantined)
        for run in runs
    ]
    parts = [
        f"Pipeline {args.name}: dataset {pipeline.dataset_name} in {store.location}",
        "Tables\n" + terminal.table(("table", "written by", "rows", "quarantined", "cursor"), lines),
        "Recent runs\n" + terminal.table(("started", "result", "tables", "rows", "quarantined"), past),
        *(f"{name}\n{peek.as_table(t['sample'])}" for name, t in tables.items() if "sample" in t),
    ]
    if not args.tables and len(filled) > _SAMPLED_TABLES:
        parts.append(f"For the rows of another table: sql-source pipeline {args.name} show TABLE")
    facts = {"pipeline_name": args.name, "dataset_name": pipeline.dataset_name, "destination": store.location}
    return Outcome("\n\n".join(parts), {**facts, "tables": tables, "runs": [run._asdict() for run in runs]})


def info(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, store, states):
        runs = history.runs(store, args.name)
    good = history.last_success(runs)
    # A replay or a backfill is a run too, but it does not make the copy fresh.
    reads = [saved.read_at for saved in states.values() if saved.read_at]
    succeeded = min(good.started_at, max(reads, default=good.started_at)) if good and states else None
    facts: dict[str, Any] = {
        "pipeline_name": args.name,
        "destination": store.location,
        "dataset_name": pipeline.dataset_name,
        "tables": len(states),
        "pending_packages": sum(map(len, package.pending(pipeline.working_dir / "packages"))),
    }
    shown = facts | {
        "last_run": f"{_time(runs[0].started_at)}, {_verdict(runs[0])}" if runs else "never",
        "last_success": _time(succeeded) if succeeded else "never",
    }
    lines = [f"{name.replace('_', ' ').capitalize() + ':':<18}{value}" for name, value in shown.items()]
    is_stale, behind = False, []
    if args.max_age is not None:
        limit = dt.datetime.now(dt.timezone.utc) - args.max_age
        is_stale = succeeded is None or succeeded < limit
        behind = [name for name, saved in states.items() if saved.read_at and saved.read_at < limit]
    if is_stale:
        lines.append(f"No run has succeeded in the last {args.max_age}. Check the scheduler and its log.")
    elif behind:
        lines.append(f"Warning: not loaded in the last {args.max_age}: {', '.join(behind)}.")
    facts |= {"last_run": runs[0]._asdict() if runs else None, "last_success": succeeded}
    facts |= {"stale": is_stale, "stale_tables": behind}
    has_warnings = bool(behind or (runs and (runs[0] != good or runs[0].rows_quarantined)))
    return Outcome("\n".join(lines), facts, CHECK_FAILED if is_stale else GOOD, has_warnings)


def state(args: Namespace) -> Outcome:
    with places.opened(args) as (pipeline, _, _):
        pass
    facts = jsonable(pipeline.state)
    return Outcome(json.dumps(facts, indent=2, ensure_ascii=False), facts)


def _table(name: str, saved: TableState, counts: dict[str, int]) -> dict[str, Any]:
    return {
        "disposition": saved.disposition,
        "key": saved.key,
        "rows": counts.get(name),
        "quarantined": counts.get(name + SUFFIX, 0),
        "cursor": saved.progress["cursor"]["of"]["column"] if saved.mark is not None else None,
        "mark": saved.mark,
    }


def _verdict(run: history.PastRun) -> str:
    if run.unfinished_tables:
        return f"{count(run.unfinished_tables, 'table')} not reached"
    return f"{count(run.failed_tables, 'table')} failed" if run.failed_tables else "succeeded"


def _time(moment: dt.datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
