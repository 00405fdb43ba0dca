"""A run's length and learning rate, once its devices and its checkpoint are known, and what it is told about them."""

import math
from typing import Any

import jax

from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.derived import phases, syncs
from maxtext.configs.schema import Config, Schedule
from maxtext.continuing import length
from maxtext.errors import InputError, note
from maxtext.optimizers.schedules import Rates, learning_rate_schedule
from maxtext.runtime import peers


def settled(config: Config, devices: int) -> Config:
    """Every host must call this. The first reads the checkpoint."""
    with peers.synchronized_errors():
        found = _settled(config, devices) if jax.process_index() == 0 else config
    changes: dict[str, Any] = {key: value for key, value in found if value != getattr(config, key)}
    config = config.updated(peers.first_hosts(changes))
    _announce(config)
    return config


def note_jump(theirs: Config, ours: Config, step: int) -> None:
    """For a run that goes on at `step` from a checkpoint which had another schedule."""
    begins = ours.anneal_tokens and step == ours.steps - phases(ours).decay
    if begins or step >= ours.steps or math.isclose(_rate(theirs, step), _rate(ours, step), rel_tol=1e-3):
        return
    if ours.anneal_tokens:
        changed = manifest.differences(("anneal_tokens", "anneal_final_learning_rate", "steps"), theirs, ours)
        rates = f"from {_rate(theirs, step - 1):.3g} to {_rate(ours, step):.3g} at step {step}"
        return note(f"the learning rate goes {rates}, as the anneal began with {changed or 'another form'}")
    warmup = phases(ours).warmup
    again = f" It warms up again until step {warmup}." if phases(theirs).warmup <= step < warmup else ""
    note(
        f"the learning rate goes from {_rate(theirs, step - 1):.3g} to {_rate(ours, step):.3g} at step {step}, as a "
        f"schedule counts from step 0 and the checkpoint had "
        f"{manifest.differences(Schedule.model_fields, theirs, ours)}.{again} learning_rate_schedule_steps and "
        "warmup_steps keep a schedule in place, and anneal_tokens decays from a checkpoint's own rate"
    )


def _settled(config: Config, devices: int) -> Config:
    start = record.starting_point(config)
    found = length.sized(config, devices, start)
    return found.updated(_annealing_rates(config, devices, start)) if config.anneal_tokens else found


def _annealing_rates(config: Config, devices: int, start: StartingPoint) -> dict[str, Any]:
    """An anneal's peak is the rate of the checkpoint that it branched from."""
    if start.kind == "own" and start.saved:
        theirs, rate = start.saved.config, start.saved.config.learning_rate
    else:
        theirs, step, _ = length.annealed(config, devices, start)
        rate = _rate(theirs, step - 1)
        if not start.saved:
            note("MaxText's checkpoint has no settings, so its rate is taken from this job's own schedule")
    if config.anneal_final_learning_rate > rate or not rate:
        raise InputError(
            f"anneal_final_learning_rate={config.anneal_final_learning_rate:g} must be below the checkpoint's rate, "
            f"{rate:.3g}. Lower it, or branch from a step whose rate was higher."
        )
    return {
        "learning_rate": rate,
        "muon_learning_rate": theirs.muon_learning_rate and rate * Rates.of(theirs).muon_factor,
        "learning_rate_final_fraction": config.anneal_final_learning_rate / rate,
    }


def _announce(config: Config) -> None:
    total, warmup, decay = phases(config)
    if config.anneal_tokens:
        ends = f"from {config.learning_rate:.3g} to {config.anneal_final_learning_rate:.3g}"
        note(f"annealing {ends}, over the {decay} step(s) from {total - decay} on")
    if warmup > total:
        key = "warmup_tokens" if config.warmup_tokens else "warmup_steps"
        note(f"{key} is longer than the schedule, so the peak learning_rate is never reached")
    if config.steps > total and decay and not config.schedule_free:
        note(
            f"learning_rate_schedule_steps={total} ends before steps={config.steps}, so the learning rate is "
            f"{_rate(config, total):.3g} from step {total} on"
        )
    if config.enable_diloco and (late := config.steps % syncs(config).interval):
        note(
            f"the last {late} steps come after the last sync, so the global weights lack them. See diloco_sync_period."
        )


def _rate(config: Config, step: int) -> float:
    return float(learning_rate_schedule(config)(step))
