"""The trainer's own config as a question to the planner. The layout and the tuning are those that `train` would use."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from maxtext import registry
from maxtext.configs.budget import sized
from maxtext.configs.schema import Config
from maxtext.planner.analysis import Analysis, analyze
from maxtext.planner.duration import Conditions, Duration, duration
from maxtext.planner.inputs import Cluster, Parallelism, Training
from maxtext.planner.job import Job
from maxtext.planner.memory import GB, memory
from maxtext.planner.placement import Placement, size_of
from maxtext.planner.shape import Shape
from maxtext.specs.balancing import balancing
from maxtext.specs.groups import trained_share
from maxtext.specs.hardware import Chip, Topology
from maxtext.specs.layout import ROWS, TENSOR, Layout, layout
from maxtext.specs.remat import LADDER, NOTHING_KEPT
from maxtext.specs.tuning import Tuning, tune

BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}
# Twice the median errors on published runs that were left out of the fit. The last is a judgement.
DENSE_SPREAD, OTHER_SPREAD, CALIBRATED_SPREAD = 0.14, 0.38, 0.1
NODES_PER_RACK = 16  # Only for drawing, where no fabric says what a rack is.
GROUPS = {
    "tp": TENSOR,
    "cp": ("context",),
    "ep": ("expert",),
    "fsdp": ("fsdp", "fsdp_transpose", "expert"),
    "dp": ("data",),
    "pp": ("stage",),
    "diloco": ("diloco",),
}


class Plan(NamedTuple):
    config: Config
    layout: Layout
    tuning: Tuning
    job: Job
    analysis: Analysis
    conditions: Conditions = Conditions()

    @property
    def peak_bytes(self) -> int:
        return round(self.analysis.memory_breakdown.total_gb * 1e9)

    @property
    def duration(self) -> Duration:
        return duration(self.config, self.layout, self.analysis, self.job.cluster.chips, self.conditions)

    @property
    def days(self) -> float:
        return self.duration.total / 86400

    @property
    def spread(self) -> float:
        """The share by which the true speed may well differ, either way."""
        plain = not self.job.shape.model.moe and self.job.training.precision == "bf16"
        return CALIBRATED_SPREAD if self.conditions.speed else DENSE_SPREAD if plain else OTHER_SPREAD

    def at_best_period(self) -> "Plan":
        return self._replace(config=self.config.updated({"checkpoint_period": self.duration.best_period}))

    def under(self, conditions: Conditions) -> "Plan":
        """With the speed that they have measured, if any."""
        old, factor = self.analysis.throughput, conditions.speed or 1
        rates = {
            name: getattr(old, name) * factor for name in ("tokens_per_second", "tokens_per_second_per_chip", "mfu")
        }
        seconds = {name: time / factor for name, time in old.seconds.items()}
        speed = replace(old, step_time_s=old.step_time_s / factor, seconds=seconds, **rates)
        return self._replace(analysis=replace(self.analysis, throughput=speed), conditions=conditions)

    @property
    def chip_hours(self) -> float:
        return 24 * self.days * self.job.cluster.chips


def cluster_of(topology: Topology, slices: int) -> Cluster:
    chip, count = topology.chip, math.prod(topology.shape)
    if chip.platform != "tpu":
        return Cluster(chip, count, slices, nodes_per_rack=chip.fabric_chips // count or NODES_PER_RACK)
    host = math.gcd(count, math.prod(topology.chips_per_host))
    return Cluster(chip, host, count // host * slices, None, None, count // host, "host", "slice", "cluster", slices)


def plan(config: Config, shape: Shape, topology: Topology, slices: int) -> Plan:
    config = sized(config, topology.devices * slices)
    found, model = layout(config, topology.devices * slices, slices), shape.model
    at_once = balancing(config, found.replica).rows_at_once if model.moe else 1
    chip = topology.chip

    def tuned(config: Config) -> Tuning:
        return tune(config, model, chip.platform, found.replica.devices, at_once, found.replica, chip=chip)

    tuning = tunings(config, shape, found, chip, tuned)[0]
    job = _job(config, shape, found, tuning, cluster_of(topology, slices))
    return Plan(config, found, tuning, job, analyze(job))


def tunings(
    config: Config, shape: Shape, found: Layout, chip: Chip, tuned: Callable[[Config], Tuning], capacity: int = 0
) -> list[Tuning]:
    """For remat_policy=auto: the one that keeps most and fits with the margin, then those that keep less.

    `capacity` is in bytes, where a device offers another than the chip's usual.
    """
    if config.remat_policy != "auto":
        return [tuned(config)]
    ladder = [tuned(config.updated(NOTHING_KEPT | settings)) for settings in LADDER]
    cluster = Cluster(chip, found.devices // chip.devices, 1)  # Memory does not depend on the network.
    for rung, tuning in enumerate(ladder):
        if GB * memory(_job(config, shape, found, tuning, cluster)).with_margin_gb <= (capacity or chip.usable_bytes):
            return ladder[rung:]
    return ladder[-1:]


def _job(config: Config, shape: Shape, found: Layout, tuning: Tuning, cluster: Cluster) -> Job:
    passes = found.global_batch // found.size(*ROWS) // tuning.rows_per_pass
    microbatches, repeats = (tuning.pipeline.microbatches, tuning.pipeline.repeats) if tuning.pipeline else (1, 1)
    arrays = registry.get("optimizer", config.opt_type, config.plugins).state_arrays
    training = Training(
        micro_batch_size=tuning.rows_per_pass // microbatches,
        seq_length=config.max_target_length,
        grad_accum_steps=passes * microbatches,
        precision=_precision(config),
        optimizer=config.opt_type if arrays is None else "adamw",
        optimizer_arrays=arrays,
        remat_policy=tuning.kept or "none",
        optimizer_offload=config.optimizer_memory_host_offload,
        framework="jax",
        weight_bytes=BYTES[config.weight_dtype],
        first_moment_bytes=BYTES[config.mu_dtype or config.weight_dtype],
        loss_tiles=tuning.loss_tiles or 0,
        flash_attention={"dot_product": 0, "blocked": 1}.get(tuning.attention, 2),
        experts=tuning.experts or "",
        exchange=tuning.exchange,
        expert_nodes=tuning.expert_nodes,
        trained_share=trained_share(config, shape.model),
        ema=config.ema_decay > 0,
        reduce_bytes=BYTES.get(config.gradient_reduce_dtype, 0),
        own_step=True,
        sums_replicas_once=tuning.sums_replicas_once,
        overlaps_syncs=config.enable_streaming_diloco and config.num_communication_overlapping_steps > 0,
    )
    placement = _placement(found)
    parallelism = Parallelism(
        size_of(placement["tp"]),
        size_of(placement["pp"]),
        size_of(placement["cp"]),
        size_of(placement["ep"]),
        zero_stage=3,
        fsdp_shard_group_size=size_of(placement["fsdp"]),
        distributed_optimizer=config.shard_optimizer_over_data,
        virtual_stages=repeats,
        pipeline_passes=passes,
        diloco_replicas=found.size("diloco"),
        diloco_sync_period=config.diloco_sync_period * config.enable_diloco,
        diloco_bytes=BYTES[config.diloco_communication_dtype],
    )
    return Job(shape, training, cluster, parallelism, placement)


def _precision(config: Config) -> str:
    if config.dtype == "float32":
        return "fp32"
    return "int8" if config.quantization == "int8" else "fp8" if "fp" in config.quantization else "bf16"


def _placement(found: Layout) -> Placement:
    """Devices are numbered slice by slice, and in each along the mesh's last axis first."""
    digits, stride = [], 1
    for sizes in (found.ici, found.dcn):
        for axis, size in zip(reversed(found.axes), reversed(sizes), strict=True):
            digits += [(axis, stride, size)] * (size > 1)
            stride *= size
    return {
        name: tuple((stride, size) for axis, stride, size in digits if axis in axes) for name, axes in GROUPS.items()
    }
