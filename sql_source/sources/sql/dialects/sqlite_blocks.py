"""Read SQLite a block of rows at a time. The fast reader walks a table in the order of its storage.

With a rollback journal, a reader keeps every writer out. So there the rows are first copied to a temporary
file, and the lock is released before the first block goes on to be mapped, checked and loaded.
"""

from __future__ import annotations

import logging
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck
from sql_source.core.chunk import CHUNK_BYTES, ROW_GROUP
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects import sqlite_errors
from sql_source.sources.sql.dialects.base import OURS, Blocks, Dialect, render, select
from sql_source.sources.sql.dialects.sqlite_joining import MOST_COLUMNS, Joiner
from sql_source.sources.sql.dialects.sqlite_session import Session, exact_reading
from sql_source.sources.sql.selection import Expression, Selection, bound, raw

log = logging.getLogger("sql_source")

_ROWID: Expression = sa.literal_column("_rowid_")
_RESERVED = ("true", "false", "_rowid_")  # SQLite renames the first two in a subquery, and we walk the third
_NO_COPY = (
    "No temporary copy of %s could be made (%s), so nothing can write to its file until it is loaded. "
    "Set SQLITE_TMPDIR to a folder with room, or put the database in WAL mode."
)
_NO_ROOM = (sqlite_errors.FULL, sqlite_errors.IOERR, sqlite_errors.CANTOPEN, sqlite_errors.READONLY)
_PAGES_SPEED_UP = 4  # copying a file's pages is about this much quicker than copying as many bytes of rows
_PAGES_A_STEP = 16_384  # between looks for Ctrl-C
_FIRST_ROWS, _FIRST_VALUES = 4096, 200_000  # at most, in a block that may be read twice
_BLOCK_BYTES = 2 * CHUNK_BYTES  # a block costs more to start here than in the other readers
# The columns that matter to the key, if the table is a stored one.
_COLUMNS = """
    SELECT c.name, c.pk, upper(t.sql) AS definition
    FROM sqlite_master t, pragma_table_xinfo(t.name) c
    WHERE t.type = 'table' AND t.name = ? AND t.rootpage
        AND (c.pk OR c.cid = 0 OR lower(c.name) = '_rowid_')
    ORDER BY c.pk
"""


def read(connection: sa.Connection, selection: Selection, dialect: Dialect, *, fast: bool) -> Blocks:
    session, encoding = Session.of(connection), _encoding(connection)
    joins = fast and encoding == "UTF-8" and _can_join(selection)
    is_in_order = selection.order or selection.limit is not None
    key = _storage_key(connection, selection) if joins and not is_in_order else []
    row_bytes = 0
    if key:
        # One statement serves a small table, and lets an increment use the cursor's index.
        most = ROW_GROUP if selection.filters else _first_step(selection)
        block, rows, size = Joiner(connection, selection, dialect).read(
            selection.first(most), at_one_try=True
        )
        if block and rows < most:
            session.release()
            yield from [block] if rows else []
            return
        row_bytes = size // most

    is_ours = connection.get_execution_options().get(OURS)
    with ExitStack() as copies:
        try:
            if session.should_release and is_ours and _fills_file(connection, selection, row_bytes):
                connection = copies.enter_context(_copy_of_file(session))
            elif session.should_release or (joins and is_ours and not key):
                selection = copies.enter_context(_copy_of_rows(connection, selection, is_stored=bool(key)))
                key = [_ROWID] if joins else []
        except sqlite3.OperationalError as error:
            if sqlite_errors.code(error) not in _NO_ROOM:
                raise
            session.begin()  # such an error may end the transaction
            if session.should_release:
                log.warning(_NO_COPY, selection.schema.name, error)
        else:
            session.release()
        if key:
            yield from _walk(connection, selection, dialect, key)
        else:
            yield from _fetch(connection, selection, dialect, encoding)


def _fetch(connection: sa.Connection, selection: Selection, dialect: Dialect, encoding: str) -> Blocks:
    """Read the rows with the generic reader."""

    def checked(value: Expression, column: Column) -> Expression:
        broken = sa.func.sql_source_broken(sa.cast(value, sa.LargeBinary), encoding)
        broken_text = sa.case((sa.func.typeof(value) == bound("text"), broken))
        return raw(sa.func.coalesce(broken_text, value))

    if encoding != "UTF-8":
        Session.of(connection).driver.create_function("sql_source_broken", 2, _broken_text)
    query = select(selection, dialect.for_rows if encoding == "UTF-8" else checked)
    return dialect.fetch_blocks(connection, query, selection.schema.columns)


def _broken_text(stored: bytes | None, encoding: str) -> bytes | None:
    """Invalid UTF-16 as equally invalid UTF-8, or None for valid text. SQLite would make a letter up."""
    try:
        (stored or b"").decode(encoding)
    except UnicodeDecodeError as error:
        whole_units = error.object[: len(error.object) // 2 * 2]
        return whole_units.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    return None


def _first_step(selection: Selection) -> int:
    return min(_FIRST_ROWS, _FIRST_VALUES // len(selection.schema.columns))


def _walk(connection: sa.Connection, selection: Selection, dialect: Dialect, key: list[Expression]) -> Blocks:
    joiner = Joiner(connection, selection, dialect)
    step = first = _first_step(selection)
    keys = sa.select(*key).select_from(selection.source).order_by(*key)
    end = connection.execute(keys.order_by(None).order_by(*map(sa.desc, key)).limit(1)).first()
    if end is None:
        return
    after: list[Expression] = []
    last: Any = None
    is_dense, total = False, 0
    while last is None or tuple(last) != tuple(end):
        if is_dense:  # then there is no need to walk the rows to find where the block ends
            last = [min(last[0] + step, end[0])]
        else:
            last = connection.execute(keys.where(*after).offset(step - 1).limit(1)).first() or end
        edge = sa.tuple_(*map(bound, last))
        part = selection.where(*after, sa.tuple_(*key) <= edge)
        block, rows, size = joiner.read(part)
        yield from _fetch(connection, part, dialect, "UTF-8") if block is None else [block] if rows else []
        after, is_dense = [sa.tuple_(*key) > edge], key[0] is _ROWID and rows > step // 2
        total += rows if is_dense else 0
        step = max(1, min(ROW_GROUP - total % ROW_GROUP, _BLOCK_BYTES * rows // size)) if rows else first


def _encoding(connection: sa.Connection) -> str:
    if "encoding" not in connection.info:
        connection.info["encoding"] = connection.exec_driver_sql("PRAGMA encoding").scalar()
    return str(connection.info["encoding"])


def _can_join(selection: Selection) -> bool:
    columns = selection.schema.columns
    is_awkward = any(column.type == "BLOB" or column.name.lower() in _RESERVED for column in columns)
    return len(columns) <= MOST_COLUMNS and not is_awkward


def _fills_file(connection: sa.Connection, selection: Selection, row_bytes: int) -> bool:
    """Whether the rows are so much of the file that it is quicker to copy the file than to copy them."""
    if selection.filters or not row_bytes:
        return False
    size = connection.exec_driver_sql(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    )
    rows = connection.execute(sa.select(sa.func.count()).select_from(selection.source))
    return bool(size.scalar_one() < _PAGES_SPEED_UP * row_bytes * rows.scalar_one())


@contextmanager
def _copy_of_file(session: Session) -> Iterator[sa.Connection]:
    """A private copy of the database. With a blank name, SQLite keeps it on disk and deletes it itself."""
    with closing(sqlite3.connect("", check_same_thread=False)) as copy:
        session.driver.backup(copy, pages=_PAGES_A_STEP, progress=lambda *_: None)
        copy.execute("SELECT 1 FROM sqlite_master LIMIT 0")  # reads the schema, which names the collations
        engine = sa.create_engine("sqlite://", creator=lambda: copy, poolclass=sa.StaticPool)
        with engine.connect() as connection, exact_reading(copy):
            yield connection


@contextmanager
def _copy_of_rows(connection: sa.Connection, selection: Selection, *, is_stored: bool) -> Iterator[Selection]:
    """The rows, in their order, in a temporary table. Unlike a view, that can be walked."""
    name, names = f"sql_source_{uuid.uuid4().hex}", selection.schema.names
    driver = Session.of(connection).driver
    query, parameters = render(connection, select(selection, lambda value, _: raw(value)))
    driver.execute(f"CREATE TEMP TABLE {name} ({duck.names(names)})")  # no types, so no value changes
    driver.execute(f"INSERT INTO {name} {query}", parameters)
    unsized = selection.unsized if is_stored else frozenset(names)
    try:
        yield Selection(sa.table(name, *map(sa.column, names)), selection.schema, unsized)
    finally:
        if not driver.in_transaction:  # otherwise the session's rollback removes it
            with suppress(sqlite3.Error):
                driver.execute("PRAGMA temp.secure_delete = OFF")  # or every page is written once more
                driver.execute(f"DROP TABLE temp.{name}")


def _storage_key(connection: sa.Connection, selection: Selection) -> list[Expression]:
    """The columns that the rows are stored in order of. A view, a query and a virtual table have none."""
    table = selection.source
    if not isinstance(table, sa.Table) or table.schema:
        return []
    columns = connection.exec_driver_sql(_COLUMNS, (table.name,)).all()
    if not columns:
        return []
    if "WITHOUT" in columns[0].definition.rpartition(")")[2]:
        # A key may be stored in the order of a collation that we lack, or that is not its column's.
        is_plain = "COLLATE" not in columns[0].definition
        return [raw(sa.column(column.name)) for column in columns if column.pk and is_plain]
    return [] if any(column.name.lower() == "_rowid_" for column in columns) else [_ROWID]
