"""The forward pass of routed experts, optionally at a narrower latent width, and of shared ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels import dispatch
from maxtext.kernels.gated_units import gated_units
from maxtext.kernels.grouped_matmul import grouped_matmul
from maxtext.kernels.target import Target
from maxtext.layers.mlp.module import Mlp, activated
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.moe.router import Router, RouterSums
from maxtext.layers.moe.spec import ExpertsPart, expert_weights, moe_weights
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.specs.kernels import node_share
from maxtext.specs.model import ModelSpec
from maxtext.specs.tuning import Quantization, Tuning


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
        self.names, self.moe = tuple(table), moe

    def __call__(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """The weighted sum of each token's experts."""
        if not self.moe.weights_on_input:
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
        if self._joins_gate_and_up(choices, target):
            (gate, axes), (up, _) = own[:2]
            own[:2] = [(jnp.stack([gate, up], 2), (*axes[:2], "gate and up", axes[2]))]
        routed = rules.with_weights(partial(self._routed, target), [rules.stream] * 3, rules.stream, own, x.dtype)
        return routed(x, choices, weights).astype(x.dtype)

    def _joins_gate_and_up(self, choices: Array, target: Target) -> bool:
        """One matmul for both spares adding their input gradients. With many rows, that pays for copying the kernels.

        Only on GPUs, as a TPU's tiled layouts would make copies to take the result apart.
        """
        rules, tuning = target.rules, target.tuning
        copies = rules.size(rules.batch + rules.axes("context")) // rules.size(rules.axes("expert"))  # Of an expert.
        many = choices.size / (self.count * copies) >= 2 * self.moe.mlp_dim / rules.size(rules.tensor)
        return many and tuning.platform == "gpu" and not self._weights_come_last(tuning)

    def _hidden(self, gate: Array, up: Array) -> Array:
        return self._activation(checkpoint_name(gate, "mlpwi_0"), checkpoint_name(up, "mlpwi_1"))

    def _activation(self, gate: Array, up: Array) -> Array:
        return activated(self.activations, self.options, up, gate)

    def _plain(self, how: Quantization, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """The plain twin: every expert on every token."""
        product: Any = jnp.matmul
        if how.name:
            from maxtext.kernels.quantized import quantized_product  # Qwix is slow to import.

            product = partial(quantized_product, how)

        def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
            return product(x, kernel) if bias is None else product(x, kernel) + bias

        def one_expert(arrays: Sequence[Array]) -> Array:
            return project(self._hidden(project(x, *arrays[0::3]), project(x, *arrays[1::3])), *arrays[2::3])

        shares = (jax.nn.one_hot(choices, self.count) * weights[..., None]).sum(2)
        return (jax.vmap(one_expert, out_axes=2)(arrays) * shares[..., None]).sum(2)

    def _routed(self, target: Target, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """On one device, with its rows and its experts. Along the tensor axes, it has a part of each one's width."""
        if tensor := target.rules.tensor:
            x, choices, weights = jax.lax.all_gather((x, choices, weights), tensor, axis=1, tiled=True)
            if self.options.bias:  # Their outputs are summed, so each adds its share of the last bias.
                arrays = (*arrays[:-1], arrays[-1] / target.rules.size(tensor))

        tuning = target.tuning
        compute = partial(self._weighted_outputs, tuning, arrays)
        tokens, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
        if len(arrays[0]) < self.count:
            how = target.rules.in_step, tuning.exchange, tuning.expert_nodes, node_share(self.moe, tuning.expert_nodes)
            output = dispatch.across_devices(compute, self.count, tokens, choices, weights, *how)
        else:
            output = dispatch.on_device(compute, self.count, tokens, choices, weights)
        output = output.reshape(x.shape).astype(x.dtype)
        return jax.lax.psum_scatter(output, tensor, scatter_dimension=1, tiled=True) if tensor else output

    def _weighted_outputs(
        self, tuning: Tuning, arrays: Sequence[Array], rows: Array, weights: Array, sizes: Array
    ) -> Array:
        """Of rows that are sorted by expert, as `dispatch.Compute` says. The first array may hold two kernels."""

        def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
            product = grouped_matmul(x, kernel, sizes, tuning)
            return product if bias is None else _with_bias(product, bias, sizes)

        if arrays[0].ndim == 4:
            both = project(rows, jax.lax.collapse(arrays[0], 2)).reshape(len(rows), 2, -1)
            return project(gated_units(self._activation, both, weights, sizes.sum()), arrays[1])
        hidden = self._hidden(project(rows, *arrays[0::3]), project(rows, *arrays[1::3]))
        if self._weights_come_last(tuning):
            return (project(hidden, *arrays[2::3]) * weights).astype(rows.dtype)
        return project((hidden * weights).astype(rows.dtype), arrays[2])

    def _weights_come_last(self, tuning: Tuning) -> bool:
        """Routing weights otherwise scale the hidden units, so that their gradient needs no result of the last matmul.

        That would leave out a bias, and have a quantized matmul round other values.
        """
        return bool(self.options.bias or tuning.quantization.of_experts.name)


def _with_bias(rows: Array, bias: Array, sizes: Array) -> Array:
    """By a product, as the gradient of a gather is a scatter, whose sums a GPU takes in any order."""
    ends, number = sizes.cumsum(), jnp.arange(len(rows))[:, None]
    member = (number >= ends - sizes) & (number < ends)
    # Rows after the last run hold anything, even NaN, and so do their gradients.
    return jnp.where(number < ends[-1], rows + jnp.matmul(member.astype(rows.dtype), bias, precision="highest"), 0)
