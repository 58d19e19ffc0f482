"""A pipeline's past runs: list them, and remove what the old ones left behind."""

from __future__ import annotations

import datetime as dt
from typing import NamedTuple

from sql_source.core import duck
from sql_source.destinations import journal
from sql_source.destinations.store import Guard, RowSet, Store, Write
from sql_source.pipelines import packages
from sql_source.pipelines.pipeline import Pipeline
from sql_source.report import retention


class PastRun(NamedTuple):
    load_id: str
    started_at: dt.datetime
    tables: int
    failed_tables: int
    rows_loaded: int
    rows_quarantined: int
    unfinished_tables: int  # the run was stopped before them, or is still going


class Pruned(NamedTuple):
    runs: int  # whose records left the destination
    results: int  # files under uncommitted/, each with its page in Data Docs
    packages: int


def runs(store: Store, pipeline: str) -> list[PastRun]:
    """The runs that reached the destination, newest first."""
    if not (loads := store.tables().get(journal.LOADS.name)):
        return []
    planned = "max(tables_in_run)" if "tables_in_run" in loads.names else "0"  # format 1 lacks it
    query = f"""
        SELECT load_id, epoch(max(started_at)), count(*), count(*) FILTER (status != 'loaded'),
            sum(rows_loaded), sum(rows_quarantined), greatest({planned} - count(*), 0)
        FROM {store.relation(journal.LOADS.name)} WHERE pipeline_name = {duck.literal(pipeline)}
        GROUP BY 1 ORDER BY 2 DESC"""
    with store.cursor() as db:
        return [
            PastRun(load_id, dt.datetime.fromtimestamp(seconds, dt.timezone.utc), *counts)
            for load_id, seconds, *counts in duck.rows(db, query)
        ]


def last_success(past: list[PastRun]) -> PastRun | None:
    return next((run for run in past if not (run.failed_tables or run.unfinished_tables)), None)


def prune(pipeline: Pipeline, older_than: dt.timedelta) -> Pruned:
    """Tables, quarantine and state stay, and so does the record of the last run that succeeded."""
    name, limit = pipeline.pipeline_name, dt.datetime.now(dt.timezone.utc) - older_than
    waiting = [each for extract in packages.pending(pipeline.packages_dir) for each in extract]
    stale = [package for package in waiting if package.manifest.read_at < limit]
    for package in stale:  # no mark has moved for them, so the next run reads their rows again
        package.remove()
    with pipeline.open() as store:
        past = runs(store, name)
    kept = last_success(past)
    if old := [[run.load_id] for run in past if run.started_at < limit and run != kept]:
        gone = RowSet(journal.relation([journal.LOADS.column("load_id")], old), ["load_id"])
        with pipeline.open(write=True) as store:
            store.commit([Write(t, delete=gone) for t in (journal.LOADS, journal.CHECKS)], Guard(name, {}))
    return Pruned(len(old), retention.prune(pipeline.config, older_than, name), len(stale))
