"""Where a run starts: its own newest checkpoint, else what the config says to load, else random weights."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from maxtext.checkpoint import manifest, record, restoring, suitability
from maxtext.checkpoint.conversion import conversions
from maxtext.continuing import maxtexts, position
from maxtext.convert.huggingface.weights.write_config import PLAIN_CONFIG
from maxtext.convert.maxtext import from_maxtext
from maxtext.data.loader import Loader
from maxtext.data.streams import Cursor
from maxtext.errors import Damaged, accessing, note, warn
from maxtext.models.weights import Params
from maxtext.runtime import peers
from maxtext.specs.model import ModelSpec, model_spec
from maxtext.storage import buckets, hub
from maxtext.trainers.pre_train import mtp_depth, schedule
from maxtext.trainers.pre_train.program import Program, State
from maxtext.trainers.state import TrainState


class Start(NamedTuple):
    state: TrainState
    cursor: Cursor


def starting_point(program: Program, data: dict[str, Any], loader: Loader | None = None) -> Start:
    """`data` is the identity of the training stream. With its `loader`, a source that was mended keeps its place."""
    return stored_start(program, data, loader) or Start(random_state(program), {})


def random_state(program: Program) -> State:
    return program.initial_state(program.initial_params())


def stored_start(program: Program, data: dict[str, Any], loader: Loader | None) -> Start | None:
    """None for a run that starts from random weights."""
    config = program.config
    if config.enable_checkpointing and (start := _own_newest(program, data, loader)):
        if key := next((key for key in ("load_parameters_path", "load_full_state_path") if getattr(config, key)), None):
            note(f"without effect here: {key} (the run has its own checkpoint, and another run_name would start anew)")
        return start
    if config.load_full_state_path:
        return _resume(program, _find("load_full_state_path", config.load_full_state_path), data, loader, own=False)
    if source := config.load_parameters_path:
        return Start(program.initial_state(load_params(program, source)), {})
    return None


def _own_newest(program: Program, data: dict[str, Any], loader: Loader | None) -> Start | None:
    """Damaged ones are moved aside, but only once an earlier one has been read."""
    folder, damaged = program.config.checkpoint_dir, {}
    with peers.synchronized_errors():
        steps = [path.name for path in manifest.whole_steps(folder)] if jax.process_index() == 0 else []
    for step in peers.first_hosts(steps):
        try:
            start = _resume(program, folder / step, data, loader, own=True)
        except Damaged as error:
            damaged[step] = str(error)
            continue
        with peers.synchronized_errors(), accessing(folder):
            for later, problem in damaged.items() if jax.process_index() == 0 else ():
                aside = folder.parent / "damaged" / f"{later}-{datetime.now():%Y-%m-%d-%H%M%S-%f}"
                buckets.move(folder / later, aside)
                warn(f"{problem} Using step {step}. The damaged one is now {aside}.")
        return start
    if damaged:
        raise Damaged(
            f"{next(iter(damaged.values()))} No earlier step can be read. Restore it, or use another run_name."
        )
    return None


def _resume(program: Program, path: Path, data: dict[str, Any], loader: Loader | None, own: bool) -> Start:
    config = program.config
    with peers.synchronized_errors():
        if from_maxtext.wrote(path):
            return _continue_maxtext(program, path)
        saved = suitability.for_resume(path, config)
        if config.enable_diloco:
            _check_same_replicas(path, program.layout.size("diloco"))
        cursor = position.after(saved, config, data, program.layout.global_batch, loader, own)
    state = restoring.restore(path, program.shapes)
    suitability.check_skipped(saved, config, int(state.step))
    changed = manifest.changed_training(saved, config)
    note(f"resuming from {path}" + (f", which was trained with {changed}" if changed else ""))
    schedule.note_jump(saved.config, config, int(state.step))
    if config.init_weights_seed != saved.config.init_weights_seed and not program.spec.moe:
        note("without effect here: init_weights_seed (the weights are the checkpoint's)")
    return Start(state if saved.config.ema_decay else _with_new_average(program, state), cursor)


def _with_new_average(program: Program, state: State) -> State:
    """For a checkpoint that has none."""
    if not program.config.ema_decay:
        return state
    note(f"the average of ema_decay covers the steps from {int(state.step)} on")
    return program.with_new_average(state)


def load_params(program: Program, source: str) -> Params:
    """The weights of our checkpoint, MaxText's, or a Hugging Face model."""
    if record.is_hugging_face(source):
        from maxtext.convert.huggingface.weights import load

        theirs = suitability.hugging_face_config(source, program.config)
        depth = program.spec.mtp_depth and min(load.mtp_depth(source, model_spec(theirs)), program.spec.mtp_depth)
        return mtp_depth.loaded(program, depth, partial(load.load, source, model_spec(theirs)))

    if described := hub.locate(source, PLAIN_CONFIG):
        from maxtext.convert.huggingface.weights import load

        theirs = suitability.plain_config(source, described, program.config)
        return mtp_depth.loaded(program, theirs.mtp_num_layers, partial(load.load_plain, source, model_spec(theirs)))

    path = _find("load_parameters_path", source)
    if from_maxtext.wrote(path):
        return from_maxtext.load_weights(path, program.config, program.weights)

    saved = suitability.for_weights(path, program.config)

    def restored(spec: ModelSpec, shapes: dict[str, Any]) -> Params:
        changes = conversions(model_spec(saved.config), spec)
        return {name: changes[name](weight) for name, weight in restoring.restore_weights(saved.path, shapes).items()}

    return mtp_depth.loaded(program, saved.config.mtp_num_layers, restored)


def _continue_maxtext(program: Program, path: Path) -> Start:
    maxtexts.check_data_may_restart(program.config, path)
    state = from_maxtext.load_state(path, program.config, program.shapes)
    restart = ". The data starts from its beginning, as restart_data=true" * (
        program.config.dataset_type != "synthetic"
    )
    note(f"resuming from MaxText's checkpoint {path}{restart}")
    return Start(_with_new_average(program, state), {})


def _find(key: str, source: str) -> Path:
    with peers.synchronized_errors():
        return suitability.find(key, source)


def _check_same_replicas(path: Path, replicas: int) -> None:
    (saved,) = restoring.stored_shapes(path).get("inner_state.step", (replicas,))
    suitability.check_replicas(path, saved, replicas)
