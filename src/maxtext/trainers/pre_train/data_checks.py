"""Checks a run's training data, and tells the user what to expect of it."""

import jax

from maxtext.configs.data_settings import mixture_phase
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config
from maxtext.data import forecast, source_sizes, targets
from maxtext.data.mixing.usage import Meter
from maxtext.errors import InputError, RunError, note, warn
from maxtext.resume import rewinds
from maxtext.runtime import peers
from maxtext.trainers.pre_train.progress import Progress
from maxtext.trainers.pre_train.run_setup import RunSetup


def check_streams(setup: RunSetup) -> None:
    """Refuses a number of streams that does not divide each of the run's batch sizes."""
    for size in setup.batch_sizes.values():
        if size % setup.data.shards:
            raise InputError(f"document_streams must divide the batch of {size}. Use auto, or one of {divisors(size)}.")


def check_conversations(setup: RunSetup) -> None:
    """Refuses a data source whose conversations are mostly too long. Every host must call this."""
    with peers.synchronized_errors():
        if jax.process_index() == 0:
            source_sizes.check_conversations(setup.data.sources)


def check_first_targets(setup: RunSetup, progress: Progress) -> None:
    """Refuses a new run whose first batches have no target, before its step is compiled. Every host must call this."""
    config, first_step = setup.program.config, progress.first_step
    if not config.masks_targets or setup.data.config.skip_batches or progress.resumed_from:
        return
    program = setup.program_at(first_step)
    steps = min(config.steps - first_step, targets.MOST_STEPS_WITHOUT)
    cursor, feed = progress.cursor_before(first_step), setup.training_feed(program)
    if all(peers.gather(targets.are_lacking(setup.data, cursor, steps, program.layout.global_batch, feed.own))):
        raise InputError(f"The data has no target in the first {steps} step(s). {targets.advice(config)}")


class TargetCounter:
    """Fails a run that has had no target at all, or none for many steps. Every host sees the same counts."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps_without_targets = 0

    def add(self, step: int, count: int) -> None:
        """Takes the number of targets in a step's batch."""
        self._steps_without_targets = 0 if count else self._steps_without_targets + 1
        if self._steps_without_targets >= min(targets.MOST_STEPS_WITHOUT, self._config.steps):
            first = step + 1 - self._steps_without_targets
            raise RunError(f"Steps {first} to {step} had no target, and so no loss. {targets.advice(self._config)}")


def announce(setup: RunSetup, progress: Progress) -> None:
    """Prints the shares of a mixture, and warns if the data will not last. Every host must call this."""
    with peers.synchronized_errors():
        if progress.meter and jax.process_index() == 0:
            _announce(setup, progress, progress.meter)


def _announce(setup: RunSetup, progress: Progress, meter: Meter) -> None:
    config, data, sources = rewinds.applied(setup.program.config, progress.rewinds), setup.data, meter.sources
    sizes = source_sizes.estimate(sources)
    if len(sources) > 1:
        advice = ""
        if config.mixture_unit == "documents" and config.reads_documents:
            advice = ". The weights count documents, and mixture_unit=tokens makes them these shares"
        for phase in range(mixture_phase(config, progress.first_step, progress.tokens), len(config.mixture_phases) + 1):
            shares = zip(sources, forecast.shares(data, sizes, phase), strict=True)
            listed = ", ".join(f"{source.name} {share:.1%}" for source, share in shares if share)
            note(f"shares of tokens{_phase_start(config, phase)}: {listed}{advice}")
    if sources.template and not any(source.has_conversations() for source in sources):
        warn("use_sft=true, but a sample of the data has no messages, nor a prompt and a completion. Check the fields.")
    so_far = progress.first_step, progress.tokens, forecast.epochs_read(data, meter, progress.cursor)
    expected = forecast.forecast(config, data, sizes, setup.batch_sizes, so_far)
    if shortfall := forecast.shortfall(config, sources, sizes, expected):
        warn(shortfall)


def _phase_start(config: Config, phase: int) -> str:
    """Returns the words that say when a phase of the mixture begins. The first phase needs none."""
    if phase == 0:
        return ""
    start = config.mixture_phases[phase - 1]
    return f" from step {start.step}" if start.step else f" after {start.tokens:,} tokens"
