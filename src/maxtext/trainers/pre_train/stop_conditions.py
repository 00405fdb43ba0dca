"""Decides between steps, and between an evaluation's batches, whether a run must stop."""

import signal

from maxtext.configs.schema import Config
from maxtext.errors import Stopped
from maxtext.runtime import peers
from maxtext.runtime.watchdog import Watchdog
from maxtext.trainers.pre_train.checkpointer import Checkpointer
from maxtext.trainers.pre_train.run_outputs import RunOutputs


class StopConditions:
    """Raises on a signal, a failed writer or a failed save. Each of these lasts, so every later check raises too."""

    def __init__(self, config: Config, outputs: RunOutputs, checkpoints: Checkpointer, watchdog: Watchdog) -> None:
        self._config, self._outputs, self._checkpoints = config, outputs, checkpoints
        self.watchdog = watchdog
        self.signals: list[int] = []  # The signals that have asked this host to stop.

    def check(self, step: int) -> None:
        """Raises if this host must stop, and tells the watchdog that the run has reached this step."""
        self.watchdog.progress(step)
        self.check_outputs()
        if self.signals:
            name, config = signal.Signals(self.signals[0]).name, self._config
            if config.enable_checkpointing:
                raise Stopped(self.signals[0], f"received {name}. Continue with run_name={config.run_name}.")
            raise Stopped(self.signals[0], f"received {name}. Checkpointing is off.")

    def check_on_all_hosts(self, step: int) -> None:
        """Raises on every host if any of them must stop. Every host must call this."""
        with peers.synchronized_errors():
            self.check(step)

    def check_outputs(self) -> None:
        """Raises if this host has failed to write metrics or a checkpoint."""
        self._outputs.check()
        self._checkpoints.check()
