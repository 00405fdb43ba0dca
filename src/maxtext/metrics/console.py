"""Shows a run's progress on stderr: a line for each step, or a bar on a terminal."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from maxtext.configs.schema import Run
from maxtext.metrics import scores
from maxtext.metrics.report import Record, Writer

DIGITS = {"loss": 3, "lm_loss": 3, "perplexity": 3, "moe_lb_loss": 6, "mtp_loss": 3}  # In the order of the line.


def log_line(step: int, record: Record) -> None:
    """Prints a training step in the format of MaxText's log line, which scripts parse."""
    if "learning/total_weights" not in record:
        return
    losses = "".join(
        f", {name}: {record[f'learning/{name}']:.{digits}f}"
        for name, digits in DIGITS.items()
        if f"learning/{name}" in record
    )
    print(
        f"completed step: {step}, seconds: {record['perf/step_time_seconds']:.3f}, "
        f"TFLOP/s/device: {record['perf/per_device_tflops_per_sec']:.3f}, "
        f"Tokens/s/device: {record['perf/per_device_tokens_per_sec']:.3f}, "
        f"total_weights: {record['learning/total_weights']:.0f}{losses or ', no target'}",
        file=sys.stderr,
        flush=True,
    )


def log_evaluation(step: int, record: Record) -> None:
    """Prints the evaluation results in a record, if it has any."""
    for name, value in record.items():
        if name.endswith("/CE loss"):
            print(f"After train step {step}, {name}={value:.3f}", file=sys.stderr, flush=True)
    named = [name for name in record if name.startswith("eval/") and name.count("/") == 2]
    for start, names in itertools.groupby(named, key=lambda name: name.rpartition("/")[0]):
        metrics = [name for name in names if not name.endswith(scores.STDERR_SUFFIX)]
        shown = [f"{name.rpartition('/')[2]}={scores.format_score(record, name)}" for name in metrics]
        print(f"After train step {step}, {start}: {', '.join(shown)}", file=sys.stderr, flush=True)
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
    """Shows a progress bar, and yields the writer that updates it."""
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
            if "learning/total_weights" not in record:
                return
            speed = record["perf/per_device_tokens_per_sec"] * devices
            loss = f"loss {record['learning/loss']:.3f}" if "learning/loss" in record else "no target"
            bar.update(task, completed=step + 1, description=f"{loss}  {speed:,.0f} tokens/s")

        yield write
