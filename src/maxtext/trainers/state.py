"""Everything that a step changes."""

from typing import Any, NamedTuple

from jax import Array

from maxtext.models.weights import Params


class TrainState(NamedTuple):
    step: Array  # The number of steps done, which is also the number of the next one.
    params: Params
    opt_state: Any

    def replace(self, **fields: Any) -> "TrainState":
        """Returns a copy with these fields changed, as flax's train states do. DiLoCo takes either kind."""
        return self._replace(**fields)
