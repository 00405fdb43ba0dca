"""Converts a job's length in tokens and its batch in sequences to steps and micro-batches on some devices."""

import math
from typing import TypeVar

from maxtext.configs import balancing, batch_phases, checks
from maxtext.configs.derived import (
    Stage,
    micro_batch_sequences,
    pace,
    phases,
    schedule_steps,
    sequences_balanced_at_once,
    stages,
)
from maxtext.configs.fields import defaults, divisors
from maxtext.configs.files import EXCLUSIVE_KEYS, Settings, is_set
from maxtext.configs.schema import Batching, Config
from maxtext.errors import InputError

B = TypeVar("B", bound=Batching)
MAX_STEPS = 2**31 - 1
UNSET = (None, ())


def as_loaded(config: Config, given: Settings) -> Config:
    """Refuses exclusive keys that are both set, and derives what needs no devices. `given` includes the model's."""
    for key, other, *_ in EXCLUSIVE_KEYS:
        if getattr(config, key) in UNSET or not is_set(given, other):
            continue
        # A copy of base.yml has every key, so in a file a default does not count.
        if not (given[other].in_file and given[other].value == defaults()[other].value):
            raise InputError(
                f"{key}={getattr(config, key)} ({given[key].origin}) takes the place of "
                f"{other}={getattr(config, other)} ({given[other].origin}). Keep one."
            )
    if not config.per_device_batch_size:
        value, origin = given["per_device_batch_size"]
        raise InputError(f"per_device_batch_size={value} ({origin}): it should be above 0.")
    batch_phases.check(config)
    config = batch_phases.with_ends(balancing.with_recipe(config, given))
    if not (global_batch := config.global_batch_size):
        return config
    if "per_device_batch_size" not in given:
        config = config.updated({"per_device_batch_size": None})
    if config.enable_rampup_batch_size:
        return config
    batch_phases.check_below(config, global_batch)
    return _with_steps(config, batch_phases.sizes_by_step(config, global_batch))


def derived_keys(config: Config) -> set[str]:
    """Returns the keys whose values follow from an exclusive key, as steps follows from total_tokens."""
    return {other for key, *others in EXCLUSIVE_KEYS if getattr(config, key) not in UNSET for other in others}


def sized(config: Config, devices: int, since: tuple[int, int] = (0, 0)) -> Config:
    """Returns the config with its batch sizes and step counts resolved for this many devices.

    `since` is the step at which a run continues and the tokens trained on before it, perhaps in batches of another
    size.
    """
    config = with_batch(config, devices)
    config = _with_steps(config, batches(config, devices), since)
    if not config.anneal_tokens and (problem := checks.schedule_problem(config)):
        raise InputError(problem)
    return config


def with_batch(config: B, devices: int) -> B:
    """Returns the config with a per-device batch and accumulation steps that make up global_batch_size."""
    if not (global_batch := config.global_batch_size):
        return config
    divisible = divisors(global_batch // devices) if global_batch % devices == 0 else []
    default = float(defaults()["per_device_batch_size"].value)
    suitable = [size for size in divisible if _keeps_groups_whole(config, size, devices, global_batch)]
    best = max((size for size in suitable if size <= default), default=min(suitable, default=global_batch / devices))
    per_device = config.per_device_batch_size or best
    micro_batch = max(micro_batch_sequences(devices, per_device), 1)
    if global_batch % micro_batch:
        other = f", or a per_device_batch_size from {divisible[:12]}" if divisible else ""
        raise InputError(
            f"global_batch_size={global_batch} must be a multiple of {micro_batch}: {devices} device(s) x "
            f"per_device_batch_size={per_device:g}. Use {multiples_near(global_batch, micro_batch)}{other}."
        )
    sizes = {"per_device_batch_size": float(per_device), "gradient_accumulation_steps": global_batch // micro_batch}
    return config.updated(sizes)


def at_stage(config: Config, stage: Stage) -> Config:
    """Returns the config of a job that has the batch size of one stage throughout."""
    _, per_device, accumulation = stage
    sizes = {
        "per_device_batch_size": per_device,
        "gradient_accumulation_steps": accumulation,
        "global_batch_size": None,
    }
    no_phases = dict.fromkeys(("batch_phase_sizes", "batch_phase_tokens", "batch_phase_steps"), ())
    return config.updated(sizes | no_phases | {"enable_rampup_batch_size": False})


def batches(config: Batching, devices: int) -> dict[int, int]:
    """Returns the global batch size, keyed by the first step that has that size."""
    return {step: micro_batch_sequences(devices, size) * count for step, size, count in stages(config, devices)}


def described_batches(batch_sizes: dict[int, int]) -> str:
    """Lists in words the result of `batches`."""
    return ", ".join(f"{size:,} sequences from step {step:,}" for step, size in batch_sizes.items())


def multiples_near(number: int, unit: int) -> str:
    below = number // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def _keeps_groups_whole(config: Batching, per_device: int, devices: int, global_batch: int) -> bool:
    """Returns whether this per-device batch is a multiple of rows_per_pass and splits no balancing group."""
    if not isinstance(config, Config):
        return True
    group = (config.diloco_replicas or 1) * sequences_balanced_at_once(config, global_batch)
    return per_device % (config.rows_per_pass or 1) == 0 and per_device * devices % group == 0


def _with_steps(config: Config, batch_sizes: dict[int, int], since: tuple[int, int] = (0, 0)) -> Config:
    """Converts the keys in tokens to steps. `batch_sizes` and `since` are as in `batches` and `sized`."""
    length, (*_, rate) = config.max_target_length, pace(config)

    def step_after(tokens: int, step: int) -> int:
        """Returns the first step by which this many more tokens have been trained on."""
        for size, end in zip(batch_sizes.values(), [*batch_sizes, MAX_STEPS][1:], strict=True):
            taken = max(min(-(-tokens // (max(size, 1) * length)), end - step), 0)
            step, tokens = step + taken, tokens - taken * size * length
        if tokens > 0:
            raise InputError(f"The tokens take over {MAX_STEPS:,} steps, the limit. Use fewer, or a larger batch.")
        return step

    found = {}
    if config.anneal_tokens:
        found["steps"] = step_after(config.anneal_tokens, since[0])
    elif config.total_tokens:
        past = config.total_tokens <= since[1]  # Then the steps are those of the run that reached it.
        found["steps"] = since[0] if past else step_after(config.total_tokens - since[1], since[0])
    if config.warmup_tokens is not None:
        step, tokens_before = since if config.warmup_tokens > since[1] else (0, 0)
        end = step_after(config.warmup_tokens - tokens_before, step)
        found["warmup_steps"] = schedule_steps(config, end) if step else math.ceil(end * rate)
    if config.wsd_decay_tokens and config.batch_phase_sizes:
        end = found.get("steps", config.steps) if config.lr_schedule_pace else phases(config.updated(found)).total
        found["wsd_decay_steps"] = _last_steps(-(-config.wsd_decay_tokens // length), end, batch_sizes)
    elif config.wsd_decay_tokens:
        found["wsd_decay_steps"] = step_after(config.wsd_decay_tokens, max(batch_sizes)) - max(batch_sizes)
    if config.wsd_decay_tokens:
        found["wsd_decay_steps"] = math.ceil(found["wsd_decay_steps"] * rate)
    return config.updated(found)


def _last_steps(sequences: int, end: int, batch_sizes: dict[int, int]) -> int:
    """Returns the fewest steps before the step `end` that have this many sequences. It can be more than there are."""
    step = end
    for first, size in reversed(batch_sizes.items()):
        taken = -(-sequences // size)
        taken = max(min(taken, step - first) if first else taken, 0)
        step, sequences = step - taken, sequences - taken * size
    return min(end - step, MAX_STEPS)
