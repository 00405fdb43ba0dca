"""Where records go. Each writer is a context manager that gives a function of the step and its record."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from maxtext.configs.schema import Run
from maxtext.errors import RunError, accessing
from maxtext.metrics.report import Record

Writer = Callable[[int, Record], None]


@contextmanager
def all_writers(config: Run, first_step: int, devices: int) -> Iterator[Writer]:
    with ExitStack() as stack:
        writers = []
        if config.metrics_file:
            writers.append(stack.enter_context(json_lines(config, first_step)))
        if config.enable_tensorboard:
            writers.append(stack.enter_context(tensorboard(config, first_step)))
        on_terminal = sys.stderr.isatty() and sys.stdout.isatty()
        writers.append(stack.enter_context(progress_bar(config, first_step, devices)) if on_terminal else log_line)

        def write(step: int, record: Record) -> None:
            try:
                for writer in writers:
                    writer(step, record)
            except OSError as error:
                raise RunError(f"Writing the metrics of step {step} failed: {error}.") from error

        yield write


def log_line(step: int, record: Record) -> None:
    """MaxText's line, which scripts parse."""
    print(
        f"completed step: {step}, seconds: {record['perf/step_time_seconds']:.3f}, "
        f"TFLOP/s/device: {record['perf/per_device_tflops_per_sec']:.3f}, "
        f"Tokens/s/device: {record['perf/per_device_tokens_per_sec']:.3f}, "
        f"total_weights: {record['learning/total_weights']:.0f}, loss: {record['learning/loss']:.3f}, "
        f"lm_loss: {record['learning/lm_loss']:.3f}, perplexity: {record['learning/perplexity']:.3f}"
        + (f", moe_lb_loss: {record['learning/moe_lb_loss']:.6f}" if "learning/moe_lb_loss" in record else ""),
        file=sys.stderr,
        flush=True,
    )
    _log_evaluation(step, record)


def _log_evaluation(step: int, record: Record) -> None:
    if "eval/avg_loss" in record:
        print(
            f"Completed eval after train step {step}, loss={record['eval/avg_loss']:.3f}, "
            f"perplexity={record['eval/avg_perplexity']:.3f}, total_weights={record['eval/total_weights']:.0f}, "
            f"avg_z_loss={record['eval/avg_z_loss']:.3f}",
            file=sys.stderr,
            flush=True,
        )


@contextmanager
def progress_bar(config: Run, first_step: int, devices: int) -> Iterator[Writer]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    with progress.Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as bar:
        task = bar.add_task("starting", total=config.steps, completed=first_step)

        def write(step: int, record: Record) -> None:
            speed = record["perf/per_device_tokens_per_sec"] * devices
            bar.update(
                task, completed=step + 1, description=f"loss {record['learning/loss']:.3f}  {speed:,.0f} tokens/s"
            )
            _log_evaluation(step, record)

        yield write


@contextmanager
def json_lines(config: Run, first_step: int) -> Iterator[Writer]:
    """A resumed run first drops the records of the steps that it will repeat."""
    path = Path(config.metrics_file).expanduser()
    with accessing(f"metrics_file={config.metrics_file}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab", buffering=0)
        if path.is_file():
            file.truncate(_bytes_before(path, first_step))

    def write(step: int, record: Record) -> None:
        file.write(json.dumps({"step": step, "run_name": config.run_name, **record}).encode() + b"\n")

    with file:
        yield write


def _bytes_before(path: Path, first_step: int) -> int:
    """Where the last whole record of a step before `first_step` ends."""
    end = 0
    with path.open("rb") as file:
        while first_step and (line := file.readline()).endswith(b"\n"):
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] >= first_step:
                    break
                end = file.tell()
    return end


@contextmanager
def tensorboard(config: Run, first_step: int) -> Iterator[Writer]:
    from tensorboardX import SummaryWriter

    with accessing(f"base_output_directory: {config.tensorboard_dir}"):
        # The suffix keeps a restart within the same second from overwriting the last process's file.
        summary = SummaryWriter(str(config.tensorboard_dir), purge_step=first_step, filename_suffix=f".{first_step}")

    def write(step: int, record: Record) -> None:
        for name, value in record.items():
            summary.add_scalar(name, value, step)
        if step % config.log_period == 0:
            summary.flush()

    with closing(summary):
        yield write
