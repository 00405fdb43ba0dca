"""Loads weights that were saved with another number of MTP layers. Those layers come last in each stacked weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from maxtext.errors import InputError, note
from maxtext.models.weights import Params
from maxtext.specs.model import ModelSpec
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.shardings import shardings_of, weight_shapes


def load_with_depth(program: Program, depth: int, load: Callable[[ModelSpec, dict[str, Any]], Params]) -> Params:
    """Loads weights that have `depth` MTP layers, and drops or initializes layers to match the program's model.

    `load` reads the stored model, given its spec and the shapes of its weights.
    """
    wanted = program.spec.mtp_depth
    if depth == wanted:
        return load(program.spec, program.weights)
    if depth > wanted:
        note(f"{depth - wanted} layer(s) for multi-token prediction are left out. mtp_num_layers={depth} keeps them")
    elif program.config.lora_rank:
        raise InputError(
            f"These weights lack {wanted - depth} of mtp_num_layers={wanted}, and lora_rank would freeze such layers "
            f"at random values. Set mtp_num_layers={depth}, or train them first without LoRA."
        )
    else:
        note(f"these weights lack {wanted - depth} of mtp_num_layers={wanted}. Such layers start from random weights")
    model = type(program.model)(replace(program.spec, mtp_depth=depth), program.model.target)

    def resize(stored: Params, initial: Params) -> Params:
        resized = {}
        for name, shape in program.weights.items():
            if name not in stored:
                resized[name] = initial[name]
            elif len(stored[name]) >= len(shape):
                resized[name] = stored[name][: len(shape)]
            else:
                resized[name] = initial[name].at[: len(stored[name])].set(stored[name])
        return resized

    stored = load(model.spec, weight_shapes(model, program.rules))
    initial = program.initial_params() if depth < wanted else {}
    return jax.jit(resize, out_shardings=shardings_of(program.weights))(stored, initial)
