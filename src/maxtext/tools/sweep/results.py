"""Reads the result of each run of a sweep from its folder, and ranks the results."""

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
from maxtext.tools.compare import ranking
from maxtext.tools.compare.runs import Run, read_run
from maxtext.tools.sweep import reuse
from maxtext.tools.sweep.grid import Point
from maxtext.tools.sweep.metric import choose_metric

WAITING = "not started"
SCORED = "eval/total_weights"
ROUNDING = 1e-6  # Values that are relatively so close can differ by the order of a float32 sum alone.
SEEDS = ("init_weights_seed", "data_shuffle_seed")
LENGTHS = ("steps", "total_tokens", "anneal_tokens")


class RunResult(NamedTuple):
    """The status of one run and, once it has finished, its metrics."""

    point: Point
    status: str
    message: str = ""
    metrics: Run | None = None  # Only a finished run has them.
    value: float | None = None

    @property
    def done(self) -> bool:
        """Whether the run has nothing left to train."""
        return self.status in (records.FINISHED, records.DIVERGED)

    @property
    def parameters(self) -> int:
        return counts.parameters(model_spec(self.point.config))

    def total(self, counter: str) -> float | None:
        """Returns the highest value of a counter, or None if the run has not finished."""
        return max(self.metrics[counter].values()) if self.metrics else None


def result_of(point: Point) -> RunResult:
    """Reads a run's result from its folder, and refuses a folder that was trained with other settings."""
    folder = point.config.run_directory
    if not (saved := records.config_of(folder)):
        return RunResult(point, WAITING)
    reuse.check_settings(point.config, saved)
    status, message = records.status_of(folder)
    return RunResult(point, status or WAITING, message, read_run(folder) if status == records.FINISHED else None)


def ranked(results: Sequence[RunResult], metric: str | None) -> tuple[str | None, list[RunResult]]:
    """Returns the ranking metric, if any run has finished, and the results with their values, the best first."""
    finished = [result.metrics for result in results if result.metrics]
    if not finished:
        return metric, list(results)
    configs = [result.point.config for result in results if result.metrics]
    known = [name for name in finished[0] if all(name in run for run in finished)]
    name = choose_metric(configs, known, metric)
    if name is None or name not in known:
        hint = suggestion(str(name), known) or f" They have {', '.join(x for x in known if 'loss' in x or 'acc' in x)}."
        raise InputError(f"--metric {name} is not in every run's metrics.{hint} The runs are kept.")

    reuse.check_alike(configs)
    if not name.startswith("perf/"):
        _check_same_tokens([result for result in results if result.metrics], name)

    def valued(result: RunResult) -> RunResult:
        if not result.metrics:
            return result
        points = ranking.curve(result.metrics, name, None)
        return result._replace(value=ranking.value_at(points, points[-1][0], name in ranking.TRAINING))

    return name, sorted(map(valued, results), key=lambda result: cost([result], name))


def cost(results: Sequence[RunResult], metric: str) -> float:
    """Returns the mean value of some runs as a sort key, for which lower is better.

    Accuracies, speeds and the goodput are negated, and a run with no value makes it infinite.
    """
    values = [result.value for result in results if result.value is not None]
    sign = -1 if metric.endswith(("/acc", "/acc_norm", "_per_sec", "/mfu", "/goodput")) else 1
    return sign * statistics.fmean(values) if len(values) == len(results) else math.inf


def grouped(results: Sequence[RunResult], by: Callable[[RunResult], Any]) -> list[list[RunResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[repr(by(result))].append(result)
    return list(groups.values())


def grouped_over_seeds(results: Sequence[RunResult], metric: str) -> list[list[RunResult]]:
    """Groups the runs that differ only in their seeds, and returns the best group first."""
    return sorted(
        grouped(results, lambda result: settings_without(result, SEEDS)), key=lambda group: cost(group, metric)
    )


def settings_without(result: RunResult, keys: Collection[str]) -> dict[str, Any]:
    """Returns a run's varied settings, other than `keys`."""
    return {key: value for key, value in result.point.settings.items() if key not in keys}


def edge_warnings(results: Sequence[RunResult], metric: str, linked: Collection[str]) -> list[str]:
    """Returns a warning for each numeric setting whose best value is the lowest or the highest that was tried.

    Each model, length and choice of the other settings is judged by itself. `linked` keys change together.
    """
    settings = [result.point.settings for result in results]
    numbers = [key for key in settings[0] if all(type(each[key]) in (int, float) for each in settings)]
    tuned = [key for key in numbers if key not in (*SEEDS, *LENGTHS, *linked) and not _is_size(results, key)]
    found = []
    for group in grouped(results, lambda result: settings_without(result, (*SEEDS, *tuned))):
        best, *others = grouped_over_seeds(group, metric)
        tied = any(math.isclose(cost(other, metric), cost(best, metric), rel_tol=ROUNDING) for other in others)
        if tied or cost(best, metric) == math.inf or not all(result.done for result in group):
            continue
        where = " ".join(f"{key}={best[0].point.typed[key]}" for key in settings_without(best[0], (*SEEDS, *tuned)))
        scope = f" for {where}" if where else ""
        for key in tuned:
            tried, value = {result.point.settings[key] for result in group}, best[0].point.settings[key]
            if len(tried) > 1 and value and value in (min(tried), max(tried)):  # Nothing is below 0.
                further = "higher" if value == max(tried) else "lower"
                found.append(
                    f"the best {key}, {value:g}, is at the edge of the grid{scope}. "
                    f"Add a {further} value: the runs so far are kept"
                )
    return found


def all_equal(results: Sequence[RunResult]) -> bool:
    """Returns whether several runs have values, and all of those are the same."""
    values = [result.value for result in results if result.value is not None]
    return len(values) > 1 and math.isclose(min(values), max(values), rel_tol=ROUNDING)


def _check_same_tokens(finished: Sequence[RunResult], metric: str) -> None:
    """Refuses runs whose devices, which no setting names, gave them other data to train on or to be scored on."""
    keys = (*LENGTHS, *Batching.model_fields, "load_full_state_path", "compile_topology", "compile_topology_num_slices")
    for group in grouped(finished, lambda result: [getattr(result.point.config, key) for key in keys]):
        if len({result.total(ranking.TOKENS) for result in group}) > 1:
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


def _is_size(results: Sequence[RunResult], key: str) -> bool:
    """Returns whether changing this key alone changes the number of parameters."""
    alike = grouped(results, lambda result: settings_without(result, [key]))
    return any(len({result.parameters for result in group}) > 1 for group in alike)
