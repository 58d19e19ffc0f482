"""Time sql-source beside its peers, and print a Markdown table. Progress goes to standard error."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import environments
from benchmarks.sources import Sources
from benchmarks.trial import Bench, Measure, run_trial
from benchmarks.workloads import ALL, SHAPES, WORKLOADS, Workload

NAMES = {"postgres": "PostgreSQL", "mysql": "MariaDB", "sqlite": "SQLite", None: "memory"}


def main() -> int:
    arguments = parse_arguments()
    progress("Installing our wheel and the peers")
    ours = (arguments.our_python or environments.ours()).absolute()
    peers = (arguments.peer_python or environments.peers()).absolute()
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"best of {arguments.repeat}, scale {arguments.scale:g}.",
        f"Ours: {environments.versions(ours, 'sql-source', 'duckdb', 'pyarrow', 'sqlalchemy')}.",
        f"Peers: {environments.versions(peers, 'dlt', 'connectorx', 'pandera', 'great-expectations')}.",
        sep="\n",
    )

    rows = [("Workload", "Source", "sql-source", "Beside", "Which takes", "We are"), ("---",) * 6]
    ours_failed = False
    with Sources() as sources:
        bench = Bench(ours, peers, sources, arguments.scale, arguments.repeat)
        try:
            for workload in arguments.workloads:
                for database in databases(workload, arguments.database):
                    progress(f"{workload.name}, {NAMES[database]}")
                    measures = run_trial(bench, workload, database)
                    ours_failed |= measures[0] is None
                    rows += table_rows(workload, database, measures)
        finally:  # an interrupted run still shows what it measured
            print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
    return int(ours_failed)


def parse_arguments() -> argparse.Namespace:
    known = {workload.name: workload for workload in WORKLOADS + SHAPES}
    parser = argparse.ArgumentParser(
        "benchmarks/run",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {name:17}{workload.title}" for name, workload in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="run only these")
    parser.add_argument("--shapes", action="store_true", help="run the odd shapes, not the main workloads")
    parser.add_argument("--database", action="append", choices=ALL, help="the source; may be repeated")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each job, of which the best counts")
    parser.add_argument(
        "--scale", type=float, default=1, help="share of the rows, such as 0.01 for a quick try"
    )
    parser.add_argument(
        "--our-python", type=Path, help="use this interpreter instead of installing our wheel"
    )
    parser.add_argument(
        "--peer-python", type=Path, help="use this interpreter instead of installing the peers"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"no workload is called {', '.join(unknown)}. Choose from {', '.join(known)}.")
    arguments.workloads = [known[name] for name in arguments.names] or (
        SHAPES if arguments.shapes else WORKLOADS
    )
    return arguments


def databases(workload: Workload, asked: list[str] | None) -> list[str | None]:
    if not workload.databases:
        return [None]
    # SQLite has no connection to slow down.
    return [kind for kind in asked or workload.databases if not (workload.link and kind == "sqlite")]


def table_rows(
    workload: Workload, database: str | None, measures: list[Measure | None]
) -> Iterator[tuple[str, ...]]:
    def show(measure: Measure | None) -> str:
        if measure is None:
            return "failed"
        trips = f", {measure.round_trips:,} round trips" if workload.link and workload.link.round_trip else ""
        size = f", file {measure.file_size / 1e6:,.0f} MB" if workload.shows_file_size else ""
        return f"{measure.seconds:.2f} s, {measure.memory / 1e6:,.0f} MB{size}{trips}"

    ours, *others = measures
    for rival, theirs in zip(workload.rivals, others, strict=True):
        ratio = compare(ours.seconds, theirs.seconds) if ours and theirs else ""
        yield workload.title, NAMES[database], show(ours), rival.label, show(theirs), ratio


def compare(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.2f}x faster" if ours <= theirs else f"{ours / theirs:.2f}x slower"


def progress(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
