"""Find the separator of a CSV file, and have DuckDB read its cells as text."""

from __future__ import annotations

import csv
import itertools
import logging
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sql_source.core import duck, naming
from sql_source.core.duck import Connection, literal, quote
from sql_source.sources.files import header, text_types
from sql_source.sources.files.notation import Notation
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.text_types import NO_VALUES, Cells

log = logging.getLogger("sql_source")

LONGEST_ROW = 2**24

_UNNAMED = "unnamed"  # a column whose header cell is empty
_SEPARATORS = "\t;|,"  # the first wins a tie, as commas also come in numbers and in text
_SAMPLE_ROWS = 50
_FRACTION = r" *-?(\d+[.,]|\d{1,3}(\.\d{3})+,|\d{1,3}(,\d{3})+\.)\d+ *"


def cells(db: Connection, path: Path, name: str, options: ReaderOptions, is_untidy: bool) -> Cells:
    """The file's cells as a relation of text. Raises ValueError if it cannot be parsed."""
    if options.skipped_lines:
        path = _with_empty_lines(path, options.skipped_lines)
    sep = options.sep or max(_SEPARATORS, key=lambda sep: _fit(_sample(path, sep, options), options))
    if is_untidy:
        with suppress(csv.Error):  # a cell too long for the csv module. DuckDB may still manage
            path = _tidied(path, sep, options)
    rows, names, skip = _sample(path, sep, options), options.names, 0
    if not names:
        place, titles = header.find(rows, options)
        names, skip, rows = [cell.strip() for cell in rows[place]], place + 1, rows[place:]
        for line in titles:
            log.warning("Line %s of %s is passed over as a title. If it is none, give skiprows.", line, name)
    names = _distinct(names)
    is_spaced = next((all(cell.startswith(" ") for cell in row[1:]) for row in rows if len(row) > 1), False)
    sql = _relation(path, names, skip, sep, options, is_spaced)
    decimal = options.decimal or (_decimal_mark(db, sql, names, options) if sep == ";" else None)
    found = text_types.infer(db, sql, names, Notation(decimal, options.thousands, options.date_format))
    # A separator at the end of each line makes a column with neither a name nor a value.
    return Cells(sql, {n: c for n, c in found.items() if c.type != NO_VALUES or not n.startswith(_UNNAMED)})


def _relation(
    path: Path, names: Sequence[str], skip: int, sep: str, options: ReaderOptions, is_spaced: bool
) -> str:
    settings = {
        "auto_detect": False,
        "header": False,
        "skip": skip,
        "delim": sep,
        "quote": options.quotechar,
        "escape": options.escapechar or options.quotechar,
        "allow_quoted_nulls": len(names) > 1,  # alone on its line, "" is a row
        "max_line_size": LONGEST_ROW,
    }
    arguments = ", ".join(f"{name} = {literal(value)}" for name, value in settings.items())
    columns = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in names)
    file = f"read_csv({literal(str(path))}, columns = {{{columns}}}, {arguments})"
    value = "ltrim(COLUMNS(*))" if is_spaced else "COLUMNS(*)"  # typed as "a, b, c"
    for missing in ("", *options.na_values):
        value = f"nullif({value}, {literal(str(missing))})"
    # Spreadsheets save an empty row as a line of separators.
    return f"(SELECT {value} AS '\\0' FROM {file} WHERE coalesce({duck.names(names)}) IS NOT NULL)"


def _distinct(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        found.append(naming.unused(name or _UNNAMED, {taken.lower() for taken in found}))
    return found


def _with_empty_lines(path: Path, numbers: Sequence[int]) -> Path:
    """A copy in which these lines are empty. The others keep their numbers, which errors name."""
    emptied, skipped = path.with_suffix(".skipped"), set(numbers)
    with path.open(encoding="utf-8", newline="") as file, emptied.open("w", -1, "utf-8", newline="") as copy:
        for number, line in enumerate(itertools.islice(file, max(numbers) + 1)):
            copy.write(line[len(line.rstrip("\r\n")) :] if number in skipped else line)
        shutil.copyfileobj(file, copy)
    return emptied.replace(path)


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
    return even.replace(path)


def _rows(lines: Iterable[str], sep: str, options: ReaderOptions) -> Any:
    return csv.reader(lines, delimiter=sep, quotechar=options.quotechar, escapechar=options.escapechar)


def _sample(path: Path, sep: str, options: ReaderOptions) -> list[list[str]]:
    """The first rows. An empty line is a row with no cells."""
    rows: list[list[str]] = []
    most = _SAMPLE_ROWS + len(options.skipped_lines)
    with path.open(encoding="utf-8", newline="") as file:
        # The start of a long line shows its form, and the csv module refuses cells of over 128 KB.
        lines = (line[:100_000] for line in itertools.islice(file, 20 * most))
        try:
            for row in itertools.islice(_rows(lines, sep, options), most):
                rows.append(row if len(row) > 1 or "".join(row).strip() else [])
        except csv.Error:
            if not any(rows):
                raise
    return rows


def _fit(rows: list[list[str]], options: ReaderOptions) -> tuple[int, int]:
    """Score a separator: by the rows that have the usual number of cells, then by how early they begin."""
    widths = [len(row) for row in rows if row]
    first = len(options.names) or next(iter(widths), 1)
    if options.names or options.skiprows is not None:  # the header is known
        return (first > 1) * widths.count(first), widths.count(first)
    if (usual := header.usual_width(rows)) > 1:
        return widths.count(usual), -widths.index(usual)
    return 0, first > 1 and widths.count(first) > 1  # a table whose rows are mostly cut short


def _decimal_mark(db: Connection, rows: str, names: Sequence[str], options: ReaderOptions) -> str | None:
    """The decimal mark that the file shows. With semicolons it is often a comma, and 1.234 is 1234."""
    if options.thousands in (".", ","):
        return "," if options.thousands == "." else "."
    typed = [quote(name) for name in names if options.dtype.get(name) != "VARCHAR"]
    found = f"SELECT trim(cell) FROM (SELECT unnest([{', '.join(typed)}]::VARCHAR[]) AS cell FROM {rows})"
    query = f"{found} WHERE regexp_full_match(cell, '{_FRACTION}') LIMIT 10000"
    numerals = [text for (text,) in duck.rows(db, query)]
    clear = [text for text in numerals if not re.fullmatch(r"-?[1-9]\d{0,2}.\d{3}", text)]
    if numerals and not clear:
        raise ValueError(
            f"{numerals[0]} may be a fraction or thousands. Give the reader option decimal or thousands"
        )
    return None if not clear else "," if any(re.search(r",\d+$", text) for text in clear) else "."
