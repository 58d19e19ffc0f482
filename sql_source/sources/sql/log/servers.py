"""Which kinds of server have a log that can be read."""

from __future__ import annotations

import importlib

from sql_source.core.errors import ConfigError
from sql_source.sources.sql.log.base import ServerLog

# By SQLAlchemy's name for the backend. Each module names its class `LOG`, and is imported on first use.
_MODULES = {"postgresql": "postgres", "mysql": "mysql", "mariadb": "mysql"}


def log_class(backend: str) -> type[ServerLog]:
    if backend not in _MODULES:
        raise ConfigError(
            f'changes="log" needs PostgreSQL, MySQL or MariaDB, and this source is {backend}. '
            'Use changes="scan".'
        )
    found: type[ServerLog] = importlib.import_module(f"{__package__}.{_MODULES[backend]}").LOG
    return found
