"""Compiles each training step of a run once, and checks that it fits in memory."""

from maxtext.runtime import allocator
from maxtext.runtime.watchdog import Watchdog
from maxtext.storage import buckets
from maxtext.storage.paths import user_path
from maxtext.trainers.diloco.sync import PendingSync
from maxtext.trainers.pre_train import compiled_file, memory_check, overlap
from maxtext.trainers.pre_train.compiled_step import TrainStep
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.sharing import SharedSteps


class StepCompiler:
    """Keeps the compiled steps of a run: one for each batch size, or several under streaming DiLoCo."""

    def __init__(self, shared: SharedSteps, watchdog: Watchdog) -> None:
        self._shared, self._watchdog = shared, watchdog
        self._compiled: dict[Program, dict[PendingSync, TrainStep]] = {}

    def before_allocating_state(self, program: Program) -> None:
        """Loads compiled_trainstep_file, or compiles early if the state alone would take much of the memory."""
        if file := program.config.compiled_trainstep_file:
            step = compiled_file.load(buckets.local_copy(user_path(file)), program)
            memory_check.for_step(program, step.compiled)
            self._compiled[program] = {overlap.NO_PENDING_MERGE: step}
        elif memory_check.state_is_large(program):
            self.variants(program)

    def variants(self, program: Program) -> dict[PendingSync, TrainStep]:
        """Returns each compiled variant of a program's step. Every host must call this."""
        if program not in self._compiled:
            variants = overlap.step_variants(program)
            self._compiled[program] = {transfers: self._compile(variant) for transfers, variant in variants.items()}
        return self._compiled[program]

    def _compile(self, program: Program) -> TrainStep:
        with self._watchdog.pause("compiling"):
            compiled = self._shared.compiled(program)
        allocator.release_freed_memory()
        memory_check.for_step(program, compiled)
        return TrainStep(compiled, program)
