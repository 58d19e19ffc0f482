"""Find the header among the first rows of a CSV file. No row that may be data is passed over."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from sql_source.sources.files.notation import MISSING
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.text_types import EmptyFile

Rows = Sequence[Sequence[str]]

_VALUE = re.compile(r"[-+]?\d[\d.,:/T+ -]*Z?|\d\d?[- ][A-Za-z]{3,9}[- ]\d{4}")  # a number or a date
_YEAR = re.compile(r"(19|20)\d\d(-\d\d)?")


def usual_width(rows: Rows) -> int:
    return max(statistics.multimode(len(row) for row in rows if row), default=1)


def find(rows: Rows, options: ReaderOptions) -> tuple[int, list[int]]:
    """The header's place among the rows, and the lines of any titles. Raises ValueError if unsure."""
    filled = [place for place, row in enumerate(rows) if any(map(str.strip, row))]
    if not filled:
        raise EmptyFile("it is empty. Save it again, with a header")
    place, titles, width = filled[0], [], usual_width(rows)
    if options.skiprows is None:
        said = [place for place in filled if not _is_remark(rows[place], width)] or filled
        place = next((place for place in said if width == 1 or not _is_title(rows[place])), said[0])
        titles = said[: said.index(place)]
        if titles:
            _check_titles(rows, titles, place, options)
        _check_names(rows, place, options)
    if place == len(rows) - 1 and "\n" in rows[place][-1].replace("\r", "\n"):
        raise ValueError(f"line {_line(rows, place)} opens a quote that is never closed. Close the quote")
    _check_first_row(rows, place, [below for below in filled if below > place], options)
    return place, [_line(rows, title) for title in titles]


def _is_remark(row: Sequence[str], width: int) -> bool:
    """Whether it is a comment, or the line that tells Excel the separator."""
    return (row[0].startswith("# ") and len(row) != width) or bool(re.fullmatch("sep=.?", "".join(row)))


def _is_title(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row[1:])) and not re.search("[\r\n]", row[0])


def _check_titles(rows: Rows, titles: list[int], place: int, options: ReaderOptions) -> None:
    """A title looks like the header of one column, so the row below it must show itself to be a header."""
    is_set_apart = len(rows[titles[0]]) > 1 and titles[-1] + 1 < place
    if not (is_set_apart or _texts_over_values(rows[place], rows[place + 1 :], options)):
        first, second = _line(rows, titles[0]), _line(rows, place)
        raise ValueError(
            f"the header may be line {first}, or line {second} if a title stands above it. "
            f"Give skiprows={first - 1} or skiprows={second - 1}, the number of lines above the header"
        )


def _check_names(rows: Rows, place: int, options: ReaderOptions) -> None:
    def is_value(column: int, cell: str) -> bool:
        """A year names a column, unless that is a column of years."""
        if not _YEAR.fullmatch(cell):
            return bool(_VALUE.fullmatch(cell))
        below = _cells(rows[place + 1 :], column, options)
        return bool(below) and all(map(_YEAR.fullmatch, below))

    named = {column: cell.strip() for column, cell in enumerate(rows[place]) if cell.strip()}
    if any(is_value(*each) for each in named.items()) or len(named) < len(rows[place]) / 2:
        line = _line(rows, place)
        raise ValueError(
            f"line {line} does not look like a header. Give skiprows, the number of lines above the header "
            f"({line - 1} if it is this one), or names=[...] if the file has none"
        )


def _check_first_row(rows: Rows, place: int, below: list[int], options: ReaderOptions) -> None:
    """Refuse a row of units or a second header, which would turn the columns under it into text."""
    if not below or len(row := rows[below[0]]) != len(rows[place]) or len(row) == 1:
        return
    texts = _texts_over_values(row, rows[below[0] + 1 :], options)
    filled = [cell.strip() for cell in row if cell.strip()]
    names = [rows[place][column].strip() for column in texts]
    if len(texts) < min(2, len(filled)) or any(map(_VALUE.fullmatch, filled)) or options.dtype.keys() & names:
        return
    line = _line(rows, below[0])
    skipped = sorted({*options.skipped_lines, *range(_line(rows, place) - 1), line - 1})
    raise ValueError(
        f"line {line} has text where the rows below it have numbers or dates. If it holds units, give "
        f"skiprows={skipped}. If it is the header, give skiprows={line - 1}. If it is data, give "
        f"dtype={{{names[0]!r}: 'VARCHAR'}}"
    )


def _texts_over_values(row: Sequence[str], below: Rows, options: ReaderOptions) -> list[int]:
    """The columns in which this row has text, and those below have only numbers or dates."""
    return [
        column
        for column in range(len(row))
        if any(not _VALUE.fullmatch(cell) for cell in _cells([row], column, options))
        and (cells := _cells(below, column, options))
        and all(map(_VALUE.fullmatch, cells))
    ]


def _cells(rows: Rows, column: int, options: ReaderOptions) -> list[str]:
    cells = (row[column].strip() for row in rows if column < len(row))
    return [cell for cell in cells if cell not in MISSING and cell not in options.na_values]


def _line(rows: Rows, place: int) -> int:
    """The line on which a row begins."""
    return 1 + place + sum(len(re.findall("\r\n?|\n", cell)) for row in rows[:place] for cell in row)
