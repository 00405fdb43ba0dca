"""Decides between steps, and between an evaluation's batches, whether a run must stop, or was asked to save."""

import signal

from maxtext.configs.schema import Config
from maxtext.errors import Stopped, StopRequested, note, warn
from maxtext.runtime import peers
from maxtext.runtime.watchdog import EVALUATING, TRAINING, Watchdog
from maxtext.trainers.pre_train.checkpointer import Checkpointer
from maxtext.trainers.pre_train.run_outputs import RunOutputs


class StopConditions:
    """Raises on a request, a signal, a failed writer or a failed save. Each lasts, so every later check raises too."""

    def __init__(self, config: Config, outputs: RunOutputs, checkpoints: Checkpointer, watchdog: Watchdog) -> None:
        self._config, self._outputs, self._checkpoints = config, outputs, checkpoints
        self.watchdog = watchdog
        self.signals: list[int] = []  # The signals that have asked this host to stop.

    def check(self, step: int, activity: str = TRAINING) -> None:
        """Raises if this host must stop, and tells the watchdog that the run has reached this step."""
        self.watchdog.progress(step, activity)
        self.check_outputs()
        config = self._config
        advice = (
            f"Continue with run_name={config.run_name}." if config.enable_checkpointing else "Checkpointing is off."
        )
        if self._outputs.monitor.stop_requested:  # This comes first, as a launcher would restart after a signal.
            raise StopRequested(f"maxtext control asked for it. {advice}")
        if self.signals:
            raise Stopped(self.signals[0], f"received {signal.Signals(self.signals[0]).name}. {advice}")

    def check_on_all_hosts(self, step: int) -> None:
        """Raises on every host if any of them must leave an evaluation. Every host must call this."""
        with peers.synchronized_errors():
            self.check(step, EVALUATING)

    @property
    def wants_save(self) -> bool:
        """Whether this host has been asked for a checkpoint, and has yet to tell the others."""
        return self._outputs.monitor.wants_save

    def agree_on_save(self, step: int) -> None:
        """Makes all hosts save after this step, if any has been asked for a checkpoint. Every host must call this."""
        if not peers.gather(self._outputs.monitor.take_save() or None):
            return
        if self._config.enable_checkpointing:
            note(f"saving after step {step}, on request")
            self._checkpoints.requested = True
        else:
            warn("SIGUSR1 asks for a checkpoint, but enable_checkpointing=false. The run goes on without one.")

    def check_outputs(self) -> None:
        """Raises if this host has failed to write metrics or a checkpoint."""
        self._outputs.check()
        self._checkpoints.check()
