"""Opens the metric writers. Each is a context manager that yields a function of the step and its record."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from maxtext import registry
from maxtext.configs.schema import Run
from maxtext.errors import InputError, RunError, Unavailable, cause, is_retryable, warn
from maxtext.metrics.console import log_evaluation, log_line, progress_bar
from maxtext.metrics.report import TIME, Record, Writer, send, without_time
from maxtext.storage import access


@contextmanager
def all_writers(config: Run, first_step: int, devices: int) -> Iterator[Writer]:
    """Yields one writer that sends each record to the console and to every writer that the config names."""
    with ExitStack() as stack:
        built_in = {
            "json_lines": config.metrics_file,
            "tensorboard": config.enable_tensorboard,
            "wandb": config.enable_wandb,
        }
        names = dict.fromkeys([*(name for name, enabled in built_in.items() if enabled), *config.metric_writers])
        writers = [stack.enter_context(_open_writer(name, config, first_step)) for name in names]
        on_terminal = sys.stderr.isatty() and sys.stdout.isatty()
        writers.append(stack.enter_context(progress_bar(config, first_step, devices)) if on_terminal else log_line)
        writers.append(log_evaluation)

        def write(step: int, record: Record) -> None:
            for writer in writers:
                send(writer, step, record)

        yield write


@contextmanager
def _open_writer(name: str, config: Run, first_step: int) -> Iterator[Writer]:
    """Opens a registered writer. A plug-in's writer is wrapped, so that its outages do not end the run."""
    kind = registry.get("metric_writer", name, config.plugins)
    opening = kind.call(config=config, first_step=first_step, options=kind.parsed(config.plugin_options))
    wrong_type = registry.fault(kind.thing, "it must yield a function of a step and its record")
    if not isinstance(opening, AbstractContextManager):
        raise wrong_type

    def guarded(step: int, record: Record) -> None:
        try:
            with registry.plugin_errors():
                write(step, dict(record))
        except Unavailable as error:  # A service that is out of reach must not cost the run.
            warn(f"{kind} lacks step {step}: {error}")
        except InputError as error:
            raise RunError(str(error)) from error

    with registry.plugin_errors(), ExitStack() as stack:
        try:
            write = stack.enter_context(opening)
        except RuntimeError as error:
            if str(error) != "generator didn't yield":
                raise
            write = None
        if not callable(write):
            raise wrong_type
        yield guarded if kind.module else write


@contextmanager
def tensorboard(config: Run, first_step: int) -> Iterator[Writer]:
    """Yields a writer of TensorBoard events.

    It avoids SummaryWriter, whose thread dies on a full disk and leaves the loop waiting for it.
    """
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
    events = access.with_retries(f"base_output_directory: {folder}", lambda: begin(first_step))

    @contextmanager
    def tolerating_transient_errors() -> Iterator[None]:
        """Abandons a file after a transient error, as it can end in half an event. On a mount, a flush uploads."""
        nonlocal events
        try:
            yield
        except OSError as error:
            if not is_retryable(error):
                raise
            if events:
                warn(f"Writing to {folder} failed: {cause(error)}. TensorBoard will lack some steps.")
            events = None

    def write(step: int, record: Record) -> None:
        nonlocal events
        with tolerating_transient_errors():
            if not events and step % config.log_period:
                return
            events = events or begin(step)
            wall_time = record.get(TIME, time.time())
            for name, value in without_time(record).items():
                events.write_event(Event(wall_time=wall_time, step=step, summary=scalar(name, value)))
            if step % config.log_period == 0:
                events.flush()

    try:
        yield write
    finally:
        try:
            with tolerating_transient_errors():
                if events:
                    events.close()
        except OSError as error:
            raise RunError(f"Writing to {folder} failed: {error}.") from error
