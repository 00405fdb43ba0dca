"""Replays the steps up to the one to explain, and gathers the evidence on the way."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import jax

from maxtext import registry
from maxtext.data import cursors
from maxtext.data.batch import Batch
from maxtext.errors import Damaged, InputError, note
from maxtext.parallel.mesh import count_slices
from maxtext.runtime import peers
from maxtext.tools.explain import agreement, outliers, settings
from maxtext.tools.explain.diagnosis import FROZEN, Evidence, Explanation, Trial, explanation
from maxtext.tools.explain.documents import Documents
from maxtext.tools.explain.history import History, Stretch
from maxtext.tools.explain.replay import Replay
from maxtext.tools.inspect_data.batches import with_progress
from maxtext.trainers.pre_train import frozen_weights, inputs, memory_check
from maxtext.trainers.pre_train.run_setup import start_devices

STEPS_BACK = 8  # The ordinary batch is from up to this many steps before the spike, so that it is not fresh in memory.
MOST_AHEAD = 64  # This many batches after the step to explain are tried, to find where the bad ones end.


def investigate(history: History, stretches: Sequence[Stretch], changes: Mapping[str, Any]) -> Explanation | None:
    """Explains a step. Every host must call this, and only the first gets the result."""
    with peers.ending_on_peer_failure(), registry.plugin_errors(), memory_check.running_out():
        devices, cpu_cores = start_devices(history.config)
        peers.check_same({"the steps to replay": [str(each.steps) for each in stretches]})
        investigation = _Investigation(history, changes)
        for stretch in stretches:
            with peers.synchronized_errors():
                slices = _slices(stretch, devices, changes)
                config = settings.fitted(stretch.config, stretch.layout, len(devices), slices, changes)
            steps, origin = stretch.steps, stretch.checkpoint or "the run's start"
            note(f"replaying steps {steps[0]:,} to {steps[-1]:,} from {origin}, on {len(devices)} device(s)")
            with ExitStack() as resources:
                config = settings.for_replay(config, stretch.checkpoint)
                try:
                    replay = Replay(config, devices, cpu_cores, resources)
                except Damaged as error:
                    if not (stretch.checkpoint and "load_full_state_path" in str(error)):
                        raise
                    raise Damaged(f"{error.__cause__} Restore it, or give another --checkpoint.") from error
                investigation.add(stretch, replay)
        peers.gather(None)
    return explanation(history, investigation.evidence, changes) if jax.process_index() == 0 else None


def _slices(stretch: Stretch, devices: Sequence[jax.Device], changes: Mapping[str, Any]) -> int:
    """Returns the number of slices. CPU and GPU devices are divided as the user asks, or else as the run's were."""
    as_run = len(devices) == stretch.layout.devices and not changes.keys() & settings.MESH
    if as_run and devices[0].platform == "cpu":
        return stretch.layout.slices
    asked = stretch.config if as_run and devices[0].platform == "gpu" else stretch.config.updated(settings.DEFAULT_MESH)
    return count_slices(asked.updated(changes), devices)


def _changed_inputs(stretch: Stretch, replay: Replay) -> set[str]:
    """Names what the replay has read that is not what the run had. Every host must call this."""
    program, data, saved = replay.setup.program, replay.setup.data, stretch.saved
    now = inputs.of_training(program.config, data.sources) | inputs.of_plugins(program.config)
    changed = {name for name, then in stretch.inputs.items() if now.get(name, then) != then}
    if not saved:
        return changed
    if inputs.MIXTURE not in stretch.inputs and inputs.TRAINING not in changed:  # A checkpoint lists the weights.
        keys = cursors.sources_key(saved.data) or "", cursors.SEPARATE_PACKING
        if any(saved.data.get(key) != data.identity.get(key) for key in keys):
            changed.add(inputs.MIXTURE)
    frozen = frozen_weights.fingerprints(program)
    if any(frozen.get(name, then) != then for name, then in saved.frozen_models.items()):
        changed.add(FROZEN)
    return changed


class _Investigation:
    """Collects the evidence of one stretch of steps after the other."""

    def __init__(self, history: History, changes: Mapping[str, Any]) -> None:
        self._history, self._changes, self.evidence = history, changes, Evidence()
        self._first = history.step if history.onset is None else history.onset  # Documents are scored from here on.
        usual = history.losses[self._first].usual if self._first in history.losses else 0.0
        self._usual = usual if math.isfinite(usual) else 0.0
        self._ordinary: tuple[int, Batch] | None = None

    def add(self, stretch: Stretch, replay: Replay) -> None:
        """Replays a stretch, and compares it with the log."""
        history, evidence, config, first = self._history, self.evidence, replay.setup.program.config, replay.step
        if first != stretch.steps.start:
            raise InputError(
                f"{history.run} has logged steps from {stretch.steps.start}, but what it began from is now at step "
                f"{first}. Give the step that it began from as load_full_state_path."
            )
        if history.onset in stretch.steps:
            self._train(replay, self._first)
            evidence.trial = self._trial(replay)
        self._train(replay, stretch.steps.stop)

        evidence.changed_inputs |= _changed_inputs(stretch, replay)
        on_cpu = jax.default_backend() == "cpu" and history.status.get("device_kind") == "cpu"
        # After any checkpoint, the job may have been restarted on other hardware or software.
        restarts = {int(path.name) + 1 for path in history.checkpoints}
        exact = set(stretch.steps) - restarts if self._computes_alike(stretch, replay) else set()
        replayed = {step: evidence.replayed[step] for step in stretch.steps}
        found = agreement.compare(history.logged, replayed, agreement.tolerances(config, on_cpu), exact)
        evidence.largest_gap = max(evidence.largest_gap, found.largest_gap)
        evidence.difference = evidence.difference or found.difference

    def _computes_alike(self, stretch: Stretch, replay: Replay) -> bool:
        """Returns whether the replay has the job's kind of chips, its mesh and its kernels."""
        same_chips = jax.devices()[0].device_kind == self._history.status.get("device_kind")
        same_kernels = not self._changes.keys() & settings.COMPUTING
        return same_chips and same_kernels and replay.setup.program.layout == stretch.layout

    def _train(self, replay: Replay, stop: int) -> None:
        """Trains the steps below `stop`. It keeps an ordinary batch, and the worst documents of the spike's steps."""
        documents, losses = Documents(replay.setup.data, self._usual), self._history.losses
        with closing(replay.ahead()) as reads:
            for step in with_progress(range(replay.step, stop), "Replaying"):
                with peers.synchronized_errors():
                    if not (found := next(reads, None)):
                        raise InputError(f"The data now ends before step {step}. Restore the files that the run read.")
                read = found[1]
                if step >= self._first:
                    self.evidence.documents += documents.worst(step, read, replay.token_losses(read.batch))
                is_ordinary = step < self._first and step in losses and not losses[step].is_high
                if is_ordinary and (not self._ordinary or step <= self._first - STEPS_BACK):
                    self._ordinary = step, read.batch
                self.evidence.replayed[step] = replay.train(read)

    def _trial(self, replay: Replay) -> Trial:
        """Scores an ordinary batch and the batches ahead, all with the weights with which the spike began."""
        limit, last_high = self._history.losses[self._first].limit, self._first
        ordinary = self._ordinary and (self._ordinary[0], replay.mean_loss(self._ordinary[1]))
        ahead, end = {}, self._history.step + MOST_AHEAD
        with closing(replay.ahead()) as reads:
            for step, read in itertools.islice(reads, end + 1 - self._first):
                ahead[step] = replay.mean_loss(read.batch)
                last_high = last_high if ahead[step] <= limit else step
                has_ended = step - last_high > outliers.LONGEST_PAUSE
                if has_ended or not Trial(ordinary, ahead).weights_are_good(self._usual):
                    break
        return Trial(ordinary, ahead, last_high, last_high == end, replay.beginning_phase)
