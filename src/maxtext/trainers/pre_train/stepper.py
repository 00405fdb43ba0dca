"""Holds the training state, and applies the compiled step to it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax

from maxtext import command
from maxtext.data.batch import Batch
from maxtext.runtime import peers
from maxtext.trainers.diloco.sync import FragmentKind, PendingSync
from maxtext.trainers.pre_train import overlap
from maxtext.trainers.pre_train.compiled_step import TrainStep
from maxtext.trainers.pre_train.program import Program, State
from maxtext.trainers.pre_train.start import Restored, random_state
from maxtext.trainers.pre_train.step_compiler import StepCompiler
from maxtext.trainers.state import TrainState


class Stepper:
    """Owns the training state, and the merge that streaming DiLoCo leaves from one step to the next."""

    def __init__(
        self, program: Program, compiler: StepCompiler, restored: Restored | None, resources: ExitStack
    ) -> None:
        """Starts from the `restored` state, or else from random weights. `program` has the full batch size."""
        self.compiler = compiler
        self._program = program
        self._variants: dict[PendingSync, TrainStep] = {}
        self._pending_merge = FragmentKind.NONE
        if restored:
            self.state = restored.state
        elif peers.is_multi_process() or not command.owns_process.is_set():
            # Hosts must run their programs in one order, and a caller's JAX settings hold only on its own thread.
            self.state = random_state(program)
        else:
            self._initializing = resources.enter_context(ThreadPoolExecutor(1)).submit(random_state, program)

    @cached_property
    def state(self) -> State:
        """The state after the last step. The first read waits for random weights, drawn while the step compiles."""
        return self._initializing.result()

    @property
    def steps_done(self) -> int:
        return int(self.state.step)

    def release(self) -> None:
        """Frees the state's memory on the devices, so that the state for `restart` is no second copy."""
        for array in jax.tree.leaves(jax.block_until_ready(self.state)):
            array.delete()

    def restart(self, restored: Restored | None) -> None:
        """Goes on from the `restored` state, or else from the run's random weights, with the same compiled steps."""
        self.state = restored.state if restored else random_state(self._program)
        self._pending_merge = FragmentKind.NONE

    def use(self, program: Program) -> None:
        """Switches to the step of another batch size, and compiles it if needed."""
        self._variants = self.compiler.variants(program)

    def step(self, number: int, batch: Batch) -> dict[str, Any]:
        """Dispatches one training step, and returns its statistics without waiting for them."""
        config = self._program.config
        transfers = overlap.transfers_in_step(config, number, self._pending_merge)
        if not self._pending_merge and transfers not in self._variants:
            transfers = overlap.NO_PENDING_MERGE
        self.state, stats = self._variants[transfers](self.state, batch)
        self._pending_merge = overlap.fragment_synced_after(config, number)
        return stats

    def finish_pending_sync(self) -> None:
        """Makes the merge that the last step left to the next one. Call it before reading the global weights."""
        if self._pending_merge:
            self.state = overlap.merge_function(self._program)(self.state)
            self._pending_merge = FragmentKind.NONE

    def state_for_evaluation(self) -> TrainState:
        """Returns a state whose `params` are the weights to evaluate."""
        self.finish_pending_sync()
        return self._program.for_evaluation(self.state)
