"""The ways in which people write numbers and dates, and SQL that rewrites them as DuckDB does."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from sql_source.core.duck import literal

# These stand for "missing" among numbers or dates. In a column of text they are text.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N")

_SPACES = " '\u2019\xa0\u202f"  # marks between thousands that are never a decimal mark
_CLEAR_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
# A year has four digits, as 14/03/24 may be in 2014. 2024.3.1 is more often a version.
_DATE_AND_TIME = (
    r"^(\d\d?[-/.]\d\d?[-/.]\d{4}|\d{4}[-/]\d\d?[-/]\d\d?|\d{4}\.\d\d\.\d\d"
    r"|\d\d?\.?[-/ ][A-Za-z]{3,9}\.?,?[-/ ]\d{4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4})(?:,? (.+))?$"
)


@dataclass(frozen=True)
class Notation:
    decimal: str | None = None  # a point, unless the column shows otherwise
    thousands: str | None = None  # each of these characters
    date_format: str | None = None  # the user's
    date_orders: tuple[str, ...] = ()  # formats of a date whose parts are parted by single spaces

    @property
    def is_plain(self) -> bool:
        return self in (Notation(), Notation("."))

    def following(self, convention: Notation) -> Notation | None:
        """This notation with a convention added, or None if it says something else already."""
        if convention.date_orders:
            return None if self.date_format else replace(self, date_orders=convention.date_orders)
        if self.thousands or self.decimal not in (None, convention.decimal):
            return None
        return replace(self, decimal=convention.decimal, thousands=convention.thousands)

    def value(self, cell: str) -> str:
        """SQL for a cell without its padding, or NULL if it is missing. A date comes out in ISO form."""
        text = _trimmed(cell)
        if self.date_format:
            return f"coalesce(try_strptime({text}, {literal(self.date_format)})::VARCHAR, {text})"
        if not self.date_orders:
            return text
        date, time = (f"regexp_extract(trim({cell}), '{_DATE_AND_TIME}', {group})" for group in (1, 2))
        date = f"try_strptime(regexp_replace({date}, '[-/., ]+', ' ', 'g'), {literal(self.date_orders)})"
        time = f"coalesce(try_strptime({time}, {literal(_TIMES)})::TIME::VARCHAR, {time})"
        return f"coalesce(rtrim({date}::DATE::VARCHAR || ' ' || {time}), {text})"

    def numeral(self, cell: str) -> str:
        """SQL for a cell with a point before its fraction, and no marks between its thousands."""
        text, point = _trimmed(cell), self.decimal or "."
        if marks := self.thousands:
            mark = "|".join(m if not m.isascii() else re.escape(m) for m in marks)
            grouped = rf"-?[1-9]\d{{0,2}}(({mark})\d{{3}})+({re.escape(point)}\d+)?"
            is_grouped = f"regexp_full_match({text}, {literal(grouped)})"
            text = f"CASE WHEN {is_grouped} THEN translate({text}, {literal(marks)}, '') ELSE {text} END"
        return text if point == "." else f"translate({text}, {literal(point + '.')}, {literal('.' + point)})"


# What reads alike in every country.
CLEAR_NUMBERS, CLEAR_DATES = Notation(".", _SPACES), Notation(date_orders=_CLEAR_DATES)
# What does not. A saved position holds these names.
CONVENTIONS = {
    "decimal_point": Notation(".", f",{_SPACES}"),
    "decimal_comma": Notation(",", f".{_SPACES}"),
    "day_first": Notation(date_orders=("%d %m %Y", *_CLEAR_DATES)),
    "month_first": Notation(date_orders=("%m %d %Y", *_CLEAR_DATES)),
}


def _trimmed(cell: str) -> str:
    return f"CASE WHEN trim({cell}) NOT IN ({', '.join(map(literal, MISSING))}) THEN trim({cell}) END"
