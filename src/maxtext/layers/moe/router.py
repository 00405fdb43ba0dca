"""Chooses each token's experts, and sums what the balancing losses and the metrics need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.layers.moe.balancing import ROUTERS, RouterLosses, RouterSums
from maxtext.layers.moe.keys import MoeSpec, RoutingSpec
from maxtext.layers.part import Output, Route
from maxtext.layers.router.spec import router_of
from maxtext.layers.statistics import Statistic
from maxtext.models.context import Context
from maxtext.models.declared import check_shape, run_forward
from maxtext.models.olmoe3 import in_pool
from maxtext.specs.model import ModelSpec
from maxtext.specs.remat import ROUTES

SCORE_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    # Further down, the softplus would round to 0, where the square root has no gradient.
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits.clip(min=-80))),
}


def route(model: ModelSpec, moe: MoeSpec, weights: Any, x: Array, context: Context) -> Output:
    """Returns each token's experts and their weights, both [sequence, token, k], with the router's losses.

    The router's kind gives the scores. The bias, pools and capacity are the same for every kind. A choice that is not
    used is the number of experts. Under hash routing the scores give only the weights, and there are no router losses.
    """
    router, real = router_of(model, moe), context.real[..., None]
    output = run_forward(router, weights, x, context)
    scored = output.value if isinstance(output.value, Route) else Route(output.value)
    for array in (scored.logits, *(each for each in scored[1:] if each is not None)):
        check_shape(router.forward, array, (*x.shape[:2], moe.experts))
    logits, scores, ranking, gains = jax.tree.map(jnp.float32, scored)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    exponentials = jnp.exp(logits - top)
    partition = exponentials.sum(-1, keepdims=True)
    is_softmax = scores is None and moe.score_function == "softmax"
    if is_softmax:
        scores = probabilities = exponentials / partition
    else:
        scores = SCORE_FUNCTIONS[moe.score_function](logits) if scores is None else scores
        probabilities = scores / (scores.sum(-1, keepdims=True) + 1e-20)

    if moe.hashed:
        # An average of the weights, as under ema_decay or DiLoCo, can leave the ids slightly off.
        choices = jax.lax.stop_gradient(weights.expert_ids[...])[context.tokens].round().astype(jnp.int32)
        choices = context.target.rules.place_stream(choices)
    else:
        ranking = scores if ranking is None else ranking
        ranking = ranking + weights.bias[...] if moe.bias else ranking
        choices = _choose(moe, model.routing, *jax.lax.stop_gradient((scores, ranking)), context)
    choices = checkpoint_name(choices, ROUTES)
    chosen = choices[..., None] == jnp.arange(moe.experts)  # [sequence, token, k, expert]
    if is_softmax and moe.normalize:
        # The other experts cancel out. With these saved, only a balancing loss has the logits computed again.
        shares = jax.nn.softmax(checkpoint_name((chosen * logits[:, :, None]).sum(-1), ROUTES))
    else:
        shares = (chosen * scores[:, :, None]).sum(-1)
        shares = shares / (shares.sum(-1, keepdims=True) + 1e-20) if moe.normalize else shares
    if gains is not None:
        shares *= (chosen * gains[:, :, None]).sum(-1)

    used = real
    if context.training:
        used &= _within_capacity(chosen.any(2) & real, choices, model.routing)
    if moe.hashed:
        shares, is_first = _merged_repeats(choices, shares)
        return output._replace(value=(jnp.where(used & is_first, choices, moe.experts), shares * moe.scale))
    by_token = RouterSums(
        counts=chosen.sum(2, dtype=jnp.float32),
        probabilities=probabilities,
        z=((top + jnp.log(partition)) ** 2)[..., 0],
        dropped=(~used).sum(2, dtype=jnp.float32),
    )
    sums = jnp.where(real, by_token.joined(), 0).sum(1)  # One sum takes fewer kernel launches than four.
    value = jnp.where(used, choices, moe.experts), shares * moe.scale
    return output._replace(value=value, losses={**output.losses, ROUTERS: Statistic(sums, RouterLosses())})


def _choose(moe: MoeSpec, routing: RoutingSpec, scores: Array, ranking: Array, context: Context) -> Array:
    keys = context.keys
    if keys is not None:
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, context.number)
    if routing.random and keys is not None:
        ranking = jax.vmap(lambda key: jax.random.uniform(key, scores.shape[1:]))(keys)
    elif routing.pools:
        ranking = jnp.where(in_pool(scores, routing.pools, keys, context), ranking, -jnp.inf)
    rules = context.target.rules
    return rules.shard_map(partial(_best, moe), [rules.stream], rules.stream)(ranking)


def _best(moe: MoeSpec, ranking: Array) -> Array:
    """Returns the top k experts. With groups, only within those whose two best experts together rank highest."""
    if moe.groups:
        count, allowed = moe.groups
        grouped = ranking.reshape(*ranking.shape[:2], count, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), allowed)[1]
        chosen = (best[..., None] == jnp.arange(count)).any(2)
        ranking = jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(ranking.shape)
    return jax.lax.top_k(ranking, moe.top_k)[1]


def _merged_repeats(choices: Array, shares: Array) -> tuple[Array, Array]:
    """Gives each choice the weights of all that name its expert, and returns which are the first to name theirs.

    A loaded table may repeat an expert, and the buffers of expert parallelism have room for each only once a token.
    """
    same = choices[..., None] == choices[..., None, :]
    return (same * shares[..., None, :]).sum(-1), ~jnp.tril(same, -1).any(-1)


def _within_capacity(taken: Array, choices: Array, routing: RoutingSpec) -> Array:
    """Returns which choices fit. Each sequence has its own capacity, so no split of the batch changes the result."""
    if routing.capacity_factor is None:
        return jnp.ones((), bool)
    (length, k), experts = choices.shape[1:], taken.shape[-1]
    capacity = max(int(-(-length * k // experts) * routing.capacity_factor), 1)
    return jnp.take_along_axis(taken.cumsum(1), choices, axis=2) <= capacity
