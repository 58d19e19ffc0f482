"""Retry a bounded number of times, with exponential backoff."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from sql_source.core.config import Config
from sql_source.core.errors import SourceError
from sql_source.core.info import count
from sql_source.sources.hints import SECTION
from sql_source.sources.sql.database import Interrupted, Unreachable

log = logging.getLogger("sql_source")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30  # seconds


@dataclass
class Retries:
    allowed: int
    used: int = 0

    @classmethod
    def configured(cls, config: Config) -> Retries:
        return cls(config.value(*SECTION, "retries", kind=int, default=5))

    def wait(self, error: SourceError) -> None:
        """Pause before the next try. Raises if another try cannot help, or if none is left."""
        # A server that has just dropped us may be restarting. One that never answered is likely misnamed.
        if not (isinstance(error, Interrupted) or (isinstance(error, Unreachable) and self.used)):
            raise error
        if self.used >= self.allowed:
            raise SourceError(
                f"{error} Gave up after {count(self.used + 1, 'attempt')}. "
                f"To allow more, set {'.'.join(SECTION)}.retries."
            ) from None
        log.warning("%s Trying again (%d of %d).", error, self.used + 1, self.allowed)
        time.sleep(min(_FIRST_PAUSE * 2**self.used, _LONGEST_PAUSE))
        self.used += 1
