"""The entry point of every projection: it shards the operands, and selects how they are multiplied."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from maxtext.kernels import transformer_engine
from maxtext.kernels.matmul import matmul, project
from maxtext.kernels.target import Target
from maxtext.layers.table import TENSOR_PARALLEL
from maxtext.parallel.collective_matmul import gather_and_multiply, multiply_and_scatter
from maxtext.specs.sharding import Axes


class ProjectionWeight(NamedTuple):
    """One weight matrix, with what decides its sharding and its quantization."""

    weight: Array  # [in, out], as stored.
    axes: Axes  # Logical.
    role: str
    amax: Array | None = None  # With delayed scaling.


def project_all(x: Array, projections: Sequence[ProjectionWeight], target: Target) -> Sequence[Array]:
    """Returns x [batch, token, in] times each weight. If there are several, all must widen x.

    A widening (column-parallel) projection gathers tokens over the tensor axes, and gives each device some of its
    outputs. A narrowing (row-parallel) one sums over those axes, and scatters the tokens.
    """
    rules, tuning = target.rules, target.tuning
    narrows, widens = (bool(rules.tensor) and axis in TENSOR_PARALLEL for axis in projections[0].axes)
    if tuning.quantization.by_transformer_engine:
        if narrows:
            kind = "narrow"
        elif widens:
            kind = "widen"
        else:
            kind = "whole"
        return [
            transformer_engine.dense(x, projection.weight, projection.amax, projection.role, kind, target)
            for projection in projections
        ]
    multiply, weights = partial(matmul, target), [(projection.weight, projection.axes) for projection in projections]
    in_spec, out_spec = (rules.wide if narrows else rules.stream), (rules.wide if widens else rules.stream)
    if tuning.overlap == "ring" and (widens or narrows):
        ring = partial(gather_and_multiply if widens else multiply_and_scatter, multiply, rules.tensor)
        outputs = rules.with_weights(ring, [in_spec], out_spec, weights, x.dtype)(x)
        return outputs if widens else [outputs]
    if rules.float32_sums and not rules.on_device:  # Left to the compiler, gradients would be summed in the type of x.

        def with_explicit_collectives(x: Array, *weights: Array) -> list[Array]:
            x = lax.all_gather(x, rules.tensor, axis=1, tiled=True) if widens else x
            outputs = [multiply(x, weight) for weight in weights]
            return lax.psum_scatter(outputs, rules.tensor, scatter_dimension=1, tiled=True) if narrows else outputs

        return rules.with_weights(with_explicit_collectives, [in_spec], out_spec, weights, x.dtype)(x)
    if not widens and not narrows:
        return [project(x, projection.weight, target) for projection in projections]
    if narrows:
        x = rules.place(x, *rules.wide)
        return [rules.place_stream(multiply(x, rules.gather(projections[0].weight, x.dtype, rules.tensor)))]
    x = rules.gather(rules.place_stream(x), x.dtype, *rules.wide[:2])
    gathered = (rules.gather(projection.weight, x.dtype, None, rules.tensor) for projection in projections)
    return [rules.place(multiply(x, weight), *rules.wide) for weight in gathered]
