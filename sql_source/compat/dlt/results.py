"""A run's summary, its trace and its schema, under dlt's names."""

from __future__ import annotations

import datetime as dt
import json
from dataclasses import dataclass
from typing import Any

from sql_source.compat.dlt import left_out
from sql_source.core.errors import SqlSourceError
from sql_source.core.info import LoadInfo


class DltLoadInfo(LoadInfo):
    """What a run did. It stands for the summary of each of dlt's three steps, and for their trace."""

    def __getattr__(self, name: str) -> Any:
        return left_out.attribute(self, name, left_out.LOAD_INFO)

    @property
    def finished_at(self) -> dt.datetime:
        return self.started_at + dt.timedelta(seconds=self.seconds)

    @property
    def destination_displayable_credentials(self) -> str:
        return self.destination

    @property
    def loads_ids(self) -> list[str]:
        return [] if self.is_empty else [self.dlt_load_id]

    @property
    def row_counts(self) -> dict[str, int]:
        """The rows written, for each table that had any."""
        return {name: table.rows_loaded for name, table in self.tables.items() if table.rows_loaded}

    @property
    def is_empty(self) -> bool:
        """Whether no row was loaded, quarantined or deleted."""
        return not any(t.rows_loaded or t.rows_quarantined or t.rows_deleted for t in self.tables.values())

    @property
    def has_failed_jobs(self) -> bool:
        return not self.success

    def raise_on_failed_jobs(self) -> None:
        if not self.success:
            failures = [f"{name}: {table.error}" for name, table in self.tables.items() if table.error]
            error = SqlSourceError("\n".join(failures) or self.error)
            error.info = self
            raise error

    def asstr(self, verbosity: int = 0) -> str:
        return repr(self)

    @property
    def last_load_info(self) -> DltLoadInfo:
        return self

    last_extract_info = last_normalize_info = last_load_info


@dataclass(frozen=True)
class DltSchema:
    """The loaded tables and their columns, to read."""

    name: str
    tables: dict[str, dict[str, Any]]

    def data_tables(self) -> list[dict[str, Any]]:
        return list(self.tables.values())

    def data_table_names(self) -> list[str]:
        return list(self.tables)

    def get_table(self, table_name: str) -> dict[str, Any]:
        return self.tables[table_name]

    def get_table_columns(self, table_name: str) -> Any:
        return self.tables[table_name]["columns"]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "tables": self.tables}

    def to_pretty_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False)

    def to_pretty_yaml(self) -> str:
        import yaml

        return yaml.safe_dump(self.to_dict(), allow_unicode=True, sort_keys=False)
