"""Tokamax's grouped matmuls for NVIDIA GPUs, imported by names that spare us jax-triton.

Tiles are fixed here. Nothing is timed to choose them, so a restart gives the same bits.
"""

from functools import partial
from typing import Any

import jax
import tokamax
from jax import Array
from tokamax._src import gpu_utils
from tokamax._src.ops.ragged_dot import base as ragged
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu as grouped


def has_weight_gradient() -> bool:
    """Returns whether this GPU has a kernel for the weights' gradient. Only Hopper does."""
    return gpu_utils.is_sm90()


def grouped_matmul(x: Array, weights: Array, sizes: Array) -> Array:
    """Returns the grouped matmul of x [row, in] and weights [group, in, out]."""
    return _ragged_dot(x, weights, sizes, ragged.DEFAULT_RAGGED_DOT_DIM_NUMS, stages=4)


def weight_gradient(x: Array, y: Array, sizes: Array) -> Array:
    """Returns each group's x.T @ y as [group, in, out]. Rows are masked by multiplying, so none may hold a NaN."""
    return _ragged_dot(x, y, sizes, ragged.RAGGED_CONTRACTING_DOT_DIM_NUMS, stages=2)


@partial(jax.jit, static_argnames=("numbers", "stages"))  # So that the kernel is lowered once for each shape.
def _ragged_dot(left: Array, right: Array, sizes: Array, numbers: Any, stages: int) -> Array:
    """Calls the kernel with the tiles that win on most training shapes in the library's own measurements."""
    tiles = None
    if gpu_utils.is_sm90():
        tiles = grouped.Config(block_m=128, block_n=64, block_k=128, num_stages=stages, split_k=1, grid_tile_width=4)
    elif gpu_utils.is_sm100():
        blocks = dict.fromkeys(("block_m", "block_n", "block_k"), 128)
        order = {"grid_minor_dim": grouped.common.MatmulDimension.M, "grid_tile_width": 4}
        tiles = grouped.Config(**blocks, **order, num_stages=2, split_k=1, persistent=False, collective=True)
    with tokamax.config.ignore_autotuning_cache(True):
        kernel = grouped.PallasMosaicGpuRaggedDot(config=tiles)
        return kernel(left, right, group_sizes=sizes, ragged_dot_dimension_numbers=numbers, precision="default")
