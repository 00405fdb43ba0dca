"""Puts memory, traffic and time together, and says whether a job can run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from maxtext.configs import pyconfig
from maxtext.configs.fields import divisors
from maxtext.configs.files import Setting
from maxtext.errors import InputError
from maxtext.planner.communication import Communication, communication
from maxtext.planner.constants import Constants
from maxtext.planner.inputs import Cluster, Parallelism, Training, invalid_inputs
from maxtext.planner.memory import GB, Memory, memory
from maxtext.planner.placement import DeviceMap, DeviceRanks, usual_placement
from maxtext.planner.shape import shape_of
from maxtext.planner.throughput import Throughput, throughput
from maxtext.planner.workload import Workload
from maxtext.specs.model import ModelSpec, model_spec

FITTED = Constants()


class Derived(NamedTuple):
    """The sizes that follow from a job's parallelism and its number of devices."""

    dp: int = 0
    replica_groups: int = 0  # Copies of the sharded state.
    fsdp_shard_group_size: int = 0


@dataclass(frozen=True)
class Analysis:
    """A job's predicted memory, traffic and speed, with the reason why it cannot run, if there is one."""

    infeasibility_reason: str | None
    total_params: int = 0
    active_params_per_token: int = 0
    derived_parallelism: Derived = field(default_factory=Derived)
    memory_breakdown: Memory = field(default_factory=Memory)
    throughput: Throughput = field(default_factory=Throughput)
    communication: Communication = field(default_factory=Communication)
    gpu_map: Sequence[DeviceRanks] = ()

    @property
    def feasible(self) -> bool:
        return self.infeasibility_reason is None


def analyze_cluster(
    model: str | ModelSpec,
    training: Training,
    cluster: Cluster,
    parallelism: Parallelism,
    constants: Constants = FITTED,
) -> Analysis:
    """Analyzes a model, or a preset by name, on a cluster.

    A job that cannot run gets a reason, and still gets its numbers where they can be computed.
    """
    if problems := list(invalid_inputs(training, cluster, parallelism)):
        return Analysis(" ".join(problems))
    try:
        spec = model if isinstance(model, ModelSpec) else _preset(model)
    except InputError as error:
        return Analysis(str(error))
    job = Workload(shape_of(spec), training, cluster, parallelism, usual_placement(cluster.devices, parallelism))
    analysis = analyze(job, constants, list(_layout_problems(job)))
    too_few = job.dp * parallelism.tp * parallelism.pp * parallelism.cp > cluster.devices
    return replace(analysis, throughput=Throughput()) if too_few else analysis


def analyze(job: Workload, constants: Constants = FITTED, problems: Sequence[str] = ()) -> Analysis:
    """Analyzes a job. `problems` are reasons already known why it cannot run."""
    needed = memory(job)
    speed, traffic = throughput(job, communication(job), constants)
    group = job.state_ranks["gradients"] or job.state_ranks["optimizer"] or 1
    return Analysis(
        infeasibility_reason=" ".join([*problems, *memory_problems(job, needed)]) or None,
        total_params=job.shape.total,
        active_params_per_token=int(job.shape.model.stated_active_parameters or job.shape.active),
        derived_parallelism=Derived(job.dp, job.dp // group, group),
        memory_breakdown=needed,
        throughput=speed,
        communication=traffic,
        gpu_map=DeviceMap(job.cluster, job.placement),
    )


def memory_problems(job: Workload, needed: Memory) -> list[str]:
    """Returns a sentence if the job needs more memory than a device has, and otherwise nothing."""
    capacity, nominal = job.capacity_bytes / GB, job.chip.nominal_gb or job.chip.memory_gib
    if needed.with_margin_gb <= capacity:
        return []
    amount = f"{needed.total_gb:.1f} GB"
    if needed.total_gb <= capacity:
        amount += f", or {needed.with_margin_gb:.1f} GB with the estimate's margin"
    share = "JAX's share of " if job.capacity_bytes != job.chip.memory_bytes else ""
    return [f"A device needs {amount}, exceeding {share}{nominal:g} GB of HBM ({capacity:.1f}e9 bytes)."]


@lru_cache(maxsize=64)
def _preset(name: str) -> ModelSpec:
    return model_spec(pyconfig.resolve({"model_name": Setting(name, "the model")})[0])


def _layout_problems(job: Workload) -> Iterator[str]:
    """Yields a sentence for each degree of parallelism that does not suit the model or the cluster."""
    given, model, devices = job.parallelism, job.shape.model, job.cluster.devices
    ways = given.tp * given.pp * given.cp * given.diloco_replicas
    replica = max(devices // ways, 1)
    divisions = [
        ("tp x pp x cp x diloco_replicas", ways, devices, "devices"),
        ("tp", given.tp, model.query_heads, "heads"),
        ("cp", given.cp, job.training.seq_length, "tokens of a sequence"),
        ("ep", given.ep, model.moe.experts if model.moe else 1, "experts" if model.moe else "MLP of a dense model"),
        ("ep", given.ep, replica * (1 if given.expert_tp else given.tp * given.cp), "ranks that it is carved from"),
        ("fsdp_shard_group_size", given.fsdp_shard_group_size or 1, replica, "ranks of dp"),
        ("pipeline_passes", given.pipeline_passes, job.training.grad_accum_steps, "micro-batches"),
        ("slices", job.cluster.slices, job.cluster.num_nodes, "nodes"),
    ]
    for name, degree, total, what in divisions:
        if total % degree:
            yield f"{name} is {degree}, which does not divide the {total} {what}. Use one of {divisors(total)[:12]}."
    if given.pp * given.virtual_stages > job.shape.layers + 2:  # Each table can be a stage's share.
        yield f"pp x virtual_stages is {given.pp * given.virtual_stages}, more than the {job.shape.layers} layers."
    if given.fsdp_shard_group_size > 1 and not job.zero_stage:
        yield "fsdp_shard_group_size needs a zero_stage above 0."
    if given.diloco_replicas > 1 and not given.diloco_sync_period:
        yield "diloco_replicas needs a diloco_sync_period."
