"""MySQL and MariaDB, where every change to a table's shape commits at once.

So a table that changes shape is built aside, and swapped in by one RENAME TABLE. That statement first commits
the open transaction, which holds the other tables' rows, the state, and a note of the swap. No client can die
between the two. If the server gives up on the swap, whoever opens the dataset next finishes it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGTEXT

from sql_source.core import duck, types
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.load.store import STAGE_PREFIX
from sql_source.stores import catalog, lending
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.edits import Edit
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore

_STATEMENT_BYTES = 2**20
_INDEX_CHARACTERS = 700  # InnoDB indexes 3,072 bytes, at four a character
_MOST_DECIMALS = 30
_ODD_YEARS = (
    "infinite dates, or years outside 1 to 9999",
    "NOT isfinite({0}) OR year({0}) NOT BETWEEN 1 AND 9999",
)
_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_BACKSLASH_ESCAPES,NO_ENGINE_SUBSTITUTION"
_TIES = """
    SELECT event_object_table FROM information_schema.triggers WHERE event_object_schema = :schema
    UNION SELECT table_name FROM information_schema.referential_constraints WHERE constraint_schema = :schema
    UNION SELECT referenced_table_name FROM information_schema.referential_constraints
    WHERE unique_constraint_schema = :schema
"""
_NOT_TRANSACTIONAL = """
    SELECT table_name FROM information_schema.tables JOIN information_schema.engines USING (engine)
    WHERE table_schema = :schema AND transactions != 'YES'
"""


class MySqlStore(SqlStore):
    declared: Any = {  # noqa: RUF012
        **{name: f"{name[1:]} UNSIGNED" if name.startswith("U") else name for name in types.INTEGERS},
        **{name: name for name in ("DECIMAL", "DOUBLE", "DATE")},
        "TIMESTAMP": "DATETIME(6)",
        "VARCHAR": "LONGTEXT",
        "BLOB": "LONGBLOB",
    }
    lacks: ClassVar[Any] = {
        "DOUBLE": ("NaN, infinity or -0.0", "NOT isfinite({0}) OR ({0} = 0 AND signbit({0}))"),
        "DATE": _ODD_YEARS,
        "TIMESTAMP": _ODD_YEARS,
    }
    lossy = r"^(CHAR|BINARY|BIT|ENUM|SET|YEAR|JSON|DOUBLE\()|^DATETIME(?!\(6\))"
    create_index = "CREATE INDEX"
    drop_temporary_table = "DROP TEMPORARY TABLE"  # a plain DROP would commit

    def _name_problem(self, name: str) -> str | None:
        if len(name) > 64:
            return "it is over 64 characters long"
        return "it ends in a space, or holds an emoji" if name.endswith(" ") or max(name) > "\uffff" else None

    def _note_type(self) -> Any:
        return LONGTEXT

    def _carrier(self, table: str, column: Column) -> str:
        _, decimals = types.digits(column.type) or (0, 0)
        return "VARCHAR" if decimals > _MOST_DECIMALS else super()._carrier(table, column)

    def _use_dataset(self, connection: sa.Connection) -> None:
        connection.detach()  # so that no one else inherits the session
        run(connection, f"USE {self.quote(self.dataset)}")

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """The lock is the session's, since one in a transaction would end at the first DDL."""
        name, patience = (
            f"sql_source_{hashlib.sha256(self.dataset.encode()).hexdigest()[:32]}",
            self.server.patience,
        )
        with self.server.transaction("write to it") as connection:
            self._use_dataset(connection)
            if not run(connection, f"SELECT GET_LOCK('{name}', {patience})").scalar():
                raise DestinationError(
                    f"Another run was still writing to {self.dataset} in {self.location} after {patience:g} s. "
                    "Run again, or wait longer with lock_timeout."
                )
            wait = max(int(patience), 1)
            run(
                connection,
                f"SET sql_mode = '{_MODE}', lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}",
            )
            self._packet_bytes = run(connection, "SELECT @@max_allowed_packet").scalar_one()
            self._swap(connection)
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.transaction("list its tables") as connection:
            notes = self.catalog.notes(connection) if catalog.NAME in self.catalog.names(connection) else {}
            if not any(name.startswith(STAGE_PREFIX) for name in notes):
                return self.catalog.describe(connection)
        with self._locked() as connection:
            return self.catalog.describe(connection)

    def _publish(self, connection: sa.Connection, changes: Sequence[tuple[Edit, StoredTable]]) -> None:
        self._refuse_unsafe(connection, changes)
        renames: list[tuple[str, str]] = []
        targets: list[tuple[str, Edit, StoredTable]] = []
        for edit, table in changes:  # all DDL comes first
            name = table.name
            if self._is_swapped(edit, table):
                name = self.scratch()
                renames += [(table.name, self.scratch())] if edit.before else []
                renames += [(name, table.name)] if table.columns else []
            if table.columns:
                self._prepare(connection, name, edit, table)
                targets.append((self.label(name), edit, table))
        if renames:
            # This table is renamed with the others, so it tells whether the swap has happened.
            run(connection, f"CREATE TABLE {self.label(witness := self.scratch())} (x INT)")
            self.catalog.note(connection, witness, [*renames, (witness, self.scratch())])
        for target, edit, table in targets:
            self._fill(connection, target, edit, table)

    def _finish(self, connection: sa.Connection, changes: Sequence[tuple[Edit, StoredTable]]) -> None:
        super()._finish(connection, changes)
        self._swap(connection)

    def _is_swapped(self, edit: Edit, table: StoredTable) -> bool:
        return not self._is_kept(edit, table) or bool(self._added(edit, table))

    def _prepare(self, connection: sa.Connection, name: str, edit: Edit, table: StoredTable) -> None:
        target, old = self.label(name), self.label(table.name)
        is_copied = name != table.name and self._is_kept(edit, table)
        if is_copied:
            run(connection, f"CREATE TABLE {target} LIKE {old}")
        self._shape(connection, target, edit, table)
        self._index(connection, target, edit, table)
        if is_copied and edit.before and not edit.replace:
            names = ", ".join(map(self.quote, edit.before.names))
            run(connection, f"INSERT INTO {target} ({names}) SELECT {names} FROM {old}")

    def _swap(self, connection: sa.Connection) -> None:
        """Carry out a swap that has been noted, and drop what was left aside."""
        noted = {n: note for n, note in self.catalog.notes(connection).items() if n.startswith(STAGE_PREFIX)}
        for witness in noted.keys() & set(self.catalog.names(connection)):
            pairs = ", ".join(f"{self.label(old)} TO {self.label(new)}" for old, new in noted[witness])
            run(connection, f"RENAME TABLE {pairs}")
        for witness in noted:
            self.catalog.note(connection, witness, None)
        if aside := [name for name in self.catalog.names(connection) if name.startswith(STAGE_PREFIX)]:
            run(connection, f"DROP TABLE {', '.join(map(self.label, aside))}")

    def _refuse_unsafe(self, connection: sa.Connection, changes: Sequence[tuple[Edit, StoredTable]]) -> None:
        def tables(query: str) -> set[str]:
            return set(connection.scalars(sa.text(query), {"schema": self.dataset}))

        swapped = {table.name for edit, table in changes if edit.before and self._is_swapped(edit, table)}
        for name in swapped and swapped & tables(_TIES):
            raise DestinationError(
                f"{name} must be rebuilt, which would lose its triggers and foreign keys. Drop those first."
            )
        for name in {table.name for edit, table in changes if self._is_kept(edit, table)} & tables(
            _NOT_TRANSACTIONAL
        ):
            raise DestinationError(f"{name} cannot roll a load back. Run ALTER TABLE {name} ENGINE = InnoDB.")

    def _create(
        self, connection: sa.Connection, create: str, target: str, columns: Sequence[Carried]
    ) -> None:
        options = "ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin"
        run(connection, f"{create} {target} ({', '.join(map(self._definition, columns))}) {options}")

    def _insert(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        """DuckDB spells the rows. LOAD DATA LOCAL is off on many servers, and turns errors into warnings."""
        start = f"INSERT INTO {target} ({', '.join(self.quote(column.name) for column in columns)}) VALUES "
        spelled = f"SELECT concat('(', concat_ws(',', {', '.join(map(_literal, columns))}), ')') FROM {rows}"
        for batch in lending.batches(self, spelled):
            for values in _packed(batch.column(0).to_pylist()):
                if len((statement := start + values).encode()) >= self._packet_bytes - 16:
                    raise DestinationError(
                        f"A row is larger than the {self._packet_bytes:,} bytes that {self.location} takes. "
                        "Raise the server's max_allowed_packet."
                    )
                run(connection, statement)

    def _deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        return f"DELETE t FROM {keys} m JOIN {target} t ON {self._match('t', equal, null)}"

    def _equal(self, column: Carried, left: str, right: str) -> str:
        if column.carrier != "VARCHAR":
            return f"{left} = {right}"
        # Even a binary collation ignores trailing spaces. The loose comparison is there for the index.
        exact = f"CAST(CONVERT({left} USING utf8mb4) AS BINARY) = CAST({right} AS BINARY)"
        return f"{left} = {right} AND {exact}"

    def _index_parts(self, columns: Sequence[Carried]) -> list[str]:
        prefix = f"({min(_INDEX_CHARACTERS // len(columns), 191)})"
        return [self.quote(c.name) + prefix * (c.carrier in ("VARCHAR", "BLOB")) for c in columns[:16]]


def _literal(column: Carried) -> str:
    name = duck.quote(column.name)
    if column.carrier == "BLOB":
        text = f"'X''' || hex({name}) || ''''"
    elif column.carrier in types.INTEGERS or column.carrier.startswith("DECIMAL"):
        text = f"CAST({name} AS VARCHAR)"
    else:
        text = f"'''' || replace(CAST({name} AS VARCHAR), '''', '''''') || ''''"
    return f"coalesce({text}, 'NULL')"


def _packed(rows: list[str]) -> Iterator[str]:
    """Rows joined into texts of about a megabyte. A larger row goes alone."""
    start = size = 0
    for place, row in enumerate(rows):
        if size and size + len(row) > _STATEMENT_BYTES // 4:
            yield ",".join(rows[start:place])
            start, size = place, 0
        size += len(row)
    if size:
        yield ",".join(rows[start:])


STORE = MySqlStore
