import datetime as dt
import time

import pytest

import sql_source
from sql_source.core.config import Config
from sql_source.core.health import Alert, PipelineHealth, TableHealth
from sql_source.report import slack
from tests.report.runs import PRIVATE, validation
from tests.slack import TOKEN, slack_server


@pytest.fixture
def server(project, monkeypatch):
    with slack_server(project, monkeypatch) as server:
        yield server


def headlines(server, *validations):
    """What each run of a checkpoint posted, or None."""
    posted = []
    for each in validations:
        slack.notify_validation(Config(), "nightly", [("people", {}, each)])
        posted.append(next(iter(server.headlines()), None))
    return posted


def test_a_checkpoints_failure_and_recovery_are_each_told_once(server):
    told = headlines(server, validation(None), validation(), validation(), validation(None), validation(None))
    assert told == [None, "failed", None, "recovered", None]


def test_a_checkpoint_numbers_its_batches(server):
    batches = [("people", {"email": "b"}, validation(None)), ("people", {"email": PRIVATE}, validation())]
    slack.notify_validation(Config(), "nightly", batches)
    (message,) = server.messages
    assert message["text"] == "Checkpoint nightly failed"
    assert "`people` (batch 2 of 2) passed 1 of 2 checks." in str(message)
    assert PRIVATE not in str(message)


def test_a_huge_message_keeps_within_slacks_limits_and_alerts_nobody(server):
    name, now = "<!channel>&" * 40, dt.datetime.now(dt.timezone.utc)
    tables = [
        TableHealth(f"{name}{n}", (Alert("quarantine", "warning", now, f"{n}{name * 9}", name),) * 100)
        for n in range(200)
    ]
    health = PipelineHealth(name, "data", "", now, {table.name: table for table in tables})
    assert slack.notify_health(Config(), health, [slack.Update(table, {}) for table in tables])
    header, *sections, footer = server.messages[0]["blocks"]
    assert len(header["text"]["text"]) <= 150
    assert len(sections) <= 48
    assert all(len(section["text"]["text"]) <= 3000 for section in sections)
    assert "190 more" in footer["elements"][0]["text"]
    assert "<" not in str(server.messages)


@pytest.mark.parametrize(("status", "reason"), [(404, "HTTP 404"), (None, "no answer")])
def test_a_dead_webhook_is_logged_without_its_url_and_tried_again(server, status, reason, caplog):
    server.status, start = status, time.monotonic()
    assert headlines(server, validation()) == [None]
    assert time.monotonic() - start < slack.PATIENCE + 2
    assert reason in caplog.text
    assert TOKEN not in caplog.text
    server.status = 200
    assert headlines(server, validation()) == ["failed"]


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [(slack.WEBHOOK.upper(), TOKEN, "must be a URL"), ("SLACK__NOTIFY_ON", "al", "Did you mean 'all'")],
)
def test_a_wrong_setting_is_logged(server, variable, value, advice, monkeypatch, caplog):
    monkeypatch.setenv(variable, value)
    assert headlines(server, validation()) == [None]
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
