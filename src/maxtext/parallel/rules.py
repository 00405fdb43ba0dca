"""Maps the logical axes that arrays declare to the axes of the mesh."""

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

from maxtext.configs.fields import divisors
from maxtext.errors import InputError
from maxtext.layers.table import WIDE
from maxtext.specs.layout import ROWS, TENSOR, TOKENS

BATCH = ("data", "fsdp", "expert")  # The axes that split rows in every mesh.
FSDP_CHOICES = ("embed", *WIDE)  # A matrix is split along the first of these that divides evenly.
Axes = tuple[str, ...]


def each(axis: str, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """`function` for each entry of its arguments' first dimension, which this mesh axis splits."""
    return jax.vmap(function, in_axes, axis_name=_entry_name(axis), spmd_axis_name=axis)


def own_entry(axis: str, number: Array) -> Array:
    """Inside both `each` and `Rules.local`, a device has one entry. This gives its number as a plain one."""
    return jax.lax.pmax(number, _entry_name(axis))


def all_entries(axis: str, array: Array, side: int) -> Array:
    """Inside `each`: those of all entries, joined along this side."""
    return jax.lax.collapse(jax.lax.all_gather(array, _entry_name(axis), axis=side), side, side + 2)


def _entry_name(axis: str) -> str:
    return f"{axis} entry"


@dataclass(frozen=True)
class Rules:
    mesh: Mesh
    mapped: Axes = ()  # Mesh axes that an enclosing `each` has taken: code sees one entry of them.
    apart: Axes = ()  # Mesh axes that lie wholly between slices.
    stages_hold_runs: bool = True  # Whether each stage runs the next equal part of every stack of layers.
    on_device: bool = False  # Inside `local`, where nothing is left to split.
    float32_sums: bool = False  # Whether `with_weights` widens narrow gradients before devices add them up.

    def axes(self, *names: str) -> Axes:
        """Those that there are."""
        return tuple(
            name for name in names if name in self.mesh.shape and name not in self.mapped and not self.on_device
        )

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def batch(self) -> Axes:
        """The mesh axes that split rows. Outside a pipeline, its stages do."""
        return self.axes(*ROWS, "stage")

    @property
    def tensor(self) -> Axes:
        return self.axes(*TENSOR)

    @property
    def stream(self) -> PartitionSpec:
        """Of [row, token, ...] between layers, where every device has tokens of its own."""
        return PartitionSpec(self.batch, self.axes(*TOKENS))

    @property
    def wide(self) -> PartitionSpec:
        """Of [row, token, heads or hidden units, ...] inside a layer."""
        return PartitionSpec(self.batch, self.axes("context"), self.tensor)

    @property
    def in_step(self) -> Axes:
        """The axes, of the mesh and of `each`, along which devices must take the same branch around a collective."""
        shared = (axis for axis in self.mesh.axis_names if axis not in self.apart or axis not in self.mapped)
        return *shared, *map(_entry_name, self.mapped)

    def within(self, axis: str) -> "Rules":
        """The rules for code that runs inside `each(axis, ...)`."""
        return replace(self, mapped=(*self.mapped, axis))

    def sharding(self, *axes: str | Axes | None) -> NamedSharding:
        """With no axes, a copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def weight(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> NamedSharding:
        """Where a weight is stored. `axes` name its last dimensions; any before them stack layers."""
        places = self._places(name, shape, axes, over_data)
        return self.sharding(*places) if any(places) else self.sharding()

    def place(self, x: Array, *axes: str | Axes | None) -> Array:
        return (
            jax.lax.with_sharding_constraint(x, self.sharding(*axes))
            if self.mesh.size > 1 and not self.on_device
            else x
        )

    def rows(self, x: Array) -> Array:
        """Keeps an activation [row, token, ...] as it is between layers."""
        return self.place(x, *self.stream)

    def gather(self, weight: Array, dtype: Any, first_axis: str | Axes | None = None, *others: Axes | None) -> Array:
        """An array, whole on every device but along these axes. It is cast first, so bfloat16 crosses the network."""
        stored = weight.dtype

        def forward(weight: Array) -> Array:
            weight = self._as_stored(weight)
            if stored != dtype:
                # Given a plain cast, the TPU compiler casts all layers' weights before their loop, and holds that copy.
                weight = jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
            return self.place(weight.astype(dtype), first_axis, *others)

        # The gradient is left unconstrained. Whole on every device, it would be all-reduced and not reduce-scattered.
        gathered = jax.custom_vjp(forward)
        gathered.defvjp(
            lambda weight: (forward(weight), None), lambda _, gradient: (self._as_stored(gradient.astype(stored)),)
        )
        return gathered(weight)

    def local(self, function: Callable[..., Any], specs: Sequence[Any], results: Any) -> Callable[..., Any]:
        """`function` on each device's own parts of its arguments and results."""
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
        """As `local`, with weights, each with its logical axes, as the last arguments.

        They arrive split only by experts and the tensor axes. Gathering them inside makes their gradients scatter.
        """
        places = [self._places("a weight", weight.shape, axes) for weight, axes in weights]

        def gathered(part: Array, places: list[Axes], axes: Axes) -> Array:
            for side, (place, logical) in enumerate(zip(places, axes, strict=True)):
                over = tuple(axis for axis in place if axis not in (*TENSOR, logical) and self.size((axis,)) > 1)
                part = self._all_gather(part, over, side) if over else part
            return part

        def inside(parts: list[Array], *arguments: Any) -> Any:
            ways: Any = (
                partial(gathered, places=own, axes=axes) for own, (_, axes) in zip(places, weights, strict=True)
            )
            ways = (_with_float32_gradient(way, dtype) if self.float32_sums else way for way in ways)
            return function(*arguments, *(way(part) for way, part in zip(ways, parts, strict=True)))

        handed = jnp.float32 if self.float32_sums else dtype
        parts = [self.gather(weight, handed, *place) for (weight, _), place in zip(weights, places, strict=True)]
        return partial(self.local(inside, [[PartitionSpec(*place) for place in places], *specs], results), parts)

    def per_device(self, function: Callable[..., Any], weights: Sequence[str | None] = ()) -> Callable[..., Any]:
        """`function` on each device's own whole rows of its arguments and results.

        Its last arguments may be weights. `weights` has the mesh axis, if any, that splits each one's first axis.
        """

        def call(*arguments: Any) -> Any:
            specs = map(PartitionSpec, [*[self.batch] * (len(arguments) - len(weights)), *weights])
            return self.local(function, list(specs), PartitionSpec(self.batch))(*arguments)

        return call

    def _as_stored(self, matrix: Array) -> Array:
        """Keeps one layer's matrix in row-major order.

        A GPU gathers along the first dimension in memory. To gather along another, XLA would otherwise hold a
        transposed copy of all layers' matrices, and another of their gradients.
        """
        on_gpus = isinstance(self.mesh, Mesh) and self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "gpu"
        held = on_gpus and not self.on_device and matrix.ndim == 2
        return with_layout_constraint(matrix, Layout((0, 1))) if held else matrix

    def _all_gather(self, part: Array, over: Axes, side: int) -> Array:
        device = self.mesh.abstract_mesh.abstract_device
        if device and device.device_kind.startswith("TPU"):
            return jax.lax.all_gather(part, over, axis=side, tiled=True)
        # A GPU gathers along the first dimension in memory. For any other, XLA holds all layers transposed as well.
        return jax.lax.collapse(jnp.moveaxis(jax.lax.all_gather(part, over), 0, side), side, side + 2)

    def _places(self, name: str, shape: Sequence[int], axes: Sequence[str], over_data: bool = False) -> list[Axes]:
        stacked = len(shape) - len(axes)
        places: list[Axes] = [()] * len(shape)

        def sides(*logical: str) -> list[int]:
            return [stacked + axes.index(axis) for axis in logical if axis in axes]

        def split(over: Axes, choices: list[int]) -> bool:
            even = [side for side in choices if shape[side] % self.size(places[side] + over) == 0]
            for side in even[:1]:
                places[side] += over
            return bool(even)

        if "expert" in axes and not split(("expert",), sides("expert")):
            count = shape[sides("expert")[0]]
            raise InputError(
                f"ici_expert_parallelism x dcn_expert_parallelism is {self.mesh.shape['expert']}, which must divide "
                f"num_experts={count}. Use one of {divisors(count)}."
            )
        split(self.tensor, sides(*WIDE))
        # Experts are dealt out over the expert axis. For all other weights, that axis is more FSDP.
        over = self.axes("fsdp", "context", *["expert"] * ("expert" not in axes), *["data"] * over_data)
        choices = sides(*FSDP_CHOICES) if len(set(axes) - {"expert"}) > 1 else []  # A vector is not worth it.
        if choices and not split(over, choices):
            ways = self.size(over)
            if over_data:
                raise InputError(
                    f"shard_optimizer_over_data cannot split {name} {tuple(shape)} {ways} ways. Turn it off."
                )
            raise InputError(
                f"{name} of shape {tuple(shape)} cannot be split {ways} ways. Choose an ici_fsdp_parallelism (times "
                "dcn_fsdp_parallelism) that divides base_emb_dim, and give the other devices to ici_data_parallelism."
            )
        split(self.axes("fsdp_transpose", "core"), sides(*WIDE, "embed"))
        layers = [0] * stacked
        split(self.axes("stage"), layers + choices if self.stages_hold_runs else choices + layers)
        return places


def _with_float32_gradient(gather: Callable[[Array], Array], dtype: Any) -> Callable[[Array], Array]:
    """A float32 part travels in `dtype`, and its gradient in float32."""

    def gathered(part: Array) -> Array:
        scatter = jax.linear_transpose(gather, jax.ShapeDtypeStruct(part.shape, part.dtype))
        narrow = jax.custom_vjp(lambda part: gather(part.astype(dtype)))
        narrow.defvjp(lambda part: (narrow(part), None), lambda _, gradient: scatter(gradient.astype(jnp.float32)))
        return narrow(part)

    return gathered
