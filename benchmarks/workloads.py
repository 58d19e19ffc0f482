"""What is timed, against whom, and what we aim for."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.jobs.load import Load
from benchmarks.slow_link import Link

SERVERS = ("postgres", "mysql")
ALL = (*SERVERS, "sqlite")


@dataclass(frozen=True)
class Job:
    """One tool doing the workload."""

    label: str
    script: str  # in jobs/. A name that starts with "our_" or "scanner_" runs in that environment.
    options: dict[str, object] = field(default_factory=dict)  # where its Load differs from the workload's
    data: Dataset | None = None  # if not the workload's


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    data: Dataset
    rivals: tuple[Job, ...]
    load: Load = field(default_factory=Load)
    script: str = "our_load"
    databases: tuple[str, ...] = ALL  # unless others are asked for. With none, the data is in memory.
    change_one_in: int | None = None  # rows changed in the source before each timed run
    link: Link | None = None  # to the source, if it is distant
    expected: dict[str, str] | None = None  # each loaded table as a query of the source, if not a plain copy
    shows_file_size: bool = False

    @property
    def jobs(self) -> tuple[Job, ...]:
        return (Job("sql-source", self.script), *self.rivals)


def dlt(label: str = "dlt", **options: object) -> Job:
    return Job(label, "dlt_load", options)


def ourselves(label: str, data: Dataset | None = None, **options: object) -> Job:
    return Job(f"ours, {label}", "our_load", options, data)


CHECKED = Load(checks=True)
INCREMENTAL = Load(disposition=None, cursor="updated_at", past_runs=1)
DLT_MERGE = dlt(disposition="merge")
AUDIT_RIVALS = (dlt(disposition="merge"), ourselves("no audit", audit_rows=0))
SCANNER = Job("DuckDB's scanner, no checks", "scanner_load")
SMALL_TABLES = datasets.with_cursors(datasets.many_tables(200, 500))
DISTANT_DLT = dlt(disposition="merge", shares_engine=True)
MAPPED = {"lineitem": "SELECT * REPLACE (md5(l_comment) AS l_comment) FROM lineitem"}
ONE_WORKER = (ourselves("one worker", workers=1), ourselves("no executor", workers=0))

WORKLOADS = [
    Workload(
        "checked",
        "lineitem, 2,000,000 rows, replace, 20 checks",
        datasets.lineitem(),
        (
            dlt("dlt + pandera"),
            dlt("dlt + GX", checker="gx"),
            SCANNER,
            ourselves("no checks", checks=False),
        ),
        CHECKED,
    ),
    Workload(
        "mixed",
        "1,500,000 rows of text, JSON, floats and times",
        datasets.events(),
        (dlt(), SCANNER),
    ),
    Workload("idle", "The same table, nothing new", datasets.events(), AUDIT_RIVALS, INCREMENTAL),
    Workload(
        "merge",
        "The same table, 1% of rows changed",
        datasets.events(),
        AUDIT_RIVALS,
        INCREMENTAL,
        change_one_in=100,
    ),
    Workload("tables", "200 tables of 500 rows", datasets.many_tables(200, 500), (dlt(),)),
    Workload(
        "distant",
        "200 tables with cursors over a 20 ms round trip, first run",
        SMALL_TABLES,
        (DISTANT_DLT,),
        INCREMENTAL._replace(past_runs=0),
        databases=SERVERS,
        link=Link(round_trip=0.02),
    ),
    Workload(
        "distant-idle",
        "The same tables, nothing new",
        SMALL_TABLES,
        (DISTANT_DLT,),
        INCREMENTAL,
        databases=SERVERS,
        link=Link(round_trip=0.02),
    ),
    Workload(
        "map",
        "A row-wise map, 200,000 lineitem rows",
        datasets.lineitem(200_000),
        (dlt("dlt, default back end"), dlt("dlt, Parquet files", file_format="parquet")),
        Load(row_map=True),
        databases=("postgres",),
        expected=MAPPED,
    ),
    Workload(
        "in-memory",
        "The 20 checks on lineitem, call only",
        datasets.lineitem(),
        (
            Job("GX", "peer_validate", {"checker": "gx"}),
            Job("pandera", "peer_validate"),
        ),
        script="our_validate",
        databases=(),
    ),
    Workload(
        "profile",
        "Profile of 329 columns by 18,877 rows, call only",
        datasets.wide(329, 18_877),
        (Job("DuckDB's SUMMARIZE", "duckdb_summarize"),),
        script="our_profile",
        databases=(),
    ),
    Workload(
        "to-postgres",
        "lineitem into PostgreSQL",
        datasets.lineitem(),
        (dlt(file_format="csv", streams=True),),
        Load(destination="postgres"),
        databases=("postgres",),
    ),
    Workload(
        "to-lake",
        "lineitem into a Delta Lake table",
        datasets.lineitem(),
        (
            dlt(file_format="parquet"),
            dlt("dlt, in chunks", file_format="parquet", streams=True),
        ),
        Load(destination="filesystem"),
        databases=("postgres",),
    ),
    Workload(
        "workers-map",
        "Two workers, a row-wise map, 2,000,000 rows",
        datasets.lineitem(),
        ONE_WORKER,
        Load(row_map=True, workers=2),
        databases=("postgres",),
        expected=MAPPED,
    ),
    Workload(
        "slow-link",
        "2 MB/s a connection, 200,000 rows",
        datasets.lineitem(200_000),
        (ourselves("one connection", max_connections=1),),
        databases=("postgres",),
        link=Link(bytes_per_second=2e6),
    ),
    Workload(
        "ten-times",
        "lineitem, 20,000,000 rows, 20 checks",
        datasets.lineitem(20_000_000),
        (ourselves("2,000,000 rows", datasets.lineitem()),),
        CHECKED,
        databases=("postgres",),
    ),
    Workload(
        "ten-times-audit",
        "15,000,000 rows of text, JSON, floats and times, nothing new",
        datasets.events(15_000_000),
        (ourselves("1,500,000 rows", datasets.events()),),
        INCREMENTAL,
        databases=("postgres",),
    ),
    Workload(
        "large-values",
        "1,000 values of 1 MB",
        datasets.large_values(1000),
        (dlt(), ourselves("3,000 values", datasets.large_values(3000))),
    ),
    Workload(
        "large-values-idle",
        "The same values, nothing new",
        datasets.large_values(1000),
        (ourselves("3,000 values", datasets.large_values(3000)),),
        INCREMENTAL,
    ),
    # Last, since they delete rows from a source that the others share.
    Workload(
        "scan",
        "lineitem with no cursor, 1% of rows changed or deleted",
        datasets.lineitem(),
        (dlt("dlt, full reload", disposition="replace"),),
        Load(disposition=None, changes="scan", past_runs=1),
        databases=("postgres",),
        change_one_in=100,
    ),
    Workload(
        "log",
        "lineitem from the server's log, about 200,000 changes",
        datasets.lineitem(),
        (
            dlt("dlt, full reload", disposition="replace", changes=None),
            ourselves("scan", changes="scan"),
        ),
        Load(disposition=None, changes="log", past_runs=1),
        databases=("postgres",),
        change_one_in=15,
    ),
]

# Inputs that nobody tuned to. They show where the next gap is.
SHAPES = [
    Workload("tiny", "10 rows", datasets.events(10), (dlt(),)),
    Workload("wide", "1,000 columns by 20,000 rows", datasets.wide(1000, 20_000), (dlt(),)),
    Workload("many-tables", "1,000 tables of 100 rows", datasets.many_tables(1000, 100), (dlt(),)),
    Workload(
        "mostly-null", "1,000,000 rows of 40 columns, 97% NULL", datasets.mostly_null(1_000_000), (dlt(),)
    ),
    Workload(
        "text-key",
        "1,000,000 rows merged by a text key",
        datasets.keyed_by("VARCHAR(32)", 1_000_000),
        (dlt(),),
        Load(disposition="merge", past_runs=1),
    ),
    Workload(
        "uuid-key",
        "1,000,000 rows merged by a UUID key",
        datasets.keyed_by("UUID", 1_000_000),
        (dlt(),),
        Load(disposition="merge", past_runs=1),
    ),
    Workload(
        "no-key",
        "1,500,000 rows appended with a cursor and no key",
        datasets.without_key(datasets.events()),
        (dlt(),),
        Load(disposition="append", cursor="updated_at"),
    ),
    Workload(
        "quarantine",
        "lineitem, half the rows quarantined",
        datasets.lineitem(),
        (dlt("dlt, split in a map"),),
        Load(quarantine=True),
        expected={
            "lineitem": "FROM lineitem WHERE l_quantity <= 25",
            "lineitem__quarantine": "FROM lineitem WHERE l_quantity > 25",
        },
    ),
    Workload(
        "small-merge",
        "100 changed rows merged into 5,000,000",
        datasets.events(5_000_000),
        (DLT_MERGE,),
        INCREMENTAL,
        change_one_in=50_000,
    ),
    Workload(
        "long-history",
        "An idle run after 10,000 others",
        datasets.events(10_000),
        (ourselves("second run", history=0), dlt()),
        Load(disposition="merge", cursor="updated_at", past_runs=1, history=10_000),
        databases=("sqlite",),
    ),
    Workload(
        "replaces",
        "The 20th replace of 500,000 lineitem rows",
        datasets.lineitem(500_000),
        (ourselves("first load", past_runs=0), dlt()),
        Load(past_runs=19),
        databases=("postgres",),
        shows_file_size=True,
    ),
]
