"""Where records go. Each writer is a context manager that gives a function of the step and its record."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from maxtext import storage
from maxtext.configs.schema import Run
from maxtext.errors import InputError, RunError, brief, cause, curable, warn
from maxtext.metrics.console import log_evaluation, log_line, progress_bar
from maxtext.metrics.json_lines import json_lines
from maxtext.metrics.report import Record, Writer


@contextmanager
def all_writers(config: Run, first_step: int, devices: int) -> Iterator[Writer]:
    with ExitStack() as stack:
        writers: list[Writer] = []
        if config.metrics_file:
            writers.append(stack.enter_context(json_lines(config, first_step)))
        if config.enable_tensorboard:
            writers.append(stack.enter_context(tensorboard(config, first_step)))
        if config.enable_wandb:
            writers.append(stack.enter_context(weights_and_biases(config)))
        on_terminal = sys.stderr.isatty() and sys.stdout.isatty()
        writers.append(stack.enter_context(progress_bar(config, first_step, devices)) if on_terminal else log_line)
        writers.append(log_evaluation)

        def write(step: int, record: Record) -> None:
            try:
                for writer in writers:
                    writer(step, record)
            except OSError as error:
                raise RunError(f"Writing the metrics of step {step} failed: {error}.") from error

        yield write


@contextmanager
def tensorboard(config: Run, first_step: int) -> Iterator[Writer]:
    """Not through SummaryWriter, whose thread dies on a full disk and leaves the loop waiting for it."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    def begin(step: int) -> Any:
        folder.mkdir(parents=True, exist_ok=True)
        # The library's name has whole seconds. The suffix keeps a file from replacing another, and sorts them.
        events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # At this mark, TensorBoard drops what earlier files have from this step on.
        events.write_event(Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START)))
        return events

    folder = config.tensorboard_dir
    events = storage.patiently(f"base_output_directory: {folder}", lambda: begin(first_step))

    @contextmanager
    def unless_passing() -> Iterator[None]:
        """On a mounted bucket, a flush is an upload. A file that fails can end in half an event, so it is left."""
        nonlocal events
        try:
            yield
        except OSError as error:
            if not curable(error):
                raise
            if events:
                warn(f"Writing to {folder} failed: {cause(error)}. TensorBoard will lack some steps.")
            events = None

    def write(step: int, record: Record) -> None:
        nonlocal events
        with unless_passing():
            if not events and step % config.log_period:
                return
            events = events or begin(step)
            for name, value in record.items():
                events.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
            if step % config.log_period == 0:
                events.flush()

    try:
        yield write
    finally:
        try:
            with unless_passing():
                if events:
                    events.close()
        except OSError as error:
            raise RunError(f"Writing to {folder} failed: {error}.") from error


@contextmanager
def weights_and_biases(config: Run) -> Iterator[Writer]:
    import wandb

    try:
        run = wandb.init(
            project=config.wandb_project_name,
            name=config.wandb_run_name or config.run_name,
            group=config.run_name,  # Its steps cannot go back, so each resume is a new run of one group.
            dir=config.run_directory,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),
        )
    except (wandb.Error, ValueError) as error:
        raise InputError(f"enable_wandb: {brief(error)} Run wandb login, or export WANDB_MODE=offline.") from error
    with run:
        yield lambda step, record: run.log(record, step=step)
