"""Names in the destination: snake_case, and never the same for two things."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote

from sql_source.core.errors import unknown

Convention = Callable[[str], str]

_SYMBOLS = str.maketrans("+-*@|", "x_xal")  # as dlt spells them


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


def assign(
    names: Iterable[str], spell: Convention, earlier: Mapping[str, str], reserved: Iterable[str] = ()
) -> dict[str, str]:
    """Give each name a distinct one, keeping those given `earlier`. DuckDB ignores case, so this does too."""
    assigned = dict(earlier)
    taken = {name.lower() for name in (*assigned.values(), *reserved)}
    spelled = {name: spell(name) for name in names if name not in assigned}
    # A name that needs no change has first claim to itself.
    for name in sorted(spelled, key=lambda name: (spelled[name] != name, name)):
        assigned[name] = unused(spelled[name], taken)
        taken.add(assigned[name].lower())
    return assigned


def file_name(name: str) -> str:
    """A name for a file or folder, distinct for each text."""
    return quote(name, safe="").replace(".", "%2E")


def unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.lower() not in taken)
