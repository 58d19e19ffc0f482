from __future__ import annotations

import json
import os
import pty
import select
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from sql_source.cli import main
from sql_source.demo import shop as make_shop
from tests.databases import Database


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and insist on its exit code."""

    def run(*argv, code=0):
        capsys.readouterr()
        try:
            found = main(list(map(str, argv)))
        except SystemExit as ended:
            found = ended.code
        ran = Ran(found, *capsys.readouterr())
        assert ran.code == code, ran.err + ran.out
        return ran

    return run


@pytest.fixture
def python():
    """Run a script or `-m` in a process of its own."""

    def run(*argv, code=0, cwd=None):
        done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, cwd=cwd, timeout=120)
        assert done.returncode == code, done.stderr + done.stdout
        return Ran(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def shop():
    return Database("sqlite", make_shop("shop.db"))


@pytest.fixture
def suite():
    """A file with one check, which three of the shop's customers fail."""
    check = {"type": "expect_column_values_to_match_regex", "kwargs": {"column": "email", "regex": "@"}}
    Path("emails.json").write_text(json.dumps({"expectations": [check]}))
    return Path("emails.json")


@pytest.fixture
def on_terminal():
    """Run a command on a real terminal, and answer each prompt. Returns all that the terminal showed."""

    def run(argv, dialogue, code=0):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "sql_source", *argv]
        shown, waiting, seen = b"", list(dialogue), 0
        # A session of its own, or a password would be asked for on the developer's terminal.
        with subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
        ) as child:
            os.close(theirs)
            try:
                while select.select([ours], [], [], 60)[0] and (more := _read(ours)):
                    shown += more
                    if waiting and waiting[0][0].encode() in shown[seen:] and shown.endswith(b": "):
                        os.write(ours, f"{waiting.pop(0)[1]}\n".encode())
                        seen = len(shown)
                assert (child.wait(10), waiting) == (code, []), shown.decode()
            finally:
                child.kill()
                os.close(ours)
        return shown.decode()

    return run


def _read(terminal):
    try:
        return os.read(terminal, 4096)
    except OSError:  # Linux's way to say that the other side has closed
        return b""
