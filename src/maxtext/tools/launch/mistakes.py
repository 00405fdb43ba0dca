"""Warns of settings that are allowed, and that hardly anyone would mean in a job that is paid for."""

import re
from collections.abc import Iterator

from maxtext.configs.files import Settings, is_set
from maxtext.configs.schema import Config
from maxtext.planner.trainer import Plan
from maxtext.tools.launch.containers import Container
from maxtext.tools.preflight import inputs

WASTED = 0.1  # The share of a run's days that a poor checkpoint_period may cost without a warning.


def likely(config: Config, given: Settings, in_pod: bool) -> Iterator[str]:
    """Yields a warning for each suspicious setting of the data or the schedule."""
    if config.dataset_type == "synthetic":
        yield "dataset_type=synthetic trains on random tokens. Set dataset_type, and name its files."
    if config.reuse_example_batch:
        yield "reuse_example_batch=true trains on one batch for ever."
    untouched = []
    if not is_set(given, config.length_key):
        untouched.append(f"steps={config.steps}")
    if not is_set(given, "learning_rate"):
        untouched.append(f"learning_rate={config.learning_rate:g}")
    if untouched and not config.anneal_tokens:
        yield f"the schedule has its default {' and '.join(untouched)}. Set what you mean."
    if not in_pod:
        return
    local = (each for each in inputs.of_data(config, "train") if not each.on_hub and "://" not in each.pattern)
    for key in dict.fromkeys(each.key for each in local if not each.pattern.startswith("/")):
        yield f"{key} is a relative path, and launch carries no data. Use a bucket or a --storage mount."


def of_mounts(config: Config, container: Container) -> Iterator[str]:
    """Yields a warning for each key with a path that the container does not mount."""
    for key, value in config:
        if isinstance(value, str) and key.endswith(("_file", "_files", "_path", "eval_sets", "eval_tasks")):
            paths = re.findall(r"(?:^|[,;=])\s*([/~][^,;]*)", value)
            if outside := [path for path in paths if not container.has(path)]:
                yield f"no mount has {outside[0]} of {key}. Unless the site mounts it, add it to --container-mounts."


def of_checkpoints(plan: Plan) -> str:
    """Returns a warning if another checkpoint_period would save much time, or else an empty string."""
    best = plan.at_best_period()
    if best.days > (1 - WASTED) * plan.days:
        return ""
    return (
        f"with checkpoint_period={plan.config.checkpoint_period}, saves and failures make it {plan.days:.3g} days. "
        f"With {best.config.checkpoint_period} it would take {best.days:.3g}."
    )
