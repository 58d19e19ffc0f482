from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source.cli import arguments, scheduled
from sql_source.core.config import Config
from sql_source.report import archive
from tests.servers import PASSWORD, free_port

DOCS = Path(__file__).parents[2] / "docs" / "cli.md"


def parsers(parser):
    yield parser
    for inner in parser.commands.choices.values() if hasattr(parser, "commands") else ():
        yield from parsers(inner)


@pytest.mark.parametrize("parser", list(parsers(arguments.command_line()))[1:], ids=lambda each: each.prog)
def test_every_command_and_flag_is_documented(parser):
    general, *sections = re.split(r"^## ", DOCS.read_text(), flags=re.MULTILINE)
    words = parser.prog.split()
    (section,) = [text for text in sections if re.match(rf"`{words[1]}\b", text)]
    assert words[-1] in re.findall(r"\w+", " ".join(re.findall("`.*?`", section)))
    flags = set(re.findall(r"--[\w-]+", parser.format_usage())) | {"--help"}
    assert flags - set(re.findall(r"--[\w-]+", general + section)) == set()
    assert parser.format_help()


def test_help_imports_nothing_heavy(python):
    imported = python("-X", "importtime", "-m", "sql_source", "--help").err
    assert not re.search("duckdb|pyarrow|sqlalchemy|tomlkit|jinja2|rich", imported)


def test_a_dead_source_is_3_with_one_line_and_no_password(cli):
    url = f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/shop"
    ran = cli("load", url, "--json", code=3)
    assert (ran.json["exit_code"], ran.err.count("\n")) == (3, 1)
    assert "Check the host and port" in ran.json["error"]
    debugged = cli("load", url, "--debug", code=3)
    assert "Traceback" in debugged.err
    assert PASSWORD not in ran.out + ran.err + debugged.err


@pytest.mark.parametrize(
    "argv",
    [
        [],
        ["lod"],
        ["pipeline", "p"],
        ["postgresql://me:hunter2@h/d"],
        ["docs", "mysql://me:a@hunter2 x@h/d"],
        ["load"],
    ],
)
def test_misuse_is_2_with_one_line_and_no_password(cli, argv):
    ran = cli(*argv, code=2)
    assert ran.err.count("\n") == 1
    assert "hunter2" not in ran.err


@pytest.mark.parametrize("argv", [["check"], ["load"], ["init"], ["profile"], ["pipeline", "p", "show"]])
def test_broken_toml_gives_the_file_and_line_but_not_the_secret(cli, argv):
    Path(".dlt/secrets.toml").write_text("# fine\npassword = hunter2\n")
    ran = cli(*argv, "--debug", code=2)
    assert "secrets.toml is not valid TOML at line 2" in ran.err
    assert "hunter2" not in ran.err + ran.out


def test_a_scripts_json_is_one_object_whatever_it_prints(shop, capsys):
    def load():
        print("chatter")
        orders = dlt.sql_table(shop.url, "orders").expect_column_max_to_be_between("total", float("inf"))
        return dlt.pipeline("p").run(orders)

    assert scheduled(load, ["--json"]) == 1
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed["tables"]["orders"]["status"] == "failed"


def test_a_bug_in_a_script_is_not_taken_for_a_failed_check(capsys):
    assert scheduled(lambda: {}["pipeline"], []) == 2
    assert capsys.readouterr().err == "Error: KeyError: 'pipeline'. Run with --debug to see where.\n"


def test_a_closed_pipe_is_no_error(cli, shop):
    cli("load", shop.url)
    command = [sys.executable, "-m", "sql_source", "pipeline", "shop", "show"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


POOL = """
import multiprocessing, sys, time
from sql_source.cli import scheduled

def load():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [30])
        time.sleep(0.3)
    time.sleep(4.5)  # a run that was told to stop exits within four seconds
    raise RuntimeError("reached the end")

sys.exit(scheduled(load))
"""


def test_a_pool_that_ends_its_workers_does_not_stop_the_run(python):
    assert "reached the end" in python("-c", POOL, code=2).err


SLOW = """
import sys
import sql_source as dlt
from sql_source.cli import scheduled

def started(chunk, state):
    open("started", "w").close()
    return True

def load():
    quick = dlt.sql_table({url!r}, "t").add_check(started)
    slow = dlt.sql_table({url!r}, "slow", query={query!r})
    if {in_check}:
        slow.unexpected_rows_expectation("SELECT n FROM range(1000000000000) r(n) WHERE hash(n) = 1")
    return dlt.pipeline("p").run([quick, slow])

sys.exit(scheduled(load))
"""


@pytest.mark.parametrize("waits_in", ["source", "check"])
def test_sigterm_stops_a_run_cleanly(cli, postgres, waits_in):
    postgres.run("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (1)")
    query = f"SELECT n FROM t, pg_sleep({50 if waits_in == 'source' else 0})"
    Path("slow.py").write_text(SLOW.format(url=postgres.url, query=query, in_check=waits_in == "check"))
    with subprocess.Popen([sys.executable, "slow.py"], stderr=subprocess.PIPE, text=True) as child:
        try:
            while not Path("started").exists() and child.poll() is None:
                time.sleep(0.05)
            time.sleep(1)
            child.send_signal(signal.SIGTERM)
            error = child.communicate(timeout=20)[1]
        finally:
            child.kill()
    assert child.returncode == 143, error
    assert error.splitlines()[-1].startswith("Error: Stopped by SIGTERM")
    assert "Traceback" not in error
    verdicts = [archive.read(Config(), key).verdict for key in archive.keys(Config())]
    assert verdicts == ["failed"] or (waits_in, verdicts) == ("check", [])  # DuckDB may never let go
    assert "slow" not in dlt.pipeline("p").dataset().tables
    assert "1 row" in cli("load", postgres.url, "--pipeline", "p").out


def test_a_bare_command_lists_the_commands(cli):
    assert "one of init, load," in cli(code=2).err
    assert "one of show, info," in cli("pipeline", "shop", code=2).err
    assert re.fullmatch(r"sql-source \d\S+\n", cli("--version").out)
