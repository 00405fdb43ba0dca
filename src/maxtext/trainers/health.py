"""Measures each layer's weights, gradient and update inside the training step."""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.layers.moe.balancing import ROUTERS, expert_counts
from maxtext.layers.statistics import StepTotals
from maxtext.metrics.health import Health, tensors
from maxtext.models.activations import ACTIVATIONS
from maxtext.models.aux import Aux
from maxtext.models.weights import Params


def squares(arrays: Params) -> Array:
    """Returns the float32 sum of squares of each of `tensors`: a stacked weight has one for each of its layers."""
    return _joined({name: _summed(name, _squared(x)) for name, x in arrays.items()})


def health(
    trained: Collection[str], gradient_squares: Array, old: Params, new: Params, aux: Aux, step: StepTotals
) -> Health:
    """Returns what a step knows of its layers. `gradient_squares` are those of the weights `trained`, unclipped."""
    records = step.config.record_internal_nn_metrics
    of_weights, of_updates = {}, {}
    for name, x in new.items():
        if records and name.startswith("layers.") and x is not old[name]:
            update = x.astype(jnp.float32) - old[name].astype(jnp.float32)
            of_weights[name], of_updates[name] = _both_summed(name, _squared(x), _squared(update))
        else:
            of_weights[name] = _summed(name, _squared(x))
    outputs = aux[ACTIVATIONS].reduction.summary(aux[ACTIVATIONS].values, step)
    names = tuple(sorted(new)), tuple(sorted(trained))
    found = Health(step.model, *names, _joined(of_weights), gradient_squares, outputs)
    if not records:
        return found

    def by_layer(names: Collection[str], sums: Array) -> Array:
        layers = np.array([-1 if each.layer is None else each.layer for each in tensors(step.model, sorted(names))])
        return jnp.sqrt(jnp.where(layers == np.arange(len(step.model.every_layer))[:, None], sums, 0).sum(1))

    norms = {
        "grad_norm": by_layer(trained, gradient_squares),
        "update_norm": by_layer(of_updates, _joined(of_updates)),
        "weight_norm": by_layer(new, found.weight_squares),
    }
    counts = dict(zip(aux[ROUTERS].layers, expert_counts(aux), strict=True)) if ROUTERS in aux else {}
    return replace(found, norms=norms, expert_counts=counts)


def _squared(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32))


def _summed(name: str, x: Array) -> Array:
    """Sums an array in the shape of the weight `name`, for each layer if that is stacked."""
    return x.sum(range(name.startswith("layers."), x.ndim)).ravel()


def _both_summed(name: str, first: Array, second: Array) -> tuple[Array, Array]:
    """Sums two arrays. A GPU makes them one complex sum, as a kernel with two would copy the weight that it updates."""

    def together(first: Array, second: Array) -> tuple[Array, Array]:
        both = _summed(name, jax.lax.complex(first, second))
        return both.real, both.imag

    def apart(first: Array, second: Array) -> tuple[Array, Array]:
        return _summed(name, first), _summed(name, second)

    return jax.lax.platform_dependent(first, second, cuda=together, default=apart)


def _joined(sums: Params) -> Array:
    """Concatenates the weights' sums. The barrier keeps XLA from reading the weights again for a total of them."""
    return jax.lax.optimization_barrier(jnp.concatenate([jnp.zeros(0), *(sums[name] for name in sorted(sums))]))
