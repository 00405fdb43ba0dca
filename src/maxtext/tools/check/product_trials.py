"""Trials of what multiplies by weights: projections, the experts' grouped matmul and exchange, and the loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels import cross_entropy, grouped_matmul, projection
from maxtext.kernels.target import Target
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.moe.module import Experts
from maxtext.models.weights import bind, declared
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.tuning import Quantization
from maxtext.tools.check.comparison import BFLOAT16, Arrays, Draw, Trial, noise
from maxtext.trainers.pre_train.program import Program

AVOID_GROUPED_MATMUL = {"tokamax": "use_tokamax_gmm=false", "megablox": "megablox=false"}
PLAIN_EXPERTS = "sparse_matmul=false capacity_factor=-1"
RUNS = (601, 0, 1, 300)  # Rows of each expert: several tiles, none, and parts of tiles.
GROUPED_ROWS = 1024  # Some belong to no expert.
FOUR_BITS = 0.35  # A tolerance. No operands survive NVFP4's random rotation unrounded.


def powers_of_two(key: Array, shape: tuple[int, ...]) -> Array:
    """Values that 8-bit types hold, so that a quantized product can be held to the tolerance of bfloat16.

    Rows and columns differ in size, so a scale in the wrong place shows.
    """
    rows, columns = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    return jnp.where(noise(key, shape) < 0, -1, 1) * jnp.float32(0.5 ** (rows % 3)) * jnp.float32(0.5 ** (columns % 2))


def _for_products(program: Program) -> tuple[Target, Draw, float]:
    """The target, how to draw operands, and the least tolerance. A fixed range suits only the job's own values."""
    target, name = program.model.target, program.tuning.quantization.name
    if not name:
        return target, noise, 0.0
    target = replace(target, tuning=replace(target.tuning, quantization=Quantization(name)))
    return target, powers_of_two, FOUR_BITS if name == "te_nvfp4" else BFLOAT16


def _rows(program: Program, tokens: int) -> tuple[int, int]:
    """The rows and their length with which each device has this many tokens."""
    rules = program.model.target.rules
    return rules.size(rules.batch), tokens * program.layout.size(*TOKENS)


def _narrow_width(program: Program) -> int:
    """A small width of the model that FSDP still divides."""
    return math.lcm(256, program.layout.size("fsdp", "context", "expert"))


def projection_trial(program: Program) -> Trial:
    target, draw, tolerance = _for_products(program)
    rules, tuning, rows = target.rules, target.tuning, _rows(program, 128)
    width, hidden = _narrow_width(program), 512 * program.layout.size(*TENSOR)
    axes = {"up": ("embed", "mlp"), "down": ("mlp", "embed")}

    def operands(keys: Iterator[Array]) -> Arrays:
        shapes = {"up": (width, hidden), "down": (hidden, width)}
        return {
            "x": rules.rows(draw(next(keys), (*rows, width))).astype(program.spec.dtype),
            "hidden": rules.place(draw(next(keys), (*rows, hidden)), *rules.wide).astype(program.spec.dtype),
        } | {name: _stored(target, draw(next(keys), shapes[name]), axes[name]) for name in axes}

    def kernel(x: Array, hidden: Array, up: Array, down: Array) -> Any:
        amax = jnp.zeros(3) if tuning.quantization.name == "te_fp8_delayedscaling" else None
        return (
            projection.project_all(x, [projection.Projection(up, axes["up"], "mlpwi_1", amax)], target),
            projection.project_all(hidden, [projection.Projection(down, axes["down"], "mlpwo", amax)], target),
        )

    def reference(x: Array, hidden: Array, up: Array, down: Array) -> Any:
        return rules.rows(x @ rules.place(up)), rules.rows(hidden @ rules.place(down))

    overlap = "use_collective_matmul=false" if tuning.overlap == "ring" else "te_comm_gemm_overlap=disabled"
    avoid = " or ".join([overlap] * bool(tuning.overlap) + ['quantization=""'] * bool(tuning.quantization.name))
    name = f"{tuning.quantization.name} projections{f' with {tuning.overlap} overlap' * bool(tuning.overlap)}".strip()
    return Trial(name, avoid, operands, kernel, reference, tuple(axes), draw, tolerance)


def grouped_matmul_trial(program: Program, moe: MoeSpec) -> Trial:
    """On each device alone, with matrices of the job's two shapes."""
    target, draw, tolerance = _for_products(program)
    rules, tuning, everywhere = target.rules, target.tuning, target.rules.sharding(target.rules.mesh.axis_names).spec
    width, hidden = moe.latent_dim or program.spec.emb_dim, moe.mlp_dim // program.layout.size(*TENSOR)
    used = np.arange(GROUPED_ROWS)[:, None] < sum(RUNS)

    def operands(keys: Iterator[Array]) -> Arrays:
        shapes = {"x": (GROUPED_ROWS, width), "hidden": (GROUPED_ROWS, hidden)}
        matrices = {"up": (len(RUNS), width, hidden), "down": (len(RUNS), hidden, width)}
        return {
            name: rules.place(draw(next(keys), (rules.mesh.size * first, *rest)), *everywhere).astype(
                program.spec.dtype
            )
            for name, (first, *rest) in (shapes | matrices).items()
        }

    def grouped(x: Array, weights: Array) -> Array:
        """Unused rows hold NaN, and so does their gradient, as a new buffer may."""
        rows, spoiled = jnp.where(used, x, jnp.nan), jnp.where(used, 1, jnp.nan).astype(x.dtype)
        product = grouped_matmul.grouped_matmul(rows, weights, jnp.array(RUNS, jnp.int32), tuning)
        return jnp.where(used, product * spoiled, 0)

    def masked(x: Array, weights: Array) -> Array:
        """Every row by every matrix. A product for each run crashes the GPU compiler of jax 0.11."""
        rows, ends = np.arange(GROUPED_ROWS)[:, None], np.cumsum(RUNS)[:, None, None]
        own = (rows >= ends - np.array(RUNS)[:, None, None]) & (rows < ends)
        return jnp.where(own, jnp.einsum("ri,gio->gro", x, weights), 0).sum(0)

    def both(product: Any, x: Array, hidden: Array, up: Array, down: Array) -> Any:
        on_devices = rules.local(product, [everywhere] * 2, everywhere)
        return on_devices(x, up), on_devices(hidden, down)

    name = f"{tuning.quantization.name} grouped matmul by {tuning.experts}".strip()
    avoid = _avoid_grouped_matmul(program) + ' or quantization=""' * bool(tuning.quantization.name)
    return Trial(name, avoid, operands, partial(both, grouped), partial(both, masked), (), draw, tolerance)


def routing_trial(program: Program, moe: MoeSpec) -> Trial:
    """Tokens go to a few narrow experts on each device and come back, under an even load and under the worst one."""
    spec, layout, ways = program.spec, program.layout, program.layout.size("expert")
    target = replace(program.model.target, tuning=replace(program.tuning, quantization=Quantization()))
    rules, rows, count = target.rules, _rows(program, 128), min(moe.experts, 4 * ways)
    sizes = {"latent_dim": _narrow_width(program), "mlp_dim": 128 * layout.size(*TENSOR)}
    moe = replace(moe, experts=count, top_k=min(moe.top_k, count), **sizes)  # type: ignore[arg-type]
    experts = Experts(spec, moe)

    def operands(keys: Iterator[Array]) -> Arrays:
        return {
            "x": rules.rows(noise(next(keys), (*rows, moe.latent_dim))).astype(spec.dtype),
            "shares": rules.rows(jax.nn.softmax(noise(next(keys), (*rows, moe.top_k)))),
        } | {
            name: _stored(target, noise(next(keys), weight.shape) * weight.shape[1] ** -0.5, weight.logical_axes)
            for name, weight in declared(experts).items()
        }

    def layer(target: Target, x: Array, shares: Array, **weights: Array) -> Array:
        first = jnp.int32(2**16 * jnp.abs(noise(jnp.uint32(1), (*rows, 1))))
        unused = (jnp.arange(rows[1])[:, None] + jnp.arange(moe.top_k)) % 11 == 0
        spread = (first + jnp.arange(moe.top_k) * (count // moe.top_k)) % count
        crowded = jnp.broadcast_to(jnp.arange(moe.top_k), spread.shape)
        loads = jnp.where(unused, count, jnp.stack([spread, crowded]))
        return jax.lax.map(lambda choices: bind(experts, weights)(x, rules.rows(choices), shares, target), loads)

    plain = replace(target, tuning=replace(target.tuning, experts="plain"))
    name = f"{target.tuning.exchange} exchange between experts" if ways > 1 else "routing to experts"
    name += f" on {target.tuning.expert_nodes} nodes" * (target.tuning.expert_nodes > 1)
    avoid = "use_ragged_all_to_all=false" if ways > 1 and target.tuning.exchange == "ragged" else PLAIN_EXPERTS
    return Trial(name, avoid, operands, partial(layer, target), partial(layer, plain), tuple(declared(experts)))


def loss_trial(program: Program, tiles: int) -> Trial:
    spec, z_weight, cap = program.spec, program.config.z_loss_multiplier, program.spec.logits_cap
    target = replace(program.model.target, tuning=replace(program.tuning, loss_tiles=min(tiles, 3)))
    rules, rows, width = target.rules, _rows(program, 128), _narrow_width(program)
    ways = program.layout.size(*TENSOR)
    vocab = 512 * ways + spec.vocab_size % ways  # The tensor axes split it if they split the job's.

    def operands(keys: Iterator[Array]) -> Arrays:
        spread = jnp.where(jnp.arange(rows[1])[:, None] % 4, 2, cap / 2) if cap else 2  # Of the logits.
        return {
            "hidden": rules.rows(spread * noise(next(keys), (*rows, width))).astype(spec.head_dtype),
            "table": _stored(target, noise(next(keys), (vocab, width)) * width**-0.5, ("vocab", "embed")),
        }

    def labels() -> tuple[Array, Array]:
        numbers = rules.rows(jnp.arange(math.prod(rows)).reshape(rows))
        return numbers * 37 % vocab, numbers % 7 / 4

    def kernel(hidden: Array, table: Array) -> Array:
        return cross_entropy.cross_entropy(hidden, table, *labels(), z_weight, cap, target).objective

    def reference(hidden: Array, table: Array) -> Array:
        (targets, weights), logits = labels(), rules.rows(hidden @ rules.place(table).T)
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        log_partition, picked = jax.nn.logsumexp(logits, -1), (logits * jax.nn.one_hot(targets, vocab)).sum(-1)
        return (weights * (log_partition - picked + z_weight * log_partition**2)).sum()

    return Trial("tiled loss", "num_vocab_tiling=1", operands, kernel, reference, ("table",))


def _avoid_grouped_matmul(program: Program) -> str:
    return AVOID_GROUPED_MATMUL.get(program.tuning.experts or "", PLAIN_EXPERTS)


def _stored(target: Target, weight: Array, axes: tuple[str, ...]) -> Array:
    return target.rules.place(weight, *target.rules.weight("a weight", weight.shape, axes).spec)
