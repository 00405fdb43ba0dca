"""The weights and costs of a mixture of experts, and the usual router."""

from dataclasses import replace
from typing import Any

from maxtext import registry
from maxtext.configs.schema import Speed
from maxtext.layers.experts.keys import MoeSpec
from maxtext.layers.mlp.spec import MAXTEXT_NAMES, mlp_weights
from maxtext.layers.part import FeedForward, Router, Splits
from maxtext.layers.table import Init, Projection, Table, Weight, matrix_init
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import ModelSpec


class LinearRouter(Router):
    def weights(self) -> Table:
        assert self.model.moe
        width = self.model.emb_dim
        return {
            "kernel": Weight(
                matrix_init(self.model, width), multiplies=True, embed=width, choice=self.model.moe.experts
            )
        }

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        import jax.numpy as jnp  # Only now, as planning reads this file.

        kernel = context.target.rules.gather(weights.kernel[...], jnp.float32)
        return jnp.matmul(x.astype(jnp.float32), kernel, precision="highest")


def router_of(model: ModelSpec, moe: MoeSpec) -> Router:
    use = moe.router or registry.Use(registry.get("router", "linear"))
    return use.kind.thing(model if model.moe == moe else replace(model, moe=moe), None, use)


def router_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    router = router_of(model, moe)
    for name in router.table.keys() & {"moe", "routing", *["bias"] * moe.bias}:
        raise registry.fault(router.weights, f"every router has its own {name}. Give this weight another name")
    return {**router.table, **({"bias": Weight(Init(), "float32", choice=moe.experts)} if moe.bias else {})}


def expert_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    width, hidden = moe.latent_dim or model.emb_dim, moe.mlp_dim
    widening = Weight(matrix_init(model, width), multiplies=True, expert=moe.experts, embed=width, mlp=hidden)
    narrowing = Weight(matrix_init(model, hidden), multiplies=True, expert=moe.experts, mlp=hidden, embed=width)
    gate = {"gate_kernel": widening} if len(model.activations) == 2 else {}
    return {**gate, "up_kernel": widening, "down_kernel": narrowing}


def moe_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    table: dict[str, Any] = {"router": router_weights(model, moe), "experts": expert_weights(model, moe)}
    if moe.shared_dim:
        table["shared"] = mlp_weights(model, moe.shared_dim)
    if moe.latent_dim:
        table["latent_down"] = Projection("mlpwi_1", embed=model.emb_dim, latent=moe.latent_dim)
        table["latent_up"] = Projection("mlpwo", latent=moe.latent_dim, embed=model.emb_dim)
    return table


class ExpertsPart(FeedForward):
    name, builder = "moe", "maxtext.layers.experts.module:build"

    @property
    def moe(self) -> MoeSpec:
        assert self.model.moe
        return self.model.moe

    def weights(self) -> Table:
        return moe_weights(self.model, self.moe)

    def flops(self, length: int) -> float:
        return router_of(self.model, self.moe).flops(length)

    def widths(self) -> dict[str, float]:
        hidden = self.moe.top_k * self.moe.mlp_dim + self.moe.shared_dim
        return {"mlpwi_0": hidden * (len(self.model.activations) - 1), "mlpwi_1": hidden, "mlpwo": self.model.emb_dim}

    def splits(self, config: Speed) -> Splits:
        return {TENSOR: {"base_moe_mlp_dim": self.moe.mlp_dim}}

    def maxtext_path(self, weight: str) -> str:
        holder, _, rest = weight.partition(".")
        if holder == "shared":
            return f"shared_experts/{MAXTEXT_NAMES[rest.removesuffix('.kernel')]}/kernel"
        if holder == "experts":
            return f"moe_block/{MAXTEXT_NAMES[rest.removesuffix('_kernel')]}"
        return f"moe_block/{'gate' if holder == 'router' else holder}/{rest.replace('.', '/')}"
