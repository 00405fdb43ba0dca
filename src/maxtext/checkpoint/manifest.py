"""What a checkpoint says about itself, and whether a run may continue from it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxtext.configs import hub
from maxtext.configs.buckets import is_remote
from maxtext.configs.schema import Batching, Config, Data, Diloco, Model, Optimization, Routing
from maxtext.errors import Damaged, InputError, accessing, brief, passing

FORMAT_VERSION = 1


def describe(config: Config, data: dict[str, Any], global_batch: int) -> dict[str, Any]:
    """The manifest of a run's checkpoints. `data` is the identity of its training stream."""
    settings = config.model_dump(mode="json")
    return {"format_version": FORMAT_VERSION, "settings": settings, "data": data, "global_batch": global_batch}


@dataclass(frozen=True)
class Checkpoint:
    """One step's folder."""

    path: Path
    config: Config
    data: dict[str, Any]
    global_batch: int

    @property
    def cursor(self) -> dict[str, int]:
        return _json(self.path / "iter" / "metadata")


def whole_steps(folder: Path) -> Iterator[Path]:
    """The newest first. Orbax gives a whole step's folder its plain number, or in a bucket a last file."""
    with accessing(folder):
        steps = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.is_dir() else []
        for path in sorted(steps, key=lambda path: -int(path.name)):
            if (path / "commit_success.txt").exists() if is_remote(path) else path.is_dir():
                yield path


def newest_step(folder: Path) -> Path | None:
    return next(whole_steps(folder), None)


def find(path: Path) -> Path | None:
    """The step folder meant by a path to its items, to itself, to a checkpoints folder or to a run."""
    if path.name == "items" and path.is_dir():
        return path.parent
    return path if (path / "items").is_dir() else newest_step(path / "checkpoints") or newest_step(path)


def read(path: Path) -> Checkpoint:
    file = path / "manifest" / "metadata"
    if not file.is_file():
        raise Damaged(f"{path} has no manifest, so it is damaged or another program wrote it.")
    manifest = _json(file)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {manifest.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade maxtext-pretrain."
        )
    try:
        config = Config(
            **{key: value for key, value in dict(manifest["settings"]).items() if key in Config.model_fields}
        )
        return Checkpoint(path, config, dict(manifest["data"]), int(manifest["global_batch"]))
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{file} is damaged ({brief(error)}).") from error


def _json(file: Path) -> dict[str, Any]:
    try:
        return hub.read_json(file)
    except InputError as error:
        if passing(error):
            raise
        raise Damaged(f"{file.parent.parent} is damaged: {error}") from error


def differences(keys: Iterable[str], theirs: Any, ours: Any) -> str:
    """Names the keys in which two configs differ."""
    return ", ".join(
        f"{key}={json.dumps(getattr(theirs, key))} (here {json.dumps(getattr(ours, key))})"
        for key in keys
        if getattr(theirs, key) != getattr(ours, key)
    )


def changed_data(saved: Checkpoint, data: dict[str, Any], global_batch: int, config: Config) -> str:
    """What would give other batches than the saved run's. Its cursor means nothing in another stream."""
    same_type = saved.data.get("dataset_type") == data.get("dataset_type")
    changed = [
        key if key.endswith(("_files", "_name")) or " " in key else f"{key} (was {saved.data.get(key, 1)})"
        for key in saved.data | data
        if (same_type or key in saved.data.keys() & data) and saved.data.get(key) != data.get(key)
    ]
    if saved.global_batch != global_batch and config.dataset_type != "synthetic":
        changed.append(
            f"the global batch, devices x per_device_batch_size x gradient_accumulation_steps (was "
            f"{saved.global_batch}, is {global_batch})"
        )
    return "; ".join(changed)


def changed_training(saved: Checkpoint, config: Config) -> str:
    """The settings that change the maths from here on, which a resumed run is free to do."""
    filtering = [key for key in Data.model_fields if "ngram" in key or key == "loss_divisor"]
    precision = [key for key in Model.model_fields if "dtype" in key or "precision" in key or "seed" in key]
    groups = (key for group in (Optimization, Diloco, Routing, Batching) for key in group.model_fields)
    return differences([*groups, *filtering, *precision, "quantization"], saved.config, config)
