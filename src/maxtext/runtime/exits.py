"""Ends a process that cannot unwind its stack, after the run has had a moment to say why."""

import os
from collections.abc import Callable
from typing import NoReturn

from maxtext.errors import LOST_PEER

HANG, LOST_HOST = "hang", "lost host"
# Each is called with the event and its message. It must return within seconds, whatever the other threads are doing.
callbacks: list[Callable[[str, str], None]] = []


def exit_for_restart(event: str, message: str) -> NoReturn:
    """Calls the callbacks, and ends the process with the exit code that asks for a restart."""
    try:
        for callback in list(callbacks):
            callback(event, message)
    finally:
        os._exit(LOST_PEER)
