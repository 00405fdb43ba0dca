"""Writes and reads the manifest, in which a checkpoint records its settings, its data and its checksums."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxtext import registry
from maxtext.checkpoint import migrations
from maxtext.checkpoint.migrations import FORMAT_VERSION
from maxtext.checkpoint.origin import FOLDER, Files, is_name
from maxtext.checkpoint.steps import MANIFEST, committed_steps, unreadable
from maxtext.configs import plugin_keys
from maxtext.configs.schema import Batching, Config, Data, Diloco, Model, Optimization, Routing, Schedule
from maxtext.errors import Damaged, InputError, note
from maxtext.storage import access
from maxtext.storage.paths import resolve_parents, user_path

CURSOR = "iter/metadata"


def describe(config: Config, data: dict[str, Any], global_batch: int, origin: Files | None = None) -> dict[str, Any]:
    """Returns the manifest that all of a run's checkpoints share. `data` is the identity of its training data."""
    return {
        "format_version": FORMAT_VERSION,
        "settings": config.model_dump(mode="json"),
        "implied_settings": {},
        "data": data,
        "global_batch": global_batch,
        "origin": {name: zlib.crc32(content) for name, content in (origin or {}).items()},
        "metrics_file": config.metrics_file and str(user_path(config.metrics_file).absolute()),
        "plugins": [kind.record for kind in plugin_keys.in_use(config)],
        # The trainer fills in the next three, and `maxtext average` or `grow` the last.
        "sources": None,
        "evaluations": {},
        "tokenizer": None,
        "mean_of": [],
    }


def sealed(manifest: dict[str, Any], arrays: dict[str, int], cursor: dict[str, Any]) -> bytes:
    """Returns one step's manifest file, with the checksums of its arrays, its cursor and the manifest itself."""
    content = manifest | {"array_checksums": arrays, "cursor_checksum": _checksum(cursor)}
    return json.dumps(content | {"checksum": _checksum(content)}).encode()


@dataclass(frozen=True)
class Checkpoint:
    """Holds what the manifest of one step's folder records."""

    path: Path
    config: Config
    data: dict[str, Any]
    global_batch: int
    cursor_checksum: int | None = None
    plugins: list[dict[str, str]] = field(default_factory=list)  # The `Kind.record` of each that the run used.
    origin_checksums: dict[str, int] = field(default_factory=dict)
    sources: list[dict[str, Any]] | None = None  # The files of each source of the data.
    metrics_file: str = ""  # As an absolute path.
    evaluations: dict[str, str] = field(default_factory=dict)  # The fingerprint of each that the run scores.
    mean_of: list[str] = field(default_factory=list)  # If `maxtext average` or `grow` wrote it: their sources.
    tokenizer: str | None = None  # The fingerprint of the one that made the ids, or "" if nothing tells.
    # How the run behaved for keys that its release lacked. They are at auto in `config`.
    implied_settings: dict[str, Any] = field(default_factory=dict)
    frozen_models: dict[str, int] = field(default_factory=dict)  # The fingerprint of each one's weights, by its name.

    @property
    def records_tokenizer(self) -> bool:
        """Returns whether the origin files were checked against the run's tokenizer, as early releases did not."""
        return self.tokenizer is not None

    @property
    def eval_global_batch_size(self) -> int | None:
        """Returns the sequences in each evaluation step. Without that key, they follow from the batch sizes."""
        config = self.config
        if config.eval_global_batch_size or config.eval_steps <= 0:
            return config.eval_global_batch_size
        micro_batch = self.global_batch // config.gradient_accumulation_steps
        if config.eval_per_device_batch_size:
            return max(int(round(micro_batch / config.sequences_per_device) * config.eval_per_device_batch_size), 1)
        return self.global_batch if config.global_batch_size else micro_batch

    @property
    def origin(self) -> Files:
        """Returns the checkpoint's copies of the tokenizer and source model files, verified."""
        files = {name: access.read(self.path / FOLDER / name) or b"" for name in self.origin_checksums}
        for name, content in files.items():
            if zlib.crc32(content) != self.origin_checksums[name] or not is_name(name):
                raise unreadable(
                    self.path, f"{self.path} is damaged: {FOLDER}/{name} is missing, cut short or changed."
                )
        return files

    def check_plugins(self, *categories: str) -> None:
        """Refuses a job that lacks the run's plug-ins for the model or these categories, and notes changed code."""
        for used in self.plugins:
            category, name = used["category"], used["name"]
            kind = registry.find(category, name, self.config.plugins)
            kind = kind if kind and kind.module else None  # A built-in kind of that name is another one.
            if not kind and category in (*registry.IN_THE_MODEL, *categories):
                raise InputError(
                    f"{self.path} needs the {category.replace('_', ' ')} {name} of the plug-in {used['source']}, which "
                    f"this job has not loaded. Name it in plugins, and choose it in {plugin_keys.KEYS[category]}."
                )
            if kind and kind.digest != used["digest"]:
                note(f"the code of {kind} has changed since {self.path} was saved")

    @property
    def cursor(self) -> dict[str, Any]:
        """Returns the saved position in the data, verified."""
        cursor = _read_json(self.path, CURSOR)
        if self.cursor_checksum not in (None, _checksum(cursor)):
            raise Damaged(f"{self.path} is damaged: {CURSOR} does not match its checksum.")
        return cursor


def newest_step(folder: Path) -> Path | None:
    return next(committed_steps(folder), None)


def find(path: Path) -> Path | None:
    """Returns the step folder meant by a path to its items, to itself, to a checkpoints folder or to a run."""
    path = resolve_parents(path)
    if path.name == "items" and access.is_folder(path):
        return path.parent
    return path if access.is_folder(path / "items") else newest_step(path / "checkpoints") or newest_step(path)


def read(path: Path, plugins: Sequence[str] = ()) -> Checkpoint:
    """Reads a step's manifest. Its config gets the reader's `plugins`, as a checkpoint must not choose what runs."""
    manifest = verified(path)
    with _malformed_as_damage(path):
        settings = {key: value for key, value in dict(manifest["settings"]).items() if key in Config.model_fields}
        return Checkpoint(
            path=path,
            config=Config.model_validate(settings | {"plugins": plugins}),
            data=dict(manifest["data"]),
            global_batch=int(manifest["global_batch"]),
            cursor_checksum=manifest["cursor_checksum"],
            plugins=manifest["plugins"],
            origin_checksums=manifest["origin"],
            sources=manifest["sources"],
            metrics_file=manifest["metrics_file"],
            evaluations=manifest["evaluations"],
            mean_of=manifest["mean_of"],
            tokenizer=manifest["tokenizer"],
            implied_settings=manifest["implied_settings"],
            frozen_models=manifest.get("frozen_models", {}),  # Only a run that has some records them.
        )


def checksums(path: Path) -> dict[str, int]:
    """Returns the checksums of a step's arrays, by name."""
    return verified(path)["array_checksums"]


def verified(path: Path) -> dict[str, Any]:
    """Returns a step's manifest, verified against its checksum and migrated to the current format."""
    if not access.is_file(path / MANIFEST):
        raise unreadable(path, f"{path} has no manifest, so it is damaged or another program wrote it.")
    manifest = _read_json(path, MANIFEST)
    version, checksum = manifest.get("format_version"), manifest.pop("checksum", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade maxtext-pretrain."
        )
    # One flipped bit turns version 3 into 1, so a checksum that is there is always verified.
    predates_checksums = version in range(1, migrations.FIRST_VERSION_WITH_CHECKSUMS) and checksum is None
    if not predates_checksums and checksum != _checksum(manifest):
        raise Damaged(f"{path} is damaged: {MANIFEST} does not match its checksum.")
    with _malformed_as_damage(path):
        return migrations.migrate(manifest)


@contextmanager
def _malformed_as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: {MANIFEST} does not hold a run's settings.") from error


def _read_json(path: Path, name: str) -> dict[str, Any]:
    content = access.read(path / name)
    try:
        return dict(json.loads(content or b""))
    except (TypeError, ValueError) as error:
        raise unreadable(path, f"{path} is damaged: {name} is missing, cut short or changed.") from error


def _checksum(content: dict[str, Any]) -> int:
    """Returns a checksum of JSON values that ignores their spacing and the order of keys."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode())


def differences(keys: Iterable[str], theirs: Any, ours: Any) -> str:
    """Names the keys in which two configs differ."""
    return ", ".join(
        f"{key}={json.dumps(getattr(theirs, key))} (here {json.dumps(getattr(ours, key))})"
        for key in keys
        if getattr(theirs, key) != getattr(ours, key)
    )


def changed_data(saved: Checkpoint, data: dict[str, Any], global_batch: int, config: Config) -> str:
    """Describes what would give other batches than the saved run's, whose cursor would then not apply."""
    same_type = saved.data.get("dataset_type") == data.get("dataset_type")
    changed = []
    for key in saved.data | data:
        comparable = same_type or (key in saved.data and key in data)
        if comparable and saved.data.get(key) != data.get(key):
            is_fingerprint = key.endswith(("_files", "_name")) or " " in key
            changed.append(key if is_fingerprint else f"{key} (was {saved.data.get(key, 1)})")
    if saved.global_batch != global_batch and config.dataset_type != "synthetic":
        changed.append(
            f"the global batch, devices x per_device_batch_size x gradient_accumulation_steps (was "
            f"{saved.global_batch}, is {global_batch})"
        )
    return "; ".join(changed)


def changed_training(saved: Checkpoint, config: Config) -> str:
    """Describes the changed settings that alter the maths from here on. A resumed run may change them."""
    filtering = [key for key in Data.model_fields if "ngram" in key or key == "loss_divisor"]
    precision = [key for key in Model.model_fields if "dtype" in key or "precision" in key or "seed" in key]
    groups = (key for group in (Optimization, Diloco, Routing, Batching) for key in group.model_fields)
    keys = [key for key in (*groups, *filtering, *precision, "quantization") if key != "plugins"]
    if config.anneal_tokens:  # An anneal announces its own schedule.
        keys = [key for key in keys if key not in Schedule.model_fields]
    return differences(keys, saved.config, config)
