"""Tries each collective over each axis of the job's mesh, on numbers whose results are known."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxtext.runtime import peers
from maxtext.tools.check.outcome import Outcome
from maxtext.trainers.pre_train.program import Program

NUMBERS = 2**18  # Of each device: enough for the transport that large arrays take.
MODULUS = 251  # The numbers are below it, so float32 adds them exactly in any order.


def outcomes(program: Program) -> Iterator[Outcome]:
    """Every host must call it, and each gets the same outcomes."""
    rules = program.model.target.rules
    everywhere = rules.sharding(rules.mesh.axis_names)
    zeros = jax.make_array_from_callback((rules.mesh.size,), everywhere, lambda index: np.zeros(1, np.int32))
    for axis, size in rules.mesh.shape.items():
        if size == 1:
            continue
        on_devices = rules.local(partial(mistakes, axis), [everywhere.spec], everywhere.spec)
        found = program.compile(jax.jit(on_devices).lower(zeros))(zeros)
        # Each host reads its own devices' verdicts, so that no collective vouches for itself.
        own = [
            f"{name} is wrong on device {shard.device.id} of process {jax.process_index()}"
            for name, wrong in found.items()
            for shard in wrong.addressable_shards
            if np.asarray(shard.data).any()
        ]
        problems = peers.gather(own[0] if own else None)
        detail = problems[0] if problems else f"{', '.join(found)} are exact"
        remedy = "No setting avoids this. Check that host's devices and links, and compile_xla_flags."
        yield Outcome(f"collectives over {axis} {size}", not problems, detail, remedy)


def mistakes(axis: str, zero: Array) -> dict[str, Array]:
    """On one device. Every device can work out what all others hold, but the compiler cannot, as it lacks `zero`."""
    count, own = lax.axis_size(axis), lax.axis_index(axis)
    everyone, columns = jnp.arange(count), jnp.arange(max(NUMBERS // count, 1))

    def piece(sender: Array, receiver: Array) -> Array:
        return jnp.float32(((7 * sender + 3 * receiver)[..., None] + columns + zero) % MODULUS)

    onward = [(device, (device + 1) % count) for device in range(count)]
    for_all, from_all, mine, all_own = (
        piece(own, everyone),
        piece(everyone, own),
        piece(own, own),
        piece(*[everyone] * 2),
    )
    results = {
        "all-reduce": (lax.psum(mine, axis), all_own.sum(0)),
        "all-gather": (lax.all_gather(mine, axis), all_own),
        "reduce-scatter": (lax.psum_scatter(for_all, axis), from_all.sum(0)),
        "all-to-all": (lax.all_to_all(for_all, axis, 0, 0), from_all),
        "permute": (lax.ppermute(mine, axis, onward), all_own[(own - 1) % count]),
    }
    return {name: (found != expected).any()[None] for name, (found, expected) in results.items()}
