"""Counts a job's remaining steps from the checkpoint that it resumes, branches from or anneals."""

import math
from contextlib import suppress
from pathlib import Path

from maxtext.checkpoint import carry_over, manifest, suitability
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import StartingPoint
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.configs import batch_phases, budget
from maxtext.configs.data_settings import mixture_phase
from maxtext.configs.derived import pace, phases, schedule_steps
from maxtext.configs.files import MIXTURE_KEYS
from maxtext.configs.schema import Config
from maxtext.errors import Damaged, InputError, note


def sized(config: Config, devices: int, start: StartingPoint) -> Config:
    """Resolves batch sizes and step counts from the job's `start`, and refuses a length that is already reached."""
    saved = start.continued
    config = _with_pace(_with_batch_phases(config, devices, start), devices, start)
    if config.anneal_tokens:
        config = _annealing(config, devices, start)
    elif saved and (config.total_tokens or config.warmup_tokens):
        since, asked = (steps_done(saved.path), tokens_done(saved)), config.warmup_tokens
        if asked and asked == saved.config.warmup_tokens and asked <= since[1]:  # Its batches may have been others.
            config = config.updated({"warmup_tokens": None, "warmup_steps": saved.config.warmup_steps})
        config = budget.sized(config, devices, since).updated({"warmup_tokens": asked})
    else:
        config = budget.sized(config, devices)
    if path := continued_step(start):
        _check_ahead(config, path, saved, own=start.kind == "own")
    return config


def continued_step(start: StartingPoint) -> Path | None:
    """Returns the folder of the step, ours or MaxText's, whose step count the job goes on from."""
    if start.kind not in ("own", "load_full_state_path") or not start.path or (start.saved and start.saved.mean_of):
        return None
    return start.path if start.saved or written_by_maxtext(start.path) else None


def annealed(config: Config, devices: int, start: StartingPoint) -> tuple[Config, int, int]:
    """Returns the settings of the run that an anneal branches from, and the steps and tokens that it has done."""
    path = suitability.find("load_full_state_path", config.load_full_state_path)
    if not written_by_maxtext(path):
        saved = start.continued or manifest.read(path, config.plugins)
        return saved.config, steps_done(path), tokens_done(saved)
    theirs = budget.sized(config.updated({"anneal_tokens": None}), devices)
    tokens = max(budget.batches(theirs, devices).values()) * config.max_target_length
    return theirs, steps_done(path), steps_done(path) * tokens


def steps_done(path: Path) -> int:
    if path.name.isdecimal():
        return int(path.name) + 1
    from maxtext.checkpoint.arrays import Arrays  # It loads NumPy, which only a copy under another name needs.

    arrays = Arrays(path)
    return int(arrays.read(arrays.open("step"))[0])


def tokens_done(saved: Checkpoint) -> int:
    estimate = steps_done(saved.path) * saved.global_batch * saved.config.max_target_length
    with suppress(Damaged):  # The resume reports it.
        return saved.cursor.get("tokens", estimate)  # `data.cursors` has this name, but loads NumPy.
    return estimate


def _with_batch_phases(config: Config, devices: int, start: StartingPoint) -> Config:
    """Counts batch_phase_tokens on from the tokens that the job's checkpoint has done, whatever its batches were."""
    if not (config.batch_phase_tokens and (path := continued_step(start))):
        return config
    step, saved = steps_done(path), start.continued
    if not saved:  # MaxText's checkpoints do not count tokens, so their steps are taken to have had the full batch.
        full_batch = max(budget.batches(budget.with_batch(config, devices), devices).values())
        return batch_phases.with_ends(config, (step, step * full_batch * config.max_target_length))
    if manifest.differences(("batch_phase_sizes", "batch_phase_tokens", "max_target_length"), saved.config, config):
        return batch_phases.with_ends(config, (step, tokens_done(saved)))
    return config.updated({"batch_phase_steps": saved.config.batch_phase_steps})


def _with_pace(config: Config, devices: int, start: StartingPoint) -> Config:
    """Keeps the schedule in step with the tokens where the batch changes with the number of DiLoCo's replicas.

    The steps that are left then change, and a schedule that counted them from step 0 would make the rate jump.
    """
    saved = start.continued
    if not saved or config.lr_schedule_pace or (config.anneal_tokens and start.kind != "own"):
        return config
    theirs, config = saved.config, config.updated({"lr_schedule_pace": saved.config.lr_schedule_pace})
    if config.length_key == "steps" or not config.enable_diloco:
        return config
    batched = budget.with_batch(config, devices)
    batch = max(budget.batches(batched, devices).values())
    factor = batch * config.max_target_length / (saved.global_batch * theirs.max_target_length)
    if factor in (0, 1) or not (theirs.lr_schedule_pace or carry_over.changes_replicas(saved, batched, batch)):
        return config
    step, (first, place, rate) = steps_done(saved.path), pace(theirs)
    # The batches of batch_phase_sizes stay as they are, so the pace changes only after them.
    step = max(step, *config.batch_phase_steps, 0)
    return config.updated({"lr_schedule_pace": (step, place + math.floor((step - first) * rate), rate * factor)})


def _annealing(config: Config, devices: int, start: StartingPoint) -> Config:
    """Rewrites an anneal as a WSD schedule that decays from the checkpoint, so a restart needs no parent run."""
    assert config.anneal_tokens
    if own := start.saved if start.kind == "own" else None:
        suitability.check_branch(own, config)
        theirs, step, done = own.config, steps_done(own.path), tokens_done(own)
        first = phases(theirs).total - phases(theirs).decay
        before = (theirs.total_tokens or 0) - (theirs.anneal_tokens or 0)
        mixture = _phases_on_resuming(config, theirs, step, done)
    else:
        theirs, step, done = annealed(config, devices, start)
        first, before = step, done
        mixture = _phases_at_branch(config, theirs, in_phase=bool(mixture_phase(theirs, step, done)))
    left = before + config.anneal_tokens - done
    found = budget.sized(mixture.updated({"anneal_tokens": max(left, 1)}), devices, (step, 0))
    steps = found.steps if left > 0 else step
    decay = schedule_steps(config, steps) - first
    in_steps = {"steps": steps, "learning_rate_schedule_steps": -1, "warmup_steps": 0, "wsd_decay_steps": decay}
    in_tokens = {"total_tokens": before + config.anneal_tokens, "warmup_tokens": None, "wsd_decay_tokens": None}
    form = {"lr_schedule_type": "wsd", "lr_schedule_first_step": 0, "anneal_tokens": config.anneal_tokens}
    return found.updated(in_steps | in_tokens | form)


def _phases_at_branch(config: Config, parent: Config, in_phase: bool) -> Config:
    """Drops the parent's mixture_phases from an anneal that names another mixture."""
    changed = [key for key in MIXTURE_KEYS if getattr(config, key) != getattr(parent, key)]
    unstated = not config.mixture_phases and "mixture_phases" not in config.model_fields_set
    if unstated and not changed and in_phase:
        raise InputError(
            "The parent run is in one of its mixture_phases, and this anneal names the mixture from before them. To "
            "anneal on that, add mixture_phases=[]. To stay in the phase, give mixture_phases beside the mixture."
        )
    if not (changed and config.mixture_phases and config.mixture_phases == parent.mixture_phases):
        return config
    note(f"without effect here: mixture_phases (the parent run's), as this anneal has its own {changed[0]}")
    return config.updated({"mixture_phases": ()})


def _phases_on_resuming(config: Config, own: Config, step: int, tokens: int) -> Config:
    """Keeps a resumed anneal with or without mixture_phases, as it began, unless allow_data_change is set."""
    if bool(config.mixture_phases) == bool(own.mixture_phases):
        return config
    if config.allow_data_change and not mixture_phase(config, step, tokens):
        return config
    note(f"this anneal began {'with' if own.mixture_phases else 'without'} mixture_phases, and goes on so")
    return config.updated({"mixture_phases": own.mixture_phases})


def _check_ahead(config: Config, path: Path, saved: Checkpoint | None, own: bool) -> None:
    """Refuses a job with no steps left, unless it resumes its own run that ended at exactly this length."""
    if (done := steps_done(path)) < config.steps:
        return
    amount, passed = f"{done:,} steps", done > config.steps
    if saved and config.total_tokens:
        tokens = tokens_done(saved)
        passed |= tokens - config.total_tokens >= saved.global_batch * saved.config.max_target_length
        amount = f"{tokens - config.total_tokens + (config.anneal_tokens or config.total_tokens):,} tokens"
    if passed or not own:
        key = config.length_key
        anew = f" Or {suitability.as_new_stage(saved, config)}." if saved and not own else ""
        raise InputError(
            f"{key}={getattr(config, key)} leaves nothing to train: {path} has done {amount}, and they count. "
            f"Raise {key}, or give an earlier checkpoint to a new run_name as load_full_state_path.{anew}"
        )
