"""Finds the settings of a model that an objective runs beside the trained one, such as a teacher.

Nothing here reads an array or loads JAX.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from maxtext import registry
from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.record import StartingPoint
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.configs import files, pyconfig, values
from maxtext.configs.files import Setting
from maxtext.configs.schema import Architecture, Config, Model, Optimization
from maxtext.convert.huggingface.config_json import MODEL_KEYS, PLAIN_CONFIG
from maxtext.errors import InputError, accessing, suggestion
from maxtext.specs.conversion import architecture
from maxtext.specs.kernels import Tuning
from maxtext.specs.layout import Layout
from maxtext.specs.model import model_spec
from maxtext.specs.objective import objective_of
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

TEACHER_KEY = "distill_teacher_path"
MOST_PADDING = 1024  # The ids by which two paddings of one vocabulary can differ.
ARITHMETIC = ("dtype", "logits_dot_in_fp32", "matmul_precision", "plugins")  # The job's keys among those of a model.
# A frozen model has no gradient and no optimizer, so it needs none of these.
UNTRAINED = {
    "opt_type": "sgd",
    "mtp_num_layers": 0,
    "lora_rank": 0,  # Any adapters are merged as it loads.
    "indexer_loss_scaling_factor": 0,
    "remat_policy": "none",
    "num_vocab_tiling": 1,  # The loss is the trained model's, so this one has no kernel for it to check.
    "quantization": "",
    "use_te_comm_gemm_overlap": False,
    "te_comm_gemm_overlap": "disabled",
    "shard_optimizer_over_data": False,
    "optimizer_memory_host_offload": False,
    "enable_streaming_diloco": False,
    "cpu_cores": 1,
}


@dataclass(frozen=True)
class FrozenSource:
    """Where a frozen model's weights are, and the settings with which the job runs them."""

    name: str
    path: str
    key: str  # What messages call the path.
    config: Config  # The job's, with this model's architecture.

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    def beside(self, job: Config, layout: Layout, tuning: Tuning) -> Config:
        """Returns the settings with which this model takes the micro-batches of the job's own."""
        spec, stages = model_spec(self.config), layout.size("stage")
        if layout.size("expert") > 1 and not spec.moe and job.num_experts <= 1:
            raise InputError(f"{layout.named('expert')} needs experts in one of the models. Use fsdp.")
        settings: dict[str, Any] = {"rows_per_pass": tuning.rows_per_pass}
        if tuning.pipeline:  # Layers that the stages do not share evenly run before the pipeline.
            settings |= {
                "pipeline_parallel_layers": spec.repeating_layers // stages * stages or None,
                "num_pipeline_microbatches": tuning.pipeline.microbatches,
                "num_pipeline_repeats": 1,
                "num_layers_per_pipeline_stage": None,
            }
        return self.config.updated(settings)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Says that a refusal is about this model, as its message names keys that the trained model has too."""
        try:
            yield
        except InputError as error:
            raise InputError(f"For the model of {self}: {error}") from error


def frozen_sources(config: Config) -> list[FrozenSource]:
    """Returns the frozen models of the job's objective."""
    with registry.plugin_errors():
        paths = objective_of(config).frozen_models()
    return [_source(config, name, str(path)) for name, path in paths.items()]


def pinned_teacher(config: Config, start: StartingPoint | None = None) -> dict[str, str]:
    """Returns the setting that names one step, if the teacher is named by its run.

    That is the step which taught the checkpoint that the job continues, if it is still there, and else the newest.
    """
    path = config.distill_teacher_path
    with accessing(TEACHER_KEY):
        step = record.step_of(path) if path else None
    if not step or not (chosen := record.pinned_path(path, step)):
        return {}
    if start and start.continued and (before := start.continued.config.distill_teacher_path):
        taught = user_path(before.rstrip("/").removesuffix("/items")).absolute()
        same_run = start.kind == "own" or taught.parent == step.parent
        if same_run and taught.name.isdecimal() and access.is_folder(step.parent / taught.name):
            chosen = chosen.removesuffix(step.name) + taught.name
    return {TEACHER_KEY: chosen}


def check_model_name(config: Config, source: FrozenSource) -> None:
    """Refuses a model_name in teacher_overrides if the teacher's files describe another model, as with a new RoPE."""
    if not (config.distill_teacher_path and "model_name" in config.teacher_overrides):
        return
    if (recorded := _recorded(config, source.key, source.path)) is config:
        return
    theirs = _overridden(recorded, _overrides(config))
    if architecture(model_spec(theirs)) != architecture(model_spec(source.config)):
        raise InputError(
            f"{source} is not the model that teacher_overrides names, as it has "
            f"{manifest.differences(Architecture.model_fields, theirs, source.config)}. Remove model_name there, or "
            "add those keys."
        )


def _source(config: Config, name: str, path: str) -> FrozenSource:
    is_teacher = bool(config.distill_teacher_path)
    key = TEACHER_KEY if is_teacher else f"the frozen model {name}"
    overrides = _overrides(config) if is_teacher else {}
    if "model_name" in overrides:
        given = {"plugins": Setting(config.plugins, "this job's"), "override_model_config": Setting(True, "implied")}
        theirs, _ = pyconfig.resolve(overrides | given)
    else:
        theirs = _overridden(_recorded(config, key, path), overrides)

    changes = dict(Optimization.model_validate({})) | {each: getattr(theirs, each) for each in Model.model_fields}
    changes |= {each: getattr(config, each) for each in (*ARITHMETIC, TEACHER_KEY)} | UNTRAINED
    changes |= {"weight_dtype": config.dtype, "override_model_config": bool(overrides)}
    source = FrozenSource(name, path, key, config.updated(changes))
    if problems := list(source.config.of_all_parts("problems")) if overrides else []:
        raise InputError(f"teacher_overrides: {' '.join(problems)}")
    if abs(theirs.vocab_size - config.vocab_size) > MOST_PADDING:
        raise InputError(
            f"{source} has {theirs.vocab_size} ids, and this model has vocab_size={config.vocab_size}. They need one "
            "vocabulary: use its tokenizer and vocab_size, or another model."
        )
    return source


def _overrides(config: Config) -> files.Settings:
    known = {*MODEL_KEYS, "model_name"}
    for key in config.teacher_overrides.keys() - known:
        hint = f" Give its weights as {TEACHER_KEY}." if key == "load_parameters_path" else suggestion(key, known)
        raise InputError(f"teacher_overrides takes model_name and the keys of a model, and not {key}.{hint}")
    return {key: Setting(value, "in teacher_overrides") for key, value in config.teacher_overrides.items()}


def _overridden(config: Config, overrides: files.Settings) -> Config:
    return config.updated({key: values.typed(key, setting) for key, setting in overrides.items()})


def _recorded(config: Config, key: str, path: str) -> Config:
    """Returns the settings that come with the weights at a path. MaxText's have none, and get the job's."""
    if record.is_hugging_face(path):
        return record.hugging_face_settings(key, path)
    if described := hub.locate(path, PLAIN_CONFIG):
        return record.plain_settings(described, config.plugins)
    with accessing(key):
        step = record.step_of(path)
    if not step:
        raise InputError(
            f"{key}={path} holds no checkpoint. Give a run, RUN/checkpoints/STEP, a folder with a config.json, or "
            "hf://org/name."
        )
    if key != TEACHER_KEY and record.pinned_path(path, step):
        raise InputError(
            f"{key.capitalize()} must be one step, so that a resumed run gets the same weights. Give {step}."
        )
    if written_by_maxtext(step):
        return config
    saved = manifest.read(step, config.plugins)
    saved.check_plugins()
    return saved.config
