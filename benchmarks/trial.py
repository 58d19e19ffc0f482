"""Runs a workload's jobs in turn, each as a whole process, and keeps each one's best time."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import FOLDER, environments
from benchmarks.history import lengthen_history
from benchmarks.jobs.load import DUCKDB_FILE
from benchmarks.slow_link import Proxy, slow_link
from benchmarks.sources import Source, Sources
from benchmarks.verify import Failed, verify
from benchmarks.workloads import Job, Workload
from tests.databases import Database


@dataclass(frozen=True)
class Bench:
    """What all trials share."""

    our_python: Path
    peer_python: Path
    sources: Sources
    scale: float
    repeat: int


@dataclass(frozen=True)
class Measure:
    seconds: float
    memory: int  # the peak, in bytes, of the largest process
    file_size: int
    round_trips: int  # to a distant source


def run_trial(bench: Bench, workload: Workload, database: str | None) -> list[Measure | None]:
    """A measure for each of the workload's jobs, ours first, or None for a job that failed."""
    with ExitStack() as stack:
        runners = [stack.enter_context(Runner(bench, workload, job, database)) for job in workload.jobs]
        for runner in runners:
            runner.attempt(runner.make_past)
        for _ in range(bench.repeat):
            if workload.change_one_in:
                runners[0].source.change(workload.change_one_in)
            for runner in runners:
                runner.attempt(runner.measure)
        return [runner.best for runner in runners]


class Runner(ExitStack):
    """One job, with a working folder and a destination of its own."""

    def __init__(self, bench: Bench, workload: Workload, job: Job, database: str | None) -> None:
        super().__init__()
        self.bench, self.workload, self.job = bench, workload, job
        self.best: Measure | None = None
        self.has_failed = False
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.source: Source | None = None
        self.postgres: Database | None = None
        self.proxy = Proxy()

        data = tuple(table.scaled(bench.scale) for table in job.data or workload.data)
        self.load = workload.load._replace(**job.options)
        if database is None:
            self.load = self.load._replace(source=str(data[0].file()))
            return
        self.source = bench.sources.get(database, data)
        if workload.link:
            self.proxy = self.enter_context(slow_link(self.source.db.url, workload.link))
        self.load = self.load._replace(source=self.proxy.url or self.source.db.url)

    def attempt(self, step: Callable[[], None]) -> None:
        """A job that fails is reported and left out, and the others go on."""
        try:
            if not self.has_failed:
                step()
        except Failed as failure:
            print(f"{self.workload.name}: {self.job.label} failed.\n{failure}", file=sys.stderr)
            self.has_failed, self.best = True, None

    def make_past(self) -> None:
        for _ in range(self.load.past_runs):
            self._run()
        if self.load.history:
            lengthen_history(self.folder / DUCKDB_FILE, self.load.history)

    def measure(self) -> None:
        if not self.load.past_runs:
            shutil.rmtree(self.folder)
            self.folder.mkdir()
        with ExitStack() as stack:
            if self.load.destination == "postgres":
                self.postgres = stack.enter_context(self.bench.sources.server("postgres").database())
                self.load = self.load._replace(destination_url=self.postgres.url)
            measure = self._run()
            if self.source:
                self._verify(self.source)
        print(f"  {self.job.label}: {measure.seconds:.2f} s", file=sys.stderr)
        if self.best is None or measure.seconds < self.best.seconds:
            self.best = measure

    def _run(self) -> Measure:
        self.proxy.requests.clear()
        job = [self._python, FOLDER / "jobs" / f"{self.job.script}.py", self.load.to_json()]
        variables = {
            **environments.VARIABLES,
            "DLT_PROJECT_DIR": self.folder,
            "DLT_DATA_DIR": self.folder / "dlt",
        }
        os.sync()  # or this job would wait for the disk to take what the one before it wrote
        done = subprocess.run(
            [sys.executable, "-S", FOLDER / "stopwatch.py", *job],
            cwd=self.folder,
            env=variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise Failed("\n".join(done.stderr.splitlines()[-12:]))
        *printed, last_line = done.stdout.splitlines()
        seconds, memory = json.loads(last_line)
        if self.source is None:  # a job in memory times its own call
            seconds = float(printed[-1])
        file_size = sum(file.stat().st_size for file in self.folder.glob(f"{DUCKDB_FILE}*"))
        return Measure(seconds, memory, file_size, len(self.proxy.requests))

    @property
    def _python(self) -> Path:
        if self.job.script.startswith("scanner_"):
            return environments.scanner()
        return self.bench.our_python if self.job.script.startswith("our_") else self.bench.peer_python

    def _verify(self, source: Source) -> None:
        expected = {table.name: (table, source.contents[table.name]) for table in source.dataset}
        if self.workload.expected:
            [(table, rows)] = expected.values()
            queries = self.workload.expected.items()
            expected = {name: (table, f"WITH {table.name} AS ({rows}) {query}") for name, query in queries}
        verify(expected, self.folder, self.postgres)
