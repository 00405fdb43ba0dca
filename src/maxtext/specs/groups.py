"""Which weights are frozen, which decay, and by what each one's learning rate is multiplied."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from maxtext.configs.schema import Optimization
from maxtext.errors import InputError
from maxtext.layers.attention.spec import Attention
from maxtext.layers.stacks import all_weights, stacks
from maxtext.specs import counts, lora, mup
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import ROUTER_BIAS, matching, undecayed, weight_names


@dataclass(frozen=True)
class Groups:
    undecayed: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()
    rates: Mapping[str, float] = field(default_factory=dict)  # Factors on the learning rate,
    decays: Mapping[str, float] = field(default_factory=dict)  # and on the weight decay, which the rate multiplies.

    def rate(self, name: str) -> float:
        return self.rates.get(name, 1.0)

    def decay(self, name: str) -> float:
        return self.decays.get(name, 1.0)


def groups_of(config: Optimization, model: ModelSpec) -> Groups:
    """Returns the job's parameter groups. A weight that several patterns match takes the product of their factors."""
    rates = mup.rate_factors(config, model)
    decays = {name: 1 / factor for name, factor in rates.items()}  # A weight shrinks as fast at every width.
    for pattern, factor in config.learning_rate_multipliers.items():
        for name in matching(model, "learning_rate_multipliers", [pattern], config.weight_patterns_version):
            rates[name] = rates.get(name, 1) * factor
    exempt = undecayed(model, config.adamw_mask, config.weight_patterns_version)
    for name in lora.adapter_weights(model):  # An adapter is in the groups of its matrix.
        matrix = lora.matrix_of(name)
        exempt |= {name} if matrix in exempt else set()
        rates |= {name: rates[matrix]} if matrix in rates else {}
    frozen = frozen_weights(config, model)
    for stack, part in stacks(model).items() if config.use_qk_clip else ():
        clipped = part.clip_powers() if isinstance(part, Attention) else ()
        if frozen & {f"layers.{stack}.{name}" for name in clipped}:
            raise InputError(
                "use_qk_clip=true scales queries and keys that trainable_parameters_mask freezes. Keep one."
            )
    return Groups(exempt, frozen, rates, decays)


def frozen_weights(config: Optimization, model: ModelSpec) -> frozenset[str]:
    if not (patterns := config.trainable_parameters_mask):
        return lora.frozen(model)
    trained = matching(model, "trainable_parameters_mask", patterns, config.weight_patterns_version)
    return frozenset(weight_names(model)) - trained


def unused_when_frozen(config: Optimization, model: ModelSpec) -> list[str]:
    """Returns the settings that concern only frozen weights."""
    key, frozen = "learning_rate_multipliers", frozen_weights(config, model).difference(lora.adapters(model))
    concerns = {
        f"{pattern!r} of {key}": matching(model, key, [pattern], config.weight_patterns_version)
        for pattern in config.learning_rate_multipliers
    }
    if config.muon_learning_rate is not None and config.opt_type == "muon":
        concerns["muon_learning_rate"] = frozenset(name for name in weight_names(model) if mup.takes_muon(config, name))
    if config.routed_bias_update_rate:
        concerns["routed_bias_update_rate"] = frozenset([ROUTER_BIAS])
    return [setting for setting, weights in concerns.items() if weights <= frozen]


def trained_share(config: Optimization, model: ModelSpec) -> float:
    """Returns the share of the parameters that are trained, or under LoRA the adapters' size as such a share."""
    if model.lora:
        return lora.parameters(model) / counts.parameters(model)
    if not (frozen := frozen_weights(config, model)):
        return 1.0
    sizes = {name: entry.size * layers for name, (entry, layers) in all_weights(model).items()}
    return 1 - sum(sizes[name] for name in frozen) / counts.parameters(model)
