"""Where records go. Each writer is a context manager that gives a function of the step and its record."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from maxtext.configs.schema import Run
from maxtext.errors import InputError, RunError, accessing, brief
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

    with accessing(f"base_output_directory: {config.tensorboard_dir}"):
        config.tensorboard_dir.mkdir(parents=True, exist_ok=True)
        # The suffix keeps a restart within the same second from overwriting the last process's file.
        events = EventsWriter(str(config.tensorboard_dir / "events"), f".{first_step}")
    # At this mark, TensorBoard drops what earlier processes wrote from this step on.
    events.write_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def write(step: int, record: Record) -> None:
        for name, value in record.items():
            events.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        if step % config.log_period == 0:
            events.flush()

    try:
        yield write
    finally:
        try:
            events.close()
        except OSError as error:
            raise RunError(f"Writing to {config.tensorboard_dir} failed: {error}.") from error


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
