"""A mixture of experts as a part."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model, Speed
from maxtext.layers.mlp.spec import MAXTEXT_NAMES, mlp_weights
from maxtext.layers.moe import kernels
from maxtext.layers.moe.keys import HASH_MOE, MoeSpec
from maxtext.layers.part import Buffer, FeedForward, Splits, own_cache
from maxtext.layers.router.spec import router_of, router_weights
from maxtext.layers.table import Init, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import ModelSpec, Sublayer


def expert_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    width, hidden = moe.latent_dim or model.emb_dim, moe.mlp_dim
    widening = Weight(matrix_init(model, width), multiplies=True, expert=moe.experts, embed=width, mlp=hidden)
    narrowing = Weight(matrix_init(model, hidden), multiplies=True, expert=moe.experts, mlp=hidden, embed=width)
    matrices = {"gate": widening, "up": widening, "down": narrowing}
    if len(model.activations) == 1:
        del matrices["gate"]
    table = {f"{name}_kernel": matrix for name, matrix in matrices.items()}
    if moe.expert_biases:
        widened = Weight(Init(), expert=moe.experts, mlp=hidden)
        narrowed = Weight(Init(), expert=moe.experts, channel=width)
        table |= {f"{name}_bias": narrowed if name == "down" else widened for name in matrices}
    return table


def moe_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    table: dict[str, Any] = {"router": router_weights(model, moe), "experts": expert_weights(model, moe)}
    if moe.shared_dim:
        table["shared"] = mlp_weights(model, moe.shared_dim)
    if moe.shared_gate:
        table["shared_gate"] = Weight(matrix_init(model, model.emb_dim), multiplies=True, one=1, channel=model.emb_dim)
    if moe.beside_mlp:
        table |= {name: Norm(model.emb_dim) for name in ("shared_norm", "routed_in_norm", "routed_out_norm")}
    if moe.latent_dim:
        table["latent_down"] = Projection("mlpwi_1", bias=moe.latent_bias, embed=model.emb_dim, latent=moe.latent_dim)
        table["latent_up"] = Projection("mlpwo", bias=moe.latent_bias, latent=moe.latent_dim, embed=model.emb_dim)
    return table


class MixtureOfExperts(FeedForward):
    """Routed experts with their router, and any shared experts."""

    name = "moe"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return replace(sublayer, stack=HASH_MOE) if number < config.first_num_hash_layers else sublayer

    @property
    def moe(self) -> MoeSpec:
        assert self.model.moe
        if self.sublayer and self.sublayer.stack == HASH_MOE:
            return replace(self.model.moe, hashed=True, bias=False)
        return self.model.moe

    def weights(self) -> Table:
        return moe_weights(self.model, self.moe)

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.moe.forward import mixture_of_experts

        return mixture_of_experts(self.model, self.moe, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        if self.model.routes_by_document:
            return None
        return own_cache(router_of(self.model, self.moe), length)

    def neutral_weights(self) -> Mapping[str, float]:
        if self.moe.beside_mlp:
            return {"shared_norm.scale": 0.0, "routed_out_norm.scale": 0.0}
        # Of two projections in a row only the last is zero, or neither would get a gradient.
        last = "latent_up." if self.moe.latent_dim else "experts.down_"
        return {name: 0.0 for name in self.entries if name.startswith((last, "shared.down."))}

    def shares(self) -> Mapping[str, Buffer]:
        return router_of(self.model, self.moe).shares()

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        return kernels.tuned(tuning, self.model, self.moe, request)

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.moe import check

        if job.tuning.experts != "plain":
            yield check.grouped_matmul_trial(job, self.moe)
            yield check.routing_trial(job, self.moe)

    def flops(self, length: int) -> float:
        return router_of(self.model, self.moe).flops(length)

    def widths(self) -> dict[str, float]:
        hidden = self.moe.top_k * self.moe.mlp_dim + self.moe.shared_dim
        return {"mlpwi_0": hidden * (len(self.model.activations) - 1), "mlpwi_1": hidden, "mlpwo": self.model.emb_dim}

    def named_splits(self, config: Speed) -> Splits:
        sizes = {"base_moe_mlp_dim": self.moe.mlp_dim}
        if self.moe.shared_dim and self.splits_by_hand(config):
            sizes["shared_experts x base_shared_mlp_dim"] = self.moe.shared_dim
        return {TENSOR: sizes}

    def maxtext_path(self, weight: str) -> str:
        holder, _, rest = weight.partition(".")
        if holder == "shared_gate":
            return "shared_expert_gate/kernel"
        if holder == "shared":
            projection, _, array = rest.partition(".")
            return f"shared_experts/{MAXTEXT_NAMES[projection]}/{array}"
        if holder == "experts":
            projection, _, array = rest.partition("_")
            return f"moe_block/{MAXTEXT_NAMES[projection]}{'_bias' if array == 'bias' else ''}"
        return f"moe_block/{'gate' if holder == 'router' else holder}/{rest.replace('.', '/').removeprefix('logit_')}"
