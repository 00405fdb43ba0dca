"""The built-in kinds of router, and the weights of any router."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxtext import registry
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.part import Buffer, Route, Router
from maxtext.layers.table import Init, Table, Weight, matrix_init
from maxtext.specs.model import ModelSpec


class LinearRouter(Router):
    """Scores the experts by one matmul."""

    def weights(self) -> Table:
        assert self.model.moe
        width, experts = self.model.emb_dim, self.model.moe.experts
        kernel = Weight(matrix_init(self.model, width), multiplies=True, embed=width, choice=experts)
        bias = {"logit_bias": Weight(Init(), choice=experts)} if self.model.moe.logit_bias else {}
        return {"kernel": kernel} | bias

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers import ops

        logits = ops.float32_matmul(x, weights.kernel[...], context)
        return logits + weights.logit_bias[...] if "logit_bias" in self.table else logits

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        return {}


class NormedRouter(LinearRouter):
    """Scales a token to unit length and applies gains before the matmul. Each expert's weight has a gain too."""

    def weights(self) -> Table:
        assert self.model.moe
        return {
            **super().weights(),
            "input_gain": Weight(Init(mean=1), norm=self.model.emb_dim),
            "expert_gain": Weight(Init(mean=1), choice=self.model.moe.experts),
        }

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        x = x.astype("float32")
        unit = x * (((x * x).mean(-1, keepdims=True) + self.model.norm_epsilon) * x.shape[-1]) ** -0.5
        logits = super().forward(weights, unit * weights.input_gain[...], context)
        return Route(logits, gains=0 * logits + weights.expert_gain[...])


@dataclass(frozen=True)
class BalancedChoices(Init):
    """Draws the table of hash routing, which has distinct experts for each token id, as [..., id, choice].

    Each run of consecutive ids shares out one random permutation of the experts. Neighbouring ids of a BPE vocabulary
    have similar frequencies, so the load is spread evenly among frequent tokens as well as rare ones.
    """

    experts: int = 1

    def draw(self, key: Any, shape: tuple[int, ...]) -> Any:
        import jax

        *layers, ids, top_k = shape
        run = self.experts // top_k
        permutations = jax.random.uniform(key, (*layers, -(-ids // run), self.experts)).argsort()
        return permutations[..., : run * top_k].reshape(*layers, -1, top_k)[..., :ids, :]


def router_of(model: ModelSpec, moe: MoeSpec) -> Router:
    return moe.router.kind.thing(model, None, moe.router)


def router_weights(model: ModelSpec, moe: MoeSpec) -> Table:
    router = router_of(model, moe)
    if moe.hashed:
        # The ids are held in float32, as every weight must be able to have a gradient.
        init = BalancedChoices(experts=moe.experts)
        ids = Weight(init, "float32", trained=False, token=model.vocab_size, choice=moe.top_k)
        return {**router.table, "expert_ids": ids}
    if not moe.bias:
        return router.table
    if "bias" in router.table:
        raise registry.fault(router.weights, "every router has its own bias. Give this weight another name")
    return {**router.table, "bias": Weight(Init(), "float32", choice=moe.experts)}
