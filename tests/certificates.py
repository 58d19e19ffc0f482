"""A certificate authority for one test server, with a certificate each for the server and a client."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Certificates:
    ca: Path
    server_cert: Path
    server_key: Path
    client_cert: Path
    client_key: Path


def make_certificates(folder: Path) -> Certificates:
    """The server's certificate is valid for 127.0.0.1 only, so `localhost` serves as a wrong host name."""
    ca, ca_key = _issue(folder, "ca", "-addext", "keyUsage=keyCertSign")
    signed = ("-CA", str(ca), "-CAkey", str(ca_key), "-addext", "basicConstraints=CA:FALSE")
    server = _issue(folder, "server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    return Certificates(ca, *server, *_issue(folder, "client", *signed))


def _issue(folder: Path, name: str, *options: str) -> tuple[Path, Path]:
    certificate, key = folder / f"{name}-cert.pem", folder / f"{name}-key.pem"
    request = (
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-subj",
        f"/CN={name}",
    )
    subprocess.run([*request, "-out", certificate, "-keyout", key, *options], check=True, capture_output=True)
    key.chmod(0o644)  # the server may run as another user
    return certificate, key
