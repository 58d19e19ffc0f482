"""The benchmarks still run against our API, and they notice a wrong copy."""

from __future__ import annotations

import sys
from pathlib import Path

import duckdb
import pytest

from benchmarks import datasets, sources
from benchmarks.jobs.load import DATASET, DUCKDB_FILE
from benchmarks.trial import Bench, Runner
from benchmarks.verify import Failed, verify
from benchmarks.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def cache(project, monkeypatch):
    monkeypatch.setattr(datasets, "CACHE", project)
    monkeypatch.setattr(sources, "CACHE", project)


def test_our_merge_is_timed_and_verified():
    [workload] = [workload for workload in WORKLOADS if workload.name == "merge"]
    with sources.Sources() as databases:
        bench = Bench(Path(sys.executable), Path(sys.executable), databases, scale=0.001, repeat=1)
        with Runner(bench, workload, workload.jobs[0], "sqlite") as runner:
            runner.make_past()
            runner.source.change(workload.change_one_in)
            runner.measure()
    assert runner.best.seconds > 0
    assert 20e6 < runner.best.memory < 2e9


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM events WHERE id = 3",
        "INSERT INTO events FROM events WHERE id = 3",
        "UPDATE events SET score = score + 1e-9",
        "UPDATE events SET note = '' WHERE note IS NULL",
        "UPDATE events SET id = 7 - id WHERE id IN (3, 4)",
        "ALTER TABLE events DROP COLUMN payload",
    ],
)
def test_a_wrong_copy_is_noticed(project, damage):
    [table] = datasets.events(100)
    expected = {"events": (table, f"FROM '{table.file()}'")}

    def run(statement: str) -> None:
        with duckdb.connect(DUCKDB_FILE) as db:
            db.execute(f"CREATE SCHEMA IF NOT EXISTS {DATASET}; USE {DATASET}; {statement}")

    run(f"CREATE TABLE events AS FROM '{table.file()}'")
    verify(expected, project, postgres=None)
    run(damage)
    with pytest.raises(Failed):
        verify(expected, project, postgres=None)
