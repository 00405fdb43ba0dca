"""Gives a replay the run's own settings, and fits them to the devices that it has."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxtext.checkpoint import auto_keys, manifest
from maxtext.configs import budget, plugin_keys, pyconfig
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config, Data, Parallelism, Speed
from maxtext.errors import InputError, brief, suggestion
from maxtext.metrics import records
from maxtext.specs.balancing import balancing
from maxtext.specs.layout import Layout, layout
from maxtext.storage import access

MESH = {key for key in Parallelism.model_fields if key.startswith(("ici_", "dcn_"))} | {"num_slices"}
DEFAULT_MESH = dict.fromkeys(MESH, 1) | {"ici_fsdp_parallelism": -1, "dcn_data_parallelism": -1, "num_slices": -1}
# These say how a step is computed, and can change its rounding.
COMPUTING = MESH | (Speed.model_fields.keys() - Data.model_fields.keys())
COMPUTING |= {"per_device_batch_size", "allow_split_physical_axes", "hardware"}
# Those that end in these say where things are, and how hosts find and read them.
FINDING = ("plugins", "_files", "_path", "_dir", "_timeout", "worker_count", "_retry_seconds", "_distributed_system")


def of_run(run: Path) -> Config:
    """Returns the settings of a run's latest start."""
    if config := records.config_of(run):
        return config
    if not access.is_folder(run):
        raise InputError(f"{run} is no folder. Give the run as BASE_OUTPUT_DIRECTORY/RUN_NAME.")
    raise InputError(f"{run} has no {records.CONFIG}. Give the folder of a run that had keep_run_records=true.")


def given(words: Sequence[str], run: Config) -> dict[str, Any]:
    """Returns the settings that the user gave, and loads their plug-ins. Refuses any that would train another run."""
    settings, _ = pyconfig.given_by([None, *words])
    changes = {}
    for key, setting in settings.items():
        if key not in Config.model_fields:
            raise InputError(f"Unknown key {brief(key, 80)} ({setting.origin}).{suggestion(key, Config.model_fields)}")
        value = pyconfig.peek(key, settings)
        if key in COMPUTING or key.endswith(FINDING):
            changes[key] = value
        elif value != getattr(run, key):
            raise InputError(
                f"{key} ({setting.origin}) is not for explain, which takes the run's own settings. Remove it. "
                "Only the mesh, the kernels, paths and plugins can change."
            )
    if run.plugins and "plugins" not in changes:  # A run's files must not choose what code runs.
        raise InputError(f"The run has plug-ins. To load them, add plugins=[{','.join(run.plugins)}].")
    return changes | {"plugins": plugin_keys.load(changes.get("plugins", ()), run.opt_type)}


def for_replay(config: Config, checkpoint: Path | None) -> Config:
    """Returns the settings of a job that saves nothing, and starts at the `checkpoint` or else where the run began."""
    own = {"enable_checkpointing": False, "record_internal_nn_metrics": True, "compiled_trainstep_file": ""}
    if checkpoint:
        own |= from_checkpoint(checkpoint) | auto_keys.resolve(config, manifest.read(checkpoint, config.plugins))
    return config.updated(own)


def from_checkpoint(checkpoint: Path) -> dict[str, Any]:
    """Returns the settings with which a job goes on from a checkpoint, whatever the run itself began from."""
    others = {"load_parameters_path": "", "load_optimizer_state": False, "restart_data": False}
    return {"load_full_state_path": str(checkpoint)} | others


def fitted(config: Config, run: Layout, devices: int, slices: int, changes: Mapping[str, Any]) -> Config:
    """Returns the settings that train on the batches of a `run` with these devices, and with the user's `changes`."""
    other_mesh = (devices, slices) != (run.devices, run.slices) or bool(changes.keys() & MESH)
    if not other_mesh and "per_device_batch_size" not in changes:
        return config.updated(changes)
    sizes = budget.batches(config, run.devices)
    *smaller, full = sizes.values()
    batch = {"global_batch_size": full, "enable_rampup_batch_size": False, "batch_phase_tokens": ()}
    batch |= {"batch_phase_sizes": tuple(smaller), "batch_phase_steps": tuple(sizes)[1:]}
    mesh = _default_mesh(run.size("diloco"), devices, slices) if other_mesh else {}
    resized = config.updated(batch | mesh | dict(changes))
    if "per_device_batch_size" not in changes:
        per_device = _per_device(resized, devices, slices, config.sequences_per_device)
        resized = resized.updated({"per_device_batch_size": per_device})
    return budget.with_batch(resized, devices)


def _default_mesh(replicas: int, devices: int, slices: int) -> dict[str, int]:
    """Returns the mesh that shards the state over all devices, or over those of each of DiLoCo's replicas."""
    if devices % replicas:
        raise InputError(
            f"The run has {replicas} DiLoCo replicas, which {devices} device(s) cannot hold. Use a multiple."
        )
    between = math.gcd(replicas, slices)
    return DEFAULT_MESH | {"ici_diloco_parallelism": replicas // between, "dcn_diloco_parallelism": between}


def _per_device(config: Config, devices: int, slices: int, most: float) -> float | None:
    """Returns the largest batch for a device that suits the mesh and is no larger than the run's, if there is one."""
    assert config.global_batch_size
    for micro_batch in reversed(divisors(config.global_batch_size)):
        if micro_batch <= math.ceil(most) * devices:
            with suppress(InputError):
                found = layout(config.updated({"per_device_batch_size": micro_batch / devices}), devices, slices)
                if config.num_experts > 1:
                    balancing(config, found.replica)
                return micro_batch / devices
    return None
