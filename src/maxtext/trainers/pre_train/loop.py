"""The training loop.

Every host runs the same code. Whatever can stop one host is raised on all of them, so that all stop, and save, after
the same step. start_up.py builds the `Run` that the loop drives.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from maxtext.configs.schema import Config
from maxtext.errors import DataRanOut, Diverged, InputError, SaveFailed, Stopped, Unavailable, note
from maxtext.metrics import records
from maxtext.monitoring import goodput
from maxtext.runtime import peers
from maxtext.runtime.signals import stop_requests
from maxtext.trainers.pre_train import rewinder
from maxtext.trainers.pre_train.batch_reader import BatchReader
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.start_up import Run, open_run, prepare_to_train


def train(config: Config, shared: SharedSteps | None = None) -> None:
    """Starts or resumes a run, and trains it to its last step."""
    with open_run(config, shared=shared) as run:
        run.stop.signals = run.resources.enter_context(stop_requests())
        for _ in train_steps(run):
            pass


def train_steps(run: Run, with_records: bool = False) -> Generator[int, None, None]:
    """Trains, and yields each step's number once the step, and any evaluation or save after it, is under way.

    `with_records` waits for each step's record first. After a rewind, the numbers go back.
    """
    config, first_step = run.config, run.progress.first_step
    if first_step >= config.steps and not run.progress.evaluation_pending:
        note(f"this run has done {first_step} steps already. Raise {config.length_key} to go on.")
        return

    prepare_to_train(run)
    try:
        while True:
            try:
                yield from _train_and_save_on_errors(run, with_records)
                break
            except Diverged as error:
                rewinder.rewind(run, error)  # It raises if the run may not go back.
    except Diverged as error:
        run.outputs.set_status(records.DIVERGED, str(error))
        raise
    run.outputs.set_status(records.FINISHED)


def _train_and_save_on_errors(run: Run, with_records: bool) -> Iterator[int]:
    """Trains to the last step. If an error ends the run and leaves its state good, it saves that state first."""
    try:
        while True:
            try:
                with closing(_train_to_end(run)) as steps:
                    for step in steps:
                        if with_records:
                            run.outputs.log.flush()
                        yield step
                return
            except SaveFailed:  # A background save failed, and the state has moved on since. Save that, and go on.
                run.checkpoints.save_now()
    except (Stopped, InputError, DataRanOut, Unavailable):
        run.checkpoints.save_now()
        raise


def _train_to_end(run: Run) -> Generator[int, None, None]:
    """Trains from the present state to the last step, and waits until all outputs are written."""
    next_step = run.stepper.steps_done
    if run.progress.evaluation_pending:
        _evaluate(run, next_step - 1)
    for program, steps in run.setup.stages_from(next_step):
        yield from _train_stage(run, program, steps)
    run.checkpoints.wait()
    with peers.synchronized_errors():
        run.stop.check_outputs()


def _train_stage(run: Run, program: Program, steps: range) -> Iterator[int]:
    """Trains a range of steps that have one batch size."""
    with run.outputs.timer.spending(goodput.COMPILING):
        run.stepper.use(program)
    run.outputs.begin_stage(program, steps.start)
    with closing(BatchReader(run.setup, program, steps, run.progress, run.stop, run.outputs)) as reader:
        for step in steps:
            run.outputs.profiler.before(step, run.stepper.state)

            requested_at = time.perf_counter()
            read = reader.next(step)  # If any host must stop, this raises on all of them.
            loaded_at = time.perf_counter()

            stats = run.stepper.step(step, reader.feed.put_own(read.batch))
            run.progress.advance(program, read.cursor)
            stats |= reader.usage_stats(read) | reader.wait_stats(step)
            run.outputs.log.add(step, stats, requested_at, loaded_at)

            if run.setup.evaluator.is_due(step):
                _evaluate(run, step)
            try:
                run.checkpoints.save_if_due(step)
            except SaveFailed:  # The run goes on after another attempt, so this step counts too.
                yield step
                raise
            yield step
    run.outputs.log.flush()


def _evaluate(run: Run, step: int) -> None:
    """Runs the evaluations that are due after a step. If they are interrupted, the resumed run repeats them."""
    run.outputs.log.flush()
    try:
        with run.outputs.timer.spending(goodput.EVALUATING):
            state = run.stepper.state_for_evaluation()
            record = run.setup.evaluator.evaluate_due(step, state, partial(run.stop.check_on_all_hosts, step))
        run.outputs.log.amend(step, record)
    except (Stopped, Unavailable):
        run.progress.evaluation_pending = True
        raise
    run.progress.evaluation_pending = False
