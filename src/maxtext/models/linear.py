"""A projection without a bias."""

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.matmul import project
from maxtext.kernels.target import Target
from maxtext.models.weights import Init, declare
from maxtext.specs.model import ModelSpec


class Linear(nnx.Module):
    def __init__(self, spec: ModelSpec, role: str, init: Init, **sizes: int) -> None:
        """`role` is the name by which remat policies know the output. `sizes` are the input's, then the output's."""
        self.role = role
        self.kernel = declare(spec, init, **sizes)

    def __call__(self, x: Array, target: Target) -> Array:
        return checkpoint_name(project(x, self.kernel[...], target), self.role)
