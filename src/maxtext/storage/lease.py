"""Keeps a second job from writing a run's checkpoints.

A file lock decides at once on one machine. Buckets and some mounts have no locks, so the job also renews a lease.
"""

import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from maxtext.errors import InputError, RunError, accessing, note
from maxtext.storage import access
from maxtext.storage.atomic import write_file

RENEW_SECONDS, EXPIRY_SECONDS, RELEASE_SECONDS = 10.0, 40.0, 3.0
LOCK, LEASE = ".lock", ".lease"


class Lease:
    """Holds the exclusive right to write a run's folder, and renews it in a background thread.

    The lease file is our own and not filelock's, as it must also work in buckets.
    """

    def __init__(self, run: Path, remedy: str = "use another run_name") -> None:
        self.remedy = remedy
        self.run, self.file, self.token, self.closed = run, file_of(run), uuid.uuid4().hex, threading.Event()
        self.lock: Any = None
        self.lost = False
        self.writing = threading.Lock()
        with accessing(place := f"base_output_directory: {run}"):
            try:
                self._acquire(place)
            except BaseException:
                self.close()
                raise
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def check(self) -> None:
        """Raises if another job holds the lease. One can have started in the same second, or while this one hung."""
        if (holder := self._holder()) and holder.get("token") != self.token:
            self.lost = True
            raise RunError(f"A job on {holder.get('host')} has taken over {self.run}, so this one saves no more.")

    def close(self) -> None:
        self.closed.set()
        release = threading.Thread(target=self._release, daemon=True)
        release.start()
        release.join(RELEASE_SECONDS)  # A lease that is not released expires.
        if self.lock:
            self.lock.release()

    def remove(self) -> None:
        """Releases the lease and deletes the lock file too."""
        if self.lock:
            with suppress(OSError):
                (self.run / LOCK).unlink()
        self.close()

    def _acquire(self, place: str) -> None:
        if not access.is_remote(self.run):
            self._take_file_lock(place)
        holder = self._holder()
        if holder and not (self.lock and holder.get("host") == socket.gethostname()):
            end = min(holder.get("time", 0), time.time()) + EXPIRY_SECONDS
            if time.time() < end:
                note(f"waiting up to {end - time.time():.0f} s to see whether a job on {holder.get('host')} still runs")
            while time.time() < end and (latest := self._holder()):
                if latest != holder:
                    raise self._taken_error(latest)
                time.sleep(RENEW_SECONDS / 10)
        self._renew()

    def _take_file_lock(self, place: str) -> None:
        """Locks the run's folder against other jobs, unless its file system has no locks."""
        import filelock  # Imported here, as commands that only look at a lease start faster without it.

        access.with_retries(place, partial(self.run.mkdir, parents=True, exist_ok=True))
        access.with_retries(place, lambda: (self.run / LOCK).open("a").close())  # Reports a folder that is read-only.
        # A soft lock, which filelock would fall back to, outlives a job that is killed on another host.
        lock = filelock.FileLock(self.run / LOCK, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise self._taken_error(self._holder()) from None
        except (OSError, NotImplementedError):
            return
        self.lock = lock

    def _release(self) -> None:
        with self.writing, suppress(Exception):
            if self._holder().get("token") == self.token:
                self.file.unlink()

    def _keep_renewing(self) -> None:
        while not self.closed.wait(RENEW_SECONDS):
            with self.writing, suppress(Exception):  # A save reports a store that fails, and a lease that is lost.
                if not self.closed.is_set():
                    self.check()
                    self._renew()

    def _renew(self) -> None:
        write_file(
            self.file, json.dumps({"token": self.token, "host": socket.gethostname(), "time": time.time()}).encode()
        )

    def _holder(self) -> dict[str, Any]:
        return holder_of(self.run)

    def _taken_error(self, holder: dict[str, Any]) -> InputError:
        place = f" on {holder['host']}" if "host" in holder else ""
        return InputError(f"Another job{place} is writing {self.run}. Stop it, or {self.remedy}.")


def is_held(run: Path) -> bool:
    """Returns whether a job has renewed the run's lease recently enough that it has not expired."""
    return time.time() < holder_of(run).get("time", 0) + EXPIRY_SECONDS


def holder_of(run: Path) -> dict[str, Any]:
    """Returns the lease as it was last renewed. It is empty if no job has one."""
    content = access.read(file_of(run))
    with suppress(ValueError, TypeError):
        holder = dict(json.loads(content or b""))
        return holder | {"time": float(holder["time"])} if "time" in holder else holder
    return {}


def file_of(run: Path) -> Path:
    return run / LEASE
