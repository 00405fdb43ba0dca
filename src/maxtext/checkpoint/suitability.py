"""Checks from its settings whether a job can start from a checkpoint. It reads no array and loads no JAX."""

import shlex
from pathlib import Path
from typing import Any

from maxtext.checkpoint import carry_over, manifest, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.configs import values
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.schema import Architecture, Config, Lora
from maxtext.convert.huggingface.config_json import MUP_KEYS
from maxtext.errors import InputError, accessing
from maxtext.layers.moe.keys import EXPERT_KEYS
from maxtext.specs import lora
from maxtext.specs.conversion import architecture
from maxtext.specs.groups import frozen_weights
from maxtext.specs.model import model_spec
from maxtext.storage import lease

MODEL_KEYS = (*Architecture.model_fields, "plugin_options")
RAMP_UP = "the ramp-up"  # In the data's identity. `data.cursors` has this name, but loads NumPy.
WITHOUT_OPTIMIZER = "To take the weights alone, set load_optimizer_state=false."


def find(key: str, source: str) -> Path:
    """Returns the folder of the step that a setting names."""
    with accessing(key):
        path = record.step_of(source)
    if path is None and key == "load_full_state_path" and record.is_export(source):
        raise InputError(f"{key}={source} holds only weights. Give it as load_parameters_path instead.")
    if path is None:
        other = ", a folder with a config.json, or hf://org/name" if key == "load_parameters_path" else ""
        raise InputError(f"{key}={source} holds no checkpoint. Give RUN/checkpoints/STEP/items{other}.")
    return path


def hugging_face_config(source: str, ours: Config) -> Config:
    """Returns the settings of a Hugging Face model, whose weights must suit this job."""
    theirs = record.hugging_face_settings("load_parameters_path", source)
    _check_same_architecture(source, theirs, ours, f"Set model_name={source}", any_vocab=True)
    return theirs


def plain_config(source: str, described: Path, ours: Config) -> Config:
    """Returns the settings in the file `described` of a plain export, whose weights must suit this job."""
    theirs = record.plain_settings(described, ours.plugins)
    _check_same_architecture(source, theirs, ours, f"Give {described} as the config file", any_vocab=True)
    return theirs


def for_weights(path: Path, config: Config) -> Checkpoint:
    """Reads the manifest of a step whose weights must suit this job."""
    saved = manifest.read(path, config.plugins)
    saved.check_plugins()
    _check_same_size(saved.path, saved.config, config, "Use those values")
    _check_same_shapes(saved, config)
    _check_same_architecture(saved.path, saved.config, config, "Use those values")
    return saved


def for_optimizer_state(config: Config) -> Checkpoint:
    """Reads the manifest of load_parameters_path, whose weights and optimizer state must suit this job."""
    source, needs = config.load_parameters_path, "load_optimizer_state=true needs"
    if record.is_export(source):
        raise InputError(f"{needs} a run of this trainer, and {source} holds only weights. {WITHOUT_OPTIMIZER}")
    path = find("load_parameters_path", source)
    if written_by_maxtext(path):
        raise InputError(
            f"{needs} a run of this trainer, and {path} has no manifest. {WITHOUT_OPTIMIZER} If MaxText wrote it, "
            "load_full_state_path goes on from its AdamW state and its step."
        )
    saved = for_weights(path, config)
    if saved.mean_of:
        raise InputError(f"{needs} a run that trained, and {path} was made from other weights. {WITHOUT_OPTIMIZER}")
    if changed := carry_over.conflicting_settings(saved.config, config):
        raise InputError(f"{needs} the optimizer of {path}, which has {changed}. Use those values. {WITHOUT_OPTIMIZER}")
    saved.check_plugins("optimizer")
    return saved


def for_resume(path: Path, config: Config) -> Checkpoint:
    """Reads the manifest of a step whose whole state must suit this job."""
    saved = manifest.read(path, config.plugins)
    if saved.mean_of:
        raise InputError(
            f"{path} is an average or a grown model, with no optimizer's state. "
            "Give it to a new run as load_parameters_path instead."
        )
    saved.check_plugins("optimizer", "schedule")
    _ = saved.origin  # If it is damaged, an earlier step serves.
    _check_same_model(saved, config)
    return saved


def changed_data(saved: Checkpoint, data: dict[str, Any], global_batch: int, config: Config, own: bool) -> str:
    """Returns what differs from the checkpoint's data. A run's `own` checkpoint needs allow_data_change for that.

    The global batch needs none where it changes together with the number of DiLoCo's replicas.
    """
    other = unasked = manifest.changed_data(saved, data, global_batch, config)
    if global_batch != saved.global_batch and carry_over.changes_replicas(saved, config, global_batch):
        same_ramp_up = {key: saved.data[key] for key in [RAMP_UP] if key in saved.data and key in data}
        unasked = manifest.changed_data(saved, data | same_ramp_up, saved.global_batch, config)
    if unasked and own and not config.allow_data_change:
        raise InputError(
            f"Cannot resume {saved.path} on other data. These changed: {unasked}. Change them back, add "
            f"allow_data_change=true if it is meant, or {as_new_stage(saved, config)}."
        )
    return other


def as_new_stage(saved: Checkpoint, config: Config) -> str:
    """Says how a job that cannot continue a checkpoint starts from its weights, and from its optimizer if it can."""
    settings = [f"load_parameters_path={saved.path}"]
    if carry_over.can_keep_optimizer(saved.config, config):
        settings.append("load_optimizer_state=true")
    elif config.load_optimizer_state:
        settings.append("load_optimizer_state=false")
    if architecture(model_spec(saved.config)) != architecture(model_spec(config)):
        settings.append("override_model_config=true")
    own = saved.path.parent == config.checkpoint_dir
    advice = f"start a new stage at step 0 with {'a new run_name and ' if own else ''}{' '.join(settings)}"
    if config.load_full_state_path:
        advice += " in place of load_full_state_path"
    return advice + (", and total_tokens and a schedule in place of anneal_tokens" if config.anneal_tokens else "")


def check_skipped(saved: Checkpoint, config: Config, steps_done: int) -> None:
    for skipped in set(skipped_batches(config.skip_batches)) - set(skipped_batches(saved.config.skip_batches)):
        if skipped.start < steps_done:
            raise InputError(
                f"skip_batches starts at step {skipped.start}, which {saved.path} has trained on. "
                "Give an earlier checkpoint to a new run_name as load_full_state_path, or remove that range."
            )


def check_name_is_free(config: Config) -> None:
    """Refuses a job without checkpoints whose records would replace those of a run that has them."""
    if manifest.newest_step(config.checkpoint_dir) or lease.is_held(config.run_directory):
        raise InputError(
            f"{config.run_directory} is a run with checkpoints, whose records a job with enable_checkpointing=false "
            "would replace. Give this job another run_name."
        )


def check_random_start(config: Config) -> None:
    """Refuses a job that cannot start from random weights."""
    if config.lora_rank:
        raise InputError(
            f"lora_rank={config.lora_rank} freezes the model's weights, and this job would start from random ones. "
            "Set load_parameters_path to a trained model, or lora_rank=0 to train all weights."
        )


def check_branch(own: Checkpoint, config: Config) -> None:
    if config.anneal_tokens and not own.config.anneal_tokens:
        raise InputError(
            f"anneal_tokens starts a branch, and {config.run_directory} is a run already. Give a new run_name."
        )


def check_start(start: record.StartingPoint, config: Config) -> None:
    """Refuses weights of another size, and an optimizer state that the job cannot take, before anything is compiled."""
    if start.kind == "load_parameters_path" and config.load_optimizer_state:
        for_optimizer_state(config)
    elif start.kind == "load_parameters_path" and record.is_hugging_face(start.source):
        hugging_face_config(start.source, config)
    elif start.kind != "own" and start.saved and _grow_command(start.source, start.saved.config, config):
        start.saved.check_plugins()  # Without them, neither cure would work.
        _check_same_size(start.saved.path, start.saved.config, config, "Use those values")


def _check_same_size(source: object, theirs: Config, ours: Config, fix: str) -> None:
    """Refuses more experts, or other layers, with the command that makes them. override_model_config cannot."""
    if command := _grow_command(source, theirs, ours):
        raise InputError(
            f"{source} holds another architecture: {manifest.differences(MODEL_KEYS, theirs, ours)}. {fix}, or run "
            f"`{command}` and give OUT as load_parameters_path."
        )


def _grow_command(source: object, theirs: Config, ours: Config) -> str:
    """Returns the command that gives a model this job's experts and layers, if it has fewer experts or other layers."""
    if theirs.emb_dim != ours.emb_dim or ours.num_experts < theirs.num_experts:
        return ""  # That is another model altogether.
    words = []
    if ours.num_experts > theirs.num_experts:  # The copies are scaled for the routing, so grow needs all of its keys.
        changed = (key for key in (*EXPERT_KEYS, "feed_forward_pattern") if getattr(ours, key) != getattr(theirs, key))
        keys = dict.fromkeys(("num_experts", "num_experts_per_tok", *changed))
        words += [values.as_argument(key, getattr(ours, key)) for key in keys]
    if ours.num_decoder_layers > theirs.num_decoder_layers:
        words.append(f"base_num_decoder_layers={ours.base_num_decoder_layers}")
    elif ours.num_decoder_layers < theirs.num_decoder_layers:
        words += ["--keep-layers", f"0-{ours.num_decoder_layers - 1}"]
    return shlex.join(["maxtext", "grow", str(source), "OUT", *words]) if words else ""


def _check_same_shapes(saved: Checkpoint, config: Config) -> None:
    """Refuses our weights of other shapes, which override_model_config cannot load. An export's vocabulary can grow."""
    if carry_over.same_shapes(saved.config, config):
        return
    other = "as its weights have other shapes"
    if carry_over.same_shapes(saved.config.updated({"vocab_size": config.vocab_size}), config):
        other = (
            f"or to resize the vocabulary, run `maxtext export {saved.path} OUT --plain` and give "
            "load_parameters_path=OUT override_model_config=true"
        )
        other += " load_optimizer_state=false" if config.load_optimizer_state else ""
    changed = manifest.differences(MODEL_KEYS, saved.config, config)
    raise InputError(f"{saved.path} holds another architecture: {changed}. Use those values, {other}.")


def _check_same_architecture(source: object, theirs: Config, ours: Config, fix: str, any_vocab: bool = False) -> None:
    """Refuses weights of another architecture. `any_vocab` says that their reader can resize the vocabulary."""
    _check_same_size(source, theirs, ours, fix)
    if architecture(model_spec(theirs)) != architecture(model_spec(ours)) and not ours.override_model_config:
        resized = theirs.updated({"vocab_size": ours.vocab_size}) if any_vocab else theirs
        other = ", or add override_model_config=true if the change is meant"
        raise InputError(
            f"{source} holds another architecture: {manifest.differences(MODEL_KEYS, theirs, ours)}. "
            f"{fix}{other if carry_over.same_shapes(resized, ours) else ', as its weights have other shapes'}."
        )


def _check_same_model(saved: Checkpoint, config: Config) -> None:
    theirs, ours = model_spec(saved.config), model_spec(config)
    stored = ["weight_dtype", "mu_dtype", *carry_over.state_keys(config)]
    if ours.mtp_depth:
        stored.append("mtp_norm_main_hidden_state")
    if config.schedule_free:
        stored.append("adam_b1")  # The average is computed from the weights with it.
    if not lora.same_adapters(theirs, ours):
        stored += Lora.model_fields
    elif frozen_weights(saved.config, theirs) != frozen_weights(config, ours):
        stored.append("trainable_parameters_mask")
    same = architecture(theirs) == architecture(ours) and theirs.scales == ours.scales
    if not same or manifest.differences(stored, saved.config, config):
        changed = manifest.differences([*MODEL_KEYS, "fold_query_scale", *MUP_KEYS, *stored], saved.config, config)
        if carry_over.same_shapes(saved.config, config):
            other = as_new_stage(saved, config)
        elif command := _grow_command(saved.path, saved.config, config):
            other = f"run `{command}` and give OUT to a new run as load_parameters_path"
        elif saved.path.parent == config.checkpoint_dir:
            other = "give another run_name, as its weights have other shapes"
        else:
            other = "remove load_full_state_path, as its weights have other shapes"
        raise InputError(f"Cannot resume {saved.path}, which has {changed}. Use those values, or {other}.")
