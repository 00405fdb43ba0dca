"""The forward pass of routed experts, optionally at a narrower latent width, and of shared ones."""

from collections.abc import Callable, Sequence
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
from maxtext.layers.mlp.forward import activated, mlp
from maxtext.layers.moe.kernels import node_share
from maxtext.layers.moe.keys import MoeSpec
from maxtext.layers.moe.router import route
from maxtext.layers.moe.spec import expert_weights
from maxtext.layers.part import Output
from maxtext.models.context import Context
from maxtext.specs.kernels import Quantization, Tuning
from maxtext.specs.model import ModelSpec


def mixture_of_experts(model: ModelSpec, moe: MoeSpec, weights: Any, x: Array, context: Context) -> Output:
    # Beside an MLP, the router reads the residual stream itself, and the experts a norm of their own.
    scored: Any = context.residual if moe.beside_mlp else x
    routed = weights.routed_in_norm(scored) if moe.beside_mlp else x
    routing = route(model, moe, weights.router, scored, context)
    if moe.latent_dim:
        routed = weights.latent_down(routed, context)
    choices, shares = routing.value
    routed = Experts(model, moe, weights.experts)(routed, choices, shares, context.target)
    if moe.latent_dim:
        routed = weights.latent_up(routed, context)
    if not moe.shared_dim:
        return routing._replace(value=routed)

    shared = mlp(model, weights.shared, x, context)
    if moe.shared_gate:
        gate = jax.nn.sigmoid((x.astype(jnp.float32) * weights.shared_gate[...]).sum(-1, keepdims=True))
        shared = (shared * gate).astype(x.dtype)
    if moe.beside_mlp:
        routed, shared = weights.routed_out_norm(routed), weights.shared_norm(shared)
    return routing._replace(value=routed + shared)


class Experts:
    """Applies the routed experts to tokens that have chosen among them."""

    def __init__(self, model: ModelSpec, moe: MoeSpec, weights: Any) -> None:
        self.count, self.activations, self.options = moe.experts, model.activations, model.mlp_options
        self.moe, self.arrays = moe, [getattr(weights, name) for name in expert_weights(model, moe)]
        self.gated, self.matrices = len(self.activations) == 2, len(self.activations) + 1
        self.biased = len(self.arrays) > self.matrices

    def __call__(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """Returns the weighted sum of each token's experts."""
        if not self.moe.weights_on_input:
            return checkpoint_name(self._summed(x, choices, weights, target), "mlpwo")
        # An expert then gets its own multiple of the token, so each choice goes as a token of its own.
        scaled = (x[:, :, None] * weights[..., None]).astype(x.dtype).reshape(len(x), -1, x.shape[-1])
        each = choices.reshape(len(x), -1, 1)
        outputs = self._summed(scaled, each, jnp.ones(each.shape), target)
        return checkpoint_name(outputs.reshape(*choices.shape, -1).sum(2), "mlpwo")

    def _summed(self, x: Array, choices: Array, weights: Array, target: Target) -> Array:
        """Picks the implementation. `self.arrays` are any gate kernel, the up and down kernels, and any biases."""
        rules, arrays = target.rules, self.arrays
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
        """Returns whether one matmul computes both the gate and the up projection.

        That spares adding their input gradients, which with many tokens pays for copying the kernels. It is only for
        GPUs, as a TPU's tiled layouts would make copies to take the result apart.
        """
        rules, tuning = target.rules, target.tuning
        copies = rules.size(rules.batch + rules.axes("context")) // rules.size(rules.axes("expert"))  # Of an expert.
        many = choices.size / (self.count * copies) >= 2 * self.moe.mlp_dim / rules.size(rules.tensor)
        return self.gated and many and tuning.platform == "gpu" and not self._weights_come_last(tuning)

    def _up_and_gate(self, project: Callable[..., Array], x: Array, arrays: Sequence[Array]) -> list[Array]:
        """Returns the up projection, and any gate. `project` takes x, a kernel and any bias."""
        *gate, up = (project(x, *arrays[first :: self.matrices]) for first in range(self.matrices - 1))
        gate = [checkpoint_name(each, "mlpwi_0") for each in gate]
        return [checkpoint_name(up, "mlpwi_1"), *gate]

    def _hidden(self, up_and_gate: Sequence[Array]) -> Array:
        return activated(self.activations, self.options, *up_and_gate)

    def _down(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Returns the down projection's kernel, and any bias."""
        return arrays[self.matrices - 1 :: self.matrices]

    def _activation(self, gate: Array, up: Array) -> Array:
        return activated(self.activations, self.options, up, gate)

    def _plain(self, how: Quantization, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """Applies every expert to every token, as the reference implementation."""
        matmul: Any = jnp.matmul
        if how.name:
            from maxtext.kernels.quantized import quantized_matmul  # Qwix is slow to import.

            matmul = partial(quantized_matmul, how)

        def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
            return matmul(x, kernel) if bias is None else matmul(x, kernel) + bias

        def one_expert(arrays: Sequence[Array]) -> Array:
            return project(self._hidden(self._up_and_gate(project, x, arrays)), *self._down(arrays))

        shares = (jax.nn.one_hot(choices, self.count) * weights[..., None]).sum(2)
        return (jax.vmap(one_expert, out_axes=2)(arrays) * shares[..., None]).sum(2)

    def _routed(self, target: Target, x: Array, choices: Array, weights: Array, *arrays: Array) -> Array:
        """Runs on one device, with its own tokens and experts. The tensor axes split each expert's hidden units."""
        if tensor := target.rules.tensor:
            x, choices, weights = jax.lax.all_gather((x, choices, weights), tensor, axis=1, tiled=True)
            if self.biased:  # Their outputs are summed, so each adds its share of the last bias.
                arrays = (*arrays[:-1], arrays[-1] / target.rules.size(tensor))

        tuning = target.tuning
        compute = partial(self._weighted_outputs, tuning, arrays)
        tokens, choices, weights = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
        if len(arrays[0]) < self.count:
            nodes = tuning.expert_nodes
            how = target.rules.lockstep_axes, tuning.exchange, nodes, node_share(self.moe, nodes)
            output = dispatch.across_devices(compute, self.count, tokens, choices, weights, *how)
        else:
            output = dispatch.on_device(compute, self.count, tokens, choices, weights)
        output = output.reshape(x.shape).astype(x.dtype)
        return jax.lax.psum_scatter(output, tensor, scatter_dimension=1, tiled=True) if tensor else output

    def _weighted_outputs(
        self, tuning: Tuning, arrays: Sequence[Array], rows: Array, weights: Array, sizes: Array
    ) -> Array:
        """Computes rows that are sorted by expert, as a `dispatch.Compute`. The first array may hold two kernels."""

        def project(x: Array, kernel: Array, bias: Array | None = None) -> Array:
            result = grouped_matmul(x, kernel, sizes, tuning)
            return result if bias is None else _with_bias(result, bias, sizes)

        if arrays[0].ndim == 4:
            both = project(rows, jax.lax.collapse(arrays[0], 2)).reshape(len(rows), 2, -1)
            return project(gated_units(self._activation, both, weights, sizes.sum()), arrays[1])
        up_and_gate = self._up_and_gate(project, rows, arrays)
        if self._weights_come_last(tuning):
            return (project(self._hidden(up_and_gate), *self._down(arrays)) * weights).astype(rows.dtype)

        def weighted(up_and_gate: Sequence[Array], weights: Array) -> Array:
            return (self._hidden(up_and_gate) * weights).astype(rows.dtype)

        # A CPU keeps all activations by default, but recomputes these as fast as it would read them.
        hidden = (jax.checkpoint(weighted) if tuning.platform == "cpu" else weighted)(up_and_gate, weights)
        return project(hidden, *self._down(arrays))

    def _weights_come_last(self, tuning: Tuning) -> bool:
        """Returns whether the routing weights scale the experts' outputs, and not their hidden units.

        On the hidden units, their gradient needs no result of the last matmul. But that would leave out a bias, and
        have a quantized matmul round other values.
        """
        return bool(self.biased or tuning.quantization.of_experts.name)


def _with_bias(rows: Array, bias: Array, sizes: Array) -> Array:
    """Adds each expert's bias by a matmul. A gather's gradient is a scatter, whose sums a GPU takes in any order."""
    ends, number = sizes.cumsum(), jnp.arange(len(rows))[:, None]
    member = (number >= ends - sizes) & (number < ends)
    # Rows after the last run hold anything, even NaN, and so do their gradients.
    return jnp.where(number < ends[-1], rows + jnp.matmul(member.astype(rows.dtype), bias, precision="highest"), 0)
