"""Traces chosen steps for XProf."""

from typing import Any

import jax

from maxtext.configs.schema import Run
from maxtext.errors import InputError, note


class Profiler:
    """Starts and stops JAX's profiler at the steps that the config names."""

    def __init__(self, config: Run, first_step: int) -> None:
        self.config, self.start, self.tracing = config, first_step + config.skip_first_n_steps_for_profiler, False
        if config.profiler and not first_step and self.start >= config.steps:
            raise InputError(f"skip_first_n_steps_for_profiler={self.start} leaves no step to trace. Lower it.")

    def before(self, step: int, state: Any) -> None:
        """Starts or ends a trace, once the device has caught up with the steps before this one."""
        since, period = step - self.start, self.config.profile_periodically_period
        if not self.config.profiler or since < 0:
            return
        phase = since % period if period > 0 else since
        if phase in (0, self.config.profiler_steps):
            jax.block_until_ready(state)
            self.close()
        if phase == 0:
            jax.profiler.start_trace(self.config.tensorboard_dir)
            self.tracing = True

    def close(self) -> None:
        if self.tracing:
            jax.profiler.stop_trace()
            self.tracing = False
            note(f"wrote a profile under {self.config.tensorboard_dir}")
