"""Lets the runs of a sweep share a compiled step, where they differ only in their `Hyperparameters`."""

import jax

from maxtext.trainers.pre_train import remat_fallback
from maxtext.trainers.pre_train.hyperparameters import runtime_rates
from maxtext.trainers.pre_train.program import Program

NOT_COMPILED_IN = {"run_name", "wandb_run_name", "init_weights_seed", "data_shuffle_seed"}
MAX_STEPS = 8  # Each compiled step holds some of a device's memory, so only the newest are kept.


class SharedSteps:
    """A cache of compiled training steps, by the settings that are compiled into them."""

    def __init__(self) -> None:
        self.steps: dict[str, jax.stages.Compiled] = {}

    def compiled(self, program: Program) -> jax.stages.Compiled:
        """Returns a program's compiled step, and compiles it if no earlier run has."""
        config = program.config
        key = str(program.pending_sync) + config.model_dump_json(exclude=NOT_COMPILED_IN | runtime_rates(config))
        if key not in self.steps:
            _, self.steps[key] = remat_fallback.compile_train_step(program)
            if len(self.steps) > MAX_STEPS:
                del self.steps[next(iter(self.steps))]
        return self.steps[key]
