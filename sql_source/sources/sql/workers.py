"""Read, map and row-check a piece and write it as parts, on an Executor's workers or in this thread."""

from __future__ import annotations

import functools
import itertools
import pickle
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from pyarrow import fs

from sql_source.checks import ChunkEvaluator
from sql_source.core.chunk import Evaluation
from sql_source.core.errors import ConfigError, DestinationError, SourceError, SqlSourceError
from sql_source.sources import parts
from sql_source.sources.files import Folder
from sql_source.sources.hints import SECTION
from sql_source.sources.source import WorkerChecks
from sql_source.sources.sql.partitioners import Boundary, Partitioner
from sql_source.sources.sql.sql_read import SqlRead
from sql_source.sources.values.type_inference import TooNarrow

_SHARED_FOLDER = f"{'.'.join(SECTION)}.shared_folder"


class Part(NamedTuple):
    name: str
    evaluation: Evaluation | None


@dataclass(frozen=True, repr=False)  # it holds the password, and a cluster logs a failed task's arguments
class PieceJob:
    """Everything that a worker needs, except the boundaries of its piece."""

    read: SqlRead
    partitioner: Partitioner
    snapshot: str | None
    checks: WorkerChecks | None
    folder: Folder  # where workers leave their parts

    def run(self, after: Boundary, last: Boundary, session: sa.Connection | None = None) -> list[Part]:
        """Read in a session that has the snapshot already, or else in a new one."""
        written, piece = [], self.partitioner.piece(after, last)
        chunks = self.read.chunks_on(session, piece) if session else self.read.chunks(piece, self.snapshot)
        with closing(chunks), ExitStack() as cleanup:
            evaluator = self.checks and cleanup.enter_context(closing(ChunkEvaluator(self.checks.suite)))
            for chunk in chunks:
                try:
                    name = parts.write(self.folder.path, chunk, self.folder.filesystem)
                except OSError as error:
                    raise DestinationError(
                        f"Could not write to {self.folder.address}: {str(error).rstrip('.')}. Check that it "
                        f"has room and that every worker may write there, or set {_SHARED_FOLDER}."
                    ) from None
                found = (
                    evaluator.evaluate(self.checks.names.renamed(chunk))
                    if evaluator and self.checks
                    else None
                )
                written.append(Part(name, found))
        return written


@dataclass(frozen=True)
class _PickledJob:
    """A job for another process. cloudpickle lets it hold lambdas and closures, whatever the executor."""

    pickled: bytes = field(repr=False)

    @classmethod
    def of(cls, job: PieceJob) -> _PickledJob:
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
            job: PieceJob = pickle.loads(self.pickled)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"A worker cannot load a map or filter: {error}. Install the same packages there as here."
            ) from None
        with closing(job.read.reader.database):  # an idle connection would count against max_connections
            return job.run(after, last)


def read_piece(
    job: PieceJob | _PickledJob, piece_id: str, after: Boundary, last: Boundary
) -> list[Part] | Exception:
    """A worker's task. An error that we expect is returned, since a cluster would log it as a crash.

    The id makes each call distinct, or Dask would answer a second try with the result of the first.
    """
    try:
        return job.run(after, last)
    except (SqlSourceError, TooNarrow) as error:
        return error


class Workers:
    def __init__(self, job: PieceJob, executor: Executor | None) -> None:
        self._folder, self._executor = job.folder, executor
        is_here = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._job = job if is_here else _PickledJob.of(job)
        self._has_begun = False

    def start(self, after: Boundary, last: Boundary) -> Callable[[], list[Part]]:
        """Start a piece, and return a function that waits for its parts."""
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


class OwnThreads(Workers):
    """Read on several connections over a slow link. The one that holds the snapshot takes its turn too."""

    def __init__(self, job: PieceJob, holder: sa.Connection, connections: int) -> None:
        self._threads = ThreadPoolExecutor(connections - 1, "sql-source piece")
        super().__init__(job, self._threads)
        self._read_here = functools.partial(job.run, session=holder)
        self._is_holders_turn = itertools.cycle([False] * (connections - 1) + [True])

    def start(self, after: Boundary, last: Boundary) -> Callable[[], list[Part]]:
        """The holder's piece is read at once, beside the others. An error in it ends the snapshot."""
        if not next(self._is_holders_turn):
            return super().start(after, last)
        written = self._read_here(after, last)
        return lambda: written

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        super().close()


def _outcome(future: Future[list[Part] | Exception]) -> list[Part]:
    try:
        outcome = future.result()
    except Exception as error:
        raise _stopped(error) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _stopped(error: Exception) -> SourceError:
    """Report a worker's crash by the error's class alone, since its text may quote a row or a password."""
    name = type(error).__name__
    return SourceError(f"A worker stopped with {name}. Look in the executor's log, and run again.")
