"""Database credentials in every form that users give them, as one SQLAlchemy URL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote

from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from sql_source.core.errors import ConfigError, unknown

_FIELDS = ("drivername", "username", "password", "host", "port", "database", "query")
_SECRET_OPTION = re.compile("pass|pwd|secret|token|private|credential|odbc_connect|dsn", re.IGNORECASE)
# The password ends at the first "@" after which the rest reads as a host, so it may hold any character.
_LOGIN = re.compile(r"([\w+]+://[^:/]*):(.*?)(@[\w.%\-\[\]:,]*(?:/[^@?]*)?(?:\?\w+=.*)?)", re.DOTALL)


@dataclass(init=False)
class ConnectionStringCredentials:
    """A database URL whose parts can be read and set. It never prints its password."""

    drivername: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    host: str | None = None
    port: int | None = None
    database: str | None = None
    query: dict[str, Any] | None = field(default=None, repr=False)

    def __init__(self, connection_string: str | Mapping[str, Any] | None = None) -> None:
        if connection_string is not None:
            self.parse_native_representation(connection_string)

    def parse_native_representation(self, connection_string: str | Mapping[str, Any]) -> None:
        url = to_url(connection_string)
        for name in _FIELDS:
            setattr(self, name, getattr(url, name))
        self.query = dict(url.query)

    def to_url(self) -> URL:
        return to_url({name: getattr(self, name) for name in _FIELDS})

    def to_native_representation(self) -> str:
        """The whole URL, password included."""
        return self.to_url().render_as_string(hide_password=False)

    def __str__(self) -> str:
        return show(self.to_url())


def to_url(credentials: object) -> URL:
    match credentials:
        case URL():
            return credentials
        case ConnectionStringCredentials():
            return credentials.to_url()
        case str():
            return _parse(credentials.strip())
        case Mapping():
            return _assemble({key: value for key, value in credentials.items() if value is not None})
    raise ConfigError(
        "Credentials must be a URL, ConnectionStringCredentials, a dict or a SQLAlchemy Engine, "
        f"not {type(credentials).__name__}."
    )


def show(url: URL) -> str:
    """The URL for messages: no password, and no options, since those can hold secrets too."""
    return unquote(url.set(query={}).render_as_string(hide_password=True))


def redact(text: str, url: URL) -> str:
    """A driver's message without the URL's secrets."""
    secrets = [url.password, *(value for key, value in url.query.items() if _SECRET_OPTION.search(key))]
    for secret in map(str, filter(None, secrets)):
        for spelling in (secret, quote(secret, safe=""), quote_plus(secret)):
            # A short password is hidden only as a whole word: blanking it inside others would spell it out.
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
            text = re.sub(edge + re.escape(spelling) + edge, "***", text)
    return text


def _parse(text: str) -> URL:
    password = None
    if login := _LOGIN.fullmatch(text):
        text, password = login[1] + login[3], login[2]
        if "@" not in password:  # with a bare "@" it was not escaped, so its "%" is a real one
            with suppress(UnicodeDecodeError):
                password = unquote(password, errors="strict")
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise ConfigError(
            "The credentials are not a database URL. Write them as "
            "postgresql://user:password@host:5432/database, mysql://user:password@host:3306/database "
            "or sqlite:///file.db."
        )
    # SQLAlchemy drops blank options, but a blank `ssl_ca=` asks for TLS.
    options = parse_qsl(text.partition("?")[2], keep_blank_values=True)
    blank = {key: "" for key, value in options if not value and key.lower().startswith("ssl")}
    return url.set(password=password).update_query_dict(blank)


def _assemble(parts: dict[str, Any]) -> URL:
    query = parts.pop("query", {})
    if not isinstance(query, Mapping):
        raise ConfigError('The query in the credentials must be a table, such as {sslmode = "require"}.')
    if "url" in parts:
        base = to_url(parts.pop("url"))
        parts = {**{name: getattr(base, name) for name in _FIELDS if name != "query"}, **parts}
        query = {**base.query, **query}
    for name in parts.keys() - set(_FIELDS):
        raise unknown("credentials field", name, _FIELDS)
    if not parts.get("drivername"):
        raise ConfigError('The credentials have no drivername. Add one, such as drivername = "postgresql".')
    port = parts.pop("port", None)
    if port and not str(port).isdigit():
        raise ConfigError("The port in the credentials must be a number, such as 5432.")
    return URL.create(
        port=int(port) if port else None,
        query={key: value if isinstance(value, tuple) else str(value) for key, value in query.items()},
        **{name: str(value) for name, value in parts.items() if value is not None},
    )
