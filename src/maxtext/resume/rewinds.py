"""Reads and writes a run's record of its rewinds, and gives the batches that the run skips because of them.

A rewind is one more range of skip_batches. The run's settings keep the user's own ranges, and each checkpoint's
manifest has both kinds.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from maxtext.checkpoint.manifest import Checkpoint, changed_data
from maxtext.checkpoint.record import StartingPoint, first_starting_point
from maxtext.checkpoint.steps import committed_steps
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.schema import Config
from maxtext.errors import Diverged, InputError, note
from maxtext.resume import length
from maxtext.storage import access
from maxtext.storage.atomic import write_file

RECORD = "rewinds.json"


class Rewind(BaseModel, frozen=True):
    """One rewind. It replaces every earlier rewind to the same step or a later one."""

    step: int = Field(ge=0)  # The first step that was undone.
    batches: int = Field(ge=1)  # How many are skipped before that step.
    spike_first_step: int
    spike_last_step: int
    reason: str
    losses: tuple[float, ...] = ()  # The finite losses of the spike.
    repeats: int = 0  # How many rewinds this spike has had before.
    time: float = 0.0
    inherited: bool = False  # Whether the run that this one branched from made it.

    @property
    def skipped(self) -> range:
        """The range of skip_batches that has the same effect."""
        return range(self.step, self.step + self.batches)


class _Record(BaseModel):
    rewinds: list[Rewind]


def read(run: Path) -> list[Rewind]:
    """Returns the rewinds that are recorded in a run's folder, the oldest first."""
    if (content := access.read(run / RECORD)) is None:
        return []
    try:
        return _Record.model_validate(json.loads(content)).rewinds
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first["loc"] else "it is no JSON object"
    except ValueError as error:
        problem = str(error)
    raise InputError(f"{run / RECORD} does not hold a run's rewinds ({problem}). Mend or restore it.")


def write(config: Config, rewinds: Sequence[Rewind]) -> None:
    """Replaces the record of a run's rewinds. It also has the skip_batches with which another run reads the same."""
    content = {
        "skip_batches": skip_batches(config.skip_batches, rewinds),
        "rewinds": [rewind.model_dump() for rewind in rewinds],
    }
    write_file(config.run_directory / RECORD, (json.dumps(content, indent=2) + "\n").encode())


def in_force(rewinds: Iterable[Rewind]) -> list[Rewind]:
    """Returns the rewinds that no later one has replaced, in the order of their steps."""
    found: list[Rewind] = []
    for rewind in rewinds:
        found = [*(earlier for earlier in found if earlier.step < rewind.step), rewind]
    return found


def skipped_ranges(rewinds: Iterable[Rewind]) -> list[range]:
    """Returns the ranges of skip_batches that have the same effect as these rewinds."""
    return [rewind.skipped for rewind in in_force(rewinds)]


def skip_batches(given: str, rewinds: Iterable[Rewind]) -> str:
    """Returns the `given` skip_batches with the ranges of the rewinds. A range that it has already counts once."""
    ranges = skipped_batches(given)
    added = [skipped for skipped in skipped_ranges(rewinds) if skipped not in ranges]
    return as_text([*ranges, *added]) if added else given


def as_text(ranges: Iterable[range]) -> str:
    """Returns ranges of steps as a value of skip_batches."""
    return ",".join(f"{steps[0]}-{steps[-1]}" for steps in ranges)


def applied(config: Config, rewinds: Iterable[Rewind]) -> Config:
    """Returns the config whose skip_batches has all that a run with these rewinds skips."""
    text = skip_batches(config.skip_batches, rewinds)
    return config if text == config.skip_batches else config.updated({"skip_batches": text})


def check_not_undone(saved: Checkpoint, rewinds: Iterable[Rewind]) -> None:
    """Refuses a run's checkpoint that has trained on the batches of one of its rewinds, as a copy put back would."""
    skipped = skipped_batches(saved.config.skip_batches)
    for rewind in in_force(rewinds):
        if rewind.step <= int(saved.path.name) and rewind.skipped not in skipped:
            raise InputError(f"{saved.path} was undone by a rewind to step {rewind.step}. Move it out of the run.")


def check_way_back(config: Config, step: int) -> None:
    """Refuses to go back to before `step` if no checkpoint is left there, unless the run began shortly before it."""
    if any(int(path.name) < step for path in committed_steps(config.checkpoint_dir)):
        return
    source = length.continued_step(first_starting_point(config))
    first = length.steps_done(source) if source else 0
    if (config.load_full_state_path and not source) or not first <= step <= first + config.checkpoint_period:
        raise Diverged(
            f"The run cannot go back to before its spike, as it has no checkpoint before step {step}",
            "Put one back, or run again with rewind_on_spikes=false to go on from the newest.",
        )


def of_job(config: Config, start: StartingPoint, data: dict[str, Any], global_batch: int) -> list[Rewind]:
    """Returns the rewinds that decide what a job reads: those of its run, or for a new branch, those of its parent.

    `data` is the identity of the job's training data. A branch on other data inherits no rewind.
    """
    own = read(config.run_directory) if config.run_name and config.enable_checkpointing else []
    if own or not (start.kind == "load_full_state_path" and start.saved and start.saved.path.name.isdecimal()):
        return own
    parent, step = start.saved.path.parent.parent, int(start.saved.path.name)
    given = skipped_batches(config.skip_batches)
    ahead = [rewind for rewind in in_force(read(parent)) if rewind.step > step and rewind.skipped not in given]
    if not ahead or config.restart_data or changed_data(start.saved, data, global_batch, config):
        return []
    if "skip_batches" in config.model_fields_set:
        ranges = as_text(rewind.skipped for rewind in ahead)
        note(f"{parent} skipped {ranges} after spikes. This job gives its own skip_batches, so it does not")
        return []
    return [rewind.model_copy(update={"inherited": True}) for rewind in ahead]
