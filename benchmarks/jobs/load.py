"""What a job is asked to do. It travels as JSON, in the script's one argument."""

from __future__ import annotations

import hashlib
import json
import sys
from typing import NamedTuple

DATASET = "bench"
DUCKDB_FILE = "out.duckdb"
LAKE_FOLDER = "lake"


class Load(NamedTuple):
    source: str = ""  # a database URL or, for work in memory, a Parquet file
    destination: str = "duckdb"
    destination_url: str = ""
    disposition: str | None = "replace"  # None is our default, which follows deletes
    cursor: str | None = None
    changes: str | None = None  # for us: how a table with no cursor finds its changes
    audit_rows: int | None = None  # for us: 0 turns the audit off
    checks: bool = False  # the 20 checks of lineitem
    quarantine: bool = False  # rows with a quantity above 25
    row_map: bool = False
    workers: int = 0
    past_runs: int = 0  # untimed runs into the same destination
    history: int = 0  # runs that the destination seems to have had
    max_connections: int | None = None
    checker: str = "pandera"  # for the peers: this or "gx"
    file_format: str | None = None  # for dlt
    streams: bool = False  # for dlt: read in chunks, not the whole table at once
    shares_engine: bool = False  # for dlt: one pool of connections, its fastest way to a distant source

    def to_json(self) -> str:
        return json.dumps(self)


def asked() -> Load:
    return Load(*json.loads(sys.argv[1]))


def hash_comment(row: dict) -> dict:
    """The row-wise map."""
    row["l_comment"] = hashlib.md5(row["l_comment"].encode()).hexdigest()
    return row
