"""Take a change set's chunks into the workspace, and run the row checks on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sql_source.checks import ChunkEvaluator, Hook, Suite
from sql_source.core import duck
from sql_source.core.audit import AuditReport, Coverage, ProblemKind
from sql_source.core.change_set import ChangeSet, Plan
from sql_source.core.chunk import AUDITED, FAILED, LOAD_ID, POSITION, WORKING, Chunk, Evaluation, Role
from sql_source.core.errors import ConfigError
from sql_source.sources.column_names import ColumnNames
from sql_source.staging.copy import Copy
from sql_source.workspace.stage import Stage


@dataclass(frozen=True)
class Ingestion:
    """What `ingest` needs besides the rows."""

    names: ColumnNames
    suite: Suite
    hooks: Sequence[Hook]
    load_id: str
    on_chunk: Callable[[Chunk], None]
    cleanup: ExitStack  # closing it drops the stages


@dataclass(frozen=True)
class Staged:
    """A change set in the workspace, under the destination's column names."""

    plan: Plan
    upserts: Stage
    rejected: Stage | None  # rows that the row checks sent straight to the quarantine
    deletes: Stage | None
    listing: Stage | None
    names: dict[str, str]  # each column's name in the source -> its name in the destination
    source_columns: Sequence[str]
    altered: Sequence[str]  # those of them that were changed or dropped on the way
    evaluation: Evaluation  # of the upserts and the rejected rows. If it is fatal, the read was cut short
    audit: AuditReport
    rows_audited: int  # of the upserts, those that only the audit read
    marks: list[Any]
    is_guess: bool  # no row came through the maps, so the columns are those from before them

    @property
    def has_every_row(self) -> bool:
        """Whether each row of the source is among the upserts, or in the listing if it is out of bounds."""
        is_whole = self.plan.mode.is_whole or self.audit.coverage is Coverage.ROWS
        return is_whole and bool(self.listing or not self.audit.is_bounded)


@dataclass
class _Seen:
    """What the chunks have shown so far."""

    rows: int = 0
    rows_audited: int = 0
    is_repeatable: bool = True
    evaluation: Evaluation = field(default_factory=Evaluation)
    marks: list[Any] = field(default_factory=list)
    altered: set[str] = field(default_factory=set)
    last_empty: Chunk | None = None


def ingest(changes: ChangeSet, copy: Copy, job: Ingestion) -> Staged:
    plan, seen = changes.plan, _Seen()
    upserts = _new_stage(
        copy,
        job,
        may_become_table=copy.is_replaced and plan.disposition != "scd2",
        keeps_all_rows=copy.is_replaced and not (job.suite.quarantines or job.hooks or plan.delete_marker),
    )
    rejected = _new_stage(copy, job, may_become_table=True)
    keys: dict[Role, Stage] = {}
    # Rows that are loaded already, or are old versions, must be dropped before they can be judged.
    is_evaluated = copy.is_replaced and not (plan.has_versions or plan.delete_marker)
    is_numbered = plan.has_versions or job.suite.needs_arrival_order
    # Hooks must see every row, and a map's columns have no sure types until its last row.
    rejects_early = not (job.hooks or plan.is_mapped)

    with closing(changes.chunks) as chunks, closing(ChunkEvaluator(job.suite)) as evaluator:
        for chunk in map(job.names.renamed, chunks):
            job.on_chunk(chunk)
            if chunk.role in (Role.DELETE, Role.LISTING):
                keys[chunk.role] = keys.get(chunk.role) or _new_stage(copy, job)
                keys[chunk.role].add(chunk)
                continue
            seen.marks.append(chunk.mark)
            seen.altered.update(chunk.altered)
            if not (rows := len(chunk.data)):
                seen.last_empty = chunk
                continue
            evaluation = evaluator.evaluate(chunk) if is_evaluated else Evaluation()
            if changes.audit and not copy.is_replaced:
                is_audited = chunk.role is not Role.UPSERT
                chunk = chunk.numbered(AUDITED, np.full(rows, is_audited, np.int64))
                seen.rows_audited += rows * is_audited
                seen.is_repeatable &= chunk.role is not Role.UNREPEATABLE
            if is_numbered:
                chunk = chunk.numbered(POSITION, np.arange(seen.rows, seen.rows + rows, dtype=np.int64))
            if evaluation.reasons is not None and rejects_early and _has_final_columns(chunk):
                chunk, bad = _split(chunk, evaluation.reasons, job.load_id)
                rejected.add(bad)
            upserts.add(chunk)
            seen.rows, seen.evaluation = seen.rows + rows, seen.evaluation + evaluation
            if evaluation.is_fatal:
                break

    shape, table = copy.state.shape, copy.schema
    known = [column for column in table.columns if column.name in shape.columns] if table and shape else []
    if not seen.rows:
        assert seen.last_empty
        upserts.add(Chunk.empty(known) if plan.is_mapped and known else seen.last_empty)
    for stage in (upserts, *keys.values(), *([rejected] if rejected.rows else [])):
        stage.finish()
    given, report = job.names.given, changes.audit() if changes.audit else AuditReport()
    plan = _in_staged_columns(plan, upserts, given, seen.altered)
    if plan.order and not changes.is_in_order:
        upserts.sort(plan.order)
    return Staged(
        plan,
        upserts,
        rejected if rejected.rows else None,
        keys.get(Role.DELETE),
        keys.get(Role.LISTING),
        names=given,
        source_columns=[given[name] for name in changes.schema.names],
        altered=sorted(given[name] for name in seen.altered),
        evaluation=seen.evaluation,
        audit=report if seen.is_repeatable else replace(report, hold=ProblemKind.UNREPEATABLE_MAP),
        rows_audited=seen.rows_audited,
        marks=seen.marks,
        is_guess=plan.is_mapped and not (seen.rows or known),
    )


def _new_stage(
    copy: Copy, job: Ingestion, *, may_become_table: bool = False, keeps_all_rows: bool = False
) -> Stage:
    stage = copy.store.stage(may_become_table=may_become_table, keeps_all_rows=keeps_all_rows)
    return job.cleanup.enter_context(closing(stage))


def _has_final_columns(chunk: Chunk) -> bool:
    """Rows with working columns are yet to be compared, and a column with no values has no sure type."""
    return not any(field.name in WORKING or field.type == pa.null() for field in chunk.data.schema)


def _split(chunk: Chunk, reasons: pa.ChunkedArray, load_id: str) -> tuple[Chunk, Chunk]:
    """The good rows, and the bad ones in the quarantine's columns."""
    data, is_bad = chunk.data, pc.is_valid(reasons)
    bad = data.append_column(FAILED.name, reasons).filter(is_bad)
    with duck.calculator() as db:
        load_ids = duck.to_arrow(db, f"SELECT {duck.literal(load_id)} FROM range({len(bad)})")[0]
    bad = bad.add_column(data.num_columns, LOAD_ID.name, load_ids)
    return (
        replace(chunk, data=data.filter(pc.invert(is_bad))),
        replace(chunk, data=bad, columns=(*chunk.columns, LOAD_ID, FAILED)),
    )


def _in_staged_columns(plan: Plan, stage: Stage, names: dict[str, str], altered: set[str]) -> Plan:
    """The plan in the destination's names, for the columns that came through the maps."""
    staged = {column.name for column in stage.columns}
    final = plan.renamed({source: name for source, name in names.items() if name in staged})
    has_cursor = plan.cursor not in altered
    if plan.merges and not final.key:
        raise ConfigError(
            f"The key ({', '.join(plan.key)}) is not among the loaded columns, so rows cannot be merged. "
            "Keep those columns, masked if need be, or name another primary_key."
        )
    if lost := [name for name in plan.merge_key if name in altered or names[name] not in staged]:
        raise ConfigError(f"The merge key {lost[0]} is dropped or changed on the way. Load it as it is.")
    if plan.delete_marker and stage.rows and not final.delete_marker:
        raise ConfigError(f"The hard_delete column {plan.delete_marker} is not among those loaded. Keep it.")
    if (
        plan.mode.overlaps
        and plan.disposition == "append"
        and not (final.key or plan.merge_key or has_cursor)
    ):
        raise ConfigError(
            f"The cursor {plan.cursor} is dropped or changed on the way, and the table has no key, so a "
            "row that is read again would look new. Keep the cursor, or name a primary_key."
        )
    return final if has_cursor else replace(final, cursor=None)
