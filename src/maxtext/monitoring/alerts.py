"""Posts a run's alerts to a webhook, in the background. Its address is a secret, so it is no key of the config."""

import html
import json
import os
import time
import urllib.request
from queue import SimpleQueue
from threading import Thread

from maxtext.errors import warn
from maxtext.redaction import redacted

ADDRESS = "MAXTEXT_WEBHOOK_URL"
TIMEOUT_SECONDS = 5


class Alerts:
    """Posts alerts in their order. Nothing here raises, and only `close` waits."""

    def __init__(self, run_name: str) -> None:
        self._run_name, self._address = run_name, os.environ.get(ADDRESS, "")
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread = Thread(target=self._post_all, daemon=True)
        self._thread.start()

    def send(self, event: str, message: str) -> None:
        """Queues an alert. `event` is a word or two for programs, and `message` a sentence for people."""
        if self._address:
            message = redacted(message)
            text = html.escape(f"{self._run_name}: {event}: {message}", quote=False)
            alert = {"text": text, "event": event, "run_name": self._run_name, "message": message, "time": time.time()}
            self._queue.put(json.dumps(alert).encode())

    def close(self) -> None:
        """Waits a few seconds for the alerts that are not yet delivered."""
        self._queue.put(None)
        self._thread.join(TIMEOUT_SECONDS)

    def _post_all(self) -> None:
        while body := self._queue.get():
            try:
                request = urllib.request.Request(self._address, body, {"Content-Type": "application/json"})
                urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()
            except Exception as error:  # Its text can hold the address.
                warn(f"an alert did not reach the webhook ({type(error).__name__}). The run goes on.")
