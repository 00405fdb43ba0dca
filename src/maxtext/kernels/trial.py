"""What a check of a kernel on the device consists of, and helpers that draw its operands."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.configs.schema import Config
from maxtext.kernels.target import Target
from maxtext.specs.kernels import Quantization, Tuning
from maxtext.specs.layout import TOKENS, Layout
from maxtext.specs.model import ModelSpec

Arrays = dict[str, Array]
Draw = Callable[[Array, tuple[int, ...]], Array]

# Tolerances of the relative error. Rounding to bfloat16 leaves up to 0.007, and float32 on a CPU 0.000003.
BFLOAT16, FLOAT32_ON_ACCELERATORS, FLOAT32 = 2e-2, 2e-3, 1e-4
FOUR_BITS = 0.35  # No operands survive NVFP4's random rotation unrounded.
SEQUENCES = 2  # On each device. `documents` packs the two differently.


class TrialJob(Protocol):
    """The job whose kernels are tried."""

    config: Config
    spec: ModelSpec
    layout: Layout
    tuning: Tuning

    @property
    def target(self) -> Target: ...


def noise(key: Array, shape: tuple[int, ...]) -> Array:
    """Returns uniform values with a mean of 0 and a variance of 1, as a hash of `key` and each entry's index.

    `jax.random` would take longer to compile than some kernels do.
    """
    bits = key
    for axis in range(len(shape)):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return ((bits >> 8).astype(jnp.float32) / 2**23 - 1) * 3**0.5


@dataclass(frozen=True)
class Trial:
    """A kernel, its reference implementation, and operands on which to compare them."""

    name: str
    avoid: str  # The setting with which a job does without this kernel, if there is one.
    operands: Callable[[Iterator[Array]], Arrays]  # From random keys, in the job's types. All are differentiated.
    kernel: Callable[..., Any]  # It takes the operands by name, and gives an array or a tuple of them.
    reference: Callable[..., Any]  # The same, for the same values in float32.
    weights: tuple[str, ...] = ()  # The operands whose gradients are summed over devices.
    draw: Draw = noise  # The gradient of the output.
    least_tolerance: float = 0.0


def documents(length: int, most: int) -> np.ndarray:
    """Returns the segment ids of two sequences: a long document between short ones, and several uneven ones."""
    short = min(length // 8, 128)
    starts = [[short, 1, length - short], [length // 2, length // 5 + 3, length // 2 + 1, length - length // 7]]
    kept = slice(most - 1 if most > 0 else None)
    segments = np.array([1 + np.searchsorted(sorted({*row[kept]} - {0}), range(length), "right") for row in starts])
    segments[0, length - short // 3 :] = 0
    return segments.astype(np.int32)


def segments_for(job: TrialJob, length: int) -> np.ndarray | None:
    """Returns the segment ids of `documents` if the job packs its sequences, and otherwise None."""
    return documents(length, job.config.max_segments_per_seq) if job.config.packed else None


def over_all_devices(job: TrialJob) -> PartitionSpec:
    """Returns the sharding that gives each device its own part of an array's first dimension."""
    return PartitionSpec(job.target.rules.mesh.axis_names)


def run_recurrence(job: TrialJob, kernel: Callable[..., Array], setting: Any, *operands: Array) -> Array:
    """Calls `kernel(*operands, segments, setting)` on each device's own sequences, and zeroes its output on padding."""
    packed, spec = segments_for(job, operands[0].shape[1]), over_all_devices(job)

    def on_device(*operands: Array) -> Array:
        output = kernel(*operands, None if packed is None else jnp.asarray(packed), setting)
        return output if packed is None else output * (packed != 0)[:, :, None, None]

    return job.target.rules.shard_map(on_device, [spec] * len(operands), spec)(*operands)


def powers_of_two(key: Array, shape: tuple[int, ...]) -> Array:
    """Returns values that 8-bit types hold, so that a quantized matmul can be held to the tolerance of bfloat16.

    Rows and columns differ in size, so a scale in the wrong place shows.
    """
    rows, columns = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    return jnp.where(noise(key, shape) < 0, -1, 1) * jnp.float32(0.5 ** (rows % 3)) * jnp.float32(0.5 ** (columns % 2))


def for_matmuls(job: TrialJob) -> tuple[Target, Draw, float]:
    """Returns the target, the way to draw operands, and the least tolerance for a trial of a matmul.

    The target finds its own ranges for quantization, as a fixed range suits only the job's own values.
    """
    target, name = job.target, job.tuning.quantization.name
    if not name:
        return target, noise, 0.0
    target = replace(target, tuning=replace(target.tuning, quantization=Quantization(name)))
    return target, powers_of_two, FOUR_BITS if name == "te_nvfp4" else BFLOAT16


def batch_shape(job: TrialJob, tokens: int) -> tuple[int, int]:
    """Returns the number and length of sequences with which each device has this many tokens."""
    rules = job.target.rules
    return rules.size(rules.batch), tokens * job.layout.size(*TOKENS)


def narrow_width(job: TrialJob) -> int:
    """Returns a small model width that FSDP still divides."""
    return math.lcm(256, job.layout.size("fsdp", "context", "expert"))


def stored(target: Target, weight: Array, axes: tuple[str, ...]) -> Array:
    """Shards a weight as the job stores it."""
    return target.rules.place(weight, *target.rules.weight("a weight", weight.shape, axes).spec)
