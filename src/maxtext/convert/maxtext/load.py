"""Loads what MaxText saved: the weights alone, or with AdamW's state and the step."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxtext.checkpoint.arrays import Arrays
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.configs.schema import Config, Model
from maxtext.convert.maxtext import layout
from maxtext.convert.maxtext.reader import TreeReader
from maxtext.errors import InputError, note
from maxtext.specs.conversion import Affine, conversions
from maxtext.specs.model import model_spec

WEIGHTS = "params.params."
# Where AdamW's state is, and what leads the names of a moment's arrays. The second is under skip_step_on_spikes.
ADAM = {"opt_state.0.": "params.", "opt_state.inner_state.0.": ""}
WEIGHTS_ONLY = "give the path to a new run_name as load_parameters_path"
# Presets whose RoPE theta is another in MaxText, with its value there.
THEIR_THETAS = {"qwen3-30b-a3b": 10_000_000, "qwen3-235b-a22b": 5_000_000}


def wrote(path: Path) -> bool:
    """Returns whether MaxText wrote a step's folder. Ours has a manifest, and its weights are one level higher."""
    return written_by_maxtext(path) and any(name.startswith(WEIGHTS) for name in Arrays(path).names)


def load_weights(path: Path, config: Model, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """Returns a MaxText checkpoint's weights in our parametrisation, with the dtypes and shardings of `shapes`."""
    layout.check_verified(config)
    tree = TreeReader(Arrays(path), WEIGHTS, config, shapes)
    _note_differences(config, tree.padding)
    return tree.load(_changes(config))


def load_state(path: Path, config: Config, shapes: Any) -> Any:
    """Returns a training state like `shapes`. State that MaxText lacks, such as the history of spikes, starts at 0."""
    layout.check_verified(config)
    arrays = Arrays(path)
    adam = _adam_prefix(arrays, config)
    changes = _changes(config)
    params = load_weights(path, config, shapes.params)
    mu, nu = (
        TreeReader(arrays, f"{adam}{x}.{ADAM[adam]}", config, _moment_shapes(shapes.opt_state, x)) for x in ("mu", "nu")
    )
    if layout.their_spec(config).scales != model_spec(config).scales:
        note("this run scales some weights otherwise than MaxText, so Adam will move those differently from here on")
    step = _count(arrays, "step")

    def filled(node: Any) -> Any:
        if _is_adam(node):
            # A weight that is multiplied by a has its gradient divided by a.
            first = mu.load({name: Affine(1 / change.times) for name, change in changes.items()})
            second = nu.load({name: Affine(change.times**-2) for name, change in changes.items()})
            return node._replace(count=_full(node.count, _count(arrays, f"{adam}count")), mu=first, nu=second)
        return node._replace(count=_full(node.count, step)) if _is_schedule(node) else _full(node, 0)

    opt_state = jax.tree.map(filled, shapes.opt_state, is_leaf=lambda node: _is_adam(node) or _is_schedule(node))
    return shapes._replace(step=_full(shapes.step, step), params=params, opt_state=opt_state)


def _adam_prefix(arrays: Arrays, config: Config) -> str:
    """Returns the prefix of AdamW's arrays, or raises if this config cannot continue from them."""
    if config.enable_diloco or config.opt_type != "adamw":
        key = "enable_diloco=true" if config.enable_diloco else f"opt_type={config.opt_type}"
        raise InputError(
            f"{key} cannot continue {arrays.path}: of MaxText's states, only plain AdamW's is read. "
            f"To start from its weights, {WEIGHTS_ONLY}."
        )
    for key in ("trainable_parameters_mask", "lora_rank"):
        if getattr(config, key):
            raise InputError(f"{key} cannot continue {arrays.path}. Instead, {WEIGHTS_ONLY}.")
    for prefix in ADAM:
        if {"step", f"{prefix}count"} <= arrays.names:
            return prefix
    raise InputError(f"{arrays.path} has no state of opt_type=adamw. To start from its weights, {WEIGHTS_ONLY}.")


def _changes(config: Model) -> dict[str, Affine]:
    return conversions(layout.their_spec(config), model_spec(config))


def _is_adam(node: Any) -> bool:
    return getattr(node, "_fields", ()) == ("count", "mu", "nu")


def _is_schedule(node: Any) -> bool:
    return getattr(node, "_fields", ()) == ("count",)


def _moment_shapes(opt_state: Any, moment: str) -> dict[str, Any]:
    return getattr(next(filter(_is_adam, jax.tree.leaves(opt_state, is_leaf=_is_adam))), moment)


def _count(arrays: Arrays, name: str) -> int:
    return int(arrays.read(arrays.open(name))[0])


def _full(shape: Any, value: int) -> jax.Array:
    values = np.full(shape.shape, value, shape.dtype)
    return jax.make_array_from_callback(shape.shape, shape.sharding, lambda index: values[index])


def _note_differences(config: Model, padding: int) -> None:
    """Prints where our presets differ from MaxText's, whose checkpoints do not record their settings."""
    if padding:
        note(
            f"the {padding} rows with which MaxText pads the vocabulary are left out. To keep its exact losses, set "
            f"vocab_size={config.vocab_size + padding} override_model_config=true"
        )
    if config.rope_type == "yarn" and "L" in config.layer_pattern and not config.local_rope_scaling:
        note(
            "MaxText applies YaRN to sliding layers too, and this run does not. "
            "For weights that it trained so, set local_rope_scaling=true"
        )
    if (theta := THEIR_THETAS.get(config.model_name)) and theta != config.rope_max_timescale:
        note(
            f"MaxText's {config.model_name} has another RoPE. For weights that it trained so, set "
            f"rope_max_timescale={theta} override_model_config=true"
        )
