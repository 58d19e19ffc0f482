"""Tell a table that is no longer loaded from one that waits for its turn.

Nothing says which tables a pipeline should have: scripts share its name, and have schedules of their own.
So there are two signs. A script that always loaded the table has been edited, and has ended without it.
Or the pipeline goes on, while the table waits far longer than it ever has.
"""

from __future__ import annotations

import datetime as dt
import functools
import itertools
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sql_source.core.condition import Condition, Routine, ScriptId
from sql_source.core.config import Config, running_script

_WEEK = dt.timedelta(days=7)
_GAPS = 3  # of its longest, for which a table may wait
_OUTPUT_FLAGS = ("--strict", "--json", "--debug")  # of `scheduled`


def this_script(config: Config) -> ScriptId | None:
    """None in a notebook, a command or an orchestrator's task."""
    if not (path := running_script()):
        return None
    # Other arguments may choose other tables.
    given = itertools.takewhile("--refresh".__ne__, sys.argv[1:])
    call = [config.portable(path), *(word for word in given if word not in _OUTPUT_FLAGS)]
    return ScriptId(_checksum([ascii(call).encode()]), _edition(path, config.config_file))


def after_load(last: Condition, script: ScriptId | None, now: dt.datetime) -> Routine:
    routine = last.routine
    if not (routine and last.loaded_at):
        return Routine(now, script=script)
    is_handed_over = script and routine.script and routine.script.call != script.call
    return replace(
        routine,
        longest_gap=max(routine.longest_gap, now - last.loaded_at),
        script=script,
        shared_at=last.loaded_at if is_handed_over else routine.shared_at,
    )


def is_shared(routine: Routine, now: dt.datetime) -> bool:
    """Whether another script has loaded the table lately, and may go on to."""
    return bool(routine.shared_at and now - routine.shared_at < _WEEK)


def overdue_at(condition: Condition, tried_at: dt.datetime | None) -> dt.datetime | None:
    """When the table will have waited too long. It takes a week of loads to know its schedule."""
    routine, loaded_at = condition.routine, condition.loaded_at
    if not (routine and loaded_at) or loaded_at - routine.since < _WEEK:
        return None
    return max(loaded_at, tried_at or loaded_at) + max(_GAPS * routine.longest_gap, _WEEK)


@functools.cache
def _edition(script: Path, settings: Path) -> str:
    """A checksum of what may name its tables: the script, its modules beside it, and the settings."""
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    beside = [name for name in imported if isinstance(name, str) and name.startswith(str(script.parent))]
    contents = []
    for file in sorted({script, settings, *(Path(name) for name in beside if "-packages" not in name)}):
        with suppress(OSError):
            contents.append(file.read_bytes())
    return _checksum(contents)


def _checksum(parts: Iterable[bytes]) -> str:
    return f"{zlib.crc32(b''.join(parts)):08x}"
