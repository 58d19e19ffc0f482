"""Stop a read at a chosen row for as long as a test likes, so that nothing depends on timing."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.pipelines.copies import load


def numbers(db, rows, definition="id INTEGER PRIMARY KEY, n INTEGER"):
    db.run(f"CREATE TABLE t ({definition})")
    db.insert("t", [(i, i) for i in range(rows)])


def slowed(db, postgres, mysql):
    """Make the view v: the table t, with a statement that runs whenever a row's `n` is read."""
    if db.kind == "postgres":
        body = f"BEGIN {postgres}; RETURN id; END"
        db.run(f"CREATE FUNCTION delayed_id(id int) RETURNS int STABLE LANGUAGE plpgsql AS $$ {body} $$")
    else:
        db.run(f"CREATE FUNCTION delayed_id(id int) RETURNS int BEGIN {mysql}; RETURN id; END")
    db.run("CREATE VIEW v AS SELECT id, delayed_id(id) AS n FROM t")


def gated(db, row):
    """Make the view v, whose reader waits at a row while a `Gate` is shut."""
    slowed(
        db,
        f"IF id = {row} THEN PERFORM pg_advisory_xact_lock_shared(n) FROM generate_series(1, 2) n; END IF",
        f"IF id = {row} THEN DO GET_LOCK(database(), 600), RELEASE_LOCK(database()); END IF",
    )


class Gate:
    def __init__(self, db):
        self.db, self.is_postgres = db, db.kind == "postgres"
        self._keeper = db.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        self._keeper.exec_driver_sql(
            "SELECT pg_advisory_lock(1)" if self.is_postgres else "SELECT GET_LOCK(database(), 0)"
        )
        self._seen = set()

    def next_reader(self):
        """Wait until a session that was not here before stands at the gate. Returns its id."""
        query = (
            "SELECT pid FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()"
            if self.is_postgres
            else "SELECT id FROM information_schema.processlist WHERE state = 'User lock' AND db = database()"
        )
        (session,) = min(until(lambda: set(self.db.rows(query)) - self._seen))
        self._seen.add((session,))
        return session

    def drop_next_reader(self):
        session = self.next_reader()
        self.db.run(f"SELECT pg_terminate_backend({session})" if self.is_postgres else f"KILL {session}")

    def open(self):
        self._keeper.close()


@contextmanager
def loading(db, resource, **options):
    """A load that runs up to the gate. It gives the gate, and the future of the table's info."""
    with ThreadPoolExecutor(1) as thread:
        gate = Gate(db)
        try:
            yield gate, thread.submit(load, resource, **options)
        finally:
            gate.open()


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result
