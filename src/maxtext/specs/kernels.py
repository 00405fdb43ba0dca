"""Chooses the kernels for attention and for experts. One that a setting names, and that cannot run, is an error."""

import math
from dataclasses import dataclass

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.layers.attention.spec import head_dims
from maxtext.layers.moe.keys import MoeSpec
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import TENSOR, Layout
from maxtext.specs.model import ModelSpec

# A round of expert parallelism has room for this many times an even load. Only padded ones send the unused room.
EXCHANGE_HEADROOM = {"padded": 1.25, "ragged": 1.5}
WIDEST_TOKAMAX_HEAD = 256
RAGGED_TPUS = ("v5p", "v6e", "tpu7x")  # Those whose compiler is known to have the ragged all-to-all.


@dataclass(frozen=True)
class Device:
    platform: str
    chip: Chip | None  # None: not in hardware.yml.
    has_tokamax: bool

    @property
    def suits_tokamax(self) -> bool:
        """Hopper and Blackwell. Its kernels for Ampere are experimental, so they must be asked for."""
        return bool(self.chip and 90 <= (self.chip.compute_capability or 0) < 110)


def attention(config: Speed, model: ModelSpec, device: Device, context: str) -> str:
    narrow = max(model.head_dim, model.value_dim) <= WIDEST_TOKAMAX_HEAD  # See `remarks` for global_head_dim.
    tokamax = _tokamax_needs(model, device) | {f"heads of at most {WIDEST_TOKAMAX_HEAD}": narrow}
    cudnn = {
        "a GPU": device.platform == "gpu",
        "dtype=bfloat16": model.dtype == "bfloat16",
        "a head_dim that is a multiple of 8, up to 128": all(dim % 8 == 0 and dim <= 128 for dim in head_dims(model)),
        "a v_head_dim equal to the size of the keys": model.value_dim == model.head_dim,
        "an even max_target_length": config.max_target_length % 2 == 0,
        "attention_sink=false": not model.attention_options.sinks,
        "attn_logits_soft_cap=0": model.attention_cap is None,
        "context_parallel_strategy=ulysses, with context and tensor axes that divide the heads": "gather"
        not in context,
    }
    name: str = config.attention
    if name in ("autoselected", "flash"):
        if device.platform != "gpu":
            return "splash" if device.platform == "tpu" else "blocked"
        if device.suits_tokamax and all(tokamax.values()):
            return "tokamax"
        if name == "autoselected":
            return "cudnn" if all(cudnn.values()) else "blocked"
    if name == "cudnn_flash_te":
        cudnn["chunk_attn_window_size=0"] = not any(
            layer.attention and layer.attention.chunked for layer in model.layers
        )
        cudnn["max_segments_per_seq, such as 32, for packed rows"] = (
            not config.packed or config.max_segments_per_seq > 0
        )
    if name in ("dot_product", "blocked", "splash"):
        return name
    _require(f"attention={name}", tokamax if name == "tokamax" else cudnn, "attention=autoselected")
    return {"tokamax": "tokamax", "cudnn_flash_te": "cudnn_te"}.get(name, "cudnn")


def experts(config: Speed, model: ModelSpec, device: Device, layout: Layout) -> str | None:
    if not (moe := model.moe):
        return None
    if not config.sparse_matmul and model.routing.capacity_factor is None:
        return "plain"
    if config.megablox or (config.megablox is None and device.platform == "tpu"):
        if device.platform == "gpu":
            raise InputError("megablox=true is a TPU kernel. Set megablox=auto.")
        return "megablox"
    if device.platform != "gpu":
        return "looped tiles" if device.platform == "cpu" else "batched tiles"
    widths = moe.latent_dim or model.emb_dim, moe.mlp_dim / layout.size(*TENSOR)
    needs = _tokamax_needs(model, device)
    needs["experts whose widths on a device are multiples of 64"] = not any(width % 64 for width in widths)
    if config.use_tokamax_gmm:
        _require("use_tokamax_gmm=true", needs, "use_tokamax_gmm=auto")
        return "tokamax"
    # Tokamax's kernel would widen 8-bit operands again, where XLA multiplies them as they are.
    suits = device.suits_tokamax and config.quantization in ("", "te_no_quant") and all(needs.values())
    return "tokamax" if suits and config.use_tokamax_gmm is None else "batched tiles"


def exchange(config: Speed, device: Device, layout: Layout) -> str:
    """How expert parallelism sends tokens within a node."""
    if layout.size("expert") == expert_nodes(device, layout) or config.use_ragged_all_to_all is False:
        return "padded"
    if config.use_ragged_all_to_all:
        _require(
            "use_ragged_all_to_all=true", {"an accelerator": device.platform != "cpu"}, "use_ragged_all_to_all=auto"
        )
        return "ragged"
    known = device.platform == "gpu" or (device.chip and device.chip.name in RAGGED_TPUS)
    return "ragged" if known else "padded"


def expert_nodes(device: Device, layout: Layout) -> int:
    """The nodes or slices that the expert axis spans. Nodes that NVLink joins count as one."""
    place = layout.axes.index("expert")
    nodes, devices = layout.dcn[place], math.prod((*layout.ici, *layout.dcn[place + 1 :]))  # From one to the next.
    joined = device.chip.fabric_chips if device.platform == "gpu" and device.chip else 0
    return nodes // max(size for size in divisors(nodes) if size == 1 or size * devices <= joined)


def node_reach(moe: MoeSpec, nodes: int) -> float:
    """The share of tokens that choose any expert of a given node, under an even load. With groups, at most that."""

    def any_of_own(among: int, chosen: int) -> float:
        """The chance that a choice without replacement hits one of a node's part."""
        return 1 - math.comb(among - -(-among // nodes), chosen) / math.comb(among, chosen)

    if moe.weights_on_input:  # Each choice travels as a token of its own.
        return 1 / nodes
    reach = any_of_own(moe.experts, moe.top_k)
    aligned = moe.groups and not (moe.groups[0] % nodes and nodes % moe.groups[0])
    return min(reach, any_of_own(*moe.groups)) if moe.groups and aligned else reach


def node_share(moe: MoeSpec, nodes: int) -> float:
    """The share of a device's tokens that a round has room for, and sends, to each node."""
    return min(EXCHANGE_HEADROOM["padded"] * node_reach(moe, nodes), 1)


def remarks(config: Speed, model: ModelSpec, device: Device, layout: Layout, attention: str = "") -> tuple[str, ...]:
    """What a user should know of the choices above."""
    missing = device.suits_tokamax and not device.has_tokamax and model.dtype == "bfloat16"
    idle = model.moe and config.use_tokamax_gmm is not None and device.platform != "gpu"
    wide = attention == "tokamax" and max(head_dims(model)) > WIDEST_TOKAMAX_HEAD
    apart = config.use_ragged_all_to_all and 1 < layout.size("expert") == expert_nodes(device, layout)
    found = {
        "Tokamax has faster kernels for this GPU. Install the cuda extra, under Python 3.12 or later": missing,
        "without effect here: use_tokamax_gmm (for GPUs)": idle,
        "without effect here: use_ragged_all_to_all (for experts on several devices of one node)": apart,
        f"the layers of global_head_dim take blocked attention, as Tokamax's heads end at {WIDEST_TOKAMAX_HEAD}": wide,
    }
    return tuple(text for text, holds in found.items() if holds)


def _tokamax_needs(model: ModelSpec, device: Device) -> dict[str, bool]:
    return {
        "a GPU": device.platform == "gpu",
        "dtype=bfloat16": model.dtype == "bfloat16",
        "Tokamax, which the cuda extra has under Python 3.12 or later": device.has_tokamax,
    }


def _require(setting: str, needs: dict[str, bool], instead: str) -> None:
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"{setting} needs {'; '.join(unmet)}. Use {instead}.")
