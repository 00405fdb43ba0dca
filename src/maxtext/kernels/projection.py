"""The one hook under every projection: it places the operands, and picks how they are multiplied."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jax import Array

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
    if not widens and not narrows:
        return [project(x, each.weight, target) for each in projections]

    multiply = partial(product, target)
    if tuning.overlap == "ring":
        ring = partial(gather_and_multiply if widens else multiply_and_scatter, multiply, rules.tensor)
        before, after = (rules.stream, rules.wide) if widens else (rules.wide, rules.stream)
        outputs = rules.with_weights(ring, [before], after, [each[:2] for each in projections], x.dtype)(x)
        return outputs if widens else [outputs]
    if narrows:
        return [
            rules.rows(
                multiply(rules.place(x, *rules.wide), rules.gather(projections[0].weight, x.dtype, rules.tensor))
            )
        ]
    x = rules.gather(rules.rows(x), x.dtype, *rules.wide[:2])
    weights = (rules.gather(each.weight, x.dtype, None, rules.tensor) for each in projections)
    return [rules.place(multiply(x, weight), *rules.wide) for weight in weights]
