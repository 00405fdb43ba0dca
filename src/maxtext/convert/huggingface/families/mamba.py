"""What the classes with Mamba-2 layers share: the block's tensors, and the limits on its step."""

import math
from typing import Any

from maxtext.convert.huggingface.families.mapping import Fields, Joined, Keys, Link, only_written
from maxtext.errors import InputError

_INFINITY = {"__float__": "Infinity"}  # How transformers 5 writes it. Earlier versions write the bare word.


def tensors(module: str) -> dict[str, str]:
    """Returns the tensors of the block's weights that are joined to no other, for a class's name of the block."""
    names = {"step_bias": "dt_bias", "log_rate": "A_log", "skip": "D", "out_norm_gain": "norm.weight"}
    names |= {"out.kernel": "out_proj.weight", "out.bias": "out_proj.bias"}
    return {f"mamba.{weight}": f"{module}.{tensor}" for weight, tensor in names.items()}


def joined(module: str) -> list[Joined]:
    """Returns the block's one input projection and its one convolution, each with its bias."""
    convolved = "value", "key", "query"
    projected = "gate", *convolved, "step"
    return [
        Joined(f"{module}.{tensor}", tuple(f"mamba.{name}{suffix}" for name in names))
        for tensor, names, suffix in (
            ("in_proj.weight", projected, ".kernel"),
            ("in_proj.bias", projected, ".bias"),
            ("conv1d.weight", convolved, "_conv"),
            ("conv1d.bias", convolved, "_conv_bias"),
        )
    ]


def _read_step_limits(fields: Fields) -> Keys:
    limits = fields.get("mamba_dt_limit") or fields.get("time_step_limit") or (0.0, math.inf)
    if len(limits) != 2:
        raise InputError(f"time_step_limit={limits} must be the smallest step and the largest.")
    return {"mamba_min_step": limits[0], "mamba_max_step": None if limits[1] in (math.inf, _INFINITY) else limits[1]}


def _write_step_limits(config: Any, spec: Any) -> Fields:
    limited = config.mamba_min_step or config.mamba_max_step
    return {"time_step_limit": [config.mamba_min_step, config.mamba_max_step or _INFINITY]} if limited else {}


def chunk_size(name: str) -> Link:
    """Returns the link for the size of chunks, which changes no result. An export keeps one that the job set."""
    return only_written(lambda config, spec: {name: size} if (size := config.mamba_chunk_size or 0) > 1 else {})


STEP_LIMITS = Link(_read_step_limits, _write_step_limits)
