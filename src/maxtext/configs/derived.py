"""Computes the step counts and batch sizes that follow from the settings."""

import math
from collections.abc import Callable
from typing import NamedTuple

from maxtext.configs import batch_phases
from maxtext.configs.schema import Batching, Config, Diloco, ObjectiveKeys, Schedule

# How each library turns a fraction of the schedule into steps.
ROUNDING: dict[str, Callable[[float], int]] = {"maxtext": math.floor, "olmo_core": round, "huggingface": math.ceil}


class Phases(NamedTuple):
    total: int
    warmup: int
    decay: int  # The last steps of the total.


def phases(config: Schedule) -> Phases:
    """Returns the lengths of the learning rate schedule and of its phases. A plug-in's decay is unknown, and is 0."""
    decay = 0
    if config.lr_schedule_type == "wsd":
        decay = wsd_decay_steps(config)
    elif config.lr_schedule_type in ("cosine", "linear"):
        decay = steps_after_warmup(config)
    return Phases(_total_steps(config), _warmup_steps(config), decay)


def pace(config: Schedule) -> tuple[int, int, float]:
    """Returns a step of the run, its place in the schedule, and how far each later step moves on in the schedule."""
    step, place, rate = config.lr_schedule_pace or (0, 0, 1.0)
    return int(step), int(place), rate


def schedule_steps(config: Schedule, steps: int) -> int:
    """Returns how many steps of the schedule the run's first `steps` cover."""
    step, place, rate = pace(config)
    return max(place + math.ceil((steps - step) * (rate if steps > step else 1) - 1e-6), 0)


def steps_after_warmup(config: Schedule) -> int:
    return max(_total_steps(config) - _warmup_steps(config), 0)


def wsd_decay_steps(config: Schedule) -> int:
    return _phase_steps(config, config.wsd_decay_steps, config.wsd_decay_steps_fraction)


def _warmup_steps(config: Schedule) -> int:
    return _phase_steps(config, config.warmup_steps, config.warmup_steps_fraction)


def _total_steps(config: Schedule) -> int:
    given = config.learning_rate_schedule_steps
    return schedule_steps(config, config.steps) if given == -1 else given


def _phase_steps(config: Schedule, count: int | None, fraction: float) -> int:
    return ROUNDING[config.lr_schedule_form](_total_steps(config) * fraction) if count is None else count


class Syncs(NamedTuple):
    """Describes DiLoCo's syncs: the next of its fragments is synced after every `interval` steps."""

    interval: int
    fragments: int

    @property
    def period(self) -> int:
        return self.interval * self.fragments


def syncs(config: Diloco) -> Syncs:
    fragments = (config.num_diloco_fragments or 1) if config.enable_streaming_diloco else 1
    return Syncs(max(round(config.diloco_sync_period / fragments), 1), fragments)


def micro_batch_sequences(devices: int, per_device: float) -> int:
    """Returns the sequences in a micro-batch, rounded down. A size of 0.33333333 on three devices gives one."""
    return int(devices * per_device + 1e-6)


def balanced_sequences(config: ObjectiveKeys, global_batch: int) -> int:
    """Returns the number of consecutive sequences over which the routers' balancing loss is taken."""
    if config.balances_by_previous_step:
        return global_batch
    by_sequence = config.load_balance_form in ("maxtext", "switch", "deepseek")
    return config.load_balance_group_seqs or (1 if by_sequence else global_batch)


def sequences_balanced_at_once(config: Config, global_batch: int) -> int:
    """Returns the sequences that the balancing loss needs in one micro-batch of a replica. Without it, that is 1."""
    if config.num_experts == 1 or not config.load_balance_loss_weight or config.balances_by_previous_step:
        return 1
    return balanced_sequences(config, global_batch // (config.diloco_replicas or 1) or 1)


class Stage(NamedTuple):
    """Describes a span of steps with one batch size. It ends where the next stage begins."""

    first_step: int
    per_device_batch_size: float
    gradient_accumulation_steps: int


def stages(config: Batching, devices: int) -> list[Stage]:
    """Returns the stages of batch_phase_sizes or of a ramp-up. The last has the full batch.

    As in MaxText, each stage of a ramp-up has an equal share of the samples, in micro-batches.
    """
    if config.batch_phase_sizes:
        return _stages_of_phases(config, devices)
    found, step = [], 0
    start, increment = config.per_device_batch_size_start, config.per_device_batch_size_increment
    count = round((config.sequences_per_device - start) / increment) if config.enable_rampup_batch_size else 0
    for size in (start + number * increment for number in range(count)):
        found.append(Stage(step, size, config.gradient_accumulation_steps))
        step += -(-config.global_rampup_samples // (count * max(micro_batch_sequences(devices, size), 1)))
    return [*found, Stage(step, config.sequences_per_device, config.gradient_accumulation_steps)]


def _stages_of_phases(config: Batching, devices: int) -> list[Stage]:
    """Divides each phase's batch into micro-batches no larger than those of the full batch, so that it fits too."""
    largest = max(micro_batch_sequences(devices, config.sequences_per_device), 1)
    full_batch = largest * config.gradient_accumulation_steps
    batch_phases.check_below(config, full_batch)
    found = []
    for step, size in batch_phases.sizes_by_step(config, full_batch).items():
        # A mesh that can split both this batch and the largest micro-batch can split their common divisor.
        micro_batch = size if size < largest else math.gcd(size, largest)
        per_device = config.sequences_per_device if micro_batch == largest else micro_batch / devices
        found.append(Stage(step, per_device, size // micro_batch))
    return found
