"""Change one table of a TOML document, and leave the user's comments where they are."""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import tomlkit

Keys = tuple[str, ...]

# A section runs to its last line that is neither blank nor a comment, before the next heading.
_SECTION = re.compile(r"(?ms).*?(?:^[ \t]*[^#\s][^\n]*\n(?=(?:[ \t]*(?:#[^\n]*)?\n)*\[)|\Z)")


def edited(text: str, path: Keys, values: dict[str, Any], keep: Keys) -> str | None:
    """The text with that table equal to `values`, but for the keys to `keep`. None if that cannot be done."""
    intended = tomlkit.parse(text).unwrap()
    is_new = _put(intended, path, values, keep)
    if pruned(intended) == pruned(tomlkit.parse(text).unwrap()):
        return text
    for edit in (_inserted, _in_place) if is_new else (_in_place,):
        # tomlkit can misplace dotted keys and scattered tables, so a text counts only if it reads back right.
        with suppress(ValueError, LookupError, tomlkit.exceptions.TOMLKitError):
            changed = edit(text, path, values, keep)
            if pruned(tomlkit.parse(changed).unwrap()) == pruned(intended):
                return changed
    return None


def pruned(table: dict[str, Any]) -> dict[str, Any]:
    """A copy without empty tables, which count as absent."""
    inner = {key: pruned(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value != {}}


def _inserted(text: str, path: Keys, values: dict[str, Any], keep: Keys) -> str:
    head, tail = _cut_after(text, path)
    return f"{head}\n{tomlkit.dumps(_nested(path, values))}{tail}".lstrip()


def _in_place(text: str, path: Keys, values: dict[str, Any], keep: Keys) -> str:
    """Edit only the text up to the table's end, or new keys would land below the next section's comments."""
    head, tail = _cut_after(text, path)
    document = tomlkit.parse(head)
    _put(document, path, values, keep)
    return f"{tomlkit.dumps(document).rstrip()}\n{tail}".lstrip()


def _cut_after(text: str, path: Keys) -> tuple[str, str]:
    """Cut after the last of the sections that are closest to a path, and above the next one's comments."""
    text, start, cuts = f"{text.rstrip()}\n", 0, []
    for section in _SECTION.finditer(text):
        with suppress(tomlkit.exceptions.ParseError):  # a line inside a value may look like a heading
            cuts.append((_depth(tomlkit.parse(text[start : section.end()]).unwrap(), path), section.end()))
            start = section.end()
    _, cut = max(cuts)
    return text[:cut], text[cut:]


def _put(table: Any, path: Keys, values: dict[str, Any], keep: Keys) -> bool:
    """Set the table at a path, and tell whether it is a new one."""
    if not path:
        _update(table, values, keep)
        return False
    if path[0] in table:
        return _put(table[path[0]], path[1:], values, keep)
    if values:
        table[path[0]] = _nested(path[1:], values)
    return True


def _update(table: MutableMapping[str, Any], values: Mapping[str, Any], keep: Keys = ()) -> None:
    for key in [key for key in table if key not in values and key not in keep]:
        # A table owns the comments up to the next heading, so one that has any is emptied instead.
        if isinstance(table[key], MutableMapping) and "#" in tomlkit.dumps({key: table[key]}):
            _update(table[key], {})
        else:
            del table[key]
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(table.get(key), MutableMapping):
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = value


def _nested(path: Keys, values: dict[str, Any]) -> dict[str, Any]:
    return {path[0]: _nested(path[1:], values)} if path else values


def _depth(table: Any, path: Keys) -> int:
    return (
        1 + _depth(table[path[0]], path[1:]) if path and isinstance(table, dict) and path[0] in table else 0
    )
