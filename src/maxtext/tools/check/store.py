"""Writes, reads and deletes a file of each host where the run would be saved."""

import uuid
from collections.abc import Callable
from pathlib import Path

import jax

from maxtext.configs.schema import Config
from maxtext.errors import InputError, Unavailable, accessing
from maxtext.runtime import peers
from maxtext.storage import access, buckets
from maxtext.trainers.pre_train.outcome import Outcome

BYTES = 2**16
REMEDY = "Set base_output_directory to a folder or bucket that every host can write."


def outcome(config: Config) -> Outcome:
    """Tries the run's storage.

    Every host must call this, and each gets the same outcome. It makes no folder, and opens none of a run's files.
    """
    run, token = config.run_directory, peers.from_first_host(uuid.uuid4().hex)
    contents = token.encode() * (BYTES // len(token))
    written: list[Path] = []

    def file_of(process: int) -> Path:
        """Returns a process's test file. For a run with no folder yet, it lies in the nearest folder above."""
        folder = run if access.is_remote(run) else next(filter(access.exists, (run, *run.parents)))
        return folder / f".check-{token}-{process}"

    def write() -> None:
        with buckets.atomic_write(file := file_of(jax.process_index())) as temporary:
            temporary.write_bytes(contents)
        written.append(file)

    def read() -> None:
        if config.enable_checkpointing and not access.exists(file_of(0)):
            raise InputError("it does not see the first host's file, and checkpoints need a shared store.")
        if buckets.contents(written[0]) != contents:
            raise InputError(f"{written[0]} reads back changed.")

    def delete() -> None:
        while written:
            written.pop().unlink()

    def problem(action: Callable[[], None]) -> str | None:
        try:
            with accessing(run):
                action()
        except (InputError, Unavailable) as error:
            text = error.problem if isinstance(error, Unavailable) else str(error)
            text = f"cannot {action.__name__} a file: {text}"
            return f"process {jax.process_index()}: {text}" if peers.is_multi_process() else text
        return None

    try:
        problems = peers.gather(problem(write)) or peers.gather(problem(read))
    finally:  # Also when a signal ends the check.
        left = problem(delete)
    problems += peers.gather(left)
    return Outcome("store", not problems, problems[0] if problems else f"can write, read and delete for {run}", REMEDY)
