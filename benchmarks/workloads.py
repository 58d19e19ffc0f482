"""What is timed, against whom, and what we aim for."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.jobs.load import Load

ALL = ("postgres", "mysql", "sqlite")


@dataclass(frozen=True)
class Job:
    """One tool doing the workload."""

    label: str
    script: str  # in jobs/. Those whose names start with "our_" run in our environment.
    options: dict[str, object] = field(default_factory=dict)  # where its Load differs from the workload's
    data: Dataset | None = None  # if not the workload's
    goal: str = ""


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
    bytes_per_second: float | None = None  # the limit on each connection to the source
    expected: dict[str, str] | None = None  # each loaded table as a query of the source, if not a plain copy
    shows_file_size: bool = False

    @property
    def jobs(self) -> tuple[Job, ...]:
        return (Job("sql-source", self.script), *self.rivals)


def dlt(goal: str = "", label: str = "dlt", **options: object) -> Job:
    return Job(label, "dlt_load", options, goal=goal)


def ourselves(label: str, goal: str = "", data: Dataset | None = None, **options: object) -> Job:
    return Job(f"ours, {label}", "our_load", options, data, goal)


CHECKED = Load(checks=True)
INCREMENTAL = Load(disposition="merge", cursor="updated_at", past_runs=1)
MAPPED = {"lineitem": "SELECT * REPLACE (md5(l_comment) AS l_comment) FROM lineitem"}
ONE_WORKER = (ourselves("one worker", "1.7x faster", workers=1), ourselves("no executor", workers=0))

WORKLOADS = [
    Workload(
        "checked",
        "lineitem, 2,000,000 rows, replace, 20 checks",
        datasets.lineitem(),
        (
            dlt("2x faster, under 600 MB", "dlt + pandera"),
            dlt("3.5x faster", "dlt + GX", checker="gx"),
            ourselves("no checks", "at most 1.15x slower", checks=False),
        ),
        CHECKED,
    ),
    Workload(
        "mixed", "1,500,000 rows of text, JSON, floats and times", datasets.events(), (dlt("1.5x faster"),)
    ),
    Workload("idle", "The same table, nothing new", datasets.events(), (dlt("2x faster"),), INCREMENTAL),
    Workload(
        "merge",
        "The same table, 1% of rows changed",
        datasets.events(),
        (dlt("2x faster"),),
        INCREMENTAL,
        change_one_in=100,
    ),
    Workload("tables", "200 tables of 500 rows", datasets.many_tables(200, 500), (dlt("3x faster"),)),
    Workload(
        "map",
        "A row-wise map, 200,000 lineitem rows",
        datasets.lineitem(200_000),
        (dlt("10x faster", "dlt, default back end"), dlt("", "dlt, Parquet files", file_format="parquet")),
        Load(row_map=True),
        databases=("postgres",),
        expected=MAPPED,
    ),
    Workload(
        "in-memory",
        "The 20 checks on lineitem, call only",
        datasets.lineitem(),
        (
            Job("GX", "peer_validate", {"checker": "gx"}, goal="20x faster"),
            Job("pandera", "peer_validate", goal="no slower"),
        ),
        script="our_validate",
        databases=(),
    ),
    Workload(
        "profile",
        "Profile of 329 columns by 18,877 rows, call only",
        datasets.wide(329, 18_877),
        (Job("DuckDB's SUMMARIZE", "duckdb_summarize", goal="no slower"),),
        script="our_profile",
        databases=(),
    ),
    Workload(
        "to-postgres",
        "lineitem into PostgreSQL",
        datasets.lineitem(),
        (dlt("2x faster", file_format="csv", streams=True),),
        Load(destination="postgres"),
        databases=("postgres",),
    ),
    Workload(
        "to-parquet",
        "lineitem into Parquet files",
        datasets.lineitem(),
        (dlt("2x faster", file_format="parquet"),),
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
        "workers-slow",
        "Two workers, 2 MB/s a connection, 200,000 rows",
        datasets.lineitem(200_000),
        ONE_WORKER,
        Load(workers=2),
        databases=("postgres",),
        bytes_per_second=2e6,
    ),
    Workload(
        "ten-times",
        "lineitem, 20,000,000 rows, 20 checks",
        datasets.lineitem(20_000_000),
        (ourselves("2,000,000 rows", "at most 11x slower, 1.3x the memory", datasets.lineitem()),),
        CHECKED,
        databases=("postgres",),
    ),
]

# Inputs that nobody tuned to. They have no goals: they show where the next gap is.
SHAPES = [
    Workload("tiny", "10 rows", datasets.events(10), (dlt(),)),
    Workload("wide", "1,000 columns by 20,000 rows", datasets.wide(1000, 20_000), (dlt(),)),
    Workload("many-tables", "1,000 tables of 100 rows", datasets.many_tables(1000, 100), (dlt(),)),
    Workload("large-values", "500 values of 1 MB", datasets.large_values(500), (dlt(),)),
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
        (dlt(label="dlt, split in a map"),),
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
        (dlt(),),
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
