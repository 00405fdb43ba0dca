"""Chooses each token's experts, and sums what the balancing losses and the metrics need."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.split_matmul import split_matmul
from maxtext.layers.moe.keys import MoeSpec, RoutingSpec
from maxtext.layers.moe.spec import router_of, router_weights
from maxtext.layers.part import Route
from maxtext.models.context import Context
from maxtext.models.declared import Declared, forward
from maxtext.models.olmoe3 import in_pool
from maxtext.specs.model import ModelSpec
from maxtext.specs.remat import ROUTES


class RouterSums(NamedTuple):
    """Over the real tokens of each row. Keeping rows apart lets a loss group them as it likes."""

    counts: Array  # [row, expert]: times chosen.
    probabilities: Array  # [row, expert]: over all experts, whatever the pool.
    z: Array  # [row]: the squared log-partition of the logits.
    dropped: Array  # [row]: choices beyond an expert's capacity.

    def joined(self) -> Array:
        """Returns all of the sums side by side, as [row, sum]."""
        return jnp.concatenate([self.counts, self.probabilities, self.z[..., None], self.dropped[..., None]], axis=-1)

    @classmethod
    def split(cls, joined: Array) -> "RouterSums":
        """Undoes `joined`."""
        counts, probabilities = jnp.split(joined[..., :-2], 2, axis=-1)
        return cls(counts, probabilities, joined[..., -2], joined[..., -1])


class Router(Declared):
    """The router's kind gives the scores. The bias, pools, capacity and sums are the same for every kind."""

    def __init__(self, spec: ModelSpec, moe: MoeSpec) -> None:
        super().__init__(spec, router_weights(spec, moe))
        self.moe, self.routing, self._part = moe, spec.routing, router_of(spec, moe)

    def __call__(self, x: Array, context: Context) -> tuple[Array, Array, RouterSums]:
        """Choices and their weights, both [row, token, k]. An unused choice is the number of experts."""
        moe, real = self.moe, context.real[..., None]
        route = forward(self._part, self, x, context, (*x.shape[:2], moe.experts))
        logits, scores, ranking, gains = jax.tree.map(jnp.float32, route if isinstance(route, Route) else Route(route))
        top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        exponentials = jnp.exp(logits - top)
        partition = exponentials.sum(-1, keepdims=True)
        if scores is None and not moe.sigmoid:
            scores = probabilities = exponentials / partition
        else:
            scores = jax.nn.sigmoid(logits) if scores is None else scores
            probabilities = scores / (scores.sum(-1, keepdims=True) + 1e-20)
        choices = self._choose(*jax.lax.stop_gradient((scores, scores if ranking is None else ranking)), context)
        choices = checkpoint_name(choices, ROUTES)

        chosen = choices[..., None] == jnp.arange(moe.experts)  # [row, token, k, expert]
        if moe.router is None and moe.normalize and not moe.sigmoid:
            # The other experts cancel out. With these kept, only a balancing loss has the logits computed again.
            weights = jax.nn.softmax(checkpoint_name((chosen * logits[:, :, None]).sum(-1), ROUTES))
        else:
            weights = (chosen * scores[:, :, None]).sum(-1)
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20) if moe.normalize else weights
        if gains is not None:
            weights *= (chosen * gains[:, :, None]).sum(-1)
        taken = chosen.any(2) & real
        used = real & _within_capacity(taken, choices, self.routing) if context.keys is not None else real
        sums = RouterSums(
            counts=(chosen & real[..., None]).sum((1, 2), dtype=jnp.float32),
            probabilities=jnp.where(real, probabilities, 0).sum(1),
            z=jnp.where(real, (top + jnp.log(partition)) ** 2, 0).sum((1, 2)),
            dropped=(real & ~used).sum((1, 2), dtype=jnp.float32),
        )
        return jnp.where(used, choices, moe.experts), weights * moe.scale, sums

    def times_kernel(self, x: Array, context: Context) -> Array:
        """The matmul of the built-in routers, at float32 precision."""
        kernel = context.target.rules.gather(self.kernel[...], jnp.float32)
        if x.dtype == jnp.bfloat16 and context.target.tuning.platform == "gpu":
            return split_matmul(x, kernel)
        return jnp.matmul(x.astype(jnp.float32), kernel, precision="highest")

    def _choose(self, scores: Array, ranking: Array, context: Context) -> Array:
        keys = context.keys
        if keys is not None:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, context.number)
        ranking = ranking + jax.lax.stop_gradient(self.bias[...]) if self.moe.bias else ranking
        if self.routing.random and keys is not None:
            ranking = jax.vmap(lambda key: jax.random.uniform(key, scores.shape[1:]))(keys)
        elif self.routing.pools:
            ranking = jnp.where(in_pool(scores, self.routing.pools, keys, context), ranking, -jnp.inf)
        rules = context.target.rules
        return rules.local(partial(_best, self.moe), [rules.stream], rules.stream)(ranking)


def _best(moe: MoeSpec, ranking: Array) -> Array:
    """With groups, a token chooses within those whose two best experts together rank highest."""
    if moe.groups:
        count, allowed = moe.groups
        grouped = ranking.reshape(*ranking.shape[:2], count, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), allowed)[1]
        chosen = (best[..., None] == jnp.arange(count)).any(2)
        ranking = jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(ranking.shape)
    return jax.lax.top_k(ranking, moe.top_k)[1]


def _within_capacity(taken: Array, choices: Array, routing: RoutingSpec) -> Array:
    """Each row has its own capacity, which its earlier tokens fill first. So no batch split changes what is dropped."""
    if routing.capacity_factor is None:
        return jnp.ones((), bool)
    (length, k), experts = choices.shape[1:], taken.shape[-1]
    capacity = max(int(-(-length * k // experts) * routing.capacity_factor), 1)
    return jnp.take_along_axis(taken.cumsum(1), choices, axis=2) <= capacity
