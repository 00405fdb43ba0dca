"""Arranges devices into a mesh whose ICI axes stay inside a slice."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from maxtext.configs.schema import Parallelism
from maxtext.errors import InputError, brief
from maxtext.specs.layout import Layout


def count_slices(config: Parallelism, devices: Sequence[jax.Device]) -> int:
    """Returns the number of slices or nodes, which on CPUs and GPUs the config may choose."""
    sizes = {key: size for key, size in config if key.startswith("dcn_") and size > 1}
    asked = config.num_slices if config.num_slices > 0 else math.prod(sizes.values())
    if devices[0].platform == "cpu":
        if config.num_slices == -1 and len(devices) % asked:
            raise InputError(
                f"{' x '.join(f'{key}={size}' for key, size in sizes.items())} must divide the {len(devices)} CPU "
                "device(s). JAX_NUM_CPU_DEVICES asks for more."
            )
        return asked
    found = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "gpu" and asked % found == 0 and len(devices) % asked == 0:
        return asked  # XLA makes one slice of all nodes that NVLink joins, and a job may still count them.
    if config.num_slices not in (-1, found):
        raise InputError(f"num_slices={config.num_slices}, but the devices form {found}. Set num_slices=-1.")
    return found


def build_mesh(config: Parallelism, layout: Layout, devices: Sequence[jax.Device]) -> Mesh:
    """Returns the mesh of `layout`, with each slice's devices arranged to suit its topology."""
    ordered = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.id))
    size = len(ordered) // layout.slices
    try:
        slices = [
            mesh_utils.create_device_mesh(
                layout.ici, ordered[start : start + size], allow_split_physical_axes=config.allow_split_physical_axes
            )
            for start in range(0, len(ordered), size)
        ]
    except NotImplementedError as error:
        raise InputError(
            f"The mesh {layout} does not map onto this torus: {brief(error)} "
            "Change the ici_ sizes, or set allow_split_physical_axes=true."
        ) from error
    return Mesh(_in_mesh_order(np.array(slices), layout), layout.axes)


def slice_of_each_device(layout: Layout) -> list[int]:
    """Returns the number of the slice or node that holds each of the mesh's devices, in the mesh's order."""
    return _in_mesh_order(np.arange(layout.devices) // math.prod(layout.ici), layout).ravel().tolist()


def _in_mesh_order(by_slice: np.ndarray, layout: Layout) -> np.ndarray:
    # [*dcn, *ici] to [dcn 0, ici 0, dcn 1, ici 1, ...], so that each axis is its DCN part times its ICI part.
    paired = [axis + offset for axis in range(len(layout.axes)) for offset in (0, len(layout.axes))]
    return by_slice.reshape(*layout.dcn, *layout.ici).transpose(paired).reshape(tuple(layout.sizes.values()))
