"""The forward pass of routed experts, optionally at a narrower latent width, and of shared ones."""

from collections.abc import Callable, Sequence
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
from maxtext.layers.mlp.module import Mlp, activated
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
        if not self.moe.beside_mlp:
            routed, sums = self._routed(x, x, context)
            return routed + self._shared(x, context) if self.moe.shared_dim else routed, sums
        routed, sums = self._routed(context.residual, self.routed_in_norm(context.residual), context)
        return self.routed_out_norm(routed) + self.shared_norm(self._shared(x, context)), sums

    def _shared(self, x: Array, context: Context) -> Array:
        output = self.shared(x, context)
        if not self.moe.shared_gate:
            return output
        gate = jax.nn.sigmoid((x.astype(jnp.float32) * self.shared_gate[...]).sum(-1, keepdims=True))
        return (output * gate).astype(x.dtype)

    def _routed(self, scored: Any, x: Array, context: Context) -> tuple[Array, RouterSums]:
        choices, weights, sums = self.router(scored, context)
        routed = self.experts(
            self.latent_down(x, context) if self.moe.latent_dim else x, choices, weights, context.target
        )
        return self.latent_up(routed, context) if self.moe.latent_dim else routed, sums


class Experts(Declared):
    def __init__(self, spec: ModelSpec, moe: MoeSpec) -> None:
        super().__init__(spec, table := expert_weights(spec, moe))
        self.count, self.activations, self.options = moe.experts, spec.activations, spec.mlp_options
        self.names, self.weights_on_input = tuple(table), moe.weights_on_input

    def __call__(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """The weighted sum of each token's experts."""
        if not self.weights_on_input:
            return checkpoint_name(self._summed(x, choices, weights, target), "mlpwo")
        # An expert then gets its own multiple of the token, so each choice goes as a token of its own.
        scaled = (x[:, :, None] * weights[..., None]).astype(x.dtype).reshape(len(x), -1, x.shape[-1])
        each = choices.reshape(len(x), -1, 1)
        outputs = self._summed(scaled, each, jnp.ones(each.shape), target)
        return checkpoint_name(outputs.reshape(*choices.shape, -1).sum(2), "mlpwo")

    def _summed(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """The arrays are the gate's, the up and the down kernel, and then any biases in that order."""
        rules, arrays = target.rules, [getattr(self, name) for name in self.names]
        if target.tuning.experts == "plain":
            whole = (rules.gather(array[...], x.dtype) for array in arrays)
            return self._plain(target.tuning.quantization.of_experts, x, choices, weights, *whole).astype(x.dtype)
        own = [(array[...], array.logical_axes) for array in arrays]
        routed = rules.with_weights(partial(self._routed, target), [rules.stream] * 3, rules.stream, own, x.dtype)
        return routed(x, choices, weights).astype(x.dtype)

    def _through(self, project: Callable[..., Array], x: Array, arrays: Sequence[Array]) -> Array:
        """`project` takes an input, a kernel and, if there is one, its bias."""
        gate = checkpoint_name(project(x, *arrays[0::3]), "mlpwi_0")
        up = checkpoint_name(project(x, *arrays[1::3]), "mlpwi_1")
        return project(activated(self.activations, self.options, up, gate), *arrays[2::3])

    def _plain(self, how: Quantization, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """The plain twin: every expert on every token."""
        product: Any = jnp.matmul
        if how.name:
            from maxtext.kernels.quantized import quantized_product  # Qwix is slow to import.

            product = partial(quantized_product, how)

        def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
            return product(x, kernel) if bias is None else product(x, kernel) + bias

        shares = (jax.nn.one_hot(choices, self.count) * weights[..., None]).sum(2)
        return (jax.vmap(partial(self._through, project, x), out_axes=2)(arrays) * shares[..., None]).sum(2)

    def _routed(self, target: Target, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """On one device, with its rows and its experts. Along the tensor axes, it has a part of each one's width."""
        if tensor := target.rules.tensor:
            x, choices, weights = jax.lax.all_gather((x, choices, weights), tensor, axis=1, tiled=True)
            if self.options.bias:  # Their outputs are summed, so each adds its share of the last bias.
                arrays = (*arrays[:-1], arrays[-1] / target.rules.size(tensor))

        def compute(rows: Array, sizes: Array) -> Array:
            def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
                product = grouped_matmul(x, kernel, sizes, target.tuning)
                return product if bias is None else _with_bias(product, bias, sizes)

            return self._through(project, rows, arrays)

        tokens, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
        if len(arrays[0]) < self.count:
            how = target.rules.in_step, target.tuning.exchange
            output = dispatch.across_devices(compute, self.count, tokens, choices, weights, *how)
        else:
            output = dispatch.weighted_sum(dispatch.on_device(compute, self.count, tokens, choices), weights)
        output = output.reshape(x.shape).astype(x.dtype)
        return jax.lax.psum_scatter(output, tensor, scatter_dimension=1, tiled=True) if tensor else output


def _with_bias(rows: Array, bias: Array, sizes: Array) -> Array:
    """By a product, as the gradient of a gather is a scatter, whose sums a GPU takes in any order."""
    ends, number = sizes.cumsum(), jnp.arange(len(rows))[:, None]
    member = (number >= ends - sizes) & (number < ends)
    # Rows after the last run hold anything, even NaN, and so do their gradients.
    return jnp.where(number < ends[-1], rows + jnp.matmul(member.astype(rows.dtype), bias, precision="highest"), 0)
