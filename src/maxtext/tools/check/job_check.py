"""Runs the checks of a job in order. Every host runs the same checks, and the first host reports."""

from collections.abc import Iterable

import jax

from maxtext.checkpoint import frozen
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.budget import sized
from maxtext.configs.schema import Config
from maxtext.errors import RunError, brief, out_of_memory
from maxtext.resume import tokenization
from maxtext.runtime import peers
from maxtext.storage.paths import user_path
from maxtext.tools.check import collectives, determinism, speed, store
from maxtext.tools.check.report import CheckReport, Row, row_of
from maxtext.trainers.pre_train import kernel_check, memory_check, remat_fallback
from maxtext.trainers.pre_train.compiled_step import TrainStep
from maxtext.trainers.pre_train.outcome import Outcome
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.run_setup import RunSetup, set_up_run, start_devices


def check_job(config: Config) -> None:
    """Runs every check and writes the report. It then raises a RunError if one has failed."""
    with peers.ending_on_peer_failure():
        job = _open(config)
        program = job.program
        kind = program.rules.mesh.devices.flat[0].device_kind
        report = CheckReport(kind, program.layout.devices, jax.process_count(), jax.__version__, str(program.tuning))
        _show(report.heading())
        _add(report, collectives.outcomes(program))  # First, as a kernel's trial needs them too.
        too_large = _too_large(program)
        if not too_large or program.tuning.platform != "cpu":  # An accelerator refuses a trial that is too large.
            _add(report, kernel_check.outcomes(program))
        _add(report, too_large)
        all_passed = not report.failures
        _add(report, [store.outcome(program.config)])
        if all_passed:
            _add(report, [_steps(job, report)])
        _show(report.ending())
        with peers.synchronized_errors():
            if config.report_file and jax.process_index() == 0:
                report.write(user_path(config.report_file))
        if report.failures:
            raise RunError("\n  ".join(["The check failed.", *map(str, report.failures)]))


def _open(config: Config) -> RunSetup:
    devices, offered = start_devices(config)
    with peers.synchronized_errors():
        pinned = frozen.pinned_teacher(config)
        tokenization.check_frozen_models(config, StartingPoint("random"))
    config = config.updated(peers.from_first_host(pinned))
    job = set_up_run(sized(config, len(devices)), devices, offered, writes=False)
    job.program.bootstrap()
    return job


def _too_large(program: Program) -> list[Outcome]:
    """Returns a failed outcome if the training state cannot fit, and otherwise none."""
    try:
        memory_check.for_state(program)
    except RunError as error:
        return [Outcome("steps", False, str(error))]
    return []


def _steps(job: RunSetup, report: CheckReport) -> Outcome:
    """Compiles and times the training step, and checks that it is deterministic. It adds the speed to `report`."""
    try:
        program, step = remat_fallback.compile_train_step(job.program)
        report.kernels = str(program.tuning)  # The remat policy may have fallen back.
        memory_check.for_step(program, step)
        run = TrainStep(step, program)
        report.speed = speed.measure(program, run, job.data)
        differing = determinism.differences(program, run, job.data)
    except RunError as error:
        return Outcome("steps", False, f"{error.problem}." if error.advice else error.problem)
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if out_of_memory(error):
            return Outcome("steps", False, f"they do not fit ({brief(error)})", "train_compile says what helps.")
        if peers.is_multi_process():  # A peer may have gone.
            raise
        return Outcome("steps", False, f"they do not run ({brief(error, 400)})")
    timed = f"all finite, {report.speed.step_seconds:.3g} s each over {report.speed.timed_steps}"
    if not differing:
        return Outcome("steps", True, f"{timed}. A step that ran twice gave the same bits")
    detail = f"{timed}. A step that ran twice gave different bits in {len(differing)} array(s), such as {differing[0]}"
    if program.tuning.platform == "gpu" and not program.config.deterministic:
        return Outcome("steps", True, f"{detail}, as deterministic=false allows")
    remedy = "Look for a faulty device, or a plug-in or a flag that adds in no fixed order."
    return Outcome("steps", False, detail, f"{remedy} On GPUs, deterministic=false accepts this.")


def _add(report: CheckReport, outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        report.checks.append(outcome)
        _show([row_of(outcome)])


def _show(rows: list[Row]) -> None:
    if jax.process_index() == 0:
        print(*(f"{label:<9}{text}" for label, text in rows), sep="\n", flush=True)
