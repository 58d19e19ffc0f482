"""Find the separator and the header of a CSV file, and have DuckDB read its cells as text."""

from __future__ import annotations

import csv
import itertools
import re
import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.core import naming
from sql_source.core.duck import Connection, literal, quote
from sql_source.extract.files import text_types
from sql_source.extract.files.options import ReaderOptions
from sql_source.extract.files.text_types import Cells

_UNNAMED = "unnamed"  # a column whose header cell is empty
_SEPARATORS = "\t;|,"  # the first wins a tie, as commas also come in numbers and in text
_SAMPLE_ROWS = 50
_LONGEST_ROW = 2**24


def cells(db: Connection, path: Path, options: ReaderOptions, is_untidy: bool) -> Cells:
    """May raise ValueError."""
    sep = options.sep or max(_SEPARATORS, key=lambda sep: _fit(_sample(path, sep, options)))
    if is_untidy:
        with suppress(csv.Error):  # a cell too long for the csv module. DuckDB may still manage
            path = _tidied(path, sep, options)
    rows = _sample(path, sep, options)
    names, skip = _header(rows, options)
    settings = {
        "auto_detect": False,
        "header": False,
        "skip": skip,
        "delim": sep,
        "quote": options.quotechar,
        "escape": options.escapechar or options.quotechar,
        "nullstr": ["", *options.na_values],
        "max_line_size": _LONGEST_ROW,
    }
    arguments = ", ".join(f"{name} = {literal(value)}" for name, value in settings.items())
    columns = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in names)
    # Spreadsheets save an empty row as a line of separators.
    filled = f"concat({', '.join(map(quote, names))}) != ''"
    file = f"read_csv({literal(str(path))}, columns = {{{columns}}}, {arguments})"
    is_spaced = next((all(cell.startswith(" ") for cell in row[1:]) for row in rows if len(row) > 1), False)
    values = "nullif(ltrim(COLUMNS(*)), '') AS '\\0'" if is_spaced else "*"  # typed as "a, b, c"
    sql = f"(SELECT {values} FROM {file} WHERE {filled})"
    if sep == ";" and not options.decimal:
        options = replace(options, decimal=_decimal_mark(rows, options))
    found = text_types.infer(db, sql, names, options)
    # A separator at the end of each line makes a column with neither a name nor a value.
    return Cells(sql, {name: t for name, t in found.items() if t or not name.startswith(_UNNAMED)}, options)


def _tidied(path: Path, sep: str, options: ReaderOptions) -> Path:
    """A copy that DuckDB takes: each row ends in LF, and blank lines are empty. No cell changes."""
    even = path.with_suffix(".lf")
    with path.open(encoding="utf-8", newline="") as file, even.open("wb") as copy:
        parsed, written = itertools.tee(file)
        rows, done = _rows(parsed, sep, options), 0
        for _ in rows:
            row, done = "".join(itertools.islice(written, rows.line_num - done)), rows.line_num
            row = row.removesuffix("\n").removesuffix("\r")
            copy.write(f"{row}\n".encode() if row.strip(" \t") else b"\n")
    return even


def _rows(lines: Iterable[str], sep: str, options: ReaderOptions) -> Any:
    return csv.reader(lines, delimiter=sep, quotechar=options.quotechar, escapechar=options.escapechar)


def _header(rows: list[list[str]], options: ReaderOptions) -> tuple[list[str], int]:
    """The columns' names, and the number of lines above the first row."""
    skip, header = options.skiprows or 0, list(options.names)
    if not header:
        titles = _titles(rows) if options.skiprows is None else 0
        if not any(map(any, rows)):
            raise ValueError("it is empty. Save it again, with a header")
        header = [name.strip() for name in rows[titles]]
        skip += titles + 1
        if options.skiprows is None:
            _check_header(header, skip)
    names: list[str] = []
    for name in header:
        names.append(naming.unused(name or _UNNAMED, {taken.lower() for taken in names}))
    return names, skip


def _sample(path: Path, sep: str, options: ReaderOptions) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        # The start of a long line shows its form, and the csv module refuses cells of over 128 KB.
        lines = (line[:100_000] for line in itertools.islice(file, options.skiprows or 0, 1000))
        rows = _rows((line if line.strip() else "" for line in lines), sep, options)
        return list(itertools.islice(rows, _SAMPLE_ROWS))


def _fit(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows a separator splits into the usual number of cells, and then how early they begin."""
    widths = [len(row) for row in rows]
    usual = max(statistics.multimode(filter(None, widths)), default=1)
    return (widths.count(usual), -widths.index(usual)) if usual > 1 else (0, 0)


def _titles(rows: list[list[str]]) -> int:
    """The rows above the header: empty ones, comments, and in a table those that fill only the first cell."""

    def is_title(row: list[str]) -> bool:
        filled = [cell for cell in row if cell.strip()]
        is_comment = bool(row) and row[0].startswith("# ") and len(row) != len(rows[-1])
        return not filled or is_comment or (is_table and filled == row[:1])

    is_table = _fit(rows)[0] > 0
    return next((place for place, row in enumerate(rows) if not is_title(row)), 0)


def _check_header(header: list[str], line: int) -> None:
    named = [name for name in header if name]
    values = [name for name in named if re.fullmatch(r"[-+]?\d[\d.,:/T -]*", name)]
    years = all(re.fullmatch(r"(19|20)\d\d(-\d\d)?", value) for value in values)
    if not years or len(named) < len(header) / 2:
        raise ValueError(
            f"line {line} does not look like a header. Give skiprows, the number of lines above the header "
            f"({line - 1} if it is this one), or names=[...] if the file has none"
        )


def _decimal_mark(rows: list[list[str]], options: ReaderOptions) -> str:
    """Semicolons often come with decimal commas, and then 1.234 may be over a thousand."""
    if options.thousands in (".", ","):
        return "," if options.thousands == "." else "."
    numerals = [cell.strip() for row in rows for cell in row if re.fullmatch(r" *-?\d+[.,]\d+ *", cell)]
    clear = [text for text in numerals if not re.fullmatch(r"-?[1-9]\d{0,2}.\d{3}", text)]
    if numerals and not clear:
        raise ValueError(
            f"{numerals[0]} may be a fraction or thousands. Give the reader option decimal or thousands"
        )
    return "," if any("," in text for text in clear) else "."
