"""Shards weights and activations on a mesh, and runs code on their shards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.specs import sharded_table
from maxtext.specs.layout import BATCH_AXES, TENSOR, TOKENS
from maxtext.specs.sharding import Axes, weight_axes

BATCH = ("data", "fsdp", "expert")  # The axes that shard the batch in every mesh.


def vmap_over(axis: str, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """Returns `function` vmapped over its arguments' first dimension, which the mesh axis `axis` shards."""
    return jax.vmap(function, in_axes, axis_name=_vmap_axis_name(axis), spmd_axis_name=axis)


def vmap_unbatched(axis: str, number: Array) -> Array:
    """Turns a value that is batched by the vmap over `axis` into an unbatched one.

    Use it inside both that vmap and a shard_map, where a device holds only one entry of the mapped dimension.
    """
    return jax.lax.pmax(number, _vmap_axis_name(axis))


def vmap_all_gather(axis: str, array: Array, dim: int) -> Array:
    """All-gathers an array inside the vmap over `axis`, and concatenates the entries along `dim`."""
    return jax.lax.collapse(jax.lax.all_gather(array, _vmap_axis_name(axis), axis=dim), dim, dim + 2)


def _vmap_axis_name(axis: str) -> str:
    return f"{axis} entry"


@dataclass(frozen=True)
class Rules:
    """The sharding rules of one mesh, for weights and activations."""

    mesh: Mesh
    mapped: Axes = ()  # Mesh axes that an enclosing vmap has taken: code sees one entry of them.
    apart: Axes = ()  # Mesh axes that lie wholly between slices.
    stages_hold_runs: bool = True  # Whether each stage runs the next equal part of every stack of layers.
    on_device: bool = False  # True inside a shard_map, where nothing is left to shard.
    float32_sums: bool = False  # Whether `with_weights` widens narrow gradients before devices add them up.

    def axes(self, *names: str) -> Axes:
        """Returns those of `names` that the mesh has and that no enclosing vmap or shard_map has taken."""
        return tuple(
            name for name in names if name in self.mesh.shape and name not in self.mapped and not self.on_device
        )

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def batch(self) -> Axes:
        """The mesh axes that shard the batch. Outside a pipeline, they include its stages."""
        return self.axes(*BATCH_AXES, "stage")

    @property
    def tensor(self) -> Axes:
        return self.axes(*TENSOR)

    @property
    def stream(self) -> PartitionSpec:
        """The sharding of the residual stream [batch, token, ...], in which every device has tokens of its own."""
        return PartitionSpec(self.batch, self.axes(*TOKENS))

    @property
    def wide(self) -> PartitionSpec:
        """The sharding of [batch, token, heads or hidden units, ...] inside a layer."""
        return PartitionSpec(self.batch, self.axes("context"), self.tensor)

    @property
    def lockstep_axes(self) -> Axes:
        """The mesh and vmap axes along which devices must take the same branch around a collective."""
        shared = (axis for axis in self.mesh.axis_names if axis not in self.apart or axis not in self.mapped)
        return *shared, *map(_vmap_axis_name, self.mapped)

    def within(self, axis: str) -> "Rules":
        """Returns the rules for code that runs inside the vmap over `axis`."""
        return replace(self, mapped=(*self.mapped, axis))

    def sharding(self, *axes: str | Axes | None) -> NamedSharding:
        """Returns the sharding with these axes for each dimension. With no axes, it is replicated."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def weight(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> NamedSharding:
        """Returns a weight's stored sharding. `axes` name its last dimensions, and any before them stack layers."""
        shard_axes = self._shard_axes(name, shape, axes, over_data)
        return self.sharding(*shard_axes) if any(shard_axes) else self.sharding()

    def table_axes(self, shape: Sequence[int]) -> tuple[Axes, Axes]:
        """Returns the mesh axes that shard the rows and the columns of a table that is never gathered."""
        return sharded_table.table_axes(shape, self._replica_sizes)

    def place(self, x: Array, *axes: str | Axes | None) -> Array:
        """Constrains x to be sharded over these axes, one entry for each dimension."""
        if self.mesh.size == 1 or self.on_device:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(*axes))

    def place_stream(self, x: Array) -> Array:
        """Constrains an activation [batch, token, ...] to the residual stream's sharding."""
        return self.place(x, *self.stream)

    def gather(self, weight: Array, dtype: Any, first_axis: str | Axes | None = None, *others: Axes | None) -> Array:
        """Casts a weight and then all-gathers it, so that it stays sharded only over the given axes.

        Casting first means that bfloat16 crosses the network.
        """
        stored = weight.dtype

        def forward(weight: Array) -> Array:
            weight = self._row_major(weight)
            if stored != dtype:
                # Given a plain cast, the TPU compiler casts all layers' weights before their loop, and holds that copy.
                weight = jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
            return self.place(weight.astype(dtype), first_axis, *others)

        # The gradient is left unconstrained. Whole on every device, it would be all-reduced and not reduce-scattered.
        gathered = jax.custom_vjp(forward)
        gathered.defvjp(
            lambda weight: (forward(weight), None), lambda _, gradient: (self._row_major(gradient.astype(stored)),)
        )
        return gathered(weight)

    def shard_map(self, function: Callable[..., Any], specs: Sequence[Any], results: Any) -> Callable[..., Any]:
        """Returns `function` under shard_map, or unchanged where there is only one device or shard."""
        if self.mesh.size == 1 or self.on_device:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=tuple(specs), out_specs=results, check_vma=False)

    def with_weights(
        self,
        function: Callable[..., Any],
        specs: Sequence[Any],
        results: Any,
        weights: Sequence[tuple[Array, Axes]],
        dtype: Any,
    ) -> Callable[..., Any]:
        """Returns `function` under shard_map, with `weights` as its last arguments. Each comes with its logical axes.

        They arrive sharded only over the expert and tensor axes. Gathering them inside reduce-scatters their gradients.
        """
        places = [self._shard_axes("a weight", weight.shape, axes) for weight, axes in weights]

        def gathered(shard: Array, places: list[Axes], axes: Axes) -> Array:
            for dim, (place, logical) in enumerate(zip(places, axes, strict=True)):
                over = tuple(axis for axis in place if axis not in (*TENSOR, logical) and self.size((axis,)) > 1)
                shard = self._all_gather(shard, over, dim) if over else shard
            return shard

        def inside(shards: list[Array], *arguments: Any) -> Any:
            whole = []
            for shard, place, (_, axes) in zip(shards, places, weights, strict=True):
                gather: Callable[[Array], Array] = partial(gathered, places=place, axes=axes)
                if self.float32_sums:
                    gather = _with_float32_gradient(gather, dtype)
                whole.append(gather(shard))
            return function(*arguments, *whole)

        passed_dtype = jnp.float32 if self.float32_sums else dtype
        shards = [self.gather(weight, passed_dtype, *place) for (weight, _), place in zip(weights, places, strict=True)]
        return partial(self.shard_map(inside, [[PartitionSpec(*place) for place in places], *specs], results), shards)

    def per_device(self, function: Callable[..., Any], weights: Sequence[str | None] = ()) -> Callable[..., Any]:
        """Returns `function` under a shard_map that gives each device whole sequences of its arguments and results.

        Its last arguments may be weights. `weights` has the mesh axis, if any, that splits each one's first axis.
        """

        def call(*arguments: Any) -> Any:
            specs = map(PartitionSpec, [*[self.batch] * (len(arguments) - len(weights)), *weights])
            return self.shard_map(function, list(specs), PartitionSpec(self.batch))(*arguments)

        return call

    def _row_major(self, matrix: Array) -> Array:
        """Keeps one layer's matrix in row-major order.

        A GPU gathers along the first dimension in memory. To gather along another, XLA would otherwise hold a
        transposed copy of all layers' matrices, and another of their gradients.
        """
        on_gpus = isinstance(self.mesh, Mesh) and self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "gpu"
        held = on_gpus and not self.on_device and matrix.ndim == 2
        return with_layout_constraint(matrix, Layout((0, 1))) if held else matrix

    def _all_gather(self, part: Array, over: Axes, dim: int) -> Array:
        device = self.mesh.abstract_mesh.abstract_device
        if device and device.device_kind.startswith("TPU"):
            return jax.lax.all_gather(part, over, axis=dim, tiled=True)
        # A GPU gathers along the first dimension in memory. For any other, XLA holds all layers transposed as well.
        return jax.lax.collapse(jnp.moveaxis(jax.lax.all_gather(part, over), 0, dim), dim, dim + 2)

    @property
    def _replica_sizes(self) -> dict[str, int]:
        """The sizes of the mesh axes that can shard a weight here."""
        return {axis: self.mesh.shape[axis] for axis in self.axes(*self.mesh.axis_names) if axis != "diloco"}

    def _shard_axes(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> list[Axes]:
        return weight_axes(name, shape, axes, self._replica_sizes, over_data, self.stages_hold_runs)


def _with_float32_gradient(gather: Callable[[Array], Array], dtype: Any) -> Callable[[Array], Array]:
    """Wraps an all-gather so that a float32 shard travels in `dtype`, and its gradient in float32."""

    def gathered(shard: Array) -> Array:
        scatter = jax.linear_transpose(gather, jax.ShapeDtypeStruct(shard.shape, shard.dtype))
        narrow = jax.custom_vjp(lambda shard: gather(shard.astype(dtype)))
        narrow.defvjp(lambda shard: (narrow(shard), None), lambda _, gradient: scatter(gradient.astype(jnp.float32)))
        return narrow(shard)

    return gathered
