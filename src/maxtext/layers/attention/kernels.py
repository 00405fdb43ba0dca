"""Chooses attention's kernel. A kernel that a setting names, and that cannot run, is an error."""

import math
from dataclasses import replace

from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.layers.attention.keys import AttentionSpec
from maxtext.specs.kernels import KernelRequest, SplashTiles, Tuning, require
from maxtext.specs.model import ModelSpec

WIDEST_TOKAMAX_HEAD = 256


def tuned(tuning: Tuning, model: ModelSpec, request: KernelRequest) -> Tuning:
    """Returns `tuning` with one kernel for all of the model's attention layers."""
    if tuning.attention:
        return tuning
    tuning = replace(tuning, attention=_kernel(model, request, tuning.context))
    if tuning.attention == "splash":
        query_shards = request.layout.size("context") if "gather" in tuning.context else 1
        return replace(tuning, splash=_splash_tiles(request.config, model, query_shards))
    if tuning.attention == "tokamax" and max(_head_dims(model)) > WIDEST_TOKAMAX_HEAD:
        return tuning.with_remark(
            f"the layers of global_head_dim take blocked attention, as Tokamax's heads end at {WIDEST_TOKAMAX_HEAD}"
        )
    return tuning


def _head_dims(model: ModelSpec) -> set[int]:
    """Returns every head size that the kernel must take."""
    return {model.head_dim, *(each.heads.head_dim for each in model.find_all(AttentionSpec) if each.heads)}


def _kernel(model: ModelSpec, request: KernelRequest, context: str) -> str:
    config = request.config
    narrow = max(model.head_dim, model.value_dim) <= WIDEST_TOKAMAX_HEAD
    tokamax = request.tokamax_needs(model) | {f"heads of at most {WIDEST_TOKAMAX_HEAD}": narrow}
    cudnn = {
        "a GPU": request.platform == "gpu",
        "dtype=bfloat16": model.dtype == "bfloat16",
        "a head_dim that is a multiple of 8, up to 128": all(dim % 8 == 0 and dim <= 128 for dim in _head_dims(model)),
        "a v_head_dim equal to the size of the keys": model.value_dim == model.head_dim,
        "an even max_target_length": config.max_target_length % 2 == 0,
        "attention_sink=false": not model.attention_options.sinks,
        "attn_logits_soft_cap=0": model.attention_cap is None,
        "context_parallel_strategy=ulysses, with context and tensor axes that divide the heads": "gather"
        not in context,
    }
    name: str = config.attention
    if name in ("autoselected", "flash"):
        if request.platform != "gpu":
            return "splash" if request.platform == "tpu" else "blocked"
        if request.suits_tokamax and all(tokamax.values()):
            return "tokamax"
        if name == "autoselected":
            return "cudnn" if all(cudnn.values()) else "blocked"
    if name == "cudnn_flash_te":
        cudnn["chunk_attn_window_size=0"] = not any(each.chunked for each in model.find_all(AttentionSpec))
        cudnn["max_segments_per_seq, such as 32, for packed sequences"] = (
            not config.packed or config.max_segments_per_seq > 0
        )
    if name in ("dot_product", "blocked", "splash"):
        return name
    require(f"attention={name}", tokamax if name == "tokamax" else cudnn, "attention=autoselected")
    return {"tokamax": "tokamax", "cudnn_flash_te": "cudnn_te"}.get(name, "cudnn")


def _splash_tiles(config: Speed, model: ModelSpec, query_shards: int) -> SplashTiles:
    length = -(-config.max_target_length // query_shards // 128) * 128
    # Larger tiles run faster, until they overflow on-chip memory or mostly cover masked scores.
    largest = 1024 if length >= 4096 and max(_head_dims(model)) <= 128 and model.dtype == "bfloat16" else 512
    default = max(size for size in range(128, largest + 1, 128) if length % size == 0)
    sizes = {}
    for name in ("q", "kv", "q_dkv", "kv_dkv", *(() if config.sa_use_fused_bwd_kernel else ("q_dq", "kv_dq"))):
        size = sizes[f"block_{name}"] = min(getattr(config, f"sa_block_{name}") or default, length)
        if length % size:
            raise InputError(
                f"sa_block_{name}={size} must divide the sequence of {length} tokens. Use {default} or auto."
            )
    for name in ("kv", "kv_dkv"):
        outer, given = sizes[f"block_{name}"], getattr(config, f"sa_block_{name}_compute")
        inner = sizes[f"block_{name}_compute"] = min(given, length) if given else math.gcd(outer, 512)
        if outer % inner:
            raise InputError(f"sa_block_{name}_compute={given} must divide sa_block_{name}={outer}. Change one.")
    layouts = tuple((f"{name}_layout", getattr(config, f"sa_{name}_layout")) for name in "qkv")
    return SplashTiles(tuple(sizes.items()), layouts, config.sa_use_fused_bwd_kernel)
