"""A folder on disk or on S3, and the files in it."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from sql_source.core import s3
from sql_source.core.config import locate, project_folder
from sql_source.core.errors import SourceError

_GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!": "[^", "[": "[", "]": "]", "-": "-"}
# Hidden files; the markers, summaries, logs and work folders of Spark and its kin; what desktops leave.
_NOT_DATA = re.compile(
    r"(^|/)(\.|(_SUCCESS|_metadata|_common_metadata|_(committed|started)_[^/]*|Thumbs\.db|desktop\.ini)$"
    r"|(_temporary|_delta_log|_change_data|_spark_metadata|_symlink_format_manifest|__MACOSX)/|~\$)"
    r"|_\$folder\$$"
)
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # as Spark and DuckDB name them


@dataclass(frozen=True)
class Folder:
    address: str  # a path, or s3://bucket/prefix
    s3_options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    @property
    def on_s3(self) -> bool:
        return self.address.startswith("s3://")

    @cached_property
    def path(self) -> str:
        """A relative path is tried from the working directory, and then from the project folder."""
        if self.on_s3:
            return self.address.removeprefix("s3://").strip("/")
        return locate(self.address).as_posix()

    @property
    def identity(self) -> str:
        """The folder's address in saved state. It stays the same when the project moves."""
        return (
            f"s3://{self.path}" if self.on_s3 else self.path.removeprefix(f"{project_folder().as_posix()}/")
        )

    @cached_property
    def filesystem(self) -> fs.FileSystem:
        return s3.filesystem(self.s3_options) if self.on_s3 else fs.LocalFileSystem()

    def files(self, glob: str = "**/*") -> list[File]:
        """The files whose path from here matches, in the order of their names."""
        wanted = re.compile(re.sub(r"\*\*/?|\[!|.", lambda m: _GLOB.get(m[0], re.escape(m[0])), glob))
        with self.explained(f"list {self.address}"):
            # On S3 a folder vanishes with its last file, which is no error as long as the bucket is there.
            selector = fs.FileSelector(self.path, self.on_s3, recursive="/" in glob or "**" in glob)
            found, bucket = self.filesystem.get_file_info(selector), self.path.partition("/")[0]
            if (
                self.on_s3
                and not found
                and self.filesystem.get_file_info(bucket).type == fs.FileType.NotFound
            ):
                raise FileNotFoundError("there is no such bucket")
        files = [
            File(self, info.path.removeprefix(self.path).lstrip("/"), info.size, info.mtime_ns / 1e9)
            for info in sorted(found, key=lambda info: info.path)
            if info.is_file
        ]
        return [file for file in files if wanted.fullmatch(file.name) and not _NOT_DATA.search(file.name)]

    def refuse_delta_history(self, files: Iterable[File]) -> None:
        """A Delta table keeps the files of its old versions, whose rows must not be read as today's."""
        tables = {re.sub(r"(/[^/]+=[^/]*)*/[^/]*$", "", f.path) for f in files if f.name.endswith(".parquet")}
        with self.explained(f"list {self.address}"):
            for table in sorted(tables):
                log = self.filesystem.get_file_info(fs.FileSelector(f"{table}/_delta_log", True))
                if any(map(self._may_remove_files, log)):
                    raise SourceError(
                        f"{table} is a Delta table, and its files may hold rows that it has deleted or "
                        "replaced. Read it with deltalake, and load or validate the Arrow table."
                    )

    def _may_remove_files(self, entry: fs.FileInfo) -> bool:
        """A checkpoint stands for commits that may be gone."""
        if entry.extension != "json":
            return ".checkpoint." in entry.base_name
        with self.filesystem.open_input_stream(entry.path) as commit:
            return bool(re.search(rb'(?m)^\s*{\s*"remove"', commit.read()))

    @contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "the bucket, the prefix, the region and the AWS keys" if self.on_s3 else "the path"
            reason = s3.redacted(error, self.s3_options)
            raise SourceError(f"Could not {doing}: {reason}. Check {remedy}.") from None


def partitions(name: str) -> dict[str, str | None]:
    """The values that a file's folders give its rows, as in `region=eu/a.parquet`."""
    pairs = re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", name)
    return {unquote(key): None if value in _NULL_PARTITIONS else unquote(value) for key, value in pairs}


@dataclass(frozen=True)
class File:
    folder: Folder
    name: str  # its path from the folder
    size: int = 0
    modified: float = math.inf  # in Unix time; a file that was not listed may have changed just now

    @property
    def path(self) -> str:
        return f"{self.folder.path}/{self.name}"

    def digest(self) -> str:
        """A checksum of its bytes, which costs a read."""
        digest = hashlib.sha256()
        with self.folder.explained(f"read {self}"), self.folder.filesystem.open_input_file(self.path) as file:
            while block := file.read(2**23):
                digest.update(block)
        return digest.hexdigest()[:24]

    def __str__(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.name}".removeprefix("./")
