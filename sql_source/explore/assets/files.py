"""A family of files as an asset: one batch a file, identified by the groups in its name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Protocol

from sql_source.core.errors import ConfigError, SourceError
from sql_source.explore.assets.base import Asset, AssetOwner, Batch
from sql_source.sources.files import SUFFIXES, File, FileSet, Folder, ReaderOptions
from sql_source.sources.files.source import FileSource
from sql_source.sources.resource import Resource

ASSET_NAME = "data_asset_name"  # the group that names an inferred asset
READABLE = rf"\.(?i:{'|'.join(SUFFIXES)})(?:\.(?:gz|bz2|zst))?"
# Spreadsheets, archives and other formats that may hold a part of a table.
_UNREADABLE = r"\.(?i:xls[xmb]?|ods|numbers|zip|7z|rar|tar|tar\.gz|tgz|xz|avro|orc|feather|arrow)"


class FileAssetOwner(AssetOwner, Protocol):
    @property
    def folder(self) -> Folder: ...


class FileAsset(Asset):
    SETTINGS = ("folder", "glob", "pattern", "group_names", ASSET_NAME, "reader_options", "sorters")
    datasource: FileAssetOwner

    @property
    def folder(self) -> Folder:
        base, inner = self.datasource.folder, self.definition.get("folder", ".")
        if inner == ".":
            return base
        is_whole = inner.startswith(("/", "s3://"))
        return replace(base, address=inner if is_whole else f"{base.address.rstrip('/')}/{inner}")

    @property
    def options(self) -> ReaderOptions:
        return ReaderOptions.of(self.definition.get("reader_options", {}))

    @property
    def batch_request_options(self) -> tuple[str, ...]:
        return tuple(name for name in self._groups() if name != ASSET_NAME) or ("path",)

    @property
    def rows(self) -> FileSet:
        files = [batch.rows.files[0] for batch in self.batches()]
        self.folder.refuse_delta_history(files)
        self._refuse_unreadable(files)
        return FileSet(self.name, files, self.options)

    def as_resource(self) -> Resource:
        return Resource(self.name, FileSource(self.name, self.folder, lambda: self.rows))

    def files(self) -> list[tuple[File, dict[str, str]]]:
        """Each of its files, with the groups in its name."""
        return self._matching(self._pattern())

    def _refuse_unreadable(self, files: list[File]) -> None:
        """An asset of every readable file would lack the rows of a workbook among them, with no sign."""
        if READABLE not in (pattern := self._pattern().pattern):
            return
        for other, _ in self._matching(re.compile(pattern.replace(READABLE, _UNREADABLE))):
            stem = re.sub(f"{_UNREADABLE}$", "", other.name)
            if not any(f"{file.name}.".startswith((f"{stem}.", f"{stem}/")) for file in files):
                raise SourceError(
                    f"{other} is among the files of {self.name}, but is not CSV, JSON Lines or Parquet. "
                    "Save it as one of those or unpack it, under the same name. If it holds none of the "
                    "rows, move it away, or choose the files with a glob."
                )

    def _matching(self, pattern: re.Pattern[str]) -> list[tuple[File, dict[str, str]]]:
        groups, wanted = self._groups(), self.definition.get(ASSET_NAME)
        found = []
        for file in self.folder.files(self.definition.get("glob", "**/*")):
            # Great Expectations matches an S3 object's whole key.
            key = file.path.partition("/")[2] if file.folder.on_s3 else file.name
            if match := pattern.fullmatch(file.name) or pattern.fullmatch(key):
                found.append((file, {name: match[number] for name, number in groups.items()}))
        return [(file, named) for file, named in found if wanted is None or named.get(ASSET_NAME) == wanted]

    def _batches(self) -> list[Batch]:
        names, options = self.batch_request_options, self.options
        return [
            Batch(
                self,
                {name: named.get(name, file.name) for name in names},
                FileSet(self.name, [file], options),
                file.name,
            )
            for file, named in self.files()
        ]

    def _pattern(self) -> re.Pattern[str]:
        pattern = self.definition.get("pattern", ".*" if "glob" in self.definition else f".*{READABLE}")
        try:
            return re.compile(pattern)
        except re.error as error:
            raise ConfigError(
                f"The pattern of {self.name}, {pattern!r}, is not a regular expression: {error}. "
                "For one such as *.csv, use glob."
            ) from None

    def _groups(self) -> dict[str, int]:
        """The number of each named group. Spare groups go unnamed, and spare names unused."""
        pattern, names = self._pattern(), self.definition.get("group_names", [])
        if len(names) > pattern.groups:
            # The asset's name is often listed, though the pattern has it as plain text.
            names = [name for name in names if name not in ("name", ASSET_NAME)]
        return {**dict(zip(names, range(1, pattern.groups + 1), strict=False)), **pattern.groupindex}
