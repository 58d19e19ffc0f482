"""MySQL and MariaDB, where every change to a table's shape commits at once.

So a table that changes shape is built under a temporary name, and swapped in by one RENAME TABLE. That
statement first commits the open transaction, which holds the other tables' rows, the state, and a note of the
swap. If the server then gives up on the swap, whoever opens the dataset next finishes it.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial

import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.destinations.sql.capabilities import ODD_FLOATS, ODD_YEARS, Capabilities
from sql_source.destinations.sql.catalog import OURS, Catalog, StoredTable
from sql_source.destinations.sql.dataset import SqlDataset
from sql_source.destinations.sql.server import first_row, run
from sql_source.destinations.sql.store import SqlStore
from sql_source.destinations.sql.writer import StoredIndex, TableChange, Writer
from sql_source.destinations.storage_types import StoredColumn
from sql_source.workspace.workspace import STAGE_PREFIX

_CAPABILITIES = Capabilities(
    declared={
        **{name: f"{name[1:]} UNSIGNED" if name.startswith("U") else name for name in types.INTEGERS},
        **{name: name for name in ("DECIMAL", "DOUBLE", "DATE")},
        "TIMESTAMP": "DATETIME(6)",
        "VARCHAR": "LONGTEXT",
        "BLOB": "LONGBLOB",
    },
    unsupported={"DOUBLE": ODD_FLOATS, "DATE": ODD_YEARS, "TIMESTAMP": ODD_YEARS},
    lossy=r"^(CHAR|BINARY|BIT|YEAR|DOUBLE\()|^DATETIME(?!\(6\))",
)
_MOST_DECIMALS = 30
_STATEMENT_CHARACTERS = 2**18
_INDEX_CHARACTERS = 700  # InnoDB indexes 3,072 bytes, at four a character
_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_BACKSLASH_ESCAPES,NO_ENGINE_SUBSTITUTION"
_TABLES = """
    SELECT table_name FROM information_schema.tables
    WHERE table_schema = :schema AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')
"""
_NOT_PLAIN = """
    SELECT table_name, table_type FROM information_schema.tables
    WHERE table_schema = :schema AND table_type != 'BASE TABLE'
"""
_INDEXES = sa.text("""
    SELECT table_name, index_name, column_name FROM information_schema.statistics
    WHERE table_schema = :schema AND table_name IN :tables ORDER BY seq_in_index
""").bindparams(sa.bindparam("tables", expanding=True))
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
_COMPUTED = """
    SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = :schema
    AND (extra LIKE '% GENERATED%' OR extra LIKE '%auto_increment%INVISIBLE%')
"""
_KEY_SETTINGS = """
    SHOW VARIABLES WHERE variable_name IN
    ('sql_require_primary_key', 'sql_generate_invisible_primary_key', 'innodb_force_primary_key')
"""
# One statement for each right that a load needs, on a table that does not exist.
_PROBES = (
    "CREATE TABLE {0} LIKE {1}",
    "CREATE TEMPORARY TABLE {0} LIKE {1}",
    "CREATE INDEX x ON {0} (x)",
    "ALTER TABLE {0} ADD x INT",
    "INSERT INTO {0} VALUES (1)",
    "UPDATE {0} SET x = 1",
    "DELETE FROM {0}",
    "DROP TABLE {0}",
)
_NOT_FOUND = (1049, 1051, 1146)  # the database, a table to drop, and any other table
_ROW_NUMBER = f"{OURS}row BIGINT UNSIGNED NOT NULL AUTO_INCREMENT INVISIBLE PRIMARY KEY"
_MANY_COLUMNS = 150
_MOST_FILE_NAME_BYTES = 255 - len(".ibd")
# What follows a column's name in SHOW CREATE TABLE, up to such attributes as NOT NULL and COMMENT.
_TYPE = r"\w+(?:\((?:'[^']*'|[^')])*\))?(?: unsigned| zerofill| CHARACTER SET \w+| COLLATE \w+)*"


class MySqlCatalog(Catalog):
    folds_case = False

    def fold(self, table: str) -> str:
        return table.lower() if self.folds_case else table

    def names(self, connection: sa.Connection) -> list[str]:
        return list(connection.scalars(sa.text(_TABLES), {"schema": self._schema}))

    def computed_columns(self, connection: sa.Connection, metadata: sa.MetaData) -> set[tuple[str, str]]:
        found = connection.execute(sa.text(_COMPUTED), {"schema": metadata.schema}) if metadata.tables else ()
        return {(table, column) for table, column in found}


class MySqlWriter(Writer):
    table_options = "ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin"

    def __init__(self, store: SqlDataset, connection: sa.Connection) -> None:
        super().__init__(store, connection)
        self._copies: dict[str, str] = {}  # the temporary name of each table that changes shape
        self._kept_indexes: dict[str, list[StoredIndex]] = {}  # of the other tables

    def publish(self, changes: Sequence[TableChange]) -> None:
        self._refuse_unsafe(changes)
        self._kept_indexes = self._find_indexes([c.new.name for c in changes if not c.changes_shape])
        store = self.store
        if any(len(change.new.columns) > _MANY_COLUMNS for change in changes):
            # InnoDB refuses a table whose rows might outgrow a page, as with 197 text columns. Without
            # this, it refuses only a row that does. Not every login may set it.
            with suppress(sa.exc.OperationalError):
                self.run("SET innodb_strict_mode = OFF")
        renames: list[tuple[str, str]] = []
        targets: list[tuple[str, TableChange]] = []
        for change in changes:  # all DDL comes first
            name = change.new.name
            if change.changes_shape:
                name = self._copies[change.new.name] = store.scratch()
                renames += [(change.old.name, store.scratch())] if change.old else []
                renames += [(name, change.new.name)] if change.new.columns else []
            if change.new.columns:
                self._prepare(store.label(name), change)
                targets.append((store.label(name), change))
        if renames:
            # This table is renamed with the others, so it tells whether the swap has happened.
            self.run(f"CREATE TABLE {store.label(marker := store.scratch())} (x INT PRIMARY KEY)")
            store.catalog.add(self.connection, marker, [*renames, (marker, store.scratch())])
        for target, change in targets:
            if not change.changes_shape:
                self.clear(target, change)
            self.fill(target, change)
        self.record(changes)
        store.catalog.count_commit(self.connection)
        if renames:
            self.swap()

    def swap(self) -> None:
        """Carry out any swap that the catalog records, and drop the leftover tables."""
        catalog, label = self.store.catalog, self.store.label
        noted = {n: note for n, note in catalog.notes(self.connection).items() if n.startswith(STAGE_PREFIX)}
        for marker, renames in noted.items():
            if marker in catalog.names(self.connection):
                self._rename(", ".join(f"{label(old)} TO {label(new)}" for old, new in renames))
            catalog.remove(self.connection, marker)
        if leftover := [name for name in catalog.names(self.connection) if name.startswith(STAGE_PREFIX)]:
            self.run(f"DROP TABLE {', '.join(map(label, leftover))}")

    def insert(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        """DuckDB formats the rows. LOAD DATA LOCAL is off on many servers, and turns errors into warnings."""
        start = f"INSERT INTO {target} ({self.names(columns)}) VALUES "
        literals = f"SELECT concat('(', concat_ws(',', {', '.join(map(_literal, columns))}), ')') FROM {rows}"
        with closing(threads.prefetched(self.batches(literals), lambda: None)) as batches:
            for batch in batches:
                for values in _packed(batch.column(0).to_pylist()):
                    self.run(self._within_packet(start + values))

    def create_keys(self, columns: Sequence[StoredColumn]) -> str:
        """Without an index here, a planner that takes a fresh table for empty compares every pair."""
        name, index = self.store.quote(self.store.scratch()), ", ".join(self.index_parts(columns).values())
        self.run(
            f"CREATE TEMPORARY TABLE {name} ({self.definitions(columns)}, KEY ({index})) {self.table_options}"
        )
        return name

    def drop_keys(self, keys: str) -> None:
        """They go with the session, which ends after the commit."""

    def definitions(self, columns: Sequence[StoredColumn]) -> str:
        """A server may insist on a primary key, or add one whose name a source's column can have too."""
        return super().definitions(columns) + f", {_ROW_NUMBER}" * self._needs_primary_keys

    def retype(self, target: str, change: TableChange, columns: Sequence[StoredColumn]) -> None:
        """MODIFY forgets every attribute that it does not repeat."""
        created, clauses = first_row(self.connection, f"SHOW CREATE TABLE {target}")[1], []
        for column in columns:
            found = re.search(
                rf"^  {re.escape(self.store.quote(column.name))} {_TYPE}(.*?),?$", created, re.M
            )
            clauses.append(f"MODIFY {self.definition(column)}{found[1] if found else ''}")
        # The server printed those with backslash escapes.
        self.run("SET @mode = @@sql_mode, sql_mode = REPLACE(@@sql_mode, 'NO_BACKSLASH_ESCAPES', '')")
        self.run(f"ALTER TABLE {target} {', '.join(clauses)}")
        self.run("SET sql_mode = @mode")

    def indexes(self, target: str, change: TableChange) -> list[StoredIndex]:
        name = change.new.name
        if change.changes_shape:  # the target is a copy, which is being altered
            return self._find_indexes([self._copies[name]]).get(self._copies[name], [])
        return self._kept_indexes.get(self.store.catalog.fold(name), [])

    def drop_index(self, target: str, name: str) -> None:
        self.run(f"DROP INDEX {self.store.quote(name)} ON {target}")

    def delete_matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> int:
        return self.run(f"DELETE t FROM {keys} m JOIN {target} t ON {self.match('t', equal, null)}").rowcount

    def cascading(self) -> Iterable[str]:
        return self.connection.scalars(sa.text(_CASCADING), {"schema": self.store.schema})

    def equal(self, column: StoredColumn, left: str, right: str) -> str:
        if column.storage_type != "VARCHAR":
            return f"{left} = {right}"
        # Even a binary collation ignores trailing spaces. The loose comparison is there for the index.
        return f"{left} = {right} AND CAST(CONVERT({left} USING utf8mb4) AS BINARY) = CAST({right} AS BINARY)"

    def index_parts(self, key: Sequence[StoredColumn]) -> dict[str, str]:
        prefix = f"({min(_INDEX_CHARACTERS // max(len(key), 1), 191)})"
        return {
            c.name: self.store.quote(c.name) + prefix * (c.storage_type in ("VARCHAR", "BLOB"))
            for c in key[:16]
        }

    @cached_property
    def _packet_bytes(self) -> int:
        return int(self.run("SELECT @@max_allowed_packet").scalar_one())

    @cached_property
    def _needs_primary_keys(self) -> bool:
        return any(setting.Value == "ON" for setting in self.run(_KEY_SETTINGS))

    def _find_indexes(self, tables: list[str]) -> dict[str, list[StoredIndex]]:
        fold, found = self.store.catalog.fold, defaultdict[str, dict[str, list[str | None]]](dict)
        wanted = {"schema": self.store.schema, "tables": list(map(fold, tables))}
        for table, index, column in self.connection.execute(_INDEXES, wanted) if tables else ():
            found[fold(table)].setdefault(index, []).append(column)
        return {table: [StoredIndex(*each) for each in indexes.items()] for table, indexes in found.items()}

    def _within_packet(self, statement: str) -> str:
        if len(statement.encode()) + 16 > self._packet_bytes:
            raise DestinationError(
                f"A row is larger than the {self._packet_bytes:,} bytes that {self.store.location} takes. "
                "Raise the server's max_allowed_packet."
            )
        return statement

    def _prepare(self, target: str, change: TableChange) -> None:
        old = self.store.label(change.new.name)
        if not change.old:
            self.create(target, change.new.columns)
        elif change.changes_shape:
            self.run(f"CREATE TABLE {target} LIKE {old}")  # with its indexes, checks and comments
            self.alter(target, change)
        self.index(target, change)
        if change.old and change.changes_shape and not change.edit.replace:
            names = self.names(change.old.columns)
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

    def _refuse_swap(self, changes: Sequence[TableChange]) -> None:
        """A swap that cannot be made must be refused here. Once committed, it would hold up every table."""
        fold = self.store.catalog.fold
        names = {fold(change.new.name) for change in changes}
        for name in names:
            if sum(map(_file_name_bytes, name)) > _MOST_FILE_NAME_BYTES:
                raise DestinationError(
                    f"The name {name} is too long for the table's file. Shorten it with with_name."
                )
        found = self.connection.execute(sa.text(_NOT_PLAIN), {"schema": self.store.schema}) if names else ()
        for name, kind in found:
            if fold(name) in names:
                raise DestinationError(
                    f"{name} must be rebuilt, which would lose its history. Drop its system versioning first."
                    if kind == "SYSTEM VERSIONED"
                    else f"{self.store.dataset} has a {kind.lower()} named {name}. Rename it, or load the "
                    "table under another name with with_name."
                )

    def _refuse_unsafe(self, changes: Sequence[TableChange]) -> None:
        def among(names: set[str], query: str) -> set[str]:
            return names and names & set(
                self.connection.scalars(sa.text(query), {"schema": self.store.schema})
            )

        self._refuse_swap([change for change in changes if change.changes_shape and change.new.columns])
        for name in among(
            {change.old.name for change in changes if change.old and change.changes_shape}, _TIED
        ):
            raise DestinationError(
                f"{name} must be rebuilt, which would lose its triggers and foreign keys. Drop those first."
            )
        for name in among(
            {change.old.name for change in changes if change.old and change.new.columns}, _NOT_TRANSACTIONAL
        ):
            raise DestinationError(f"{name} cannot roll a load back. Run ALTER TABLE {name} ENGINE = InnoDB.")


class MySqlStore(SqlStore):
    capabilities, writer, isolation = _CAPABILITIES, MySqlWriter, "REPEATABLE READ"
    reads_wait_for_ddl = True

    def probe_writing(self) -> None:
        """DDL cannot be rolled back. But the server checks a statement's rights before it seeks the table."""
        with self.writing() as connection:
            for statement in _PROBES:
                try:
                    run(connection, statement.format(self.label(self.scratch()), self.label(self.scratch())))
                except sa.exc.DBAPIError as error:
                    if self.server.dialect.error_code(error.orig or error) not in _NOT_FOUND:
                        raise

    def _open(self, write: bool) -> None:
        with self.server.connect("connect to it") as connection:
            folds_case = bool(run(connection, "SELECT @@lower_case_table_names LIMIT 1").scalar())
            if folds_case:  # the server takes a name in any letter case, but lists it in one
                listed = sa.inspect(connection).get_schema_names()
                self.schema = next(
                    (n for n in listed if n.lower() == self.dataset.lower()), self.dataset.lower()
                )
        self.catalog = MySqlCatalog(self.server.dialect, self.schema, self.capabilities.narrows)
        self.catalog.folds_case = folds_case
        super()._open(write)

    def _name_problem(self, name: str) -> str | None:
        if len(name) > 64:
            return "it is over 64 characters long"
        return "it ends in a space, or holds an emoji" if name.endswith(" ") or max(name) > "\uffff" else None

    def _storage_type(self, table: str, column: Column) -> str:
        _, decimals = types.digits(column.type) or (0, 0)
        return "VARCHAR" if decimals > _MOST_DECIMALS else super()._storage_type(table, column)

    def _use_dataset(self, connection: sa.Connection) -> None:
        run(connection, f"USE {self.quote(self.dataset)}")

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """The lock is the session's, since one in a transaction would end at the first DDL."""
        name, wait = (
            hashlib.sha256(str(self.schema).encode()).hexdigest()[:32],
            max(int(self.server.lock_timeout), 1),
        )
        with self.server.transaction("write to it", self.isolation, ends_session=True) as connection:
            self._use_dataset(connection)
            lock = f"'sql_source_{name}'"
            is_ours, session = first_row(
                connection, f"SELECT GET_LOCK({lock}, {wait}), CONNECTION_ID() LIMIT 1"
            )
            self.server.on_stall(connection, partial(_end_session, session=session, lock=lock))
            if not is_ours:
                raise DestinationError(
                    f"Another run was still writing to {self.dataset} in {self.location} after {wait} s. "
                    "Run again, or wait longer with lock_timeout."
                )
            # Quoting relies on both the mode and the character set.
            mode = _MODE + ",ANSI_QUOTES" * self.quote("x").startswith('"')
            run(
                connection,
                f"SET sql_mode = '{mode}', lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}, "
                f"sql_safe_updates = 0, sql_quote_show_create = 1, sql_select_limit = {2**63 - 1}",
            )
            if not run(connection, "SELECT @@character_set_client").scalar_one().startswith("utf8"):
                raise DestinationError(
                    "The Engine does not connect with UTF-8. Add ?charset=utf8mb4 to its URL."
                )
            MySqlWriter(self, connection).swap()
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.connect("list its tables") as connection:
            if not any(name.startswith(STAGE_PREFIX) for name in self.catalog.notes(connection)):
                return self.catalog.describe(connection)
        with self._locked() as connection:
            return self.catalog.describe(connection)


def _end_session(connection: sa.Connection, session: int, lock: str) -> None:
    """After a failover the number may be another session's, so kill it only if it holds our lock."""
    if run(connection, f"SELECT IS_USED_LOCK({lock})").scalar() == session:
        run(connection, f"KILL {session}")


def _file_name_bytes(character: str) -> int:
    """The server spells a table's file in ASCII: é as @0p, and a character with no case as @8868."""
    if character.isascii():
        return 1 if character.isalnum() or character == "_" else 5
    return 3 if character.lower() != character.upper() else 5


def _literal(column: StoredColumn) -> str:
    name = duck.quote(column.name)
    if column.storage_type == "BLOB":
        text = f"'X''' || hex({name}) || ''''"
    elif types.digits(column.storage_type):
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
