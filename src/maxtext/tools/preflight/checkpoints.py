"""Checks the checkpoint from which a job would start."""

from pathlib import Path

from maxtext.checkpoint import manifest, record, suitability
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.config_json import PLAIN_CONFIG
from maxtext.convert.maxtext import layout as maxtext_layout
from maxtext.errors import Damaged
from maxtext.storage import hub
from maxtext.tools.preflight.view import VisibleFiles


def check(config: Config, view: VisibleFiles) -> Checkpoint | None:
    """Checks the checkpoint that the job would load, and returns the run's own if it has one.

    As in `train`, that comes before any that the settings name.
    """
    if config.run_name and not config.enable_checkpointing and _sees_run(config, view):
        suitability.check_name_is_free(config)
    if own := _own(config, view):
        suitability.check_branch(own, config)
        return own
    if (source := config.load_full_state_path) and view.sees("load_full_state_path", source):
        path = suitability.find("load_full_state_path", source)
        if written_by_maxtext(path):
            maxtext_layout.check_verified(config)
        else:
            _resumable(path, config)
    if (source := config.load_parameters_path) and view.sees("load_parameters_path", source):
        _check_weights(source, config)
    return None


def check_start(config: Config, view: VisibleFiles, own: Checkpoint | None) -> None:
    """Refuses a job that would surely start from random weights, if it cannot. `own` is the result of `check`."""
    might_resume = own or (config.run_name and config.enable_checkpointing and not _sees_run(config, view))
    if not might_resume and not any(getattr(config, key) for key in record.LOAD_KEYS):
        suitability.check_random_start(config)


def visible(config: Config, view: VisibleFiles) -> record.StartingPoint:
    """Returns the job's starting point, without asking for what this machine does not see."""
    return record.starting_point(as_seen(config, view))


def as_seen(config: Config, view: VisibleFiles) -> Config:
    """Returns the config without the checkpoints that this machine does not see."""
    own = _sees_checkpoints(config, view)
    unseen = {key: "" for key in record.LOAD_KEYS if (source := getattr(config, key)) and not view.sees("", source)}
    return config.updated(unseen | {"enable_checkpointing": own})


def _sees_run(config: Config, view: VisibleFiles) -> bool:
    return view.sees("", config.base_output_directory or str(config.run_directory))


def _sees_checkpoints(config: Config, view: VisibleFiles) -> bool:
    """Returns whether the run keeps checkpoints in a folder that this machine sees."""
    return bool(config.run_name) and config.enable_checkpointing and _sees_run(config, view)


def _own(config: Config, view: VisibleFiles) -> Checkpoint | None:
    """Returns the run's newest checkpoint that can be read, if this machine sees one."""
    if not _sees_checkpoints(config, view):
        return None
    damaged = []
    for path in manifest.committed_steps(config.checkpoint_dir):
        if written_by_maxtext(path):
            break
        try:
            return _resumable(path, config)
        except Damaged as error:  # An earlier step can serve.
            damaged.append(error)
    if damaged:
        raise Damaged(f"{damaged[0]} No earlier step can be read. Restore it, or use another run_name.")
    return None


def _resumable(path: Path, config: Config) -> Checkpoint:
    """Opens a checkpoint, and refuses it if the config cannot resume from it."""
    saved = suitability.for_resume(path, config)
    if path.name.isdecimal():
        suitability.check_skipped(saved, config, int(path.name) + 1)
    return saved


def _check_weights(source: str, config: Config) -> None:
    """Refuses a load_parameters_path whose weights do not suit the config's model."""
    if config.load_optimizer_state:
        suitability.for_optimizer_state(config)
    elif record.is_hugging_face(source):
        suitability.hugging_face_config(source, config)
    elif described := hub.locate(source, PLAIN_CONFIG):
        suitability.plain_config(source, described, config)
    elif written_by_maxtext(path := suitability.find("load_parameters_path", source)):
        maxtext_layout.check_verified(config)
    else:
        suitability.for_weights(path, config)
