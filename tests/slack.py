"""A local stand-in for a Slack webhook."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sql_source.report.slack import WEBHOOK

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


class Slack(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Webhook)
        self.messages, self.status, self.released, self.text = [], 200, threading.Event(), ""

    def headlines(self):
        """The outcome of each message since the last call. `text` then holds those messages."""
        messages, self.messages = self.messages, []
        self.text = str(messages)
        return [message["text"].split(" ", 2)[2] for message in messages]


@contextmanager
def slack_server(project, monkeypatch):
    monkeypatch.delenv(WEBHOOK.upper(), raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Slack() as server:
        url = f"http://127.0.0.1:{server.server_port}/{TOKEN}"
        (project / ".dlt" / "secrets.toml").write_text(f'{WEBHOOK} = "{url}"')
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
