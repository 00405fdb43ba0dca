"""Measures each layer's weights, gradient and update inside the training step."""

from collections.abc import Mapping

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
    sums = [
        jnp.square(x.astype(jnp.float32)).sum(range(name.startswith("layers."), x.ndim)).ravel()
        for name, x in sorted(arrays.items())
    ]
    return jnp.concatenate(sums) if sums else jnp.zeros(0)


def health(gradients: Params, scale: Array, old: Params, new: Params, aux: Aux, step: StepTotals) -> Health:
    """Returns what a step knows of its layers. Its gradient before clipping is `gradients / scale`."""
    stream = aux[ACTIVATIONS]
    found = Health(
        step.model,
        tuple(sorted(new)),
        tuple(sorted(gradients)),
        squares(new),
        squares(gradients),
        stream.reduction.summary(stream.values, step),
    )
    if not step.config.record_internal_nn_metrics:
        return found

    def by_layer(arrays: Mapping[str, Array], sums: Array) -> Array:
        layers = np.array([-1 if each.layer is None else each.layer for each in tensors(step.model, sorted(arrays))])
        return jnp.sqrt(jnp.where(layers == np.arange(len(step.model.every_layer))[:, None], sums, 0).sum(1))

    changed = [name for name in new if name.startswith("layers.") and new[name] is not old[name]]
    updates = {name: new[name].astype(jnp.float32) - old[name].astype(jnp.float32) for name in changed}
    norms = {
        "grad_norm": by_layer(gradients, found.gradient_squares) / scale,
        "update_norm": by_layer(updates, squares(updates)),
        "weight_norm": by_layer(new, found.weight_squares),
    }
    counts = dict(zip(aux[ROUTERS].layers, expert_counts(aux), strict=True)) if ROUTERS in aux else {}
    return found.with_layers(norms, counts)
