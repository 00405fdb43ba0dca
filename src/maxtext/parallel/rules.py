"""Maps the logical axes that arrays declare to the axes of the mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.configs.checks import divisors
from maxtext.errors import InputError

BATCH = ("data", "fsdp", "expert")
FSDP_CHOICES = ("embed", "mlp", "heads", "vocab")  # A matrix is split along the first of these that divides evenly.


def each(axis: str, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """`function` for each entry of its arguments' first dimension, which this mesh axis splits."""
    return jax.vmap(function, in_axes, axis_name=_entry_name(axis), spmd_axis_name=axis)


def _entry_name(axis: str) -> str:
    return f"{axis} entry"


@dataclass(frozen=True)
class Rules:
    mesh: Mesh
    mapped: tuple[str, ...] = ()  # Mesh axes that an enclosing `each` has taken: code sees one entry of them.
    apart: tuple[str, ...] = ()  # Mesh axes that lie wholly between slices.

    @property
    def batch(self) -> tuple[str, ...]:
        """The mesh axes that split rows."""
        return tuple(axis for axis in ("diloco", *BATCH) if axis in self.mesh.shape and axis not in self.mapped)

    @property
    def in_step(self) -> tuple[str, ...]:
        """The axes, of the mesh and of `each`, along which devices must take the same branch around a collective."""
        shared = (axis for axis in self.mesh.axis_names if axis not in self.apart or axis not in self.mapped)
        return *shared, *map(_entry_name, self.mapped)

    def within(self, axis: str) -> "Rules":
        """The rules for code that runs inside `each(axis, ...)`."""
        return replace(self, mapped=(*self.mapped, axis))

    def sharding(self, *axes: str | tuple[str, ...] | None) -> NamedSharding:
        """With no axes, a copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def weight(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> NamedSharding:
        """Where a weight is stored. `axes` name its last dimensions; any before them stack layers."""
        # Experts are dealt out over the expert axis. For all other weights, that axis is more FSDP.
        over = ("fsdp", *(() if "expert" in axes else ("expert",)), *(("data",) if over_data else ()))
        places: list[Any] = [None] * (len(shape) - len(axes)) + [axis if axis == "expert" else None for axis in axes]
        if "expert" in axes and shape[places.index("expert")] % self.mesh.shape["expert"]:
            count = shape[places.index("expert")]
            raise InputError(
                f"ici_expert_parallelism x dcn_expert_parallelism is {self.mesh.shape['expert']}, which must divide "
                f"num_experts={count}. Use one of {divisors(count)}."
            )
        ways = math.prod(self.mesh.shape[axis] for axis in over)
        choices = [axes.index(axis) - len(axes) for axis in FSDP_CHOICES if axis in axes]
        if not choices:
            return self.sharding()
        for dimension in choices:
            if shape[dimension] % ways == 0:
                places[dimension] = over
                return self.sharding(*places)
        if over_data:
            raise InputError(f"shard_optimizer_over_data cannot split {name} {tuple(shape)} {ways} ways. Turn it off.")
        raise InputError(
            f"{name} of shape {tuple(shape)} cannot be split {ways} ways. Choose an ici_fsdp_parallelism (times "
            "dcn_fsdp_parallelism) that divides base_emb_dim, and give the other devices to ici_data_parallelism."
        )

    def rows(self, x: jax.Array) -> jax.Array:
        """Keeps an activation [row, ...] split by rows."""
        return jax.lax.with_sharding_constraint(x, self.sharding(self.batch))

    def gather(self, weight: jax.Array, dtype: Any, first_axis: str | None = None) -> jax.Array:
        """A weight, whole on every device but for its first axis. It is cast first, so bfloat16 crosses the network."""
        stored = weight.dtype

        def forward(weight: jax.Array) -> jax.Array:
            if stored != dtype:
                # Given a plain cast, the TPU compiler casts all layers' weights before their loop, and holds that copy.
                weight = jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
            return jax.lax.with_sharding_constraint(weight.astype(dtype), self.sharding(first_axis))

        # The gradient is left unconstrained. Whole on every device, it would be all-reduced and not reduce-scattered.
        gathered = jax.custom_vjp(forward)
        gathered.defvjp(lambda weight: (forward(weight), None), lambda _, gradient: (gradient.astype(stored),))
        return gathered(weight)

    def per_device(self, function: Callable[..., Any], weights: Sequence[str | None] = ()) -> Callable[..., Any]:
        """`function` on each device's own rows of its arguments and results.

        Its last arguments may be weights. `weights` has the mesh axis, if any, that splits each one's first axis.
        """
        if self.mesh.size == 1:
            return function

        def call(*arguments: Any) -> Any:
            specs = tuple(map(PartitionSpec, [*[self.batch] * (len(arguments) - len(weights)), *weights]))
            mapped = jax.shard_map(
                function, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(self.batch), check_vma=False
            )
            return mapped(*arguments)

        return call
