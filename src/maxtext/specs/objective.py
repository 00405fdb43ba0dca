"""The contract of an objective, which says what a step minimizes. No JAX is imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxtext import registry
from maxtext.configs.schema import Config
from maxtext.layers.part import Output


@dataclass(frozen=True)
class Objective:
    """The next-token cross-entropy with its z-loss. A subclass adds terms to it, and can weigh it down."""

    config: Config
    options: Any = None  # The values of the plug-in's own keys.

    def cross_entropy_weight(self) -> float:
        """Returns the factor on the cross-entropy and its z-loss. They are logged without it."""
        return 1.0

    def frozen_models(self) -> Mapping[str, str]:
        """Returns a name and a path for each model that `forward` runs and does not train."""
        return {}

    def next_token_loss(self, prediction: Any, batch: Any, frozen: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns what one pass over the logits adds to a micro-batch's loss, and the sums that are logged."""
        total, sums = prediction.next_token_loss(batch, self.config.z_loss_multiplier)
        weight = self.cross_entropy_weight()
        return total if weight == 1 else total * weight, sums

    def batch_fields(self, batch: Any) -> Mapping[str, Any]:
        """Returns arrays for `forward`, made from the whole step's batch [micro-batch, sequence, token].

        Each is a scalar, or leads with [micro-batch, sequence], in which case `forward` gets one micro-batch of it.
        """
        return {}

    def forward(self, prediction: Any, batch: Any, fields: Mapping[str, Any], frozen: Mapping[str, Any]) -> Output:
        """Returns one micro-batch's further losses and metrics, which are averaged over the step's targets.

        `prediction` has the model's `hidden` and `logits`. `frozen` has the same for each frozen model, by its name.
        """
        return Output()


class Distillation(Objective):
    """The KL divergence from a teacher at a temperature, mixed with the cross-entropy as in Hinton et al. (2015)."""

    def cross_entropy_weight(self) -> float:
        return 1 - self.config.distill_alpha

    def frozen_models(self) -> Mapping[str, str]:
        return {"teacher": self.config.distill_teacher_path}

    def next_token_loss(self, prediction: Any, batch: Any, frozen: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        config = self.config
        return prediction.distillation_loss(
            batch, frozen["teacher"], config.distill_alpha, config.distill_temperature, config.z_loss_multiplier
        )


def objective_of(config: Config) -> Objective:
    if config.distill_teacher_path:
        return Distillation(config)
    kind = registry.get("objective", config.objective, config.plugins)
    return kind.thing(config, kind.parsed(config.plugin_options))
