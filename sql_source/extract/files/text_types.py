"""Give a column of text a type only if all its values have that type, and none would change."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sql_source.core import types
from sql_source.core.duck import Connection, count, literal, quote
from sql_source.extract.files.options import ReaderOptions

log = logging.getLogger("sql_source")


class Cells(NamedTuple):
    """A text file as DuckDB reads it."""

    sql: str  # a relation of text
    types: dict[str, str | None]  # by column; None for one that has no values
    spelling: ReaderOptions


# These stand for "missing" among numbers or dates. In a column of text they are text.
_MISSING = "('', 'NA', 'N/A', 'n/a', '#N/A', 'NULL', 'null', 'None', 'NaN', 'nan', '\\N')"
_SAMPLE_ROWS = 1000
_WHOLE = r"-?(0|[1-9]\d*)"  # a leading zero or plus marks a code
_MOMENT = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?"
_MIXED = {
    frozenset({"BIGINT", "LONG"}): "BIGINT",
    frozenset({"LONG"}): "BIGINT",
    frozenset({"BIGINT", "DOUBLE"}): "DOUBLE",
    frozenset({"DATE", "TIMESTAMP"}): "TIMESTAMP",
}
_PLAINLY = {
    "BIGINT": r"regexp_full_match(CELL, '-?(0|[1-9]\d{0,13})')",
    "DOUBLE": r"regexp_full_match(CELL, '-?(0|[1-9]\d{0,7})\.\d{1,6}')",
    "DATE": "strlen(CELL) = 10 AND TRY_CAST(CELL AS DATE)::VARCHAR = CELL",
    "TIMESTAMP": "strlen(CELL) = 19 AND TRY_CAST(CELL AS TIMESTAMP)::VARCHAR = CELL",
}
# What looks like a number or a date, but stays text until the user says how to read it.
_DOUBTS = {
    r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}([ T].*)?": "dates, give date_format",
    r"-?[1-9]\d{0,2}([,.\x{a0}]\d{3})+([.,]\d+)?|-?\d+,\d\d?": "numbers, give thousands or decimal",
    r"\(\d[\d.,]*\)|\d[\d.,]*-|\x{2212}\d[\d.,]*": "negative numbers, write each with a plain minus in front",
    r"#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?": "a spreadsheet's errors, mend those or give na_values",
    r"(?i)(grand |sub)?totals?:?": "rows of totals, remove those",
}


def infer(db: Connection, rows: str, names: Sequence[str], options: ReaderOptions) -> dict[str, str | None]:
    """Each column's type. It scans the rows, unless the first ones show text or are all there is."""

    def kinds(relation: str, names: Sequence[str]) -> dict[str, frozenset[str]]:
        if not names:
            return {}
        # One long column keeps the query small, however wide the file is.
        cells = f"unnest({literal(list(names))}) AS name, unnest([{', '.join(map(quote, names))}]) AS cell"
        values = f"name, {_plain('cell', options)} AS v, {_number('cell', options)} AS n"
        found = f"SELECT {values} FROM (SELECT {cells} FROM {relation}) WHERE cell IS NOT NULL"
        query = f"SELECT name, list(DISTINCT {_kind(options)}) FROM ({found}) GROUP BY name"
        return {name: frozenset(found) for name, found in db.execute(query).fetchall()}

    seen = kinds(f"(FROM {rows} LIMIT {_SAMPLE_ROWS})", names)
    if count(db, f"(FROM {rows} LIMIT {_SAMPLE_ROWS})") == _SAMPLE_ROWS:
        unsure = [name for name in names if "VARCHAR" not in seen.get(name, ())]
        news = ", ".join(f"{_if_new(name, seen.get(name, ()), options)} AS {quote(name)}" for name in unsure)
        for name, found in kinds(f"(SELECT {news} FROM {rows})", unsure).items():
            seen[name] = found.union(seen.get(name, ()))
    for name, found in seen.items():
        if "VARCHAR" not in found and name not in options.dtype:
            for doubt in sorted(found.intersection(_DOUBTS.values())):
                log.warning("The column %s is read as text. If it holds %s.", name, doubt)
    return {name: _holding(seen[name] - {"MISSING"}) if name in seen else None for name in names}


def convert(name: str, type_: str, options: ReaderOptions) -> str:
    """SQL for a text column's values in that type."""
    cell = quote(name)
    if type_ in ("VARCHAR", "JSON"):
        return cell
    value = _number(cell, options) if types.is_number(type_) else _plain(cell, options)
    if options.date_format and type_ in types.MOMENTS:
        value = f"coalesce(try_strptime({value}, {literal(options.date_format)})::VARCHAR, {value})"
    # DuckDB would round a value to fit a type that the user chose, so that stays text for now.
    return value if name in options.dtype else f"CAST({value} AS {type_})"


def _if_new(name: str, known: Collection[str], options: ReaderOptions) -> str:
    """A cell, or NULL if it plainly is of a kind that is known already, which is far cheaper to tell."""
    cell, is_plain = (
        quote(name),
        options.decimal in (None, ".") and not (options.thousands or options.date_format),
    )
    tests = [test.replace("CELL", cell) for kind, test in _PLAINLY.items() if kind in known and is_plain]
    return f"CASE WHEN {' OR '.join(tests) or 'false'} THEN NULL ELSE {cell} END"


def _holding(kinds: frozenset[str]) -> str:
    is_plain = len(kinds) == 1 and kinds.isdisjoint(_DOUBTS.values())
    return _MIXED.get(kinds) or (min(kinds) if is_plain else "VARCHAR")


def _plain(cell: str, options: ReaderOptions) -> str:
    return f"CASE WHEN trim({cell}) NOT IN {_MISSING} THEN trim({cell}) END"


def _number(cell: str, options: ReaderOptions) -> str:
    """A numeral with a point for its fraction, and no marks between its thousands."""
    value, point = _plain(cell, options), options.decimal or "."
    if mark := options.thousands:
        grouped = rf"-?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+({re.escape(point)}\d+)?"
        is_grouped = f"regexp_full_match({value}, {literal(grouped)})"
        value = f"CASE WHEN {is_grouped} THEN replace({value}, {literal(mark)}, '') ELSE {value} END"
    return value if point == "." else f"translate({value}, {literal(point + '.')}, {literal('.' + point)})"


def _kind(options: ReaderOptions) -> str:
    """SQL for the type of one value: `v` as it is written, and `n` as a numeral."""

    def spells(value: str, pattern: str, type_: str) -> str:
        return f"regexp_full_match({value}, '{pattern}') AND TRY_CAST({value} AS {type_}) IS NOT NULL"

    double = "TRY_CAST(n AS DOUBLE)"
    is_exact = (
        f"length(rtrim(n, '0')) <= 16 OR n ILIKE '%e%' OR n IN ({double}::VARCHAR, printf('%.17g', {double}))"
    )
    fraction = rf"({_WHOLE}|-?)\.\d+([eE][-+]?\d+)?|{_WHOLE}[eE][-+]\d+"
    tests = {
        "MISSING": "v IS NULL",
        "BIGINT": f"length(n) <= 15 AND {spells('n', _WHOLE, 'BIGINT')}",
        "LONG": spells("n", _WHOLE, "BIGINT"),  # a double would round it
        "DOUBLE": f"{spells('n', fraction, 'DOUBLE')} AND isfinite({double}) AND ({is_exact})",
        "BOOLEAN": "lower(v) IN ('true', 'false')",
        "DATE": spells("v", r"\d{4}-\d\d-\d\d", "DATE"),
        "TIMESTAMP": spells("v", _MOMENT, "TIMESTAMP"),
        types.TIMESTAMPTZ: spells("v", rf"{_MOMENT}(Z|[-+]\d\d(:?\d\d)?)", "TIMESTAMPTZ"),
    }
    cases = [f"WHEN {test} THEN '{kind}'" for kind, test in tests.items()]
    cases.append("WHEN lower(v) IN ('inf', '-inf', 'infinity', '-infinity') THEN 'DOUBLE'")
    cases += [f"WHEN regexp_full_match(v, '{form}') THEN {literal(doubt)}" for form, doubt in _DOUBTS.items()]
    if form := options.date_format:
        kind = types.TIMESTAMPTZ if "%z" in form else "TIMESTAMP" if re.search("%-?[HI]", form) else "DATE"
        cases.insert(1, f"WHEN try_strptime(v, {literal(form)}) IS NOT NULL THEN '{kind}'")
    return f"CASE {' '.join(cases)} ELSE 'VARCHAR' END"
