"""The record of a run, which every command reads: where the run starts, and what it was trained with.

Nothing here reads an array or loads JAX.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maxtext.checkpoint import manifest
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs import hub
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config
from maxtext.errors import Damaged, accessing


@dataclass(frozen=True)
class StartingPoint:
    """Where a job takes its weights from."""

    kind: Literal["own", "load_full_state_path", "load_parameters_path", "random"]
    source: str = ""  # As the settings name it. That can be a run, whose newest step changes.
    path: Path | None = None  # The step's folder. A Hugging Face model has none, nor has a path with nothing at it.
    saved: Checkpoint | None = None  # The step's manifest, unless MaxText wrote the step or it is damaged.

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint of ours whose step count and position in the data the job goes on from."""
        return self.saved if self.kind in ("own", "load_full_state_path") else None


def starting_point(config: Config) -> StartingPoint:
    """Returns the run's own newest readable checkpoint, else what the settings say to load, else random weights.

    Whether it exists and suits the job is left to `suitability`.
    """
    steps = [*manifest.whole_steps(config.checkpoint_dir)] if config.run_name and config.enable_checkpointing else []
    for path in steps:
        if saved := _readable(path, config):
            return StartingPoint("own", str(config.checkpoint_dir), path, saved)
    if steps:
        return StartingPoint("own", str(config.checkpoint_dir), steps[0])
    for key in ("load_full_state_path", "load_parameters_path"):
        if source := getattr(config, key):
            with accessing(key):
                step = step_of(source)
            return StartingPoint(key, source, step, step and _readable(step, config))
    return StartingPoint("random")


def step_of(source: str) -> Path | None:
    """Returns the folder of the step that a path to a run, a step or its items means."""
    return None if source.startswith(hub.PREFIX) else manifest.find(user_path(source).absolute())


def _readable(path: Path, config: Config) -> Checkpoint | None:
    with suppress(Damaged):  # Loading it reports that.
        return manifest.read(path, config.plugins)
    return None
