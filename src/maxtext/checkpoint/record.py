"""Tells every command where a run starts, and what it was trained with.

Nothing here reads an array or loads JAX.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final, Literal

from maxtext.checkpoint import manifest, migrations, origin
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs import files, pyconfig
from maxtext.configs.files import Setting
from maxtext.configs.huggingface import check_not_adapters, check_quantization
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.config_json import PLAIN_CONFIG
from maxtext.errors import Damaged, accessing
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

LOAD_KEYS: Final = ("load_full_state_path", "load_parameters_path")  # A job can set only one.


@dataclass(frozen=True)
class Record:
    """Gives the tokenizer, chat template and settings that one of our checkpoints was trained with."""

    saved: Checkpoint

    @property
    def tokenizer(self) -> str:
        """Returns the fingerprint of the tokenizer that made the training ids, if the manifest has it."""
        return self.saved.tokenizer or self.saved.data.get("the tokenizer", "")

    @cached_property
    def files(self) -> origin.Files:
        """Returns the checkpoint's copies of the run's tokenizer and chat template, and of its source's config."""
        if self.saved.records_tokenizer:
            return self.saved.origin
        return migrations.trusted_origin_files(self.saved.origin, self.saved.config, bool(self.tokenizer))

    @cached_property
    def config(self) -> Config:
        """Returns the run's settings, with the checkpoint's copies in place of files that may have changed."""
        config, folder = self.saved.config, self.saved.path / origin.FOLDER
        for kind, name in origin.TOKENIZERS.items():
            if name in self.files:
                path = folder if kind == "huggingface" else folder / name
                config = config.updated({"tokenizer_type": kind, "tokenizer_path": str(path)})
        own_template = config.chat_template or config.chat_template_path
        if own_template and self.saved.records_tokenizer and origin.TEMPLATE in self.files:
            name = origin.OWN_TEMPLATES if origin.OWN_TEMPLATES in self.files else origin.TEMPLATE
            template = {"chat_template": "", "chat_template_path": str(folder / name)}
            config = config.updated(template)
        return config


@dataclass(frozen=True)
class StartingPoint:
    """Describes where a job takes its weights from."""

    kind: Literal["own", "load_full_state_path", "load_parameters_path", "random"]
    source: str = ""  # As the settings name it. That can be a run, whose newest step changes.
    path: Path | None = None  # The step's folder. A Hugging Face model has none, nor has a path with nothing at it.
    saved: Checkpoint | None = None  # The step's manifest, unless MaxText wrote the step or it is damaged.

    @property
    def continued(self) -> Checkpoint | None:
        """Returns our checkpoint whose step count and data position the job continues from, if there is one."""
        return self.saved if self.kind in ("own", "load_full_state_path") else None

    @property
    def pinned(self) -> dict[str, str]:
        """Returns the setting that names this exact step if the job names a run, whose newest step can change."""
        path = pinned_path(self.source, self.path) if self.path and self.kind != "own" else ""
        return {self.kind: path} if path else {}


def starting_point(config: Config) -> StartingPoint:
    """Returns the run's own newest readable checkpoint, else what the settings say to load, else random weights.

    Whether it exists and suits the job is left to `suitability`.
    """
    can_resume = config.run_name and config.enable_checkpointing
    steps = [*manifest.committed_steps(config.checkpoint_dir)] if can_resume else []
    for path in steps:
        if saved := _readable(path, config):
            return StartingPoint("own", str(config.checkpoint_dir), path, saved)
    if steps:
        return StartingPoint("own", str(config.checkpoint_dir), steps[0])
    return first_starting_point(config)


def first_starting_point(config: Config) -> StartingPoint:
    """Returns where a new run with these settings starts, whatever checkpoints the run has of its own."""
    for key in LOAD_KEYS:
        if source := getattr(config, key):
            with accessing(key):
                step = step_of(source)
            return StartingPoint(key, source, step, _readable(step, config) if step else None)
    return StartingPoint("random")


def pinned_path(source: str, step: Path) -> str:
    """Returns `source` extended to the `step` that was found below it, or an empty string if it names that step."""
    named = user_path(source).absolute()
    if step == named or not step.is_relative_to(named):
        return ""
    return f"{source.rstrip('/')}/{str(step).removeprefix(str(named)).strip('/')}"


def step_of(source: str) -> Path | None:
    """Returns the folder of the step that a path to a run, a step or its items means."""
    if source.startswith(hub.PREFIX):
        return None
    if not (step := manifest.find(user_path(source).absolute())):
        check_not_adapters(source)
    return step


def of_weights(source: str) -> Record | None:
    """Returns the record of the weights at a path, or None if they are no checkpoint of ours."""
    path = step_of(source)
    return Record(manifest.read(path)) if path and access.exists(path / "manifest") else None


def is_hugging_face(source: str) -> bool:
    return bool(source) and (source.startswith(hub.PREFIX) or bool(hub.locate(source, origin.CONFIG)))


def is_export(source: str) -> bool:
    """Returns whether a path holds a Hugging Face model or a plain export, which have only weights."""
    return is_hugging_face(source) or bool(hub.locate(source, PLAIN_CONFIG))


def hugging_face_settings(key: str, source: str) -> Config:
    """Returns the settings of the Hugging Face model that `key` names, and refuses weights that cannot be read."""
    folder = hub.absolute(source)
    config, _ = pyconfig.resolve({"model_name": Setting(folder, f"from {key}")})
    check_quantization(folder)
    return config


def plain_settings(described: Path, plugins: Sequence[str]) -> Config:
    """Returns the settings in a plain export's file, with the job's `plugins`, as weights must not choose what runs."""
    return pyconfig.resolve(files.load(described) | {"plugins": Setting(plugins, "this job's")})[0]


def _readable(path: Path, config: Config) -> Checkpoint | None:
    with suppress(Damaged):  # Loading it reports that.
        return manifest.read(path, config.plugins)
    return None
