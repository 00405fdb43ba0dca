"""A job's data, opened as `train` would open it, without a model."""

import itertools
import math
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from maxtext import storage
from maxtext.checkpoint import manifest, steps
from maxtext.configs import budget
from maxtext.configs.derived import skipped_batches, skipped_before
from maxtext.configs.schema import Config
from maxtext.data import cursors, forecast, positions
from maxtext.data.cursors import Cursor
from maxtext.data.forecast import Forecast, Size
from maxtext.data.loader import Loader, Read
from maxtext.data.usage import Meter
from maxtext.errors import InputError, note

SAMPLED_CHARACTERS = 2**23
COUNTED_TOKENS, COUNTED_ROWS = 2**21, 2**15  # A run up to this size is read through, and not estimated.


class Summary(NamedTuple):
    sizes: list[Size]
    expected: Forecast
    counted: bool  # Whether the run's steps were read,
    end_counted: bool  # and all of the data after them.
    shortfall: str


class Preview:
    def __init__(self, config: Config, devices: int | None) -> None:
        self.saved = manifest.begun(config) if config.run_name or config.load_full_state_path else None
        config = config.model_copy(update=manifest.settled(config, self.saved))
        if self.saved and not devices:
            theirs = self.saved.config
            devices = math.ceil(
                self.saved.global_batch / theirs.gradient_accumulation_steps / theirs.per_device_batch_size
            )
        self.devices = devices or 1
        self.config = config = budget.sized(config, self.devices)
        self.batches = budget.batches(config, self.devices)
        if not all(self.batches.values()):
            raise InputError(f"per_device_batch_size gives {self.devices} device(s) no row. Set compile_topology.")
        *smaller, self.size = self.batches.values()
        self.data = Loader(config, "train", self.size, smaller)
        assert self.data.supplies
        self.supplies = self.data.supplies

    def summary(self) -> Summary:
        config, sizes = self.config, forecast.sizes(self.supplies, SAMPLED_CHARACTERS)
        expected = forecast.forecast(config, self.data, sizes, self.batches)
        most = min(COUNTED_ROWS, COUNTED_TOKENS // config.max_target_length) // self.size
        end = math.inf if expected.last_step is None else expected.last_step
        counted = ended = False
        if min(end, config.steps) <= most:
            expected, ended = self._counted(expected, 2 * most + 2 if end <= most else config.steps)
            counted = ended or config.steps <= 2 * most + 2
        return Summary(sizes, expected, counted, ended, forecast.shortfall(config, self.supplies, sizes, expected))

    def batch(self, wanted: int) -> Read:
        first, cursor = self._nearest(wanted)
        errors = Console(stderr=True)
        with closing(self._steps(first, cursor)) as reads:
            way = itertools.islice(reads, wanted - first + 1)
            shown = {"console": errors, "transient": True, "disable": not errors.is_terminal}
            step = first - 1
            for step, read in track(way, f"Reading from step {first}", wanted - first + 1, **shown):  # type: ignore[arg-type]
                if step == wanted:
                    return read
        raise InputError(f"inspect_step={wanted} is beyond the data, whose last step is {step}. Lower it.")

    def _counted(self, expected: Forecast, most: int) -> tuple[Forecast, bool]:
        """Reads up to so many steps. Also gives whether the data ended within them."""
        meter, size, step = Meter(self.supplies, {}), 0, -1
        with closing(self._steps(0, {})) as reads:
            for step, read in itertools.islice(reads, most):
                if step < self.config.steps:
                    meter.add(read.usage)
                    size += read.batch.real.size
        if not (ended := step + 1 < most) and most < self.config.steps:
            return expected, False
        tokens = meter.totals[:, 0]
        last = step if ended else expected.last_step and max(expected.last_step, step)
        padding = float(1 - tokens.sum() / size) if size else 0.0
        return expected._replace(tokens=tokens, epochs=meter.epochs, padding=padding, last_step=last), ended

    def _steps(self, first: int, cursor: Cursor) -> Generator[tuple[int, Read]]:
        """As the training loop reads them."""
        skipped, tokens = skipped_batches(self.config.skip_batches), cursor.get(cursors.TOKENS, 0)
        for (start, size), end in zip(self.batches.items(), [*self.batches, 2**62][1:], strict=True):
            if not (stage := range(max(start, first), end)):
                continue
            with closing(self.data.reads(cursor | {cursors.STEP: stage.start, cursors.TOKENS: tokens}, size)) as reads:
                for step in stage:
                    if not (read := next(itertools.islice(reads, skipped_before(skipped, step), None), None)):
                        return
                    cursor, tokens = read.cursor, tokens + size * self.config.max_target_length
                    yield step, read

    def _nearest(self, wanted: int) -> tuple[int, Cursor]:
        """The last step up to this one whose cursor the run has kept, by itself or in a checkpoint."""
        config, ramp = self.config, [[step, size] for step, size in self.batches.items()]
        identity = self.data.identity | ({cursors.RAMP_UP: ramp} if len(ramp) > 1 else {})
        if not config.run_name:
            return 0, {}
        if not storage.exists(config.run_directory):
            note(f"{config.run_directory} does not exist, so this is what a new run would read")
        found = positions.nearest(config.positions_dir, wanted, positions.stamp(config, identity, self.size))
        earlier = (path for path in steps.whole_steps(config.checkpoint_dir) if found[0] <= int(path.name) < wanted)
        if path := next(earlier, None):
            saved = manifest.read(path, config.plugins)
            if changed := manifest.changed_data(saved, identity, self.size, config):
                raise InputError(
                    f"{path} read other data. Give its settings, or another run_name. These differ: {changed}."
                )
            return int(path.name) + 1, saved.cursor
        return found


def shares(expected: Forecast) -> list[float]:
    return (expected.tokens / max(np.sum(expected.tokens), 1)).tolist()
