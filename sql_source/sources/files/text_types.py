"""Give a column of text a type only if all its values have that type, and none would change."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sql_source.core import duck, types
from sql_source.core.duck import Connection, literal, quote
from sql_source.sources.files.notation import CLEAR_DATES, CLEAR_NUMBERS, CONVENTIONS, Notation
from sql_source.sources.values.type_inference import ColumnStatistics

NO_VALUES = '"NULL"'  # the type of a column that is empty throughout


@dataclass(frozen=True)
class FileColumn:
    name: str
    type: str
    notation: Notation = field(default_factory=Notation)  # of its numbers or dates, in a text file
    convention: str = ""  # the one of `CONVENTIONS` that its values prove
    doubt: str = ""  # what to do if it should not be text
    is_all_missing: bool = False  # it is text only because it has nothing but the likes of NA and NULL


class Cells(NamedTuple):
    """A text file as DuckDB reads it."""

    sql: str  # a relation of text
    columns: dict[str, FileColumn]


class EmptyFile(ValueError):
    """The file has no rows, and names no columns."""


_SAMPLE_ROWS = 1000
_WHOLE = r"-?(0|[1-9]\d*)"  # a leading zero or plus marks a code
_MOMENT = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?"
_TEXT = {"VARCHAR", "CODE"}
_PLAINLY = {
    "BIGINT": r"regexp_full_match(CELL, '-?(0|[1-9]\d{0,13})')",
    "DOUBLE": r"regexp_full_match(CELL, '-?(0|[1-9]\d{0,7})\.\d{1,6}')",
    "DATE": "strlen(CELL) = 10 AND TRY_CAST(CELL AS DATE)::VARCHAR = CELL",
    "TIMESTAMP": "strlen(CELL) = 19 AND TRY_CAST(CELL AS TIMESTAMP)::VARCHAR = CELL",
}
DATES_DOUBT = "If it holds dates, give date_format."
_NUMBERS_DOUBT = "If it holds numbers, give thousands or decimal."
# What looks like a number or a date, but is none as it stands: its pattern, and the advice if it stays text.
_DOUBTS = {
    "DATES": (
        r"(\d{1,4}[-/. ]\d\d?[-/. ]|\d\d?\.?[-/ ][A-Za-z]{3,9}\.?,?[-/ ]|[A-Za-z]{3,9}\.? \d\d?,? )\d{2,4}"
        r"(,?[ T].*)?|\d{4}[-/]\d\d?[-/]\d( .*)?",
        DATES_DOUBT,
    ),
    # These may as well be a list, a phone number or an address, so they prove no convention.
    "NUMBERS OR CODES": (
        r"\d{1,3}(( \d{3})+|(\.\d{3}){2,})|\d+,[1-9](\d|\d{3,})?|\d+\.\d\d?",
        _NUMBERS_DOUBT,
    ),
    "NUMBERS": (r"-?[1-9]\d{0,2}([,. '\x{2019}\x{a0}\x{202f}]\d{3})+([.,]\d+)?|-?\d+,\d+", _NUMBERS_DOUBT),
    "NEGATIVES": (
        r"\(\d[\d.,]*\)|\d[\d.,]*-|\x{2212}\d[\d.,]*",
        "If it holds negative numbers, write each with a plain minus in front.",
    ),
    "AMOUNTS": (r"-?\p{Sc} ?-?\d[\d.,]*|-?\d[\d.,]* ?(\p{Sc}|%)", "If it holds numbers, remove their units."),
    "ERRORS": (
        r"#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?",
        "If it holds a spreadsheet's errors, mend those or give na_values.",
    ),
    "TOTALS": (r"(?i)(grand |sub)?totals?:?", "If it holds rows of totals, remove those."),
}


def infer(db: Connection, rows: str, names: Sequence[str], notation: Notation) -> dict[str, FileColumn]:
    """Each column's type. It scans the rows, unless the first ones show text or are all there is."""
    columns = {}
    for name, kinds in _kinds(db, rows, names, notation, _TEXT).items():
        column = FileColumn(name, _common_type(db, rows, name, notation, kinds), notation)
        columns[name] = _reconsidered(db, rows, column, kinds) if column.type == "VARCHAR" else column
    return columns


def reread(db: Connection, rows: str, column: FileColumn, convention: Notation) -> FileColumn | None:
    """The column as numbers or dates in this convention, or None if some value is neither."""
    if notation := column.notation.following(convention):
        kinds = _kinds(db, rows, [column.name], notation, {*_TEXT, *_DOUBTS})[column.name]
        if (type_ := _common_type(db, rows, column.name, notation, kinds)) != "VARCHAR":
            return FileColumn(column.name, type_, notation)
    return None


def convert(column: FileColumn) -> str:
    """SQL for a column's values: as written if it is text, and otherwise in the form that `fit` reads."""
    cell = quote(column.name)
    if column.type in ("VARCHAR", "JSON", NO_VALUES):
        return cell
    return column.notation.numeral(cell) if types.is_number(column.type) else column.notation.value(cell)


def _reconsidered(db: Connection, rows: str, column: FileColumn, kinds: Counter[str]) -> FileColumn:
    """A column that is not plainly numbers or dates: in its only reading, or else as text with advice."""
    if kinds.keys() == {"MISSING"}:
        return replace(column, is_all_missing=True)
    if "CODE" in kinds:
        return column
    if "VARCHAR" in kinds:
        if kinds.total() - kinds["MISSING"] <= 2 * kinds["VARCHAR"]:
            return column
        place = _first_text(db, rows, column)
        advice = f"Its row {place} has text among numbers or dates. Mend it, or give na_values or dtype."
        return replace(column, doubt=advice)
    if "DATES" in kinds or "NUMBERS" in kinds:
        clear = CLEAR_DATES if "DATES" in kinds else CLEAR_NUMBERS
        if found := reread(db, rows, column, clear):
            return found
        rivals = {name: c for name, c in CONVENTIONS.items() if bool(c.decimal) == bool(clear.decimal)}
        readings = [
            replace(found, convention=name)
            for name, convention in rivals.items()
            if (found := reread(db, rows, column, convention))
        ]
        if len(readings) == 1:
            return readings[0]
    advice = " ".join(dict.fromkeys(advice for kind, (_, advice) in _DOUBTS.items() if kind in kinds))
    return replace(column, doubt=advice)


def _kinds(
    db: Connection, rows: str, names: Sequence[str], notation: Notation, final: Collection[str]
) -> dict[str, Counter[str]]:
    """The kinds of values in each column. One whose first rows have a `final` kind is read no further."""
    seen: dict[str, Counter[str]] = {name: Counter() for name in names}

    def count(relation: str, names: Sequence[str]) -> None:
        # One long column keeps the query small, however wide the file is.
        cells = f"unnest({literal(list(names))}) AS name, unnest([{', '.join(map(quote, names))}]) AS cell"
        found = f"SELECT name, {_forms('cell', notation)} FROM (SELECT {cells} FROM {relation})"
        query = f"SELECT name, {_kind(notation)}, count(*) FROM ({found} WHERE cell IS NOT NULL) GROUP BY ALL"
        for name, kind, values in duck.rows(db, query):
            seen[name][kind] += values

    sample = f"(FROM {rows} LIMIT {_SAMPLE_ROWS})"
    count(sample, names)
    unsure = [name for name in names if seen[name].keys().isdisjoint(final)]
    if unsure and duck.count(db, sample) == _SAMPLE_ROWS:
        news = ", ".join(f"{_if_new(name, seen[name], notation)} AS {quote(name)}" for name in unsure)
        count(f"(SELECT {news} FROM {rows})", unsure)
    return seen


def _if_new(name: str, known: Collection[str], notation: Notation) -> str:
    """SQL for a cell, or NULL if a cheap test shows a type already seen. That skips the full test."""
    cell = quote(name)
    tests = [test.replace("CELL", cell) for kind, test in _PLAINLY.items() if kind in known]
    return (
        f"CASE WHEN {' OR '.join(tests)} THEN NULL ELSE {cell} END" if tests and notation.is_plain else cell
    )


def _first_text(db: Connection, rows: str, column: FileColumn) -> int:
    cells = f"SELECT row_number() OVER () AS place, {_forms(quote(column.name), column.notation)} FROM {rows}"
    return int(
        duck.scalar(db, f"SELECT place FROM ({cells}) WHERE {_kind(column.notation)} = 'VARCHAR' LIMIT 1")
    )


def _common_type(db: Connection, rows: str, name: str, notation: Notation, seen: Collection[str]) -> str:
    kinds = set(seen) - {"MISSING"}
    if not kinds:
        return "VARCHAR" if seen else NO_VALUES
    holders = {
        "BIGINT": {"BIGINT", "LONG"},
        "DOUBLE": {"BIGINT", "DOUBLE", "INFINITY"},
        "BOOLEAN": {"BOOLEAN"},
        "DATE": {"DATE"},
        "TIMESTAMP": {"DATE", "TIMESTAMP"},
        types.TIMESTAMPTZ: {types.TIMESTAMPTZ},
    }
    if found := next((type_ for type_, held in holders.items() if kinds <= held), None):
        return found
    is_numbers = kinds <= {"BIGINT", "LONG", "DOUBLE", "DECIMAL"}
    return _exact_type(db, rows, notation.numeral(quote(name))) if is_numbers else "VARCHAR"


def _exact_type(db: Connection, rows: str, numeral: str) -> str:
    """The decimal that holds these numerals, or text if none does."""
    parts = rf"regexp_extract({numeral}, '0*(\d*)\.?(\d*?)0*(?:[eE](.*))?$', ['whole', 'scale', 'power'])"
    power = "coalesce(TRY_CAST(p.power AS DOUBLE), 0)"
    digits = f"max(length(p.whole) + {power}), max(length(p.scale) - {power})"
    ((whole, scale),) = duck.rows(db, f"SELECT {digits} FROM (SELECT {parts} AS p FROM {rows})")
    return ColumnStatistics().exact_type(*(int(min(max(n, 0), 99)) for n in (whole, scale)))


def _forms(cell: str, notation: Notation) -> str:
    """The select list that `_kind` reads: a cell's value `v`, and its numeral `n`."""
    return f"{replace(notation, date_format=None).value(cell)} AS v, {notation.numeral(cell)} AS n"


def _kind(notation: Notation) -> str:
    """SQL for the kind of one value."""

    def parses_as(value: str, pattern: str, type_: str) -> str:
        return f"regexp_full_match({value}, '{pattern}') AND TRY_CAST({value} AS {type_}) IS NOT NULL"

    def digits(numeral: str) -> str:
        return f"trim(regexp_replace({numeral}, '[eE].*|[-.]', '', 'g'), '0')"

    double = "TRY_CAST(n AS DOUBLE)"
    # A double keeps 15 digits. It also keeps more that were printed from it, as Python, C and NumPy do.
    is_exact = (
        f"CASE WHEN abs({double}) < 1e-307 THEN {digits('n')} = {digits(f'{double}::VARCHAR')} "
        f"WHEN length(n) <= 16 OR n = {double}::VARCHAR THEN true "
        f"ELSE length({digits('n')}) <= 15 OR {digits('n')} = {digits(f'{double}::VARCHAR')} "
        f"OR n IN (printf('%.17g', {double}), printf('%.18e', {double})) END"
    )
    fraction = rf"({_WHOLE}|-?)\.\d+([eE][-+]?\d+)?|{_WHOLE}[eE][-+]\d+"
    tests = {
        "MISSING": "v IS NULL",
        "BIGINT": f"length(n) <= 15 AND {parses_as('n', _WHOLE, 'BIGINT')}",
        "LONG": parses_as("n", _WHOLE, "BIGINT"),  # a double would round it
        "DOUBLE": f"{parses_as('n', fraction, 'DOUBLE')} AND isfinite({double}) AND ({is_exact})",
        "DECIMAL": f"regexp_full_match(n, '{fraction}')",
        "BOOLEAN": "lower(v) IN ('true', 'false')",
        "DATE": parses_as("v", r"\d{4}-\d\d-\d\d", "DATE"),
        "TIMESTAMP": parses_as("v", _MOMENT, "TIMESTAMP"),
        types.TIMESTAMPTZ: parses_as("v", rf"{_MOMENT}(Z|[-+]\d\d(:?\d\d)?)", "TIMESTAMPTZ"),
        "INFINITY": "lower(v) IN ('inf', '-inf', 'infinity', '-infinity')",
        "CODE": r"regexp_full_match(v, '[-+]?\d+')",
        **{kind: f"regexp_full_match(v, {literal(form)})" for kind, (form, _) in _DOUBTS.items()},
    }
    cases = [f"WHEN {test} THEN '{kind}'" for kind, test in tests.items()]
    if form := notation.date_format:
        kind = types.TIMESTAMPTZ if "%z" in form else "TIMESTAMP" if re.search("%-?[HI]", form) else "DATE"
        cases.insert(1, f"WHEN try_strptime(v, {literal(form)}) IS NOT NULL THEN '{kind}'")
    return f"CASE {' '.join(cases)} ELSE 'VARCHAR' END"
