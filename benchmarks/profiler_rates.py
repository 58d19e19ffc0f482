"""How often a proposed suite passes on later data, and how often it catches damage.

    python benchmarks/profiler_rates.py            # the two rates, as Markdown
    python benchmarks/profiler_rates.py --speed    # a wide table, against DuckDB's SUMMARIZE

TPC-H is included if `tpchgen-cli` is installed (`pip install ".[bench]"`).
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sql_source.checks import Suite
from sql_source.explore.profile import profile
from sql_source.explore.validator import Validator

ROWS = 25_000
PROFILED = (1_000, 5_000)  # the first rows of each table. No key is declared to the profiler
DAMAGES = ("new nulls", "new category", "changed unit", "duplicate keys", "dropped column")


@dataclass(frozen=True)
class Case:
    """A table in the order in which it grew, and the columns that each kind of damage can strike."""

    name: str
    table: pa.Table
    key: str
    categories: str
    measures: str


class Dice:
    def __init__(self, seed: int, rows: int = ROWS) -> None:
        self.random, self.rows = np.random.default_rng(seed), rows
        self.age = np.linspace(0, 1, rows)

    def pick(self, choices: str, skew: float = 1) -> np.ndarray:
        values = choices.split(",")
        weights = 1 / np.arange(1, len(values) + 1) ** skew
        return self.random.choice(values, self.rows, p=weights / weights.sum())

    def amounts(self, median: float, sigma: float) -> np.ndarray:
        return (median * self.random.lognormal(0, sigma, self.rows)).round(2)

    def normal(self, mean: float, deviation: float) -> np.ndarray:
        return self.random.normal(mean, deviation, self.rows).round(1)

    def integers(self, low: int, high: int | np.ndarray) -> np.ndarray:
        return self.random.integers(low, high, self.rows)

    def times(self, gap: float) -> np.ndarray:
        seconds = self.random.exponential(gap, self.rows).cumsum().astype("timedelta64[s]")
        return np.datetime64("2024-01-01", "us") + seconds

    def texts(self, form: str, numbers: np.ndarray) -> list[str]:
        return [form.format(number) for number in numbers]

    def sparse(self, values: np.ndarray | list[str], missing: float) -> pa.Array:
        return pa.array(values, mask=self.random.random(self.rows) < missing)


def invented(seed: int) -> Iterator[Case]:
    d, ids = Dice(seed), np.arange(1, ROWS + 1)
    orders = {
        "id": ids,
        "customer_id": d.integers(1, 200 + ids // 5),
        "status": d.pick("delivered,shipped,paid,new,cancelled,refunded", 1.5),
        "payment": d.pick("card,paypal,transfer,voucher"),
        "total": (d.amounts(45, 0.9) * (1 + 0.15 * d.age)).round(2),  # prices rise
        "items": 1 + d.random.poisson(1.5, ROWS),
        "coupon": d.sparse(d.texts("SAVE{}", d.integers(0, 3) + ids // 2000), 0.85),  # campaigns change
        "created_at": d.times(900),
    }
    yield Case("orders", pa.table(orders), "id", "status payment", "total")
    customers = {
        "customer_id": ids * 3 + 1000,
        "email": d.texts("person{}@example.com", ids),
        "first_name": d.pick("Ana,Ben,Chen,Dara,Eli,Femi,Gus,Hana,Ivo,Jo"),
        "phone": d.sparse(d.texts("+1 555 {:07}", d.integers(0, 10**7)), 0.3),
        "country": d.pick("US,GB,DE,FR,CA,AU,NL,SE,ES,IT,BR,IN,JP,MX,NO,PL,IE,NZ,PT,CL,KE,IS", 2),
        "zip": d.texts("{:05}", d.integers(500, 99999)),
        "plan": d.pick("free,plus,team"),
        "credit_limit": d.integers(1, 21) * 500,
        "signed_up": d.times(3000).astype("datetime64[D]"),
    }
    yield Case("customers", pa.table(customers), "customer_id", "country plan", "credit_limit")
    readings = {
        "reading_id": ids,
        "sensor": d.pick("north,south,east,west,roof", 0),
        "temperature": d.normal(18, 3) + 2 * np.sin(d.age * 40),
        "pressure": d.normal(1013, 8),
        "tilt": d.normal(0, 2),
        "rain_mm": d.amounts(2, 0.8) * (d.random.random(ROWS) < 0.2),
        "meter_kwh": d.amounts(1, 0.3).cumsum(),
        "battery": d.sparse(d.normal(3.6, 0.1), 0.02),
        "taken_at": d.times(60),
    }
    yield Case("readings", pa.table(readings), "reading_id", "sensor", "temperature pressure tilt rain_mm")
    events = {
        "event_id": [d.random.bytes(16).hex() for _ in ids],
        "user_id": d.sparse(d.integers(1, 100 + ids), 0.4),
        "event_type": d.pick("view,click,search,add_to_cart,checkout,purchase,refund,report", 2.5),
        "http_status": d.pick("200,304,404,302,500,503", 3).astype(int),
        "path": d.texts("/products/{}", d.random.zipf(1.3, ROWS)),
        "app_version": d.texts("2.{}.0", ids // 3000 + d.integers(0, 2)),
        "latency_ms": d.amounts(80, 1.6),
        "bytes": d.amounts(20_000, 1).astype(int),
        "ts": d.times(2).astype(int) // 10**6,
    }
    yield Case("events", pa.table(events), "event_id", "event_type http_status", "latency_ms bytes")
    ledger = {
        "entry_no": d.texts("JE-{}", ids + 1000),
        "account_type": d.pick("Accounts Payable,Accounts Receivable,Cash,Payroll"),
        "currency": d.pick("EUR,USD,GBP", 2),
        "amount": d.amounts(300, 1.2) * d.random.choice([-1, 1], ROWS),
        "tax": d.amounts(20, 1),
        "period": d.texts("2024-{:02}", 1 + ids // 2500),
        "year": 2024 + ids // 10_000,
        "posted_by": d.pick("ana,ben,chen"),
    }
    yield Case("ledger", pa.table(ledger), "entry_no", "account_type currency", "amount tax")


def tpch() -> Iterator[Case]:
    program = shutil.which("tpchgen-cli") or shutil.which("tpchgen-cli", path=Path(sys.executable).parent)
    if program is None:
        return
    roles = {
        "orders": ("o_orderkey", "o_orderstatus o_orderpriority", "o_totalprice"),
        "lineitem": ("", "l_returnflag l_shipmode l_shipinstruct", "l_quantity l_extendedprice l_discount"),
        "customer": ("c_custkey", "c_mktsegment", "c_acctbal"),
        "part": ("p_partkey", "p_mfgr p_brand p_container", "p_size p_retailprice"),
    }
    with tempfile.TemporaryDirectory() as folder:
        options = ["-s", "0.17", f"--tables={','.join(roles)}", f"--output-dir={folder}"]
        subprocess.run([program, "parquet", *options], check=True, capture_output=True)
        for name, role in roles.items():
            with pq.ParquetFile(Path(folder, f"{name}.parquet")) as file:
                yield Case(f"TPC-H {name}", pa.table(next(file.iter_batches(ROWS))), *role)


def damaged(case: Case, table: pa.Table) -> Iterator[tuple[str, str, pa.Table]]:
    """Each kind of damage, in each column that it can strike."""

    def changed(name: str, values: pa.Array) -> pa.Table:
        return table.set_column(table.column_names.index(name), name, values)

    def replaced(name: str, every: int, value: object) -> pa.Table:
        struck = pa.array(np.arange(len(table)) % every == 1)
        return changed(name, pc.if_else(struck, pa.scalar(value, table[name].type), table[name]))

    for name in table.column_names:
        yield "new nulls", name, replaced(name, 20, None)
        yield "dropped column", name, table.drop_columns(name)
    for name in case.categories.split():
        yield "new category", name, replaced(name, 50, 999 if table[name].type == pa.int64() else "other")
    for name in case.measures.split():
        for factor in (100, 0.001, 2.2):  # cents, thousands, pounds
            values = pc.multiply(table[name].cast(pa.float64()), factor)
            yield "changed unit", f"{name} x{factor}", changed(name, values)
    if case.key:
        yield "duplicate keys", case.key, pa.concat_tables([table, table[:1]])


def failures(suite: Suite, table: pa.Table) -> set[str]:
    return {result.name for result in Validator(table).validate(suite).results if not result.success}


def rates(seed: int) -> None:
    good: Counter[tuple[str, str]] = Counter()
    tried: Counter[tuple[str, str]] = Counter()

    def note(case: Case, what: str, right: bool, detail: str) -> None:
        for row in (case.name, "All"):
            good[row, what] += right
            tried[row, what] += 1
        if not right:
            print(f"wrong: {case.name}, {what}, {detail}", file=sys.stderr)

    cases = [*invented(seed), *tpch()]
    for case in cases:
        plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in case.table.schema]
        table = case.table.cast(pa.schema(plain))
        for rows in PROFILED:
            suite = profile(table[:rows]).suite
            batches = [table[start : start + 2000] for start in range(5000, ROWS, 5000)]
            for later in (*batches, table[-500:], table[: 2 * rows], table):
                failed = failures(suite, later)
                note(case, "later data passes", not failed, f"from {rows} rows: {failed}")
            before = failures(suite, batches[0])  # a false alarm is no catch
            for kind, column, broken in damaged(case, batches[0]):
                note(case, kind, bool(failures(suite, broken) - before), f"from {rows} rows: {column}")

    kinds = ("later data passes", *DAMAGES)
    print(f"| Table | {' | '.join(map(str.capitalize, kinds))} |\n|{' --- |' * (len(kinds) + 1)}")
    for row in [*(case.name for case in cases), "All"]:
        cells = [f"{good[row, kind]}/{tried[row, kind]}" if tried[row, kind] else "-" for kind in kinds]
        print(f"| {row} | {' | '.join(cells)} |")


def registry(rows: int = 18_877, columns: int = 329) -> pa.Table:
    """Like a registry of health providers: a few full columns, then groups that are ever emptier."""
    d = Dice(1, rows)
    states = ",".join(first + second for first in "ACMNW" for second in "ADEIKLNOTY")
    makers: list[Callable[[], np.ndarray | list[str]]] = [
        lambda: d.texts("{:09}X", d.integers(0, 800)),
        lambda: d.texts("L{}", d.integers(0, 10**6)),
        lambda: d.pick(states),
        lambda: d.pick("N,Y"),
    ]
    table = {
        "npi": 10**9 + d.random.permutation(rows) * 7919,
        "entity_type": d.sparse(d.integers(1, 3), 0.02),
        "enumerated": d.times(9000).astype("datetime64[D]"),
    }
    for place in range(columns - len(table)):
        missing = 0.02 * place if place < 40 else 1 - 0.5 ** ((place - 36) / 16)
        table[f"field_{place}"] = d.sparse(makers[place % 4](), missing)
    return pa.table(table)


def speed() -> None:
    table = registry()
    with duckdb.connect() as db:
        db.register("lent", table)
        db.execute("CREATE TABLE stored AS FROM lent")
        rivals = {
            "profile of the Arrow table": lambda: profile(table),
            "SUMMARIZE of the Arrow table": lambda: db.execute("SUMMARIZE lent").fetchall(),
            "SUMMARIZE of a DuckDB table": lambda: db.execute("SUMMARIZE stored").fetchall(),
        }
        for name, work in rivals.items():
            runs = []
            for _ in range(5):
                wall, cpu = time.perf_counter(), time.process_time()
                work()
                runs.append((time.perf_counter() - wall, time.process_time() - cpu))
            print("{}: {:.2f} s, {:.2f} s of CPU (median of 5)".format(name, *np.median(runs, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--seed", type=int, default=3, help="of the invented tables")
    arguments = parser.parse_args()
    speed() if arguments.speed else rates(arguments.seed)
