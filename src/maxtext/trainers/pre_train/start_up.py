"""Takes a run from its config to its first step.

Hosts wait for each other in most of these calls, so every host must make them in the same order.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import jax

from maxtext import registry
from maxtext.checkpoint import manifest, record, suitability
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.schema import Config
from maxtext.errors import note
from maxtext.monitoring import goodput
from maxtext.monitoring.monitor import Monitor
from maxtext.resume import held_out, rewinds, tokenization
from maxtext.resume.rewinds import Rewind
from maxtext.runtime import peers
from maxtext.runtime.watchdog import Watchdog
from maxtext.trainers.pre_train import data_checks, frozen_weights, kernel_check, memory_check, schedule
from maxtext.trainers.pre_train.checkpointer import Checkpointer, take_lease
from maxtext.trainers.pre_train.progress import Progress
from maxtext.trainers.pre_train.run_outputs import RunOutputs
from maxtext.trainers.pre_train.run_setup import RunSetup, set_up_run, start_devices
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.start import Restored, restore
from maxtext.trainers.pre_train.step_compiler import StepCompiler
from maxtext.trainers.pre_train.stepper import Stepper
from maxtext.trainers.pre_train.stop_conditions import StopConditions
from maxtext.trainers.pre_train.stored_settings import with_stored_settings


@dataclass(frozen=True)
class Run:
    """The objects that the training loop drives. Each holds its own share of the run's mutable state."""

    config: Config
    setup: RunSetup
    stepper: Stepper
    progress: Progress
    outputs: RunOutputs
    checkpoints: Checkpointer
    stop: StopConditions
    watchdog: Watchdog
    resources: ExitStack  # Closed when the run ends, the newest first.


@contextmanager
def open_run(config: Config, embedded: bool = False, shared: SharedSteps | None = None) -> Iterator[Run]:
    """Starts the devices, opens the data, takes the run's lease and restores its state.

    `embedded` lets a run inside the user's own program set up JAX as the command does.
    """
    with Monitor(config) as monitor, peers.ending_on_peer_failure(), registry.plugin_errors():
        devices, cpu_cores = start_devices(config, embedded)
        monitor.joined(jax.process_index(), jax.process_count())
        config, start = _resolve_config(config, len(devices))
        setup = set_up_run(config, devices, cpu_cores)
        with peers.synchronized_errors():
            if start:
                held_out.check_fraction(config, start, setup.data.sources)
                monitor.check_webhook(resumed=start.kind == "own")
        memory_check.for_state(setup.program)
        setup.program.bootstrap()
        with memory_check.running_out(), ExitStack() as resources:
            kernel_check.before_training(setup.program)
            yield _build_run(setup, start, shared or SharedSteps(), monitor, resources)
        peers.gather(None)  # The first host serves the others until all have finished.


def prepare_to_train(run: Run) -> None:
    """Checks the data, opens the outputs and compiles. A run that has no step left to train skips this."""
    setup, progress = run.setup, run.progress
    data_checks.check_conversations(setup)
    data_checks.check_first_targets(setup, progress)
    data_checks.announce(setup, progress)
    frozen_weights.load(setup.program, *setup.programs.values())
    fingerprints = frozen_weights.fingerprints(setup.program)
    frozen_weights.check_unchanged(setup.program, fingerprints, progress.resumed_from)
    # The store is first, as it refuses to start below a checkpoint, and the writers drop the records of later steps.
    run.checkpoints.open(run.resources, fingerprints)
    _announce_rewinds(run)
    run.outputs.open(run.resources)
    # Compiling now shows before any training that an evaluation or the full batch does not fit.
    with run.outputs.timer.spending(goodput.COMPILING):
        setup.evaluator.compile()
        if len(setup.programs) > 1 or progress.first_step == 0:
            run.stepper.compiler.variants(setup.program)
    jax.block_until_ready(run.stepper.state)
    run.outputs.timer.switch(goodput.OTHER)
    run.resources.enter_context(closing(run.watchdog)).start(run.config.hung_step_timeout)


def _resolve_config(config: Config, devices: int) -> tuple[Config, StartingPoint | None]:
    """Returns the config with all that a checkpoint decides, and on the first host, where the run starts."""
    config = with_stored_settings(config)  # This can pin the path to load, so the starting point is looked up after it.
    with peers.synchronized_errors():
        start = record.starting_point(config) if jax.process_index() == 0 else None
    config = schedule.resolve(config, devices, start)
    with peers.synchronized_errors():
        if start:
            suitability.check_start(start, config)
            tokenization.check_training(config, start)
            tokenization.check_frozen_models(config, start)
        if start and start.kind == "random":
            suitability.check_random_start(config)
    return config, start


def _build_run(
    setup: RunSetup, start: StartingPoint | None, shared: SharedSteps, monitor: Monitor, resources: ExitStack
) -> Run:
    program, config, watchdog = setup.program, setup.program.config, monitor.watchdog
    lease = take_lease(config, resources)
    with peers.synchronized_errors():
        resources.enter_context(monitor.publishing(config, lease))
    compiler = StepCompiler(shared, watchdog)
    with monitor.timer.spending(goodput.COMPILING):
        compiler.before_allocating_state(program)

    restored = restore(program, setup.identity, setup.data)
    stepper = Stepper(program, compiler, restored, resources)
    progress = Progress(setup, restored, _earlier_rewinds(setup, start, restored))
    if progress.first_step == 0:  # A later change of the batch size can leave the streams as they are.
        data_checks.check_streams(setup)

    outputs = RunOutputs(setup, progress, monitor)
    checkpoints = Checkpointer(setup, start, lease, stepper, progress, outputs, watchdog)
    stop = StopConditions(config, outputs, checkpoints, watchdog)
    return Run(config, setup, stepper, progress, outputs, checkpoints, stop, watchdog, resources)


def _earlier_rewinds(setup: RunSetup, start: StartingPoint | None, restored: Restored | None) -> list[Rewind]:
    """Returns the rewinds that a run starts with. Every host calls this, the first with `start`."""
    config, found = setup.program.config, []
    with peers.synchronized_errors():
        if start:
            found = rewinds.of_job(config, start, setup.identity, setup.program.layout.global_batch)
        if found and restored and restored.own_checkpoint:
            rewinds.check_not_undone(manifest.read(restored.own_checkpoint, config.plugins), found)
    return [Rewind.model_validate(each) for each in peers.from_first_host([each.model_dump() for each in found])]


def _announce_rewinds(run: Run) -> None:
    """Says which batches the run will skip for earlier rewinds, and records those that a new branch inherits."""
    config, progress = run.config, run.progress
    if ahead := [each for each in rewinds.in_force(progress.rewinds) if each.step >= progress.first_step]:
        whose = "the rewinds of load_full_state_path" if ahead[-1].inherited else config.run_directory / rewinds.RECORD
        note(f"batches {rewinds.as_text(each.skipped for each in ahead)} will be skipped, because of {whose}")
    with peers.synchronized_errors():
        if progress.rewinds and config.enable_checkpointing and jax.process_index() == 0:
            rewinds.write(config, progress.rewinds)
