"""The planner's inputs: the training settings, the cluster and the parallelism."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from maxtext.errors import suggestion
from maxtext.specs.hardware import Chip, chips, unmet_needs
from maxtext.specs.remat import POLICIES, RematPolicy

PRECISIONS = ("bf16", "fp16", "fp32", "fp8", "int8")
OPTIMIZERS = ("adamw", "adam_pax", "muon", "schedule_free", "schedule_free_adamw", "sgd")


@dataclass(frozen=True)
class Training:
    """The batch, precision, optimizer and kernels of a training job."""

    micro_batch_size: int  # Sequences of one data-parallel rank.
    seq_length: int
    grad_accum_steps: int  # Micro-batches a step, which are also those of a pipeline.
    precision: str = "bf16"
    activation_checkpointing: bool = True
    optimizer: str = "adamw"
    remat_policy: str | RematPolicy | None = None  # The trainer's key. It overrides activation_checkpointing.
    optimizer_offload: bool = False
    # pytorch: 16-bit weights with float32 masters, and 1F1B pipelines. jax: as this trainer stores and schedules.
    framework: str = "pytorch"
    weight_bytes: int = 4  # These two are for jax.
    first_moment_bytes: int = 4
    loss_tiles: int = 0  # 0 computes all logits at once.
    flash_attention: int = 2  # The kernel's generation: 0 is none, and 2 stands for all later ones.
    experts: str = ""  # These two are this trainer's kernels, by their names in `Tuning`.
    exchange: str = ""
    optimizer_arrays: float | None = None  # For each weight, in an optimizer that is none of OPTIMIZERS.
    trained_share: float = 1.0  # The share of the parameters that is trained. The others have no optimizer state.
    ema: bool = False  # Keeps a float32 moving average of the trained parameters.
    reduce_bytes: int = 0  # Bytes per gradient entry in reductions. 0: the same as an activation's.
    sums_replicas_once: bool = False  # All-reduces gradients once, in float32, after the last micro-batch.
    overlaps_syncs: bool = False  # Whether DiLoCo's syncs overlap with steps.
    # Under LoRA, a device's float32 parameters of adapters, and those whose optimizer state it holds. They alone train.
    adapters: float = 0.0
    optimized_adapters: float = 0.0
    own_step: bool = False  # The step is this trainer's, whose GPU kernels are known from its compiled programs.
    layer_work: float = 1.0  # A factor on the layers' work, where a pipeline's stages compute each other's parts.
    ngrams_in_stages: bool = False  # Whether a pipeline has a layer with n-grams, whose table each stage then copies.
    expert_nodes: int = 1  # Above 1, tokens cross to these nodes first, and `exchange` is the one within each.

    @property
    def remat(self) -> RematPolicy | None:
        """The remat policy, or None if all activations are saved."""
        if self.remat_policy is None:
            return RematPolicy() if self.activation_checkpointing else None
        return POLICIES[self.remat_policy] if isinstance(self.remat_policy, str) else self.remat_policy


@dataclass(frozen=True)
class Cluster:
    """The chips of a job, and the links between them."""

    chip: str | Chip
    chips_per_node: int
    num_nodes: int
    intra_node_gb_per_s: float | None = None  # Per chip, in one direction. None is the chip's usual.
    inter_node_gb_per_s: float | None = None
    nodes_per_rack: int | None = None
    node_label: str = "node"
    rack_label: str = "rack"
    pod_label: str = "pod"
    slices: int = 1  # For TPUs. The torus joins all nodes of a slice.

    @property
    def hardware(self) -> Chip:
        return self.chip if isinstance(self.chip, Chip) else chips()[self.chip.lower().removeprefix("tpu-")]

    @property
    def chips(self) -> int:
        return self.chips_per_node * self.num_nodes

    @property
    def devices_per_node(self) -> int:
        return self.chips_per_node * self.hardware.devices

    @property
    def devices(self) -> int:
        return self.devices_per_node * self.num_nodes

    @property
    def fabric_devices(self) -> int:
        """The number of devices that the fast links join: an NVLink domain or a TPU slice."""
        chip = self.hardware
        if not chip.fabric_chips:
            return self.devices_per_node
        return min(max(self.devices // self.slices, 1), chip.fabric_chips * chip.devices)


@dataclass(frozen=True)
class Parallelism:
    """The degrees of parallelism, in devices. dp is what tp, pp and cp leave, and ep is carved out of it."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    zero_stage: int = 0
    fsdp_shard_group_size: int = 0  # Ranks of dp that share one copy. 0 is all.
    distributed_optimizer: bool = False  # Splits the optimizer's state over all of dp, whatever the rest.
    virtual_stages: int = 1
    pipeline_passes: int = 1  # Times that a step fills and drains its pipeline.
    expert_tp: bool = True  # False keeps experts whole, and carves ep out of tp x cp x dp.
    diloco_replicas: int = 1
    diloco_sync_period: int = 0  # 0 is no DiLoCo.
    diloco_bytes: int = 4


def single_node_8gpu(chip: str | Chip) -> Cluster:
    return Cluster(chip, 8, 1)


def cluster_64gpu(chip: str | Chip) -> Cluster:
    return Cluster(chip, 8, 8)


def invalid_inputs(training: Training, cluster: Cluster, parallelism: Parallelism) -> Iterator[str]:
    """Yields a sentence for each input that makes an analysis impossible."""
    for given in (training, cluster, parallelism):
        for field in fields(given):
            value = getattr(given, field.name)
            lowest = 0 if field.default == 0 or field.name == "flash_attention" else 1
            whole = field.type is int or (field.type == int | None and value is not None)
            if whole and not (isinstance(value, Integral) and lowest <= int(value) < 2**31):
                yield f"{field.name}={value!r} must be a whole number, from {lowest} up."
            if field.type is bool and value not in (True, False):
                yield f"{field.name}={value!r} must be True or False."
            if field.name.endswith("gb_per_s") and value is not None and not _positive(value):
                yield f"{field.name}={value!r} must be positive."
    choices = {"precision": PRECISIONS, "optimizer": OPTIMIZERS, "framework": ("pytorch", "jax")}
    if not isinstance(training.remat_policy, RematPolicy | None):
        choices["remat_policy"] = tuple(POLICIES)
    for name, known in choices.items():
        if getattr(training, name) not in known:
            yield f"{name}={getattr(training, name)!r} must be one of {', '.join(known)}."
    if parallelism.zero_stage not in range(4):
        yield f"zero_stage={parallelism.zero_stage} must be from 0 to 3."
    if isinstance(cluster.chip, Chip):
        yield from (f"The chip {cluster.chip.name} needs {need}." for need in unmet_needs(cluster.chip))
    elif str(cluster.chip).lower().removeprefix("tpu-") not in chips():
        hint = suggestion(str(cluster.chip), chips()) or f" These are: {', '.join(chips())}."
        yield f"chip={cluster.chip!r} is not known.{hint}"


def _positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
