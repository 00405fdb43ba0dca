"""Decides when a run saves, gathers what a checkpoint holds, and takes the lease on the run's folder."""

import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import jax

from maxtext.checkpoint import manifest, origin, record
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.schema import Config
from maxtext.data.mixing import remapping
from maxtext.errors import InputError
from maxtext.monitoring.goodput import SAVING
from maxtext.resume import rewinds
from maxtext.resume.saved_tokenizer import tokenizer_to_save
from maxtext.runtime import determinism, peers
from maxtext.runtime.watchdog import Watchdog
from maxtext.specs.layout import Layout
from maxtext.storage import access
from maxtext.storage.lease import Lease, file_of
from maxtext.trainers.pre_train.progress import Progress
from maxtext.trainers.pre_train.run_outputs import RunOutputs
from maxtext.trainers.pre_train.run_setup import RunSetup
from maxtext.trainers.pre_train.stepper import Stepper

if TYPE_CHECKING:
    from maxtext.checkpoint.store import Store


def take_lease(config: Config, resources: ExitStack) -> Lease | None:
    """Takes the lease on the first host, and checks that the others see it. A run without checkpoints needs none."""
    if not config.enable_checkpointing:
        return None
    folder = config.run_directory
    with peers.synchronized_errors():
        lease = resources.enter_context(closing(Lease(folder))) if jax.process_index() == 0 else None
    with peers.synchronized_errors():
        if not lease and not access.exists(file_of(folder)):
            raise InputError(f"The hosts do not share {folder}. Set base_output_directory to a bucket or a mount.")
    return lease


def has_exact_replicas(config: Config, platform: str, layout: Layout) -> bool:
    """Returns whether replicas must have the same bits, so that a difference between them is corruption."""
    if config.stop_on_replica_mismatch is not None:
        return config.stop_on_replica_mismatch
    # Each replica computes its own update. NVFP4 rounds with each device's own random bits, also where devices repeat
    # each other's work.
    rounds_apart = config.quantization == "te_nvfp4" and layout.size("tensor", "tensor_sequence") > 1
    return platform != "gpu" or (
        config.deterministic and determinism.holds(config.compile_xla_flags) and not rounds_apart
    )


class Checkpointer:
    """Saves a run's checkpoints, if it has any. Every host must call each method but `check` at the same point."""

    def __init__(
        self,
        setup: RunSetup,
        start: StartingPoint | None,
        lease: Lease | None,
        stepper: Stepper,
        progress: Progress,
        outputs: RunOutputs,
        watchdog: Watchdog,
    ) -> None:
        """Only the first host has a `start` and a `lease`."""
        self._setup, self._config, self._start, self._lease = setup, setup.program.config, start, lease
        self._stepper, self._progress, self._outputs, self._watchdog = stepper, progress, outputs, watchdog
        self._store: Store | None = None
        self.requested = False  # Whether the hosts have agreed to save after the next step.

    def open(self, resources: ExitStack, frozen_models: dict[str, int]) -> None:
        """Opens the run's checkpoint store, with the manifest and the files that every checkpoint gets.

        `frozen_models` has the fingerprint of each one's weights.
        """
        config, setup = self._config, self._setup
        if not config.enable_checkpointing:
            return
        from maxtext.checkpoint.store import Store  # Orbax takes a second to import.

        origin_files: dict[str, bytes] = {}
        about_data = {}
        with peers.synchronized_errors():
            if self._start:
                tokenizer, origin_files = tokenizer_to_save(config, self._actual_start(self._start))
                about_data = {"sources": remapping.described(setup.data), "tokenizer": tokenizer}
        as_read = rewinds.applied(config, self._progress.rewinds)
        description = manifest.describe(as_read, setup.identity, setup.program.layout.global_batch, origin_files)
        description |= about_data | {"evaluations": setup.evaluator.fingerprints}
        description |= {"frozen_models": frozen_models} if frozen_models else {}
        files = {f"{origin.FOLDER}/{name}": content for name, content in origin_files.items()}
        store = Store(
            config.checkpoint_dir,
            config,
            description,
            self._progress.first_step,
            files,
            self._outputs.monitor.save_ended,
            has_exact_replicas(config, setup.program.tuning.platform, setup.program.layout),
        )
        self._store = resources.enter_context(closing(store))

    def discard_from(self, step: int) -> None:
        """Removes the checkpoints that have trained on this step, if the run can go on without them."""
        assert self._store
        self._store.wait_without_retry()
        with peers.synchronized_errors():
            if self._lease:
                self._lease.check()
                rewinds.check_way_back(self._config, step)
        self._outputs.monitor.discarded(newest=self._store.discard_from(step))

    def restart(self) -> None:
        """Goes on after a rewind. The later checkpoints have its batches in their skip_batches."""
        assert self._store
        self._store.manifest["settings"]["skip_batches"] = self._setup.data.config.skip_batches
        self._store.start_at(self._progress.first_step)

    def save_if_due(self, step: int) -> None:
        """Starts a save in the background, if the config or a request asks for one after this step."""
        if self.requested or self._is_due(step):
            self._save(step, wait=False)

    def save_now(self) -> None:
        """Saves the present state, and returns once the checkpoint is committed."""
        self._save(self._stepper.steps_done - 1, wait=True)

    def wait(self) -> None:
        """Waits for the save that runs in the background, if there is one."""
        if self._store:
            with self._watchdog.pause(SAVING), self._outputs.timer.spending(SAVING):
                self._store.wait()

    def check(self) -> None:
        """Raises the failure of a save that runs in the background."""
        if self._store:
            self._store.check()

    def _is_due(self, step: int) -> bool:
        config = self._config
        if not config.enable_checkpointing:
            return False
        if step == config.steps - 1 and config.save_checkpoint_on_completion:
            return True
        if config.rewind_on_spikes and self._serves_rewinds(step):
            return True
        if step == 0:
            return config.save_checkpoint_on_start
        return step % config.checkpoint_period == 0

    def _serves_rewinds(self, step: int) -> bool:
        """Returns whether a rewind may need a checkpoint of this step.

        A branch's parent may prune the one that it began from. A spike may come back, and the steps before it need
        not be repeated once more.
        """
        progress = self._progress
        begins_branch = 0 < step == progress.first_step and not progress.resumed_from
        return begins_branch or any(step == last.step - 1 for last in progress.rewinds[-1:])

    def _save(self, step: int, wait: bool) -> None:
        # This raises if the step was not finite, and puts the step's record on disk before its checkpoint.
        self._outputs.log.flush()
        if not self._store or step < self._progress.first_step:
            return
        began, self.requested = time.perf_counter(), False
        self._stepper.finish_pending_sync()
        with (
            self._watchdog.pause(SAVING),  # A save has its own time limit.
            self._outputs.timer.spending(SAVING),
            self._outputs.monitor.saving(step),
        ):
            with peers.synchronized_errors():
                self._outputs.check()
                self._outputs.mirror.upload()
                if self._lease:
                    self._lease.check()
            cursor = self._progress.cursor_to_save()
            if spikes := self._progress.spikes:
                self._store.rewind_targets = spikes.rewind_targets(step + 1)
            averaged = self._stepper.state_for_evaluation().params if self._setup.program.optimizer.averages else None
            if self._store.save(step, self._stepper.state, cursor, averaged, wait):
                self._outputs.log.amend(step, {"perf/checkpoint_save_seconds": time.perf_counter() - began})

    def _actual_start(self, expected: StartingPoint) -> StartingPoint:
        """Looks the start up again if the run resumed from another step, as it does when the newest is damaged."""
        own_checkpoint = expected.path if expected.kind == "own" else None
        return expected if own_checkpoint == self._progress.resumed_from else record.starting_point(self._config)
