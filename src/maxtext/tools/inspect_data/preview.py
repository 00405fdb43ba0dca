"""Opens a job's data as `train` would, but without a model."""

import itertools
import math
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from maxtext.checkpoint import auto_keys, carry_over, manifest, migrations, record, steps
from maxtext.configs import budget
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.schema import Config
from maxtext.data import cursors, forecast, positions, source_sizes
from maxtext.data.cursors import Cursor
from maxtext.data.forecast import Forecast
from maxtext.data.loader import Loader, Read
from maxtext.data.mixing.usage import Meter
from maxtext.data.source_sizes import Size
from maxtext.errors import InputError, note
from maxtext.resume import held_out, length, position, rewinds
from maxtext.resume.position import Position
from maxtext.storage import access
from maxtext.tools.inspect_data.batches import by_step, with_progress

SAMPLED_CHARACTERS = 2**23
COUNTED_TOKENS, COUNTED_SEQUENCES = 2**21, 2**15  # A run up to this size is read through, and not estimated.
SHOWN_TOKENS, SHOWN_SEQUENCES = 2**27, 2**20  # The largest batch that inspect_step prints.
PASSED_TOKENS, PASSED_SEQUENCES = 2**35, 2**27  # The most that it reads on its way there.


class Summary(NamedTuple):
    sizes: list[Size]
    expected: Forecast
    counted: bool  # Whether the run's steps were read, and not estimated.
    end_counted: bool  # Whether all of the data after them was read too.
    shortfall: str


class Preview:
    """A job's data at the position from which the job would start."""

    def __init__(self, config: Config, devices: int | None) -> None:
        start = record.starting_point(config)
        self.saved = start.continued
        kept = migrations.preserved_settings(config, self.saved.config) if self.saved else {}
        config = config.updated(kept | auto_keys.resolve(config, self.saved))
        if self.saved and not devices:
            devices = _devices_after(self.saved, config)
        self.devices = devices or 1
        self.config = config = length.sized(config, self.devices, start)
        self.batches = budget.batches(config, self.devices)
        if not all(self.batches.values()):
            raise InputError(f"per_device_batch_size gives {self.devices} device(s) no sequence. Set compile_topology.")
        *smaller, self.size = self.batches.values()
        self.data = Loader(config, "train", self.size, smaller)
        assert self.data.sources
        self.sources = self.data.sources
        held_out.check_fraction(config, start, self.sources)
        identity = position.identity_of(self.data, self.batches)
        self.rewinds = rewinds.of_job(config, start, identity, self.size)
        self.stamp = positions.stamp(config, identity, self.size)  # It covers only the user's own skip_batches.
        self.config = config = rewinds.applied(config, self.rewinds)
        self.data.skip(config.skip_batches)
        if not (start.kind == "own" and self.saved and length.steps_done(self.saved.path) >= config.steps):
            self.start = position.at_start(config, start, self.data, self.batches)
        else:  # A finished run has nothing ahead, so it is shown from where it began.
            self.start = self._first() or position.at_start(config, start, self.data, self.batches)

    def summary(self) -> Summary:
        """Returns what the job would read. A small job is read through, and a large one is estimated."""
        config, sizes = self.config, source_sizes.estimate(self.sources, SAMPLED_CHARACTERS)
        first, tokens, cursor = self.start
        epochs = forecast.epochs_read(self.data, Meter(self.sources, cursor.get(cursors.USED, {})), cursor)
        expected = forecast.forecast(config, self.data, sizes, self.batches, (first, tokens, epochs))
        skipped = sum(len(each) for each in skipped_batches(config.skip_batches) if each.start >= first)
        most = min(COUNTED_SEQUENCES, COUNTED_TOKENS // config.max_target_length) // self.size - skipped
        ahead, end = config.steps - first, math.inf if expected.last_step is None else expected.last_step - first
        counted = ended = False
        if most > 0 and min(end, ahead) <= most:
            expected, ended = self._counted(expected, epochs, 2 * most + 2 if end <= most else ahead)
            counted = ended or ahead <= 2 * most + 2
        return Summary(sizes, expected, counted, ended, forecast.shortfall(config, self.sources, sizes, expected))

    def batch(self, wanted: int) -> Read:
        """Returns the batch of the step `wanted`."""
        if self.size > SHOWN_SEQUENCES or self.size * self.config.max_target_length > SHOWN_TOKENS:
            raise InputError(
                f"inspect_step shows a batch of up to {SHOWN_SEQUENCES:,} sequences and {SHOWN_TOKENS:,} tokens, and "
                f"this has {self.size:,} sequences of {self.config.max_target_length:,}. Use a smaller batch."
            )
        first, cursor = self._nearest(wanted)
        skipped = sum(len(each) for each in skipped_batches(self.config.skip_batches) if first <= each.start <= wanted)
        if (wanted - first + skipped) * self.size > min(
            PASSED_SEQUENCES, PASSED_TOKENS // self.config.max_target_length
        ):
            raise InputError(
                f"inspect_step={wanted} is too far from step {first:,}, the nearest known position: the limit is "
                f"{PASSED_SEQUENCES:,} sequences or {PASSED_TOKENS:,} tokens. "
                "Lower it, or name a run that has come near it."
            )
        with closing(self._steps(first, cursor)) as reads:
            way = itertools.islice(reads, wanted - first + 1)
            step = first - 1
            for step, read in with_progress(way, f"Reading from step {first}", wanted - first + 1):
                if step == wanted:
                    return read
        raise InputError(f"inspect_step={wanted} is beyond the data, whose last step is {step}. Lower it.")

    def _counted(self, expected: Forecast, epochs: np.ndarray, most: int) -> tuple[Forecast, bool]:
        """Replaces estimates by reading up to `most` steps. Also returns whether the data ended within them."""
        meter, size, first = Meter(self.sources, {}), 0, self.start.step
        step = first - 1
        with closing(self._steps(*_step_and_cursor(self.start))) as reads:
            for step, read in itertools.islice(reads, most):
                if step < self.config.steps:
                    meter.add(read.usage)
                    size += read.batch.padding_mask.size
        if not (ended := step + 1 < first + most) and first + most < self.config.steps:
            return expected, False
        tokens = meter.totals[:, 0]
        last = step if ended else expected.last_step and max(expected.last_step, step)
        padding = float(1 - tokens.sum() / size) if size else 0.0
        return expected._replace(tokens=tokens, epochs=epochs + meter.epochs, padding=padding, last_step=last), ended

    def _first(self) -> Position | None:
        """Returns the position at which the run began, unless it is a branch whose parent is gone."""
        start = record.first_starting_point(self.config)
        path = length.continued_step(start)
        if self.config.load_full_state_path and not (path and length.steps_done(path) < self.config.steps):
            return None
        return position.at_start(self.config, start, self.data, self.batches)

    def _steps(self, first: int, cursor: Cursor) -> Generator[tuple[int, Read]]:
        """Yields each step from `first` on with its batch, as the training loop reads them."""
        return by_step(self.data, self.batches, self.config.skip_batches, first, cursor)

    def _nearest(self, wanted: int) -> tuple[int, Cursor]:
        """Returns the last step up to `wanted` whose cursor the run has kept, by itself or in a checkpoint."""
        config, identity = self.config, position.identity_of(self.data, self.batches)
        if config.run_name and not access.exists(config.run_directory):
            note(f"{config.run_directory} does not exist, so this is what a new run would read")
        # What the run recorded holds for its later steps only if it would go on with the same data.
        changes = self.saved and manifest.changed_data(self.saved, identity, self.size, config)
        if 0 < self.start.step <= wanted and changes:
            return _step_and_cursor(self.start)
        step, cursor = self._recorded(wanted, identity) if config.run_name else (0, {})
        if step and not step < self.start.step <= wanted:
            return step, cursor
        if not (start := self.start if self.start.step <= wanted else self._first()) or start.step > wanted:
            raise InputError(f"inspect_step={wanted} comes before this branch. Inspect the run that it branches from.")
        return _step_and_cursor(start)

    def _recorded(self, wanted: int, identity: dict[str, Any]) -> tuple[int, Cursor]:
        config, rewound = self.config, rewinds.skipped_ranges(self.rewinds)
        found = positions.nearest(config.positions_dir, wanted, self.stamp, rewound)
        earlier = (path for path in steps.committed_steps(config.checkpoint_dir) if found[0] <= int(path.name) < wanted)
        if path := next(earlier, None):
            saved = manifest.read(path, config.plugins)
            if changed := manifest.changed_data(saved, identity, self.size, config):
                raise InputError(
                    f"{path} read other data. Give its settings, or another run_name. These differ: {changed}."
                )
            return int(path.name) + 1, saved.cursor
        return found


def _devices_after(saved: manifest.Checkpoint, config: Config) -> int:
    """Returns the devices of the run that saved a checkpoint, less or plus the slices of DiLoCo's replicas."""
    devices = carry_over.device_count(saved.config, saved.global_batch)
    before, now = saved.config.dcn_diloco_parallelism, config.dcn_diloco_parallelism
    return devices if -1 in (before, now) else devices * now // before


def _step_and_cursor(start: Position) -> tuple[int, Cursor]:
    return start.step, start.cursor | {cursors.TOKENS: start.tokens}


def shares(expected: Forecast) -> list[float]:
    """Returns each source's share of the tokens."""
    return (expected.tokens / max(np.sum(expected.tokens), 1)).tolist()
