"""The keys of a mixture of experts, their checks, and what they mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

from maxtext.configs.fields import Count, Group, Integer, Name, Natural, Needs, Positive
from maxtext.layers.mlp.keys import MlpKeys
from maxtext.registry import Use

HASH_MOE = "hash_moe"  # The stack of the mixtures of experts that have hash routing.


class ExpertKeys(MlpKeys):
    num_experts: Count
    num_experts_per_tok: Count
    base_moe_mlp_dim: Integer
    first_num_dense_layers: Natural
    first_num_hash_layers: Natural
    interleave_moe_layer_step: Count
    shared_experts: Natural
    base_shared_mlp_dim: Integer
    shared_expert_gate: bool
    moe_latent_dim: Natural
    moe_latent_bias: bool
    routed_mlp_bias: bool
    router_type: Name
    routed_score_func: Literal["", "softmax", "sigmoid", "sqrtsoftplus"]
    norm_topk_prob: bool
    routed_scaling_factor: Positive | None
    routed_bias: bool
    routed_bias_form: Literal["choice", "logits"]
    n_routing_groups: Integer
    topk_routing_group: Integer
    routed_weights_on_input: bool
    moe_beside_mlp: bool

    @property
    def moe_mlp_dim(self) -> int:
        return self.base_moe_mlp_dim * self._growth(0) if self.base_moe_mlp_dim > 0 else self.mlp_dim

    @property
    def shared_mlp_dim(self) -> int:
        usual = self.mlp_dim if self.moe_beside_mlp else self.moe_mlp_dim
        return self.base_shared_mlp_dim * self._growth(0) if self.base_shared_mlp_dim > 0 else usual

    @property
    def feed_forward_letters(self) -> str:
        """Each layer's feed-forward block: D for a dense one, E for experts and - for none.

        Without feed_forward_pattern, the last of each interleave_moe_layer_step layers has experts, except among the
        first dense layers.
        """
        numbers = range(self.num_decoder_layers)
        if pattern := self.feed_forward_pattern:
            return "".join(pattern[number % len(pattern)] for number in numbers)
        step = self.interleave_moe_layer_step
        first = self.first_num_dense_layers // step * step + step - 1
        routed = numbers[first::step] if self.num_experts > 1 else ()
        return "".join("E" if number in routed else "D" for number in numbers)

    @property
    def feed_forward_kinds(self) -> list[str | None]:
        """The registered name of each layer's feed-forward block, or None where a layer has none."""
        return [{"D": self.feed_forward_type, "E": "moe"}.get(letter) for letter in self.feed_forward_letters]

    @property
    def routed_layers(self) -> tuple[int, ...]:
        return tuple(number for number, letter in enumerate(self.feed_forward_letters) if letter == "E")

    @property
    def has_dense_layers(self) -> bool:
        return "D" in self.feed_forward_letters

    def problems(self) -> Iterator[str]:
        return _problems(self, cast(Routing, self))  # A whole config has both groups.

    def needs(self) -> Needs:
        return _needs(self)


EXPERT_KEYS = [key for key in ExpertKeys.model_fields if key not in MlpKeys.model_fields]


class Routing(Group):
    capacity_factor: float
    use_random_routing: bool
    emo_min_document_expert_pool: Natural
    emo_max_document_expert_pool: Natural
    emo_eval_document_expert_pool: Count | None
    emo_eos_rule: Literal["ends", "opens"]
    eos_token_id: Natural | None


def _problems(config: ExpertKeys, routing: Routing) -> Iterator[str]:
    if config.num_experts_per_tok > config.num_experts:
        yield f"num_experts_per_tok={config.num_experts_per_tok} must not exceed num_experts={config.num_experts}."
    elif config.feed_forward_pattern and bool(config.routed_layers) != (config.num_experts > 1):
        yield "An E in feed_forward_pattern and num_experts above 1 need each other. Set both, or neither."
    elif config.num_experts > 1 and not config.routed_layers:
        all_dense = config.first_num_dense_layers >= config.num_decoder_layers
        key = "first_num_dense_layers" if all_dense else "interleave_moe_layer_step"
        yield f"{key}={getattr(config, key)} leaves no layer for the experts. Lower it."
    if config.num_experts > 1 and (groups := config.n_routing_groups) > 1:
        size, uneven = divmod(config.num_experts, groups)
        if uneven or size < 2:
            yield f"n_routing_groups={groups} must divide num_experts={config.num_experts} into groups of 2 or more."
        elif not config.num_experts_per_tok / size <= config.topk_routing_group <= groups:
            fewest = -(-config.num_experts_per_tok // size)
            yield f"topk_routing_group={config.topk_routing_group} must be from {fewest} to n_routing_groups={groups}."
        elif routing.emo_max_document_expert_pool:
            yield "n_routing_groups and EMO's pools can together leave a token no expert. Turn one off."
    if config.routed_layers and 0 < config.first_num_hash_layers <= config.routed_layers[0]:
        yield (
            f"first_num_hash_layers={config.first_num_hash_layers} covers only layers without experts. "
            f"Set it to 0, or above {config.routed_layers[0]}."
        )
    if config.num_experts > 1 and config.moe_beside_mlp and not config.shared_experts:
        yield "moe_beside_mlp=true needs shared_experts=1, which is that MLP."
    if (
        config.num_experts > 1
        and config.routed_bias
        and config.routed_bias_form == "logits"
        and config.router_type != "linear"
    ):
        yield f"routed_bias_form=logits is for router_type=linear, and this is {config.router_type}. Change one."
    if routing.emo_min_document_expert_pool or routing.emo_max_document_expert_pool:
        yield from _pool_problems(config, routing)


def _pool_problems(config: ExpertKeys, routing: Routing) -> Iterator[str]:
    keys = [f"emo_{which}_document_expert_pool" for which in ("min", "max", "eval")]
    for key in keys:
        size = getattr(routing, key)
        if size is not None and not config.num_experts_per_tok <= size <= config.num_experts:
            yield (
                f"{key}={size} must be from num_experts_per_tok={config.num_experts_per_tok} "
                f"to num_experts={config.num_experts}."
            )
            return
    if routing.emo_min_document_expert_pool > routing.emo_max_document_expert_pool:
        yield f"{keys[0]} must not exceed {keys[1]}."


def _needs(config: ExpertKeys) -> Needs:
    own = set(EXPERT_KEYS) - {"num_experts", "num_experts_per_tok"}
    yield "num_experts above 1", config.num_experts > 1, " ".join([*own, "capacity_factor", "use_random_routing"])
    yield 'feed_forward_pattern=""', not config.feed_forward_pattern, "first_num_dense_layers interleave_moe_layer_step"
    blocks = "mlp_bias mlp_activations mlp_activations_limit use_post_ffw_norm"
    yield "a D or an E in feed_forward_pattern", any(config.feed_forward_kinds), blocks
    yield "shared_experts", config.shared_experts > 0, "base_shared_mlp_dim shared_expert_gate"
    yield "moe_latent_dim", config.moe_latent_dim > 0, "moe_latent_bias"
    yield "mlp_bias=true", config.mlp_bias, "routed_mlp_bias"
    yield "routed_bias=true", config.routed_bias, "routed_bias_form"
    learned = any(number >= config.first_num_hash_layers for number in config.routed_layers)
    balancing = "load_balance_loss_weight router_z_loss_weight routed_bias_update_rate use_random_routing"
    yield "experts beyond first_num_hash_layers", learned or not config.routed_layers, balancing
    yield "n_routing_groups above 1", config.n_routing_groups > 1, "topk_routing_group"


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    mlp_dim: int
    shared_dim: int
    latent_dim: int
    score_function: str  # "softmax", "sigmoid" or "sqrtsoftplus"
    normalize: bool
    scale: float
    bias: bool  # Whether a bias that is not trained shifts the choice of experts.
    router: Use
    logit_bias: bool = False
    groups: tuple[int, int] | None = None  # Their number, and how many of them a token may choose from.
    weights_on_input: bool = False
    beside_mlp: bool = False  # The shared experts are a whole MLP, and the two branches have norms of their own.
    shared_gate: bool = False
    latent_bias: bool = False
    expert_biases: bool = False
    hashed: bool = False  # A table of token ids chooses the experts. This is true only in a layer's own copy.


@dataclass(frozen=True)
class PoolSpec:
    smallest: int
    largest: int
    evaluation: int
    eos: int | None
    eos_opens: bool


@dataclass(frozen=True)
class RoutingSpec:
    """Limits on the router's choice, which belong to a run and not to its weights."""

    capacity_factor: float | None = None
    random: bool = False
    pools: PoolSpec | None = None


def moe_of(config: ExpertKeys, router: Use) -> MoeSpec:
    groups = config.n_routing_groups, config.topk_routing_group
    return MoeSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        mlp_dim=config.moe_mlp_dim,
        shared_dim=config.shared_experts * config.shared_mlp_dim,
        latent_dim=config.moe_latent_dim,
        score_function=config.routed_score_func or "softmax",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor or config.num_experts_per_tok,
        bias=config.routed_bias and config.routed_bias_form == "choice",
        router=router,
        logit_bias=config.routed_bias and config.routed_bias_form == "logits",
        groups=groups if groups[0] > max(groups[1], 1) else None,
        weights_on_input=config.routed_weights_on_input,
        beside_mlp=config.moe_beside_mlp,
        shared_gate=config.shared_expert_gate and config.shared_experts > 0,
        latent_bias=config.moe_latent_bias and config.moe_latent_dim > 0,
        expert_biases=config.mlp_bias and config.routed_mlp_bias,
    )


def routing_of(config: Routing) -> RoutingSpec:
    low, high, pools = config.emo_min_document_expert_pool, config.emo_max_document_expert_pool, None
    if high:
        evaluation = config.emo_eval_document_expert_pool or (low + high) // 2
        pools = PoolSpec(low, high, evaluation, config.eos_token_id, config.emo_eos_rule == "opens")
    return RoutingSpec(config.capacity_factor if config.capacity_factor > 0 else None, config.use_random_routing, pools)
