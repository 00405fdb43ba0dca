"""Decides from a replay's evidence what caused a spike, and how the run should go on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from maxtext.metrics.report import Record
from maxtext.tools.explain import layers
from maxtext.tools.explain.agreement import Difference
from maxtext.tools.explain.continuation import Continuation, continuation
from maxtext.tools.explain.documents import Document, worst_first
from maxtext.tools.explain.history import LOSS, RATE, TARGETS, History
from maxtext.trainers.pre_train.inputs import PLUGINS

Cause = Literal["data", "optimization", "hardware", "changed_data", "changed_settings", "no_spike", "unknown"]
SHARED_RISE = 1 / 3  # The weights are at fault if an ordinary batch shows this much of the loss's rise too.
UNSEEN_STEPS = 2  # A fault in the optimizer's state takes up to this many steps to reach the loss.
FROZEN = "frozen model"  # The input that a teacher is, or a plug-in's other model.


class Trial(NamedTuple):
    """The losses of several batches under the weights with which a spike began."""

    ordinary: tuple[int, float] | None  # The step and the loss of a batch from before the spike, if one was replayed.
    ahead: dict[int, float]  # By step, from the spike's first on.
    last_high: int = 0
    endless: bool = False  # Whether the last batch that was tried still had a high loss.
    phase: int | None = None  # The index of the one of mixture_phases that began with the spike.

    def weights_are_good(self, usual: float) -> bool:
        """Returns whether the ordinary batch kept its loss."""
        rise = self.ahead[min(self.ahead)] - usual
        return bool(self.ordinary and self.ordinary[1] - usual < SHARED_RISE * (rise if rise < math.inf else usual))


@dataclass
class Evidence:
    """What a replay has found."""

    replayed: dict[int, Record] = field(default_factory=dict)
    largest_gap: float = 0.0
    difference: Difference | None = None
    changed_inputs: set[str] = field(default_factory=set)  # Those whose fingerprints are no longer the run's.
    documents: list[Document] = field(default_factory=list)
    trial: Trial | None = None


class Explanation(NamedTuple):
    history: History
    evidence: Evidence
    cause: Cause
    documents: list[Document]
    layer_curves: layers.Curves
    high_layers: list[layers.HighLayer]
    continuation: Continuation | None


def explanation(history: History, evidence: Evidence, changes: Mapping[str, Any]) -> Explanation:
    """Weighs the evidence. `changes` has the settings that the user gave."""
    step, cause, trial, difference = history.step, _cause(history, evidence), evidence.trial, evidence.difference
    spike = range(step if history.onset is None else history.onset, step + 1)
    curves = layers.curves(history, evidence.replayed)
    high, shown = layers.high_in(spike, curves), range(step, step + 1)
    skipped: range | None = spike
    phase = None
    if cause == "data" and trial:
        shown, phase = range(spike.start, trial.last_high + 1), trial.phase
        # A phase keeps its steps whatever is skipped, so the phase itself must go.
        skipped = shown if phase is None else range(spike.start, spike.start)
    elif cause == "optimization":  # The damage was done by the updates before the first high loss.
        skipped = range(min([spike.start - 1, *(each.began for each in high)]), spike.stop)
    elif cause == "hardware" and difference:
        skipped = range(last_good := max(difference.step - UNSEEN_STEPS, min(evidence.replayed)), last_good)
    elif cause in ("changed_data", "changed_settings"):
        skipped = None
    documents = worst_first(each for each in evidence.documents if each.step in shown)
    onward = None if skipped is None else continuation(history, skipped, phase, changes)
    return Explanation(history, evidence, cause, documents, curves, high, onward)


def _cause(history: History, evidence: Evidence) -> Cause:
    onset, difference, trial = history.onset, evidence.difference, evidence.trial
    point = None if onset is None else history.losses[onset]
    record = evidence.replayed.get(-1 if onset is None else onset, {})
    high_again = bool(point and not record.get(LOSS, 0) <= point.limit)
    if difference:
        if evidence.changed_inputs - {PLUGINS, FROZEN} or difference.metric == TARGETS:
            return "changed_data"
        if evidence.changed_inputs or difference.metric == RATE:
            return "changed_settings"
        # Within a spike that the replay has too, rounding errors can grow at any speed.
        within_spike = high_again and onset is not None and difference.step >= onset
        if difference.after_exact or (difference.sudden and not within_spike):
            return "hardware"
    if not point:
        return "no_spike"
    if not (high_again and trial and trial.ordinary):
        return "unknown"
    return "data" if trial.weights_are_good(point.usual) else "optimization"
