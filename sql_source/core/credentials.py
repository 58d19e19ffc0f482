"""Database credentials in every form that users give them, as one SQLAlchemy URL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote

from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from sql_source.core.errors import ConfigError, unknown

_FIELDS = ("drivername", "username", "password", "host", "port", "database", "query")
_SECRET_OPTION = re.compile("pass|pwd|secret|token|private|credential|odbc_connect|dsn", re.IGNORECASE)
_FILE_DATABASES = ("sqlite", "duckdb")  # their URLs hold a path, and no login
_LOGIN = re.compile(r"([\w+]+://[^:/]*):(.*@.*)", re.DOTALL)
_MISTYPED_LOGIN = re.compile(r"[\w+]+://[^?]*:.*@", re.DOTALL)  # with a slash too many
# What may follow a password: hosts, a database and options. Only an option's value may hold an "@".
_ADDRESS = re.compile(r"[\w.%\-\[\]:,]*(?P<database>/[^@?]*)?(\?\w+=[^&\n]*(&[^&@=\n]*(=[^&\n]*)?)*)?")
_ENDS_IN_A_PATH_OPTION = re.compile(r"[?&]\w+=[/~.][^&]*$")  # as in ?sslrootcert=/home/ann@corp/ca.pem
_HOST_LIST = re.compile(r"([\w+]+://(?:[^/?]*@)?)([^/?@]*,[^/?@]*)(.*)", re.DOTALL)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::([0-9]+))?")
# A login, or a password option, that a typing mistake has put in the host or the database's name.
_MISPLACED_SECRET = re.compile(r":.*@|(password|passwd|pwd)\s*=", re.IGNORECASE | re.DOTALL)
_NOT_A_URL = (
    "The credentials are not a database URL. Write them as postgresql://user:password@host:5432/database, "
    "mysql://user:password@host:3306/database or sqlite:///file.db."
)


@dataclass(init=False, repr=False)
class ConnectionStringCredentials:
    """A database URL whose parts can be read and set. It never prints its password."""

    drivername: str | None = None
    username: str | None = None
    password: str | None = None
    host: str | None = None
    port: int | None = None
    database: str | None = None
    query: dict[str, Any] | None = None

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

    def __repr__(self) -> str:
        try:
            return f"ConnectionStringCredentials({str(self)!r})"
        except ConfigError:  # its parts are still being set
            return "ConnectionStringCredentials(...)"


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
    if _password_may_overrun(url):
        return f"{url.drivername}://{url.username or ''}:***@***"
    if not url.host and "host" in url.query:
        url = url.set(host=",".join(url.normalized_query["host"]))
    shown = unquote(url.set(query={}).render_as_string(hide_password=True))
    return shown.replace(f"[{url.host}]", url.host) if url.host and "," in url.host else shown


def redact(text: str, url: URL) -> str:
    """A driver's message without the URL's secrets."""
    options = url.normalized_query
    secrets = [url.password, *(v for key in options if _SECRET_OPTION.search(key) for v in options[key])]
    if _password_may_overrun(url):
        parts = [url.host, str(url.port or ""), url.database, *options, *chain(*options.values())]
        secrets += [word for part in parts if part for word in (part, *re.findall(r"[^\W_]+", part))]
    for secret in sorted(map(str, filter(None, secrets)), key=len, reverse=True):
        for encoded in (secret, quote(secret, safe=""), quote_plus(secret), repr(secret)[1:-1]):
            # A short password is hidden only as a whole word: blanking it inside others would reveal it.
            is_short = len(secret) < 6 and secret.isalnum()
            pattern = rf"(?<![^\W_]){re.escape(encoded)}(?![^\W_])" if is_short else re.escape(encoded)
            text = re.sub(pattern, "***", text)
    return text


def encoding_hint(url: URL) -> str:
    """A sentence to add when a login fails, if the URL may have encoded the password wrongly. Else ""."""
    if isinstance(url.password, _Decoded) or "%" in str(url.password):
        return "In a URL, % starts an escape such as %40, so write a % that is part of the password as %25."
    return ""


class _Decoded(str):
    """A password in which we took each %XX for an escape, which its owner may not have meant."""


def _password_may_overrun(url: URL) -> bool:
    """Whether an "@" comes after the password. All that is before it may then be more of the password."""
    later = [url.host, url.database, *chain(*url.normalized_query.values())]
    return url.password is not None and any("@" in part for part in later if part)


def _parse(text: str) -> URL:
    password, hosts = None, None
    if login := _LOGIN.fullmatch(text):
        password, address = _split_password(login[2])
        text = f"{login[1]}@{address.replace('@', '%40')}"
    elif _MISTYPED_LOGIN.match(text) and not text.startswith(_FILE_DATABASES):
        raise ConfigError(_NOT_A_URL)
    if (listed := _HOST_LIST.fullmatch(text)) and ":" in listed[2]:
        text, hosts = listed[1] + listed[3], listed[2]
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None  # raised below, so that the error, which quotes the text, is not even its context
    if url is None or "@" in (url.host or ""):
        raise ConfigError(_NOT_A_URL)
    # SQLAlchemy drops blank options, but a blank `ssl_ca=` asks for TLS.
    options = parse_qsl(text.partition("?")[2], keep_blank_values=True)
    blank = {key: "" for key, value in options if not value and key.lower().startswith("ssl")}
    return _checked(url.set(password=password, host=hosts).update_query_dict(blank))


def _split_password(text: str) -> tuple[str, str]:
    """Cut `password@address` at the "@" that an address follows, so a password may hold any character."""
    cuts = [at for at, letter in enumerate(text) if letter == "@"]
    addresses = {at: found for at in cuts if (found := _ADDRESS.fullmatch(text, at + 1))}
    complete = [at for at, found in addresses.items() if found["database"]]
    if any(not _ENDS_IN_A_PATH_OPTION.search(text[:at]) for at in complete[1:]):
        raise ConfigError(
            "It is unclear where the password in the URL ends. "
            "Write each @ in the password or in an option as %40."
        )
    cut = (complete or list(addresses) or cuts[-1:])[0]
    password, address = text[:cut], text[cut + 1 :]
    if "%" in password and "@" not in password:  # with a bare "@" it was not escaped, so its "%" is real
        with suppress(UnicodeDecodeError):
            password = _Decoded(unquote(password, errors="strict"))
    return password, address


def _checked(url: URL) -> URL:
    """Refuse a URL with a password in a part that messages show. Turn a list of hosts into options."""
    if not re.fullmatch(r"[\w+]+", url.drivername):
        raise ConfigError('The drivername in the credentials must be a name alone, such as "postgresql".')
    if url.get_backend_name() in _FILE_DATABASES:
        return url
    if any(_MISPLACED_SECRET.search(part or "") for part in (url.username, url.host, url.database)):
        raise ConfigError(_NOT_A_URL)
    return _with_host_options(url) if url.host and "," in url.host and ":" in url.host else url


def _with_host_options(url: URL) -> URL:
    """Turn libpq's `a:5432,b:5433` into the `host` options that SQLAlchemy takes."""
    hosts = [found for host in str(url.host).split(",") if (found := _HOST.fullmatch(host.strip()))]
    if len(hosts) <= str(url.host).count(","):
        raise ConfigError(_NOT_A_URL)
    if not url.drivername.startswith("postgres"):
        raise ConfigError("Only a PostgreSQL URL can list several hosts. Name one host, or a proxy for them.")
    options: dict[str, Any] = {"host": [host[0] for host in hosts]}
    if any(host[1] for host in hosts):  # SQLAlchemy would cut an IPv6 address at its first colon
        names, ports = [host[1] or host[2] for host in hosts], [host[3] or "" for host in hosts]
        options = {"host": ",".join(names), "port": ",".join(ports)}
    return url._replace(host=None).update_query_dict(options)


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
    password = parts.pop("password", None)
    url = URL.create(
        password=password if isinstance(password, str | None) else str(password),
        port=int(port) if port else None,
        query={key: value if isinstance(value, tuple) else str(value) for key, value in query.items()},
        **{name: str(value) for name, value in parts.items() if value is not None},
    )
    return _checked(url)
