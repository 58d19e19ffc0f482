import datetime as dt
import json
import subprocess
import sys

import pyarrow as pa

from sql_source.core.config import Config
from sql_source.explore.profile import profile
from sql_source.report import archive, retention, site
from sql_source.report.record import Record
from tests.report.runs import (
    PRIVATE,
    broken,
    failed,
    failing,
    passed,
    quarantined,
    run,
    save_health,
    validation,
)


def everything_in(folder):
    return "".join(file.read_text(encoding="utf-8") for file in folder.rglob("*") if file.is_file())


def save_one_of_each(config):
    save_health(failing())
    archive.save_run(config, run(failed(), broken("items"), quarantined("people"), error=PRIVATE))
    archive.save_validation(config, "nightly", [("people", {"year": 2024}, validation())])
    archive.save_profile(config, profile(pa.table({"email": [PRIVATE], "salary": [91234.5]})))


def test_a_run_reads_back_and_git_ignores_it(project):
    config, info = Config(), run(failed(), quarantined("people"))
    file = archive.save_run(config, info)
    assert json.loads(file.read_text())["version"] == 1
    record = archive.read(config, file.stem)
    assert (record.name, record.at, record.verdict) == ("shop", info.started_at, "failed")
    assert record.tables["people"].asdict() == info.tables["people"].asdict()
    assert (project / "uncommitted" / ".gitignore").read_text() == "*\n"


def test_a_folder_that_cannot_be_written_is_only_logged(project, caplog):
    (project / "uncommitted").write_text("a file is in the way")
    assert archive.save_run(Config(), run(passed())) is None
    assert "not kept" in caplog.text


def test_hidden_samples_are_written_nowhere(project):
    (project / ".dlt" / "config.toml").write_text("[data_docs]\nshow_samples = false\n")
    save_one_of_each(Config())
    site.build(Config())
    written = everything_in(project / "uncommitted")
    assert "1 unexpected of 3." in written
    assert PRIVATE not in written
    assert "91234" not in written.replace(",", "")


def test_hiding_samples_later_clears_the_pages_already_built(project, monkeypatch):
    save_one_of_each(Config())
    folder = site.build(Config()).parent
    assert PRIVATE in everything_in(folder)
    monkeypatch.setenv("DATA_DOCS__SHOW_SAMPLES", "false")
    site.build(Config())
    assert PRIVATE not in everything_in(folder)


def test_prune_removes_one_pipelines_old_results_and_their_pages():
    config = Config()
    old = archive.save_run(config, run(passed("gone"), hours_ago=100))
    kept = [archive.save_run(config, info) for info in (run(name="Shop", hours_ago=100), run(passed()))]
    index = site.build(config)
    assert retention.prune(config, dt.timedelta(days=1), "shop") == 1
    assert archive.keys(config) == [file.stem for file in kept]
    assert sorted(page.stem for page in index.parent.glob("results/*")) == archive.keys(config)
    assert old.stem not in everything_in(index.parent)
    assert retention.prune(config, dt.timedelta()) == 2
    assert not list(index.parent.glob("results/*"))


def test_reporting_a_run_imports_nothing_heavy():
    script = """
import datetime, sys
from sql_source.core.config import Config
from sql_source.core.info import LoadInfo
from sql_source.report import archive, site, slack
info = LoadInfo("shop", "data", "shop.duckdb", "1", datetime.datetime.now())
assert archive.save_run(Config(), info)
assert slack.notify_health(Config(), None, []) is None
site.keep_current(Config())
print({"jinja2", "markdown_it", "urllib.request", "duckdb", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_result_that_lacks_newer_keys_is_read():
    table = {"name": "orders", "status": "loaded", "rows_loaded": 3, "no_longer_written": 1}
    old = {"version": 1, "kind": "run", "name": "shop", "at": "2025-01-01T00:00:00+00:00"}
    record = Record.from_json_dict(old | {"tables": {"orders": table}})
    assert (record.verdict, record.tables["orders"].rows_loaded) == ("passed", 3)
    assert Record.from_json_dict(record.to_json_dict()) == record


def test_every_fact_of_a_run_is_in_its_json():
    info = run(failed())
    assert info.asdict().keys() == {*vars(info), "success"}
    for table in info.tables.values():
        assert table.asdict().keys() == vars(table).keys()
