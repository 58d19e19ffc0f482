from __future__ import annotations

from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sql_source import ConfigError, ConnectionStringCredentials
from sql_source.core.credentials import redact, show, to_url


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("postgresql://u:p#@ %x@h:5432/d", ("u", "p#@ %x", "h", 5432, "d")),
        ("postgresql://u:100%@h/d", ("u", "100%", "h", None, "d")),
        ("postgresql://u:a%40b@h/d", ("u", "a@b", "h", None, "d")),
        ("postgresql://u:a@b/c@h/d?application_name=x@y", ("u", "a@b/c", "h", None, "d")),
        ("postgresql://u@server:p@[::1]:1/d", ("u@server", "p", "::1", 1, "d")),
        ("postgresql://u:p@/d?host=/run/postgresql", ("u", "p", None, None, "d")),
        ("  mysql://u@h/d\n", ("u", None, "h", None, "d")),
        ("sqlite:///a:b@c.db", (None, None, None, None, "a:b@c.db")),
    ],
)
def test_a_url(text, parts):
    url = to_url(text)
    assert (url.username, url.password, url.host, url.port, url.database) == parts


@given(st.text(min_size=1))
@example("a@b?c=d")
def test_any_password_survives_escaping_and_is_never_shown(password):
    credentials = ConnectionStringCredentials(f"mysql://u:{quote(password, safe='')}@h/d?token=secret")
    assert credentials.password == to_url(credentials.to_native_representation()).password == password
    assert str(credentials) == show(credentials.to_url()) == "mysql://u:***@h/d"
    assert repr(credentials) == repr(ConnectionStringCredentials("mysql://u@h/d"))


def test_parts_can_be_set():
    credentials = ConnectionStringCredentials()
    credentials.drivername, credentials.host, credentials.port = "mysql", "h", 3307
    assert credentials.to_native_representation() == "mysql://h:3307"


def test_a_drivers_message_is_redacted():
    url = to_url("mssql://u:a b/c@h/d?access_token=t0ken&driver=odbc")
    assert redact("a b/c, a%20b%2Fc, a+b%2Fc, t0ken, odbc", url) == "***, ***, ***, ***, odbc"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"host": "h"}, "no drivername"),
        ({"drivername": "mysql", "user": "u"}, "Did you mean 'username'"),
        ({"drivername": "mysql", "port": "x"}, "must be a number"),
        ({"drivername": "mysql", "query": "a=b"}, "must be a table"),
    ],
)
def test_wrong_parts(parts, message):
    with pytest.raises(ConfigError, match=message):
        to_url(parts)
