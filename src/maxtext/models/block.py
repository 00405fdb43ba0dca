"""Runs one layer: each of its sublayers in turn, joined to the residual stream by the model's residual scheme."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext import registry
from maxtext.layers.part import Output, Part
from maxtext.layers.residual.spec import LayerNorm
from maxtext.layers.stacks import part_of, residual_cache, residual_of
from maxtext.models.activations import measured
from maxtext.models.aux import Aux, aux_of, merged
from maxtext.models.branching import PartResult, selected, switched
from maxtext.models.context import Context
from maxtext.models.declared import check_shape, run_forward
from maxtext.specs.model import LayerSpec, ModelSpec, Sublayer

Weights = Mapping[str, Any]  # Modules, by the names of their stacks.
Caches = dict[str, dict[str, Array]]  # Each part's cache, by the name of its stack.


class Carry(NamedTuple):
    """What passes from layer to layer. Every array leads with [sequence, token]."""

    stream: Any  # A pytree that the residual scheme owns.
    shared: Mapping[str, Array]  # What parts pass to later layers.


def run_layer(
    spec: ModelSpec, weights: Weights, carry: Carry, context: Context, caches: Caches | None = None
) -> tuple[Carry, Aux]:
    """Returns the carry after the layer that `context` names, with the losses and metrics of its parts."""
    carry = carry._replace(stream=jax.tree.map(lambda x: checkpoint_name(x, "decoder_layer_input"), carry.stream))
    reports = []
    for role in [role for role in spec.roles if any(role in layer.by_role for layer in context.layers.values())]:
        # There is one group, except where the stages of a pipeline have layers with different outlines.
        groups: dict[Hashable, dict[int, LayerSpec]] = {}
        for number, layer in context.layers.items():
            groups.setdefault(layer.by_role[role].outline if role in layer.by_role else None, {})[number] = layer
        contexts = [replace(context, layers=layers, shared=carry.shared) for layers in groups.values()]
        cases = [(own, *_run_role(spec, role, weights, carry, own, caches)) for own in contexts]
        carry, aux = cases[0][1:] if len(cases) == 1 else selected(cases)
        reports.append(aux)
    if spec.reports_activations:
        reports.append(measured(carry.stream, context.real))
    return carry, merged(reports)


def _run_role(
    spec: ModelSpec, role: str, weights: Weights, carry: Carry, context: Context, caches: Caches | None
) -> tuple[Carry, Aux]:
    sublayer = next(iter(context.layers.values())).by_role.get(role)
    if sublayer is None:
        return carry, {}
    run = _run_sublayer if sublayer.part.is_branch else _run_on_stream
    return run(spec, sublayer, weights, carry, context, caches)


def _run_sublayer(
    spec: ModelSpec, sublayer: Sublayer, weights: Weights, carry: Carry, context: Context, caches: Caches | None
) -> tuple[Carry, Aux]:
    scheme, results = residual_of(spec, sublayer), []

    def norm(name: str | None, x: Array) -> Array:
        if name is None:
            return x
        with jax.named_scope(f"<{name}>"):
            return LayerNorm(spec).forward(weights[name], x, context)

    def run_part(chosen: Sublayer, weights: Weights, x: Array, context: Context) -> PartResult:
        part = part_of(spec, chosen)
        output = run_forward(part, weights[chosen.stack], x, _with_cache(context, caches, chosen.stack))
        check_shape(part.forward, output.value, x.shape)
        return PartResult(output.value.astype(x.dtype), *_beside_value(part, output, context))

    def branch(x: Array) -> Array:
        check_shape(scheme.forward, x, (*context.tokens.shape, spec.emb_dim), "its branch an array")
        x = x.astype(spec.dtype)
        with jax.named_scope(f"<{sublayer.stack}>"):
            result = switched(
                sublayer.role, run_part, weights, norm(sublayer.pre_norm, x), replace(context, residual=x)
            )
        results.append(result)
        value = norm(sublayer.post_norm, result.value)
        return value if spec.residual_scale == 1 else value * spec.residual_scale

    own_context = _with_cache(context, caches, residual_cache(sublayer))
    output = run_forward(scheme, weights.get(sublayer.residual or ""), carry.stream, branch, own_context)
    if len(results) != 1:
        raise registry.fault(scheme.forward, f"it must call branch once, and called it {len(results)} times")
    shared, aux = _beside_value(scheme, output, replace(context, shared=results[0].shared))
    return Carry(_like(scheme, output.value, carry.stream), shared), merged([results[0].aux, aux])


def _run_on_stream(
    spec: ModelSpec, sublayer: Sublayer, weights: Weights, carry: Carry, context: Context, caches: Caches | None
) -> tuple[Carry, Aux]:
    """Runs a part that transforms the residual stream itself."""
    part = part_of(spec, sublayer)
    with jax.named_scope(f"<{sublayer.stack}>"):
        output = run_forward(part, weights[sublayer.stack], carry.stream, _with_cache(context, caches, sublayer.stack))
    shared, aux = _beside_value(part, output, context)
    return Carry(_like(part, output.value, carry.stream), shared), aux


def _with_cache(context: Context, caches: Caches | None, name: str) -> Context:
    return context if caches is None else replace(context, cache=caches[name])


def _beside_value(part: Part, output: Output, context: Context) -> tuple[Mapping[str, Array], Aux]:
    """Returns the shared arrays after a part, and its losses and metrics."""
    shared = dict(context.shared)
    for name, value in output.shared.items():
        if name not in shared:
            raise registry.fault(part.forward, f"it shares {name}, which its method shares() must declare")
        check_shape(part.forward, value, shared[name].shape, f"as {name} an array")
        shared[name] = value.astype(shared[name].dtype)
    return shared, aux_of(part.forward, output, context.real)


def _like(part: Part, new: Any, old: Any) -> Any:
    """Returns the new stream in the types of the old one, whose structure and shapes it must have."""
    found, wanted = (jax.tree.map(lambda x: getattr(x, "shape", type(x).__name__), each) for each in (new, old))
    if found != wanted:
        raise registry.fault(part.forward, f"it must give a stream of shape {wanted}, and gave {found}")
    return jax.tree.map(lambda new, old: new.astype(old.dtype), new, old)
