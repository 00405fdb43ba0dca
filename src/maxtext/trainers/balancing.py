"""The routers' losses and metrics, from the sums that each layer gives for each row.

A balancing loss multiplies an expert's share of choices by its share of probability, over a group of rows. Groups are
a setting, so neither the mesh nor accumulation changes the loss.
"""

import jax.numpy as jnp
from jax import Array

from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.moe.router import RouterSums
from maxtext.specs.balancing import Balancing


def balance_terms(sums: RouterSums, real: Array, moe: MoeSpec, balancing: Balancing) -> Array:
    """For each layer, the sum over the groups in these rows. `real` is the number of real tokens in each row."""
    counts, probabilities = (_by_group(x, balancing) for x in (sums.counts, sums.probabilities))
    tokens = jnp.maximum(_by_group(real[None, :, None], balancing), 1)
    layers = len(counts)
    if balancing.form == "huggingface":  # All layers are one pool. Each is given its part of the product.
        return moe.experts * (counts.mean(0) / tokens * probabilities / tokens).sum((1, 2)) / layers
    terms = moe.experts / moe.top_k * counts * probabilities / tokens
    if balancing.form.startswith("olmo"):
        return terms.sum((1, 2))
    scale = {"maxtext": 1 / layers, "switch": moe.top_k / layers, "deepseek": 1}[balancing.form]
    return scale * (terms / tokens).sum((1, 2))


def balance_divisor(real: Array, divisor: Array, balancing: Balancing) -> Array:
    """What a step's terms are divided by: the cross-entropy's `divisor` in OLMo-core, else the number of groups."""
    if balancing.form.startswith("olmo"):
        return divisor
    return jnp.maximum((_by_group(real[None, :, None], balancing) > 0).sum(), 1)


def router_stats(sums: RouterSums, real: Array, divisor: Array, moe: MoeSpec, balancing: Balancing) -> dict[str, Array]:
    """Each is [layer], over a whole step."""
    layers, _, experts = sums.counts.shape
    by_rank = sums.counts.reshape(layers, -1, balancing.metric_ranks, experts).sum(1)
    return {
        "balance": balance_terms(sums, real, moe, balancing) / balance_divisor(real, divisor, balancing),
        "router_z": sums.z.sum(1) / divisor,
        "imbalance": _imbalance(by_rank).max(1),
        "global_imbalance": _imbalance(by_rank.sum(1)),
        "dropped": sums.dropped.sum(1) / jnp.maximum(real.sum() * moe.top_k, 1),
    }


def bias_update(sums: RouterSums, rate: float | Array) -> Array:
    """[layer, expert]: towards the experts that were chosen less than the mean."""
    load = sums.counts.sum(1)
    return rate * jnp.sign(load.mean(1, keepdims=True) - load)


def _by_group(x: Array, balancing: Balancing) -> Array:
    """[layer, row, n] to [layer, group, n]. Local balancing deals each run of rows out to the ranks in turn."""
    layers, _, width = x.shape
    return (
        x.reshape(layers, -1, balancing.rows // balancing.ranks, balancing.ranks, width)
        .sum(2)
        .reshape(layers, -1, width)
    )


def _imbalance(load: Array) -> Array:
    return load.max(-1) * load.shape[-1] / jnp.maximum(load.sum(-1), 1)
