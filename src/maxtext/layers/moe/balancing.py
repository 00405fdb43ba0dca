"""The routers' losses and metrics, from the sums that each layer gives for each sequence.

A balancing loss multiplies an expert's share of choices by its share of probability, over a group of sequences. Groups
are a setting, so neither the mesh nor accumulation changes the loss. With the previous step's shares of choices, the
loss is linear in this step's probabilities, so each micro-batch adds its part of the global batch's loss by itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.configs.schema import Config
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.statistics import Reduction, StepTotals
from maxtext.models.aux import Aux
from maxtext.parallel.rules import vmap_all_gather
from maxtext.specs.balancing import Balancing
from maxtext.specs.balancing import balancing as balancing_of
from maxtext.specs.names import ROUTER_BIAS

ROUTERS = "routers"  # The name under which layers report their `RouterSums`.


class RouterSums(NamedTuple):
    """One layer's sums over the real tokens of each sequence. A loss can then group the sequences as it likes."""

    counts: Array  # [sequence, expert]: how often each expert was chosen.
    probabilities: Array  # [sequence, expert]: over all experts, whatever the pool.
    z: Array  # [sequence]: the squared log-partition of the logits.
    dropped: Array  # [sequence]: the choices beyond an expert's capacity.

    def joined(self) -> Array:
        """Returns the sums side by side in one array, as each array that a layer reports costs a kernel launch."""
        return jnp.concatenate([self.counts, self.probabilities, self.z[..., None], self.dropped[..., None]], axis=-1)

    @classmethod
    def split(cls, joined: Array) -> "RouterSums":
        """Undoes `joined`."""
        counts, probabilities = jnp.split(joined[..., :-2], 2, axis=-1)
        return cls(counts, probabilities, joined[..., -2], joined[..., -1])


class RouterLosses(Reduction):
    """Turns joined `RouterSums` into the balancing loss, the router z-loss, their metrics and the bias update."""

    is_loss, per_token = True, False

    def loss(self, rows: Array, tokens: Array, step: StepTotals) -> Any:
        groups, total = balancing_of(step.config, step.layout), jnp.zeros(())
        assert step.model.moe
        if groups.z_weight:
            total += groups.z_weight * RouterSums.split(rows).z.sum()
        if groups.weight and groups.previous_step:
            terms = previous_step_terms(RouterSums.split(rows), step, groups).sum()
            total += groups.weight * terms * (step.divisor / balance_divisor(step.tokens, step.divisor, groups))
        elif groups.weight:
            own = len(tokens)
            if own % groups.sequences:  # These are one data replica's sequences, and a group has other replicas' too.
                rows, tokens = vmap_all_gather("data", rows, 1), vmap_all_gather("data", tokens, 0)
            terms = balance_terms(RouterSums.split(rows), tokens, step.model.moe, groups).sum() * (own / len(tokens))
            total += groups.weight * terms * (step.divisor / balance_divisor(step.tokens, step.divisor, groups))
        return total

    def summary(self, rows: Array, step: StepTotals) -> dict[str, Array]:
        assert step.model.moe
        groups, sums = balancing_of(step.config, step.layout), RouterSums.split(rows)
        stats = router_stats(sums, step.tokens, step.divisor, step.model.moe, groups)
        if groups.previous_step:
            terms = previous_step_terms(sums, step, groups)
            stats["balance"] = terms / balance_divisor(step.tokens, step.divisor, groups)
        return stats

    def record(self, name: str, summary: Mapping[str, Any], layers: Sequence[int], config: Config) -> dict[str, float]:
        by_block = {
            "load_balancing_loss_unscaled": summary["balance"],
            "load_balancing_loss": [config.load_balance_loss_weight * value for value in summary["balance"]],
            "router_z_loss_unscaled": summary["router_z"],
            "router_z_loss": [config.router_z_loss_weight * value for value in summary["router_z"]],
            "load_imbalance": summary["imbalance"],
        }
        if config.olmoe3_router_metrics:
            by_block["global_load_imbalance"] = summary["global_imbalance"]
        record = {key: max(values) if key == "load_imbalance" else sum(values) for key, values in by_block.items()}
        record["moe_lb_loss"] = record["load_balancing_loss"]
        record["moe_dropped_fraction"] = sum(summary["dropped"]) / len(layers)
        if config.olmoe3_router_metrics:
            for key, values in by_block.items():
                record |= {f"block_{block:02}/{key}": value for block, value in zip(layers, values, strict=True)}
        return record

    def loss_names(self, name: str) -> tuple[str, ...]:
        return "load_balancing_loss", "router_z_loss"

    def new_weights(
        self, rows: Array, layers: Sequence[int], step: StepTotals, old: Any, new: Any, skipped: Any
    ) -> dict[str, Array]:
        if ROUTER_BIAS not in old:
            return {}
        own = rows[np.array([layers.index(number) for number in step.model.owners["moe"]])]
        rate = step.config.routed_bias_update_rate * (1 - skipped)
        return {ROUTER_BIAS: old[ROUTER_BIAS] + bias_update(RouterSums.split(own), rate)}


def balance_terms(sums: RouterSums, real: Array, moe: MoeSpec, balancing: Balancing) -> Array:
    """Returns each layer's sum over the groups in these sequences. `real` counts each sequence's real tokens."""
    counts, probabilities = (_by_group(x, balancing) for x in (sums.counts, sums.probabilities))
    return _terms(counts, probabilities, _by_group(real[None, :, None], balancing), moe, balancing)


def previous_step_terms(sums: RouterSums, step: StepTotals, balancing: Balancing) -> Array:
    """Returns these sequences' part of each layer's term for the global batch, by the previous step's counts.

    Before the first step the load counts as even, which makes the term a constant.
    """
    assert step.model.moe
    moe, tokens, choices = step.model.moe, step.tokens.sum(), step.previous_counts.sum(1, keepdims=True)
    shares = jnp.where(choices > 0, step.previous_counts / jnp.maximum(choices, 1), 1 / moe.experts)
    counts = shares[:, None] * moe.top_k * tokens
    return _terms(counts, sums.probabilities.sum(1, keepdims=True), tokens, moe, balancing)


def expert_counts(aux: Aux) -> Array:
    """Returns how often a whole step chose each expert, as [routed layer, expert]."""
    return RouterSums.split(aux[ROUTERS].values).counts.sum(1)


def _terms(counts: Array, probabilities: Array, tokens: Array, moe: MoeSpec, balancing: Balancing) -> Array:
    """Returns each layer's sum over the groups, from their sums [layer, group, expert] and their real tokens."""
    layers, tokens = len(counts), jnp.maximum(tokens, 1)
    if balancing.form == "huggingface":  # All layers are one pool. Each is given its part of the product.
        return moe.experts * (counts.mean(0) / tokens * probabilities / tokens).sum((1, 2)) / layers
    terms = moe.experts / moe.top_k * counts * probabilities / tokens
    if balancing.form.startswith("olmo"):
        return terms.sum((1, 2))
    scale = {"maxtext": 1 / layers, "switch": moe.top_k / layers, "deepseek": 1}[balancing.form]
    return scale * (terms / tokens).sum((1, 2))


def balance_divisor(real: Array, divisor: Array, balancing: Balancing) -> Array:
    """Returns the divisor of a step's terms: the cross-entropy's in OLMo-core, and otherwise the number of groups."""
    if balancing.form.startswith("olmo"):
        return divisor
    return jnp.maximum((_by_group(real[None, :, None], balancing) > 0).sum(), 1)


def router_stats(sums: RouterSums, real: Array, divisor: Array, moe: MoeSpec, balancing: Balancing) -> dict[str, Array]:
    """Returns the routers' metrics over a whole step, each with one value for each layer."""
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
    """Returns the change [layer, expert] of the bias, which favours experts that were chosen less than the mean."""
    load = sums.counts.sum(1)
    return rate * jnp.sign(load.mean(1, keepdims=True) - load)


def _by_group(x: Array, balancing: Balancing) -> Array:
    """Sums [layer, sequence, n] to [layer, group, n]. Local balancing assigns sequences to the ranks in turn."""
    layers, _, width = x.shape
    return (
        x.reshape(layers, -1, balancing.sequences // balancing.ranks, balancing.ranks, width)
        .sum(2)
        .reshape(layers, -1, width)
    )


def _imbalance(load: Array) -> Array:
    return load.max(-1) * load.shape[-1] / jnp.maximum(load.sum(-1), 1)
