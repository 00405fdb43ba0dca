"""A projection, with or without a bias."""

from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.projection import ProjectionWeight, project_all
from maxtext.layers.table import Init
from maxtext.models.adapters import Adapted
from maxtext.models.context import Context
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


class Linear(nnx.Module):
    def __init__(self, spec: ModelSpec, role: str, init: Init, bias: bool = False, **sizes: int) -> None:
        """Declares a matrix of `sizes`, input first. Remat policies know its output by the name `role`."""
        self.role = role
        self.kernel: nnx.Param[Any] | Adapted = declare(spec, init, **sizes)
        if bias:
            self.bias = declare(spec, Init(), channel=self.kernel.shape[1])
        if spec.delayed_scaling:
            self.amax = declare(spec, Init(), "float32", operand=3)

    def __call__(self, x: Array, context: Context) -> Array:
        return project_together(x, context, self)[0]


def project_together(x: Array, context: Context, *linears: Linear) -> list[Array]:
    """Applies several projections to one input, which then crosses the tensor axes only once."""
    projections = []
    for linear in linears:
        amax = linear.amax[...] if hasattr(linear, "amax") else None
        matrix = linear.kernel.frozen if isinstance(linear.kernel, Adapted) else linear.kernel[...]
        projections.append(ProjectionWeight(matrix, linear.kernel.logical_axes, linear.role, amax))
    outputs = []
    for output, linear in zip(project_all(x, projections, context.target), linears, strict=True):
        if isinstance(linear.kernel, Adapted):
            output += linear.kernel.product(x, linear.role, context.target)
        if hasattr(linear, "bias"):
            output = (output + linear.bias[...]).astype(output.dtype)
        outputs.append(checkpoint_name(output, linear.role))
    return outputs
