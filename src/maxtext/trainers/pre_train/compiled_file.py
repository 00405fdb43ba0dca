"""Writes and loads `compiled_trainstep_file`: a zip of a compiled step and of what it was compiled for."""

import hashlib
import json
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from maxtext.configs import plugin_keys
from maxtext.configs.derived import phases
from maxtext.configs.schema import Batching, Data, Diloco, Model, Optimization, Speed
from maxtext.convert.huggingface.config_json import MODEL_KEYS
from maxtext.data.instance_filter import weighs_ranks
from maxtext.errors import InputError, accessing, brief, note
from maxtext.registry import IN_THE_MODEL
from maxtext.specs.hardware import chip_of
from maxtext.storage import buckets, outputs
from maxtext.trainers.pre_train.compiled_step import TrainStep
from maxtext.trainers.pre_train.hyperparameters import runtime_rates
from maxtext.trainers.pre_train.program import Program

NOT_IN_THE_STEP = {
    "plugins",
    "model_name",
    "override_model_config",
    "init_weights_seed",
    "init_std",
    "init_cutoff",
    "eval_per_device_batch_size",
    "distill_teacher_path",
    "teacher_overrides",
}
# The step depends only on the schedule's length and the batch size, whichever of these keys set them.
NOT_IN_THE_STEP |= {"steps", "learning_rate_schedule_steps", "total_tokens", "global_batch_size"}
IN_THE_STEP = (*IN_THE_MODEL, "objective", "optimizer", "schedule")
POLICY = "policy in use"  # It is not compared, as remat_policy=auto may have stepped down.
SEED = "seed of the routers (init_weights_seed)"


def write(path: Path, program: Program, compiled: jax.stages.Compiled) -> None:
    """Writes a compiled step, with a description of the job that it was compiled for."""
    key = f"compiled_trainstep_file={path}"
    outputs.check_replaceable("compiled_trainstep_file", path)
    with accessing(key), buckets.atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("made_for.json", json.dumps(_made_for(program) | {POLICY: program.policy}, indent=1))
        archive.writestr("executable", serialize_executable.serialize(compiled)[0])


def load(path: Path, program: Program) -> TrainStep:
    """Loads a compiled step, and refuses one that was made for another job.

    The file holds code and a pickle, so it must come from someone whom you trust.
    """
    advice = "Run train_compile again with these settings, or remove compiled_trainstep_file."
    try:
        with accessing(f"compiled_trainstep_file={path}"), zipfile.ZipFile(path) as archive:
            stored, executable = json.loads(archive.read("made_for.json")), archive.read("executable")
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(
            f"compiled_trainstep_file={path} is damaged, or not from our train_compile. {advice}"
        ) from error
    arguments = {SEED, *runtime_rates(program.config)}
    constants = {key: value for key, value in _made_for(program).items() if key not in arguments}
    changed = [
        f"{key}={stored.get(key)} (here {value})" for key, value in constants.items() if stored.get(key) != value
    ]
    if changed:
        raise InputError(f"compiled_trainstep_file={path} was made for {brief(', '.join(changed), 400)}. {advice}")
    if stored.get(POLICY) != program.policy:
        note(f"compiled_trainstep_file={path} has remat_policy={stored.get(POLICY)}, and that is what runs")
    traced = program.trace_train_step(with_hyperparameters=True)
    trees = jax.tree.structure(traced.args_info), jax.tree.structure(traced.out_info)
    devices = list(program.rules.mesh.devices.flat)
    compiled = serialize_executable.deserialize_and_load(executable, *trees, devices[0].client, devices)
    return TrainStep(compiled, program)


def _made_for(program: Program) -> dict[str, Any]:
    """Returns everything that a compiled step depends on, by the names that messages use."""
    config, device = program.config, program.rules.mesh.devices.flat[0]
    chip = chip_of(device.device_kind)
    libraries = ["jax", "jaxlib", "optax", *(["libtpu"] if device.platform == "tpu" else [])]
    if "tokamax" in (program.tuning.attention, program.tuning.experts, program.tuning.delta_kernel):
        libraries.append("tokamax")
    keys = {key for group in (Model, Optimization, Diloco, Speed) for key in group.model_fields}
    keys -= Data.model_fields.keys() - {*Model.model_fields, *Optimization.model_fields, *Batching.model_fields}
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return {
        "chip": chip.name if chip else device.device_kind,
        "mesh": f"{program.layout} in {program.layout.slices} slice(s)",
        "device order": _digest(str(program.rules.mesh.device_ids.tolist()).encode()),
        **{f"{library} version": metadata.version(library) for library in libraries},
        "maxtext-pretrain source": _digest(b"".join(path.read_bytes() for path in sources)),
        "code of plugins": [kind.digest for kind in plugin_keys.in_use(config) if kind.category in IN_THE_STEP],
        "the frozen models (distill_teacher_path)": [
            _digest(each.program.config.model_dump_json(include=MODEL_KEYS).encode())
            for each in program.frozen_models.values()
        ],
        SEED: config.init_weights_seed if program.spec.moe else None,
        "weights of ranks (loss_divisor, olmo_apply_ngram_filter)": weighs_ranks(config),
        "skipping steps with no target (use_sft, skip_steps_without_targets)": program.loss.skips_empty,
        "record_internal_nn_metrics": config.record_internal_nn_metrics,
        "a mixture of sources (grain_train_files, grain_train_mixture_config_path)": config.mixes_sources,
        "packed rows (dataset_type, packing)": config.packed,
        **config.model_dump(mode="json", include=keys - NOT_IN_THE_STEP),
        "max_segments_per_seq": config.max_segments_per_seq if config.attention == "cudnn_flash_te" else None,
        "schedule length (steps)": phases(config).total,
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
