"""What a device sends along each axis in a step, and how long that takes by itself."""

import math
from typing import NamedTuple

from maxtext.planner.adapters import adapts_experts
from maxtext.planner.memory import GB
from maxtext.planner.placement import Digits, size_of, within
from maxtext.planner.workload import Workload

NVLINK_EFFICIENCY = 0.8  # The share of the nominal rate that NCCL's rings reach. TPU figures are already effective.
HOP_SECONDS = 1e-6


class Traffic(NamedTuple):
    """What one device sends along one axis in a step."""

    total_volume_per_step_gb: float = 0.0
    uses_inter_node: bool = False
    seconds: float = 0.0
    exposed_seconds: float = 0.0  # The part that no computing hides.
    between_nodes_gb: float = 0.0  # What leaves the NVLink domain or the slice.


class Communication(NamedTuple):
    """The traffic of each axis of parallelism."""

    tp: Traffic = Traffic()
    pp: Traffic = Traffic()
    cp: Traffic = Traffic()
    ep: Traffic = Traffic()
    fsdp: Traffic = Traffic()
    dp: Traffic = Traffic()  # With ZeRO-1's gather.
    diloco: Traffic = Traffic()  # The mean over a period.


# The share of a step's traffic along each axis that the forward pass sends, if nothing is recomputed.
FORWARD_SHARE = {"tp": 1 / 2, "pp": 1 / 2, "cp": 1 / 2, "ep": 1 / 2, "fsdp": 1 / 3}


def communication(job: Workload) -> Communication:
    """Returns the traffic of a step along each axis, as if nothing overlapped with it."""
    traffic = _of_training(job)
    for frozen in map(_of_training, job.frozen):
        calls = {axis: ((getattr(traffic, axis), 1), (getattr(frozen, axis), x)) for axis, x in FORWARD_SHARE.items()}
        traffic = traffic._replace(**{axis: _total(*each) for axis, each in calls.items()})
    return traffic


def _of_training(job: Workload) -> Communication:
    """Returns the traffic of one model's forward and backward passes, and of its update."""
    shape, model, ways, placement, size = job.shape, job.shape.model, job.ways, job.placement, job.activation_bytes
    steps = job.training.grad_accum_steps
    carried = job.tokens * job.shape.carry_width * size
    visits, stream = steps * job.stage_layers, job.tokens * model.emb_dim * size
    recomputed = {name: name in job.recomputed for name in shape.widths}

    # A gather and a scatter for each half of a layer, each way, and again where those matmuls are recomputed.
    tp_calls = 8 + sum(recomputed[name] for name in ("query_proj", "out_proj", "mlpwi_1", "mlpwo"))
    keys = job.tokens * (shape.widths["key_proj"] + shape.widths["value_proj"]) * size
    if job.jax and model.query_heads % (ways["tp"] * ways["cp"]) == 0:
        cp = _all_to_all(job, placement["cp"], keys + 2 * job.tokens * shape.widths["context"] * size)
    else:
        cp = _all_gather(job, placement["cp"], keys * ways["cp"])

    fsdp_group, stage = (*placement["cp"], *placement["fsdp"]), job.zero_stage
    fsdp, summed = Traffic(), job.training.reduce_bytes or size
    if stage >= 2:
        # ZeRO-3 gathers weights twice and scatters gradients. PyTorch's pipelines, like ZeRO-2, keep what they gather.
        calls: float = 3 * steps if stage == 3 and (job.jax or ways["pp"] == 1) else 3
        # LoRA scatters only the adapters' gradients, and those of adapted experts, which it merges before they travel.
        scattered = job.gradient_share, 1 if adapts_experts(model) else job.gradient_share
        other_calls, routed_calls = (calls + calls / 3 * (share * summed / size - 1) for share in scattered)
        other, routed = (
            _all_gather(job, fsdp_group, size * held, n)
            for held, n in zip(job.held, job.shards(ways["fsdp"]), strict=True)
        )
        fsdp = _total((other, other_calls), (routed, routed_calls))
    replicas = placement["dp"] if stage >= 2 else (*fsdp_group, *placement["dp"])
    part = job.sharded(ways["fsdp"] if stage >= 2 else None)
    if stage < 2 and job.shards(job.dp)[1] == 1:
        part = job.held[0]  # No other device has the same experts.
    outer = job.parallelism.diloco_bytes * job.stored_weights
    sums = job.parallelism.pipeline_passes * summed if job.jax else size
    # With repeats, this trainer's weights move to their stages once a step, and their gradients back.
    moved_weights = 4 * part if job.jax and job.parallelism.virtual_stages > 1 else 0
    gradient = part * job.gradient_share
    return Communication(
        tp=_total((_all_gather(job, placement["tp"], stream * ways["tp"]), visits * tp_calls)),
        pp=_total(
            (_send_to_neighbour(job, placement["pp"], carried), 2 * steps * job.parallelism.virtual_stages),
            (_all_to_all(job, placement["pp"], moved_weights), 2),
        ),
        cp=_total((cp, visits * (2 + recomputed["context"]))),
        ep=_total((_expert_exchange(job), visits * _expert_exchanges(job))),
        fsdp=fsdp,
        dp=_total((_all_gather(job, replicas, gradient * (4 if job.training.sums_replicas_once else sums)), 2)),
        diloco=_total((_all_gather(job, placement["diloco"], outer), 2 / (job.parallelism.diloco_sync_period or 1))),
    )


def _expert_exchanges(job: Workload) -> int:
    """Returns a layer's all-to-alls: a dispatch and a combine, forward and backward, and those that are recomputed."""
    moe = job.shape.model.moe
    if not job.training.exchange or not moe:
        return 6 if job.jax or "mlpwi_1" in job.recomputed else 4
    if job.remat is None:
        return 4
    # This trainer sends the tokens again. It brings the results back again only for a norm or a matmul that follows.
    followed = job.shape.model.post_mlp_norm or moe.latent_dim or moe.beside_mlp
    return 6 if followed and "mlpwo" not in (*job.remat.device, *job.remat.host) else 5


def _expert_exchange(job: Workload) -> Traffic:
    """Returns the traffic of one dispatch of a micro-batch's tokens to their experts."""
    moe, nodes = job.shape.model.moe, job.training.expert_nodes
    bytes_per_channel = job.tokens * job.activation_bytes * (job.ways["tp"] if job.parallelism.expert_tp else 1)
    dispatched = bytes_per_channel * job.shape.dispatched
    dispatched *= job.headroom if job.training.exchange == "padded" else 1  # A ragged one sends no padding.
    if nodes == 1:
        return _all_to_all(job, job.placement["ep"], dispatched, 1 if job.jax or not moe else moe.top_k)
    crossing = bytes_per_channel * job.crossing_width * (nodes - 1)
    seconds = crossing / _rates(job, 1)[1] + nodes**0.5 * HOP_SECONDS
    between = Traffic(crossing / GB, True, seconds, between_nodes_gb=crossing / GB)
    return _total((between, 1), (_all_to_all(job, ((1, job.ways["ep"] // nodes),), dispatched), 1))


def _total(*calls: tuple[Traffic, float]) -> Traffic:
    """Adds up (traffic, number of calls) pairs."""
    return Traffic(
        sum(traffic.total_volume_per_step_gb * times for traffic, times in calls),
        any(traffic.uses_inter_node for traffic, _ in calls),
        sum(traffic.seconds * times for traffic, times in calls),
        between_nodes_gb=sum(traffic.between_nodes_gb * times for traffic, times in calls),
    )


def _all_gather(job: Workload, digits: Digits, whole: float, count: float | None = None) -> Traffic:
    """Returns the traffic of an all-gather or a reduce-scatter of an array of `whole` bytes.

    `count` devices take part, placed as the outermost ones of the group.
    """
    group = size_of(digits)
    count = group if count is None else min(count, group)
    if count <= 1 or not whole:
        return Traffic()
    near = max(within(digits, job.cluster.fabric_devices) * count / group, 1)
    fast, slow = _rates(job, near)
    # Each device's own network link carries its share of what its neighbours need.
    far = whole * (1 - near / count) / near
    seconds = max(whole * (1 - 1 / near) / fast, far / slow) + count**0.5 * HOP_SECONDS
    return Traffic(whole * (1 - 1 / count) / GB, _leaves_node(job, digits), seconds, between_nodes_gb=far / GB)


def _all_to_all(job: Workload, digits: Digits, own: float, copies: int = 1) -> Traffic:
    """Returns the traffic of an all-to-all of `own` bytes a device.

    Of the `copies` of a token, only one goes to each other fabric that needs any.
    """
    count, near = size_of(digits), within(digits, job.cluster.fabric_devices)
    if count == 1 or not own:
        return Traffic()
    fast, slow = _rates(job, near)
    hops = max(near ** (1 / job.chip.torus_sides) / 4, 1) if job.chip.torus_sides else 1
    far = own * (1 - near / count) * min(count / near / copies, 1)
    seconds = max(own * (1 - 1 / near) * hops / fast, far / slow) + count**0.5 * HOP_SECONDS
    return Traffic(own * (1 - 1 / count) / GB, _leaves_node(job, digits), seconds, between_nodes_gb=far / GB)


def _send_to_neighbour(job: Workload, digits: Digits, size: float) -> Traffic:
    if size_of(digits) == 1:
        return Traffic()
    fast, slow = _rates(job, 1)
    near = within(digits, job.cluster.fabric_devices) == size_of(digits)
    seconds = size / (fast if near else slow) + HOP_SECONDS
    return Traffic(size / GB, _leaves_node(job, digits), seconds, between_nodes_gb=0 if near else size / GB)


def _leaves_node(job: Workload, digits: Digits) -> bool:
    node = job.cluster.devices_per_node
    return any(size > 1 and node % (stride * size) != 0 for stride, size in digits) and job.cluster.num_nodes > 1


def _rates(job: Workload, near: float) -> tuple[float, float]:
    """Returns bytes a second within the fabric, for a group with `near` devices in it, and beyond the fabric."""
    chip, cluster = job.chip, job.cluster
    slow = cluster.inter_node_gb_per_s / chip.devices if cluster.inter_node_gb_per_s else chip.scale_out_gb_per_s
    link, torus_dims = chip.link_gb_per_s, chip.torus_sides
    if cluster.intra_node_gb_per_s:
        link = cluster.intra_node_gb_per_s / chip.devices / (2 * torus_dims or 1)
    if not torus_dims:
        return NVLINK_EFFICIENCY * link * GB, NVLINK_EFFICIENCY * slow * GB
    chips = max(cluster.fabric_devices / chip.devices, 4)
    spanned = min(max(torus_dims * math.log(near / chip.devices, chips), 1), torus_dims)
    wraps = chips >= (64 if torus_dims == 3 else 256)
    return link * spanned * (2 if wraps else 1) * GB, slow * GB
