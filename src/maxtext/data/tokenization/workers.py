"""Tokenizes batches of text ahead of their use: on a thread, or in `grain_worker_count` processes.

The processes are plain subprocesses on pipes, because the libraries' pools do not end with the trainer. Ten seconds
after a SIGKILL of the parent, as from the out-of-memory killer, both of two workers were still alive with
concurrent.futures and with loky 3.7, and neither of ours was. With spawn, concurrent.futures also runs the user's
script again in each worker, and fork is unsafe once JAX has threads.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from maxtext.data.readers.files import prefetched
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import RunError
from maxtext.runtime.signals import shielding_children

T = TypeVar("T")


class Workers:
    """A pool that tokenizes on one thread, or in so many `processes`."""

    def __init__(self, tokenizer: Tokenizer, processes: int) -> None:
        self.tokenizer, self.depth = tokenizer, max(processes, 1)
        self.pool = ThreadPoolExecutor(self.depth)
        self.processes = [_start(tokenizer) for _ in range(processes)]
        self.idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for process in self.processes:
            self.idle.put(process)

    def tokenized(self, jobs: Iterable[tuple[T, Sequence[Any]]]) -> Iterator[tuple[T, list[Any]]]:
        """Tokenizes jobs, each a label with its texts, and yields each label with its ids in the same order."""
        return prefetched(lambda job: (job[0], self._documents(job[1])), jobs, self.pool, self.depth)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.kill()
            process.wait()

    def _documents(self, texts: Sequence[str]) -> list[Any]:
        if not self.processes:
            return self.tokenizer.documents(texts)
        process = self.idle.get()
        try:
            _send(texts, process.stdin)
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RunError("A tokenizing process has died. If memory ran out, lower grain_worker_count.") from error
        finally:
            self.idle.put(process)


def _start(tokenizer: Tokenizer) -> Any:
    """Starts a worker in a session of its own, so that signals to the trainer's process group miss it."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with shielding_children():
        process = subprocess.Popen([sys.executable, "-m", __name__], env=variables, start_new_session=True, **pipes)
    _send(tokenizer.config, process.stdin)
    return process


def _send(message: Any, pipe: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    """Runs a worker until its pipe closes, which happens however the trainer ends."""
    tokenizer = Tokenizer(pickle.load(sys.stdin.buffer), quiet=True)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            _send(tokenizer.documents(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    os._exit(0)


if __name__ == "__main__":
    _serve()
