"""Naming conventions for the destination's tables and columns, and how collisions are resolved."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from urllib.parse import quote

from sql_source.core.errors import unknown

Convention = Callable[[str], str]

_SYMBOLS = str.maketrans("+-*@|", "x_xal")  # dlt's replacements
_DLT_LONGEST = 63


@functools.lru_cache(4096)
def snake_case(name: str) -> str:
    return "__".join(_snake_case(part) for part in name.split("__") if part.strip()) or "x"


def _snake_case(name: str) -> str:
    name = name.strip().translate(_SYMBOLS)
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)
    name = "".join(c if unicodedata.category(c)[0] in "LMN" else "_" for c in name)
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[^_])(?=[A-Z][a-z])", "_", name).lower()
    if name[:1].isdigit():
        name = f"_{name}"
    stem = name.rstrip("_")
    return re.sub("_+", "_", stem + "x" * (len(name) - len(stem)))


def convention(name: str) -> Convention:
    conventions: dict[str, Convention] = {"snake_case": snake_case, "direct": str}
    if name not in conventions:
        raise unknown("naming convention", name, conventions)
    return conventions[name]


def keeping_dlt_names(convention: Convention, existing: Collection[str]) -> Convention:
    """A convention that gives dlt's spelling of a name, where only that one exists."""

    def spell(name: str) -> str:
        if (ours := convention(name)) in existing:
            return ours
        theirs = snake_case(re.sub(r"[^a-zA-Z\d_+\-*@|]+", "_", name.strip()))  # it keeps no other letters
        if len(theirs) > _DLT_LONGEST:  # in PostgreSQL, a digest takes the place of a long name's middle
            shortened = re.compile(f"{theirs[:29]}.{{6}}{theirs[-28:]}")
            found = list(filter(shortened.fullmatch, existing))
            theirs = found[0] if len(found) == 1 else theirs
        return theirs if theirs in existing and convention is snake_case else ours

    return spell


def assign(
    names: Iterable[str], normalize: Convention, earlier: Mapping[str, str], reserved: Iterable[str] = ()
) -> dict[str, str]:
    """Map names to distinct normalized names, keeping the `earlier` ones. Case is ignored, as in DuckDB."""
    assigned = dict(earlier)
    taken = {name.lower() for name in (*assigned.values(), *reserved)}
    normalized = {name: normalize(name) for name in names if name not in assigned}
    # Names that the convention leaves unchanged go first, so that they never get a suffix.
    for name in sorted(normalized, key=lambda name: (normalized[name] != name, name)):
        assigned[name] = unused(normalized[name], taken)
        taken.add(assigned[name].lower())
    return assigned


def file_name(name: str) -> str:
    """A name for a file or folder, distinct for each text."""
    return quote(name, safe="").replace(".", "%2E")


def unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.lower() not in taken)
