import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sql_source
from sql_source.core.config import Config
from sql_source.core.info import TableInfo
from sql_source.report import slack
from tests.report.runs import PRIVATE, broken, failed, passed, quarantined, run, validation

TOKEN = "T0KEN-s3cret"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status is None:
            self.server.released.wait(5)
            return
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.delenv(slack.WEBHOOK.upper(), raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.messages, server.status, server.released = [], 200, threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/{TOKEN}"
        (project / ".dlt" / "secrets.toml").write_text(f'{slack.WEBHOOK} = "{url}"')
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


def headlines(server, *runs):
    """What each run posted, or None."""
    posted = []
    for info in runs:
        server.messages.clear()
        slack.notify_run(Config(), info)
        assert len(server.messages) <= 1
        posted.append(server.messages[0]["text"].removeprefix("Pipeline shop ") if server.messages else None)
    return posted


def test_a_failure_and_its_recovery_are_each_told_once(server):
    runs = [run(table) for table in (passed(), failed(), failed(), broken(), passed(), passed(), failed())]
    assert headlines(server, *runs) == [None, "failed", None, "failed", "recovered", None, "failed"]


def test_a_run_that_fails_before_any_table(server):
    assert headlines(server, run(error=PRIVATE)) == ["failed"]
    assert "before any table was read" in str(server.messages)
    assert PRIVATE not in str(server.messages)
    assert headlines(server, run(error=PRIVATE), run(passed())) == [None, "recovered"]


def test_a_table_that_did_not_run_has_not_recovered(server):
    runs = run(failed()), run(passed("items")), run(TableInfo("orders", "skipped")), run(failed())
    assert headlines(server, *runs) == ["failed", None, None, None]


def test_newly_quarantined_rows_are_news_but_the_same_ones_are_not(server):
    increments = [run(quarantined(), hours_ago=hours) for hours in (2, 1)]
    replaces = [run(quarantined("items", "replace"), hours_ago=hours) for hours in (2, 1)]
    assert headlines(server, *increments, *replaces) == ["quarantined rows"] * 3 + [None]


def test_a_check_that_warns_is_told_once(server):
    warned = replace(passed(), validation=validation(on_fail="warn"))
    assert headlines(server, run(warned), run(warned)) == ["has warnings", None]


def test_every_run_on_request(server, monkeypatch):
    monkeypatch.setenv("SLACK__NOTIFY_ON", "all")
    assert headlines(server, run(passed()), run(passed())) == ["passed", "passed"]


def test_a_digest_has_names_and_counts_and_no_values(server):
    slack.notify_run(Config(), run(passed("fine"), quarantined("people"), failed(), broken("items")))
    check = "• `expect_column_values_to_be_in_set(email)`"
    assert [block["text"]["text"] for block in server.messages[0]["blocks"][1:-1]] == [
        f":x: `orders` was not loaded: a check failed.\n{check} failed. 1 unexpected of 3.",
        ":x: `items` was not loaded: an error stopped it.",
        ":warning: `people` 2 rows loaded, 1 quarantined, 1 warning.\n"
        f"{check} quarantined. 1 unexpected of 3.",
    ]
    assert PRIVATE not in str(server.messages)


def test_a_checkpoint_numbers_its_batches(server):
    batches = [("people", {"email": "b"}, validation(None)), ("people", {"email": PRIVATE}, validation())]
    slack.notify_validation(Config(), "nightly", batches)
    (message,) = server.messages
    assert message["text"] == "Checkpoint nightly failed"
    assert "`people` (batch 2 of 2) passed 1 of 2 checks." in str(message)
    assert PRIVATE not in str(message)


def test_a_huge_run_keeps_within_slacks_limits_and_alerts_nobody(server):
    name = "<!channel>&" * 40
    table = failed(column=name)
    many = replace(table.validation, results=table.validation.results * 100)
    slack.notify_run(
        Config(), run(*(replace(table, name=f"{name}{n}", validation=many) for n in range(200)), name=name)
    )
    header, *sections, footer = server.messages[0]["blocks"]
    assert len(header["text"]["text"]) <= 150
    assert len(sections) <= 48
    assert all(len(section["text"]["text"]) <= 3000 for section in sections)
    assert "190 more" in footer["elements"][0]["text"]
    assert "<" not in str(server.messages)


@pytest.mark.parametrize(("status", "reason"), [(404, "HTTP 404"), (None, "no answer")])
def test_a_dead_webhook_is_logged_without_its_url_and_tried_again(
    server, status, reason, caplog, monkeypatch
):
    monkeypatch.setattr(slack, "PATIENCE", 1.0)
    server.status, start = status, time.monotonic()
    assert headlines(server, run(failed())) == [None]
    assert time.monotonic() - start < 3
    assert reason in caplog.text
    assert TOKEN not in caplog.text
    server.status = 200
    assert headlines(server, run(failed())) == ["failed"]


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [(slack.WEBHOOK.upper(), TOKEN, "must be a URL"), ("SLACK__NOTIFY_ON", "al", "Did you mean 'all'")],
)
def test_a_wrong_setting_is_logged(server, variable, value, advice, monkeypatch, caplog):
    monkeypatch.setenv(variable, value)
    assert headlines(server, run(failed())) == [None]
    assert advice in caplog.text
    assert TOKEN not in caplog.text


def test_a_pipeline_reports_its_failure_and_its_recovery(server, sqlite):
    sqlite.run(
        "CREATE TABLE people (id INTEGER PRIMARY KEY, email TEXT)",
        f"INSERT INTO people VALUES (1, '{PRIVATE}')",
    )
    people = sql_source.sql_table(sqlite.url, "people").expect_column_values_to_be_null("email")
    with pytest.raises(sql_source.CheckFailed):
        sql_source.pipeline("shop").run(people)
    sqlite.run("UPDATE people SET email = NULL")
    sql_source.pipeline("shop").run(people)
    assert [message["text"] for message in server.messages] == [
        "Pipeline shop failed",
        "Pipeline shop recovered",
    ]
    assert PRIVATE not in str(server.messages)
