"""The MLP's forward pass."""

from collections.abc import Callable

import jax
from jax import Array

from maxtext.kernels.target import Target
from maxtext.layers.mlp.spec import MlpPart, mlp_weights
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.specs.model import ModelSpec

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "linear": lambda x: x,
}


def build(part: MlpPart) -> "Mlp":
    return Mlp(part.model, part.model.mlp_dim)


class Mlp(Declared):
    def __init__(self, spec: ModelSpec, hidden: int) -> None:
        super().__init__(spec, mlp_weights(spec, hidden))
        self.activations = spec.activations

    def __call__(self, x: Array, target: Target | Context) -> Array:
        up, *gates = together(x, target, self.up, *([self.gate] if len(self.activations) == 2 else []))
        hidden = ACTIVATIONS[self.activations[-1]](up)
        for gate in gates:
            hidden *= ACTIVATIONS[self.activations[0]](gate)
        return self.down(hidden, target)
