"""Recomputes a layer in the backward pass, except for the tensors that the policy keeps."""

from collections.abc import Callable
from typing import Any

import jax

from maxtext.specs.remat import Kept


def rematerialised(layer: Callable[..., Any], kept: Kept | None, alone_in_loop: bool) -> Callable[..., Any]:
    """A layer that is the whole body of a scan needs no barrier to keep XLA from undoing the recomputation."""
    if kept is None:
        return layer
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=kept.device,
        names_which_can_be_offloaded=kept.host,
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(layer, policy=policy, prevent_cse=not alone_in_loop)
