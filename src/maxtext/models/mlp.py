"""The feed-forward layer, gated if it has two activations."""

from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from maxtext.kernels.target import Target
from maxtext.models.linear import Linear, together
from maxtext.models.weights import matrix_init
from maxtext.specs.model import ModelSpec

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "linear": lambda x: x,
}


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, hidden: int) -> None:
        self.activations = spec.activations
        width = spec.emb_dim
        init = matrix_init(spec, width, truncated=True)
        if len(spec.activations) == 2:
            self.gate = Linear(spec, "mlpwi_0", init, embed=width, mlp=hidden)
        self.up = Linear(spec, "mlpwi_1", init, embed=width, mlp=hidden)
        self.down = Linear(spec, "mlpwo", matrix_init(spec, hidden, truncated=True), mlp=hidden, embed=width)

    def __call__(self, x: Array, target: Target) -> Array:
        up, *gates = together(x, target, self.up, *([self.gate] if len(self.activations) == 2 else []))
        hidden = ACTIVATIONS[self.activations[-1]](up)
        for gate in gates:
            hidden *= ACTIVATIONS[self.activations[0]](gate)
        return self.down(hidden, target)
