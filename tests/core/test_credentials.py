from __future__ import annotations

import random
import traceback
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from hypothesis import example, given
from hypothesis import strategies as st

from sql_source import ConfigError, ConnectionStringCredentials, SourceError, sql_database
from sql_source.core.credentials import encoding_hint, redact, show, to_url


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("postgresql://u:p#@ %x@h:5432/d", ("u", "p#@ %x", "h", 5432, "d")),
        ("postgresql://u:100%@h/d", ("u", "100%", "h", None, "d")),
        ("postgresql://u:a%40b@h/d", ("u", "a@b", "h", None, "d")),
        ("postgresql://u:a@b/c@h/d?application_name=x@y", ("u", "a@b/c", "h", None, "d")),
        ("postgresql://u@server:p@[::1]:1/d", ("u@server", "p", "::1", 1, "d")),
        ("postgresql://u:p@/d?host=/run/postgresql", ("u", "p", None, None, "d")),
        ("postgresql://u:Aa1@Bb2?k=Cc3@h/d", ("u", "Aa1@Bb2?k=Cc3", "h", None, "d")),
        ("postgresql://u:p@h/d?sslrootcert=/home/a@b/ca.pem", ("u", "p", "h", None, "d")),
        ("mssql://u:p@h,1433/d", ("u", "p", "h,1433", None, "d")),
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
    assert repr(credentials) == "ConnectionStringCredentials('mysql://u:***@h/d')"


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


@pytest.mark.parametrize(
    ("credentials", "hosts", "ports"),
    [
        ("postgresql://u:p@h1:5432,h2:5433/d", "h1,h2", "5432,5433"),
        ("postgresql://u:p,@q@h1,h2:5433/d?target_session_attrs=any", "h1,h2", ",5433"),
        ("postgresql://[::1]:5432,h2:5433/d", "::1,h2", "5432,5433"),
        ({"drivername": "postgresql", "host": "h1:5432, h2:5433", "database": "d"}, "h1,h2", "5432,5433"),
    ],
)
def test_several_hosts_reach_the_driver(credentials, hosts, ports):
    url = ConnectionStringCredentials(credentials).to_url().set(drivername="postgresql+psycopg2")
    _, given = url.get_dialect()().create_connect_args(url)
    assert (given["host"], given["port"], given["dbname"]) == (hosts, ports, "d")


def test_several_hosts_are_shown_and_are_only_for_postgres():
    assert show(to_url("postgresql://u:p@h1:1,h2:2/d")) == "postgresql://u:***@h1:1,h2:2/d"
    with pytest.raises(ConfigError, match="Name one host"):
        to_url("mysql://u:p@h1:1,h2:2/d")


def test_a_url_with_two_readings_is_refused():
    with pytest.raises(ConfigError, match="as %40"):
        to_url("postgresql://u:a@b/c?k=v@h/d")


SPELLINGS = [
    "postgresql://u:{}@host/db",
    "postgresql://u:{}@host",
    "postgresql://u:{}@host:5432/db?sslmode=require&application_name=a@b",
    "postgresql://u:{}@h1:1,h2:2/db",
    "postgresql://u:{}@/db?host=/run",
    "postgresql://u:{}@ho st/db",
    "postgresql://u:{}@host:port/db",
    "postgresql://u:{}@host/db?flag",
    "postgresql:///u:{}@host/db",
    "postgresql:/u:{}@host/db",
    "postgresql//u:{}@host/db",
    "postgresql://corp/u:{}@host/db",
    "jdbc:postgresql://u:{}@host/db",
    "u:{}@host/db",
    "host=h password={}",
]


def shown(credentials):
    """All that a message could hold, with a driver that quotes every part that it is given."""
    try:
        url = to_url(credentials)
    except ConfigError as error:
        return "".join(traceback.format_exception(error))
    quoted = " ".join(map(str, [*url[1:6], *url.query, *url.query.values()]))
    return f"{show(url)} {redact(quoted, url)} {ConnectionStringCredentials(url)!r}"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_part_of_an_odd_password_is_shown(spelling):
    chance = random.Random(1)
    marks = [*"@@@//??==&:,#% []\\'\n", "?k=", "&k=", "?k=/", "%40", ":1/", "://"]
    for _ in range(300):
        words = (chance.choice(marks) + chance.choice(["Zq7", "Zq7Zq7Zq7", ""]) for _ in range(6))
        text = spelling.format("Zq7" + "".join(words))
        assert "Zq7" not in shown(text), text
        assert "Zq7" not in shown({"drivername": text}), text


@pytest.mark.parametrize(
    "credentials",
    [
        sa.make_url("postgresql://u:a@Zq7@host/db"),
        sa.make_url("postgresql://u:a@b/Zq7@host/db"),
        {"drivername": "postgresql", "host": "u:Zq7@host"},
        {"drivername": "postgresql", "database": "postgresql://u:Zq7@host/db"},
        "postgresql://u@host/db&password=Zq7",
        "mssql://host/db;UID=u;PWD=Zq7",
    ],
)
def test_a_password_in_the_wrong_part_is_not_shown(credentials):
    assert "Zq7" not in shown(credentials)


def test_a_percent_sign_in_a_password_gives_a_hint():
    for password in ("a%41b", "100%"):
        assert "%25" in encoding_hint(ConnectionStringCredentials(f"mysql://u:{password}@h/d").to_url())
    assert encoding_hint(to_url("mysql://u:plain@h/d")) == ""


def test_a_failed_login_gives_the_hint(postgres):
    url = sa.make_url(postgres.url)
    with pytest.raises(SourceError, match=r"user name and password\. .* as %25") as caught:
        sql_database(f"postgresql://{url.username}:Zq7%41@{url.host}:{url.port}/{url.database}")
    assert "Zq7" not in str(caught.value)
