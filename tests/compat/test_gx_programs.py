"""Programs written for Great Expectations print the same here, once their imports are changed.

Each `.txt` file in gx_programs/ is what Great Expectations printed. `scripts/gx-results` checks that.
"""

import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

PROGRAMS = Path(__file__).parent / "gx_programs"


def parsed(output):
    return [(label, json.loads(value)) for label, value in re.findall(r"(?m)^([a-z_ ]+) (.+)$", output)]


def assert_same_output(name, project, *, in_new_process=False):
    text = (PROGRAMS / f"{name}.py").read_text()
    script = project / "program.py"
    script.write_text(re.sub(r"(?m)^(import|from) great_expectations", r"\1 sql_source", text))
    if in_new_process:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        output = done.stdout
    else:
        with redirect_stdout(io.StringIO()) as printed, mock.patch.dict(os.environ):
            runpy.run_path(str(script), run_name="__main__")
        output = printed.getvalue()
    recorded = (PROGRAMS / f"{name}.txt").read_text()
    assert len(parsed(recorded)) == len(recorded.splitlines())
    assert parsed(output) == parsed(recorded)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["dataframes", "database"])
def test_a_program_with_no_saved_project_saves_nothing(name, project):
    assert_same_output(name, project)
    assert not contents(project / ".dlt")
    assert not (project / "expectations").exists()


def test_a_saved_project_runs_again_in_another_process(project):
    assert_same_output("project", project)
    saved = contents(project / ".dlt")
    assert_same_output("project", project, in_new_process=True)
    assert contents(project / ".dlt") == saved
    assert (project / "expectations" / "rain.daily.json").exists()


def test_the_folder_that_great_expectations_made_is_read_and_left_alone(project):
    shutil.copytree(PROGRAMS / "gx", project / "gx")
    assert_same_output("project", project)
    assert contents(project / "gx") == contents(PROGRAMS / "gx")
    assert not contents(project / ".dlt")
    assert "rain.daily" in (project / "uncommitted/data_docs/local_site/index.html").read_text()
