"""What a job is asked to do. It travels as JSON, in the script's one argument."""

from __future__ import annotations

import hashlib
import json
import sys
from typing import NamedTuple

DATASET = "bench"
DUCKDB_FILE = "out.duckdb"
PARQUET_FOLDER = "parquet"


class Load(NamedTuple):
    source: str = ""  # a database URL or, for work in memory, a Parquet file
    destination: str = "duckdb"
    destination_url: str = ""
    disposition: str = "replace"
    cursor: str | None = None
    checks: bool = False  # the 20 checks of lineitem
    quarantine: bool = False  # rows with a quantity above 25
    row_map: bool = False
    workers: int = 0
    past_runs: int = 0  # untimed runs into the same destination
    history: int = 0  # runs that the destination seems to have had
    checker: str = "pandera"  # for the peers: this or "gx"
    file_format: str | None = None  # for dlt
    streams: bool = False  # for dlt: read in chunks, not the whole table at once

    def to_json(self) -> str:
        return json.dumps(self)


def asked() -> Load:
    return Load(*json.loads(sys.argv[1]))


def hash_comment(row: dict) -> dict:
    """The row-wise map."""
    row["l_comment"] = hashlib.md5(row["l_comment"].encode()).hexdigest()
    return row
