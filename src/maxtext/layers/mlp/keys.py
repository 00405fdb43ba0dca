"""The keys of the dense feed-forward part. Its activations and biases are those of experts too."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from maxtext.configs.fields import Name, Needs, NonNegative
from maxtext.layers.sizes import Sizes

Activation = Annotated[
    Literal["silu", "gelu", "relu", "relu2", "sigmoid", "linear"], BeforeValidator(lambda name: str(name).lower())
]


class MlpKeys(Sizes):
    feed_forward_type: Name
    feed_forward_pattern: Annotated[str, BeforeValidator(lambda value: str(value).upper()), Field(pattern="^[-DE]*$")]
    mlp_activations: Annotated[tuple[Activation, ...], Field(min_length=1, max_length=2)]
    mlp_bias: bool
    mlp_activations_limit: float
    swiglu_alpha: NonNegative
    swiglu_offset: float

    def needs(self) -> Needs:
        yield "sigmoid in mlp_activations", "sigmoid" in self.mlp_activations, "swiglu_alpha"
        yield "two mlp_activations", len(self.mlp_activations) == 2, "swiglu_offset"


@dataclass(frozen=True)
class MlpOptions:
    bias: bool = False
    limit: float = 0.0  # On the inputs of the activations: the gate's from above, and the other's from both sides.
    alpha: float = 0.0  # Positive: sigmoid stands for x * sigmoid(alpha * x).
    offset: float = 0.0  # Added to what the gate multiplies.


def mlp_options(config: MlpKeys) -> MlpOptions:
    alpha = config.swiglu_alpha if "sigmoid" in config.mlp_activations else 0.0
    offset = config.swiglu_offset if len(config.mlp_activations) == 2 else 0.0
    return MlpOptions(config.mlp_bias, max(config.mlp_activations_limit, 0.0), alpha, offset)
