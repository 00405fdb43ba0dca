"""How MaxText stores a model: under which names, in which shapes, and in which parametrisation."""

from dataclasses import replace
from typing import NamedTuple

from maxtext.configs.schema import Model
from maxtext.errors import InputError
from maxtext.specs.model import ModelSpec, Scales, model_spec
from maxtext.specs.names import weight_names


class Block(NamedTuple):
    """How MaxText stores and parametrises one decoder_block."""

    rope_types: tuple[str, ...] = ("default",)
    scales_queries: bool = False  # Otherwise the attention scale is in the query weights.
    period: int = 1  # The layers in one iteration of its scan.
    suffixes: tuple[str, ...] = ()  # If given, a period is one "layer", scanned or not, whose modules end in these.
    padding: int = 0  # Rows that its presets add to the vocabulary.


# These blocks' checkpoints have given MaxText's own losses here: see end_to_end/test_maxtext_checkpoints.py.
BLOCKS = {
    "llama2": Block(("default", "llama3.1")),
    "mistral": Block(),
    "mixtral": Block(),
    "qwen3": Block(scales_queries=True),
    "qwen3_moe": Block(scales_queries=True),
    "gemma2": Block(period=2, suffixes=("_local", "_global"), padding=128),
    "olmo3": Block(("default", "yarn"), scales_queries=True, period=4),
}
# Modules that one block names differently from the rest.
RENAMED = {
    "mixtral": {"moe_block": "MoeBlock_0"},
    "olmo3": {"self_attention": "attention"},
    "gemma2": {
        "pre_self_attention_layer_norm": "pre_self_attention_norm",
        "post_self_attention_layer_norm": "post_self_attention_norm",
    },
}


class ArrayLocation(NamedTuple):
    """Where one layer's weight lies in a MaxText checkpoint."""

    array: str
    scan_index: int | None = None  # The index on the scan's axis, if the array has one.


def check_verified(config: Model) -> None:
    """Raises unless reading MaxText's checkpoints has been verified for this block and kind of RoPE."""
    block = config.decoder_block.lower()
    if block not in BLOCKS:
        raise InputError(
            f"decoder_block={block}: MaxText's checkpoints are read only for {', '.join(BLOCKS)}. "
            "Convert this one to a Hugging Face folder, and load that."
        )
    if config.rope_type not in BLOCKS[block].rope_types:
        raise InputError(
            f"rope_type={config.rope_type}: MaxText's checkpoints of decoder_block={block} are read only with "
            f"{' or '.join(BLOCKS[block].rope_types)}. Load with the one that it was trained with, and change it later."
        )


def their_spec(config: Model) -> ModelSpec:
    """Returns this model as MaxText parametrises it, with no factor on embeddings: Gemma's is in the weights."""
    spec = model_spec(config)
    normalized = spec.tied and (config.normalize_embedding_logits or config.scale_embedding)
    query = spec.head_dim**-0.5 if BLOCKS[config.decoder_block.lower()].scales_queries else 1.0
    return replace(spec, scales=Scales(query, 1.0, spec.emb_dim**-0.5 if normalized else 1.0, 0.0))


def locations(config: Model, scanned: bool) -> dict[str, list[ArrayLocation]]:
    """Returns the locations of each of our weights: one, or one for each layer that it stacks."""
    spec, found = model_spec(config), {}
    for name, names in weight_names(spec).items():
        path = names.maxtext.split("/")
        if name.startswith("layers."):
            block, depth = config.decoder_block.lower(), len(spec.layers)
            found[name] = [
                _layer_location(block, path[2:], layer, scanned)
                if layer < depth
                else _mtp_location(block, path[2:], layer - depth + 1)
                for layer in spec.owners[name.split(".")[1]]
            ]
        else:
            found[name] = [ArrayLocation(".".join(path))]
    return found


def _layer_location(block: str, path: list[str], layer: int, scanned: bool) -> ArrayLocation:
    scan_index, offset = divmod(layer, BLOCKS[block].period)
    module = RENAMED.get(block, {}).get(path[0], path[0])
    if suffixes := BLOCKS[block].suffixes:
        module += suffixes[offset]
        holder = "layers" if scanned else f"layers_{scan_index}"
    elif BLOCKS[block].period > 1 and scanned:
        holder = f"layers.layers_{offset}"
    else:
        holder = "layers" if scanned else f"layers_{layer}"
    return ArrayLocation(".".join(["decoder", holder, module, *path[1:]]), scan_index if scanned else None)


def _mtp_location(block: str, path: list[str], number: int) -> ArrayLocation:
    """Returns a weight's location in a multi-token prediction layer. Those count from 1, and are never scanned."""
    if path[0] == "mtp_block":
        inside = [path[1].replace("hidden_norm", "hidden_state_norm"), *path[2:]]
    else:
        inside = ["transformer_layer", RENAMED.get(block, {}).get(path[0], path[0]), *path[1:]]
    return ArrayLocation(f"mtp_block.mtp_layer_{number}.mtp_{number}_{'.'.join(inside)}")


def heads_axis(name: str) -> int | None:
    """Returns the axis of one layer's weight that MaxText splits into [head, dim], if there is one."""
    if name == "layers.attention.out.kernel":
        return 0
    return 1 if name.startswith("layers.attention.") and name.endswith(".kernel") else None


def their_shape(name: str, shape: tuple[int, ...], head_dim: int) -> tuple[int, ...]:
    """Returns MaxText's shape for one layer's weight, given ours."""
    axis = heads_axis(name)
    if axis is None:
        return shape[::-1] if name == "head" else shape
    return (*shape[:axis], shape[axis] // head_dim, head_dim, *shape[axis + 1 :])


def pairs_neighbours(name: str, config: Model) -> bool:
    """Returns whether MaxText's RoPE pairs elements 2i and 2i + 1 of this weight's heads.

    Ours pairs i and i + dim / 2.
    """
    return config.rope_type == "llama3.1" and name in ("layers.attention.query.kernel", "layers.attention.key.kernel")
