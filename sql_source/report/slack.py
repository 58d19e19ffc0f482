"""Post one digest of a run to Slack. It holds names and counts only: findings and errors can quote rows."""

from __future__ import annotations

import json
import logging
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.info import LoadInfo, TableInfo, count
from sql_source.report import archive
from sql_source.report.record import VERDICTS, Batch, Record, check_verdict, counts_of, table_verdict

log = logging.getLogger("sql_source")

WEBHOOK = "validation_notification_slack_webhook"
PATIENCE = 3.0  # seconds for the whole exchange

# Slack takes 50 blocks, 3,000 characters in a section and 150 in a header. These stay well inside that.
_TABLES = 10
_CHECKS = 5
_NAME = 100

_RUN = ""  # in the memory, stands for a failure that belongs to no table
_ICONS = {"failed": ":x:", "quarantined": ":warning:", "warned": ":warning:"}


def notify_run(config: Config, info: LoadInfo) -> None:
    """Post if there is news. This never raises, and waits for Slack no longer than PATIENCE."""
    _notify(config, Record.of_run(info))


def notify_validation(config: Config, name: str, batches: Iterable[Batch]) -> None:
    """The same for one run of a checkpoint. Each batch is `(asset name, batch identifiers, validation)`."""
    _notify(config, Record.of_validation(name, batches))


def _notify(config: Config, record: Record) -> None:
    try:
        if not (webhook := config.get(WEBHOOK)):
            return
        wanted = config.value("slack", "notify_on", kind=str, default="failure")
        if wanted not in ("failure", "all"):
            raise unknown("slack.notify_on", wanted, ("failure", "all"))
        memory = Path("uncommitted", "slack", f"{record.kind}-{archive.slug(record.name)}.json")
        told = _recall(config.folder / memory)
        troubles = _troubles(record)
        recovered = [
            key for key, now in troubles.items() if _is_failure(told.get(key)) and not _is_failure(now)
        ]
        news = any(now and now != told.get(key) for key, now in troubles.items())
        if news or recovered or wanted == "all":
            _post(str(webhook), _message(record, recovered))
        # Only now, so that a message which did not arrive is sent again after the next run.
        standing = {key: trouble for key, trouble in (told | troubles).items() if trouble}
        if standing != told:
            with suppress(OSError):
                archive.write(config, memory, json.dumps(standing))
    except (ConfigError, ConnectionError) as error:
        log.warning("Slack was not notified. %s", error)


def _recall(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _troubles(record: Record) -> dict[str, str]:
    """What is wrong with each table that had its turn, in words that stay the same while the trouble does."""
    troubles = {_RUN: "failed" if record.error else ""}
    for heading, table in record.tables.items():
        if table.status in ("skipped", "extracted"):
            continue
        words = [check.name for check in table.validation.results if check_verdict(check) != "passed"]
        if table.status == "failed":
            words.insert(0, "failed")
        elif table.rows_quarantined:
            # A replace meets the same bad rows in every run, while an increment meets each only once.
            words.append(str(table.rows_quarantined if table.disposition == "replace" else record.at))
        troubles[heading] = "\n".join(words)
    return troubles


def _is_failure(trouble: str | None) -> bool:
    return (trouble or "").partition("\n")[0] == "failed"


def _message(record: Record, recovered: list[str]) -> dict[str, Any]:
    outcomes = {"quarantined": "quarantined rows", "warned": "has warnings", "skipped": "failed"}
    outcome = outcomes.get(record.verdict, record.verdict)
    if recovered and record.verdict != "failed":
        outcome = "recovered"
    headline = f"{'Pipeline' if record.kind == 'run' else 'Checkpoint'} {_text(record.name)} {outcome}"

    shown = {h: t for h, t in record.tables.items() if table_verdict(t) != "passed" or h in recovered}
    ranked = sorted(shown or record.tables, key=lambda h: VERDICTS.index(table_verdict(record.tables[h])))
    sections = [_section(record, heading, heading in recovered) for heading in ranked[:_TABLES]]
    if record.error:
        when = "" if record.tables else " before any table was read"
        sections.insert(0, f":x: The run failed{when}. Its log has the cause.")

    verdicts = [table_verdict(table) for table in record.tables.values()]
    totals = [f"{verdicts.count(verdict):,} {verdict}" for verdict in VERDICTS if verdict in verdicts]
    footer = [f"{record.at:%Y-%m-%d %H:%M} UTC", *totals]
    if len(ranked) > _TABLES:
        footer.append(f"{len(ranked) - _TABLES:,} more in Data Docs")
    blocks = [
        {"type": "header", "text": {"type": "plain_text", "text": headline, "emoji": False}},
        *({"type": "section", "text": _markup(section)} for section in sections),
        {"type": "context", "elements": [_markup(" · ".join(footer))]},
    ]
    return {"text": headline, "blocks": blocks}


def _section(record: Record, heading: str, recovered: bool) -> str:
    table = record.tables[heading]
    # A batch goes by its number, because its identifiers may be values of a column.
    batches = [key for key, other in record.tables.items() if other.name == table.name]
    batch = f" (batch {batches.index(heading) + 1} of {len(batches)})" if len(batches) > 1 else ""
    icon = _ICONS.get(
        table_verdict(table), ":pause_button:" if table.status == "skipped" else ":white_check_mark:"
    )
    lines = [f"{icon} `{_text(table.name)}`{batch} {'recovered: ' * recovered}{_fate(table, record.kind)}"]

    failed = [check for check in table.validation.results if check_verdict(check) != "passed"]
    failed.sort(key=lambda check: VERDICTS.index(check_verdict(check)))
    for check in failed[:_CHECKS]:
        name = _text(check.name or check.expectation_config.type)
        lines.append(f"• `{name}` {check_verdict(check)}. {counts_of(check)}".rstrip())
    if len(failed) > _CHECKS:
        lines.append(f"• and {len(failed) - _CHECKS:,} more")
    return "\n".join(lines)


def _fate(table: TableInfo, kind: str) -> str:
    results = table.validation.results
    if kind == "validation":
        return f"passed {sum(check.success for check in results):,} of {count(len(results), 'check')}."
    if table.status == "failed":
        return f"was not loaded: {'a check failed' if table.validation.blocking else 'an error stopped it'}."
    if table.status == "skipped":
        return "was held back by another table's failure."
    if table.status == "extracted":
        return "waits in a package."
    extras = [f", {table.rows_quarantined:,} quarantined"] * bool(table.rows_quarantined)
    extras += [f", {count(len(table.warnings), 'warning')}"] * bool(table.warnings)
    return f"{count(table.rows_loaded, 'row')} loaded{''.join(extras)}."


def _markup(text: str) -> dict[str, Any]:
    return {"type": "mrkdwn", "text": text, "verbatim": True}  # verbatim: @here stays text


def _text(name: str) -> str:
    """A name that Slack shows as it is, so that `<!channel>` alerts nobody."""
    for special, plain in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("`", "'"), ("\n", " ")):
        name = name.replace(special, plain)
    return name if len(name) <= _NAME else re.sub(r"&\w*$", "", name[:_NAME]) + "…"


def _post(webhook: str, message: dict[str, Any]) -> None:
    """Raise ConnectionError with a reason that leaves out the webhook, which is a secret."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    if not webhook.startswith(("https://", "http://")):
        raise ConfigError(f"{WEBHOOK} must be a URL that starts with https://.")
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
        raise ConnectionError(f"{problem} Check {WEBHOOK}.")
