"""How a job's devices and sequences are divided."""

import math
from dataclasses import dataclass, replace

from maxtext.configs.budget import multiples_near, with_batch
from maxtext.configs.derived import micro_batch_sequences
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Data, Parallelism
from maxtext.errors import InputError

AXES = ("data", "fsdp", "expert")  # Every mesh has these. It has the others only where a job uses them.
ALL_AXES = ("diloco", "data", "stage", "fsdp", "fsdp_transpose", "context", "expert", "tensor", "tensor_sequence")
BATCH_AXES = ("diloco", "data", "fsdp", "fsdp_transpose", "expert")  # These split the batch.
TENSOR = ("tensor", "tensor_sequence")
TOKENS = ("context", *TENSOR)  # These split each sequence.
EVAL_GLOBAL_BATCH = 64  # The default of eval_global_batch_size. Scores stay comparable only while it stays.


def key_of(group: str, axis: str) -> str:
    """Returns the key that sets a mesh axis's size in the group ici or dcn."""
    return f"{group}_{'pipeline' if axis == 'stage' else axis}_parallelism"


@dataclass(frozen=True)
class Layout:
    """The sizes of the mesh axes, within and between slices, and of the batches."""

    ici: tuple[int, ...]  # A size for each of `axes`.
    dcn: tuple[int, ...]
    micro_batch: int  # Sequences over all devices.
    global_batch: int
    eval_batch: int
    axes: tuple[str, ...] = AXES

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: ici * dcn for axis, ici, dcn in zip(self.axes, self.ici, self.dcn, strict=True)}

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    def named(self, *axes: str) -> str:
        """Returns the settings that give these axes their sizes, for a message."""
        groups = {"ici": self.ici, "dcn": self.dcn}
        sizes = {
            key_of(group, axis): groups[group][n]
            for group in groups
            for n, axis in enumerate(self.axes)
            if axis in axes
        }
        return " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)

    @property
    def devices(self) -> int:
        return self.size(*self.axes)

    @property
    def slices(self) -> int:
        return math.prod(self.dcn)

    @property
    def replica(self) -> "Layout":
        """The layout of one of DiLoCo's replicas."""
        if "diloco" not in self.axes:
            return self
        sequences = {name: getattr(self, name) // self.size("diloco") for name in ("micro_batch", "global_batch")}
        return replace(self, ici=self.ici[1:], dcn=self.dcn[1:], axes=self.axes[1:], **sequences)

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self.sizes.items() if size > 1) or "one device"


def layout(config: Parallelism, devices: int, slices: int) -> Layout:
    """Returns the job's mesh and batches on these devices, or raises if they do not divide."""
    if devices % slices:
        raise InputError(f"num_slices={slices} must divide the {devices} devices. Use one of {divisors(devices)}.")
    config = with_batch(config, devices)
    micro_batch = micro_batch_sequences(devices, config.sequences_per_device)
    global_batch = micro_batch * config.gradient_accumulation_steps
    eval_sequences = devices * config.eval_per_device_batch_size
    if max(global_batch, eval_sequences) * config.max_target_length >= 2**31:
        key = "global_batch_size" if config.global_batch_size else "per_device_batch_size x gradient_accumulation_steps"
        raise InputError(f"A batch is over the limit of 2^31 tokens. Lower max_target_length, or {key}.")
    ici, dcn = _sizes(config, "ici", devices // slices, "devices of a slice"), _sizes(config, "dcn", slices, "slices")
    if ici["diloco"] * dcn["diloco"] > 1 and not config.enable_diloco:
        raise InputError("ici_diloco_parallelism and dcn_diloco_parallelism need enable_diloco=true.")
    always = (*AXES, "diloco") if config.enable_diloco else AXES
    axes = tuple(axis for axis in ALL_AXES if axis in always or ici[axis] * dcn[axis] > 1)
    found = Layout(
        ici=tuple(ici[axis] for axis in axes),
        dcn=tuple(dcn[axis] for axis in axes),
        micro_batch=micro_batch,
        global_batch=global_batch,
        eval_batch=max(int(eval_sequences), 1) if eval_sequences else micro_batch,
        axes=axes,
    )
    ways = found.size(*BATCH_AXES, "stage")
    if config.global_batch_size and global_batch % ways:
        raise InputError(
            f"global_batch_size={global_batch} must be a multiple of {ways}, for {found.named(*BATCH_AXES, 'stage')}. "
            f"Use {multiples_near(global_batch, ways)}."
        )
    if not micro_batch or micro_batch % ways:
        raise InputError(
            f"per_device_batch_size={config.sequences_per_device} gives {micro_batch} sequences on {devices} "
            f"devices, and {found.named(*BATCH_AXES, 'stage') or 'a step'} needs a multiple of {ways}. "
            f"Use a multiple of {ways / devices:.8g}."
        )
    if global_batch % config.olmo_data_parallel_ranks:
        raise InputError(f"olmo_data_parallel_ranks must divide the global batch. Use one of {divisors(global_batch)}.")
    return found


def eval_global_batch(config: Data, layout: Layout) -> int:
    """Returns the sequences in each of eval_steps' batches, which the devices score `eval_batch` at a time."""
    if config.eval_steps <= 0:
        return layout.eval_batch
    sequences = config.eval_global_batch_size or (
        layout.eval_batch if config.eval_per_device_batch_size else EVAL_GLOBAL_BATCH
    )
    if sequences * config.max_target_length >= 2**31:
        raise InputError("A held-out batch is over the limit of 2^31 tokens. Lower eval_global_batch_size.")
    return sequences


def _sizes(config: Parallelism, group: str, total: int, what: str) -> dict[str, int]:
    given = {key_of(group, axis): getattr(config, key_of(group, axis)) for axis in ALL_AXES}
    known = math.prod(size for size in given.values() if size != -1)
    sizes = tuple(total // known if size == -1 else size for size in given.values())
    if math.prod(sizes) != total:
        listed = (
            " x ".join(f"{key}={size}" for key, size in given.items() if size != 1) or f"The {group}_ sizes, all 1,"
        )
        raise InputError(
            f"{listed} must multiply to {total}, the number of {what}. "
            f"Use sizes from {divisors(total)}, and -1 for the one that takes what is left."
        )
    return dict(zip(ALL_AXES, sizes, strict=True))
