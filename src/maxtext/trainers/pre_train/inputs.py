"""Fingerprints of what a run reads besides its settings. A run records them, and `sweep` compares them.

This needs no JAX.
"""

from contextlib import suppress
from typing import Any

from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs import plugin_keys
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.data.mixing.data_source import DataSources
from maxtext.errors import InputError
from maxtext.evaluation import fingerprints
from maxtext.evaluation.fingerprints import digest
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.metrics import records
from maxtext.storage import access, buckets, hub
from maxtext.storage.paths import user_path

Inputs = dict[str, str]  # Fingerprints, by the names that messages use.
KEY = "inputs"  # The run's status file stores them under this key.
TRAINING, MIXTURE, WEIGHTS, PLUGINS = "training data", "mixture weights", "starting weights", "plug-in code"
TOKENIZER, TEMPLATE = "tokenizer", "chat template"
HELD_OUT = fingerprints.HELD_OUT


def of_start(config: Config, resumed: bool) -> Inputs:
    """Returns the fingerprints of the weights and the plug-ins with which a run begins, or began if it `resumed`."""
    found = of_plugins(config)
    with suppress(InputError):  # Loading the weights, or writing the status, says more about what is wrong.
        if not resumed:
            return found | of_weights(config)
        found = records.read_status(config.run_directory).get(KEY, found)
    return {name: found[name] for name in (WEIGHTS, PLUGINS) if name in found}


def of_data(config: Config, sources: DataSources | None, evaluations: Inputs) -> Inputs:
    """Returns the fingerprints of the training data together with those of the `evaluations`."""
    return of_training(config, sources) | of_evaluations(evaluations)


def of_checkpoint(saved: Checkpoint) -> Inputs:
    """Returns the fingerprints that a checkpoint holds, for a run whose status has none."""
    found = {TRAINING: digest([source["key"] for source in saved.sources])} if saved.sources else {}
    for name in (TOKENIZER, TEMPLATE):
        for key, value in saved.data.items():
            if key.startswith(f"the {name}"):
                found[name] = str(value)
    return found | of_evaluations(saved.evaluations) | _of_code(saved.plugins)


def of_training(config: Config, sources: DataSources | None) -> Inputs:
    """Returns the fingerprints of the training data, its mixture weights, the tokenizer and the chat template."""
    if not sources:
        return {}
    found = {TRAINING: digest([source.fingerprint for source in sources])}
    if config.grain_train_mixture_config_path:
        found[MIXTURE] = digest([(source.weights, sorted(source.entry.own.items())) for source in sources])
    used = {TOKENIZER: sources.tokenizer, TEMPLATE: sources.template}
    return found | {name: str(part.fingerprint) for name, part in used.items() if part}


def of_evaluations(evaluations: Inputs) -> Inputs:
    """Returns the evaluator's fingerprints under the names that messages use."""
    return {name if name == HELD_OUT else f"data for {name}": value for name, value in evaluations.items()}


def evaluated(held_out: Loader | None, sets: PerplexitySets | None) -> Inputs:
    """Returns the fingerprints of the held-out data and of each perplexity set, as checkpoints store them."""
    found = {HELD_OUT: fingerprints.of_held_out(held_out)} if held_out else {}
    if sets:
        found |= {fingerprints.PERPLEXITY_SET + name: fingerprints.of_perplexity_set(sets, name) for name in sets.sets}
    return found


def of_plugins(config: Config) -> Inputs:
    """Returns the fingerprint of the plug-in code in use, apart from metric writers."""
    return _of_code([kind.record for kind in plugin_keys.in_use(config)])


def of_weights(config: Config) -> Inputs:
    """Returns the fingerprint of what the settings say to load, whatever checkpoints the run has of its own."""
    start = record.first_starting_point(config)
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


def _of_code(kinds: list[dict[str, str]]) -> Inputs:
    code = [(kind["name"], kind["digest"]) for kind in kinds if kind["category"] != "metric_writer"]
    return {PLUGINS: digest(code)} if code else {}
