"""Resolves a run's length and learning rate from its devices and its checkpoint, and tells the user about them."""

import math
from typing import Any

from maxtext.checkpoint import manifest
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.derived import phases, schedule_steps, syncs
from maxtext.configs.schema import Config, Schedule
from maxtext.errors import InputError, note
from maxtext.optimizers.schedules import Rates, learning_rate_schedule
from maxtext.resume import length
from maxtext.runtime import peers


def resolve(config: Config, devices: int, start: StartingPoint | None) -> Config:
    """Returns the config with its length, batch and rates resolved. Every host calls this, the first with `start`."""
    with peers.synchronized_errors():
        resolved = _resolve(config, devices, start) if start else config
    changes: dict[str, Any] = {key: value for key, value in resolved if value != getattr(config, key)}
    config = config.updated(peers.from_first_host(changes))
    _announce(config)
    return config


def note_jump(stored: Config, config: Config, step: int) -> None:
    """Tells the user if the learning rate jumps at `step`, because the checkpoint had another schedule."""
    place = schedule_steps(config, step)
    anneal_begins = config.anneal_tokens and place == phases(config).total - phases(config).decay
    if anneal_begins or step >= config.steps or math.isclose(_rate(stored, step), _rate(config, step), rel_tol=1e-3):
        return
    if config.anneal_tokens:
        changed = manifest.differences(("anneal_tokens", "anneal_final_learning_rate", "steps"), stored, config)
        rates = f"from {_rate(stored, step - 1):.3g} to {_rate(config, step):.3g} at step {step}"
        note(f"the learning rate goes {rates}, as the anneal began with {changed or 'another form'}")
        return
    warmup = phases(config).warmup
    again = f" It warms up again until step {warmup}." if phases(stored).warmup <= place < warmup else ""
    note(
        f"the learning rate goes from {_rate(stored, step - 1):.3g} to {_rate(config, step):.3g} at step {step}, as a "
        f"schedule counts from step 0 and the checkpoint had "
        f"{manifest.differences([*Schedule.model_fields, 'plugin_options'], stored, config)}.{again} "
        "learning_rate_schedule_steps and warmup_steps keep a schedule in place, and anneal_tokens decays from a "
        "checkpoint's own rate"
    )


def _resolve(config: Config, devices: int, start: StartingPoint) -> Config:
    resolved = length.sized(config, devices, start)
    return resolved.updated(_annealing_rates(config, devices, start)) if config.anneal_tokens else resolved


def _annealing_rates(config: Config, devices: int, start: StartingPoint) -> dict[str, Any]:
    """Returns the settings of an anneal, whose peak is the rate of the checkpoint that it branched from."""
    if start.kind == "own" and start.saved:
        stored, rate = start.saved.config, start.saved.config.learning_rate
    else:
        stored, step, _ = length.annealed(config, devices, start)
        rate = _rate(stored, step - 1)
        if not start.saved:
            note("MaxText's checkpoint has no settings, so its rate is taken from this job's own schedule")
    if config.anneal_final_learning_rate > rate or not rate:
        raise InputError(
            f"anneal_final_learning_rate={config.anneal_final_learning_rate:g} must be below the checkpoint's rate, "
            f"{rate:.3g}. Lower it, or branch from a step whose rate was higher."
        )
    return {
        "learning_rate": rate,
        "muon_learning_rate": stored.muon_learning_rate and rate * Rates.of(stored).muon_factor,
        "learning_rate_final_fraction": config.anneal_final_learning_rate / rate,
    }


def _announce(config: Config) -> None:
    """Prints an anneal's range, and anything in the schedule that is probably not meant."""
    total, warmup, decay = phases(config)
    if config.anneal_tokens:
        ends = f"from {config.learning_rate:.3g} to {config.anneal_final_learning_rate:.3g}"
        note(f"annealing {ends}, over the {config.steps - (total - decay)} step(s) from {total - decay} on")
    if warmup > total:
        key = "warmup_tokens" if config.warmup_tokens else "warmup_steps"
        note(f"{key} is longer than the schedule, so the peak learning_rate is never reached")
    if schedule_steps(config, config.steps) > total and decay and not config.schedule_free:
        note(
            f"learning_rate_schedule_steps={total} ends before steps={config.steps}, so the learning rate is "
            f"{_rate(config, total):.3g} from step {total} on"
        )
    if config.enable_diloco and (unsynced := config.steps % syncs(config).interval):
        note(
            f"the last {unsynced} steps come after the last sync, so the global weights lack them. "
            "See diloco_sync_period."
        )


def _rate(config: Config, step: int) -> float:
    return float(learning_rate_schedule(config)(step))
