"""NVIDIA's Transformer Engine: its recipes, collective GEMMs and attention. Only this file imports it, and lazily."""

import importlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.errors import InputError, brief
from maxtext.kernels.target import Target

# It warns of this even when it is given the `output_axes` that it asks for.
warnings.filterwarnings("ignore", "CollectiveGEMM with Shardy propagation")

RECIPES = {
    "te_fp8_delayedscaling": "DelayedScaling",
    "te_fp8_currentscaling": "Float8CurrentScaling",
    "te_mxfp8": "MXFP8BlockScaling",
    "te_nvfp4": "NVFP4BlockScaling",
}


def library(name: str) -> Any:
    """Imports a module of Transformer Engine, or raises an InputError that says how to install it."""
    try:
        return importlib.import_module(f"transformer_engine.{name}")
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"quantization=te_ and attention=cudnn_flash_te need Transformer Engine ({brief(error, 100)}). "
            "Install the te extra."
        ) from error


def check(target: Target) -> None:
    """Raises unless the target's GPUs have what its recipe needs."""
    name = target.tuning.quantization.name
    if target.tuning.platform != "gpu":
        raise InputError(f"quantization={name} needs NVIDIA GPUs. Use fp8_full, which runs on any device.")
    quantize = library("jax.quantize")
    if name in RECIPES:
        mode = quantize.get_quantize_config_with_recipe(_recipe(name)).get_scaling_mode(quantize.TensorSource.X)
        supported, reason = quantize.is_scaling_mode_supported(mode, gpu_id=0)
        if not supported:
            raise InputError(f"quantization={name}: {reason} Use another recipe.")


@cache
def bootstrap(group: int) -> None:
    """Sets up collective GEMMs among groups of `group` GPUs. Call it after JAX's distributed runtime has started."""
    from jax.experimental import multihost_utils

    if jax.local_device_count() != 1:
        raise InputError(f"te_comm_gemm_overlap needs one process a GPU, and this one has {jax.local_device_count()}.")
    # Ranks meet through files named only by their sizes, so each job needs a folder of its own.
    job = multihost_utils.broadcast_one_to_all(jnp.int32(int.from_bytes(os.urandom(3))))
    folder = os.environ.setdefault("NVTE_JAX_NCCL_FILE_PATH", f"{tempfile.gettempdir()}/maxtext-te-{job}")
    os.makedirs(folder, exist_ok=True)
    library("jax.cpp_extensions").collective_gemm_bootstrap(jax.device_count(), 1, jax.process_index(), group)


@contextmanager
def scope(target: Target) -> Iterator[None]:
    """Tells Transformer Engine about the mesh, which it reads while a step is traced and again while it is compiled."""
    if not target.tuning.uses_transformer_engine:
        yield
        return
    from flax import linen

    rules, sharding = target.rules, library("jax.sharding")
    roles = {"dp": "data", "fsdp": "fsdp", "cp": "context", "tpsp": (rules.tensor or ("",))[-1]}
    resource = sharding.MeshResource(**{f"{role}_resource": axis for role, axis in roles.items() if rules.axes(axis)})
    names = {"row": rules.batch, "token": rules.stream[1], "context": rules.wide[1], "wide": rules.tensor}
    with (
        jax.sharding.use_abstract_mesh(rules.mesh.abstract_mesh),
        sharding.global_shard_guard(resource),
        linen.logical_axis_rules([(name, axes or None) for name, axes in names.items()]),
    ):
        yield


def dense(x: Array, weight: Array, amax: Array | None, role: str, kind: str, target: Target) -> Array:
    """Returns x [batch, token, in] times a stored weight. `kind` is widen, narrow or whole, as in `projection.py`."""
    extensions, tensor = library("jax.cpp_extensions"), target.rules.tensor
    stream, wide = ("row", "token", None), ("row", "context", "wide")
    inputs, kernel, outputs, collective = {
        "widen": (stream, (None, "wide"), wide, extensions.CollectiveOp.ALL_GATHER),
        "narrow": (wide, ("wide", None), stream, extensions.CollectiveOp.REDUCE_SCATTER),
        "whole": (stream, (None, None), stream, None),
    }[kind]
    overlapping_modes = ("mlp", "full") if role.startswith("mlp") else ("full",)
    collectives = extensions.noop_collective_op_set
    if collective and target.tuning.overlap in overlapping_modes:
        collectives = extensions.CollectiveOpSet.create(collective)
    return library("jax.dense").dense(
        x,
        target.rules.gather(weight, x.dtype, *(tensor if axis else None for axis in kernel)),
        contracting_dims=((2,), (0,)),
        input_axes=inputs,
        kernel_axes=kernel,
        output_axes=outputs,
        collective_op_set=collectives,
        quantizer_set=_quantizers(x, amax, target),
    )


def _recipe(name: str) -> Any:
    return getattr(library("common.recipe"), RECIPES[name])()


def _quantizers(x: Array, amax: Array | None, target: Target) -> Any:
    """Returns the recipe's quantizers for x, the weight and the gradient. `amax` [3] is for delayed scaling."""
    quantize, name = library("jax.quantize"), target.tuning.quantization.name
    if name not in RECIPES:
        return quantize.noop_quantizer_set
    if name == "te_fp8_delayedscaling" and amax is None:  # Evaluation keeps no history.
        name = "te_fp8_currentscaling"
    options: list[dict[str, Any]] = [{}, {}, {}]  # For x, the weight and the gradient.
    if amax is not None:
        # It gives a quantizer's new history as that history's gradient, which so becomes the gradient of `amax`.
        known = jax.lax.stop_gradient(amax)
        largest = jnp.array(
            [jnp.finfo(dtype).max for dtype in (jnp.float8_e4m3fn, jnp.float8_e4m3fn, jnp.float8_e5m2)], jnp.float32
        )
        scales, histories = jnp.where(known > 0, largest / known, 1), jnp.stack([jnp.zeros(3), amax - known], 1)
        options = [{"scale": scales[n, None], "amax_history": histories[n]} for n in range(3)]
    if name == "te_nvfp4":
        # Gradients are rounded stochastically. The seed comes from x, so it differs by step and layer, and replays.
        seed = jax.lax.stop_gradient(x[0, -1]).astype(jnp.float32).sum().view(jnp.uint32)
        mesh = target.rules.mesh
        state = target.rules.place(jax.random.bits(jax.random.key(seed), (mesh.size, 4)), mesh.axis_names)
        options = [{"use_rht": True}, {"use_rht": False}, {"use_rht": True, "stochastic_rounding_rng_state": state}]
    meta = quantize.QuantizeMetaSet(*(quantize.QuantizeMeta(**option) for option in options))
    return quantize.QuantizerFactory.create_set(fp8_recipe=_recipe(name), quantize_meta_set=meta)


def attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    max_segments: int,
) -> Array:
    """Computes causal attention with Transformer Engine's fused kernel. `attention.py` describes the arguments."""
    assert cap is None, "tuning never picks cuDNN with a soft cap"
    fused, (batch_size, length) = library("jax.attention"), query.shape[:2]
    if segments is None:
        layout, mask = fused.QKVLayout.BSHD_BSHD_BSHD, fused.AttnMaskType.CAUSAL_MASK
        sequences = fused.SequenceDescriptor.from_seqlens(jnp.full(batch_size, length))
    else:
        layout, mask = fused.QKVLayout.THD_THD_THD, fused.AttnMaskType.PADDING_CAUSAL_MASK
        starts = jnp.where(segments != jnp.roll(segments, 1, 1), jnp.arange(length), 0)
        positions = jnp.arange(length) - jax.lax.cummax(starts, 1)
        sequences = fused.SequenceDescriptor.from_segment_ids_and_pos(segments, positions)
    return fused.fused_attn(
        (query, key, value),
        bias=None,
        sequence_descriptor=sequences,
        seed=None,
        attn_bias_type=fused.AttnBiasType.NO_BIAS,
        attn_mask_type=mask,
        qkv_layout=layout,
        softmax_type=fused.AttnSoftmaxType.VANILLA_SOFTMAX,
        scaling_factor=1.0,
        dropout_probability=0.0,
        is_training=True,
        max_segments_per_seq=1 if segments is None else max_segments,
        window_size=(window - 1, 0) if window else None,
    )
