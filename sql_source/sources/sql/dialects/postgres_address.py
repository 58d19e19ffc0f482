"""Which database a PostgreSQL URL leads to. As in libpq, a service file and the environment fill its gaps.

https://www.postgresql.org/docs/current/libpq-pgservice.html
"""

from __future__ import annotations

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from sql_source.sources.sql.dialects.base import host_name

_VARIABLES = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "options": "PGOPTIONS",
    "service": "PGSERVICE",
}
_SEARCH_PATH = re.compile(r"search[_-]path=((?:\\.|\S)+)", re.IGNORECASE)


def address(url: sa.URL) -> str:
    """Several hosts are listed in sorted order, since they serve one database."""
    found = _parameters(url)
    hosts = (found.get("hostaddr") or found.get("host", "")).split(",")
    ports = found.get("port", "").split(",")
    ports *= len(hosts) if len(ports) == 1 else 1
    servers = ",".join(sorted(set(map(_server, hosts, ports))))
    extras = [f"search_path={path}" for path in _SEARCH_PATH.findall(found.get("options", ""))[-1:]]
    extras += [f"service={found['service']}"] if "service" in found else []
    database = found.get("dbname") or found.get("user", "")
    return f"{servers}/{database}{'?' if extras else ''}{'&'.join(extras)}"


def _parameters(url: sa.URL) -> dict[str, str]:
    """The connection's parameters. `service` remains only if no file that we can find defines it."""
    parts = {"host": url.host, "port": url.port, "dbname": url.database, "user": url.username}
    options = {name: ",".join(values) for name, values in url.normalized_query.items()}
    options.setdefault("dbname", options.get("database", ""))
    options.setdefault("host", options.get("unix_sock", ""))
    given = {name: str(value) for name, value in (*parts.items(), *options.items()) if value}
    if url.drivername.endswith("pg8000"):  # it does not use libpq
        return given
    found = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    service = _service((found | given).get("service", ""))
    found |= service | given
    return {name: value for name, value in found.items() if not (service and name == "service")}


def _service(name: str) -> dict[str, str]:
    own = os.environ.get("PGSERVICEFILE") or "~/.pg_service.conf"
    shared = Path(os.environ.get("PGSYSCONFDIR", "/etc/postgresql-common"), "pg_service.conf")
    for file in (Path(own), shared) if name else ():
        services = configparser.ConfigParser(interpolation=None, strict=False)
        with suppress(configparser.Error, UnicodeError, RuntimeError):  # libpq reports a broken file
            services.read(file.expanduser(), "utf-8")
        if services.has_section(name):
            return dict(services[name])
    return {}


def _server(host: str, port: str) -> str:
    if with_port := re.fullmatch(r"([^:/]*):(\d+)", host):  # SQLAlchemy's ?host=a:5432&host=b:5433
        host, port = with_port.groups()
    return f"{host_name(host)}:{port or 5432}"
