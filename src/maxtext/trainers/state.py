"""Everything that a step changes."""

from typing import Any, NamedTuple

from jax import Array

from maxtext.models.weights import Params


class TrainState(NamedTuple):
    step: Array  # The number of steps done, which is also the number of the next one.
    params: Params
    opt_state: Any

    def replace(self, **fields: Any) -> "TrainState":
        """As on flax's states, which DiLoCo also takes."""
        return self._replace(**fields)
