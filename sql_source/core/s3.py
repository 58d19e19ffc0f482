"""Connect to S3, from one set of options with boto3's names.

Reading files and exchanging workers' parts use pyarrow's file system, which needs no extra. A destination
uses boto3, from the `s3` extra, because it commits with conditional writes and pyarrow has none.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sql_source.core.errors import ConfigError, unknown

if TYPE_CHECKING:
    from pyarrow import fs

# Each option, and pyarrow's name for it.
_OPTIONS = {
    "aws_access_key_id": "access_key",
    "aws_secret_access_key": "secret_key",
    "aws_session_token": "session_token",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}


def filesystem(options: Mapping[str, Any]) -> fs.FileSystem:
    from pyarrow import fs

    _check(options)
    env = os.environ.get
    settings = {
        "endpoint_url": env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL"),
        # With no region, the AWS library would ask the network for one.
        "region_name": env("AWS_REGION") or env("AWS_DEFAULT_REGION") or "us-east-1",
        **options,
    }
    return fs.S3FileSystem(**{_OPTIONS[name]: value for name, value in settings.items()})


def session(options: Mapping[str, Any]) -> Any:
    """A boto3 session. Give `endpoint_url` to its client."""
    import boto3

    _check(options)
    return boto3.Session(**{name: value for name, value in options.items() if name != "endpoint_url"})


def redacted(error: Exception, options: Mapping[str, Any]) -> str:
    """An error's text, without the secret keys or a password in the endpoint's URL."""
    text = re.sub(r"(://[^/:\s]*):\S*@", r"\1:***@", str(error).rstrip("."))
    for name in ("aws_secret_access_key", "aws_session_token"):
        text = text.replace(str(options[name]), "***") if options.get(name) else text
    return text


def _check(options: object) -> None:
    if not isinstance(options, Mapping):
        raise ConfigError(f"Credentials for S3 are a table, with any of: {', '.join(_OPTIONS)}.")
    for name in options.keys() - _OPTIONS.keys():
        raise unknown("S3 option", name, _OPTIONS)
