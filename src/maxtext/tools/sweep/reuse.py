"""Checks that a folder holds the run that a sweep would train now: the same settings, data, weights and code."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from maxtext.checkpoint import auto_keys, frozen, manifest, migrations, record
from maxtext.configs.budget import derived_keys
from maxtext.configs.files import Setting
from maxtext.configs.schema import Config, Data, Diloco, Model, Optimization, Schedule
from maxtext.data.loader import Loader
from maxtext.data.mixing.data_source import DataSources
from maxtext.errors import InputError, note
from maxtext.evaluation import named
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.metrics import records
from maxtext.tools.sweep.grid import Point
from maxtext.trainers.pre_train import inputs
from maxtext.trainers.pre_train.inputs import Inputs

RESULT_KEYS = {key for group in (Model, Optimization, Data, Diloco) for key in group.model_fields}
RESULT_KEYS |= {
    "gradient_reduce_dtype",
    "load_optimizer_state",
    *(key for key in Config.model_fields if "quant" in key),
}
RESULT_KEYS -= {"plugins", "model_name"}  # launch rewrites these. What they name is compared.
RESULT_KEYS -= {"num_epoch", "max_bad_records", "grain_worker_count", "data_cache_dir"}  # These change no result.
CHOSEN_BY_THE_RUN = ("document_streams", "packing_window", "read_repeated_files")  # At auto.


def pinned(point: Point) -> Point:
    """Returns the point with the step that its path means now, as a parent run can move on while the sweep trains."""
    steps = record.first_starting_point(point.config).pinned | frozen.pinned_teacher(point.config)
    given = point.given | {key: Setting(step, "from sweep") for key, step in steps.items()}
    return point._replace(given=given, config=point.config.updated(steps))


def check_settings(config: Config, saved: Config) -> None:
    """Refuses a folder that was trained with other settings."""
    resolved = auto_keys.resolve(config, None)
    if config.load_full_state_path:  # A branch keeps some defaults of its parent's.
        resolved |= migrations.preserved_settings(config, saved)
    unknown = {key for key in resolved if getattr(saved, key) is None}
    unknown |= {key for key in CHOSEN_BY_THE_RUN if getattr(config, key) in (None, "auto")}
    keys = sorted(RESULT_KEYS - _derived(config) - unknown)
    if changed := manifest.differences(keys, saved, config.updated(resolved)):
        raise InputError(
            f"{config.run_directory} was trained with {changed}. Use those values, or give the sweep another run_name."
        )


def recorded(config: Config) -> Inputs:
    """Returns the fingerprints that a run has recorded."""
    if (found := records.read_status(config.run_directory).get(inputs.KEY)) is not None:
        return dict(found)
    saved = _own_checkpoint(config)
    return inputs.of_checkpoint(saved) if saved else {}


class CurrentInputs:
    """Fingerprints the data, weights and plug-ins as they are now.

    Each is opened once for all runs that read it alike.
    """

    def __init__(self, on_cluster: bool) -> None:
        """With `on_cluster`, the runs train elsewhere, so this machine may lack their files."""
        self.on_cluster, self.opened = on_cluster, dict[str, Inputs | None]()

    def check(self, config: Config, done: bool) -> None:
        """Refuses a run that read something else. One that is not `done` checks its own data when it resumes."""
        if not done and not _own_checkpoint(config):
            return
        theirs = recorded(config)
        weights = self._cached(config, record.LOAD_KEYS, inputs.of_weights, can_be_gone=True)
        parts = [weights, inputs.of_plugins(config)]
        if done:
            config = _as_scored(config)
            parts += [
                self._cached(config, Data.model_fields, read, self.on_cluster)
                for read in (_training_fingerprints, _evaluation_fingerprints)
            ]
        ours = {name: value for part in parts for name, value in (part or {}).items()}
        # A run that had plug-ins or loaded weights also differs from one that has none now.
        recorded_only = {inputs.PLUGINS} if weights is None else {inputs.PLUGINS, inputs.WEIGHTS}
        for name in sorted(ours.keys() | (theirs.keys() & recorded_only)):
            if theirs.get(name) != ours.get(name):
                raise InputError(_difference(config.run_directory, name, theirs.get(name), ours.get(name)))

    def _cached(
        self, config: Config, keys: Collection[str], read: Callable[[Config], Inputs], can_be_gone: bool
    ) -> Inputs | None:
        """Returns the fingerprints from `read`, cached by the values of `keys`, or None if the files are gone."""
        key = read.__name__ + config.model_dump_json(include=set(keys))
        if key not in self.opened:
            try:
                self.opened[key] = read(config)
            except InputError as error:
                if not can_be_gone:
                    raise
                note(f"the runs are compared only with each other in what cannot be read here. {error}")
                self.opened[key] = None
        return self.opened[key]


def check_alike(configs: Collection[Config]) -> None:
    """Refuses finished runs that named the same files and found other contents in them."""
    first: dict[tuple[str, str], tuple[Config, str]] = {}
    for config in configs:
        for name, value in recorded(config).items():
            keys = {*record.LOAD_KEYS} if name == inputs.WEIGHTS else {*Data.model_fields}
            if name != inputs.HELD_OUT:
                keys -= {"data_shuffle_seed", "per_device_batch_size"}
            other, theirs = first.setdefault((name, config.model_dump_json(include=keys)), (config, value))
            if theirs != value and name != inputs.PLUGINS:
                raise InputError(
                    f"{other.run_directory} and {config.run_directory} differ in their {name} ({theirs} and {value}), "
                    "so they are not ranked. Remove the outdated run, or give the sweep another run_name."
                )


def _difference(run: Path, name: str, theirs: str | None, ours: str | None) -> str:
    """Returns the message for an input whose fingerprint is not the one that the run recorded."""
    if theirs is None:
        return f"{run} has no record of such {name}, so it cannot be reused. Give the sweep another run_name."
    if name == inputs.WEIGHTS:
        return (
            f"{run} began from other weights ({theirs}) than the settings now name ({ours or 'random ones'}). Name "
            f"that step, as in PARENT/checkpoints/STEP, with run_name={run.parent.name}. Or use another run_name."
        )
    return f"The {name} of {run} has changed since it was trained. Restore that, or give the sweep another run_name."


def _own_checkpoint(config: Config) -> manifest.Checkpoint | None:
    """Returns the run's own newest checkpoint, if it has one."""
    start = record.starting_point(config.updated(dict.fromkeys(record.LOAD_KEYS, "")))
    return start.saved


def _as_scored(config: Config) -> Config:
    """Returns the settings with which a finished run's data is opened again, on the devices that the run had."""
    update: dict[str, Any] = auto_keys.resolve(config, None)
    update["read_repeated_files"] = records.settings_of(config.run_directory).get("read_repeated_files", False)
    if config.eval_steps > 0 and config.eval_per_device_batch_size and not config.eval_global_batch_size:
        devices = records.read_status(config.run_directory).get("devices", 1)
        update["eval_global_batch_size"] = max(int(devices * config.eval_per_device_batch_size), 1)
    return config.updated(update | {"per_device_batch_size": 1, "global_batch_size": None})


def _training_fingerprints(config: Config) -> Inputs:
    """Returns the fingerprints of the training data."""
    return inputs.of_training(config, None if config.dataset_type == "synthetic" else DataSources(config, "train", 1))


def _evaluation_fingerprints(config: Config) -> Inputs:
    """Returns the fingerprints of the held-out data, the sets and the tasks."""
    held_out = Loader(config, "eval", config.eval_global_batch_size or 1) if config.scores_held_out else None
    found = inputs.evaluated(held_out, PerplexitySets(config, 1) if config.olmo_ppl_eval_interval > 0 else None)
    tasks = named.fingerprints(named.open_sets_and_tasks(config)) if config.has_named_evals else {}
    return inputs.of_evaluations(found | tasks)


def _derived(config: Config) -> set[str]:
    """Returns the keys whose values a run works out from others."""
    keys = derived_keys(config)
    if not config.per_device_batch_size:
        keys.add("per_device_batch_size")
    if config.anneal_tokens:  # Its schedule comes from the checkpoint.
        keys |= {key for key in Schedule.model_fields if not key.startswith(("anneal_", "wsd_decay_style"))}
        keys.add("muon_learning_rate")
    return keys
