"""MySQL and MariaDB, where every change to a table's shape commits at once.

So a table that changes shape is built aside, and swapped in by one RENAME TABLE. That statement first commits
the open transaction, which holds the other tables' rows, the state, and a note of the swap. If the server
then gives up on the swap, whoever opens the dataset next finishes it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property

import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.load.store import STAGE_PREFIX
from sql_source.stores.capacity import ODD_FLOATS, ODD_YEARS, Capacity
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore
from sql_source.stores.writer import Job, Writer

_CAPACITY = Capacity(
    declared={
        **{name: f"{name[1:]} UNSIGNED" if name.startswith("U") else name for name in types.INTEGERS},
        **{name: name for name in ("DECIMAL", "DOUBLE", "DATE")},
        "TIMESTAMP": "DATETIME(6)",
        "VARCHAR": "LONGTEXT",
        "BLOB": "LONGBLOB",
    },
    lacks={"DOUBLE": ODD_FLOATS, "DATE": ODD_YEARS, "TIMESTAMP": ODD_YEARS},
    lossy=r"^(CHAR|BINARY|BIT|YEAR|DOUBLE\()|^DATETIME(?!\(6\))",
)
_MOST_DECIMALS = 30
_STATEMENT_CHARACTERS = 2**18
_INDEX_CHARACTERS = 700  # InnoDB indexes 3,072 bytes, at four a character
_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_BACKSLASH_ESCAPES,NO_ENGINE_SUBSTITUTION"
_TIED = """
    SELECT event_object_table FROM information_schema.triggers WHERE event_object_schema = :schema
    UNION SELECT table_name FROM information_schema.referential_constraints WHERE constraint_schema = :schema
    UNION SELECT referenced_table_name FROM information_schema.referential_constraints
    WHERE unique_constraint_schema = :schema
"""
_CASCADING = """
    SELECT referenced_table_name FROM information_schema.referential_constraints
    WHERE unique_constraint_schema = :schema AND delete_rule NOT IN ('RESTRICT', 'NO ACTION')
"""
_NOT_TRANSACTIONAL = """
    SELECT table_name FROM information_schema.tables JOIN information_schema.engines USING (engine)
    WHERE table_schema = :schema AND transactions != 'YES'
"""


class MySqlWriter(Writer):
    drop_keys = "DROP TEMPORARY TABLE"  # a plain DROP would commit
    table_options = "ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin"

    def publish(self, jobs: Sequence[Job]) -> None:
        self._refuse_unsafe(jobs)
        store = self.store
        renames: list[tuple[str, str]] = []
        targets: list[tuple[str, Job]] = []
        for job in jobs:  # all DDL comes first
            name = job.new.name
            if job.changes_shape:
                name = store.scratch()
                renames += [(job.old.name, store.scratch())] if job.old else []
                renames += [(name, job.new.name)] if job.new.columns else []
            if job.new.columns:
                self._prepare(store.label(name), job)
                targets.append((store.label(name), job))
        if renames:
            # This table is renamed with the others, so it tells whether the swap has happened.
            self.run(f"CREATE TABLE {store.label(witness := store.scratch())} (x INT)")
            store.catalog.add(self.connection, witness, [*renames, (witness, store.scratch())])
        for target, job in targets:
            self.fill(target, job)
        self.record(jobs)
        store.catalog.count_commit(self.connection)
        if renames:
            self.swap()

    def swap(self) -> None:
        """Carry out a swap that has been noted, and drop what was left aside."""
        catalog, label = self.store.catalog, self.store.label
        noted = {n: note for n, note in catalog.notes(self.connection).items() if n.startswith(STAGE_PREFIX)}
        for witness, renames in noted.items():
            if witness in catalog.names(self.connection):
                self._rename(", ".join(f"{label(old)} TO {label(new)}" for old, new in renames))
            catalog.remove(self.connection, witness)
        if aside := [name for name in catalog.names(self.connection) if name.startswith(STAGE_PREFIX)]:
            self.run(f"DROP TABLE {', '.join(map(label, aside))}")

    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        """DuckDB spells the rows. LOAD DATA LOCAL is off on many servers, and turns errors into warnings."""
        start = f"INSERT INTO {target} ({self.names(columns)}) VALUES "
        spelled = f"SELECT concat('(', concat_ws(',', {', '.join(map(_literal, columns))}), ')') FROM {rows}"
        with closing(threads.prefetched(self.batches(spelled), lambda: None)) as batches:
            for batch in batches:
                for values in _packed(batch.column(0).to_pylist()):
                    self.run(self._within_packet(start + values))

    def create_keys(self, columns: Sequence[Carried]) -> str:
        """Without an index here, a planner that takes a fresh table for empty compares every pair."""
        name, index = self.store.quote(self.store.scratch()), ", ".join(self.index_parts(columns).values())
        listed = ", ".join(map(self.definition, columns))
        self.run(f"CREATE TEMPORARY TABLE {name} ({listed}, KEY ({index})) {self.table_options}")
        return name

    def deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        return f"DELETE t FROM {keys} m JOIN {target} t ON {self.match('t', equal, null)}"

    def cascading(self) -> Iterable[str]:
        return self.connection.scalars(sa.text(_CASCADING), {"schema": self.store.schema})

    def equal(self, column: Carried, left: str, right: str) -> str:
        if column.carrier != "VARCHAR":
            return f"{left} = {right}"
        # Even a binary collation ignores trailing spaces. The loose comparison is there for the index.
        return f"{left} = {right} AND CAST(CONVERT({left} USING utf8mb4) AS BINARY) = CAST({right} AS BINARY)"

    def index_parts(self, key: Sequence[Carried]) -> dict[str, str]:
        prefix = f"({min(_INDEX_CHARACTERS // max(len(key), 1), 191)})"
        return {
            c.name: self.store.quote(c.name) + prefix * (c.carrier in ("VARCHAR", "BLOB")) for c in key[:16]
        }

    @cached_property
    def _packet_bytes(self) -> int:
        return int(self.run("SELECT @@max_allowed_packet").scalar_one())

    def _within_packet(self, statement: str) -> str:
        if len(statement.encode()) + 16 > self._packet_bytes:
            raise DestinationError(
                f"A row is larger than the {self._packet_bytes:,} bytes that {self.store.location} takes. "
                "Raise the server's max_allowed_packet."
            )
        return statement

    def _prepare(self, target: str, job: Job) -> None:
        old = self.store.label(job.new.name)
        if job.kept and job.changes_shape:
            self.run(f"CREATE TABLE {target} LIKE {old}")
        self.shape(target, job)
        self.index(target, job)
        if job.kept and job.changes_shape and not job.edit.replace:
            names = self.names(job.kept.columns)
            self.run(f"INSERT INTO {target} ({names}) SELECT {names} FROM {old}")

    def _rename(self, pairs: str) -> None:
        try:
            self.run(f"RENAME TABLE {pairs}")
        except sa.exc.OperationalError as error:
            if error.orig is None or error.orig.args[0] != 1205:
                raise
            raise DestinationError(
                f"A load into {self.store.location} is committed, but an open transaction keeps its new "
                "tables from being swapped in. End that transaction, and the next run will finish the swap."
            ) from None

    def _refuse_unsafe(self, jobs: Sequence[Job]) -> None:
        def among(names: set[str], query: str) -> set[str]:
            return names and names & set(
                self.connection.scalars(sa.text(query), {"schema": self.store.schema})
            )

        for name in among({job.old.name for job in jobs if job.old and job.changes_shape}, _TIED):
            raise DestinationError(
                f"{name} must be rebuilt, which would lose its triggers and foreign keys. Drop those first."
            )
        for name in among({job.kept.name for job in jobs if job.kept}, _NOT_TRANSACTIONAL):
            raise DestinationError(f"{name} cannot roll a load back. Run ALTER TABLE {name} ENGINE = InnoDB.")


class MySqlStore(SqlStore):
    capacity, writer, isolation = _CAPACITY, MySqlWriter, "REPEATABLE READ"

    def _name_problem(self, name: str) -> str | None:
        if len(name) > 64:
            return "it is over 64 characters long"
        return "it ends in a space, or holds an emoji" if name.endswith(" ") or max(name) > "\uffff" else None

    def _carrier(self, table: str, column: Column) -> str:
        _, decimals = types.digits(column.type) or (0, 0)
        return "VARCHAR" if decimals > _MOST_DECIMALS else super()._carrier(table, column)

    def _use_dataset(self, connection: sa.Connection) -> None:
        run(connection, f"USE {self.quote(self.dataset)}")

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """The lock is the session's, since one in a transaction would end at the first DDL."""
        name, wait = hashlib.sha256(self.dataset.encode()).hexdigest()[:32], max(int(self.server.patience), 1)
        with self.server.transaction("write to it", self.isolation, ends_session=True) as connection:
            self._use_dataset(connection)
            if not run(connection, f"SELECT GET_LOCK('sql_source_{name}', {wait})").scalar():
                raise DestinationError(
                    f"Another run was still writing to {self.dataset} in {self.location} after {wait} s. "
                    "Run again, or wait longer with lock_timeout."
                )
            # Quoting relies on both the mode and the character set.
            run(
                connection,
                f"SET sql_mode = '{_MODE}', lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}",
            )
            if not run(connection, "SELECT @@character_set_client").scalar_one().startswith("utf8"):
                raise DestinationError(
                    "The Engine does not connect with UTF-8. Add ?charset=utf8mb4 to its URL."
                )
            MySqlWriter(self, connection).swap()
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.transaction("list its tables") as connection:
            if not any(name.startswith(STAGE_PREFIX) for name in self.catalog.notes(connection)):
                return self.catalog.describe(connection)
        with self._locked() as connection:
            return self.catalog.describe(connection)


def _literal(column: Carried) -> str:
    name = duck.quote(column.name)
    if column.carrier == "BLOB":
        text = f"'X''' || hex({name}) || ''''"
    elif types.digits(column.carrier):
        text = f"CAST({name} AS VARCHAR)"
    else:
        text = f"'''' || replace(CAST({name} AS VARCHAR), '''', '''''') || ''''"
    return f"coalesce({text}, 'NULL')"


def _packed(rows: list[str]) -> Iterator[str]:
    """Rows joined into texts of a statement's size. A larger row goes alone."""
    start = size = 0
    for place, row in enumerate(rows):
        if size and size + len(row) > _STATEMENT_CHARACTERS:
            yield ",".join(rows[start:place])
            start, size = place, 0
        size += len(row)
    if size:
        yield ",".join(rows[start:])


STORE = MySqlStore
