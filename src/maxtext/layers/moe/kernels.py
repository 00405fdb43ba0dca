"""Chooses the experts' grouped matmul, and how expert parallelism exchanges tokens."""

import math
from dataclasses import replace

from maxtext.configs.fields import divisors
from maxtext.errors import InputError
from maxtext.layers.moe.keys import MoeSpec
from maxtext.specs.kernels import KernelRequest, Tuning, require
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import ModelSpec

# A round of expert parallelism has capacity for this multiple of an even load. A padded one sends the unused part too.
EXCHANGE_HEADROOM = {"padded": 1.25, "ragged": 1.5}
RAGGED_TPUS = ("v5p", "v6e", "tpu7x")  # The TPUs whose compiler is known to have the ragged all-to-all.


def tuned(tuning: Tuning, model: ModelSpec, moe: MoeSpec, request: KernelRequest) -> Tuning:
    config, nodes = request.config, _expert_nodes(request)
    kernel = _grouped_matmul(model, moe, request)
    tuning = replace(tuning, experts=kernel, exchange=_exchange(request, nodes), expert_nodes=nodes)
    if config.use_tokamax_gmm is not None and request.platform != "gpu":
        tuning = tuning.with_remark("without effect here: use_tokamax_gmm (for GPUs)")
    if config.use_ragged_all_to_all and 1 < request.layout.size("expert") == nodes:
        tuning = tuning.with_remark(
            "without effect here: use_ragged_all_to_all (for experts on several devices of one node)"
        )
    return tuning


def _grouped_matmul(model: ModelSpec, moe: MoeSpec, request: KernelRequest) -> str:
    config, layout = request.config, request.layout
    if not config.sparse_matmul and model.routing.capacity_factor is None:
        return "plain"
    if config.megablox or (config.megablox is None and request.platform == "tpu"):
        if request.platform == "gpu":
            raise InputError("megablox=true is a TPU kernel. Set megablox=auto.")
        return "megablox"
    if request.platform != "gpu":
        return "small tiles" if request.platform == "cpu" else "large tiles"
    widths = moe.latent_dim or model.emb_dim, moe.mlp_dim / layout.size(*TENSOR)
    needs = request.tokamax_needs(model)
    needs["experts whose widths on a device are multiples of 64"] = not any(width % 64 for width in widths)
    if config.use_tokamax_gmm:
        require("use_tokamax_gmm=true", needs, "use_tokamax_gmm=auto")
        return "tokamax"
    # Tokamax's kernel would widen 8-bit operands again, where XLA multiplies them as they are.
    suits = request.suits_tokamax and config.quantization in ("", "te_no_quant") and all(needs.values())
    return "tokamax" if suits and config.use_tokamax_gmm is None else "large tiles"


def _exchange(request: KernelRequest, nodes: int) -> str:
    """Returns how expert parallelism sends tokens within a node."""
    config, layout = request.config, request.layout
    if layout.size("expert") == nodes or config.use_ragged_all_to_all is False:
        return "padded"
    if config.use_ragged_all_to_all:
        require(
            "use_ragged_all_to_all=true", {"an accelerator": request.platform != "cpu"}, "use_ragged_all_to_all=auto"
        )
        return "ragged"
    known = request.platform == "gpu" or (request.chip and request.chip.name in RAGGED_TPUS)
    return "ragged" if known else "padded"


def _expert_nodes(request: KernelRequest) -> int:
    """Returns the number of nodes or slices that the expert axis spans. Nodes that NVLink joins count as one."""
    layout = request.layout
    place = layout.axes.index("expert")
    nodes, devices = layout.dcn[place], math.prod((*layout.ici, *layout.dcn[place + 1 :]))  # From one to the next.
    joined = request.chip.fabric_chips if request.platform == "gpu" and request.chip else 0
    return nodes // max(size for size in divisors(nodes) if size == 1 or size * devices <= joined)


def node_reach(moe: MoeSpec, nodes: int) -> float:
    """Returns the share of tokens that choose an expert of one node under an even load, or with groups a bound."""

    def any_of_own(among: int, chosen: int) -> float:
        """Returns the chance that a choice without replacement hits one of a node's share."""
        return 1 - math.comb(among - -(-among // nodes), chosen) / math.comb(among, chosen)

    if moe.weights_on_input:  # Each choice travels as a token of its own.
        return 1 / nodes
    reach = any_of_own(moe.experts, moe.top_k)
    aligned = moe.groups and not (moe.groups[0] % nodes and nodes % moe.groups[0])
    return min(reach, any_of_own(*moe.groups)) if moe.groups and aligned else reach


def node_share(moe: MoeSpec, nodes: int) -> float:
    """Returns the share of a device's tokens that a round can hold, and sends, for each node."""
    return min(EXCHANGE_HEADROOM["padded"] * node_reach(moe, nodes), 1)
