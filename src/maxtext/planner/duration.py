"""How long a whole run takes: its steps, checkpoints and evaluations, and the work that failures undo."""

import math
from typing import NamedTuple

from maxtext.configs.budget import batches
from maxtext.configs.schema import Config
from maxtext.planner.memory import checkpoint_bytes
from maxtext.planner.throughput import HOST_BYTES_PER_SECOND
from maxtext.planner.workload import Workload
from maxtext.specs.layout import Layout, eval_global_batch

SAVE_SECONDS = 2  # What a save holds the loop up for, whatever its size.
STORE_BYTES_PER_SECOND = 0.2e9  # From each device to a bucket.
MOST_FAILURES = 20  # Expected in one checkpoint period or restart. With more the run never ends, and exp overflows.


class Conditions(NamedTuple):
    """The failure rate, restart time and measured speed of the cluster that a job runs on."""

    chip_hours_per_failure: float = 50_000  # Llama 3 was stopped by 419 faults in 54 days on 16,384 GPUs.
    restart_minutes: float = 10
    speed: float | None = None  # Measured, over the planner's own.


class Duration(NamedTuple):
    """A run's seconds by cause, its best checkpoint period, and what the estimate leaves out."""

    seconds: dict[str, float]
    best_period: int  # Steps between checkpoints.
    uncounted: list[str]

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def duration(config: Config, layout: Layout, job: Workload, step: float, conditions: Conditions) -> Duration:
    """Estimates a run's duration, where failures come at random and each goes back to a checkpoint (Daly, 2006).

    `step` is the seconds of one training step.
    """
    rate = HOST_BYTES_PER_SECOND if config.async_checkpointing else STORE_BYTES_PER_SECOND
    save = SAVE_SECONDS + checkpoint_bytes(job) / rate
    seconds_between_failures = 3600 * conditions.chip_hours_per_failure / job.cluster.chips
    evaluating, uncounted = _evaluations(config, layout)
    batch_sizes = batches(config, layout.devices)  # The steps of a ramp-up are shorter.
    spans = zip(batch_sizes.items(), [*batch_sizes, config.steps][1:], strict=True)
    full_steps = sum(
        max(min(end, config.steps) - start, 0) * size / layout.global_batch for (start, size), end in spans
    )
    seconds = {"training": full_steps * step, "evaluations": evaluating * step, "checkpoints": 0.0, "failures": 0.0}
    if config.enable_checkpointing:
        stretches = max(config.steps / config.checkpoint_period, 1)
        seconds["checkpoints"] = stretches * save
        risk = min(sum(seconds.values()) / stretches / seconds_between_failures, MOST_FAILURES)
        restart = min(60 * conditions.restart_minutes / seconds_between_failures, MOST_FAILURES)
        seconds["failures"] = sum(seconds.values()) * (math.exp(restart) * math.expm1(risk) / risk - 1 if risk else 0)
    else:
        uncounted.append("failures, each of which starts the run again, as enable_checkpointing=false")
    best = min(math.sqrt(2 * save * seconds_between_failures) / step, config.steps)  # Young's rule.
    return Duration(seconds, max(int(float(f"{best:.2g}")), 1), uncounted)


def _evaluations(config: Config, layout: Layout) -> tuple[float, list[str]]:
    """Returns the evaluations' time in training steps, and a note on those whose size only their files tell.

    A forward pass counts as a third of a step.
    """
    times = int(config.holds_out_documents)
    if config.eval_interval > 0:
        times = len(range(config.eval_start_step, config.steps, config.eval_interval)) + 1
    has_data = config.has_held_out or config.holds_out_documents
    unknown = {
        "held-out data without eval_steps": times and config.eval_steps <= 0 and has_data,
        "eval_sets and eval_tasks": config.has_named_evals,
        "perplexity sets": config.olmo_ppl_eval_interval > 0,
    }
    names = [name for name, used in unknown.items() if used]
    eval_batches = -(-max(config.eval_steps, 0) * eval_global_batch(config, layout) // layout.eval_batch)
    steps = times * eval_batches * layout.eval_batch / layout.global_batch / 3
    if not names:
        return steps, []
    return steps, [f"evaluations on {', '.join(names)}, as no data is read here"]
