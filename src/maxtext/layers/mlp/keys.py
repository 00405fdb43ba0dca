"""The keys of the dense feed-forward part."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from maxtext.configs.fields import Name
from maxtext.layers.sizes import Sizes

Activation = Annotated[Literal["silu", "gelu", "relu", "linear"], BeforeValidator(lambda name: str(name).lower())]


class MlpKeys(Sizes):
    feed_forward_type: Name
    mlp_activations: Annotated[tuple[Activation, ...], Field(min_length=1, max_length=2)]
