"""The MLP's forward pass."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from maxtext.layers.mlp.keys import MlpOptions
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.specs.model import ModelSpec

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "sigmoid": jax.nn.sigmoid,
    "linear": lambda x: x,
}


def activation(name: str, options: MlpOptions, x: Array) -> Array:
    return x * jax.nn.sigmoid(options.alpha * x) if name == "sigmoid" and options.alpha else ACTIVATIONS[name](x)


def activated(names: tuple[str, ...], options: MlpOptions, up: Array, gate: Array | None = None) -> Array:
    """Returns the hidden units. `names` are the gate's activation, if there is one, and the other's."""
    hidden = activation(names[-1], options, up.clip(-options.limit, options.limit) if options.limit else up)
    if gate is None:
        return hidden
    hidden = hidden + options.offset if options.offset else hidden
    return hidden * activation(names[0], options, gate.clip(max=options.limit) if options.limit else gate)


def mlp(model: ModelSpec, weights: Any, x: Array, context: Context) -> Array:
    """Applies an MLP whose weights come from `mlp_weights`."""
    projections = [weights.up, weights.gate] if len(model.activations) == 2 else [weights.up]
    hidden = activated(model.activations, model.mlp_options, *project_together(x, context, *projections))
    return weights.down(hidden, context)
