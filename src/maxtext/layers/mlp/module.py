"""The MLP's forward pass."""

from collections.abc import Callable

import jax
from jax import Array

from maxtext.kernels.target import Target
from maxtext.layers.mlp.keys import MlpOptions
from maxtext.layers.mlp.spec import MlpPart, mlp_weights
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.specs.model import ModelSpec

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "linear": lambda x: x,
}


def activated(names: tuple[str, ...], options: MlpOptions, up: Array, gate: Array | None = None) -> Array:
    """The hidden units. `names` are the gate's activation, if there is one, and the other's."""

    def one(name: str, x: Array) -> Array:
        return x * jax.nn.sigmoid(options.alpha * x) if name == "sigmoid" and options.alpha else ACTIVATIONS[name](x)

    hidden = one(names[-1], up.clip(-options.limit, options.limit) if options.limit else up)
    if gate is None:
        return hidden
    hidden = hidden + options.offset if options.offset else hidden
    return hidden * one(names[0], gate.clip(max=options.limit) if options.limit else gate)


def build(part: MlpPart) -> "Mlp":
    return Mlp(part.model, part.model.mlp_dim)


class Mlp(Declared):
    def __init__(self, spec: ModelSpec, hidden: int) -> None:
        super().__init__(spec, mlp_weights(spec, hidden))
        self.activations, self.options = spec.activations, spec.mlp_options

    def __call__(self, x: Array, target: Target | Context) -> Array:
        up, *gates = together(x, target, self.up, *([self.gate] if len(self.activations) == 2 else []))
        return self.down(activated(self.activations, self.options, up, *gates), target)
