"""Chooses the kernel and the chunk size of the delta rule."""

from dataclasses import replace

from maxtext.errors import InputError
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.model import ModelSpec

TOKAMAX_CHIPS = ("v6e", "tpu7x")
TOKAMAX_CHUNK = 64
MOSAIC_TILE = 64  # The rows of a tensor core's matmul: the GPU kernel's chunk, and the multiple to which it pads heads.
WIDEST_MOSAIC_KEY = 256
CPU_KDA_CHUNK = 32  # The work inside chunks grows with their size, and a CPU gains little from a shorter loop.


def tuned(tuning: Tuning, model: ModelSpec, delta: DeltaSpec, request: KernelRequest) -> Tuning:
    config = request.config
    if delta.scalar_decay:
        chunk = config.gdn_chunk_size
    else:
        chunk = config.kda_chunk_size or (CPU_KDA_CHUNK if request.platform == "cpu" else TOKAMAX_CHUNK)
    return replace(tuning, delta_chunk=chunk, delta_kernel=_kernel(model, delta, chunk, request))


def _kernel(model: ModelSpec, delta: DeltaSpec, chunk: int, request: KernelRequest) -> str:
    """Returns "tokamax" (for TPUs), "mosaic" (for GPUs) or "chunked" (plain JAX)."""
    config, chip = request.config, request.chip
    # The Mosaic kernel does not use Tokamax, but needs as recent a JAX, on the same GPUs.
    suits_mosaic = (
        request.has_tokamax
        and request.suits_tokamax
        and model.dtype == "bfloat16"
        and chunk == MOSAIC_TILE
        and delta.key_dim <= WIDEST_MOSAIC_KEY
    )
    if suits_mosaic and not config.use_tokamax_kda:
        return "mosaic"
    if config.use_tokamax_kda is False:
        return "chunked"
    needs = {
        "delta_type=kda": not delta.scalar_decay,
        f"a TPU {' or '.join(TOKAMAX_CHIPS)}": chip is not None and chip.name in TOKAMAX_CHIPS,
        "Tokamax (the tpu extra, under Python 3.12 or later)": request.has_tokamax,
        "dtype=bfloat16": model.dtype == "bfloat16",  # Only its rounding hides the kernel's floor on decays.
        f"kda_chunk_size={TOKAMAX_CHUNK}": config.kda_chunk_size in (None, TOKAMAX_CHUNK),
        "a kda_key_dim of 128 or 256": delta.key_dim in (128, 256),
        "a kda_value_dim of 128 or 256": delta.value_dim in (128, 256),
    }
    unmet = [need for need, met in needs.items() if not met]
    if config.use_tokamax_kda is None:
        # Tokamax documents a beta of up to 1. Beyond it, its inverse loses more digits where keys are alike.
        return "chunked" if unmet or delta.beta_limit > 1 else "tokamax"
    if unmet:
        raise InputError(f"use_tokamax_kda=true needs {'; '.join(unmet)}. Set use_tokamax_kda=auto.")
    return "tokamax"
