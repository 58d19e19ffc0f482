"""Random histories of a source and its loads. With no repair, the copy comes to equal it, or says why not."""

import datetime as dt
import itertools
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
import sqlalchemy as sa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import sql_source
from sql_source.destinations import state
from sql_source.pipelines import table_load
from tests.pipelines.copies import pipeline, timestamp

START = dt.datetime(2024, 1, 1)
values = st.sampled_from([None, -1, 0, 1, 2, 2.5])  # a negative one fails the check, and 1 the filter
# None is a NULL cursor. A short step back is a commit that comes late, and a long one is a back-dated row.
minutes = st.sampled_from([None, -9000, -59, 0, 1, 90, 5000])
new_rows = st.lists(st.tuples(minutes, values), min_size=1, max_size=4)
picks = st.integers(0, 20)
edits = st.one_of(
    st.tuples(st.just("insert"), new_rows),
    st.tuples(st.just("update"), picks, minutes, values),
    st.tuples(st.just("update_silently"), picks, values),
    st.tuples(st.just("delete"), picks),
    st.tuples(st.sampled_from(["truncate", "dump", "restore", "swap", "alter"])),
)
MERGES = ("merge", "scd2", "scan")
DISPOSITIONS = {
    "scd2": {"disposition": "merge", "strategy": "scd2"},
    "keyless": "append",
    "append": "append",
    "replace": "replace",
}
numbers = itertools.count()


class Source:
    """The table t, and what can happen to it."""

    def __init__(self, database, has_key):
        self.database, self.has_key = database, has_key
        self.clock, self.count, self.dumped, self.has_extra = START, 0, [], False
        database.run("DROP TABLE IF EXISTS t")
        self.create("t", [])

    def create(self, name, rows):
        number = "INTEGER" if self.database.kind == "sqlite" else "FLOAT8"  # in SQLite, 2.5 widens the column
        self.database.run(
            f"CREATE TABLE {name} (id INTEGER {'PRIMARY KEY' * self.has_key}, label INTEGER, "
            f"stamp {timestamp(self.database)}, v {number}, secret VARCHAR(9) DEFAULT 'clear')",
            *(insert(name, id_, sql(stamp), value) for id_, stamp, value, *_ in rows),
        )
        self.has_extra = False

    def rows(self, columns="id, stamp, v, secret"):
        return [
            (id_, dt.datetime.fromisoformat(stamp) if isinstance(stamp, str) else stamp, *others)
            for id_, stamp, *others in self.database.rows(f"SELECT {columns} FROM t")
        ]

    def stamp(self, step):
        if step is None:
            return "NULL"
        stamp = self.clock + dt.timedelta(minutes=step)
        self.clock = max(self.clock, stamp)
        return f"'{stamp.isoformat('T' if step % 2 else ' ')}'"

    def where(self, pick):
        ids = sorted(row[0] for row in self.rows()) or [0]
        return f"WHERE id = {ids[pick % len(ids)]}"

    def insert(self, rows):
        for step, value in rows:
            self.count += 1
            id_ = self.count if self.has_key else self.count % 3
            self.database.run(insert("t", id_, self.stamp(step), value))

    def update(self, pick, step, value):
        self.database.run(f"UPDATE t SET stamp = {self.stamp(step)}, v = {sql(value)} {self.where(pick)}")

    def update_silently(self, pick, value):
        self.database.run(f"UPDATE t SET v = {sql(value)} {self.where(pick)}")

    def delete(self, pick):
        self.database.run(f"DELETE FROM t {self.where(pick)}")

    def truncate(self):
        self.database.run("DELETE FROM t" if self.database.kind == "sqlite" else "TRUNCATE t")

    def dump(self):
        self.dumped = self.rows()

    def restore(self):
        self.database.run("DROP TABLE t")
        self.create("t", self.dumped)

    def swap(self):
        name = f"new_{next(numbers)}"
        self.create(name, [(id_, stamp, 2) for id_, stamp, *_ in self.rows()[1:]])
        self.database.run("ALTER TABLE t RENAME TO old", f"ALTER TABLE {name} RENAME TO t", "DROP TABLE old")

    def alter(self):
        self.count += 1
        add = f"ADD extra INTEGER NOT NULL DEFAULT {self.count}"
        self.database.run(f"ALTER TABLE t {'DROP extra' if self.has_extra else add}")
        self.has_extra = not self.has_extra


class History(RuleBasedStateMachine):
    changes = "scan"  # how the mode "scan", which has no cursor, finds them

    def __init__(self, database, destination):
        super().__init__()
        self.database = database
        self.pipeline = pipeline(destination=destination, dataset_name=f"data_{next(numbers)}")
        self.mode, self.on_delete, self.tables = "merge", None, {}
        self.steps, self.loaded_steps = set(), set()  # of "mask" and "filter"

    @initialize(
        mode=st.sampled_from(["merge", "merge", "scan", "scd2", "append", "keyless", "replace"]),
        audit_rows=st.sampled_from([None, 3]),
        masks_key=st.sampled_from([False, False, True]),
        is_checked=st.booleans(),
        rows=st.tuples(new_rows, new_rows),
    )
    def create(self, mode, audit_rows, masks_key, is_checked, rows):
        self.mode, self.audit_rows, self.masks_key = mode, audit_rows, masks_key
        self.is_checked = is_checked and mode in MERGES
        self.source = Source(self.database, has_key=mode != "keyless")
        self.source.insert([*rows[0], *rows[1]])
        self.source.dump()
        self.load()

    @rule(changes=st.lists(edits, max_size=4), chunk_size=st.sampled_from([2, 1000]), packaged=st.booleans())
    def change_and_catch_up(self, changes, chunk_size, packaged):
        self.change(changes)
        # The rotation that is under way must end, and then a whole one.
        runs = 2 * (len(self.source.rows()) // self.audit_rows + 1) if self.audit_rows else 1
        for _ in range(runs):
            self.load(chunk_size, packaged)
            if self.is_held_back() or not (differences := self.differences()):
                return
        raise AssertionError(differences)

    @rule(changes=st.lists(edits, min_size=1, max_size=3))
    def change_and_load_once(self, changes):
        self.change(changes)
        self.load()

    @precondition(lambda self: self.mode in MERGES)
    @rule(step=st.sampled_from(["mask", "filter"]))
    def add_or_forget(self, step):
        self.steps ^= {step}
        self.change_and_catch_up([], 1000, False)

    @precondition(lambda self: self.loaded_steps - self.steps)
    @rule()
    def repair(self):
        self.pipeline.reconcile(self.resource(), repair=True, allow_empty=True)
        self.look()
        self.loaded_steps = set(self.steps)
        assert not self.differences()

    @precondition(lambda self: self.mode != "keyless" and not (self.mode == "scd2" or self.is_checked))
    @rule(mode=st.sampled_from(["merge", "scan", "append", "replace"]))
    def change_disposition(self, mode):
        if not (self.steps or self.loaded_steps):
            self.mode, self.on_delete = mode, "archive"
            self.change_and_catch_up([], 1000, False)

    @rule(
        changes=st.lists(edits, max_size=2),
        step=st.sampled_from(["ingest", "compare", "check_changes", "writes_for", "check"]) | picks,
    )
    def fail(self, changes, step):
        """Stop a run at one of its steps, or at a statement of that number."""
        self.change(changes)
        before, statements = self.copy(), itertools.count()

        def stop(*arguments):
            if next(statements) == step:
                raise KeyboardInterrupt

        if step == "check":
            with pytest.raises(sql_source.CheckFailed):
                self.pipeline.run(self.resource().expect_table_row_count_to_equal(1000))
        elif isinstance(step, str):
            with (
                mock.patch.object(table_load, step, side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                self.pipeline.run(self.resource())
        else:
            sa.event.listen(sa.Engine, "before_cursor_execute", stop)
            try:
                with suppress(KeyboardInterrupt):
                    self.pipeline.run(self.resource())
                    before = None  # it needed fewer
            finally:
                sa.event.remove(sa.Engine, "before_cursor_execute", stop)
        self.look()
        assert before in (None, self.copy()) or self.has_committed()

    @precondition(lambda self: self.is_checked and self.steps == self.loaded_steps)
    @rule()
    def replay(self):
        before = self.copy(), self.copy("t__quarantine")
        self.pipeline.replay_quarantine(self.resource())
        self.look()
        assert (self.copy(), self.copy("t__quarantine")) == before

    def has_committed(self):
        """Whether a run that was stopped had committed already. Only a log has statements after that."""
        return False

    def change(self, changes):
        for name, *arguments in changes:
            getattr(self.source, name)(*arguments)

    def load(self, chunk_size=1000, packaged=False):
        """Run once, and assert what holds after any run, however little of the table it has compared."""
        before = self.copy()
        if packaged:
            self.pipeline.extract(self.resource(chunk_size))
        self.pipeline.run(None if packaged else self.resource(chunk_size))
        self.loaded_steps |= self.steps
        self.look()
        after, wanted = self.copy(), Counter(self.wanted())
        assert not after - before - wanted, "a row was invented or repeated"
        if self.mode not in MERGES:
            assert self.mode == "replace" or not before - after, "an append lost a row"
            return
        assert len(ids(after)) == after.total(), "a key is there twice"
        gone = ids(before) - ids(after)
        assert not gone & ids(wanted), "a row was deleted that has not left"
        if self.mode == "merge" or self.on_delete:
            assert gone <= ids(self.copy("t__deleted"))
        assert ("step_removed" in self.problems) == bool(self.loaded_steps - self.steps)
        masked = {row[:2] for row in before if row[3] == "#"}
        assert not masked & {row[:2] for row in after if row[3] == "clear"}, "an old row was unmasked"

    @property
    def has_cursor(self):
        return self.mode != "scan"

    def resource(self, chunk_size=1000):
        resource = sql_source.sql_table(
            self.database.url,
            "t",
            incremental=sql_source.incremental("stamp") if self.has_cursor else None,
            changes=None if self.has_cursor else self.changes,
            chunk_size=chunk_size,
            write_disposition=DISPOSITIONS.get(self.mode),
            on_delete=self.on_delete,
            audit_rows=self.audit_rows,
        )
        if self.is_checked:
            resource.expect_column_values_to_be_between("v", 0, on_fail="quarantine")
        if "filter" in self.steps:
            resource.add_filter(lambda row: row["v"] != 1)
        if "mask" in self.steps:
            resource.add_map(lambda row: row | {"secret": "#"})
        return resource.add_map(lambda row: row | {"id": -1 - row["id"]}) if self.masks_key else resource

    def wanted(self, columns="id, stamp, v, secret"):
        """The source's rows, as the steps leave them."""
        return [
            (-1 - id_ if self.masks_key else id_, stamp, v, "#" if "mask" in self.steps else secret, *extra)
            for id_, stamp, v, secret, *extra in self.source.rows(columns)
            if v != 1 or "filter" not in self.steps
        ]

    def is_held_back(self):
        assert self.masks_key or "too_large_to_map" not in self.problems
        return self.problems & {"too_large_to_map", "step_removed"}

    def differences(self):
        if self.mode in ("append", "keyless"):
            copy, wanted = self.copy(), Counter(self.wanted())
            if "appended_rows_differ" not in self.problems:
                return wanted - copy
            return Counter(row[1] for row in wanted.elements()) - Counter(row[1] for row in copy.elements())
        columns = "id, stamp, v, secret" + ", extra" * self.source.has_extra
        wanted = self.wanted(columns)
        bad = [row[:4] for row in wanted if self.is_checked and (row[2] or 0) < 0]
        # A row whose update is in quarantine keeps its last good version.
        good = Counter(row for row in wanted if row[0] not in ids(bad))
        copy = Counter(row for row in self.copy("t", columns).elements() if row[0] not in ids(bad))
        pairs = (copy, good), (self.copy("t__quarantine"), Counter(bad))
        return [(ours - theirs, theirs - ours) for ours, theirs in pairs if ours != theirs]

    def look(self):
        """Read the copy after a run, all at once, since opening the destination is slow."""
        with self.pipeline.open() as store, store.cursor() as db:
            saved = state.read(store, self.pipeline.pipeline_name)["t"]
            self.problems = {problem.kind.value for problem in saved.problems}
            self.tables = {
                name: db.sql(f"FROM {store.relation(name)}").to_arrow_table().to_pylist()
                for name in store.tables().keys() & {"t", "t__quarantine", "t__deleted"}
            }
        if self.mode != "scd2":  # whose closed rows stay
            assert saved.condition.has_rows == bool(self.copy())

    def copy(self, table="t", columns="id, stamp, v, secret"):
        current = (row for row in self.tables.get(table, ()) if not row.get("_dlt_valid_to"))
        return Counter(tuple(map(row.get, columns.split(", "))) for row in current)


class LogHistory(History):
    """The same with the server's log, where one run must always be enough."""

    changes = "log"

    @initialize(
        mode=st.sampled_from(["scan", "scan", "scd2"]),
        is_checked=st.booleans(),
        rows=st.tuples(new_rows, new_rows),
    )
    def create(self, mode, is_checked, rows):
        super().create(mode, None, False, is_checked, rows)

    @property
    def has_cursor(self):
        return self.mode not in ("scan", "scd2")

    def has_committed(self):
        return self.is_held_back() or not self.differences()

    def teardown(self):
        if self.tables:
            self.pipeline.drop_all()
        assert self.database.kind == "mysql" or not self.database.rows("SELECT 1 FROM pg_replication_slots")


def insert(table, id_, stamp, value):
    """With no label, a new row could look like an old one under another mask, which is refused."""
    return f"INSERT INTO {table} (id, label, stamp, v) VALUES ({id_}, {id_}, {stamp}, {sql(value)})"


def ids(rows):
    return {row[0] for row in rows}


def sql(value):
    return "NULL" if value is None else f"'{value}'" if isinstance(value, dt.datetime) else str(value)


@pytest.mark.parametrize(
    ("source", "destination"),
    [("sqlite", "duckdb"), ("postgres", "duckdb"), ("mysql", "filesystem"), ("sqlite", "postgres")],
)
def test_the_copy_follows_any_history(source, destination, request):
    place = request.getfixturevalue("postgres").url if destination == "postgres" else f"copy_{destination}"
    made = getattr(sql_source.destinations, destination)(place)
    database = request.getfixturevalue(source)
    examples = settings().max_examples // (6 if destination == "duckdb" else 15)
    run_state_machine_as_test(
        lambda: History(database, made), settings=settings(max_examples=examples, stateful_step_count=10)
    )


@pytest.mark.parametrize("source", ["logging_postgres", "logging_mysql"])
def test_the_copy_follows_any_history_in_the_log(source, request):
    database = request.getfixturevalue(source)
    run_state_machine_as_test(
        lambda: LogHistory(database, sql_source.destinations.duckdb("copy_duckdb")),
        settings=settings(max_examples=settings().max_examples // 15, stateful_step_count=10),
    )
