"""Any TLS option in a MySQL URL, even a blank one, means that the connection is encrypted or refused."""

from __future__ import annotations

import ssl
from typing import Any

import sqlalchemy as sa

from sql_source.core.config import flag, locate
from sql_source.core.errors import ConfigError, SourceError, unknown

_OPTIONS = (
    *("ssl", "ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_key_password", "ssl_cipher"),
    *("ssl_check_hostname", "ssl_verify_cert", "ssl_verify_identity", "ssl_mode", "ssl_disabled"),
)
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")


def create_engine(url: sa.URL, options: dict[str, Any]) -> sa.Engine:
    given = [key for key in url.query if key.lower().startswith("ssl")]
    tls = {key.lower().replace("-", "_").replace("sslmode", "ssl_mode"): str(url.query[key]) for key in given}
    mode = _mode(tls)
    arguments = options.get("connect_args", {})
    is_required = mode not in ("DISABLED", "PREFERRED")
    is_pymysql = url.get_driver_name() == "pymysql"
    if is_pymysql:
        for key in tls.keys() - set(_OPTIONS):
            raise unknown("TLS option", key, _OPTIONS)
        url = url.difference_update_query(given)
        if is_required:
            arguments = {
                **arguments,
                "ssl": arguments.get("ssl") or _context(tls, mode),
                "ssl_disabled": False,
            }
        elif mode == "DISABLED":
            arguments = {"ssl_disabled": True, **arguments}
    engine = sa.create_engine(url, **{**options, "connect_args": arguments})
    # PyMySQL refuses plain text itself. That is better than asking, since a proxy tells of its own link.
    if not is_pymysql and (is_required or arguments.get("ssl")):
        sa.event.listen(engine, "connect", _refuse_plain_text, insert=True)
    return engine


def _mode(tls: dict[str, str]) -> str:
    def is_on(option: str, default: bool = False) -> bool:
        try:
            return flag(tls.get(option) or default)
        except ValueError:
            raise ConfigError(f"The TLS option {option} must be true or false.") from None

    if mode := tls.get("ssl_mode", "").upper():
        if mode not in _MODES:
            raise unknown("ssl_mode", mode, _MODES)
        return mode
    if is_on("ssl_disabled") or not is_on("ssl", default=True):
        return "DISABLED"
    has_authority = bool(tls.get("ssl_ca") or tls.get("ssl_capath"))
    if is_on("ssl_verify_identity", default=is_on("ssl_check_hostname", default=has_authority)):
        return "VERIFY_IDENTITY"
    if is_on("ssl_verify_cert", default=has_authority):
        return "VERIFY_CA"
    return "REQUIRED" if tls.keys() - {"ssl_disabled"} else "PREFERRED"


def _context(tls: dict[str, str], mode: str) -> ssl.SSLContext:
    def path(option: str) -> str | None:
        if not tls.get(option):
            return None
        if (found := locate(tls[option])).exists():
            return str(found)
        raise ConfigError(f"{option} names {tls[option]}, which does not exist. Give the file's full path.")

    try:
        context = ssl.create_default_context(cafile=path("ssl_ca"), capath=path("ssl_capath"))
        if certificate := path("ssl_cert"):
            context.load_cert_chain(certificate, path("ssl_key"), tls.get("ssl_key_password", ""))
        if tls.get("ssl_cipher"):
            context.set_ciphers(tls["ssl_cipher"])
    except OSError as error:
        raise ConfigError(f"The TLS files cannot be used: {error}. They must be in PEM format.") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL generates fail it
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # ssl_ca may be the server's own certificate
    context.check_hostname = mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_NONE if mode == "REQUIRED" else ssl.CERT_REQUIRED
    return context


def _refuse_plain_text(driver_connection: Any, _record: Any) -> None:
    """Some drivers quietly go on without TLS, so ask the server."""
    cursor = driver_connection.cursor()
    cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
    if not cursor.fetchall()[0][1]:
        driver_connection.close()
        raise SourceError(
            "The URL asks for TLS (SSL), but the connection is not encrypted. "
            "Turn TLS on in the server, or remove the ssl options from the URL."
        )
