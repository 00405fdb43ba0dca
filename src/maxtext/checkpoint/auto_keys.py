"""Resolves the data keys that a job leaves at auto, so that a run keeps the values with which it began."""

from typing import Any

from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs.schema import Config
from maxtext.specs.layout import EVAL_GLOBAL_BATCH

FOR_A_NEW_RUN = {"train_on_eval_files": False, "skip_steps_without_targets": True, "read_repeated_files": False}


def resolve(config: Config, saved: Checkpoint | None) -> dict[str, Any]:
    """Returns values for the keys at auto, given the checkpoint that the job continues from, if any.

    A branch is a new run, so it takes from its parent only the keys on which the position in the data depends.
    """
    own = saved if saved and saved.path.parent == config.checkpoint_dir else None
    resolved: dict[str, Any] = {
        "train_on_eval_files": _as_begun("train_on_eval_files", own),
        "skip_steps_without_targets": _as_begun("skip_steps_without_targets", own),
        "read_repeated_files": _as_begun("read_repeated_files", saved),
    }
    if config.eval_steps > 0:
        default = None if config.eval_per_device_batch_size else EVAL_GLOBAL_BATCH
        resolved["eval_global_batch_size"] = (own and own.eval_global_batch_size) or default
    if saved and "packing" in saved.data:
        # The loader chooses these two, and its identity leaves out a single stream and a fixed window.
        resolved["document_streams"] = saved.data.get("document_streams", 1)
        fitted = any(key.startswith("packing_window") for key in saved.data)
        resolved["packing_window"] = "fitted" if fitted else "fixed"
    return {key: value for key, value in resolved.items() if getattr(config, key) in (None, "auto")}


def _as_begun(key: str, saved: Checkpoint | None) -> bool:
    stored = saved.implied_settings.get(key, getattr(saved.config, key)) if saved else None
    return FOR_A_NEW_RUN[key] if stored is None else stored
