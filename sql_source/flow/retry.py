"""A bounded number of further tries, with a growing pause."""

from __future__ import annotations

import time
from dataclasses import dataclass

from sql_source.core.config import Config
from sql_source.flow.hints import SECTION


@dataclass
class Retries:
    allowed: int
    used: int = 0

    @classmethod
    def configured(cls, config: Config) -> Retries:
        return cls(config.value(*SECTION, "retries", kind=int, default=5))

    def wait(self, error: Exception) -> None:
        """Pause before the next try, or raise the error if there are none left."""
        if self.used >= self.allowed:
            raise error
        time.sleep(min(0.2 * 2**self.used, 30))
        self.used += 1

    def reset(self) -> None:
        self.used = 0
