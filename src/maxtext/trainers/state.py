"""Everything that a step changes."""

from typing import Any, NamedTuple

from jax import Array

from maxtext.models.weights import Params


class TrainState(NamedTuple):
    step: Array  # The number of steps done, which is also the number of the next one.
    params: Params
    opt_state: Any
