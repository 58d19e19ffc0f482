"""A script's own access to the settings, as in dlt: `secrets["sources.sql_database.credentials"]`."""

from __future__ import annotations

from typing import Any

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError


class Settings:
    value = None  # as an argument, it means "from the settings"

    def get(self, name: str) -> Any:
        """The setting with this dotted name, or None."""
        return Config().get(*name.split("."))

    def __getitem__(self, name: str) -> Any:
        if (found := self.get(name)) is None:
            raise ConfigError(f"{name} is not set. We looked at:\n{Config().places(*name.split('.'))}")
        return found


config = secrets = Settings()
