"""Chooses the kernel for the delta rule."""

from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.specs.hardware import Chip
from maxtext.specs.kernels import Device
from maxtext.specs.model import ModelSpec

TOKAMAX_CHIPS = ("v6e", "tpu7x")
TOKAMAX_CHUNK = 64
MOSAIC_TILE = 64  # The rows of a tensor core's matmul: the GPU kernel's chunk, and the multiple to which it pads heads.
WIDEST_MOSAIC_KEY = 256
CPU_KDA_CHUNK = 32  # The work inside chunks grows with their size, and a CPU gains little from a shorter loop.


def delta_chunk(config: Speed, model: ModelSpec, on_cpu: bool) -> int:
    """0 for a model without the rule."""
    if not model.delta:
        return 0
    if model.delta.scalar_decay:
        return config.gdn_chunk_size
    return config.kda_chunk_size or (CPU_KDA_CHUNK if on_cpu else TOKAMAX_CHUNK)


def delta_kernel(config: Speed, model: ModelSpec, chip: Chip | None, has_tokamax: bool) -> str:
    """One of "tokamax" (TPUs), "mosaic" (GPUs) and "chunked" (plain JAX)."""
    delta = model.delta
    if not config.use_tokamax_kda and _suits_mosaic(config, model, chip, has_tokamax):
        return "mosaic"
    if delta is None or config.use_tokamax_kda is False:
        return "chunked"
    needs = {
        "delta_type=kda": not delta.scalar_decay,
        f"a TPU {' or '.join(TOKAMAX_CHIPS)}": chip is not None and chip.name in TOKAMAX_CHIPS,
        "Tokamax (the tpu extra, under Python 3.12 or later)": has_tokamax,
        "dtype=bfloat16": model.dtype == "bfloat16",  # Only its rounding hides the kernel's floor on decays.
        f"kda_chunk_size={TOKAMAX_CHUNK}": config.kda_chunk_size in (None, TOKAMAX_CHUNK),
        "a kda_key_dim of 128 or 256": delta.key_dim in (128, 256),
        "a kda_value_dim of 128 or 256": delta.value_dim in (128, 256),
    }
    obstacles = [need for need, met in needs.items() if not met]
    if config.use_tokamax_kda is None:
        # Tokamax documents a beta of up to 1. Beyond it, its inverse loses more digits where keys are alike.
        return "chunked" if obstacles or delta.beta_limit > 1 else "tokamax"
    if obstacles:
        raise InputError(f"use_tokamax_kda=true needs {'; '.join(obstacles)}. Set use_tokamax_kda=auto.")
    return "tokamax"


def _suits_mosaic(config: Speed, model: ModelSpec, chip: Chip | None, has_tokamax: bool) -> bool:
    """The kernel does not use Tokamax, but needs as recent a JAX, on the same GPUs."""
    return (
        has_tokamax
        and Device("gpu", chip, has_tokamax).suits_tokamax
        and model.dtype == "bfloat16"
        and delta_chunk(config, model, on_cpu=False) == MOSAIC_TILE
        and model.delta is not None
        and model.delta.key_dim <= WIDEST_MOSAIC_KEY
    )
