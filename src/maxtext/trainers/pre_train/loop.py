"""The training loop."""

import signal
import time
from contextlib import ExitStack, closing
from typing import Any, NoReturn

import jax

from maxtext.checkpoint import manifest
from maxtext.configs.files import user_path
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.errors import InputError, RunError, Stopped, brief, note
from maxtext.kernels import transformer_engine
from maxtext.metrics.profiler import Profiler
from maxtext.metrics.report import Reporter
from maxtext.metrics.writers import all_writers
from maxtext.parallel import hosts
from maxtext.trainers.pre_train import compiled_file
from maxtext.trainers.pre_train.evaluation import Evaluation
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.signals import stop_requests
from maxtext.trainers.pre_train.start import starting_point
from maxtext.trainers.pre_train.step_log import StepLog

UNEVALUATED = "unevaluated"  # Saved with the cursor when a signal cut an evaluation short. The resume makes it up.


def train(config: Config) -> None:
    program = Program(config, hosts.start(config))
    data, evaluation = Loader(config, "train", program.layout.global_batch), Evaluation(program)
    if config.te_overlap:
        transformer_engine.bootstrap(program.layout.size("tensor_sequence"))
    note(f"run {config.run_directory}\n{program}")
    if data.total_batches is not None and data.total_batches < config.steps:
        note(f"the data will run out after {data.total_batches} of {config.steps} steps. Raise num_epoch to go on.")
    try:
        _run(program, data, evaluation)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(f"The job does not fit: {brief(error)} train_compile says which settings help.") from error


def _run(program: Program, data: Loader, evaluation: Evaluation) -> None:
    config = program.config
    file = config.compiled_trainstep_file
    loaded = compiled_file.load(user_path(file), program) if file else None
    state, cursor = starting_point(program, data.identity)
    first = int(state.step)
    unevaluated = cursor.pop(UNEVALUATED, 0) and evaluation.due(first - 1)
    if first >= config.steps and not unevaluated:
        note(f"this run has done {first} steps already. Raise steps to go on.")
        return

    with ExitStack() as stack:
        enter = stack.enter_context
        signals = enter(stop_requests())
        profiler = enter(closing(Profiler(config, first)))
        store = enter(closing(_open_store(program, data))) if config.enable_checkpointing else None
        write = enter(all_writers(config, first, program.layout.devices)) if jax.process_index() == 0 else _unwritten
        log = enter(closing(StepLog(write, Reporter(config, program.spec, program.layout, program.chip).training)))
        batches = enter(closing(data.batches(cursor)))
        train_step = loaded or program.compile(program.trace_train_step().lower())
        if evaluation.held_out or evaluation.sets:
            _ = evaluation.compiled  # Now, so that an evaluation that does not fit shows before any training.

        def check_for_stop() -> None:
            if signals:
                _stopped(signals[0], config)

        def averaged() -> Any:
            return program.for_evaluation(state).params if program.optimizer.averages else None

        def save(step: int) -> None:
            log.flush()  # Raises if the step was not finite, and puts its record on disk before its checkpoint.
            began = time.perf_counter()
            if store and step >= first and store.save(step, state, cursor, averaged()):
                log.amend(step, {"perf/checkpoint_save_seconds": time.perf_counter() - began})

        def evaluate(step: int) -> None:
            nonlocal cursor
            log.flush()
            try:
                log.amend(step, evaluation.after(step, state, check_for_stop))
            except Stopped:
                cursor = cursor | {UNEVALUATED: 1}
                raise

        try:
            if unevaluated:
                evaluate(first - 1)
            for step in range(first, config.steps):
                check_for_stop()
                profiler.before(step, state)
                began = time.perf_counter()
                batch, cursor = next(batches, None) or _ran_out(step, config)
                loaded_at = time.perf_counter()
                state, stats = train_step(state, program.place(batch))
                log.add(step, stats, began, loaded_at)

                if evaluation.due(step):
                    evaluate(step)
                if store:
                    store.check()
                    if _checkpoint_due(step, config):
                        save(step)
            log.flush()
        except (Stopped, InputError, _DataRanOut):  # The state is good in each of these.
            save(int(state.step) - 1)
            raise


def _unwritten(step: int, record: Any) -> None:
    """One process writes the metrics."""


class _DataRanOut(RunError):
    pass


def _checkpoint_due(step: int, config: Config) -> bool:
    if step == config.steps - 1 and config.save_checkpoint_on_completion:
        return True
    return step % config.checkpoint_period == 0 if step else config.save_checkpoint_on_start


def _open_store(program: Program, data: Loader) -> Any:
    from maxtext.checkpoint.store import Store  # Orbax takes a second to import.

    description = manifest.describe(program.config, data.identity, program.layout.global_batch)
    return Store(program.config.checkpoint_dir, program.config, description)


def _stopped(number: int, config: Config) -> NoReturn:
    sequel = f"Continue with run_name={config.run_name}." if config.enable_checkpointing else "Checkpointing is off."
    raise Stopped(number, f"received {signal.Signals(number).name}. {sequel}")


def _ran_out(step: int, config: Config) -> NoReturn:
    raise _DataRanOut(
        f"The data ran out after {step} of {config.steps} steps, at the end of num_epoch={config.num_epoch}. "
        "Raise num_epoch and run again to continue, or lower steps."
    )
