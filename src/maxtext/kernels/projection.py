"""The one hook under every projection: it places the operands, and picks how they are multiplied."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from maxtext.kernels import transformer_engine
from maxtext.kernels.matmul import product, project
from maxtext.kernels.target import Target
from maxtext.parallel.collective_matmul import gather_and_multiply, multiply_and_scatter
from maxtext.parallel.rules import WIDE, Axes


class Projection(NamedTuple):
    weight: Array  # [in, out], as stored.
    axes: Axes  # Logical.
    role: str
    amax: Array | None = None  # With delayed scaling.


def project_all(x: Array, projections: Sequence[Projection], target: Target) -> Sequence[Array]:
    """Several projections of x must all widen it.

    One that widens gathers tokens over the tensor axes, and gives each device some of its outputs. One that narrows
    again sums over those axes, and scatters the tokens.
    """
    rules, tuning = target.rules, target.tuning
    narrows, widens = (bool(rules.tensor) and axis in WIDE for axis in projections[0].axes)
    if tuning.quantization.by_transformer_engine:
        kind = "narrow" if narrows else "widen" if widens else "whole"
        return [transformer_engine.dense(x, each.weight, each.amax, each.role, kind, target) for each in projections]
    multiply, weights = partial(product, target), [each[:2] for each in projections]
    before, after = (rules.wide if narrows else rules.stream), (rules.wide if widens else rules.stream)
    if tuning.overlap == "ring" and (widens or narrows):
        ring = partial(gather_and_multiply if widens else multiply_and_scatter, multiply, rules.tensor)
        outputs = rules.with_weights(ring, [before], after, weights, x.dtype)(x)
        return outputs if widens else [outputs]
    if rules.float32_sums and not rules.on_device:  # Left to the compiler, gradients would be summed in the type of x.

        def by_hand(x: Array, *weights: Array) -> list[Array]:
            x = lax.all_gather(x, rules.tensor, axis=1, tiled=True) if widens else x
            outputs = [multiply(x, weight) for weight in weights]
            return lax.psum_scatter(outputs, rules.tensor, scatter_dimension=1, tiled=True) if narrows else outputs

        return rules.with_weights(by_hand, [before], after, weights, x.dtype)(x)
    if not widens and not narrows:
        return [project(x, each.weight, target) for each in projections]
    if narrows:
        return [
            rules.rows(
                multiply(rules.place(x, *rules.wide), rules.gather(projections[0].weight, x.dtype, rules.tensor))
            )
        ]
    x = rules.gather(rules.rows(x), x.dtype, *rules.wide[:2])
    whole = (rules.gather(each.weight, x.dtype, None, rules.tensor) for each in projections)
    return [rules.place(multiply(x, weight), *rules.wide) for weight in whole]
