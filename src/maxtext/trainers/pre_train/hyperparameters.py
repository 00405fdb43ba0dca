"""The settings that are arguments of the compiled step, and not constants in it: the rates and the seed.

Jobs that differ only in these share one compiled step, in a sweep and in the compilation cache.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext import registry
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch
from maxtext.optimizers.schedules import Rates
from maxtext.parallel.rules import Rules


class Hyperparameters(NamedTuple):
    rates: Rates
    seed: Any

    @classmethod
    def of(cls, config: Config) -> "Hyperparameters":
        return cls(Rates(*map(np.float32, Rates.of(config))), np.uint32(config.init_weights_seed))


def runtime_rates(config: Config) -> set[str]:
    """The keys of the rates that reach a step only through its dials."""
    # A plug-in's optimizer can read a rate from the config, which makes it a constant of the step.
    plugged = registry.get("optimizer", config.opt_type, config.plugins).module
    return set() if plugged else {"learning_rate", "muon_learning_rate"}


class TrainStep:
    """A compiled step with a job's dials, as a function of the state and the batch."""

    def __init__(self, compiled: jax.stages.Compiled, hyperparameters: Hyperparameters, rules: Rules) -> None:
        def placed(value: Any) -> jax.Array:
            return jax.make_array_from_callback((), rules.sharding(), lambda _: value)

        self.compiled, self.hyperparameters = (
            compiled,
            [jax.tree.map(placed, hyperparameters)] if takes_hyperparameters(compiled) else [],
        )

    def __call__(self, state: Any, batch: Batch) -> tuple[Any, Any]:
        return self.compiled(state, batch, *self.hyperparameters)


def takes_hyperparameters(compiled: jax.stages.Compiled) -> bool:
    return len(compiled.args_info[0]) > 2
