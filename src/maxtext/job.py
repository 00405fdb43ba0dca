"""Training from a notebook or a script, where the caller owns the loop. docs/python.md explains it."""

import atexit
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from maxtext.command import GC_THRESHOLD
from maxtext.configs.fields import VERBATIM
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError, RunError, Stopped, warn
from maxtext.runtime import allocator, cluster, per_gpu
from maxtext.runtime.signals import stop_requests
from maxtext.runtime.watchdog import IDLE
from maxtext.trainers.pre_train.train import announce, check_installed, trainable


class Job:
    """A run, as `maxtext train FILE key=value ...` would start or resume it. Iterating over it trains.

    with maxtext.Job(model_name="qwen3-0.6b", steps=100) as job:
        for record in job:
            if record.get("learning/loss", math.inf) < 3:
                break
        logits = job.logits([[1, 2, 3]])
    """

    _open: ClassVar[dict[Path, "Job"]] = {}  # The jobs that are open, by their run's folder.

    def __init__(self, config_file: str | os.PathLike[str] | None = None, /, **settings: Any) -> None:
        file = [] if config_file is None else [os.fspath(config_file)]
        typed = {key: _as_setting(key, value) for key, value in settings.items()}
        config = trainable(initialize([None, *file], **typed))
        if per_gpu.wanted(config.hardware, cluster.detect()):
            raise InputError("A Job cannot start a process for each GPU. Start them yourself, or set hardware=gpu.")
        check_installed(config)
        announce(config)
        if earlier := self._open.get(config.run_directory):  # As when a notebook's cell runs again.
            earlier.close()
        allocator.advise_huge_pages()
        gc.set_threshold(max(GC_THRESHOLD, gc.get_threshold()[0]))

        # These load JAX, so they wait until the settings are known to be good.
        from maxtext.evaluation.logits import LogitsFunction
        from maxtext.trainers.pre_train.loop import train_steps
        from maxtext.trainers.pre_train.start_up import open_run

        self._resources, self._folder = ExitStack(), config.run_directory
        self._run = self._resources.enter_context(open_run(config, embedded=True))
        self._steps = self._resources.enter_context(closing(train_steps(self._run, with_records=True)))
        self._logits = LogitsFunction(self._run.setup.program)
        self._unsaved = False  # Whether steps have been trained since the last save that this class knows of.
        self._idle = ExitStack()
        self._idle.enter_context(self._run.watchdog.pause(IDLE))
        self.config = self._run.config
        self._open[self._folder] = self
        atexit.register(self._close_at_exit)

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Trains, and yields each step's record. After a `break`, another loop goes on with the next step."""
        if self._closed and self.step < self.config.steps:
            raise RunError("This Job is closed. Make another with the same run_name to go on.")
        while not self._closed:
            # Signals wait for the end of the step, so that the weights and the position in the data stay in line.
            with stop_requests() as received:
                stepped = self._advance()
                if signal.SIGTERM in received and stepped:
                    self._run.stop.signals.append(signal.SIGTERM)
                    self._advance()  # It saves, and raises.
            if signal.SIGTERM in received:
                raise Stopped(signal.SIGTERM, "received SIGTERM in the last step.")
            if received:
                raise KeyboardInterrupt
            if stepped:
                yield dict(self._run.outputs.last_record)

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._run.stepper.steps_done

    @property
    def weights(self) -> dict[str, Any]:
        """Copies of the JAX arrays that an evaluation would score, by name. Layer weights are stacked."""
        return {name: array.copy() for name, array in self._params.items()}

    def logits(self, tokens: Any) -> Any:
        """Returns float32 logits: [sequence, token, vocab] for a batch of ids, or [token, vocab] for one sequence."""
        return self._logits(self._params, tokens)

    def save(self) -> None:
        """Writes a checkpoint of the last step, and waits until it is committed."""
        if not self.config.enable_checkpointing:
            raise InputError("save() needs enable_checkpointing=True.")
        if self._closed and self._unsaved:
            raise RunError("This Job is closed, so it can no longer save.")
        if self._unsaved:
            with self._working():
                self._run.checkpoints.save_now()
            self._unsaved = False

    def close(self) -> None:
        """Saves as a finished run does, and frees the run's folder. Weights and logits can still be read."""
        if self._closed:
            return
        if self._run.progress.first_step < self.step == self.config.steps:  # The caller left the loop at the last step.
            self._advance()
        elif self.config.enable_checkpointing and self.config.save_checkpoint_on_completion:
            self.save()
        elif self._unsaved and self.config.enable_checkpointing:
            with self._working():
                self._run.checkpoints.wait()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _closed(self) -> bool:
        return self._open.get(self._folder) is not self

    @property
    def _params(self) -> dict[str, Any]:
        return self._run.stepper.state_for_evaluation().params

    def _advance(self) -> bool:
        """Trains one step and returns True. If no step is left, it closes the job and returns False."""
        with self._working():
            if next(self._steps, None) is not None:
                self._unsaved = True
                return True
        if self.config.save_checkpoint_on_completion:
            self._unsaved = False
        self._release()
        return False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Closes the job if the block fails. The watchdog runs only in here, as other time is the caller's."""
        self._idle.close()
        try:
            yield
        except BaseException as error:
            self._release(error)
            raise
        finally:
            self._idle.enter_context(self._run.watchdog.pause(IDLE))

    def _close_at_exit(self) -> None:
        """Releases a job that is open at Python's exit. It cannot save, as threads can no longer start."""
        if self._unsaved and self.config.enable_checkpointing:
            warn(f"the Job of {self._folder} was not closed, so its last steps may be unsaved. Use `with`, or close().")
        with suppress(RuntimeError):
            self._release()

    def _release(self, error: BaseException | None = None) -> None:
        self._open.pop(self._folder, None)
        atexit.unregister(self._close_at_exit)
        self._resources.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


def _as_setting(key: str, value: Any) -> Any:
    """Converts a Python value to what a YAML file would give."""
    if isinstance(value, list | tuple):
        return [_as_setting(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None:
        return "" if key in VERBATIM else "none"  # In a template or a prompt, the word would be the user's text.
    return value
