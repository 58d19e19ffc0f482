"""Rows from a SQL database."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.sql import visitors

from sql_source.core import tagged
from sql_source.core.change_set import ChangeSet, KeyLookUp, Mode, Origin, Plan, Position
from sql_source.core.chunk import Chunk, Role
from sql_source.core.config import flag
from sql_source.core.errors import CheckFailed, ConfigError
from sql_source.sources.hints import SECTION, Hints
from sql_source.sources.maps import Mapper, behaviour
from sql_source.sources.source import ScanOptions, TableSource
from sql_source.sources.sql import catalog, collations
from sql_source.sources.sql.audit import Audit, AuditedTable, AuditPosition, whole_groups
from sql_source.sources.sql.cursor import Cursor
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log.base import LoggedTable
from sql_source.sources.sql.log.changes import LogChanges, logged_table
from sql_source.sources.sql.log.subscriber import Subscription, remember
from sql_source.sources.sql.reader import Reader
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.sql_read import SqlRead
from sql_source.sources.sql.strategy import ReadStrategy


class SqlTableSource(TableSource):
    def __init__(
        self,
        database: Database,
        origin: Origin,
        select: Callable[[Hints], Selection],
        expect: Callable[[], None] = lambda: None,
        forget: Callable[[], None] = lambda: None,
        departed: Callable[[Collection[str], str], set[str]] | None = None,
        *,
        is_adapted: bool = False,
    ) -> None:
        """`select` reflects the table or query, when a run opens it. A query has no `departed`.

        If it `is_adapted`, `select` calls the user's code.
        """
        self.database, self.origin, self._is_adapted = database, origin, is_adapted
        self._select, self._expect, self._forget = select, expect, forget
        self._departed, self.is_catalogued = departed, departed is not None
        self._reader, self._strategy = Reader(database), ReadStrategy()
        self._altered: set[str] = set()

    @property
    def max_parallel(self) -> int:
        return self.database.max_connections if self.database.allows_threads else 1

    def gains_from_threads(self) -> bool:
        return not self._is_adapted and self.database.is_distant and self.database.open_connections() > 1

    @property
    def serves_any_thread(self) -> bool:
        return self.database.has_own_pool

    def announce(self) -> None:
        self._expect()

    def departed(self, tables: Collection[str], schema: str) -> set[str]:
        return self._departed(tables, schema) if self._departed else set()

    def changes(self, options: ScanOptions) -> ChangeSet:
        hints, reader, last = options.hints, self._reader, options.position.data
        reader.fast = options.config.value(*SECTION, "fast_reader", kind=flag, default=True)
        reader.recall(last.get("extents", {}))
        if hints.changes == "log" or "log" in last:
            remember(self.database)
        table = self._select(hints)
        if not hints.included_columns:
            catalog.refuse_hidden_columns(table)
        chosen = table.only(hints.chosen(table.schema))
        plan = self._plan(table, chosen.schema.key, options)
        # A position holds only for the rows that it was taken on, loaded in the same way.
        definition = {"query": _fingerprint(table), "disposition": plan.disposition, "key": sorted(plan.key)}
        is_same = _is_defined_as(last, definition, table)
        saved = last if is_same and plan.disposition != "replace" else {}

        is_audited = options.is_whole or (bool(options.folder) and _is_audited(options, plan))
        cursor = self._cursor(table, plan, options, saved, is_audited)
        read = SqlRead(reader, None, Mapper(hints, plan), frozenset(chosen.schema.names))
        follows_log = is_audited and hints.changes == "log" and not cursor and bool(options.subscriber)
        audit = self._audit(chosen, read, cursor, options, saved, follows_log) if is_audited else None
        log = self._log(chosen, read, options, saved, audit) if audit and follows_log else None
        rows = self._rows_to_read(table, plan, options, cursor, audit)
        has_audited_rows = bool(audit and audit.is_whole and cursor and cursor.has_floor)
        empties_groups = bool(options.loaded and plan.merge_key and not plan.key)
        mapper = replace(read.mapper, rejects_keys=audit.rejects_keys if audit else empties_groups)
        read = replace(
            read, cursor=cursor, mapper=mapper, role=Role.AUDITED if has_audited_rows else Role.UPSERT
        )

        def fingerprint() -> str:
            facts = repr((rows.schema, chosen.schema.names, plan, saved))
            return _digest(self.origin, _fingerprint(rows), facts, _behaviour(hints, rows))

        def position(marks: list[Any]) -> Position:
            learned = {"extents": reader.remembered()}
            if audit and plan.mode is not Mode.BACKFILL:
                learned["audit"] = audit.position.to_json()
            if log:
                learned["log"] = log.subscription.to_json()
            if plan.mode is Mode.BACKFILL or options.is_whole:
                return replace(options.position, data={**last, **learned})
            data = {"definition": definition, "audit": saved.get("audit"), **learned}
            if hints.names_key and plan.merges and plan.has_unique_key:
                data["unique_key"] = sorted(plan.key)  # it must stay so, if the source drops its index
            if not cursor:
                return Position(data)
            moved = cursor.advanced(marks)
            return Position({**data, "cursor": moved}, cursor.column.name, moved["mark"])

        if audit and options.folder and options.folder.exists():
            audit.forget_versions()
        if log and not log.is_whole:
            return log.by_key(position)
        if log and options.folder and options.folder.exists():
            log.forget_position()
        pieces = self._strategy.pieces(read, table, rows, options, fingerprint)
        chunks = self._strategy.in_pieces(pieces) if pieces else self._strategy.at_once(read, rows, options)
        changes = ChangeSet(
            rows.schema,
            # Only the source can order text, so then the order of arrival tells which version is the newest.
            replace(plan, cursor=None) if cursor and not cursor.is_ordered_here and plan.merges else plan,
            audit.chunks(chunks) if audit else chunks,
            position,
            audit=(lambda: audit.report) if audit else None,
            notes=_notes(hints, plan),
            rows_excluded=cursor.count_excluded() if cursor and options.folder else 0,
            is_redefined=bool(last.keys() & {"definition", "identity"}) and not is_same,
            is_in_order=not pieces and not (audit and not audit.is_whole),
            look_up=self._look_up(table, plan.key) if plan.merges and options.folder else None,
        )
        return log.compared(changes) if log else changes

    def described(self, hints: Hints) -> Selection:
        """The table or query as it stands now, with all of its columns."""
        return self._select(hints)

    def logged_table(self, hints: Hints) -> LoggedTable | None:
        """The table as the server's log knows it, if its changes are to come from there."""
        if not (hints.changes == "log" and hints.scans):
            return None
        table = self._select(hints)
        plan = hints.plan(table.schema)
        return logged_table(table, plan.key) if plan.merges else None

    def rewind(self, position: Position) -> Position:
        return Position(
            {name: value for name, value in position.data.items() if name not in ("cursor", "log")}
        )

    def query(self, sql: str) -> pa.Table:
        reader = Reader(self.database)
        selection = catalog.select_query(self.database, "the query", sql)
        selection = reader.sized(selection, self.database.dialect.doubtful(selection))
        tables = [chunk.data.select(selection.schema.names) for chunk in reader.chunks(selection)]
        return pa.concat_tables([Chunk.empty(selection.schema.columns).data, *tables])

    def interrupt(self) -> None:
        self.database.interrupt()

    def close(self) -> None:
        self._forget()
        self._reader, self._strategy = Reader(self.database), ReadStrategy()
        self.database.close()

    def _plan(self, table: Selection, declared_key: tuple[str, ...], options: ScanOptions) -> Plan:
        """A table that was merged stays so if the source drops its key, for as long as that key is unique."""
        hints, key = options.hints, declared_key
        if not key and hints.incremental and hints.disposition != "append" and not hints.names_key:
            key = tuple(options.merged_on)
            if lost := set(key) - set(hints.chosen(table.schema)):
                raise ConfigError(
                    f"The table was merged on {', '.join(key)}, but {min(lost)} is no longer read. Put it "
                    "back, name another primary_key, or start again with refresh='drop_data'."
                )
        plan = hints.plan(replace(table.schema, key=key))
        if plan.has_versions and table.is_table and not hints.yields:  # a named key may be unique too
            indexes = table.unique_keys if self.database.dialect.enforces_keys else ()
            declared_key = next((index for index in indexes if set(index) <= set(plan.key)), ())
            if declared_key or options.position.data.get("unique_key") == sorted(plan.key):
                plan = replace(plan, key_kind="unique")
        # A view or a query may show only a window of its rows, and a policy only some.
        if not table.must_be_complete or (hints.incremental and not table.is_table):
            plan = replace(plan, on_delete="keep")
        if plan.merges and any(
            self.database.dialect.may_fold(table.schema.column(name)) for name in plan.key
        ):
            plan = replace(plan, may_fold_keys=True)
        if not (plan.has_unique_key and plan.matches_rows and self._repeats(table, plan.key, declared_key)):
            return plan
        if plan.merges:
            raise CheckFailed(
                f"Different rows of the source share a value of the key ({', '.join(plan.key)}), so a row "
                "would be lost. Mend those rows, choose another primary_key, or append with primary_key=()."
            )
        return replace(plan, key_kind="versioned")

    def _repeats(self, table: Selection, key: Sequence[str], declared_key: Sequence[str]) -> bool:
        """Whether several rows share a key. A warehouse enforces none, and SQLite lets NULLs repeat."""
        if declared_key and self.database.dialect.enforces_keys:
            nullable = [table.column(name) for name in declared_key if table.schema.column(name).nullable]
            if not nullable:
                return False
            table = table.where(sa.or_(*(column.is_(None) for column in nullable)))
        repeated = table.select(sa.literal_column("1")).group_by(*map(table.column, key))
        with self.database.reading(table) as connection:
            return connection.execute(repeated.having(sa.func.count() > 1).limit(1)).first() is not None

    def _look_up(self, table: Selection, key: Sequence[str]) -> KeyLookUp | None:
        keys = table.only(key)

        def look_up(old: pa.Table, new: pa.Table) -> list[str]:
            return collations.respelled(self.database, keys, old.rename_columns(key), new)

        return look_up if collations.is_loose(self.database, keys) else None

    def _cursor(
        self, table: Selection, plan: Plan, options: ScanOptions, saved: Mapping[str, Any], is_audited: bool
    ) -> Cursor | None:
        if not (options.hints.incremental and plan.cursor):
            return None
        unsized = {plan.cursor} & table.unsized if "cursor" not in saved else ()
        mark = {} if options.is_whole else saved.get("cursor", {})
        sized, floor = self._reader.sized(table, unsized), options.loaded_until if is_audited else None
        return Cursor(options.hints.incremental, self.database, sized, mark, is_audited, floor)

    def _audit(
        self,
        rows: Selection,
        read: SqlRead,
        cursor: Cursor | None,
        options: ScanOptions,
        saved: Mapping[str, Any],
        follows_log: bool,
    ) -> Audit:
        def stream(read: SqlRead, rows: Selection) -> Generator[Chunk, None, None]:
            return ReadStrategy().at_once(read, rows, options)

        def identity() -> str:
            # A value may widen its column, and the loaded ones then have DuckDB's spelling, not the source's.
            columns = [(c.name, c.source_type, c.type) for c in read.reader.sized(rows, ()).schema.columns]
            # Another on_delete is for the rows kept so far too, and only a whole comparison finds all.
            return _digest(self.origin, rows.identity, columns, options.hints.on_delete)

        # It is cut short, so that a salt cannot be found from it.
        maps = _digest(_behaviour(options.hints, rows))[:6]
        table = AuditedTable(rows, read.mapper.plan, cursor, identity, maps, self._altered, read, stream)
        last = (options.position.data or options.discarded.data).get("audit")
        position = AuditPosition.from_json(last) if last else AuditPosition()
        if not saved:
            # The table is redefined or starts anew, but new maps are still told from the last run's.
            position = AuditPosition(maps=position.maps)
        # Beside the log an audit is needed only to compare every row, which it does when it has no version.
        return Audit(table, options, replace(position, version=None) if follows_log else position)

    def _log(
        self, rows: Selection, read: SqlRead, options: ScanOptions, saved: Mapping[str, Any], audit: Audit
    ) -> LogChanges:
        assert options.subscriber
        table = logged_table(rows, read.mapper.plan.key)
        found = options.subscriber.report(self.database, table, Subscription.of(Position(saved)))
        return LogChanges(found, rows, read, options, must_compare=not (options.loaded and audit.is_current))

    def _rows_to_read(
        self, table: Selection, plan: Plan, options: ScanOptions, cursor: Cursor | None, audit: Audit | None
    ) -> Selection:
        hints = options.hints
        chosen = hints.chosen(table.schema)
        if cursor:
            can_compare = cursor.is_ordered_here and plan.cursor in chosen and not plan.is_mapped
            in_order, is_whole = plan.has_versions and not can_compare, bool(audit and audit.is_whole)
            rows = replace(
                cursor.narrow(hints.limit, in_order=in_order, is_whole=is_whole), schema=table.schema
            )
            if plan.merge_key and (cursor.is_bounded or (cursor.has_floor and not is_whole)):
                rows = whole_groups(table, rows, plan.merge_key)
                rows = cursor.in_order(rows) if in_order or plan.row_order else rows
        elif audit:
            rows = audit.changed_rows
        else:
            rows = table if hints.limit is None else table.first(hints.limit)
        wanted = plan.key if options.keys_only and plan.key and not hints.steps else chosen
        return rows.only({*wanted, *([plan.cursor] if plan.cursor else [])})


def _is_audited(options: ScanOptions, plan: Plan) -> bool:
    """A backfill or a limited read is not. A table with no cursor has no other way to find changes."""
    hints = options.hints
    is_increment = plan.mode is Mode.INCREMENT and plan.disposition != "replace" and hints.limit is None
    if plan.merge_key and not hints.incremental:  # each run reads every group anyway
        return False
    return is_increment and bool(hints.audit_limit or not plan.cursor or options.loaded_until)


def _notes(hints: Hints, plan: Plan) -> list[str]:
    if hints.scans and plan.disposition == "replace":
        return ["It has no key to find changes by, so it is copied whole."]
    return []


def _behaviour(hints: Hints, rows: Selection) -> list[Any]:
    return [behaviour(step.fn, set(rows.schema.names)) for step in hints.steps]


def _fingerprint(selection: Selection) -> str | None:
    """Tells the rows of one query from those of another, whichever columns they have. None is a whole table.

    It goes by the query's own parts, since compiled SQL may change with SQLAlchemy's version.
    """
    if not (selection.filters or hasattr(selection.source, "element")):
        return None
    parts = visitors.iterate(selection.select(selection.source.c[0]))
    return _digest(*map(_described, parts))


def _described(part: Any) -> list[str]:
    if isinstance(part, sa.BindParameter):
        return [repr(part.effective_value)]
    words = [getattr(part, name, None) for name in ("__visit_name__", "schema", "name", "text", "isouter")]
    operator = getattr(part, "operator", None) or getattr(part, "modifier", None)
    words.append(getattr(operator, "opstring", None) or getattr(operator, "__name__", None))
    # A name that SQLAlchemy made up holds an object's address.
    return [str(word) for word in words if isinstance(word, str | bool) and not str(word).startswith("%(")]


def _is_defined_as(position: Mapping[str, Any], definition: Mapping[str, Any], table: Selection) -> bool:
    if "identity" not in position:
        return position.get("definition") == definition
    # Up to format 2, the state held a digest of the compiled query.
    compiled = table.select(table.source.c[0]).compile()
    query = f"{compiled} {compiled.params}" if definition["query"] else ""
    return bool(position["identity"] == _digest(query, definition["disposition"], definition["key"]))


def _digest(*facts: Any) -> str:
    return hashlib.sha256(tagged.dumps(facts).encode()).hexdigest()[:16]
