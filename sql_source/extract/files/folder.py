"""A folder on disk or on S3, and the files in it."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyarrow import fs

from sql_source.core.config import locate, project_folder
from sql_source.core.errors import SourceError, unknown

# boto3's names for what pyarrow takes.
_S3_OPTIONS = {
    "endpoint_url": "endpoint_override",
    "region_name": "region",
    "aws_access_key_id": "access_key",
    "aws_secret_access_key": "secret_key",
    "aws_session_token": "session_token",
}
_GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!": "[^", "[": "[", "]": "]", "-": "-"}
# Hidden files, Spark's markers and work folders, and Excel's locks.
_NOT_DATA = re.compile(r"(^|/)(\.|_SUCCESS$|_temporary/|__MACOSX/|~\$)")


@dataclass(frozen=True)
class Folder:
    address: str  # a path, or s3://bucket/prefix
    s3_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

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
        """Tells one folder from another, wherever the project lies."""
        return (
            f"s3://{self.path}" if self.on_s3 else self.path.removeprefix(f"{project_folder().as_posix()}/")
        )

    @cached_property
    def filesystem(self) -> fs.FileSystem:
        if not self.on_s3:
            return fs.LocalFileSystem()
        for name in self.s3_options.keys() - _S3_OPTIONS.keys():
            raise unknown("S3 option", name, _S3_OPTIONS)
        env = os.environ.get
        options = {
            "endpoint_url": env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL"),
            # With no region, the AWS library would ask the network for one.
            "region_name": env("AWS_REGION") or env("AWS_DEFAULT_REGION") or "us-east-1",
            **self.s3_options,
        }
        return fs.S3FileSystem(**{_S3_OPTIONS[name]: value for name, value in options.items()})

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

    @contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "the bucket, the prefix, the region and the AWS keys" if self.on_s3 else "the path"
            raise SourceError(f"Could not {doing}: {str(error).rstrip('.')}. Check {remedy}.") from None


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
