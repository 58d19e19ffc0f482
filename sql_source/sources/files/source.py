"""Rows from files. A run reads only what is new or changed, and no row arrives twice."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sql_source.core.change_set import ChangeSet, Disposition, Mode, Origin, Position
from sql_source.core.errors import ConfigError
from sql_source.sources.files import File, FileSet, Folder, guessed
from sql_source.sources.files.file_set import Earlier
from sql_source.sources.files.folder import partitions
from sql_source.sources.hints import Hints
from sql_source.sources.maps import Mapper
from sql_source.sources.source import ScanOptions, TableSource

# S3 keeps times to the second, by its own clock, so a file this young may change and look the same.
_SETTLING_SECONDS = 600


class FileVersion(NamedTuple):
    size: int
    modified: float
    digest: str


_UNKNOWN = FileVersion(-1, 0, "")  # a file that was read in part, or with other options, counts as changed


class FileSource(TableSource):
    def __init__(self, name: str, folder: Folder, find: Callable[[], FileSet]) -> None:
        """`find` lists the files when a run opens the source, the oldest data first."""
        self.origin = Origin(folder.identity, "", name)
        self._find = find

    def changes(self, options: ScanOptions) -> ChangeSet:
        hints, listed_at, found = options.hints, time.time(), self._find()
        if hints.incremental:
            raise ConfigError(f"{found.name} needs no cursor: each run takes its new and changed files.")
        saved = (
            options.position.data
            if "files" in options.position.data and not options.is_whole
            else {"files": {}}
        )
        loaded = {name: FileVersion(*facts) for name, facts in saved["files"].items()}
        listed = {
            file.name: _version(file, loaded.get(file.name), saved.get("at", 0)) for file in found.files
        }
        loaded = _after_renaming(loaded, listed)
        has_same_options = found.options.matches(saved.get("options"))
        loaded = loaded if has_same_options else dict.fromkeys(loaded, _UNKNOWN)

        disposition, names = _to_read(hints, loaded, listed)
        earlier = Earlier(
            saved["types"] if has_same_options and disposition in ("append", "merge") else {},
            list(saved.get("types", ())),
            saved.get("conventions", {}) if has_same_options else {},
        )
        files = replace(found, files=[file for file in found.files if file.name in names], earlier=earlier)
        schema = guessed(files.schema)
        plan = replace(hints, write_disposition=hints.write_disposition or disposition).plan(schema)
        if disposition == "append" and loaded.keys() & names:
            plan = replace(plan, mode=Mode.INCREMENT)
        elif len(names) < len(listed):
            plan = replace(plan, mode=Mode.BATCH)

        def position(marks: list[object]) -> Position:
            committed = {} if disposition == "replace" else loaded | listed
            committed |= {name: listed[name] if hints.limit is None else _UNKNOWN for name in names}
            types = {column.name: column.type for column in files.schema.columns}
            stored = {name: [file.size, file.modified, file.digest] for name, file in committed.items()}
            return Position(
                {
                    "files": stored,
                    "types": types,
                    "conventions": files.conventions,
                    "options": found.options.to_json(),
                    "at": listed_at,
                }
            )

        return ChangeSet(schema, plan, Mapper(hints, plan).apply(files.scan(hints)), position)


def _to_read(
    hints: Hints, loaded: dict[str, FileVersion], listed: dict[str, FileVersion]
) -> tuple[Disposition, list[str]]:
    """How to load, and which files."""
    names = list(listed)
    fresh = [name for name in names if name not in loaded or loaded[name].digest != listed[name].digest]
    changed = [name for name in fresh if name in loaded]
    disposition = hints.disposition or ("merge" if hints.primary_key else None)
    if disposition in ("replace", "scd2") or not loaded:
        return disposition or "replace", names
    if disposition == "merge":  # the files after a fresh one may hold newer versions of its rows
        return "merge", names[names.index(fresh[0]) :] if fresh else []
    if not changed:
        return "append", fresh
    if not disposition and (gone := sorted(loaded.keys() - listed.keys())):
        raise ConfigError(
            f"{changed[0]} has changed, and loading all files again would lose the rows of {gone[0]}, which "
            "is gone. Give the resource a primary_key, or write_disposition='append' or 'replace'."
        )
    return disposition or "replace", names


def _version(file: File, before: FileVersion | None, last_listed: float) -> FileVersion:
    """Skip the checksum if the size and time are unchanged, and the file was old at the last listing."""
    is_settled = file.modified < last_listed - _SETTLING_SECONDS
    if before and is_settled and before[:2] == (file.size, file.modified):
        return before
    return FileVersion(file.size, file.modified, file.digest())


def _after_renaming(loaded: dict[str, FileVersion], listed: dict[str, FileVersion]) -> dict[str, FileVersion]:
    """The loaded files under their present names. A moved file is known by its time and checksum."""
    new_names = {facts: name for name, facts in listed.items() if name not in loaded}
    found = {}
    for name, facts in loaded.items():
        now = name if name in listed else new_names.get(facts, name)
        found[now] = facts if partitions(now) == partitions(name) else _UNKNOWN
    return found
