"""Rows from files. A run reads only what is new or changed, and no row arrives twice."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.extract.files import File, FileSet, Folder, guessed
from sql_source.extract.reader import empty
from sql_source.flow.feeds.feed import Feed, Origin, Progress, Reading, Request
from sql_source.flow.feeds.maps import Mapper
from sql_source.flow.hints import Hints
from sql_source.load.plan import Disposition

# S3 keeps times to the second, by its own clock, so a file this young may change and look the same.
_SETTLING_SECONDS = 600


class Seen(NamedTuple):
    size: int
    modified: float
    digest: str


_UNSURE = Seen(-1, 0, "")  # a file that was read in part, or with other options, counts as changed


class FileFeed(Feed):
    def __init__(self, name: str, folder: Folder, find: Callable[[], FileSet]) -> None:
        """`find` lists the files when a run opens the feed, the oldest data first."""
        self.origin = Origin(folder.identity, "", name)
        self._find = find

    def open(self, request: Request) -> Reading:
        hints, listed_at, every = request.hints, time.time(), self._find()
        if hints.incremental:
            raise ConfigError(f"{every.name} needs no cursor: each run takes its new and changed files.")
        saved = request.progress if "files" in request.progress else {"files": {}}
        held = {name: Seen(*facts) for name, facts in saved["files"].items()}
        seen = {file.name: _look(file, held.get(file.name), saved.get("at", 0)) for file in every.files}
        held = _after_renaming(held, seen)
        is_read_alike = saved.get("options") == repr(every.options)
        held = held if is_read_alike else dict.fromkeys(held, _UNSURE)

        disposition, names = _to_read(hints, held, seen)
        known = saved["types"] if is_read_alike and disposition in ("append", "merge") else {}
        files = replace(every, files=[file for file in every.files if file.name in names], known=known)
        schema = guessed(files.schema)
        plan = replace(hints, write_disposition=hints.write_disposition or disposition).plan(schema)
        plan = replace(plan, rereads=disposition == "append" and bool(held.keys() & names))

        def progress(marks: list[object]) -> Progress:
            loaded = {} if disposition == "replace" else held | seen
            loaded |= {name: seen[name] if hints.limit is None else _UNSURE for name in names}
            types = {column.name: column.type for column in files.schema.columns}
            return {"files": loaded, "types": types, "options": repr(every.options), "at": listed_at}

        return Reading(schema, plan, Mapper(hints, plan).apply(_chunks(files, hints)), progress)


def _to_read(hints: Hints, held: dict[str, Seen], seen: dict[str, Seen]) -> tuple[Disposition, list[str]]:
    """How to load, and which files."""
    names = list(seen)
    fresh = [name for name in names if name not in held or held[name].digest != seen[name].digest]
    changed = [name for name in fresh if name in held]
    disposition = hints.disposition or ("merge" if hints.primary_key else None)
    if disposition in ("replace", "scd2") or not held:
        return disposition or "replace", names
    if disposition == "merge":  # the files after a fresh one may hold newer versions of its rows
        return "merge", names[names.index(fresh[0]) :] if fresh else []
    if not changed:
        return "append", fresh
    if not disposition and (gone := sorted(held.keys() - seen.keys())):
        raise ConfigError(
            f"{changed[0]} has changed, and loading all files again would lose the rows of {gone[0]}, which "
            "is gone. Give the resource a primary_key, or write_disposition='append' or 'replace'."
        )
    return disposition or "replace", names


def _look(file: File, before: Seen | None, last_listed: float) -> Seen:
    """A file's size and time spare us reading it, if they are as before and it had settled by then."""
    is_settled = file.modified < last_listed - _SETTLING_SECONDS
    if before and is_settled and before[:2] == (file.size, file.modified):
        return before
    return Seen(file.size, file.modified, file.digest())


def _after_renaming(held: dict[str, Seen], seen: dict[str, Seen]) -> dict[str, Seen]:
    """A file that was only moved keeps its time and its bytes."""
    new_names = {facts: name for name, facts in seen.items() if name not in held}
    return {name if name in seen else new_names.get(facts, name): facts for name, facts in held.items()}


def _chunks(files: FileSet, hints: Hints) -> Iterator[Chunk]:
    names = hints.chosen(files.schema)
    columns = tuple(map(guessed(files.schema).column, names))
    is_empty = True
    for chunk in files.chunks(names, hints.limit):
        is_empty = False
        yield replace(chunk, columns=columns)
    if is_empty:
        yield Chunk(empty(columns), columns, 0)
