"""A run's length and learning rate, once its devices and its checkpoint are known, and what it is told about them."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from maxtext.checkpoint import from_maxtext, manifest, suitability
from maxtext.checkpoint.arrays import Arrays
from maxtext.configs.budget import batches, sized
from maxtext.configs.derived import phases, syncs
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config, Schedule
from maxtext.data.cursors import TOKENS
from maxtext.errors import Damaged, InputError, note
from maxtext.optimizers.schedules import Rates, learning_rate_schedule
from maxtext.parallel import peers


def settled(config: Config, devices: int) -> Config:
    """Every host must call this. The first reads the checkpoint."""
    with peers.together():
        found = _settled(config, devices) if jax.process_index() == 0 else config
    changes: dict[str, Any] = {key: value for key, value in found if value != getattr(config, key)}
    config = config.model_copy(update=peers.first_hosts(changes))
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
    if config.anneal_tokens:
        return _annealing(config, devices)
    if not (saved := (config.total_tokens or config.warmup_tokens) and manifest.begun(config)):
        return sized(config, devices)
    since, asked = (_steps_done(saved.path), _tokens_done(saved)), config.warmup_tokens
    if asked and asked == saved.config.warmup_tokens and asked <= since[1]:  # Its batches may have been others.
        config = config.model_copy(update={"warmup_tokens": None, "warmup_steps": saved.config.warmup_steps})
    return sized(config, devices, since).model_copy(update={"warmup_tokens": asked})


def _annealing(config: Config, devices: int) -> Config:
    """The usual WSD schedule, whose decay begins at the checkpoint. So a restart needs only the run's own settings."""
    assert config.anneal_tokens
    own = manifest.begun(config.model_copy(update={"load_full_state_path": ""}))
    if own:
        suitability.check_branch(own, config)
        theirs, step = own.config, _steps_done(own.path)
        start, rate = theirs.steps - phases(theirs).decay, theirs.learning_rate
        before, done = (theirs.total_tokens or 0) - (theirs.anneal_tokens or 0), _tokens_done(own)
    else:
        if not (path := manifest.find(user_path(config.load_full_state_path).absolute())):
            raise InputError(f"load_full_state_path={config.load_full_state_path} holds no checkpoint. Give a run's.")
        if from_maxtext.wrote(path):
            note("MaxText's checkpoint has no settings, so its rate is taken from this job's own schedule")
            theirs = sized(config.model_copy(update={"anneal_tokens": None}), devices)
            before = _steps_done(path) * max(batches(theirs, devices).values()) * config.max_target_length
        else:
            theirs, before = (saved := manifest.read(path)).config, _tokens_done(saved)
        start = step = _steps_done(path)
        rate, done = _rate(theirs, step - 1), before
    left = before + config.anneal_tokens - done
    if config.anneal_final_learning_rate > rate or not rate:
        raise InputError(
            f"anneal_final_learning_rate={config.anneal_final_learning_rate:g} must be below the checkpoint's rate, "
            f"{rate:.3g}. Lower it, or branch from a step whose rate was higher."
        )
    found = sized(config.model_copy(update={"anneal_tokens": max(left, 1)}), devices, (step, 0))
    steps = found.steps if left > 0 else step
    in_steps = {"steps": steps, "learning_rate_schedule_steps": -1, "warmup_steps": 0, "wsd_decay_steps": steps - start}
    in_tokens = {"total_tokens": before + config.anneal_tokens, "warmup_tokens": None, "wsd_decay_tokens": None}
    rates = {
        "learning_rate": rate,
        "muon_learning_rate": theirs.muon_learning_rate and rate * Rates.of(theirs).muon_factor,
        "learning_rate_final_fraction": config.anneal_final_learning_rate / rate,
    }
    form = {"lr_schedule_type": "wsd", "lr_schedule_first_step": 0, "anneal_tokens": config.anneal_tokens}
    return found.model_copy(update=in_steps | in_tokens | rates | form)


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


def _steps_done(path: Path) -> int:
    if path.name.isdecimal():
        return int(path.name) + 1
    arrays = Arrays(path)  # A copy under another name.
    return int(arrays.read(arrays.open("step"))[0])


def _tokens_done(saved: manifest.Checkpoint) -> int:
    usual = _steps_done(saved.path) * saved.global_batch * saved.config.max_target_length
    with suppress(Damaged):  # The resume reports it.
        return saved.cursor.get(TOKENS, usual)
    return usual
