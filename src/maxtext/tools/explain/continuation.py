"""Writes the command that branches from a run, and leaves some of its batches out."""

import itertools
import json
import math
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs import budget
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.values import as_argument
from maxtext.metrics import records
from maxtext.resume.rewinds import as_text
from maxtext.storage import access
from maxtext.tools.explain import settings
from maxtext.tools.explain.history import History


class Continuation(NamedTuple):
    command: str
    checkpoint: Path | None  # Without one, the new run begins where the old one did.
    skipped: range  # The steps whose batches it leaves out.
    phase: int | None


def continuation(history: History, skipped: range, phase: int | None, changes: Mapping[str, Any]) -> Continuation:
    """Returns a new run that trains as the old one did up to the `skipped` steps, and leaves their batches out.

    It also leaves out the one of mixture_phases whose index is `phase`. `changes` has the settings that the user gave.
    """
    run, checkpoint = history.run, history.checkpoint_before(skipped.start)
    stretch = history.stretch(checkpoint, skipped.start)
    names = (f"{run.name}-from-{skipped.start}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    wanted = stretch.config.model_dump(mode="json", exclude=budget.derived_keys(stretch.config))
    wanted |= {key: value for key, value in changes.items() if key not in settings.COMPUTING and key != "plugins"}
    new: dict[str, Any] = {"run_name": next(name for name in names if not access.exists(run.parent / name))}
    if checkpoint:  # An anneal's settings have its schedule already, and anneal_tokens would begin another.
        new |= settings.from_checkpoint(checkpoint) | {"anneal_tokens": None}
    sizes = budget.batches(stretch.config, stretch.layout.devices)
    new |= {"skip_batches": with_skipped(stretch.config.skip_batches, skipped, sizes)}
    if phase is not None:
        phases = [each.model_dump(exclude_none=True) for each in stretch.config.mixture_phases]
        new["mixture_phases"] = phases[:phase] + phases[phase + 1 :]
    new |= {"metrics_file": "", "wandb_run_name": ""}  # Those belong to the old run.

    in_file = settings.of_run(run).model_dump(mode="json")
    words = [
        as_argument(key, json.dumps(value) if isinstance(value, dict) else value)
        for key, value in ({key: wanted[key] for key in wanted if key not in new} | new).items()
        if value != in_file[key] and key != "plugins"
    ]
    return Continuation(shlex.join(["maxtext", "train", str(run / records.CONFIG), *words]), checkpoint, skipped, phase)


def with_skipped(skip_batches: str, steps: range, batch_sizes: Mapping[int, int]) -> str:
    """Returns the skip_batches that also leaves out the batches which these steps have read.

    A later range moves to an earlier step, so that it still meets the same data.
    """
    if not steps:
        return skip_batches

    def size(step: int) -> int:
        return batch_sizes[max(first for first in batch_sizes if first <= step)]

    ranges, sequences = skipped_batches(skip_batches), sum(map(size, steps))
    counts = Counter({steps.start: math.ceil(sequences / size(steps.start))})
    for later in (each for each in ranges if each.start >= steps.start):
        start = max(later.start - sequences // size(later.start), steps.start)
        counts[start] += math.ceil(len(later) * size(later.start) / size(start))
    earlier = [each for each in ranges if each.start < steps.start]
    return as_text([*earlier, *(range(start, start + count) for start, count in sorted(counts.items()))])
