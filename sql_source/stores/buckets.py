"""Where a dataset's files are kept: a folder on disk, or a prefix on S3."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from sql_source.core import naming
from sql_source.core.errors import ConfigError, DestinationError, require, unknown
from sql_source.core.file_lock import locked

MANIFEST = "manifest.json"

_S3_OPTIONS = (
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "endpoint_url",
    "region_name",
)
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Bucket(Protocol):
    """Names are paths from the dataset's folder."""

    location: str

    def prepare(self) -> None:
        """Make sure that it can be written to, by one run at a time."""

    def files(self) -> dict[str, float]:
        """Each file's name, and when it was written."""

    def put(self, name: str, file: Path) -> None:
        """Copy a file in, for good."""

    def get(self, name: str, cache: Path) -> Path:
        """Where to read it on this machine. `cache` is a folder that goes when the run ends."""

    def delete(self, name: str) -> None: ...

    def manifest(self) -> tuple[bytes, str] | None:
        """Its content, and a tag that changes whenever it does."""

    def swap_manifest(self, content: bytes, tag: str | None) -> bool:
        """Write it in one step, unless its tag is no longer this one."""


class Disk:
    def __init__(self, root: Path, dataset: str) -> None:
        self._folder, self.location = root / naming.file_name(dataset), str(root)

    def prepare(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._draft(b"").unlink()
        except OSError as error:
            raise DestinationError(
                f"Could not write to {self._folder}: {error.strerror}. Choose a folder that you may write to."
            ) from None

    def files(self) -> dict[str, float]:
        found = {}
        for file in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):  # another run has just tidied up
                found[file.relative_to(self._folder).as_posix()] = file.stat().st_mtime
        return found

    def put(self, name: str, file: Path) -> None:
        (self._folder / name).parent.mkdir(exist_ok=True)
        with shutil.copyfile(file, self._folder / name).open("rb+") as copy:
            os.fsync(copy.fileno())  # before any manifest names it

    def get(self, name: str, cache: Path) -> Path:
        return self._folder / name

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def manifest(self) -> tuple[bytes, str] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            content = (self._folder / MANIFEST).read_bytes()
            return content, content.hex()
        return None

    def swap_manifest(self, content: bytes, tag: str | None) -> bool:
        with locked(self._folder / ".lock", 60):
            if (self.manifest() or (None, None))[1] != tag:
                return False
            self._draft(content, ".draft").replace(self._folder / MANIFEST)
            return True

    def _draft(self, content: bytes, name: str = "") -> Path:
        with (path := self._folder / (name or f".{uuid.uuid4().hex}")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return path


class S3:
    def __init__(self, url: str, dataset: str, credentials: Mapping[str, Any] | None) -> None:
        boto3, options = require("boto3", "boto3", "A destination on S3"), credentials or {}
        if not isinstance(options, Mapping):
            raise ConfigError(f"Credentials for S3 are a table, with any of: {', '.join(_S3_OPTIONS)}.")
        for name in options.keys() - set(_S3_OPTIONS):
            raise unknown("S3 option", name, _S3_OPTIONS)
        self.location = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self.location[5:]}/{naming.file_name(dataset)}/".partition("/")
        with self._explained():
            self._client = boto3.Session().client("s3", **options)

    def prepare(self) -> None:
        trial = f".{uuid.uuid4().hex}"
        self._put_if(trial, b"", None)
        is_unsafe = self._put_if(trial, b"", None) or self._put_if(trial, b"", '"0"')
        self.delete(trial)
        if is_unsafe:
            raise DestinationError(
                f"{self.location} ignores If-Match or If-None-Match, so two runs at once could lose rows. "
                "Use a store that has conditional writes, as Amazon S3 does."
            )

    def files(self) -> dict[str, float]:
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            )
            return {
                found["Key"].removeprefix(self._prefix): found["LastModified"].timestamp()
                for page in pages
                for found in page.get("Contents", ())
            }

    def put(self, name: str, file: Path) -> None:
        with self._explained():
            self._client.upload_file(str(file), self._bucket, self._prefix + name)

    def get(self, name: str, cache: Path) -> Path:
        if not (file := cache / "fetched" / name).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with self._explained():
                self._client.download_file(self._bucket, self._prefix + name, str(file))
        return file

    def delete(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def manifest(self) -> tuple[bytes, str] | None:
        with self._explained(), suppress(self._client.exceptions.NoSuchKey):
            found = self._client.get_object(Bucket=self._bucket, Key=self._prefix + MANIFEST)
            return found["Body"].read(), found["ETag"]
        return None

    def swap_manifest(self, content: bytes, tag: str | None) -> bool:
        # The client repeats a request whose answer was lost, and then finds its own write in the way.
        return self._put_if(MANIFEST, content, tag) or (self.manifest() or (None,))[0] == content

    def _put_if(self, name: str, content: bytes, tag: str | None) -> bool:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        with self._explained():
            try:
                self._client.put_object(
                    Bucket=self._bucket, Key=self._prefix + name, Body=content, **condition
                )
            except self._client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in _LOST_RACE:
                    return False
                raise
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise DestinationError(
                f"Could not use {self.location}: {str(error).rstrip('.')}. "
                "Check the bucket, the region and the AWS keys."
            ) from None
