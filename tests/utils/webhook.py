"""A webhook on loopback, which keeps the alerts that it takes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0123-B4567-s3cr3tpath"


class Webhook(ThreadingHTTPServer):
    """Answers with each of `answers` in turn, and then with 200. "stall" is no answer until `released` is set."""

    def __init__(self, answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.alerts, self.released = list(answers), [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"

    def events(self):
        return [alert["event"] for alert in self.alerts]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answers.pop(0) if self.server.answers else 200
        if status == "stall":
            self.server.released.wait()
            return
        if status == 200:
            self.server.alerts.append(alert)
        self.send_response_only(status, f"about {self.path}")  # Servers quote the address.
        self.send_header("Location", self.server.url)
        self.end_headers()


@contextmanager
def webhook(monkeypatch, *answers):
    """Yields the server, whose address this process and its children then have."""
    with Webhook(answers) as server:
        monkeypatch.setenv("MAXTEXT_WEBHOOK_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
