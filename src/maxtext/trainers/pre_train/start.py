"""Loads the state that a run starts from: its own newest checkpoint, else what the config says to load."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from maxtext.checkpoint import manifest, record, restoring, suitability
from maxtext.checkpoint.steps import DAMAGED, move_aside
from maxtext.configs.schema import Config, ObjectiveKeys
from maxtext.convert.huggingface.config_json import PLAIN_CONFIG
from maxtext.convert.maxtext import load as from_maxtext
from maxtext.data.cursors import LOSSES, Cursor
from maxtext.data.loader import Loader
from maxtext.errors import Damaged, accessing, note, warn
from maxtext.models.weights import Params
from maxtext.resume import maxtext_checkpoints, position, replicas
from maxtext.runtime import peers
from maxtext.specs.conversion import conversions
from maxtext.specs.lora import is_adapter, same_adapters
from maxtext.specs.model import ModelSpec, model_spec
from maxtext.storage import hub
from maxtext.trainers.diloco import joining
from maxtext.trainers.pre_train import mtp_depth, optimizer_state, schedule
from maxtext.trainers.pre_train.program import Program, State
from maxtext.trainers.state import TrainState

# These can move the level of the loss. A teacher can have another path, but no other weights.
LOSS_KEYS = {*ObjectiveKeys.model_fields, "loss_divisor", "mixture_phases", "plugin_options"} - {"distill_teacher_path"}


class Restored(NamedTuple):
    """A training state that was read from storage, with the position in the data from which it goes on."""

    state: TrainState
    cursor: Cursor
    own_checkpoint: Path | None = None  # The step's folder, if the state comes from the run's own checkpoints.


def random_state(program: Program) -> State:
    """Returns a new training state with random weights."""
    return program.initial_state(program.initial_params())


def restore(program: Program, data_identity: dict[str, Any], loader: Loader | None) -> Restored | None:
    """Returns the stored state that a run starts from, or None if it starts from random weights.

    `data_identity` describes the training stream. With the `loader`, a data set that was remapped keeps its position.
    Every host must call this.
    """
    config = program.config
    if config.enable_checkpointing and (start := _resume_own_newest(program, data_identity, loader)):
        unused = [key for key in record.LOAD_KEYS if getattr(config, key)]
        if unused:
            note(
                f"without effect here: {unused[0]} (the run has its own checkpoint, and another run_name would "
                "start anew)"
            )
        return start
    try:
        if source := config.load_full_state_path:
            return _resume(program, _find("load_full_state_path", source), data_identity, loader, own=False)
        if config.load_optimizer_state:
            return Restored(_later_stage(program), {})
        if source := config.load_parameters_path:
            return Restored(program.initial_state(load_params(program, source)), {})
    except Damaged as error:
        key = "load_full_state_path" if config.load_full_state_path else "load_parameters_path"
        raise Damaged(f"{error} Restore it, or give {key} another step, as in RUN/checkpoints/STEP.") from error
    return None


def _later_stage(program: Program) -> State:
    """Returns a state at step 0 with the weights and the optimizer state of load_parameters_path."""
    with peers.synchronized_errors():
        saved = suitability.for_optimizer_state(program.config)
    optimizer_state.check(program, saved)
    # The moments belong to the weights that were trained. Schedule-free AdamW starts anew from its average.
    params = _load_ours(program, saved, averaged=program.config.schedule_free)
    return optimizer_state.loaded_into(program.initial_state(params), program, saved)


def _resume_own_newest(program: Program, data_identity: dict[str, Any], loader: Loader | None) -> Restored | None:
    """Restores the run's newest readable checkpoint. Damaged ones are moved aside once an earlier one has been read."""
    folder, damaged = program.config.checkpoint_dir, {}
    with peers.synchronized_errors():
        steps = [path.name for path in manifest.committed_steps(folder)] if jax.process_index() == 0 else []
    for step in peers.from_first_host(steps):
        try:
            start = _resume(program, folder / step, data_identity, loader, own=True)
        except Damaged as error:
            damaged[step] = str(error)
            continue
        with peers.synchronized_errors(), accessing(folder):
            if jax.process_index() == 0:
                for later, problem in damaged.items():
                    aside = move_aside(folder / later, DAMAGED)
                    warn(f"{problem} Using step {step}. The damaged one is now {aside}.")
        return start._replace(own_checkpoint=folder / step)
    if damaged:
        raise Damaged(
            f"{next(iter(damaged.values()))} No earlier step can be read. Restore it, or use another run_name."
        )
    return None


def _resume(program: Program, path: Path, data_identity: dict[str, Any], loader: Loader | None, own: bool) -> Restored:
    """Restores the full state at `path`. `own` says that the checkpoint belongs to this run."""
    config = program.config
    with peers.synchronized_errors():
        if from_maxtext.wrote(path):
            return _continue_maxtext(program, path)
        saved = suitability.for_resume(path, config)
        saved_replicas = config.enable_diloco and replicas.saved_count(saved)
        cursor = position.after(saved, config, data_identity, program.layout.global_batch, loader, own)
    state = restoring.restore(path, program.shapes)
    suitability.check_skipped(saved, config, int(state.step))
    changed = manifest.changed_training(saved, config)
    note(f"resuming from {path}" + (f", which was trained with {changed}" if changed else ""))
    other_data = manifest.changed_data(saved, data_identity, program.layout.global_batch, config)
    if other_data or manifest.differences(LOSS_KEYS, saved.config, config):
        cursor.pop(LOSSES, None)  # The earlier losses are no measure for the next ones.
    if saved_replicas:
        replicas.announce(saved, saved_replicas, config, program.layout)
        state = joining.with_new_replicas(state, saved_replicas)
    schedule.note_jump(saved.config, config, int(state.step))
    if config.init_weights_seed != saved.config.init_weights_seed and not program.spec.moe:
        note("without effect here: init_weights_seed (the weights are the checkpoint's)")
    return Restored(state if saved.config.ema_decay else _with_new_average(program, state), cursor)


def _with_new_average(program: Program, state: State) -> State:
    """Starts the average of ema_decay, for a state whose checkpoint had none."""
    if not program.config.ema_decay:
        return state
    note(f"the average of ema_decay covers the steps from {int(state.step)} on")
    return program.with_new_average(state)


def load_params(program: Program, source: str) -> Params:
    """Loads the weights of one of our checkpoints, one of MaxText's, or a Hugging Face model."""
    if program.spec.lora and not _has_same_adapters(program, source):
        return load_params(program.without_adapters(), source) | program.initial_params(only=is_adapter)
    if record.is_hugging_face(source):
        from maxtext.convert.huggingface.weights import load

        source_config = suitability.hugging_face_config(source, program.config)
        _warn_of_frozen_rows(source_config, program.config)
        theirs, wanted = model_spec(source_config), program.spec.mtp_depth
        depth = wanted and min(load.mtp_depth(source, theirs), wanted)
        return mtp_depth.load_with_depth(program, depth, partial(load.load, source, theirs))

    if described := hub.locate(source, PLAIN_CONFIG):
        from maxtext.convert.huggingface.weights import load

        source_config = suitability.plain_config(source, described, program.config)
        _warn_of_frozen_rows(source_config, program.config)
        read = partial(load.load_plain, source, model_spec(source_config))
        return mtp_depth.load_with_depth(program, source_config.mtp_num_layers, read)

    path = _find("load_parameters_path", source)
    if from_maxtext.wrote(path):
        return from_maxtext.load_weights(path, program.config, program.weights)

    return _load_ours(program, suitability.for_weights(path, program.config))


def _load_ours(program: Program, saved: manifest.Checkpoint, averaged: bool = True) -> Params:
    """Loads the weights of one of our checkpoints. With `averaged`, they are its average of weights, if it has one."""
    restore_weights = restoring.restore_weights if averaged else partial(restoring.restore, prefix="params.")
    if saved.config.lora_rank:
        fate = "are loaded with their matrices" if program.spec.lora else "are merged into the weights"
        note(f"the LoRA adapters of {saved.path} {fate}")

    def read(spec: ModelSpec, shapes: dict[str, Any]) -> Params:
        changes = conversions(model_spec(saved.config), spec)
        return {name: changes[name](weight) for name, weight in restore_weights(saved.path, shapes).items()}

    return mtp_depth.load_with_depth(program, saved.config.mtp_num_layers, read)


def _warn_of_frozen_rows(theirs: Config, ours: Config) -> None:
    if ours.lora_rank and ours.vocab_size > theirs.vocab_size:
        warn(
            f"lora_rank freezes the embedding, so the ids from {theirs.vocab_size} on cannot be learned. If they are "
            "tokens and not padding, train them first, with trainable_parameters_mask in place of LoRA."
        )


def _has_same_adapters(program: Program, source: str) -> bool:
    """Returns whether `source` is one of our checkpoints, and has adapters with which this job can go on."""
    with peers.synchronized_errors(), accessing("load_parameters_path"):
        run = record.of_weights(source)
    if not run or not run.saved.config.lora_rank:
        return False
    return same_adapters(model_spec(suitability.for_weights(run.saved.path, program.config).config), program.spec)


def _continue_maxtext(program: Program, path: Path) -> Restored:
    """Restores the full state of a checkpoint that MaxText wrote."""
    maxtext_checkpoints.check_data_may_restart(program.config, path)
    state = from_maxtext.load_state(path, program.config, program.shapes)
    has_data = program.config.dataset_type != "synthetic"
    restart = ". The data starts from its beginning, as restart_data=true" if has_data else ""
    note(f"resuming from MaxText's checkpoint {path}{restart}")
    return Restored(_with_new_average(program, state), {})


def _find(key: str, source: str) -> Path:
    with peers.synchronized_errors():
        return suitability.find(key, source)
