"""Have a piece read, mapped, row-checked and written as parts: by an Executor's workers, or else here."""

from __future__ import annotations

import functools
import pickle
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from sql_source.core.errors import ConfigError, DestinationError, SourceError, SqlSourceError
from sql_source.extract.files import Folder
from sql_source.extract.pieces import Boundary, Cutter
from sql_source.extract.sizing import TooNarrow
from sql_source.flow.feeds import parts
from sql_source.flow.feeds.screening import EarlyScreen, Screened
from sql_source.flow.feeds.sql_read import SqlRead
from sql_source.flow.hints import SECTION

_SHARED_FOLDER = f"{'.'.join(SECTION)}.shared_folder"


class Part(NamedTuple):
    name: str
    screened: Screened | None


@dataclass(frozen=True, repr=False)  # it holds the password, and a cluster logs a failed task's arguments
class Job:
    """All that a worker needs, but for the boundaries of its piece."""

    read: SqlRead
    cutter: Cutter
    snapshot: str | None
    screen: EarlyScreen | None
    folder: Folder  # where workers leave their parts

    def run(self, after: Boundary, last: Boundary) -> list[Part]:
        written = []
        with ExitStack() as cleanup:
            chunks = cleanup.enter_context(
                closing(self.read.chunks(self.cutter.piece(after, last), self.snapshot))
            )
            screen = self.screen.start(cleanup) if self.screen else lambda chunk: None
            for chunk in chunks:
                try:
                    name = parts.write(self.folder.path, chunk, self.folder.filesystem)
                except OSError as error:
                    raise DestinationError(
                        f"Could not write to {self.folder.address}: {str(error).rstrip('.')}. Check that it "
                        f"has room and that every worker may write there, or set {_SHARED_FOLDER}."
                    ) from None
                written.append(Part(name, screen(chunk)))
        return written


@dataclass(frozen=True)
class _Shipped:
    """A job for another process. cloudpickle lets it hold lambdas and closures, whatever the executor."""

    pickled: bytes = field(repr=False)

    @classmethod
    def of(cls, job: Job) -> _Shipped:
        import cloudpickle

        try:
            return cls(cloudpickle.dumps(job))
        except (pickle.PicklingError, TypeError) as error:
            raise ConfigError(
                f"A map, filter or engine option cannot be sent to another process: {error}. "
                "Create that object inside the function, or use a ThreadPoolExecutor."
            ) from None

    def run(self, after: Boundary, last: Boundary) -> list[Part]:
        try:
            job: Job = pickle.loads(self.pickled)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"A worker cannot load a map or filter: {error}. Install the same packages there as here."
            ) from None
        with closing(job.read.reader.database):  # an idle connection would count against max_connections
            return job.run(after, last)


def read_piece(job: Job | _Shipped, piece_id: str, after: Boundary, last: Boundary) -> list[Part] | Exception:
    """A worker's task. An error that we expect is returned, since a cluster would log it as a crash.

    The id makes each call distinct, or Dask would answer a second try with the result of the first.
    """
    try:
        return job.run(after, last)
    except (SqlSourceError, TooNarrow) as error:
        return error


class Workers:
    def __init__(self, job: Job, executor: Executor | None) -> None:
        self._folder, self._executor = job.folder, executor
        is_here = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._job = job if is_here else _Shipped.of(job)
        self._has_begun = False

    def start(self, after: Boundary, last: Boundary) -> Callable[[], list[Part]]:
        """Begin on a piece. Calling the result waits for its parts."""
        if not self._executor:
            return functools.partial(self._job.run, after, last)
        try:
            future = self._executor.submit(read_piece, self._job, uuid.uuid4().hex, after, last)
        except RuntimeError as error:
            if self._has_begun and isinstance(error, BrokenExecutor):  # before we waited for that worker
                raise _stopped(error) from None
            raise ConfigError(f"The executor takes no work: {error}. Pass one that is running.") from None
        self._has_begun = True
        return functools.partial(_outcome, future)

    def fetch(self, part: Part, target: Path) -> None:
        """Move a part to this machine."""
        source, filesystem = f"{self._folder.path}/{part.name}", self._folder.filesystem
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if Path(source).is_relative_to(target.parent):
                Path(source).replace(target)
            else:
                fs.copy_files(source, str(target), filesystem, fs.LocalFileSystem())
                filesystem.delete_file(source)
        except FileNotFoundError:
            raise ConfigError(
                f"A worker's part is not in {self._folder.address}. If workers run on other machines, "
                f"set {_SHARED_FOLDER} to a folder that they all mount, or to s3://bucket/prefix."
            ) from None

    def close(self) -> None:
        """Remove the parts that nobody fetched, such as a dead worker's."""
        with suppress(OSError):
            self._folder.filesystem.delete_dir(self._folder.path)


def _outcome(future: Future[list[Part] | Exception]) -> list[Part]:
    try:
        outcome = future.result()
    except Exception as error:
        raise _stopped(error) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _stopped(error: Exception) -> SourceError:
    """The error's text is not ours, and may quote a row or a password."""
    name = type(error).__name__
    return SourceError(f"A worker stopped with {name}. Look in the executor's log, and run again.")
