"""Translates the trainer's config into the planner's inputs, with the layout and tuning that `train` would use."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from maxtext import registry
from maxtext.checkpoint.frozen import frozen_sources
from maxtext.configs.budget import sized
from maxtext.configs.schema import Config
from maxtext.planner.adapters import adapters_per_device
from maxtext.planner.analysis import Analysis, analyze
from maxtext.planner.duration import Conditions, Duration, duration
from maxtext.planner.inputs import Cluster, Parallelism, Training
from maxtext.planner.memory import GB, memory
from maxtext.planner.placement import Placement, size_of
from maxtext.planner.shape import Shape, shape_of
from maxtext.planner.storage import BYTES, Storage, storage
from maxtext.planner.workload import Workload
from maxtext.specs import runnable
from maxtext.specs.balancing import sequences_at_once
from maxtext.specs.groups import trained_share
from maxtext.specs.hardware import Chip, Topology
from maxtext.specs.kernels import Tuning
from maxtext.specs.layout import BATCH_AXES, TENSOR, Layout, layout
from maxtext.specs.model import model_spec
from maxtext.specs.remat import LADDER, NOTHING_KEPT
from maxtext.specs.splits import excess_work
from maxtext.specs.tuning import tune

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
    """A config's layout and tuning on a cluster, with the planner's analysis of them."""

    config: Config
    layout: Layout
    tuning: Tuning
    job: Workload
    analysis: Analysis
    conditions: Conditions = Conditions()

    @property
    def peak_bytes(self) -> int:
        return round(self.analysis.memory_breakdown.total_gb * 1e9)

    @property
    def duration(self) -> Duration:
        return duration(self.config, self.layout, self.job, self.analysis.throughput.step_time_s, self.conditions)

    @property
    def storage(self) -> Storage:
        return storage(self.config, self.layout.size("diloco"))

    @property
    def days(self) -> float:
        return self.duration.total / 86400

    @property
    def spread(self) -> float:
        """The fraction by which the true speed may well differ from the prediction, either way."""
        if self.conditions.speed:
            return CALIBRATED_SPREAD
        is_dense_bf16 = not self.job.shape.model.moe and self.job.training.precision == "bf16"
        return DENSE_SPREAD if is_dense_bf16 else OTHER_SPREAD

    def at_best_period(self) -> "Plan":
        """Returns this plan with the checkpoint period that loses the least time."""
        return self._replace(config=self.config.updated({"checkpoint_period": self.duration.best_period}))

    def under(self, conditions: Conditions) -> "Plan":
        """Returns this plan under `conditions`, scaled to their measured speed if they have one."""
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


def shape_of_job(config: Config) -> Shape:
    """Returns the sizes of a job's model, with those of its frozen models, which are read from their files."""
    return shape_of(model_spec(config)).beside(model_spec(source.config) for source in frozen_sources(config))


def check_frozen_models(found: Plan) -> None:
    """Raises unless each frozen model can run on the plan's mesh."""
    for source in frozen_sources(found.config):
        config = source.beside(found.config, found.layout, found.tuning)
        with source.named_in_errors():
            runnable.check_step(config, model_spec(config), found.job.chip, found.layout)


def plan(config: Config, shape: Shape, topology: Topology, slices: int) -> Plan:
    """Returns the plan of a config on `slices` slices or nodes of a topology."""
    config = sized(config, topology.devices * slices)
    mesh_layout, model = layout(config, topology.devices * slices, slices), shape.model
    at_once, chip = sequences_at_once(config, mesh_layout.replica), topology.chip

    def tuned(config: Config) -> Tuning:
        return tune(config, model, chip.platform, at_once, mesh_layout.replica, chip=chip)

    tuning = tunings(config, shape, mesh_layout, chip, tuned)[0]
    job = _workload(config, shape, mesh_layout, tuning, cluster_of(topology, slices))
    return Plan(config, mesh_layout, tuning, job, analyze(job))


def tunings(
    config: Config, shape: Shape, mesh_layout: Layout, chip: Chip, tuned: Callable[[Config], Tuning], capacity: int = 0
) -> list[Tuning]:
    """Returns the tunings to try, in order.

    For remat_policy=auto, the first is the one that saves the most activations and fits with the margin, and those that
    save less follow. `capacity` is a device's memory in bytes, where it differs from the chip's usual.
    """
    if config.remat_policy != "auto":
        return [tuned(config)]
    ladder = [tuned(config.updated(NOTHING_KEPT | settings)) for settings in LADDER]
    chips = max(mesh_layout.devices // chip.devices, 1)  # A run may use one core of a chip.
    cluster = Cluster(chip, chips, 1)  # Memory does not depend on the network.
    for index, tuning in enumerate(ladder):
        needed = GB * memory(_workload(config, shape, mesh_layout, tuning, cluster)).with_margin_gb
        if needed <= (capacity or chip.usable_bytes):
            return ladder[index:]
    return ladder[-1:]


def _workload(config: Config, shape: Shape, mesh_layout: Layout, tuning: Tuning, cluster: Cluster) -> Workload:
    accumulation_steps = mesh_layout.global_batch // mesh_layout.size(*BATCH_AXES) // tuning.rows_per_pass
    microbatches, repeats = (tuning.pipeline.microbatches, tuning.pipeline.repeats) if tuning.pipeline else (1, 1)
    arrays = registry.get("optimizer", config.opt_type, config.plugins).state_arrays
    training = Training(
        micro_batch_size=tuning.rows_per_pass // microbatches,
        seq_length=config.max_target_length,
        grad_accum_steps=accumulation_steps * microbatches,
        precision=_precision(config),
        optimizer=config.opt_type if arrays is None else "adamw",
        optimizer_arrays=arrays,
        remat_policy=tuning.remat or "none",
        optimizer_offload=config.optimizer_memory_host_offload,
        framework="jax",
        weight_bytes=BYTES[config.weight_dtype],
        first_moment_bytes=BYTES[config.mu_dtype or ("float32" if config.lora_rank else config.weight_dtype)],
        loss_tiles=tuning.loss_tiles or 0,
        flash_attention={"dot_product": 0, "blocked": 1}.get(tuning.attention, 2),
        experts=tuning.experts or "",
        exchange=tuning.exchange,
        expert_nodes=tuning.expert_nodes,
        trained_share=trained_share(config, shape.model),
        adapters=adapters_per_device(shape.model, mesh_layout),
        optimized_adapters=adapters_per_device(shape.model, mesh_layout, config.shard_optimizer_over_data),
        ema=config.ema_decay > 0,
        reduce_bytes=BYTES.get(config.gradient_reduce_dtype, 0),
        ngrams_in_stages=any(tuning.pipeline and n >= tuning.pipeline.first_layer for n in config.ngram_layers),
        own_step=True,
        layer_work=excess_work(tuning.pipeline, shape.model),
        sums_replicas_once=tuning.sums_replicas_once,
        overlaps_syncs=config.enable_streaming_diloco and config.num_communication_overlapping_steps > 0,
    )
    placement = _placement(mesh_layout)
    parallelism = Parallelism(
        size_of(placement["tp"]),
        size_of(placement["pp"]),
        size_of(placement["cp"]),
        size_of(placement["ep"]),
        zero_stage=3,
        fsdp_shard_group_size=size_of(placement["fsdp"]),
        distributed_optimizer=config.shard_optimizer_over_data,
        virtual_stages=repeats,
        pipeline_passes=accumulation_steps,
        diloco_replicas=mesh_layout.size("diloco"),
        diloco_sync_period=config.diloco_sync_period if config.enable_diloco else 0,
        diloco_bytes=BYTES[config.diloco_communication_dtype],
    )
    return Workload(shape, training, cluster, parallelism, placement)


def _precision(config: Config) -> str:
    if config.dtype == "float32":
        return "fp32"
    if config.quantization == "int8":
        return "int8"
    return "fp8" if "fp" in config.quantization else "bf16"


def _placement(mesh_layout: Layout) -> Placement:
    """Returns a layout's placement. Devices are numbered slice by slice, and along the mesh's last axis first."""
    digits, stride = [], 1
    for sizes in (mesh_layout.ici, mesh_layout.dcn):
        for axis, size in zip(reversed(mesh_layout.axes), reversed(sizes), strict=True):
            if size > 1:
                digits.append((axis, stride, size))
            stride *= size
    return {
        name: tuple((stride, size) for axis, stride, size in digits if axis in axes) for name, axes in GROUPS.items()
    }
