"""What a read of the log found. The keys wait in the workspace, so that any number fits in flat memory."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.chunk import Chunk
from sql_source.core.schema import Column
from sql_source.sources.sql.log.base import Gap, LoggedTable
from sql_source.sources.values import fit
from sql_source.workspace.stage import Stage
from sql_source.workspace.workspace import Workspace


class ChangedKeys:
    """One table's keys, in the form that the log gave them."""

    def __init__(self, workspace: Workspace, key: Sequence[str]) -> None:
        self._stage, self._key = Stage(workspace), key
        self._schema = pa.schema([])

    def __len__(self) -> int:
        return self._stage.rows

    def add(self, keys: Sequence[pa.Array]) -> None:
        self._schema = pa.schema([(name, each.type) for name, each in zip(self._key, keys, strict=True)])
        typed = [fit.natural(array) for array in keys]
        columns = tuple(Column(f"key_{place}", type_) for place, (_, type_) in enumerate(typed))
        data = pa.Table.from_arrays([array for array, _ in typed], [column.name for column in columns])
        self._stage.add(Chunk(data, columns, len(data)))

    def finish(self) -> None:
        """Keep each key once. They are sorted, so that a batch's rows lie close together in the source."""
        self._stage.finish()
        self._stage.keep(f"(SELECT DISTINCT * FROM {self._stage.name} ORDER BY ALL)")

    def batches(self, size: int) -> Generator[pa.Table, None, None]:
        with self._stage.workspace.cursor() as db:
            for start in range(0, len(self), size):
                found = duck.to_arrow(
                    db, f"FROM {self._stage.name} WHERE rowid BETWEEN {start} AND {start + size - 1}"
                )
                yield found.rename_columns(self._schema.names).cast(self._schema).combine_chunks()

    def close(self) -> None:
        self._stage.close()


class LogFindings:
    """The `LogSink` of one read."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.keys: dict[LoggedTable, ChangedKeys] = {}
        self.gaps: dict[LoggedTable, Gap] = {}

    def add_keys(self, table: LoggedTable, keys: Sequence[pa.Array]) -> None:
        if any(array.null_count for array in keys):
            self.add_gap(table, Gap.NO_KEYS)
        elif table not in self.gaps and len(keys[0]):
            if table not in self.keys:
                self.keys[table] = ChangedKeys(self._workspace, table.key)
            self.keys[table].add(keys)

    def add_gap(self, table: LoggedTable, gap: Gap) -> None:
        if gap is Gap.TRUNCATED or table not in self.gaps:
            self.gaps[table] = gap

    def finish(self) -> None:
        for keys in self.keys.values():
            keys.finish()

    def close(self) -> None:
        for keys in self.keys.values():
            keys.close()
