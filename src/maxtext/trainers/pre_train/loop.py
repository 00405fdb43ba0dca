"""The training loop."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import jax

from maxtext.checkpoint import manifest
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.errors import CommandError, InputError, RunError, Stopped, brief, note
from maxtext.metrics.profiler import Profiler
from maxtext.metrics.report import Record, evaluation_record, training_record
from maxtext.metrics.writers import all_writers
from maxtext.parallel import hosts
from maxtext.trainers.evaluate import evaluate
from maxtext.trainers.pre_train import compiled_file
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.signals import stop_requests
from maxtext.trainers.pre_train.start import starting_point
from maxtext.trainers.pre_train.step_log import StepLog
from maxtext.trainers.state import TrainState


def train(config: Config) -> None:
    program = Program(config, hosts.start(config))
    data = Loader(config, "train", program.layout.global_batch)
    held_out = Loader(config, "eval", program.layout.eval_batch) if config.eval_interval > 0 else None
    note(f"run {config.run_directory}\n{program}")
    if data.total_batches is not None and data.total_batches < config.steps:
        note(f"the data will run out after {data.total_batches} of {config.steps} steps. Raise num_epoch to go on.")
    try:
        _run(program, data, held_out)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"The job does not fit: {brief(error)} Lower rows_per_pass, or use remat_policy=full or more devices."
        ) from error


def _run(program: Program, data: Loader, held_out: Loader | None) -> None:
    config = program.config
    file = config.compiled_trainstep_file
    loaded = compiled_file.load(Path(file).expanduser(), program) if file else None
    state, cursor = starting_point(program, data.identity)
    first = int(state.step)
    if first >= config.steps:
        note(f"this run has done {first} steps already. Raise steps to go on.")
        return

    with ExitStack() as stack:
        enter = stack.enter_context
        stop = enter(stop_requests())
        profiler = enter(closing(Profiler(config, first)))
        store = enter(closing(_open_store(program, data))) if config.enable_checkpointing else None
        write = enter(all_writers(config, first, program.layout.devices))
        describe = partial(training_record, config, program.spec.owners.get("moe", ()), program.work)
        log = enter(closing(StepLog(write, describe)))
        batches = enter(closing(data.batches(cursor)))
        train_step = loaded or program.compile(program.trace_train_step().lower())
        evaluation = _evaluation(program, held_out) if held_out else None

        def save(step: int) -> None:
            log.flush()  # Raises if the step was not finite, and puts its record on disk before its checkpoint.
            if store and step >= first:
                store.save(step, state, cursor)

        for step in range(first, config.steps):
            profiler.before(step, state)
            began = time.perf_counter()
            try:
                if stop:
                    raise _stopped(stop[0], step, config)
                batch, cursor = next(batches, None) or _ran_out(step, config)
            except CommandError:
                save(step - 1)
                raise
            state, stats = train_step(state, program.place(batch))
            log.add(step, stats, began)

            if evaluation and step in range(config.eval_start_step, config.steps, config.eval_interval):
                try:
                    log.latest().update(evaluation(state))
                except InputError:
                    save(step)
                    raise
                log.flush()
            if store:
                store.check()
                if _checkpoint_due(step, config):
                    save(step)
        log.flush()


def _checkpoint_due(step: int, config: Config) -> bool:
    if step == config.steps - 1 and config.save_checkpoint_on_completion:
        return True
    return step % config.checkpoint_period == 0 if step else config.save_checkpoint_on_start


def _open_store(program: Program, data: Loader) -> Any:
    from maxtext.checkpoint.store import Store  # Orbax takes a second to import.

    description = manifest.describe(program.config, data.identity, program.layout.global_batch)
    return Store(program.config.checkpoint_dir, program.config, description)


def _evaluation(program: Program, held_out: Loader) -> Callable[[TrainState], Record]:
    eval_step = program.compile(program.trace_eval_step().lower())

    def run(state: TrainState) -> Record:
        with closing(held_out.batches({})) as batches:
            sums = evaluate(lambda batch: eval_step(state, program.place(batch)), (batch for batch, _ in batches))
        return evaluation_record(sums, program.config.z_loss_multiplier)

    return run


def _stopped(number: int, step: int, config: Config) -> Stopped:
    sequel = f"Continue with run_name={config.run_name}." if config.enable_checkpointing else "Checkpointing is off."
    return Stopped(number, f"{signal.Signals(number).name} after {step} steps. {sequel}")


def _ran_out(step: int, config: Config) -> Any:
    raise RunError(
        f"The data ran out after {step} of {config.steps} steps, at the end of num_epoch={config.num_epoch}. "
        "Raise num_epoch and run again to continue, or lower steps."
    )
