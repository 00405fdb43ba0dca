"""How layers declare weights, and how a model and its values come apart and together.

A module holds only the shape, logical axes and initial distribution of each weight. The values live in one flat
dictionary, which is all that optimizers, checkpoints and shardings see; `bind` puts them in the model inside a step.
"""

import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from maxtext.layers.table import Init
from maxtext.specs.model import ModelSpec

Params = dict[str, Any]
M = TypeVar("M", bound=nnx.Module)


def declare(spec: ModelSpec, init: Init, dtype: str | None = None, /, **sizes: int) -> nnx.Param[Any]:
    """Declares a weight whose dimensions are given in order, each under its logical name."""
    shape = jax.ShapeDtypeStruct(tuple(sizes.values()), dtype or spec.weight_dtype)
    return nnx.Param(shape, logical_axes=tuple(sizes), distribution=init)


def stacked(module: M, count: int) -> M:
    """Returns the module with `count` of every weight, along a new first axis."""
    return jax.tree.map(lambda weight: jax.ShapeDtypeStruct((count, *weight.shape), weight.dtype), module)


def declared(model: nnx.Module) -> dict[str, nnx.Param[Any]]:
    """Returns a module's weights by their dotted names."""
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    named = ((jax.tree_util.keystr(path, simple=True, separator="."), weight) for path, weight in leaves)
    return {name.removesuffix(".lora_base"): weight for name, weight in named}  # A matrix with an adapter.


def bind(model: M, params: Params) -> M:
    """Returns the module with these values in its weights."""
    return jax.tree.unflatten(jax.tree.structure(model), [params[name] for name in declared(model)])


def initial_values(model: nnx.Module, seed: Any, factors: Mapping[str, float] | None = None) -> Params:
    """Draws the first weights.

    Each weight's random key comes from its name, so a new weight leaves the others as they were. `factors`
    multiply the weights that they name.
    """
    weights = declared(model)
    numbers = np.array([zlib.crc32(name.encode()) for name in weights], np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed, impl="threefry2x32"), numbers)
    return {
        name: (weight.distribution.draw(key, weight.shape) * (factors or {}).get(name, 1)).astype(weight.dtype)
        for (name, weight), key in zip(weights.items(), keys, strict=True)
    }
