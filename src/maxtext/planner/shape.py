"""A model as the sums that the planner's formulas need."""

from dataclasses import dataclass
from functools import lru_cache

from maxtext.specs import counts
from maxtext.specs.model import ModelSpec


@dataclass(frozen=True)
class Shape:
    """Widths and weights are for the mean layer, under the names of remat policies."""

    model: ModelSpec
    layers: int
    total: int
    active: int
    tables: int  # The embedding and the output matrix.
    routed: int  # All routed experts.
    routed_share: float  # Of the layers.
    largest_layer: tuple[int, int]  # Its other weights, and its routed ones.
    widths: dict[str, float]  # What each tensor holds for a token.
    weights: dict[str, float]  # What each multiplies a token by.
    routed_weights: float  # The part of those that is in routed experts.
    dispatched: float  # What a token sends to its experts.
    routed_hidden: float  # The part of mlpwi_1 that is in routed experts.
    scanned_widths: dict[str, float]  # In a scan, where each layer has room for the tensors of every kind of mixer.
    delta_channels: int  # The keys and values of a KDA layer.

    @property
    def in_layers(self) -> int:
        """The weights that are neither tables nor routed."""
        return self.total - self.tables - self.routed


@lru_cache(maxsize=64)
def shape_of(model: ModelSpec) -> Shape:
    layers, width, moe, delta = len(model.layers), model.emb_dim, model.moe, model.delta
    share = {name: len(model.owners.get(name, ())) / layers for name in ("attention", "delta_attention", "mlp", "moe")}
    parts = {name: counts.part(name, model) for name in share if share[name]}

    keys, values = (delta.heads * delta.key_dim, delta.heads * delta.value_dim) if delta else (0, 0)
    query, gates = model.query_heads * model.head_dim, len(model.activations)
    hidden = share["mlp"] * model.mlp_dim + (share["moe"] * (moe.top_k * moe.mlp_dim + moe.shared_dim) if moe else 0)
    by_mixer = {  # Attention's, and KDA's.
        "query_proj": (query * (1 + model.attention_gate), keys + values),
        "key_proj": (model.kv_heads * model.head_dim, 2 * keys),
        "value_proj": (model.kv_heads * model.value_dim, values),
        "context": (model.query_heads * model.value_dim, values),
    }
    widths = {name: share["attention"] * a + share["delta_attention"] * d for name, (a, d) in by_mixer.items()}
    widths |= {"mlpwi_0": hidden * (gates - 1), "mlpwi_1": hidden, "out_proj": width, "mlpwo": width}
    scanned = widths | {name: bool(share["attention"]) * a + d for name, (a, d) in by_mixer.items()}
    scanned["context"] += values  # KDA's is in float32.
    mixer = sum(share[name] * parts[name].matrices for name in parts if name.endswith("attention"))
    unit = sum(share[name] * parts[name].matrices for name in parts if not name.endswith("attention")) / (gates + 1)
    out, qkv = widths["context"] * width, ("query_proj", "key_proj", "value_proj")
    weights = {name: (mixer - out) * widths[name] / sum(map(widths.__getitem__, qkv)) for name in qkv}
    weights |= {"out_proj": out, "mlpwi_0": unit * (gates - 1), "mlpwi_1": unit, "mlpwo": unit}

    expert = (gates + 1) * (moe.latent_dim or width) * moe.mlp_dim if moe else 0
    routed = expert * moe.experts if moe else 0
    largest = max(sum(parts[name]) for name in parts if name.endswith("attention"))
    largest += sum(parts["moe"]) - routed if moe else sum(parts["mlp"])
    return Shape(
        model=model,
        layers=layers,
        total=counts.parameters(model),
        active=counts.active_parameters(model),
        tables=(1 if model.tied else 2) * model.vocab_size * width,
        routed=routed * len(model.owners.get("moe", ())),
        routed_share=share["moe"],
        largest_layer=(largest, routed),
        widths=widths,
        weights=weights,
        routed_weights=share["moe"] * moe.top_k * expert if moe else 0,
        dispatched=share["moe"] * moe.top_k * (moe.latent_dim or width) if moe else 0,
        routed_hidden=share["moe"] * moe.top_k * moe.mlp_dim if moe else 0,
        scanned_widths=scanned,
        delta_channels=keys + values,
    )


flops_per_token = lru_cache(maxsize=64)(counts.flops_per_token)
