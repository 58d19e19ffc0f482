"""Do a table's load, or a commit, again after a failure that another attempt may get past."""

from __future__ import annotations

from collections.abc import Callable

import duckdb

from sql_source.core.errors import DestinationError, SourceError
from sql_source.pipelines.context import RunContext
from sql_source.sources.source import ReadAgain
from sql_source.sources.sql.retry import Retries


def retrying(run: RunContext, attempt: Callable[[], None]) -> None:
    retries: Retries | None = None
    while True:
        try:
            return attempt()
        except ReadAgain:
            continue
        except SourceError as error:
            retries = retries or Retries.configured(run.config)
            retries.wait(error)
        except (duckdb.Error, OSError) as error:
            if not run.store.memory.mends(error):
                raise _explained(run, error) from None


def _explained(run: RunContext, error: Exception) -> DestinationError:
    # After a checkpoint has failed, DuckDB refuses all work, and quotes the cause at the end.
    reason = str(error).rpartition("Original error: ")[2].splitlines()[0].strip('"').rstrip(".")
    doing = "work in" if run.options.dry_run else "write to"
    is_full = "space" in reason or "too large" in reason
    remedy = " Free some disk space, and run again." if is_full else ""
    return DestinationError(f"Could not {doing} {run.store.location}: {reason}.{remedy}")
