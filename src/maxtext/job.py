"""Training from a notebook or a script, where the caller owns the loop. docs/python.md explains it."""

import atexit
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from maxtext.command import GC_THRESHOLD
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError, RunError, Stopped, warn
from maxtext.runtime import allocator, cluster, per_gpu
from maxtext.runtime.signals import stop_requests
from maxtext.trainers.pre_train.train import announce, check_installed, trainable


class Job:
    """A run, as `maxtext train FILE key=value ...` would start or resume it. Iterating over it trains.

    with maxtext.Job(model_name="qwen3-0.6b", steps=100) as job:
        for record in job:
            if record.get("learning/loss", math.inf) < 3:
                break
        logits = job.logits([[1, 2, 3]])
    """

    _open: ClassVar[dict[Path, "Job"]] = {}  # By the run's folder.

    def __init__(self, config_file: str | os.PathLike[str] | None = None, /, **settings: Any) -> None:
        file = [] if config_file is None else [os.fspath(config_file)]
        config = trainable(initialize([None, *file], **{key: _plain(value) for key, value in settings.items()}))
        if per_gpu.wanted(config.hardware, cluster.detect()):
            raise InputError("A Job cannot start a process for each GPU. Start them yourself, or set hardware=gpu.")
        check_installed(config)
        announce(config)
        if earlier := self._open.get(config.run_directory):  # As when a notebook's cell runs again.
            earlier.close()
        allocator.advise_huge_pages()
        gc.set_threshold(max(GC_THRESHOLD, gc.get_threshold()[0]))

        from maxtext.evaluation.sample import Scorer
        from maxtext.trainers.pre_train.loop import opened  # Now that the settings are good, as it loads JAX.

        self._resources, self._folder = ExitStack(), config.run_directory
        self._loop = self._resources.enter_context(opened(config, in_any_program=True))
        self._steps, self._unsaved = self._loop.steps(), False
        self._resources.callback(self._steps.close)
        self._scorer, self.config = Scorer(self._loop.job.program), self._loop.config
        self._open[self._folder] = self
        atexit.register(self._left_open)

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Each step's record, as in metrics_file. After a `break`, another loop goes on with the next step."""
        if self._closed and self.step < self.config.steps:
            raise RunError("This Job is closed. Make another with the same run_name to go on.")
        while not self._closed:
            # Signals wait for the end of the step, so that the weights and the place in the data stay in line.
            with stop_requests() as received:
                stepped = self._advance()
                if signal.SIGTERM in received and stepped:
                    self._loop.signals.append(signal.SIGTERM)
                    self._advance()  # It saves, and raises.
            if signal.SIGTERM in received:
                raise Stopped(signal.SIGTERM, "received SIGTERM in the last step.")
            if received:
                raise KeyboardInterrupt
            if stepped:
                yield dict(self._loop.record)

    @property
    def step(self) -> int:
        """The number of steps done."""
        return int(self._loop.state.step)

    @property
    def weights(self) -> dict[str, Any]:
        """Copies, by name, of the JAX arrays that an evaluation would score. A part's are stacked over its layers."""
        return {name: array.copy() for name, array in self._params.items()}

    def logits(self, tokens: Any) -> Any:
        """[row, token, vocab] in float32 for token ids [row, token], or [token, vocab] for one row."""
        return self._scorer(self._params, tokens)

    def save(self) -> None:
        """Writes a checkpoint of the last step, and waits until it is whole."""
        if not self.config.enable_checkpointing:
            raise InputError("save() needs enable_checkpointing=True.")
        if self._closed and self._unsaved:
            raise RunError("This Job is closed, so it can no longer save.")
        if self._unsaved:
            with self._working():
                self._loop.save()
            self._unsaved = False

    def close(self) -> None:
        """Saves as a finished run does, and frees the run's folder. Weights and logits can still be read."""
        if self._closed:
            return
        if self._loop.first < self.step == self.config.steps:  # The caller left the loop at the last step.
            self._advance()
        elif self.config.enable_checkpointing and self.config.save_checkpoint_on_completion:
            self.save()
        elif self._unsaved and self._loop.store:
            with self._working():
                self._loop.store.wait()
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
        self._loop.settle()
        return self._loop.job.program.for_evaluation(self._loop.state).params

    def _advance(self) -> bool:
        """False: there was no step left."""
        with self._working():
            if next(self._steps, None) is not None:
                self._loop.log.flush()
                self._unsaved = True
                return True
        self._unsaved &= not self.config.save_checkpoint_on_completion
        self._release()
        return False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A failure ends the run as it would end the command. The time in between is the caller's, and is no hang."""
        self._loop.watchdog.paused = False
        try:
            yield
        except BaseException as error:
            self._release(error)
            raise
        finally:
            self._loop.watchdog.paused = True

    def _left_open(self) -> None:
        """At Python's exit, when the threads that a save needs can no longer start."""
        if self._unsaved and self.config.enable_checkpointing:
            warn(f"the Job of {self._folder} was not closed, so its last steps may be unsaved. Use `with`, or close().")
        with suppress(RuntimeError):
            self._release()

    def _release(self, error: BaseException | None = None) -> None:
        self._open.pop(self._folder, None)
        atexit.unregister(self._left_open)
        self._resources.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    """Python's values as a YAML file would give them."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return "none" if value is None else os.fspath(value) if isinstance(value, os.PathLike) else value
