"""The settings that are arguments of the compiled step, and not constants in it: the rates and the seed.

Jobs that differ only in these share one compiled step, in a sweep and in the compilation cache.
"""

from typing import Any, NamedTuple

import numpy as np

from maxtext import registry
from maxtext.configs.schema import Config
from maxtext.optimizers.schedules import Rates


class Hyperparameters(NamedTuple):
    rates: Rates
    seed: Any

    @classmethod
    def of(cls, config: Config) -> "Hyperparameters":
        return cls(Rates(*map(np.float32, Rates.of(config))), np.uint32(config.init_weights_seed))


def runtime_rates(config: Config) -> set[str]:
    """Returns the keys of the rates that reach the step only as arguments."""
    # A plug-in can read a rate from the config, which makes it a constant of the step.
    chosen = {"optimizer": config.opt_type, "schedule": config.lr_schedule_type, "objective": config.objective}
    has_plugin = any(registry.get(category, name, config.plugins).module for category, name in chosen.items())
    return set() if has_plugin else {"learning_rate", "muon_learning_rate"}
