"""Loads the weights of an objective's frozen models, and checks that a resumed run gets the ones that it had."""

import zlib
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.checkpoint import manifest, record
from maxtext.checkpoint.steps import written_by_maxtext
from maxtext.errors import InputError, note, quietly
from maxtext.models.weights import Params
from maxtext.runtime import peers
from maxtext.trainers.pre_train.program import FrozenModel, Program
from maxtext.trainers.pre_train.shardings import shardings_of
from maxtext.trainers.pre_train.start import load_params


def load(program: Program, *others: Program) -> None:
    """Loads a program's frozen models unless it has them, and gives the same arrays to the run's `others`.

    Every host must call this.
    """
    for name, model in program.frozen_models.items():
        if model.params is None:
            note(f"loading the frozen model {name} from {model.source.path}")
            model.params = _placed(_read(model), model)
        for other in (each.frozen_models[name] for each in others):
            other.params = _placed(model.params, other)


def fingerprints(program: Program) -> dict[str, int]:
    """Returns a checksum of each loaded frozen model, which no mesh, dtype or path changes. Every host must call it."""

    def summed_bits(params: Params) -> jax.Array:
        rounded = (
            jax.lax.bitcast_convert_type(params[name].astype(jnp.bfloat16), jnp.uint16) for name in sorted(params)
        )
        return jnp.stack([bits.sum(dtype=jnp.uint32) for bits in rounded])

    sums = jax.jit(summed_bits, out_shardings=program.rules.sharding())
    return {name: zlib.crc32(np.asarray(sums(each.params)).tobytes()) for name, each in program.frozen_models.items()}


def check_unchanged(program: Program, found: dict[str, int], resumed_from: Path | None) -> None:
    """Refuses to resume a run's own checkpoint with other frozen weights than those that it was trained with."""
    if not (found and resumed_from):
        return
    with peers.synchronized_errors():
        saved = manifest.read(resumed_from, program.config.plugins)
        for name, fingerprint in found.items():
            if saved.frozen_models.get(name, fingerprint) != fingerprint:
                before = saved.config.distill_teacher_path
                raise InputError(
                    f"Cannot resume {resumed_from}, as {program.frozen_models[name].source} has other weights than "
                    f"it was trained with{before and f', which were at {before}'}. Restore those, or give that "
                    "checkpoint to a new run_name as load_full_state_path."
                )


def _read(model: FrozenModel) -> Params:
    source = model.source
    step = None if record.is_hugging_face(source.path) else record.step_of(source.path)
    by_maxtext = step and written_by_maxtext(step)
    try:
        # The notes on other sources are about layers for multi-token prediction, which a frozen model never runs.
        with source.named_in_errors(), nullcontext() if by_maxtext else quietly():
            return load_params(model.program, source.path)
    except InputError as error:
        if by_maxtext and model.program.config.distill_teacher_path:
            advice = "MaxText records no settings, so give the teacher's as in teacher_overrides='{model_name: NAME}'."
            raise InputError(f"{error} {advice}") from error
        raise


def _placed(params: Params, model: FrozenModel) -> Params:
    return jax.device_put(params, shardings_of(model.shapes))
