"""Step counts that follow from the settings."""

import math
from collections.abc import Callable
from typing import NamedTuple

from maxtext.configs.schema import Diloco, Schedule

# How each library turns a fraction of the schedule into steps.
ROUNDING: dict[str, Callable[[float], int]] = {"maxtext": math.floor, "olmo_core": round, "huggingface": math.ceil}


class Phases(NamedTuple):
    total: int
    warmup: int
    decay: int  # The last steps of the total.


def phases(config: Schedule) -> Phases:
    total = config.steps if config.learning_rate_schedule_steps == -1 else config.learning_rate_schedule_steps

    def length(count: int | None, fraction: float) -> int:
        return ROUNDING[config.lr_schedule_form](total * fraction) if count is None else count

    warmup = length(config.warmup_steps, config.warmup_steps_fraction)
    if config.lr_schedule_type == "wsd":
        return Phases(total, warmup, length(config.wsd_decay_steps, config.wsd_decay_steps_fraction))
    return Phases(total, warmup, 0 if config.lr_schedule_type == "constant" else max(total - warmup, 0))


class Syncs(NamedTuple):
    """DiLoCo syncs the next of its fragments after every `interval` steps."""

    interval: int
    fragments: int

    @property
    def period(self) -> int:
        return self.interval * self.fragments


def syncs(config: Diloco) -> Syncs:
    fragments = (config.num_diloco_fragments or 1) if config.enable_streaming_diloco else 1
    return Syncs(max(round(config.diloco_sync_period / fragments), 1), fragments)
