"""What the destinations outside DuckDB share: a temporary workspace, into which rows are read back."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.schema import TableSchema
from sql_source.destinations.store import Guard, RowSet, Store, Write
from sql_source.workspace import sets
from sql_source.workspace.parquet_stage import ParquetStage
from sql_source.workspace.stage import Stage


class RemoteStore(Store):
    """The workspace is in memory as far as the budget allows, and past that in a temporary folder."""

    compression = "none"  # of a Parquet stage's files

    def __init__(self, location: str, config: Config, write: bool) -> None:
        self.location = location
        self._mutex = threading.RLock()
        self._tables: dict[str, TableSchema] | None = None
        super().__init__(config)
        try:
            self._open(write)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _open(self, write: bool) -> None:
        """Refuse a destination that cannot serve. With `write`, create the dataset."""

    @abstractmethod
    def _list_tables(self) -> dict[str, TableSchema]:
        """The tables as they are now, by their names in lower case."""

    @abstractmethod
    def _read_back(self, table: str, matching: RowSet | None) -> str:
        """Make a table's rows readable in the workspace: at least those that match. Any thread may ask."""

    @abstractmethod
    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        """Returns the new schemas of the written tables. A dropped table has no columns."""

    def tables(self) -> Mapping[str, TableSchema]:
        with self._mutex:
            if self._tables is None:
                self._tables = self._list_tables()
            return self._tables

    def relation(self, table: str, matching: RowSet | None = None) -> str:
        self.tables()
        rows = self._read_back(table.lower(), matching)
        return sets.among(rows, matching.relation, matching.columns) if matching else rows

    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        with self._mutex:
            before = self.tables()
            try:
                written = self._commit(writes, guard)
            except BaseException:
                self._forget()
                raise
            self._tables = {name: table for name, table in {**before, **written}.items() if table.columns}

    def stage(self, *, may_become_table: bool = False, keeps_all_rows: bool = False) -> Stage:
        if keeps_all_rows:
            return ParquetStage(self, may_become_table, self.compression)
        return Stage(self, may_become_table)

    def admit(self, names: Sequence[str], error: type[SqlSourceError] = ConfigError) -> None:
        for name in names:
            if problem := self._name_problem(name):
                raise error(
                    f"{self.location} cannot hold the name {name!r}: {problem}. Rename a dataset with "
                    "dataset_name, a table with with_name(...), and a column with add_map(...) or a query."
                )

    def _name_problem(self, name: str) -> str | None:
        return None

    def _forget(self) -> None:
        self._tables = None
