"""Counts what a run's checkpoints take in storage: the bytes of one, and how many of them stay."""

import math
from typing import NamedTuple

from maxtext import registry
from maxtext.configs.schema import Config
from maxtext.layers.stacks import all_weights
from maxtext.layers.table import Weight
from maxtext.planner.memory import state_bytes
from maxtext.specs import lora
from maxtext.specs.groups import frozen_weights
from maxtext.specs.model import model_spec
from maxtext.specs.mup import takes_muon

BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}
# More than both of these gets a warning. A few checkpoints of a huge model are large, and nothing can be done about it.
VERY_LARGE_BYTES, MANY_CHECKPOINTS = 10e12, 10
KEPT_FOR_REWINDS = 3  # At most so many more escape pruning under rewind_on_spikes.


class Storage(NamedTuple):
    """The size of a run's checkpoints, before compression, and their number."""

    parts: dict[str, int]  # The bytes of one checkpoint, by what they hold.
    saved: int
    kept: int  # When the run ends.

    @property
    def each(self) -> int:
        return sum(self.parts.values())

    @property
    def total(self) -> int:
        return self.each * self.kept

    def __str__(self) -> str:
        return f"{decimal_size(self.each)} each, {self.kept:,} kept of {self.saved:,} saved: {decimal_size(self.total)}"


def storage(config: Config, replicas: int) -> Storage:
    """Returns what the checkpoints of a sized config take, from step 0 to its end. DiLoCo has so many `replicas`."""
    return Storage(_parts(config, replicas), *_counts(config))


def warning(config: Config, found: Storage) -> str:
    """Returns a warning that names the keys at fault if the checkpoints take very much, or else an empty string."""
    if found.total < VERY_LARGE_BYTES or found.kept <= MANY_CHECKPOINTS:
        return ""
    newest, period = config.max_num_checkpoints_to_keep, config.keep_checkpoint_period
    fix = "Set max_num_checkpoints_to_keep, and keep_checkpoint_period for the few that should stay"
    if newest:
        lower = newest >= found.kept / 2
        fix = "Lower max_num_checkpoints_to_keep" if lower else "Raise keep_checkpoint_period"
    return (
        f"the run will keep {decimal_size(found.total)} of checkpoints: {found.kept:,} of {decimal_size(found.each)}, "
        f"with checkpoint_period={config.checkpoint_period} max_num_checkpoints_to_keep={newest or 'none'} "
        f"keep_checkpoint_period={period or 'none'}. {fix}."
    )


def decimal_size(count: float) -> str:
    """Formats bytes in the decimal units in which storage is sold."""
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{count / 1000**power:,.1f} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def _counts(config: Config) -> tuple[int, int]:
    """Returns how many checkpoints a run saves, and how many of them pruning leaves."""
    if not config.enable_checkpointing:
        return 0, 0
    last, period = config.steps - 1, config.checkpoint_period
    regular = range(0 if config.save_checkpoint_on_start else period, last + 1, period)
    final = int(config.save_checkpoint_on_completion and last not in regular)
    saved = len(regular) + final
    for_rewinds = KEPT_FOR_REWINDS if config.rewind_on_spikes else 0
    newest = min((config.max_num_checkpoints_to_keep or saved) + for_rewinds, saved)
    older = regular[: saved - newest]
    if not (older and config.keep_checkpoint_period):
        return saved, newest
    every = math.lcm(period, config.keep_checkpoint_period)
    return saved, newest + older[-1] // every + (older[0] == 0)


def _parts(config: Config, replicas: int) -> dict[str, int]:
    """Returns the bytes of a checkpoint by part. Counters and histories are left out, as they are tiny."""
    weights, frozen = _weights(config), frozen_weights(config, model_spec(config))
    trained = {name: each for name, each in weights.items() if name not in frozen}
    of_weights = sum(count * width for count, width in weights.values())
    moving = 4 * sum(count for count, _ in trained.values()) if config.ema_decay else 0
    averages = config.ema_decay or config.schedule_free
    parts = {
        "weights": of_weights,
        "optimizer state": round(replicas * _optimizer_bytes(config, trained)),
        "averaged weights": replicas * moving + of_weights if averages else 0,
    }
    if config.enable_diloco:
        parts["replicas' weights"] = replicas * of_weights
        parts["outer momentum"] = 4 * sum(count for count, _ in weights.values())
    return {name: count for name, count in parts.items() if count}


def _weights(config: Config) -> dict[str, tuple[int, int]]:
    """Returns the number of elements in each stored weight, and the bytes of one element."""
    model, found = model_spec(config), {}
    for name, (entry, layers) in (all_weights(model) | lora.adapter_weights(model)).items():
        width = BYTES[(isinstance(entry, Weight) and entry.dtype) or config.weight_dtype]
        found[name] = layers * entry.size, width
    return found


def _optimizer_bytes(config: Config, trained: dict[str, tuple[int, int]]) -> float:
    """Returns the bytes of one replica's optimizer state, for these entries of `_weights`."""
    arrays = registry.get("optimizer", config.opt_type, config.plugins).state_arrays
    narrowest, total = min((width for _, width in trained.values()), default=4), 0.0
    for name, (count, width) in trained.items():
        optimizer = "adamw" if config.opt_type == "muon" and not takes_muon(config, name) else config.opt_type
        if config.schedule_free and arrays is None:  # One narrow weight gives every weight a remainder.
            width = narrowest
        total += count * state_bytes(optimizer, BYTES.get(config.mu_dtype, width), width, arrays)
    return total
