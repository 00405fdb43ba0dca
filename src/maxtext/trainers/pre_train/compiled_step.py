"""A compiled training step, together with its arguments that stay the same through a run."""

from typing import Any

import jax

from maxtext.data.batch import Batch
from maxtext.errors import note
from maxtext.trainers.pre_train.hyperparameters import takes_hyperparameters
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.start import load_params


class TrainStep:
    """A function of the state and the batch. It holds the job's hyperparameters, and loads any frozen models."""

    def __init__(self, compiled: jax.stages.Compiled, program: Program) -> None:
        def placed(value: Any) -> jax.Array:
            return jax.make_array_from_callback((), program.rules.sharding(), lambda _: value)

        self.compiled, self.hyperparameters = compiled, []
        if takes_hyperparameters(compiled):
            self.hyperparameters = [jax.tree.map(placed, program.hyperparameters)]
        for name, model in program.frozen_models.items():
            if model.params is None:
                note(f"loading the frozen model {name} from {model.source}")
                loaded = load_params(model.program, model.source)
                model.params = jax.device_put(loaded, jax.tree.map(lambda shape: shape.sharding, model.shapes))
        frozen = {name: model.params for name, model in program.frozen_models.items()}
        self.frozen = {"frozen": frozen} if frozen else {}

    def __call__(self, state: Any, batch: Batch) -> tuple[Any, Any]:
        return self.compiled(state, batch, *self.hyperparameters, **self.frozen)
