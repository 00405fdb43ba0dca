"""A projection, with or without a bias."""

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.projection import Projection, project_all
from maxtext.kernels.target import Target
from maxtext.layers.table import Init
from maxtext.models.context import Context
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


class Linear(nnx.Module):
    def __init__(self, spec: ModelSpec, role: str, init: Init, bias: bool = False, **sizes: int) -> None:
        """`role` is the name by which remat policies know the output. `sizes` are the input's, then the output's."""
        self.role = role
        self.kernel = declare(spec, init, **sizes)
        if bias:
            self.bias = declare(spec, Init(), channel=self.kernel.shape[1])
        if spec.delayed_scaling:
            self.amax = declare(spec, Init(), "float32", operand=3)

    def __call__(self, x: Array, target: Target | Context) -> Array:
        return together(x, target, self)[0]


def together(x: Array, target: Target | Context, *linears: Linear) -> list[Array]:
    """Projections of one input, which then crosses the tensor axes only once."""
    target = target.target if isinstance(target, Context) else target
    projections = [
        Projection(
            each.kernel[...], each.kernel.logical_axes, each.role, each.amax[...] if hasattr(each, "amax") else None
        )
        for each in linears
    ]
    outputs = zip(project_all(x, projections, target), linears, strict=True)
    return [
        checkpoint_name((y + each.bias[...]).astype(y.dtype) if hasattr(each, "bias") else y, each.role)
        for y, each in outputs
    ]
