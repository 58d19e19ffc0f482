"""Compute health: from each table's state and incidents to the sentences that every report shows."""

from __future__ import annotations

import datetime as dt
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sql_source.core.condition import Breach, Cause, Failure, Incidents, Mismatch, Waiting
from sql_source.core.errors import CheckFailed, DestinationError, MissingTable, SourceError, SqlSourceError
from sql_source.core.health import STATES, Alert, PipelineHealth, TableHealth, when
from sql_source.core.info import count
from sql_source.destinations.state import TableState
from sql_source.staging.quarantine import UNFIT_KEY

_REASONS_NAMED = 5
_LOG_UNREAD = dt.timedelta(days=2)
_AGAIN = "Mend that, and run the pipeline again."
_FAILURES = {
    Cause.SOURCE: ("The last load failed, as the source could not be read.", _AGAIN),
    Cause.TABLE_LEFT: (
        "The table has left the source.",
        "Bring it back, or take it out of the script and run: {drop}",
    ),
    Cause.DESTINATION: ("The last load failed, as the destination could not be written.", _AGAIN),
    Cause.CHECK: (
        "The last load was refused by {checks}.",
        "Mend the rows in the source or change the check, and run the pipeline again.",
    ),
    Cause.CONFIG: ("The last load failed, as a setting, a hint or a suite is wrong.", _AGAIN),
    Cause.SCRIPT: ("The last load failed with an error in the script.", _AGAIN),
    Cause.OTHER_TABLE: ("The last load was held back by another table's failure.", _AGAIN),
    Cause.STOPPED: ("The last load was stopped before it finished.", "Run the pipeline again."),
    Cause.KILLED: (
        "The last load was killed before it finished.",
        "Check the machine's memory and the scheduler's time limit, and run the pipeline again.",
    ),
}
_CAUSES = {
    MissingTable: Cause.TABLE_LEFT,
    SourceError: Cause.SOURCE,
    DestinationError: Cause.DESTINATION,
    CheckFailed: Cause.CHECK,
    SqlSourceError: Cause.CONFIG,
    Exception: Cause.SCRIPT,
}
_MISMATCH, _LEFT_OUT = "differs", "not_loaded"
_OF_INCIDENTS = {_MISMATCH, _LEFT_OUT, *(f"{cause.value}_failure" for cause in Cause)}


def cause_of(error: BaseException) -> Cause:
    if isinstance(error.__cause__, KeyboardInterrupt):  # DuckDB raises an error of its own for Ctrl-C
        return Cause.STOPPED
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), Cause.STOPPED)


def of_state(pipeline: str, table: str, state: TableState) -> TableHealth:
    """A table's health as its last commit left it."""
    condition = state.condition
    created, waiting, log = condition.created, condition.waiting, state.log_retention
    return TableHealth(
        table,
        tuple(_alerts_of_state(pipeline, table, state)),
        ok_since=condition.mended_at or (created.at if created else None),
        last_success=condition.loaded_at or state.read_at,
        rows_quarantined=waiting.rows if waiting else 0,
        quarantine_reasons=waiting.reasons if waiting else {},
        compared_at=state.compared_at,
        rows_kept=state.rows_kept,
        log_bytes=log.size if log else None,
        log_limit=log.limit if log else None,
        events=(*filter(None, [created]), *condition.changes),
    )


def as_vanished(table: TableHealth) -> TableHealth:
    """The health of a table that was loaded, and that someone has since dropped in the destination."""
    return _as_lost(table, "The destination no longer has the table.")


def as_emptied(table: TableHealth) -> TableHealth:
    """The same, if someone has deleted all of its rows there."""
    return _as_lost(table, "The destination no longer has any of the table's rows.")


def _as_lost(table: TableHealth, summary: str) -> TableHealth:
    since = table.last_success or dt.datetime.now(dt.timezone.utc)
    return replace(table, alerts=(Alert("vanished", "failed", since, summary, "Run the pipeline again."),))


def without_incidents(table: TableHealth) -> TableHealth:
    return replace(table, alerts=tuple(each for each in table.alerts if each.kind not in _OF_INCIDENTS))


def still_standing(incidents: Incidents, table: TableHealth) -> Incidents:
    """Drop what has ended since: a mismatch by a whole comparison, and the others by a load.

    A table has either failed or is left out, whichever came later.
    """
    failure, mismatch, left_out_at = incidents.failure, incidents.mismatch, incidents.left_out_at
    if failure and table.last_success and table.last_success > failure.at:
        incidents = replace(incidents, failure=None, ended_at=table.last_success)
    if left_out_at and table.last_success and table.last_success > left_out_at:
        incidents = replace(incidents, left_out_at=None, ended_at=table.last_success)
    elif left_out_at and failure and failure.at > left_out_at:
        incidents = replace(incidents, left_out_at=None)
    elif left_out_at:
        incidents = replace(incidents, failure=None)
    if mismatch and table.compared_at and table.compared_at > mismatch.at:
        ended_at = _latest(incidents.ended_at, table.compared_at if mismatch.rows else None)
        incidents = replace(incidents, mismatch=None, ended_at=ended_at)
    return incidents


def with_incidents(pipeline: str, table: TableHealth, incidents: Incidents, error: str) -> TableHealth:
    """Add a table's incidents. `error` is the failure's text, if this machine knows it."""
    alerts = list(table.alerts)
    if incidents.failure:
        alert = failure_alert(pipeline, table.name, incidents.failure, error)
        # No script is known to own a table that never loaded, so none is seen to give it up.
        if table.name and not table.last_success and incidents.failure.cause is not Cause.TABLE_LEFT:
            drop = f"If it is no longer to be loaded, run: {_command(pipeline, 'drop', table.name)}"
            alert = replace(alert, next_step=f"{alert.next_step} {drop}")
        alerts.append(alert)
    if incidents.mismatch and incidents.mismatch.rows:
        alerts.append(_mismatch_alert(pipeline, table.name, incidents.mismatch))
    if incidents.left_out_at:
        next_step = f"Put it back in its script or schedule, or run: {_command(pipeline, 'drop', table.name)}"
        summary = "The table is no longer loaded, so it is going stale."
        alerts.append(Alert(_LEFT_OUT, "warning", incidents.left_out_at, summary, next_step))
    ranked = sorted(alerts, key=lambda alert: STATES.index(alert.state))
    return replace(table, alerts=tuple(ranked), ok_since=_latest(table.ok_since, incidents.ended_at))


def failure_alert(pipeline: str, table: str, failure: Failure, error: str = "") -> Alert:
    checks = _listed(failure.checks)
    summary, next_step = (
        text.format(checks=checks or "a check", drop=_command(pipeline, "drop", table))
        for text in _FAILURES[failure.cause]
    )
    kind = f"{failure.cause.value}_failure"
    return Alert(
        kind, "failed", failure.since, summary, next_step, check=checks, detail=" ".join(error.split())
    )


def unreachable_alert(as_of: dt.datetime, error: DestinationError) -> Alert:
    summary = f"The destination cannot be read, so this is what was known at {when(as_of)}."
    now = dt.datetime.now(dt.timezone.utc)
    return Alert("unreachable", "warning", now, summary, "Mend that, and ask again.", detail=str(error))


def unpublished_alert(since: dt.datetime) -> Alert:
    summary = "A load is committed, but other readers do not see all of it yet."
    return Alert("unpublished", "warning", since, summary, "Run the pipeline again.")


def with_unread_log(found: PipelineHealth, now: dt.datetime) -> PipelineHealth:
    """Warn if runs have stopped while the source keeps its log for them with no limit. No run can say so."""
    tables = [each for each in found.tables.values() if each.log_bytes is not None and each.log_limit is None]
    read_at = _latest(*(each.last_success for each in tables))
    if not read_at or now < read_at + _LOG_UNREAD:
        return found
    summary = f"The source may be filling its disk with all of its log since {when(read_at)}."
    next_step = (
        "Run the pipeline, and set max_slot_wal_keep_size. If the pipeline is retired, run: "
        + _command(found.pipeline_name, "drop")
    )
    alert = Alert("log_unread", "warning", read_at + _LOG_UNREAD, summary, next_step)
    warned = {each.name: replace(each, alerts=(*each.alerts, alert)) for each in tables}
    return replace(found, tables={**found.tables, **warned})


def _alerts_of_state(pipeline: str, table: str, state: TableState) -> Iterator[Alert]:
    for problem in state.problems:
        summary, _, next_step = problem.sentence(pipeline, table).partition(". ")
        yield Alert(problem.kind.value, "warning", problem.since, f"{summary}.", next_step, problem.rows)
    for check, breach in state.condition.breaches.items():
        if breach.since:
            yield _breach_alert(check, breach, breach.since)
    if waiting := state.condition.waiting:
        yield _quarantine_alert(pipeline, table, state, waiting)


def _breach_alert(check: str, breach: Breach, since: dt.datetime) -> Alert:
    if breach.could_not_run:
        next_step = "The run's summary gives the reason. Change or remove the check."
        return Alert("broken_check", "warning", since, f"{check} could not run.", next_step, check=check)
    who = (
        f"{count(breach.rows, 'loaded row')} break{'s' * (breach.rows == 1)}"
        if breach.rows
        else "The table breaks"
    )
    next_step = "Mend the rows in the source, or change the check."
    return Alert("broken_check", "warning", since, f"{who} {check}.", next_step, breach.rows, check)


def _quarantine_alert(pipeline: str, table: str, state: TableState, waiting: Waiting) -> Alert:
    ranked = sorted(waiting.reasons.items(), key=lambda reason: (-reason[1], reason[0]))
    reasons = _listed(f"{rows:,} for {reason}" for reason, rows in ranked)
    summary = f"{count(waiting.rows, 'row')} wait{'s' * (waiting.rows == 1)} in quarantine: {reasons}."
    next_step = (
        f"Mend the rows in the source, or change the check and run: {_command(pipeline, 'replay', table)}"
    )
    lacks_key = (state.cursor and not state.key) or UNFIT_KEY in waiting.reasons
    if state.origin.address and lacks_key:  # then a mended row cannot be told from a new one
        repair = _command(pipeline, "reconcile", table, "--repair")
        next_step = f"Mend the rows in the source or change the check, and run: {repair}"
    return Alert("quarantine", "warning", waiting.since, summary, next_step, waiting.rows)


def _mismatch_alert(pipeline: str, table: str, mismatch: Mismatch) -> Alert:
    counts = {"missing": mismatch.missing, "extra": mismatch.extra, "changed": mismatch.changed}
    kinds = ", ".join(f"{rows:,} {kind}" for kind, rows in counts.items() if rows)
    summary = f"The copy differs from the source in {count(mismatch.rows, 'row')}: {kinds}."
    next_step = f"Run: {_command(pipeline, 'reconcile', table, '--repair')}"
    return Alert(_MISMATCH, "warning", mismatch.since, summary, next_step, mismatch.rows)


def _command(pipeline: str, *words: str) -> str:
    return shlex.join(["sql-source", "pipeline", pipeline, *words])


def _listed(items: Iterable[str]) -> str:
    listed = list(items)
    more = len(listed) - _REASONS_NAMED
    return ", ".join(listed[:_REASONS_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _latest(*moments: dt.datetime | None) -> dt.datetime | None:
    return max(filter(None, moments), default=None)
