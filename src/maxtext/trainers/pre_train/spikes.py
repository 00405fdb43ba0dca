"""Finds the spikes in a run's loss, and chooses the steps that a rewind undoes.

All of it follows from the losses and the earlier rewinds, so every host, every resume and every replay decides alike.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maxtext.configs.data_settings import skipped_before
from maxtext.configs.schema import Rewinding
from maxtext.errors import Diverged
from maxtext.resume.rewinds import Rewind

MIN_HISTORY, MAX_HISTORY = 8, 256  # In losses. With fewer than the first, no loss counts as high.
MAX_SPIKE_STEPS = 16  # A spike is watched this long for its end, and twice as long each time that it comes back.
MAX_STEPS_BACK = 64  # How far before a spike's first step a rewind can go.
MAD_TO_DEVIATION = 1.4826 / math.sqrt(2)  # For the differences between independent, normal values.


class Spike(NamedTuple):
    """A range of steps whose losses were too high, or not finite."""

    first_step: int
    last_step: int
    losses: tuple[float, ...]
    is_finite: bool = True


class Spiked(Diverged):
    """Reports a spike whose losses are all finite."""

    def __init__(self, spike: Spike, level: float) -> None:
        super().__init__(
            f"the loss rose from {level:.3f} to {max(spike.losses):.3f} in steps {spike.first_step} to "
            f"{spike.last_step}"
        )
        self.spike = spike


def threshold(recent: Sequence[float], min_rise: float, deviations: float) -> float:
    """Returns the loss above which a step is high. Neither a steady fall nor an outlier or two raises it much."""
    level = statistics.median(recent)
    changes = [after - before for before, after in itertools.pairwise(recent)]
    trend = statistics.median(changes)
    deviation = MAD_TO_DEVIATION * statistics.median(abs(change - trend) for change in changes)
    usual_peak = sorted(recent)[-3] - level  # Hard documents can make the noise far from normal.
    return level + max(min_rise, deviations * deviation, 2 * usual_peak)


class SpikeDetector:
    """Compares each step's loss with the recent ones. A checkpoint stores what it has seen."""

    def __init__(self, config: Rewinding, last_step: int, earlier: Sequence[Rewind]) -> None:
        """`last_step` ends the run, and with it any spike. `earlier` has the run's rewinds so far."""
        self._config, self._last_step = config, last_step
        self._earlier = [rewind for rewind in earlier if not rewind.inherited]
        self._phase: int | None = None
        self._history: list[float] = []
        self._earliest = 0  # No rewind goes before this step, unless its spike began there.
        self._high: list[float] = []  # The high losses in a row up to now, which are not in the history yet.
        self._first_high = 0  # The step of the first of them.

    @property
    def saved(self) -> dict[str, Any]:
        """What the detector has seen, as a checkpoint stores it."""
        high = {"high": [*self._high], "first_high": self._first_high} if self._high else {}
        return {"phase": self._phase, "history": [*self._history], "earliest": self._earliest} | high

    def restore(self, saved: dict[str, Any], branch_step: int | None = None) -> None:
        """Goes on from `saved`. A new branch gives its first step, as it cannot go back into its parent's steps."""
        self._phase, self._history, self._earliest = saved["phase"], [*saved["history"]], saved["earliest"]
        self._high, self._first_high = [*saved.get("high", ())], saved.get("first_high", 0)
        if branch_step is not None:
            self._high, self._earliest = [], max(self._earliest, branch_step)

    def add(self, step: int, loss: float | None, phase: int) -> None:
        """Takes a step's loss, which is None if it had no target. Raises `Spiked` once a spike's extent is known.

        `phase` is that of the mixture. Each has its own level of loss, so the history begins anew with it.
        """
        if phase != self._phase:
            self._end_high_losses(step - 1)
            self._phase, self._history, self._earliest = phase, [], step + MIN_HISTORY
        if loss is not None and len(self._history) >= MIN_HISTORY and loss > self._threshold():
            self._first_high = self._first_high if self._high else step
            self._high.append(loss)
        elif loss is not None:
            self._end_high_losses(step - 1)
            self._history = [*self._history, loss][-MAX_HISTORY:]
        longest = max(MAX_SPIKE_STEPS * 2 ** self._repeats(self._first_high), self._config.spike_min_steps)
        if len(self._high) >= longest or (step == self._last_step and self._is_spike()):
            self._end_high_losses(step)

    def not_finite_at(self, step: int) -> Spike:
        """Returns the spike that ends in a step which was not finite, with any high losses just before it."""
        return Spike(self._first_high if self._high else step, step, tuple(self._high), is_finite=False)

    def rewind_targets(self, next_step: int) -> range:
        """Returns the steps to which a rewind can go, for a spike that is under way or begins at `next_step`."""
        first = self._first_high if self._high else next_step
        latest = max([first, *(rewind.spike_first_step for rewind in self._earlier)])
        return range(min(first, max(self._earliest, latest - MAX_STEPS_BACK)), first + 1)

    def rewind_for(self, spike: Spike, reason: str, skipped: Sequence[range], size_at: Callable[[int], int]) -> Rewind:
        """Returns the rewind that drops every batch which was read from its step to the end of the spike.

        `skipped` has all that the run skips so far, and `size_at` gives a step's batch size.
        """
        repeats, step = self._repeats(spike.first_step), spike.first_step
        if repeats >= 2:  # Other batches have not helped, so the steps before the spike may have caused it.
            step = max(step - 4 ** (repeats - 1), self.rewind_targets(step).start)
        read = sum(size_at(each) * (1 + skipped_before(skipped, each)) for each in range(step, spike.last_step + 1))
        unseen = 0 if spike.is_finite else 2**repeats - 1  # Nothing shows where such a spike would have ended.
        return Rewind(
            step=step,
            batches=math.ceil(read / size_at(step)) + unseen,
            spike_first_step=spike.first_step,
            spike_last_step=spike.last_step,
            reason=reason,
            losses=spike.losses,
            repeats=repeats,
        )

    def _recent(self) -> list[float]:
        """Returns the later half of the history, as the loss falls steeply in a young run."""
        return self._history[-max(len(self._history) // 2, MIN_HISTORY) :]

    def _threshold(self) -> float:
        return threshold(self._recent(), self._config.spike_min_rise, self._config.spike_scaling_factor)

    def _is_spike(self) -> bool:
        """Returns whether the high losses are a spike. Just after a rewind, a single one is the rest of its spike."""
        steps = self._config.spike_min_steps
        goes_on = any(0 <= self._first_high - rewind.step < steps for rewind in self._earlier[-1:])
        return len(self._high) >= (1 if goes_on else steps)

    def _end_high_losses(self, last_step: int) -> None:
        """Raises if the high losses were a spike, and otherwise counts them as noise."""
        if self._is_spike():
            raise Spiked(Spike(self._first_high, last_step, tuple(self._high)), statistics.median(self._recent()))
        self._history, self._high = [*self._history, *self._high], []

    def _repeats(self, first_step: int) -> int:
        """Returns how many rewinds a spike that begins at this step has had already."""
        last = self._earlier[-1] if self._earlier else None
        return last.repeats + 1 if last and last.step <= first_step <= last.spike_last_step else 0
