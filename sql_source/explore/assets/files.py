"""A family of files as an asset: one batch a file, identified by the groups in its name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from sql_source.core.errors import ConfigError
from sql_source.explore.assets.base import Asset
from sql_source.explore.assets.batch import Batch
from sql_source.extract.files import SUFFIXES, File, FileSet, Folder, ReaderOptions
from sql_source.flow.feeds.file_feed import FileFeed
from sql_source.flow.resource import Resource

if TYPE_CHECKING:
    from sql_source.explore.datasources import FileDatasource

ASSET_NAME = "data_asset_name"  # the group that names an inferred asset
READABLE = rf"\.(?i:{'|'.join(SUFFIXES)})(?:\.(?:gz|bz2|zst))?"


class FileAsset(Asset):
    SETTINGS = ("folder", "glob", "pattern", "group_names", ASSET_NAME, "reader_options", "sorters")
    datasource: FileDatasource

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
        return FileSet(self.name, [batch.rows.files[0] for batch in self.batches()], self.options)

    def as_resource(self) -> Resource:
        return Resource(self.name, FileFeed(self.name, self.folder, lambda: self.rows))

    def files(self) -> list[tuple[File, dict[str, str]]]:
        """Each of its files, with the groups in its name."""
        pattern, groups, wanted = self._pattern(), self._groups(), self.definition.get(ASSET_NAME)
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
        if len(names) > pattern.groups:  # the asset's name is often listed, though the pattern spells it out
            names = [name for name in names if name not in ("name", ASSET_NAME)]
        return {**dict(zip(names, range(1, pattern.groups + 1), strict=False)), **pattern.groupindex}
