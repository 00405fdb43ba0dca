"""Recomputes a layer in the backward pass, except for the tensors that the policy keeps."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core.primitives import name_p

from maxtext.specs.remat import ROUTES, RematPolicy

CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"


def with_remat(layer: Callable[..., Any], kept: RematPolicy | None, in_loop: bool) -> Callable[..., Any]:
    """Wraps a layer in its remat policy. As the whole body of a scan, `in_loop`, it needs no barrier against CSE."""
    if kept is None:
        return layer
    by_name = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=(*kept.device, ROUTES),
        names_which_can_be_offloaded=kept.host,
        offload_src="device",
        offload_dst="pinned_host",
    )

    def policy(primitive: Any, *operands: Any, **params: Any) -> Any:
        if primitive.name == CUDNN_FORWARD:  # It gives the softmax's statistics too.
            primitive, params = name_p, {"name": "context"}
        # A kernel's softmax statistics share the name of its output. They are small, and a TPU's compiler fails to move
        # them.
        if params.get("name") == "context" and "context" in kept.host and operands[0].ndim < 4:
            return True
        return by_name(primitive, *operands, **params)

    return jax.checkpoint(layer, policy=policy, prevent_cse=not in_loop)
