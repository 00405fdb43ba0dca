"""Moves weights between two parametrisations of one architecture, so that the model computes the same function."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from maxtext.layers.attention.spec import Attention
from maxtext.layers.moe.keys import RoutingSpec
from maxtext.layers.stacks import stacks
from maxtext.specs import lora
from maxtext.specs.model import ModelSpec, Scales
from maxtext.specs.names import weight_names


class Affine(NamedTuple):
    """Multiplies a weight by `times` and adds `plus`, in float32."""

    times: float = 1.0
    plus: float = 0.0

    def __call__(self, weight: Any) -> Any:
        return weight if self == Affine() else (weight.astype("float32") * self.times + self.plus).astype(weight.dtype)


def architecture(spec: ModelSpec) -> ModelSpec:
    """Returns the spec with every field neutralized in which two models can differ and still share weights."""
    fixed = spec.qk_norm == "rotated" or spec.attention_options.clip  # No weight can then take the scale of queries.
    # Nor can any take the scale of the logits, if the embedding is the only weight after the layers.
    logits = spec.scales.logits / spec.scales.embedding if spec.tied and not spec.final_norm else 1
    return replace(
        spec,
        scales=Scales(spec.scales.query if fixed else 1, 1, logits, 0),
        routing=RoutingSpec(),
        folded_query_scale=1,
        init_std=None,
        init_cutoff=0,
        dtype="",
        weight_dtype="",
        head_dtype="",
        stated_active_parameters=None,
        delta=spec.delta and replace(spec.delta, initial_steps=()),
        indexer_loss=None,
        mtp_depth=0,
        mtp_after_norm=False,
        width_ratio=1,
        lora=None,
    )


def conversions(source: ModelSpec, target: ModelSpec) -> dict[str, Affine]:
    """Returns, for each weight, the map from the source model's value to the target model's."""
    old, new = source.scales, target.scales
    embedding = old.embedding / new.embedding
    times = defaultdict(lambda: 1.0, embedding=embedding)
    # A factor on queries or logits goes into the last weight before them that is free to take it.
    for stack, part in stacks(target).items():
        for weight in part.query_weights() if isinstance(part, Attention) else ():
            times[f"layers.{stack}.{weight}"] = old.query / new.query
    logits = old.logits / new.logits / (embedding if target.tied else 1)
    times |= dict.fromkeys(
        ["final_norm.scale", "layers.mtp.final_norm.scale"] if target.final_norm else ["head"], logits
    )
    times |= {f"{name}.{lora.SCALE}": times[name] for name in lora.adapters(target)}
    return {
        name: Affine(times[name], old.gain_offset * times[name] - new.gain_offset if name.endswith(".scale") else 0.0)
        for name in (*weight_names(target), *lora.adapter_weights(target))
    }
