"""Saves a run's state with Orbax, under flat names, whatever the mesh or `scan_layers`.

Each host writes its own part in the background. When all have, the first host commits the step, and only then prunes.
"""

import asyncio
import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from maxtext.checkpoint import orbax_buckets
from maxtext.checkpoint.manifest import CURSOR, MANIFEST, sealed
from maxtext.checkpoint.replicas import ReplicaCheck
from maxtext.checkpoint.restoring import AVERAGED, by_name
from maxtext.checkpoint.steps import COMMIT, Steps
from maxtext.configs.schema import Checkpointing
from maxtext.errors import (
    START_AGAIN,
    Corrupted,
    InputError,
    RunError,
    SaveFailed,
    Unavailable,
    cause,
    is_retryable,
    warn,
)
from maxtext.runtime import peers
from maxtext.storage import access
from maxtext.storage.atomic import write_file

# Orbax logs each failure with several tracebacks before it raises it. We report what it raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)

TIMEOUT_SECONDS = 1200
CHUNK_BYTES = 2**24  # A chunk is read whole, so this bounds the memory of average and export.
INTACT = "Earlier checkpoints are intact"


def _unraisable_hook(event: Any, report: Any = sys.unraisablehook) -> None:
    """Hides the tracebacks of the writes that Orbax abandons when it closes its event loop after a failure."""
    abandoned = "orbax" in getattr(getattr(event.object, "cr_code", None), "co_filename", "")
    if not abandoned and not (event.object is None and str(event.exc_value) == "Event loop is closed"):
        report(event)


class Store:
    """Writes the checkpoints of one run. Every host makes one, and calls `save` and `wait` at the same points."""

    def __init__(
        self,
        folder: Path,
        config: Checkpointing,
        manifest: dict[str, Any],
        first: int | None = None,
        files: dict[str, bytes] | None = None,
        on_end: Callable[[int, BaseException | None], None] = lambda step, failure: None,
        exact_replicas: bool = True,
    ) -> None:
        """Opens the folder for a run that starts at step `first`. Each checkpoint gets a copy of the `files`.

        `on_end` is told of each step that is committed, and of each attempt that fails. With `exact_replicas`, a state
        whose replicas differ is corrupt, and is not saved.
        """
        self.files, self.on_end, self.replicas = files or {}, on_end, ReplicaCheck(stops=exact_replicas)
        self.folder, self.config, self.manifest, self.is_primary = folder, config, manifest, jax.process_index() == 0
        self.timeout = config.async_checkpointing_timeout_secs or TIMEOUT_SECONDS
        self.thread: threading.Thread | None = None
        self.failure: BaseException | None = None
        self.deadline = 0.0
        self.rewind_targets = range(0)  # The next save prunes no checkpoint that a rewind to these steps needs.
        self.start_at(first)
        # Where replicas may differ, the first is written whole, as the manifest has its checksum.
        arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=exact_replicas and jax.default_backend() != "gpu")
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        self.orbax = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        sys.unraisablehook = _unraisable_hook
        if access.is_remote(folder):
            orbax_buckets.configure(str(folder).partition("://")[0])

    def start_at(self, first: int | None) -> None:
        """Lists the folder for a run that goes on from step `first`, and removes what is left of unfinished saves."""
        folder = self.folder
        with peers.synchronized_errors():
            if self.is_primary:
                self.steps = Steps(folder)
                newest = max(self.steps.committed, default=-1)
                if first is not None and newest >= first:
                    raise Unavailable(f"{folder} has step {newest}, which it did not list a moment ago", START_AGAIN)
                self.steps.check_unknown_folders(first or 0)
                self.steps.sweep()
        self.saved = set(peers.from_first_host(self.steps.committed if self.is_primary else None))

    def wait_without_retry(self) -> None:
        """Waits for the save in the background. Its failure is only a warning, for a run that is about to go back."""
        try:
            self.wait()
        except SaveFailed as error:
            warn(f"{error.problem}. The run goes back to one of them.")
            self.failure = None

    def discard_from(self, first: int) -> int | None:
        """Removes the checkpoints from step `first` on. No save may be under way.

        On the first host, it returns the newest step that is left, if any.
        """
        with peers.synchronized_errors():
            if self.is_primary:
                self.steps.discard_from(first)
        return max(self.steps.committed, default=None) if self.is_primary else None

    def save(
        self, step: int, state: Any, cursor: dict[str, int], averaged: dict[str, Any] | None = None, wait: bool = False
    ) -> bool:
        """Starts a save, and returns once the arrays are off the devices. The result is False for a saved step.

        A retry needs `state`, so this waits for the end of any save that a later step cannot replace.
        """
        try:
            self.wait()
        except SaveFailed as error:
            warn(f"{error.problem}. Saving step {step} now.")
            wait = True
        if step in self.saved:
            self.failure = None
            self.on_end(step, None)
            return False
        arrays = by_name(state) | {AVERAGED + name: x for name, x in (averaged or {}).items()}
        arrays = {name: x if isinstance(x, jax.Array) else jax.device_put(x) for name, x in arrays.items()}
        try:
            array_checksums = self.replicas.checksums(arrays)
        except Corrupted as error:
            self.failure = error  # Every later save raises it too.
            raise
        files = self.files | {
            CURSOR: json.dumps(cursor).encode(),
            MANIFEST: sealed(self.manifest, array_checksums, cursor),
        }
        period = self.config.keep_checkpoint_period
        wait = wait or not self.config.async_checkpointing or bool(period and step % period == 0)
        temporary = self._begin(step)

        def attempt() -> None:
            self._start(step, temporary, arrays, files)
            if wait:
                self.wait()

        try:
            access.retrying(SaveFailed, time.monotonic() + access.retry_limit(), peers.from_first_host)(attempt)
        except SaveFailed as error:
            self.failure = Unavailable(error.problem, error.advice)
            raise self.failure from error
        return True

    def check(self) -> None:
        """Raises the failure of a save that runs in the background."""
        if not self.failure and self.thread and self.thread.is_alive() and time.monotonic() >= self.deadline:
            self.failure = Unavailable(
                f"Saving to {self.folder} took more than async_checkpointing_timeout_secs={self.timeout}. {INTACT}",
                START_AGAIN,
            )
        if self.failure:
            raise self.failure

    def wait(self) -> None:
        with peers.synchronized_errors():
            self.close()

    def close(self) -> None:
        if self.thread:
            self.thread.join(self.deadline - time.monotonic())
        self.check()

    def _begin(self, step: int) -> Path:
        with peers.synchronized_errors():
            name = self.steps.begin(step) if self.is_primary else ""
            if name is None:
                raise RunError(f"Another job has written step {step} of {self.folder}, so this one saves no more.")
        return self.folder / peers.from_first_host(name)

    def _start(self, step: int, temporary: Path, arrays: dict[str, jax.Array], files: dict[str, bytes]) -> None:
        """Starts one attempt in a thread. A retry writes the same bytes, so late writes of the last do no harm."""
        copied = threading.Event()
        handed = [arrays]  # The thread pops them, so that it keeps no reference once they are copied.
        rewind_targets = self.rewind_targets
        chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))

        def work() -> None:
            try:
                with peers.synchronized_errors("saving"), self._reporting(step, copied):
                    items = epath.Path(str(temporary / "items"))
                    writes = asyncio.run(self.orbax.async_save(items, args=ocp.args.PyTreeSave(handed.pop(), chunks)))
                    copied.set()
                    for each in writes or ():
                        each.result()
                with peers.synchronized_errors("saving"), self._reporting(step, copied):
                    if self.is_primary:
                        self._commit(step, temporary, files)
                self.saved.add(step)
                self.on_end(step, None)
                with peers.synchronized_errors("saving"):
                    if self.is_primary:
                        self._prune(rewind_targets)
            except Exception as error:
                if self.is_primary and not isinstance(error, Unavailable):
                    with suppress(Exception):  # A full disk gets its space back.
                        self.steps.sweep()
                self.on_end(step, error)
                self.failure = self.failure or error

        self.failure, self.deadline = None, time.monotonic() + self.timeout
        self.thread = threading.Thread(target=work, daemon=True)
        self.thread.start()
        with peers.synchronized_errors():
            if not copied.wait(self.timeout):
                self.check()

    def _commit(self, step: int, temporary: Path, files: dict[str, bytes]) -> None:
        def merge(items: Path) -> None:
            self.orbax.finalize(epath.Path(str(items)))
            if not access.exists(items / "manifest.ocdbt"):  # Orbax takes a listing that failed for an empty one.
                raise ConnectionError("the hosts' parts were not listed")

        access.with_retries(temporary, partial(merge, temporary / "items"))
        for name, content in ({f"items/{COMMIT}": b""} | files).items():
            write_file(temporary / name, content)
        self.steps.commit(step)

    def _prune(self, rewind_targets: range) -> None:
        try:
            if newest := self.config.max_num_checkpoints_to_keep:
                self.steps.prune(newest, self.config.keep_checkpoint_period, rewind_targets)
            self.steps.sweep()
        except InputError as error:
            raise RunError(f"Removing an old checkpoint failed: {error}") from error

    @contextmanager
    def _reporting(self, step: int, copied: threading.Event) -> Iterator[None]:
        failed = f"Saving step {step} to {self.folder} failed"
        try:
            yield
        except Unavailable as error:  # It has been tried again already.
            raise Unavailable(f"{failed}: {error.problem}. {INTACT}", START_AGAIN) from error
        except Exception as error:  # Orbax passes on whatever its storage layers raise.
            if is_retryable(error):
                raise SaveFailed(f"{failed}: {cause(error)}. {INTACT}", START_AGAIN) from error
            reason = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
            raise RunError(f"{failed}: {cause(reason)}. {INTACT}.") from error
        finally:
            copied.set()
