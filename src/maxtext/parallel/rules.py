"""Maps the logical axes that arrays declare to the axes of the mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.errors import InputError

BATCH = ("data", "fsdp")
FSDP_CHOICES = ("embed", "mlp", "heads", "vocab")  # A matrix is split along the first of these that divides evenly.


@dataclass(frozen=True)
class Rules:
    mesh: Mesh

    def sharding(self, *axes: str | tuple[str, ...] | None) -> NamedSharding:
        """With no axes, a copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def weight(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> NamedSharding:
        """Where a weight is stored. `axes` name its last dimensions; any before them stack layers."""
        over = ("fsdp", "data") if over_data else ("fsdp",)
        ways = math.prod(self.mesh.shape[axis] for axis in over)
        choices = [axes.index(axis) - len(axes) for axis in FSDP_CHOICES if axis in axes]
        if not choices:
            return self.sharding()
        for dimension in choices:
            if shape[dimension] % ways == 0:
                return self.sharding(*[None] * (len(shape) + dimension), over)
        if over_data:
            raise InputError(f"shard_optimizer_over_data cannot split {name} {tuple(shape)} {ways} ways. Turn it off.")
        raise InputError(
            f"{name} of shape {tuple(shape)} cannot be split {ways} ways. Choose an ici_fsdp_parallelism (times "
            "dcn_fsdp_parallelism) that divides base_emb_dim, and give the other devices to ici_data_parallelism."
        )

    def rows(self, x: jax.Array) -> jax.Array:
        """Keeps an activation [row, ...] split by rows."""
        return jax.lax.with_sharding_constraint(x, self.sharding(BATCH))

    def gather(self, weight: jax.Array, dtype: Any) -> jax.Array:
        """A weight, whole on every device. It is cast first, so that bfloat16 crosses the network and not float32."""
        stored = weight.dtype

        def forward(weight: jax.Array) -> jax.Array:
            if stored != dtype:
                # Given a plain cast, the TPU compiler casts all layers' weights before their loop, and holds that copy.
                weight = jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
            return jax.lax.with_sharding_constraint(weight.astype(dtype), self.sharding())

        # The gradient is left unconstrained. Whole on every device, it would be all-reduced and not reduce-scattered.
        gathered = jax.custom_vjp(forward)
        gathered.defvjp(lambda weight: (forward(weight), None), lambda _, gradient: (gradient.astype(stored),))
        return gathered(weight)

    def per_device(self, function: Callable[..., Any], whole: Sequence[int] = ()) -> Callable[..., Any]:
        """`function` on each device's own rows of every argument and result, except the arguments numbered `whole`."""
        if self.mesh.size == 1:
            return function

        def call(*arguments: Any) -> Any:
            specs = tuple(PartitionSpec(None if index in whole else BATCH) for index in range(len(arguments)))
            mapped = jax.shard_map(
                function, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(BATCH), check_vma=False
            )
            return mapped(*arguments)

        return call
