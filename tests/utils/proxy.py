"""An HTTP proxy on loopback that fails the requests it is told to."""

import re
import select
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# reset: the server never sees the request. lost: it does the work, and its answer is lost. cut: half the answer comes.
# stall: nothing comes until the client gives up.
KINDS = (403, 429, 502, 503, "reset", "lost", "cut", "stall")
FOR_EVER = float("inf")


class Message(NamedTuple):
    first: str | int  # A request's method, or an answer's status.
    headers: dict  # The names are in lower case.
    body: bytes
    target: str = ""


@dataclass
class Fault:
    """Fails requests whose description, such as "read run/.lease", has a match for `pattern`.

    It waits for a request that matches `once_seen`, and then lets `after` of them pass. It ends when it has struck
    `times` times, or `seconds` after it first struck.
    """

    kind: str | int
    pattern: str = ""
    once_seen: str = ""
    after: int = 0
    times: float = FOR_EVER
    seconds: float = FOR_EVER
    struck: list = field(default_factory=list)
    end: float = FOR_EVER

    def over(self):
        return len(self.struck) >= self.times or time.monotonic() > self.end

    def strikes(self, description):
        if re.search(self.once_seen, description):
            self.once_seen = ""
        if self.once_seen or self.over() or not re.search(self.pattern, description):
            return False
        self.after -= 1
        if self.after < 0:
            self.end = min(self.end, time.monotonic() + self.seconds)
            self.struck.append(description)
        return self.after < 0


class FirstOfEach(Fault):
    """Fails the first request of each description. Files with random names count as one for each folder."""

    def strikes(self, description):
        description = re.sub("[0-9a-f]{32}", "", description)
        return description not in self.struck and super().strikes(description)


class Proxy(ThreadingHTTPServer):
    """`server` has `describe(request)`, `answer(request)` and `refusal(status)`."""

    request_queue_size = 256

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.faults, self.seen, self.lock = server, [], [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextmanager
    def failing(self, *faults):
        """Gives the first."""
        before, self.faults = self.faults, [*self.faults, *faults]
        try:
            yield faults[0] if faults else None
        finally:
            self.faults = before

    def fault_for(self, request):
        description = self.behind.describe(request)
        with self.lock:
            self.seen.append(description)
            return next((fault.kind for fault in self.faults if fault.strikes(description)), None)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):  # The client was killed, or gave up.
            super().handle()

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        assert "transfer-encoding" not in headers, "Requests in chunks are not supported."
        body = self.rfile.read(size := int(headers.get("content-length", 0)))
        if len(body) < size:
            return self.reset()
        request = Message(self.command, headers, body, self.path)
        kind, server = self.server.fault_for(request), self.server.behind
        if kind == "stall":
            select.select([self.connection], [], [])
        if kind in ("stall", "reset"):
            return self.reset()
        answer = server.refusal(kind) if isinstance(kind, int) else server.answer(request)
        if kind == "lost" or (kind == "cut" and not answer.body):
            return self.reset()
        self.send_response_only(answer.first)
        length = answer.headers.get("content-length", 0) if self.command == "HEAD" else len(answer.body)
        for name, value in (answer.headers | {"content-length": length}).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: length // 2 if kind == "cut" else length])
        if kind == "cut":
            time.sleep(0.02)  # A reset would overtake what the client has not read yet.
            self.reset()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *words):
        pass
