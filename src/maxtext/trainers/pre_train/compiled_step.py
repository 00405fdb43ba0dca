"""A compiled training step, together with its arguments that stay the same through a run."""

from typing import Any

import jax

from maxtext.data.batch import Batch
from maxtext.trainers.pre_train import frozen_weights
from maxtext.trainers.pre_train.program import Program


class TrainStep:
    """A function of the state and the batch. It holds the job's hyperparameters, and loads any frozen models."""

    def __init__(self, compiled: jax.stages.Compiled, program: Program) -> None:
        def placed(value: Any) -> jax.Array:
            return jax.make_array_from_callback((), program.rules.sharding(), lambda _: value)

        self.compiled, self.hyperparameters = compiled, jax.tree.map(placed, program.hyperparameters)
        frozen_weights.load(program)
        frozen = {name: model.params for name, model in program.frozen_models.items()}
        self.frozen = {"frozen": frozen} if frozen else {}

    def __call__(self, state: Any, batch: Batch) -> tuple[Any, Any]:
        return self.compiled(state, batch, self.hyperparameters, **self.frozen)
