"""Finds which of a job's files this machine can see. Only those are checked."""

import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from maxtext.errors import CommandError, note
from maxtext.storage import access, globs, hub
from maxtext.storage.paths import user_path

ANSWER_SECONDS = 15


def exists(pattern: str) -> bool:
    """Returns whether a path or a glob names anything. Megatron's shards can be named without their suffix."""
    return bool(access.exists(user_path(pattern)) or globs.matches(pattern) or globs.matches(f"{pattern}.idx"))


class VisibleFiles:
    """The files that this machine sees as the job will, and the keys whose files it does not."""

    def __init__(self, shared: Iterable[Path] = (), online: bool = False) -> None:
        """Takes the `shared` folders, in which a missing file is missing for the job too.

        If `online`, stores may be asked.
        """
        self.shared, self.online = tuple(shared), online
        self.misses_a_file = False
        self.answers: dict[str, bool] = {}
        self.unseen: dict[str, None] = {}  # Keys, in order.

    def sees(self, key: str, pattern: str) -> bool:
        """Returns whether the job will find at this path or glob what is there now, which may be nothing."""
        if "://" in pattern:
            seen = self.online and self._answers(pattern)
        elif exists(pattern):
            seen = True
        else:
            seen = self.shares(pattern)
            if seen and key:
                self.misses_a_file = True
        if not seen and key:
            self.unseen[key] = None
        return seen

    def shares(self, pattern: str) -> bool:
        """Returns whether a path lies in a folder that the job shares with this machine."""
        return any(user_path(pattern).absolute().is_relative_to(folder) for folder in self.shared)

    def note_unseen(self) -> None:
        if self.unseen:
            note(f"not checked, as this machine does not see their files: {', '.join(self.unseen)}")

    def _answers(self, url: str) -> bool:
        """Returns whether a bucket or a model on the hub can be read here. The job may have other credentials."""
        store = url if url.startswith(hub.PREFIX) else re.sub(r"(://[^/]*).*", r"\1", url, flags=re.DOTALL)

        def ask() -> None:
            with access.without_retries(), suppress(CommandError):
                if store.startswith(hub.PREFIX):
                    self.answers[store] = bool(hub.locate(store, "config.json"))
                else:
                    self.answers[store] = access.exists(user_path(store))

        if store not in self.answers:
            self.answers[store] = False
            # A client that has no network or no credentials can retry for minutes.
            (thread := threading.Thread(target=ask, daemon=True)).start()
            thread.join(ANSWER_SECONDS)
        return self.answers[store]
