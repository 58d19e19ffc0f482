"""Values that no fitting type can hold. They load as NULL, and their text goes to `_sql_source_unfit`."""

from __future__ import annotations

from sql_source.core import duck
from sql_source.core.chunk import UNFIT
from sql_source.core.duck import literal, quote
from sql_source.load import journal, sets, versions
from sql_source.load.plan import Plan
from sql_source.load.quarantine import FAILED, UNFIT_KEY, Quarantine
from sql_source.load.stage import Stage
from sql_source.load.store import Rows, Write

_NOTES = quote(UNFIT.name)


class UnfitValues:
    """Those that one run records for one table."""

    def __init__(self, stage: Stage, table: str, plan: Plan, *, reset: bool) -> None:
        self.count = 0
        self._stage, self._table, self._plan, self._reset = stage, table, plan, reset
        self._found: list[str] = []

    def note_keyed_rows(self, quarantine: Quarantine) -> None:
        """Call it before held rows are dropped: a row whose unfit text has changed looks like its copy."""
        stage, store = self._stage, self._stage.store
        if not (self._plan.key and stage.has(UNFIT)):
            return
        lacks_key, reason = versions.lacks_key(stage, self._plan), f"{literal([UNFIT_KEY])} AS {FAILED.name}"
        set_aside, rows = stage.table(f"(SELECT *, {reason} FROM {stage.name} WHERE {lacks_key})")
        stage.rows -= duck.scalar(stage.db, f"DELETE FROM {stage.name} WHERE {lacks_key}")
        quarantine.add(set_aside, rows)
        self._add(self._entries(set_aside))
        entries = self._entries(stage.name)
        if journal.UNFIT.name in store.tables() and not self._reset:
            entries = sets.without(entries, store.relation(journal.UNFIT.name), journal.UNFIT.names[1:])
        self._add(entries)

    def note_keyless_rows(self) -> None:
        if self._stage.has(UNFIT) and not self._plan.key:
            self._add(self._entries(self._stage.name))

    def writes(self, load_id: str) -> list[Write]:
        rows = f"(SELECT {literal(load_id)} AS load_id, * FROM {sets.together(*self._found)})"
        return [Write(journal.UNFIT, Rows(rows, journal.UNFIT.names))] if self.count else []

    def _add(self, entries: str) -> None:
        table, rows = self._stage.table(entries)
        self._found.append(table)
        self.count += rows

    def _entries(self, rows: str) -> str:
        pairs = ", ".join(f"{literal(name)}, {quote(name)}" for name in self._plan.key)
        return f"""(
            SELECT {literal(self._table)} AS table_name, row_key, entry.key AS column_name, entry.value
            FROM (
                SELECT {f"json_object({pairs})" if pairs else "NULL::JSON"} AS row_key,
                    unnest(map_entries({_NOTES}::JSON::MAP(VARCHAR, VARCHAR))) AS entry
                FROM {rows} WHERE {_NOTES} NOTNULL
            )
        )"""
