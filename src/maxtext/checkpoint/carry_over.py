"""Tells from two runs' settings what the later one can take from the earlier: its weights, and its optimizer state."""

import math
from dataclasses import replace

from maxtext.checkpoint import manifest
from maxtext.configs import checks
from maxtext.configs.schema import Config, Lora
from maxtext.layers.stacks import all_weights
from maxtext.specs.groups import frozen_weights
from maxtext.specs.lora import same_adapters
from maxtext.specs.model import model_spec

REPLICA_KEYS = ("ici_diloco_parallelism", "dcn_diloco_parallelism")


def same_shapes(theirs: Config, ours: Config) -> bool:
    """Returns whether two models have weights of the same names and shapes, apart from any MTP layers."""

    def shapes(config: Config) -> dict[str, tuple[int, ...]]:
        weights = all_weights(replace(model_spec(config), mtp_depth=0))
        return {name: (layers, *entry.shape) for name, (entry, layers) in weights.items()}

    return shapes(theirs) == shapes(ours)


def state_keys(config: Config) -> list[str]:
    """Returns the keys that decide which arrays a job's optimizer state has, apart from those that freeze weights."""
    keys = ["opt_type", "enable_diloco", "mtp_num_layers"]
    if config.opt_type == "muon":
        keys.append("use_normuon")
    if config.opt_type == "muon" and model_spec(config).moe:
        keys.append("muon_include_routers")
    return keys


def conflicting_settings(theirs: Config, ours: Config) -> str:
    """Names the settings that keep a job from taking the optimizer state of a run with the same weights, if any."""
    keys = state_keys(ours)
    if not same_adapters(model_spec(theirs), model_spec(ours)):
        keys += Lora.model_fields
    # A weight that was frozen has no moments, and the count that corrects their bias is one for all weights.
    elif frozen_weights(theirs, model_spec(theirs)) - frozen_weights(ours, model_spec(ours)):
        keys.append("trainable_parameters_mask")
    return manifest.differences(keys, theirs, ours)


def changes_replicas(saved: manifest.Checkpoint, config: Config, global_batch: int) -> bool:
    """Returns whether a job has another number of DiLoCo's replicas. A size of -1 changes with the devices."""
    before, now = ([getattr(each, key) for key in REPLICA_KEYS] for each in (saved.config, config))
    if -1 in before + now:
        return device_count(saved.config, saved.global_batch) != device_count(config, global_batch)
    return math.prod(before) != math.prod(now)


def device_count(config: Config, global_batch: int) -> int:
    """Returns the number of devices on which a config, with its batch resolved, has this global batch."""
    return math.ceil(global_batch / config.gradient_accumulation_steps / config.sequences_per_device - 1e-4)


def can_keep_optimizer(theirs: Config, ours: Config) -> bool:
    """Returns whether load_optimizer_state=true would work between two runs with the same weights."""
    return not (conflicting_settings(theirs, ours) or checks.optimizer_state_problem(ours))
