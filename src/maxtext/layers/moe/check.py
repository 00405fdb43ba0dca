"""Tries the experts' grouped matmul, and their exchange of tokens, on the device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels import grouped_matmul
from maxtext.kernels.target import Target
from maxtext.kernels.trial import (
    Arrays,
    Trial,
    TrialJob,
    batch_shape,
    for_matmuls,
    narrow_width,
    noise,
    over_all_devices,
    stored,
)
from maxtext.layers.moe.forward import Experts
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.moe.spec import expert_weights
from maxtext.models.declared import Declared
from maxtext.models.weights import bind, declared
from maxtext.specs.kernels import Quantization
from maxtext.specs.layout import TENSOR

AVOID_GROUPED_MATMUL = {"tokamax": "use_tokamax_gmm=false", "megablox": "megablox=false"}
PLAIN_EXPERTS = "sparse_matmul=false capacity_factor=-1"
RUNS = (601, 0, 1, 300)  # Rows of each expert: several tiles, none, and parts of tiles.
GROUPED_ROWS = 1024  # Some belong to no expert.


def grouped_matmul_trial(job: TrialJob, moe: MoeSpec) -> Trial:
    """Returns a trial that runs on each device alone, with matrices of the job's two shapes."""
    target, draw, tolerance = for_matmuls(job)
    rules, tuning, everywhere = target.rules, target.tuning, over_all_devices(job)
    width, hidden = moe.latent_dim or job.spec.emb_dim, moe.mlp_dim // job.layout.size(*TENSOR)
    used = np.arange(GROUPED_ROWS)[:, None] < sum(RUNS)

    def operands(keys: Iterator[Array]) -> Arrays:
        shapes = {"x": (GROUPED_ROWS, width), "hidden": (GROUPED_ROWS, hidden)}
        matrices = {"up": (len(RUNS), width, hidden), "down": (len(RUNS), hidden, width)}
        return {
            name: rules.place(draw(next(keys), (rules.mesh.size * first, *rest)), *everywhere).astype(job.spec.dtype)
            for name, (first, *rest) in (shapes | matrices).items()
        }

    def grouped(x: Array, weights: Array) -> Array:
        """Runs the kernel with NaN in the unused rows and in their gradient, as a new buffer may have."""
        rows, spoiled = jnp.where(used, x, jnp.nan), jnp.where(used, 1, jnp.nan).astype(x.dtype)
        matmul = grouped_matmul.grouped_matmul(rows, weights, jnp.array(RUNS, jnp.int32), tuning)
        return jnp.where(used, matmul * spoiled, 0)

    def masked(x: Array, weights: Array) -> Array:
        """Multiplies every row by every matrix. A matmul for each run crashes the GPU compiler of jax 0.11."""
        rows, ends = np.arange(GROUPED_ROWS)[:, None], np.cumsum(RUNS)[:, None, None]
        own = (rows >= ends - np.array(RUNS)[:, None, None]) & (rows < ends)
        return jnp.where(own, jnp.einsum("ri,gio->gro", x, weights), 0).sum(0)

    def both(matmul: Any, x: Array, hidden: Array, up: Array, down: Array) -> Any:
        on_devices = rules.shard_map(matmul, [everywhere] * 2, everywhere)
        return on_devices(x, up), on_devices(hidden, down)

    name = f"{tuning.quantization.name} grouped matmul by {tuning.experts}".strip()
    avoid = AVOID_GROUPED_MATMUL.get(tuning.experts or "", PLAIN_EXPERTS)
    if tuning.quantization.name:
        avoid += ' or quantization=""'
    return Trial(name, avoid, operands, partial(both, grouped), partial(both, masked), (), draw, tolerance)


def routing_trial(job: TrialJob, moe: MoeSpec) -> Trial:
    """Returns a trial that sends tokens to a few narrow experts and back, under an even load and the worst one."""
    spec, layout, ways = job.spec, job.layout, job.layout.size("expert")
    target = replace(job.target, tuning=replace(job.tuning, quantization=Quantization()))
    rules, rows, count = target.rules, batch_shape(job, 128), min(moe.experts, 4 * ways)
    sizes = {"latent_dim": narrow_width(job), "mlp_dim": 128 * layout.size(*TENSOR)}
    moe = replace(moe, experts=count, top_k=min(moe.top_k, count), **sizes)  # type: ignore[arg-type]
    experts = Declared(spec, expert_weights(spec, moe))

    def operands(keys: Iterator[Array]) -> Arrays:
        return {
            "x": rules.place_stream(noise(next(keys), (*rows, moe.latent_dim))).astype(spec.dtype),
            "shares": rules.place_stream(jax.nn.softmax(noise(next(keys), (*rows, moe.top_k)))),
        } | {
            name: stored(target, noise(next(keys), weight.shape) * weight.shape[1] ** -0.5, weight.logical_axes)
            for name, weight in declared(experts).items()
        }

    def layer(target: Target, x: Array, shares: Array, **weights: Array) -> Array:
        first = jnp.int32(2**16 * jnp.abs(noise(jnp.uint32(1), (*rows, 1))))
        unused = (jnp.arange(rows[1])[:, None] + jnp.arange(moe.top_k)) % 11 == 0
        spread = (first + jnp.arange(moe.top_k) * (count // moe.top_k)) % count
        crowded = jnp.broadcast_to(jnp.arange(moe.top_k), spread.shape)
        loads = jnp.where(unused, count, jnp.stack([spread, crowded]))
        bound = Experts(spec, moe, bind(experts, weights))
        return jax.lax.map(lambda choices: bound(x, rules.place_stream(choices), shares, target), loads)

    plain = replace(target, tuning=replace(target.tuning, experts="plain"))
    name = f"{target.tuning.exchange} exchange between experts" if ways > 1 else "routing to experts"
    if target.tuning.expert_nodes > 1:
        name += f" on {target.tuning.expert_nodes} nodes"
    avoid = "use_ragged_all_to_all=false" if ways > 1 and target.tuning.exchange == "ragged" else PLAIN_EXPERTS
    return Trial(name, avoid, operands, partial(layer, target), partial(layer, plain), tuple(declared(experts)))
