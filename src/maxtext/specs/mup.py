"""The maximal update parametrisation (muP, arXiv 2203.03466): how first values and rates follow the width.

Every size but the head's and the vocabulary's is taken to grow with the width. `model_spec` has the factors of the
forward pass, and docs/experiments.md has the table of all rules.
"""

from maxtext.configs.schema import Optimization
from maxtext.layers.delta_rule.spec import DeltaRule
from maxtext.layers.stacks import all_weights, stacks
from maxtext.specs.lora import is_factor
from maxtext.specs.model import ModelSpec

FIXED_DIMENSIONS = ("one", "tap", "choice", "head")  # These have a number for each expert or head, and not a vector.


def matrices(model: ModelSpec) -> dict[str, bool]:
    """Returns the weights that sum over a dimension which grows, each with whether its output grows too."""
    found = {}
    delta_stacks = tuple(f"layers.{name}." for name, part in stacks(model).items() if isinstance(part, DeltaRule))
    for name, (entry, _) in all_weights(model).items():
        # KDA's rank is a head's size.
        fixed = (*FIXED_DIMENSIONS, "rank") if name.startswith(delta_stacks) else FIXED_DIMENSIONS
        names = [each for each in entry.sizes if each != "expert"]
        if entry.multiplies and len(names) == 2:
            inputs, outputs = reversed(names) if names[0] == "one" else names
            if inputs not in fixed:
                found[name] = outputs not in fixed
    return found


def initial_factors(model: ModelSpec) -> dict[str, float]:
    """Returns factors on the standard first values, whose spread is 1 / sqrt(fan-in) or the constant init_std."""
    if model.width_ratio == 1:
        return {}
    standard = 0 if model.init_std else -0.5
    powers = {name: -0.5 if grows else -1 for name, grows in matrices(model).items()} | {"head": 0}
    return {name: model.width_ratio ** (power - standard) for name, power in powers.items()}


def rate_factors(config: Optimization, model: ModelSpec) -> dict[str, float]:
    """Returns factors on the learning rate, which keep an update's spectral norm at sqrt(outputs / inputs)."""

    def power(name: str, grows: bool) -> float:
        if config.opt_type != "muon" or not takes_muon(config, name):
            return -1
        return (0 if grows else -0.5) - (0.5 if config.muon_consistent_rms else 0)

    found = matrices(model) if model.width_ratio != 1 else {}
    return {name: model.width_ratio ** power(name, grows) for name, grows in found.items()}


def takes_muon(config: Optimization, name: str) -> bool:
    """Returns whether Muon updates this weight under opt_type=muon. The other weights take AdamW."""
    return (name.endswith("kernel") or is_factor(name)) and (config.muon_include_routers or ".router." not in name)
