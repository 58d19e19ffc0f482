"""Post changes in health, and checkpoints' results, to Slack. No message holds a value from any row."""

from __future__ import annotations

import datetime as dt
import json
import logging
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.health import STATES, Event, PipelineHealth, TableHealth
from sql_source.core.info import count
from sql_source.report import archive
from sql_source.report.record import (
    NO_FAULT,
    VERDICTS,
    Batch,
    Record,
    check_verdict,
    counts_of,
    table_verdict,
)

log = logging.getLogger("sql_source")

WEBHOOK = "validation_notification_slack_webhook"
PATIENCE = 3.0  # seconds for the whole exchange

# Slack takes 50 blocks, 3,000 characters in a section and 150 in a header. These stay well inside that.
_TABLES = 10
_CHECKS = 5
_NAME = 100
_SENTENCE = 400

_ICONS = {"failed": ":x:", "warning": ":warning:", "ok": ":white_check_mark:"}


@dataclass(frozen=True)
class Update:
    """One table's health, beside what Slack has been told. The pipeline's own has an empty name."""

    table: TableHealth
    posted: Mapping[str, int]  # as `problems` was then
    events: tuple[Event, ...] = ()  # those that are not yet posted
    is_dropped: bool = False

    @property
    def problems(self) -> dict[str, int]:
        """What identifies each problem, with its count."""
        return {f"{alert.kind} {alert.check}".rstrip(): alert.rows for alert in self.table.alerts}

    @property
    def ended(self) -> set[str]:
        return self.posted.keys() - self.problems.keys()

    @property
    def started(self) -> set[str]:
        return self.problems.keys() - self.posted.keys()

    @property
    def is_news(self) -> bool:
        return bool(self.events) or self.problems != self.posted


def notify_health(config: Config, health: PipelineHealth, updates: Sequence[Update]) -> bool | None:
    """Post if a problem has started, changed or ended, or if there is an event.

    Returns whether Slack is now up to date, or None if there is no webhook. This never raises, and waits
    for Slack no longer than PATIENCE.
    """
    try:
        if not (webhook := config.get(WEBHOOK)):
            return None
        news = [update for update in updates if update.is_news]
        if _posts_every_run(config) or news:
            _post(
                str(webhook), _health_message(health, news or [each for each in updates if each.table.name])
            )
    except (ConfigError, ConnectionError) as error:
        log.warning("Slack was not notified. %s", error)
        return False
    return True


def notify_validation(config: Config, name: str, batches: Iterable[Batch]) -> None:
    """The same for one run of a checkpoint. Each batch is `(asset name, batch identifiers, validation)`."""
    try:
        if not (webhook := config.get(WEBHOOK)):
            return
        record = Record.of_validation(name, batches)
        state_file = Path("uncommitted", "slack", f"{record.kind}-{archive.slug(record.name)}.json")
        posted, problems = _read_posted(config.folder / state_file), _problems(record)
        recovered = [
            key for key, now in problems.items() if _is_failure(posted.get(key)) and not _is_failure(now)
        ]
        news = any(now and now != posted.get(key) for key, now in problems.items())
        if _posts_every_run(config) or news or recovered:
            _post(str(webhook), _validation_message(record, recovered))
        # Saved only after posting, so that a message which did not arrive is sent again after the next run.
        open_problems = {key: problem for key, problem in (posted | problems).items() if problem}
        if open_problems != posted:
            with suppress(OSError):
                archive.write(config, state_file, json.dumps(open_problems))
    except (ConfigError, ConnectionError) as error:
        log.warning("Slack was not notified. %s", error)


def post_validation(webhook: str, setting: str, record: Record) -> None:
    """Post one run of a checkpoint, whatever was posted before. An error names the webhook's `setting`."""
    _post(webhook, _validation_message(record, []), setting)


def _posts_every_run(config: Config) -> bool:
    wanted = config.value("slack", "notify_on", kind=str, default="failure")
    if wanted not in ("failure", "all"):
        raise unknown("slack.notify_on", wanted, ("failure", "all"))
    return wanted == "all"


# A pipeline's message


def _health_message(health: PipelineHealth, updates: Sequence[Update]) -> dict[str, Any]:
    groups: dict[tuple[str, ...], list[str]] = {}  # an outage says the same of every table
    for update in sorted(updates, key=lambda each: STATES.index(each.table.state)):
        groups.setdefault((_ICONS[update.table.state], *_sentences(update)), []).append(update.table.name)
    sections = []
    for (icon, *sentences), names in list(groups.items())[:_TABLES]:
        shown = ", ".join(f"`{_text(name)}`" if name else "The pipeline" for name in names[:_CHECKS])
        more = f" and {len(names) - _CHECKS:,} more" if len(names) > _CHECKS else ""
        sections.append("\n".join([f"{icon} {shown}{more}", *_bullets(sentences)]))
    states = [table.state for table in health.tables.values()]
    footer = [f"{states.count(state):,} {state}" for state in STATES if state in states]
    if left_out := sum(map(len, list(groups.values())[_TABLES:])):
        footer.append(f"{left_out:,} more in: sql-source pipeline {_text(health.pipeline_name)} status")
    headline = f"Pipeline {_text(health.pipeline_name)} {_outcome(health, updates)}"
    return _message(headline, sections, dt.datetime.now(dt.timezone.utc), footer)


def _outcome(health: PipelineHealth, updates: Sequence[Update]) -> str:
    kinds = {alert.kind for update in updates for alert in update.table.alerts}
    ended = {key.partition(" ")[0] for update in updates for key in update.ended}
    if any(update.table.state == "failed" for update in updates):
        return "failed"
    has_mended = any(kind.endswith("_failure") for kind in ended) or (ended and not kinds)
    if has_mended and not any(update.started for update in updates):
        return "recovered" if health.state != "failed" else "recovered in part"
    if kinds:
        return "quarantined rows" if "quarantine" in kinds else "has warnings"
    return "changed" if any(update.events for update in updates) else "passed"


def _sentences(update: Update) -> list[str]:
    sentences = [_text(str(alert.without_values()), _SENTENCE) for alert in update.table.alerts]
    if update.is_dropped:
        sentences.append("The table was dropped.")
    elif update.ended and not sentences:
        sentences.append("All is well again.")
    elif update.ended and update.table.state != "failed":
        sentences.append(f"{count(len(update.ended), 'other problem')} ended.")
    return [*sentences, *(_text(str(event), _SENTENCE) for event in update.events)]


# A checkpoint's message


def _read_posted(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _problems(record: Record) -> dict[str, str]:
    """Each batch's problem, as a text that changes only when the problem does."""
    problems = {}
    for heading, table in record.tables.items():
        words = [
            check.name for check in table.validation.results if check_verdict(check, table) not in NO_FAULT
        ]
        problems[heading] = "\n".join(["failed", *words] if table.status == "failed" else words)
    return problems


def _is_failure(problem: str | None) -> bool:
    return (problem or "").partition("\n")[0] == "failed"


def _validation_message(record: Record, recovered: list[str]) -> dict[str, Any]:
    outcome = "has warnings" if record.verdict == "warned" else record.verdict
    if recovered and record.verdict != "failed":
        outcome = "recovered"
    shown = {h: t for h, t in record.tables.items() if table_verdict(t) != "passed" or h in recovered}
    ranked = sorted(shown or record.tables, key=lambda h: VERDICTS.index(table_verdict(record.tables[h])))
    sections = [_section(record, heading, heading in recovered) for heading in ranked[:_TABLES]]
    verdicts = [table_verdict(table) for table in record.tables.values()]
    footer = [f"{verdicts.count(verdict):,} {verdict}" for verdict in VERDICTS if verdict in verdicts]
    if len(ranked) > _TABLES:
        footer.append(f"{len(ranked) - _TABLES:,} more in Data Docs")
    return _message(f"Checkpoint {_text(record.name)} {outcome}", sections, record.at, footer)


def _section(record: Record, heading: str, recovered: bool) -> str:
    table = record.tables[heading]
    # A batch is shown by its number, because its identifiers may be values of a column.
    batches = [key for key, other in record.tables.items() if other.name == table.name]
    batch = f" (batch {batches.index(heading) + 1} of {len(batches)})" if len(batches) > 1 else ""
    icon = _ICONS[{"failed": "failed", "passed": "ok"}.get(table_verdict(table), "warning")]
    results = table.validation.results
    summary = f"passed {sum(check.success for check in results):,} of {count(len(results), 'check')}."
    failed = [check for check in results if check_verdict(check, table) not in NO_FAULT]
    failed.sort(key=lambda check: VERDICTS.index(check_verdict(check, table)))
    sentences = [
        f"`{_text(check.name or check.expectation_config.type)}` "
        f"{check_verdict(check, table)}. {counts_of(check)}"
        for check in failed
    ]
    first = f"{icon} `{_text(table.name)}`{batch} {'recovered: ' * recovered}{summary}"
    return "\n".join([first, *_bullets(sentences)])


# Slack's format


def _message(headline: str, sections: list[str], at: dt.datetime, footer: list[str]) -> dict[str, Any]:
    blocks = [
        {"type": "header", "text": {"type": "plain_text", "text": headline, "emoji": False}},
        *({"type": "section", "text": _markup(section)} for section in sections),
        {"type": "context", "elements": [_markup(" · ".join([f"{at:%Y-%m-%d %H:%M} UTC", *footer]))]},
    ]
    return {"text": headline, "blocks": blocks}


def _bullets(sentences: Sequence[str]) -> list[str]:
    more = [f"and {len(sentences) - _CHECKS:,} more"] if len(sentences) > _CHECKS else []
    return [f"• {sentence}".rstrip() for sentence in (*sentences[:_CHECKS], *more)]


def _markup(text: str) -> dict[str, Any]:
    return {"type": "mrkdwn", "text": text, "verbatim": True}  # verbatim: @here stays text


def _text(name: str, longest: int = _NAME) -> str:
    """Escape a name for Slack, so that `<!channel>` alerts nobody."""
    for special, plain in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("`", "'"), ("\n", " ")):
        name = name.replace(special, plain)
    return name if len(name) <= longest else re.sub(r"&\w*$", "", name[:longest]) + "…"


def _post(webhook: str, message: dict[str, Any], setting: str = WEBHOOK) -> None:
    """Raise ConnectionError with a reason that leaves out the webhook, which is a secret."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    if not webhook.startswith(("https://", "http://")):
        raise ConfigError(f"{setting} must be a URL that starts with https://.")
    problems = [f"The webhook gave no answer in {PATIENCE:g} s."]

    def send() -> None:
        try:
            request = Request(webhook, json.dumps(message).encode(), {"Content-Type": "application/json"})
            urlopen(request, timeout=PATIENCE + 1).close()
            problems.clear()
        except HTTPError as error:
            problems[0] = f"The webhook answered with HTTP {error.code}."
            error.close()
        except Exception as error:
            problems[0] = f"The webhook is out of reach ({type(getattr(error, 'reason', error)).__name__})."

    # A socket's timeout covers neither a name lookup nor an answer that trickles in.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(PATIENCE)
    for problem in problems[:]:
        raise ConnectionError(f"{problem} Check {setting}.")
