"""Takes a run back to before a spike, from where it goes on without the batches at fault.

A rewind first removes the checkpoints that have trained on those batches, and only then is recorded. A run that is
killed before the record meets the same spike again, and one that is killed after it resumes as the rewind would.
"""

import time

import jax

from maxtext.checkpoint.steps import UNDONE
from maxtext.configs.data_settings import skipped_batches, skipped_before
from maxtext.errors import Diverged, warn
from maxtext.monitoring import goodput
from maxtext.resume import rewinds
from maxtext.resume.rewinds import Rewind
from maxtext.runtime import peers
from maxtext.storage.atomic import write_file
from maxtext.trainers.pre_train.spikes import Spiked
from maxtext.trainers.pre_train.start import restore
from maxtext.trainers.pre_train.start_up import Run


def rewind(run: Run, error: Diverged) -> None:
    """Goes back to before the spike that `error` reports, or raises if the run may not. Every host must call this."""
    config, setup, progress = run.config, run.setup, run.progress
    chosen = _choose(run, error)
    made = sum(not each.inherited for each in progress.rewinds)
    run.outputs.log.discard()
    with run.watchdog.pause("rewinding"), run.outputs.timer.spending(goodput.STARTING):
        if made >= config.max_rewinds:
            run.checkpoints.discard_from(chosen.spike_first_step)
            raise Diverged(
                f"{error.problem}, and the run has used its max_rewinds={config.max_rewinds}",
                f"It has no checkpoint from step {chosen.spike_first_step} on. Lower learning_rate, check the data or "
                "raise max_rewinds, and run again to resume from before the spike.",
            ) from error
        run.checkpoints.discard_from(chosen.step)
        _record(run, chosen, made + 1)

        run.stepper.release()
        restored = restore(setup.program, setup.identity, setup.data)
        run.stepper.restart(restored)
        progress.restart(restored, [*progress.rewinds, chosen])
        run.checkpoints.restart()
        run.outputs.restart()


def _choose(run: Run, error: Diverged) -> Rewind:
    """Returns the rewind for an error. It raises the error if rewinds are off, or if no training step has caused it."""
    detector, step = run.progress.spikes, run.outputs.log.unwritten_step
    if detector and isinstance(error, Spiked):
        spike = error.spike
    elif detector and step is not None:
        spike = detector.not_finite_at(step)
    else:
        raise error
    skipped, given = (skipped_batches(each.skip_batches) for each in (run.setup.data.config, run.config))
    chosen = detector.rewind_for(
        spike, error.problem, skipped, lambda step: run.setup.program_at(step).layout.global_batch
    )
    batches = chosen.batches - skipped_before(given, chosen.step)  # The user's own range at that step stays.
    while range(chosen.step, chosen.step + batches) in given:  # It would be taken for the same one.
        batches += 1
    chosen = chosen.model_copy(update={"batches": batches, "time": time.time()})
    return Rewind.model_validate(peers.from_first_host(chosen.model_dump()))


def _record(run: Run, chosen: Rewind, number: int) -> None:
    """Keeps the metrics that a rewind undoes, records the rewind, and tells the user."""
    config = run.config
    with peers.synchronized_errors():
        if jax.process_index() == 0:
            if undone := run.outputs.records_from(chosen.step):
                write_file(config.run_directory / UNDONE / f"{number}.jsonl", undone)
            rewinds.write(config, [*run.progress.rewinds, chosen])
    message = (
        f"{chosen.reason}. The run goes back, and skips {chosen.batches} batch(es) before step {chosen.step}. "
        f"This is rewind {number} of max_rewinds={config.max_rewinds}."
    )
    warn(message)
    run.outputs.alert("rewind", message)
