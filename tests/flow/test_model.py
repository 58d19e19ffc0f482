"""Random histories of a source and its loads. After each good run, the copy equals a simple model."""

import datetime as dt
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import sql_source
from tests.flow.copies import pipeline

START = dt.datetime(2024, 1, 1)
values = st.sampled_from([None, -1, 0, 1, 2])
# None is a NULL cursor, and a step back is a commit that comes late, but within the window.
minutes = st.sampled_from([None, -59, -1, 0, 0, 1, 90, 5000])
DISPOSITIONS = {"scd2": {"disposition": "merge", "strategy": "scd2"}, "keyless": "append"}


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.source = sqlite3.connect(f"{self.folder.name}/source.db", isolation_level=None)
        self.pipeline = pipeline(
            destination=sql_source.destinations.duckdb(f"{self.folder.name}/copy.duckdb")
        )
        self.clock, self.count, self.extra_columns = START, 0, []
        self.model = {}  # the rows that should be in the copy, by what tells them apart
        self.mode = "merge"

    def teardown(self):
        self.source.close()
        self.folder.cleanup()

    @initialize(
        mode=st.sampled_from(["merge", "append", "replace", "scd2", "keyless"]), is_masked=st.booleans()
    )
    def create(self, mode, is_masked):
        self.mode, self.is_masked = mode, is_masked
        key = "" if mode == "keyless" else "PRIMARY KEY"
        self.source.execute(f"CREATE TABLE t (id INTEGER {key}, stamp DATETIME, v INTEGER)")

    def stamp(self, step):
        if step is None:
            return None
        stamp = self.clock + dt.timedelta(minutes=step)
        self.clock = max(self.clock, stamp)
        return stamp.isoformat("T" if step % 2 else " ")

    @rule(rows=st.lists(st.tuples(minutes, values), min_size=1, max_size=3))
    def insert(self, rows):
        for step, value in rows:
            self.count += 1
            id_ = self.count % 2 if self.mode == "keyless" else self.count
            self.source.execute(
                "INSERT INTO t (id, stamp, v) VALUES (?, ?, ?)", (id_, self.stamp(step), value)
            )

    @precondition(lambda self: self.count and self.mode != "keyless")
    @rule(pick=st.integers(0, 20), step=minutes, value=values | st.just(2.5))
    def update(self, pick, step, value):
        row = (self.stamp(step), value, pick % self.count + 1)
        self.source.execute("UPDATE t SET stamp = ?, v = ? WHERE id = ?", row)

    @rule(drop=st.booleans())
    def alter(self, drop):
        if drop and self.extra_columns:
            self.source.execute(f"ALTER TABLE t DROP {self.extra_columns.pop()}")
        else:
            self.extra_columns.append(name := f"c{self.count}_{len(self.extra_columns)}")
            self.source.execute(f"ALTER TABLE t ADD {name} TEXT NOT NULL DEFAULT 'x'")

    @precondition(lambda self: self.mode in ("merge", "append", "replace"))
    @rule(mode=st.sampled_from(["merge", "append", "replace"]))
    def change_disposition(self, mode):
        self.mode = mode

    def resource(self, chunk_size=2):
        resource = sql_source.sql_table(
            f"sqlite:///{self.folder.name}/source.db",
            "t",
            incremental=sql_source.incremental("stamp"),
            chunk_size=chunk_size,
            write_disposition=DISPOSITIONS.get(self.mode, self.mode),
        )
        return resource.add_map(lambda row: row | {"id": -row["id"]}) if self.is_masked else resource

    @rule(dry_run=st.booleans())
    def fail(self, dry_run):
        before = self.copy()
        with pytest.raises(sql_source.CheckFailed):
            self.pipeline.run(self.resource().expect_table_row_count_to_equal(1000), dry_run=dry_run)
        assert self.copy() == before

    @rule(chunk_size=st.sampled_from([1, 2, 1000]), in_two_steps=st.booleans())
    def run(self, chunk_size, in_two_steps):
        if in_two_steps:
            self.pipeline.extract(self.resource(chunk_size))
        self.pipeline.run(None if in_two_steps else self.resource(chunk_size))
        with closing(self.source.execute("SELECT id, stamp, v FROM t")) as found:
            rows = [(id_, stamp and dt.datetime.fromisoformat(stamp), v) for id_, stamp, v in found]
        if self.mode == "append":
            self.model = {**{row[:2]: row for row in rows}, **self.model}
        else:
            self.model = {row[:2]: row for row in rows}
        assert self.copy() == Counter(self.model.values() if self.mode == "append" else rows)

    def copy(self):
        dataset = self.pipeline.dataset()
        if "t" not in dataset.tables:
            return Counter()
        current = "WHERE _dlt_valid_to IS NULL" if self.mode == "scd2" else ""
        return Counter(dataset(f"SELECT abs(id), stamp, v FROM t {current}").fetchall())


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=20)
