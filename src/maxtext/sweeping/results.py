"""What became of each run of a sweep, from its folder alone, and what the results say together."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from maxtext.checkpoint.manifest import differences
from maxtext.comparison import standing
from maxtext.comparison.runs import Run, read_run
from maxtext.configs.budget import derived_keys
from maxtext.configs.schema import Batching, Config, Data, Diloco, Model, Optimization, Schedule
from maxtext.errors import InputError, suggestion
from maxtext.metrics import records
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from maxtext.sweeping.grid import Point

WAITING, FAILED = "not started", "failed"
SEEDS = ("init_weights_seed", "data_shuffle_seed")
LENGTHS = ("steps", "total_tokens", "anneal_tokens")
OF_THE_RESULT = {key for group in (Model, Optimization, Data, Diloco) for key in group.model_fields}
OF_THE_RESULT |= {"quantization", "load_parameters_path", "load_full_state_path"}
# A run settles these itself, or launch rewrites them.
OF_THE_RESULT -= {"document_streams", "packing_window", "read_repeated_files", "plugins", "model_name"}
OF_THE_RESULT -= {"num_epoch", "max_bad_records", "grain_worker_count", "data_cache_dir"}  # Nor do these change one.


class Result(NamedTuple):
    point: Point
    status: str
    message: str = ""
    metrics: Run | None = None  # Of a finished run.
    value: float | None = None

    @property
    def done(self) -> bool:
        """Whether there is nothing left to train."""
        return self.status in (records.FINISHED, records.DIVERGED)

    @property
    def parameters(self) -> int:
        return counts.parameters(model_spec(self.point.config))

    def total(self, counter: str) -> float | None:
        return max(self.metrics[counter].values()) if self.metrics else None


def result_of(point: Point) -> Result:
    """It refuses a folder that other settings have filled."""
    folder = point.config.run_directory
    if not (saved := records.config_of(folder)):
        return Result(point, WAITING)
    if changed := differences(sorted(OF_THE_RESULT - _derived(point.config)), saved, point.config):
        raise InputError(f"{folder} was trained with {changed}. Use those values, or give the sweep another run_name.")
    status, message = records.status_of(folder)
    return Result(point, status or WAITING, message, read_run(folder) if status == records.FINISHED else None)


def ranked(results: Sequence[Result], metric: str | None) -> tuple[str | None, list[Result]]:
    """The metric, if any run has finished, and the results with their values, the best first."""
    finished = [result.metrics for result in results if result.metrics]
    if not finished:
        return metric, list(results)
    name = metric or standing.ranking_metric(finished)
    if not name or not all(name in run for run in finished):
        known = [name for name in finished[0] if all(name in run for run in finished)]
        hint = suggestion(str(name), known) or f" They have {', '.join(x for x in known if 'loss' in x or 'acc' in x)}."
        raise InputError(f"--metric {name} is not in every run's metrics.{hint} The runs are kept.")

    def valued(result: Result) -> Result:
        if not result.metrics:
            return result
        points = standing.curve(result.metrics, name, None)
        return result._replace(value=standing.value_at(points, points[-1][0], name in standing.TRAINING))

    return name, sorted(map(valued, results), key=lambda result: cost([result], name))


def cost(results: Sequence[Result], metric: str) -> float:
    """Of runs that differ in their seeds: lower is better. Accuracies and speeds are better when higher."""
    values = [result.value for result in results if result.value is not None]
    sign = -1 if metric.endswith(("/acc", "/acc_norm", "_per_sec", "/mfu")) else 1
    return sign * statistics.fmean(values) if len(values) == len(results) else math.inf


def grouped(results: Sequence[Result], by: Callable[[Result], Any]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[repr(by(result))].append(result)
    return list(groups.values())


def over_seeds(results: Sequence[Result], metric: str) -> list[list[Result]]:
    """Those that differ only in their seeds, the best first."""
    return sorted(grouped(results, lambda result: without(result, SEEDS)), key=lambda group: cost(group, metric))


def without(result: Result, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in result.point.settings.items() if key not in keys}


def edges(results: Sequence[Result], metric: str, linked: Collection[str]) -> list[str]:
    """A sentence for each number whose best value is its lowest or highest, for each model, length and other choice."""
    settings = [result.point.settings for result in results]
    numbers = [key for key in settings[0] if all(type(each[key]) in (int, float) for each in settings)]
    tuned = [key for key in numbers if key not in (*SEEDS, *LENGTHS, *linked) and not _is_size(results, key)]
    found = []
    for group in grouped(results, lambda result: without(result, (*SEEDS, *tuned))):
        best, *others = over_seeds(group, metric)
        tied = any(cost(other, metric) == cost(best, metric) for other in others)
        if tied or cost(best, metric) == math.inf or not all(result.done for result in group):
            continue
        where = " ".join(f"{key}={best[0].point.typed[key]}" for key in without(best[0], (*SEEDS, *tuned)))
        for key in tuned:
            tried, value = {result.point.settings[key] for result in group}, best[0].point.settings[key]
            if len(tried) > 1 and value and value in (min(tried), max(tried)):  # Nothing is below 0.
                further = "higher" if value == max(tried) else "lower"
                found.append(
                    f"the best {key}, {value:g}, is at the edge of the grid{f' for {where}' * bool(where)}. "
                    f"Add a {further} value: the runs so far are kept"
                )
    return found


def unfair(results: Sequence[Result]) -> list[str]:
    """A sentence if runs with the same budget and batch saw different tokens, or if all have one value."""
    done, keys = [x for x in results if x.value is not None], (*LENGTHS, *Batching.model_fields, "load_full_state_path")
    groups = grouped(done, lambda result: [getattr(result.point.config, key) for key in keys])
    if any(len({result.total(standing.TOKENS) for result in group}) > 1 for group in groups):
        return ["the runs saw different numbers of tokens, as they had other devices. global_batch_size prevents that"]
    same = len(done) > 1 and len({result.value for result in done}) == 1
    return ["every run has the same value, so what the sweep varies has no effect on this metric"] * same


def _is_size(results: Sequence[Result], key: str) -> bool:
    alike = grouped(results, lambda result: without(result, [key]))
    return any(len({result.parameters for result in group}) > 1 for group in alike)


def _derived(config: Config) -> set[str]:
    """The keys whose values a run works out from others."""
    keys = derived_keys(config)
    if not config.per_device_batch_size:
        keys.add("per_device_batch_size")
    if config.anneal_tokens:  # Its schedule comes from the checkpoint.
        keys |= {key for key in Schedule.model_fields if not key.startswith(("anneal_", "wsd_decay_style"))}
        keys.add("muon_learning_rate")
    return keys
