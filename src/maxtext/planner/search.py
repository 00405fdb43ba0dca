"""Ranks the layouts, batch splits and remat policies in which a job fits, at its global batch."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from maxtext.configs import checks
from maxtext.configs.budget import derived_keys, sized
from maxtext.configs.derived import micro_batch_sequences
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.planner.shape import Shape
from maxtext.planner.trainer import Plan, plan
from maxtext.specs.hardware import Topology
from maxtext.specs.layout import ALL_AXES, key_of
from maxtext.specs.remat import LADDER, NOTHING_KEPT

Settings = dict[str, Any]
MAX_TENSOR, MAX_REPEATS = 16, 4
MIN_CONTEXT_SHARD = 1024  # The tokens of a sequence per device from which context parallelism is worth trying.
# Fastest first, and so the first that fits is the best.
POLICIES: list[Settings] = [
    *LADDER,
    {"remat_policy": "custom", "decoder_layer_input": "offload"},
    {"remat_policy": "custom", "decoder_layer_input": "offload", "optimizer_memory_host_offload": True},
]


class Found(NamedTuple):
    """A plan that the search found, with the settings in which it differs from the user's config."""

    plan: Plan
    settings: Settings


def search(config: Config, shape: Shape, topology: Topology, slices: int, count: int) -> list[Found]:
    """Returns the `count` fastest layouts, each with its best batch split and policy. The maths is never varied."""
    devices = topology.devices * slices
    given, config = config, sized(config, devices)
    sequences = micro_batch_sequences(devices, config.sequences_per_device) * config.gradient_accumulation_steps
    base = config.updated(NOTHING_KEPT | {"optimizer_memory_host_offload": False, "rows_per_pass": None})

    def tried(settings: Settings) -> Plan:
        return plan(base.updated(settings), shape, topology, slices)

    def fitting(settings: Settings) -> Iterator[Plan]:
        """Yields the plan with the fastest remat policy that fits, if any does."""
        with suppress(InputError):
            if tried(settings | POLICIES[-1]).analysis.feasible:
                plans = (tried(settings | policy) for policy in POLICIES)
                yield next(candidate for candidate in plans if candidate.analysis.feasible)

    best = []
    for sizes in _layouts(config, shape, topology, slices):
        options = (
            _parallelism_keys(sizes, topology, slices) | split
            for split in _batch_splits(sizes, shape, sequences, devices)
        )
        if config.enable_rampup_batch_size:  # Its keys count micro-batches.
            options = (x for x in options if x["gradient_accumulation_steps"] == config.gradient_accumulation_steps)
        plans = [candidate for settings in options for candidate in fitting(settings)]
        best += sorted(plans, key=_step_time)[:1]
    valid = (candidate for candidate in sorted(best, key=_step_time) if _is_valid(candidate.config))
    follow = {"steps", *derived_keys(config)}  # The steps follow from anneal_tokens too.
    return [
        Found(
            candidate,
            {key: value for key, value in candidate.config if value != getattr(given, key) and key not in follow},
        )
        for candidate in itertools.islice(valid, count)
    ]


def _step_time(candidate: Plan) -> float:
    return candidate.analysis.throughput.step_time_s


def _is_valid(config: Config) -> bool:
    return not any(rule(config) for rule in checks.RULES)


def _layouts(config: Config, shape: Shape, topology: Topology, slices: int) -> Iterator[dict[str, int]]:
    """Yields each valid layout as sizes by axis, the axes with the most traffic first. DiLoCo's replicas are kept."""
    model, replicas = shape.model, config.diloco_replicas
    if replicas is None:
        raise InputError("--search keeps DiLoCo's replicas. Give ici_ and dcn_diloco_parallelism a size, and not -1.")
    devices, unused = divmod(topology.devices * slices, replicas)
    if unused:
        raise InputError(
            f"--search keeps DiLoCo's {replicas} replicas, which must divide the {topology.devices * slices} devices. "
            "Change ici_diloco_parallelism or dcn_diloco_parallelism."
        )
    tensor = "tensor_sequence" if config.te_overlap else "tensor"
    choices = (
        [n for n in divisors(math.gcd(model.query_heads, topology.devices)) if n <= MAX_TENSOR],
        divisors(model.moe.experts) if model.moe else [1],
        [n for n in divisors(model.query_heads) if n == 1 or config.max_target_length >= n * MIN_CONTEXT_SHARD],
        divisors(model.repeating_layers),
    )
    width = math.gcd(model.emb_dim, model.moe.latent_dim if model.moe else 0)
    for tp, ep, cp, pp in itertools.product(*choices):
        rest, remainder = divmod(devices, tp * ep * cp * pp)
        if remainder or model.query_heads % (tp * cp):
            continue
        for fsdp in divisors(rest):
            if width % (fsdp * ep * cp) == 0:
                sizes = {tensor: tp, "expert": ep, "context": cp, "fsdp": fsdp, "stage": pp, "data": rest // fsdp}
                yield sizes | {"diloco": replicas}


def _parallelism_keys(sizes: dict[str, int], topology: Topology, slices: int) -> Settings:
    """Returns the ici_ and dcn_ keys that fill a slice with the first axes. Replicas lie between slices if they can."""
    inside, keys = topology.devices, {key_of(group, axis): 1 for group in ("ici", "dcn") for axis in ALL_AXES}
    for axis, size in sorted(sizes.items(), key=lambda item: item[0] != "diloco"):
        ici = size // math.gcd(size, slices) if axis == "diloco" else math.gcd(size, inside)
        keys |= {key_of("ici", axis): ici, key_of("dcn", axis): size // ici}
        inside //= ici
    several = sum(size > 1 for key, size in keys.items() if key.startswith("ici")) > 1
    return keys | ({"allow_split_physical_axes": True} if several and topology.chip.platform == "tpu" else {})


def _batch_splits(sizes: dict[str, int], shape: Shape, sequences: int, devices: int) -> Iterator[Settings]:
    """Yields the settings for each way to divide the global batch into micro-batches and pipeline repeats."""
    ways, stages = math.prod(sizes[axis] for axis in ("expert", "fsdp", "stage", "data", "diloco")), sizes["stage"]
    if sequences % ways:
        return
    layers = shape.model.repeating_layers // stages
    repeats = {None, max(n for n in divisors(layers) if n <= MAX_REPEATS)} - {1} if stages > 1 else {None}
    for steps, repeat in itertools.product(divisors(sequences // ways), sorted(repeats, key=bool)):
        yield {
            "per_device_batch_size": sequences / steps / devices,
            "gradient_accumulation_steps": steps,
            "num_pipeline_repeats": repeat,
            **dict.fromkeys(("num_pipeline_microbatches", "num_layers_per_pipeline_stage", "pipeline_parallel_layers")),
        }
