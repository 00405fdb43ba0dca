"""What became of each run of a sweep, from its folder alone, and what the results say together."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from maxtext.configs.schema import Batching
from maxtext.errors import InputError, suggestion
from maxtext.metrics import records
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from maxtext.tools.compare import standing
from maxtext.tools.compare.runs import Run, read_run
from maxtext.tools.sweep import reuse
from maxtext.tools.sweep.grid import Point
from maxtext.tools.sweep.metric import chosen

WAITING, FAILED = "not started", "failed"
SCORED = "eval/total_weights"
ROUNDING = 1e-6  # Values that are relatively so close can differ by the order of a float32 sum alone.
SEEDS = ("init_weights_seed", "data_shuffle_seed")
LENGTHS = ("steps", "total_tokens", "anneal_tokens")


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
    reuse.check_settings(point.config, saved)
    status, message = records.status_of(folder)
    return Result(point, status or WAITING, message, read_run(folder) if status == records.FINISHED else None)


def ranked(results: Sequence[Result], metric: str | None) -> tuple[str | None, list[Result]]:
    """The metric, if any run has finished, and the results with their values, the best first."""
    finished = [result.metrics for result in results if result.metrics]
    if not finished:
        return metric, list(results)
    configs = [result.point.config for result in results if result.metrics]
    known = [name for name in finished[0] if all(name in run for run in finished)]
    if (name := chosen(configs, known, metric)) is None or name not in known:
        hint = suggestion(str(name), known) or f" They have {', '.join(x for x in known if 'loss' in x or 'acc' in x)}."
        raise InputError(f"--metric {name} is not in every run's metrics.{hint} The runs are kept.")

    reuse.check_alike(configs)
    if not name.startswith("perf/"):
        _check_same_tokens([result for result in results if result.metrics], name)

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
        tied = any(math.isclose(cost(other, metric), cost(best, metric), rel_tol=ROUNDING) for other in others)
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


def all_equal(results: Sequence[Result]) -> bool:
    """Whether several runs have values, and all of those are the same."""
    values = [result.value for result in results if result.value is not None]
    return len(values) > 1 and math.isclose(min(values), max(values), rel_tol=ROUNDING)


def _check_same_tokens(finished: Sequence[Result], metric: str) -> None:
    """Refuses runs whose devices, which no setting names, gave them other data to train on or to be scored on."""
    keys = (*LENGTHS, *Batching.model_fields, "load_full_state_path", "compile_topology", "compile_topology_num_slices")
    for group in grouped(finished, lambda result: [getattr(result.point.config, key) for key in keys]):
        if len({result.total(standing.TOKENS) for result in group}) > 1:
            raise InputError(
                "Runs with the same length and batch settings saw different numbers of tokens, as they had other "
                "devices, so they are not ranked. Set global_batch_size, and give the sweep another run_name."
            )
    scored = {x.total(SCORED) for x in finished if x.metrics and SCORED in x.metrics}
    if metric.startswith("eval/") and metric.count("/") == 1 and len(scored) > 1:
        raise InputError(
            f"The runs were scored on different held-out tokens ({SCORED}), so {metric} cannot rank them. "
            "Set eval_global_batch_size or eval_sets, and give the sweep another run_name."
        )


def _is_size(results: Sequence[Result], key: str) -> bool:
    alike = grouped(results, lambda result: without(result, [key]))
    return any(len({result.parameters for result in group}) > 1 for group in alike)
