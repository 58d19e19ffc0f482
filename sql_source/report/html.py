"""Render the templates. Every value is escaped, and notes are Markdown that can load and run nothing."""

from __future__ import annotations

import datetime as dt
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from sql_source.core.info import count
from sql_source.core.naming import snake_case
from sql_source.core.results import CheckResult, jsonable
from sql_source.report.record import VERDICTS, ColumnProfile, check_verdict, table_verdict
from sql_source.report.site_contents import table_page

if TYPE_CHECKING:  # they are slow to import, and a run without Data Docs needs neither
    import jinja2
    from markdown_it import MarkdownIt

TEMPLATES = Path(__file__).with_name("templates")

_SAMPLE_ROWS = 20


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (
        by_column,
        estimate,
        exact,
        figure,
        moment,
        notes,
        percent,
        result_json,
        sample,
        check_verdict,
        table_verdict,
        time_of,
        worst_first,
    )
    environment.filters |= {function.__name__: function for function in filters} | {"counted": count}
    environment.globals["table_page"] = table_page
    return environment


@functools.cache
def _markdown() -> MarkdownIt:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")


def notes(meta: Mapping[str, Any]) -> Markup:
    """Great Expectations writes notes as a text, a list of texts, or either under `content`."""
    found = meta.get("notes") or meta.get("description") or []
    if isinstance(found, Mapping):
        found = found.get("content") or []
    paragraphs = found if isinstance(found, list) else [found]
    return _rendered("\n\n".join(map(str, paragraphs))) if paragraphs else Markup()


@functools.lru_cache(4096)  # a note is on every run's page, and on its table's
def _rendered(markdown: str) -> Markup:
    return Markup(_markdown().render(markdown))


def figure(number: int) -> str:
    """A count. Only counts get separators, since a value from a row may be a year or a code."""
    return f"{number:,}"


def exact(value: Any, column: ColumnProfile) -> str:
    """A value that a column holds, in full."""
    value = jsonable(value)
    if isinstance(value, float):
        value = float(f"{value:.7g}") if column.type == "FLOAT" else value  # the rest comes from widening it
        return repr(value).removesuffix(".0")
    if isinstance(value, str) and column.type.startswith("TIMESTAMP"):
        return value.replace("T", " ").replace("+00:00", " UTC")
    return "NULL" if value is None else str(value) or "''"


def estimate(value: Any, column: ColumnProfile) -> str:
    """A mean, a quantile or a bin's start, with enough digits to place it in the column's range."""
    if not isinstance(value, float):
        text = exact(value, column)
        is_one_minute = exact(column.min, column)[:16] == exact(column.max, column)[:16]
        return text if is_one_minute else re.sub(r"\.\d+", "", text)
    if not value or not math.isfinite(value):
        return exact(value, column)
    spread = float(column.max) - float(column.min)
    scale = min(abs(value) / 10, spread or math.inf)
    decimals = 3 - math.floor(math.log10(scale or abs(value)))
    return exact(round(value, max(decimals, 0)) if spread else value, column)


def percent(value: float) -> str:
    """Short, but never 0% or 100% for a share that is only near them."""
    if 0 < value < 0.1 or 99.9 < value < 100:
        return "<0.1%" if value < 1 else ">99.9%"
    return f"{value:.3g}%" if value >= 10 else f"{value:.2g}%"


def moment(time: str | dt.datetime) -> Markup:
    """A time in UTC, which the page's script can restate as an age."""
    time = dt.datetime.fromisoformat(time.replace(" UTC", "+00:00")) if isinstance(time, str) else time
    time = time.astimezone(dt.timezone.utc)
    iso, shown = time.isoformat(timespec="seconds"), f"{time:%Y-%m-%d %H:%M} UTC"
    return Markup('<time datetime="{0}" title="{1}">{1}</time>').format(iso, shown)


def time_of(key: str) -> str:
    """When a result is from, which its key starts with."""
    return f"{key[:4]}-{key[4:6]}-{key[6:8]} {key[9:11]}:{key[11:13]}:{key[13:15]} UTC"


def result_json(check: CheckResult) -> str:
    """A check's result as JSON. Long lists are cut, since a COMPLETE result could bloat a notebook."""
    cut = {
        name: [*value[:_SAMPLE_ROWS], f"and {len(value) - _SAMPLE_ROWS:,} more"]
        if isinstance(value, list) and len(value) > _SAMPLE_ROWS
        else value
        for name, value in check.result.items()
    }
    return json.dumps(jsonable(cut), indent=2, ensure_ascii=False)


def worst_first(items: Iterable[Any], verdicts: Iterable[str]) -> list[tuple[Any, str]]:
    return sorted(zip(items, verdicts, strict=True), key=lambda pair: VERDICTS.index(pair[1]))


def by_column(checks: Iterable[CheckResult]) -> dict[str, list[CheckResult]]:
    """Checks under the column that each is about. Those of the whole table come first, under ""."""
    groups: dict[str, list[CheckResult]] = {"": []}
    for check in checks:
        columns = check.expectation_config.columns
        groups.setdefault(str(columns[0]) if len(columns) == 1 else "", []).append(check)
    return {column: group for column, group in groups.items() if group}


def sample(check: CheckResult) -> tuple[list[str], Counter[tuple[str, ...]]]:
    """The headings and the distinct rows of the fullest sample that a result holds."""
    found, columns = check.result, check.expectation_config.columns
    named = found.get("unexpected_rows") or (found.get("details") or {}).get("unexpected_rows")
    if not named:
        keys = [row for row in found.get("partial_unexpected_index_list") or () if isinstance(row, dict)]
        values = [
            row
            if isinstance(row, dict)
            else dict(zip(columns, row if len(columns) > 1 else [row], strict=False))
            for row in found.get("partial_unexpected_list") or ()
        ]
        named = [_joined(key or {}, row or {}) for key, row in itertools.zip_longest(keys, values)]
    named = named[:_SAMPLE_ROWS]
    headings = sorted(named[0], key=columns.__contains__) if named else []  # the key leads
    return headings, Counter(tuple(_text(row.get(name)) for name in headings) for row in named)


def _joined(key: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A key column may be among the values too, under the source's name for it."""
    return key | {name: value for name, value in values.items() if snake_case(name) not in key}


def _text(value: Any) -> str:
    text = "NULL" if value is None else str(value) or "''"
    return text if len(text) <= 120 else f"{text[:119]}…"
