"""Lets the runs of a sweep share a compiled step, where they differ only in their `Hyperparameters`."""

import jax

from maxtext.trainers.pre_train import remat_fallback
from maxtext.trainers.pre_train.hyperparameters import runtime_rates
from maxtext.trainers.pre_train.program import Program

NOT_COMPILED_IN = {"run_name", "wandb_run_name", "init_weights_seed", "data_shuffle_seed"}
KEPT = 8  # The newest steps. Each holds some of a device's memory.


class SharedSteps:
    def __init__(self) -> None:
        self.steps: dict[str, jax.stages.Compiled] = {}

    def compiled(self, program: Program) -> jax.stages.Compiled:
        config = program.config
        key = str(program.pending_sync) + config.model_dump_json(exclude=NOT_COMPILED_IN | runtime_rates(config))
        if key not in self.steps:
            self.steps = dict([*self.steps.items()][1 - KEPT :]) | {key: remat_fallback.compile_train_step(program)[1]}
        return self.steps[key]
