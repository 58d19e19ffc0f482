"""Where a dataset's files are kept: a folder on disk, or a prefix on S3."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from sql_source.core import naming, s3
from sql_source.core.atomic import replacing, write_atomically
from sql_source.core.errors import ConfigError, DestinationError, require
from sql_source.core.file_lock import locked
from sql_source.destinations import local_paths

_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_REQUESTS_AT_ONCE = 10  # as many connections as boto3 keeps
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")

T = TypeVar("T")


def in_parallel(request: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """Make a request for each name, side by side, since a bucket may be far away."""
    if len(names := list(names)) < 2:
        return list(map(request, names))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "sql-source bucket") as pool:
        return list(pool.map(request, names))


class Bucket(Protocol):
    """Names are paths from the dataset's folder."""

    location: str

    def probe(self) -> None:
        """Check that the location is writable and can refuse a concurrent commit. It leaves nothing there."""

    def files(self, folder: str = "") -> dict[str, float]:
        """The name of each file at any depth, and when it was written. A `folder` ends with a slash."""

    def put(self, name: str, file: Path) -> None:
        """Store a copy of the file durably."""

    def create(self, name: str, content: bytes) -> bool:
        """Write a file atomically and durably, unless it exists. Returns whether it was written."""

    def sync(self, name: str) -> None:
        """Make durable a file that `deltalake` has written."""

    def get(self, name: str, cache: Path) -> Path:
        """A local path to the file. It may be downloaded to `cache`, which is deleted after the run."""

    def delete(self, name: str) -> None: ...

    def read(self, name: str) -> tuple[bytes, str] | None:
        """A file's content, and a tag that changes whenever the content does."""

    def swap(self, name: str, content: bytes, tag: str | None) -> str | None:
        """Compare and swap: replace the file atomically if it still has this tag, and return its new one."""

    def uri(self, name: str) -> str:
        """The address of a folder, for `deltalake`."""

    def storage_options(self) -> dict[str, str]:
        """What else `deltalake` needs to get there."""


class Disk:
    def __init__(self, root: Path, dataset: str) -> None:
        self._folder, self.location = root / naming.file_name(dataset), str(root)

    def probe(self) -> None:
        local_paths.require_writable_folder(self._folder)

    def files(self, folder: str = "") -> dict[str, float]:
        found = {}
        for parent, _, names in os.walk(self._folder / folder, onerror=_raise_unless_gone, followlinks=True):
            for name in names:
                with suppress(FileNotFoundError):  # another run has just tidied up
                    file = Path(parent, name)
                    found[file.relative_to(self._folder).as_posix()] = file.stat().st_mtime
        return found

    def put(self, name: str, file: Path) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, self._folder / name)
        self.sync(name)

    def create(self, name: str, content: bytes) -> bool:
        file = self._folder / name
        write_atomically(draft := file.with_name(f".{uuid.uuid4().hex}.tmp"), content, sync=True)
        try:
            os.link(draft, file)  # unlike a rename, this overwrites nothing
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True

    def sync(self, name: str) -> None:
        with (self._folder / name).open("rb+") as file:
            os.fsync(file.fileno())

    def get(self, name: str, cache: Path) -> Path:
        return self._folder / name

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def read(self, name: str) -> tuple[bytes, str] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            content = (self._folder / name).read_bytes()
            return content, hashlib.sha256(content).hexdigest()
        return None

    def swap(self, name: str, content: bytes, tag: str | None) -> str | None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder / ".lock", 60):
            if (self.read(name) or (None, None))[1] != tag:
                return None
            write_atomically(self._folder / name, content, sync=True)
            return hashlib.sha256(content).hexdigest()

    def uri(self, name: str) -> str:
        return (self._folder / name).absolute().as_uri()

    def storage_options(self) -> dict[str, str]:
        return {}


def _raise_unless_gone(error: OSError) -> None:
    """A folder that cannot be listed must not look like a table that was deleted."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise DestinationError(f"Could not list {error.filename}: {error.strerror}. Check who may read it.")


class S3:
    def __init__(self, url: str, dataset: str, credentials: Mapping[str, Any] | None) -> None:
        self.location, self._options = url.rstrip("/"), credentials or {}
        self._bucket, _, self._prefix = f"{self.location[5:]}/{naming.file_name(dataset)}/".partition("/")
        if {"", ".", ".."} & set(self._prefix.split("/")[:-1]):
            raise ConfigError(
                f"Delta readers cannot address {url}. Use a prefix with no //, /./ or /../ in it."
            )
        require("boto3", "boto3", "A destination on S3")  # before `_explained` imports its errors
        with self._explained():
            self._session = s3.session(self._options)
            self._client = self._session.client("s3", endpoint_url=self._options.get("endpoint_url"))
        self._region: str = self._client.meta.region_name.replace("aws-global", "us-east-1")

    def probe(self) -> None:
        trial = f".{uuid.uuid4().hex}"
        self._put_if(trial, b"", None)
        is_unsafe = self._put_if(trial, b"", None) or self._put_if(trial, b"", '"0"')
        self.delete(trial)
        if is_unsafe:
            raise DestinationError(
                f"{self.location} ignores If-Match or If-None-Match, so two runs at once could lose rows. "
                "Use a store that has conditional writes, as Amazon S3 does."
            )

    def files(self, folder: str = "") -> dict[str, float]:
        with self._explained():
            paginator = self._client.get_paginator("list_objects_v2")
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + folder))
        # boto3 follows a bucket to its region, and `deltalake` must be told.
        self._region = pages[0]["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", self._region)
        return {
            found["Key"].removeprefix(self._prefix): found["LastModified"].timestamp()
            for page in pages
            for found in page.get("Contents", ())
        }

    def put(self, name: str, file: Path) -> None:
        from boto3.s3.transfer import TransferConfig

        in_one_request = TransferConfig(multipart_threshold=2**28, multipart_chunksize=2**26)
        with self._explained():
            self._client.upload_file(str(file), self._bucket, self._prefix + name, Config=in_one_request)

    def create(self, name: str, content: bytes) -> bool:
        return bool(self.swap(name, content, None))

    def sync(self, name: str) -> None:
        """S3 answers a write only once it is durable."""

    def get(self, name: str, cache: Path) -> Path:
        if not (file := cache / name).exists():
            with self._explained(), replacing(file) as draft, draft.open("wb") as copy:
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"]
                shutil.copyfileobj(body, copy, 2**20)
        return file

    def delete(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def read(self, name: str) -> tuple[bytes, str] | None:
        with self._explained(), suppress(self._client.exceptions.NoSuchKey):
            found = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
            return found["Body"].read(), found["ETag"]
        return None

    def swap(self, name: str, content: bytes, tag: str | None) -> str | None:
        if new_tag := self._put_if(name, content, tag):
            return new_tag
        # The client repeats a request whose answer was lost, and then finds its own write in the way.
        found = self.read(name)
        return found[1] if found and found[0] == content else None

    def uri(self, name: str) -> str:
        return f"s3://{self._bucket}/{quote(self._prefix + name)}"

    def storage_options(self) -> dict[str, str]:
        """The keys and the endpoint that boto3 has found, so that both clients reach the same bucket."""
        with self._explained():
            keys = self._session.get_credentials().get_frozen_credentials()
        options = {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}
        if keys.token or "AWS_SESSION_TOKEN" in os.environ:  # `deltalake` would send that one with any keys
            options["aws_session_token"] = keys.token or ""
        if not _AMAZON.fullmatch(endpoint := self._client.meta.endpoint_url):
            options |= {"aws_endpoint_url": endpoint, "aws_allow_http": "true"}
        return options | {"aws_region": self._region}

    def _put_if(self, name: str, content: bytes, tag: str | None) -> str | None:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        with self._explained():
            try:
                key = self._prefix + name
                return str(
                    self._client.put_object(Bucket=self._bucket, Key=key, Body=content, **condition)["ETag"]
                )
            except self._client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in _LOST_RACE:
                    return None
                raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            reason = s3.redacted(error, self._options)
            raise DestinationError(
                f"Could not use {self.location}: {reason}. Check the bucket, the region and the AWS keys."
            ) from None
