"""Random files, with fixed seeds. Set FILE_SEEDS to try more of them."""

import csv
import datetime as dt
import io
import json
import os
import random
from contextlib import suppress
from decimal import Decimal

from sql_source.core.errors import SourceError
from tests.explore.test_files import read

SEEDS = range(int(os.environ.get("FILE_SEEDS", 20)))


def table(rng):
    """A file as a CSV writer saves it, and its rows."""
    pieces = ["a", "é", " ", ",", ";", "|", "\t", '"', "\n", "\r\n", "\\", "#", "7"]
    width = rng.randint(1, 4)
    rows = [
        {f"c{n}": "x" + "".join(rng.choices(pieces, k=rng.randint(0, 4))) + "y" for n in range(width)}
        for _ in range(rng.randint(1, 6))
    ]
    writer = csv.DictWriter(
        text := io.StringIO(),
        rows[0],
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue(), rows


def test_a_table_comes_back_and_only_one_column_may_be_unclear():
    for seed in SEEDS:
        text, rows = table(random.Random(seed))
        with suppress(*[SourceError] * (len(rows[0]) == 1)):
            assert read(text) == rows, text


def test_a_damaged_file_is_read_or_explained():
    for seed in SEEDS:
        rng = random.Random(seed)
        text, rows = table(rng)
        name, content = rng.choice([("t.csv", text), ("t.json", json.dumps(rows))])
        damaged = bytearray(content.encode())
        for _ in range(rng.randint(1, 4)):
            place = rng.randrange(len(damaged) + 1)
            damaged[place : place + rng.randint(0, 5)] = rng.choices(
                b'",;\n\r\0 1.{]\xff', k=rng.randint(0, 3)
            )
        try:
            assert len(read(bytes(damaged), name)) <= len(damaged.splitlines()) + len(rows)
        except SourceError as error:
            assert str(error).startswith(f"Could not read {name}"), damaged


def test_json_numbers_keep_their_value():
    for seed in SEEDS:
        rng = random.Random(seed)
        numerals = [
            rng.choice(["", "-"])
            + ".".join(str(rng.randrange(10 ** rng.randint(1, 20))) for _ in range(2))
            + rng.choice(["", "", f"e{rng.randint(-9, 9)}"])
            for _ in range(rng.randint(1, 3))
        ]
        text = json.dumps("".join(rng.choices(['"', "\\", numerals[0]], k=4)))
        rows = read("\n".join(f'{{"s":{text},"n":{n},"in":[{text},{n}]}}' for n in numerals), "t.jsonl")
        for row, numeral in zip(rows, numerals, strict=True):
            printed = f"{row['n']:.17g}" if isinstance(row["n"], float) else row["n"]
            assert Decimal(numeral) in (Decimal(str(row["n"])), Decimal(printed)), numeral
            assert json.loads(row["in"], parse_float=Decimal) == [row["s"], Decimal(numeral)]


def test_dates_are_right_or_stay_text():
    for seed in SEEDS[::2]:
        rng = random.Random(seed)
        form = rng.choice(
            ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y", "%Y/%m/%d", "%d %B %Y", "%b %d, %Y"]
        )
        days = [dt.date(1900, 1, 1) + dt.timedelta(rng.randrange(70_000)) for _ in range(2)]
        texts = [day.strftime(form) for day in days]
        is_clear = "%m" not in form or form.startswith("%Y") or any(day.day > 12 for day in days)
        found = [row["v"] for row in read("v\n" + "".join(f'"{text}"\n' for text in texts))]
        assert found == (days if is_clear else texts)
