"""Loads weights that were saved with another number of MTP layers. Those are the last rows of the layers' stacks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from maxtext.errors import note
from maxtext.models.weights import Params, declared
from maxtext.specs.model import ModelSpec
from maxtext.trainers.pre_train.program import Program


def loaded(program: Program, depth: int, load: Callable[[ModelSpec, dict[str, Any]], Params]) -> Params:
    """`load` reads the model with `depth` MTP layers, given its spec and the shapes of its weights."""
    wanted = program.spec.mtp_depth
    if depth == wanted:
        return load(program.spec, program.weights)
    if depth > wanted:
        note(f"{depth - wanted} layer(s) for multi-token prediction are left out. mtp_num_layers={depth} keeps them")
    else:
        note(f"these weights lack {wanted - depth} of mtp_num_layers={wanted}. Such layers start from random weights")
    model = type(program.model)(replace(program.spec, mtp_depth=depth), program.model.target)
    shapes = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=program.rules.weight(name, x.shape, x.logical_axes))
        for name, x in declared(model).items()
    }

    def fitted(theirs: Params, new: Params) -> Params:
        def one(name: str, rows: int) -> Array:
            if name not in theirs:
                return new[name]
            return (
                theirs[name][:rows]
                if len(theirs[name]) >= rows
                else new[name].at[: len(theirs[name])].set(theirs[name])
            )

        return {name: one(name, len(shape)) for name, shape in program.weights.items()}

    shardings = {name: shape.sharding for name, shape in program.weights.items()}
    return jax.jit(fitted, out_shardings=shardings)(
        load(model.spec, shapes), program.initial_params() if depth < wanted else {}
    )
