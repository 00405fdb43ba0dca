"""Fingerprints of what a run reads besides its settings. A run records them, and `sweep` compares them. No JAX."""

import hashlib
from contextlib import suppress
from typing import Any

from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs import plugin_keys
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.data.mixing.data_source import DataSources
from maxtext.errors import InputError
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.metrics import records
from maxtext.storage import access, buckets, hub

Inputs = dict[str, str]  # By the names that messages use.
KEY = "inputs"  # In the run's status.
TRAINING, MIXTURE, WEIGHTS, PLUGINS = "training data", "mixture weights", "starting weights", "plug-in code"
TOKENIZER, TEMPLATE = "tokenizer", "chat template"
HELD_OUT, OLMO = "held-out data", "the perplexity set "  # No name in eval_sets has a space.
LOADED = ("load_full_state_path", "load_parameters_path")


def of_start(config: Config, resumed: bool) -> Inputs:
    """Returns the fingerprints of the weights and the plug-ins with which a run begins, or began if it `resumed`."""
    found = of_plugins(config)
    with suppress(InputError):  # Loading the weights, or writing the status, says more about what is wrong.
        if not resumed:
            return found | of_weights(config)
        found = records.last_start(config.run_directory).get(KEY, found)
    return {name: found[name] for name in (WEIGHTS, PLUGINS) if name in found}


def of_data(config: Config, supplies: DataSources | None, evaluations: Inputs) -> Inputs:
    return of_training(config, supplies) | of_evaluations(evaluations)


def of_checkpoint(saved: Checkpoint) -> Inputs:
    """Returns what a checkpoint tells, for a run whose status has no fingerprints."""
    found = {TRAINING: digest([source["key"] for source in saved.sources])} if saved.sources else {}
    found |= {
        x: str(saved.data[key]) for x in (TOKENIZER, TEMPLATE) for key in saved.data if key.startswith(f"the {x}")
    }
    return found | of_evaluations(saved.evaluations) | _of_code(saved.plugins)


def of_training(config: Config, supplies: DataSources | None) -> Inputs:
    if not supplies:
        return {}
    found = {TRAINING: digest([supply.fingerprint for supply in supplies])}
    if config.grain_train_mixture_config_path:
        found[MIXTURE] = digest([(supply.weights, sorted(supply.entry.own.items())) for supply in supplies])
    used = {TOKENIZER: supplies.tokenizer, TEMPLATE: supplies.template}
    return found | {name: str(part.fingerprint) for name, part in used.items() if part}


def of_evaluations(fingerprints: Inputs) -> Inputs:
    return {name if name == HELD_OUT else f"data for {name}": value for name, value in fingerprints.items()}


def evaluated(held_out: Loader | None, sets: PerplexitySets | None) -> Inputs:
    """Returns the fingerprints of the held-out data and of each perplexity set, as checkpoints store them."""
    found: dict[str, Any] = {OLMO + name: checksums for name, checksums in sets.checksums.items()} if sets else {}
    if held_out:
        found = {HELD_OUT: (held_out.identity, held_out.limit and (held_out.limit, held_out.size))} | found
    return {name: digest(value) for name, value in found.items()}


def of_plugins(config: Config) -> Inputs:
    return _of_code([kind.record for kind in plugin_keys.in_use(config)])


def of_weights(config: Config) -> Inputs:
    """Returns the fingerprint of what the settings say to load, whatever checkpoints the run has of its own."""
    start = loaded(config)
    if start.kind == "random":
        return {}
    if start.source.startswith(hub.PREFIX):
        file = hub.locate(start.source, "config.json")
        return {WEIGHTS: f"revision {file.parent.name}" if file else start.source}
    folder = start.path or user_path(start.source)
    if not access.is_folder(folder):
        raise InputError(f"{start.kind}={start.source} holds no checkpoint. Give a run or one of its steps.")
    contents: Any = start.saved and sorted(manifest.checksums(folder).items())
    if not contents:  # Other programs' weights have no checksums, so any write to a file counts as a change.
        files = filter(access.is_file, [*access.children(folder), *access.children(folder / "items")])
        stamps = sorted((path.name, *buckets.stamp(path)) for path in files)
        contents = [(name, size, write if access.is_remote(folder) else write[0]) for name, size, write in stamps]
    step = f"step {folder.name}, " if start.path and folder.name.isdecimal() else ""
    return {WEIGHTS: step + digest([start.kind, contents])}


def loaded(config: Config) -> record.StartingPoint:
    """Returns where a new run with these settings starts."""
    return record.starting_point(config.updated({"enable_checkpointing": False}))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _of_code(kinds: list[dict[str, str]]) -> Inputs:
    code = [(kind["name"], kind["digest"]) for kind in kinds if kind["category"] != "metric_writer"]
    return {PLUGINS: digest(code)} if code else {}
