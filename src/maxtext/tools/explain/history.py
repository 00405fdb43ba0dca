"""Reads what a run has recorded up to a step: its metrics, its rewinds, and the settings that trained each step."""

import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from maxtext.checkpoint import carry_over, manifest, steps
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note
from maxtext.metrics import records
from maxtext.resume import rewinds
from maxtext.specs.layout import Layout, layout
from maxtext.storage import access, buckets
from maxtext.tools.compare.gaps import LAYERS
from maxtext.tools.compare.runs import Run, read_metrics
from maxtext.tools.explain import outliers
from maxtext.trainers.pre_train import inputs

LOSS, GRADIENT, WEIGHTS = "learning/ce_loss", "learning/raw_grad_norm", "learning/param_norm"
RATE, TARGETS = "learning/current_learning_rate", "learning/total_weights"
STEPS_BEFORE, STEPS_AFTER = 256, 32  # The steps around the one to explain in which a spike is looked for, and drawn.
# A replay should have this many steps before a spike, and is made longer by up to so many steps for that.
LEAD, MOST_ADDED = 12, 200


class Stretch(NamedTuple):
    """Steps that were trained with the same settings."""

    checkpoint: Path | None  # The one before the steps, unless the run began with them.
    steps: range
    config: Config
    layout: Layout
    inputs: inputs.Inputs
    saved: manifest.Checkpoint | None  # The one after the steps, or else the one before them.


class History:
    """A run as it stands, or as it stood before one of its rewinds."""

    def __init__(self, run: Path, config: Config, step: int, before_rewind: int | None) -> None:
        """`config` has the settings of the run's latest start, and `step` is the one to explain."""
        self.run, self.config, self.step = run, config, step
        self.status, self._rewinds = records.read_status(run), rewinds.read(run)
        own = [index for index, rewind in enumerate(self._rewinds) if not rewind.inherited]
        if before_rewind and before_rewind > len(own):
            raise InputError(f"--rewind {before_rewind}: {run} has had {len(own)} rewind(s). See its {rewinds.RECORD}.")
        # The rewinds that had not happened yet, by their numbers.
        later = {n: self._rewinds[index] for n, index in enumerate(own, 1) if before_rewind and n >= before_rewind}
        self._made = self._rewinds[: len(self._rewinds) - len(later)]
        self._undone_from = min((rewind.step for rewind in later.values()), default=math.inf)
        self._committed = sorted(steps.committed_steps(run / "checkpoints"), key=_number)
        self.checkpoints = [path for path in self._committed if _number(path) < self._undone_from]

        self.logged: Run = {}
        last = self._read(run / records.METRICS, 0)
        for number, rewind in reversed(later.items()):
            last = self._read(run / steps.UNDONE / f"{number}.jsonl", rewind.step)
        if self._diverged_at(later.get(before_rewind or 0)) == last + 1:  # Such a step has no record.
            last += 1
            self.logged.setdefault(LOSS, {})[last] = math.nan
        undone = [number for number, index in enumerate(own, 1) if _undid(self._rewinds[index], step)]
        hint = f"--rewind {undone[0]} explains the step {step} that was undone" if undone and not before_rewind else ""
        if step > last:
            fix = hint or "Give that, or an earlier one"
            raise InputError(f"--step {step}: the last step that {run} has logged is {last}. {fix}.")
        if step < (first := min(self.logged.get(TARGETS, ()), default=0)):
            raise InputError(f"--step {step}: {run} begins at step {first}. Explain the run that it branched from.")
        if hint:
            note(f"this is the step that the run kept. {hint}")
        recent = {n: x for n, x in self.logged.get(LOSS, {}).items() if n >= step - STEPS_BEFORE}
        self.losses = outliers.of_loss(recent, step)
        self.onset = outliers.onset(self.losses, step)  # The first step of its spike, if it is in one.

    def stretches(self, chosen: int | None) -> list[Stretch]:
        """Returns the steps to replay, from the `chosen` checkpoint or else from one before the spike."""
        first = self._start(chosen)
        between = [path for path in self.checkpoints if _number(first) < _number(path) < self.step]
        found: list[Stretch] = []
        for checkpoint, last in zip([first, *between], [*map(_number, between), self.step], strict=True):
            stretch = self.stretch(checkpoint, last)
            if found and (dict(found[-1].config), found[-1].layout) == (dict(stretch.config), stretch.layout):
                found[-1] = found[-1]._replace(steps=range(found[-1].steps.start, last + 1))
            elif found and chosen is None and found[-1].layout.size("diloco") != stretch.layout.size("diloco"):
                found = [stretch]  # The devices of this step may not hold the earlier number of replicas.
            else:
                found.append(stretch)
        return found

    def checkpoint_before(self, step: int) -> Path | None:
        """Returns the newest checkpoint that has not trained on this step."""
        return next((path for path in reversed(self.checkpoints) if _number(path) < step), None)

    def _start(self, chosen: int | None) -> Path | None:
        """Returns the checkpoint to replay from, or None to begin where the run did."""
        earlier = {_number(path): path for path in self.checkpoints if _number(path) < self.step}
        if chosen is not None and chosen not in earlier:
            known = ", ".join(map(str, [*earlier][-8:]))
            raise InputError(
                f"--checkpoint {chosen} is not one of the run's before step {self.step}. "
                + (f"The last are {known}." if known else "It has none, so leave that out.")
            )
        if chosen is not None or not earlier:
            return earlier.get(-1 if chosen is None else chosen)
        onset = self.step if self.onset is None else self.onset
        # One ordinary step at least is needed to tell bad batches from bad weights.
        newest = max((step for step in earlier if step < onset - 1), default=None)
        if newest is None:
            began = min(self.logged.get(TARGETS, ()), default=0)
            return None if min(earlier) - began <= MOST_ADDED else earlier[min(earlier)]
        near = [step for step in earlier if newest - MOST_ADDED <= step <= newest]
        return earlier[max((step for step in near if step < onset - LEAD), default=near[0])]

    def stretch(self, checkpoint: Path | None, last: int) -> Stretch:
        """Returns the steps after a checkpoint. Their settings are those of the next checkpoint, or else the latest."""
        following = next((path for path in self._committed if _number(path) >= last), None)
        saved = manifest.read(following, self.config.plugins) if following else None
        if saved:
            config, read = saved.config, inputs.of_checkpoint(saved)
            devices = carry_over.device_count(config, saved.global_batch)
        else:
            config, read = records.config_of(self.run) or self.config, self.status.get(inputs.KEY, {})
            devices = self.status.get("devices", 1)
        slices = self.status.get("slices", 1) if devices == self.status.get("devices") else _slices(config)
        by_rewinds = [rewind.skipped for rewind in self._rewinds]
        own = rewinds.as_text(each for each in skipped_batches(config.skip_batches) if each not in by_rewinds)
        place = {"base_output_directory": str(self.run.parent), "run_name": self.run.name}  # It may have been moved.
        config = config.updated(place | {"skip_batches": rewinds.skip_batches(own, self._made)})
        config = config.updated({"plugins": self.config.plugins})
        first = _number(checkpoint) + 1 if checkpoint else min(self.logged.get(TARGETS, ()), default=last)
        if checkpoint and not saved:  # The status has the plug-ins of the run's first start.
            saved = manifest.read(checkpoint, self.config.plugins)
            read = inputs.of_checkpoint(saved) | {name: x for name, x in read.items() if name != inputs.PLUGINS}
        return Stretch(checkpoint, range(first, last + 1), config, layout(config, devices, slices), read, saved)

    def _read(self, file: Path, first: int) -> int:
        """Replaces the logged metrics from the step `first` on by those of a file, and returns the last step."""
        self.logged = {name: {n: x for n, x in own.items() if n < first} for name, own in self.logged.items()}
        if not (access.is_file(file) and buckets.head(file, 1)):
            return first - 1
        names = (LOSS, GRADIENT, WEIGHTS, RATE, TARGETS, LAYERS)
        with tempfile.TemporaryFile() as scratch:
            metrics = read_metrics(file, scratch, 0, lambda name: name.startswith(names))
            for name, series in metrics.items():
                oldest = self.step - STEPS_BEFORE if name.startswith(LAYERS) else 0
                numbers, values = series.between(oldest, self.step + STEPS_AFTER + 1)
                self.logged.setdefault(name, {}).update(zip(numbers.tolist(), values.tolist(), strict=True))
            return max((series.extent.last for series in metrics.values()), default=first - 1)

    def _diverged_at(self, rewind: rewinds.Rewind | None) -> int | None:
        """Returns the step that ended the run, or else caused the `rewind`, if that was not finite."""
        if rewind:
            return rewind.spike_last_step
        found = re.search(r"at step (\d+)", self.status.get("message", ""))
        return int(found[1]) if found and self.status.get("status") == records.DIVERGED else None


def _number(checkpoint: Path | None) -> int:
    return int(checkpoint.name) if checkpoint else -1


def _undid(rewind: rewinds.Rewind, step: int) -> bool:
    return rewind.step <= step <= rewind.spike_last_step


def _slices(config: Config) -> int:
    """Returns the number of slices, as far as the settings tell it."""
    return max(config.num_slices, math.prod(size for key, size in config if key.startswith("dcn_") and size > 1))
