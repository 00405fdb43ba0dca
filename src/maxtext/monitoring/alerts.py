"""Posts a run's alerts to a webhook, in the background. Its address is a secret, so it is no key of the config."""

import html
import json
import os
import re
import time
import urllib.request
from collections.abc import Mapping
from queue import SimpleQueue
from threading import Thread
from urllib.error import HTTPError

import tenacity

from maxtext import redaction
from maxtext.errors import InputError, Unavailable, brief, cause, warn
from maxtext.redaction import WEBHOOK, WEBHOOK_FILE
from maxtext.storage import access
from maxtext.storage.paths import user_path

TIMEOUT_SECONDS = 5.0  # For each request, and for all that is left to post when the run ends.
TRIES, FIRST_PAUSE = 5, 0.5
MAX_MESSAGE = 3000  # Characters. Slack splits a longer text.
NO_ANSWER = "it gives no answer"
ADDRESS = re.compile(r"https?://[^\s/@]+(/[!-~]*)?")


def webhook_address(variables: Mapping[str, str] = os.environ) -> str:
    """Returns the address that the environment gives, or an empty string. No error shows a variable's value.

    The file wins, as a Slurm job that is given one also inherits the variables of the shell that launched it.
    """
    address, file = variables.get(WEBHOOK, "").strip(), variables.get(WEBHOOK_FILE, "")
    if address and not file and not ADDRESS.fullmatch(address):
        raise InputError(f"{WEBHOOK} must be an address such as https://HOST/PATH, with no user name or spaces.")
    if file:
        try:
            with access.without_retries():
                address = (access.read(user_path(file)) or b"").decode("utf-8-sig", errors="replace").strip()
        except InputError:
            address = ""
        if not ADDRESS.fullmatch(address):
            raise InputError(
                f"{WEBHOOK_FILE} must name a file that this job can read, and that holds only an address such as "
                "https://HOST/PATH. Check the path and the file."
            )
        redaction.hide(address)
    return address


class Alerts:
    """Posts alerts in their order. `send` neither waits nor raises."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[dict[str, object] | None] = SimpleQueue()
        self._thread, self._address = Thread(target=self._post_all, daemon=True), ""
        self._trouble = NO_ANSWER  # What is wrong with the alert that is being posted.
        if os.environ.get(WEBHOOK, "").strip() or os.environ.get(WEBHOOK_FILE):
            self._thread.start()

    def check_address(self, resumed: bool) -> None:
        """Refuses to begin a run with an address that cannot work. A restart only warns, as it must not end the run."""
        try:
            self._address = webhook_address()
        except Unavailable:
            warn(f"the store of {WEBHOOK_FILE} gives no answer. The run goes on, and asks again for each alert.")
        except InputError as error:
            if not resumed:
                raise
            warn(f"{error} The run goes on, and sends no alerts until then.")

    def send(self, run_name: str, step: int | None, event: str, message: str) -> None:
        """Queues an alert. `event` is a word or two for programs, and `message` a sentence for people."""
        if self._thread.is_alive():
            message = brief(redaction.redacted(message), MAX_MESSAGE)
            # Slack shows only the text, in which it would take < and > for a link or a mention.
            text = html.escape(f"[{run_name}] {event}: {message}", quote=False)
            facts = {"event": event, "run_name": run_name, "step": step, "message": message, "time": time.time()}
            self._queue.put({"text": text, **facts})

    def close(self) -> None:
        """Waits a few seconds for the alerts that are not yet delivered."""
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(TIMEOUT_SECONDS)
        if self._thread.is_alive():
            warn(f"the webhook has not taken the run's last alert within {TIMEOUT_SECONDS:g} s ({self._trouble}).")

    def _post_all(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            wait=tenacity.wait_exponential(FIRST_PAUSE),
            stop=tenacity.stop_after_attempt(TRIES),
            before_sleep=self._note_trouble,
            reraise=True,
        )
        while alert := self._queue.get():
            self._trouble = NO_ANSWER
            try:
                retrying(self._post, json.dumps(alert).encode())
            except Exception as error:  # None may end the thread.
                warn(f"the alert '{alert['event']}' did not reach the webhook ({_reason(error)}).")

    def _note_trouble(self, state: tenacity.RetryCallState) -> None:
        if error := state.outcome and state.outcome.exception():
            self._trouble = _reason(error)

    def _post(self, body: bytes) -> None:
        self._address = self._address or webhook_address()
        request = urllib.request.Request(self._address, body, {"Content-Type": "application/json"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an error. urllib would follow it without the alert, and report success."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def _is_retryable(error: BaseException) -> bool:
    """Returns whether another try may work, which it will not once the server has refused the alert."""
    if isinstance(error, HTTPError):
        return error.code == 429 or error.code >= 500
    return not isinstance(error, InputError)


def _reason(error: BaseException) -> str:
    """Describes a failure without the library's or the server's own words, which can quote the address."""
    if isinstance(error, HTTPError):
        return f"it answered with the status {error.code}"
    if isinstance(error, InputError):
        return "it has no valid address"
    reason = getattr(error, "reason", error)
    return cause(reason) if isinstance(reason, ConnectionError | TimeoutError) else type(reason).__name__
