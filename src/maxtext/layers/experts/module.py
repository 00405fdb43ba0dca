"""The forward pass of routed experts, optionally at a narrower latent width, and of shared ones."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels import dispatch
from maxtext.kernels.grouped_matmul import grouped_matmul
from maxtext.kernels.target import Target
from maxtext.layers.experts.keys import MoeSpec
from maxtext.layers.experts.router import Router, RouterSums
from maxtext.layers.experts.spec import ExpertsPart, expert_weights, moe_weights
from maxtext.layers.mlp.module import ACTIVATIONS, Mlp
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.specs.model import ModelSpec
from maxtext.specs.tuning import Quantization


def build(part: ExpertsPart) -> "MixtureOfExperts":
    return MixtureOfExperts(part.model, part.moe)


class MixtureOfExperts(Declared):
    def __init__(self, spec: ModelSpec, moe: MoeSpec) -> None:
        shared = {"shared": Mlp(spec, moe.shared_dim)} if moe.shared_dim else {}
        super().__init__(spec, moe_weights(spec, moe), router=Router(spec, moe), experts=Experts(spec, moe), **shared)
        self.moe = moe

    def __call__(self, x: Array, context: Context) -> tuple[Array, RouterSums]:
        target = context.target
        choices, weights, sums = self.router(x, context)
        routed = self.experts(self.latent_down(x, target) if self.moe.latent_dim else x, choices, weights, target)
        if self.moe.latent_dim:
            routed = self.latent_up(routed, target)
        return routed + self.shared(x, target) if self.moe.shared_dim else routed, sums


class Experts(Declared):
    def __init__(self, spec: ModelSpec, moe: MoeSpec) -> None:
        super().__init__(spec, expert_weights(spec, moe))
        self.count, self.activations = moe.experts, spec.activations

    def __call__(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """The weighted sum of each token's experts."""
        rules, kernels = target.rules, (self.gate_kernel, self.up_kernel, self.down_kernel)
        if target.tuning.experts == "plain":
            whole = (rules.gather(kernel[...], x.dtype) for kernel in kernels)
            output = self._plain(target.tuning.quantization.of_experts, x, choices, weights, *whole)
        else:
            own = [(kernel[...], kernel.logical_axes) for kernel in kernels]
            routed = rules.with_weights(partial(self._routed, target), [rules.stream] * 3, rules.stream, own, x.dtype)
            output = routed(x, choices, weights)
        return checkpoint_name(output.astype(x.dtype), "mlpwo")

    def _hidden(self, gate: Array, up: Array) -> Array:
        gate, up = checkpoint_name(gate, "mlpwi_0"), checkpoint_name(up, "mlpwi_1")
        return ACTIVATIONS[self.activations[0]](gate) * ACTIVATIONS[self.activations[1]](up)

    def _plain(
        self, how: Quantization, x: Array, choices: Array, weights: Array, gate: Array, up: Array, down: Array
    ) -> Array:
        """The plain twin: every expert on every token."""
        product: Any = jnp.matmul
        if how.name:
            from maxtext.kernels.quantized import quantized_product  # Qwix is slow to import.

            product = partial(quantized_product, how)

        def expert(gate: Array, up: Array, down: Array) -> Array:
            return product(self._hidden(product(x, gate), product(x, up)), down)

        shares = (jax.nn.one_hot(choices, self.count) * weights[..., None]).sum(2)
        return (jax.vmap(expert, out_axes=2)(gate, up, down) * shares[..., None]).sum(2)

    def _routed(
        self, target: Target, x: Array, choices: Array, weights: Array, gate: Array, up: Array, down: Array
    ) -> Array:
        """On one device, with its rows and its experts. Along the tensor axes, it has a part of each one's width."""
        if tensor := target.rules.tensor:
            x, choices, weights = jax.lax.all_gather((x, choices, weights), tensor, axis=1, tiled=True)

        def compute(rows: Array, sizes: Array) -> Array:
            product = partial(grouped_matmul, sizes=sizes, tuning=target.tuning)
            return product(self._hidden(product(rows, gate), product(rows, up)), down)

        tokens, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
        if len(gate) < self.count:
            how = target.rules.in_step, target.tuning.exchange
            output = dispatch.across_devices(compute, self.count, tokens, choices, weights, *how)
        else:
            output = dispatch.weighted_sum(dispatch.on_device(compute, self.count, tokens, choices), weights)
        output = output.reshape(x.shape).astype(x.dtype)
        return jax.lax.psum_scatter(output, tensor, scatter_dimension=1, tiled=True) if tensor else output
