"""Tries each collective over each axis of the job's mesh, on numbers whose results are known."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxtext.runtime import peers
from maxtext.trainers.pre_train.outcome import Outcome
from maxtext.trainers.pre_train.program import Program

NUMBERS = 2**18  # Each device has enough of them that the transport for large arrays is used.
MODULUS = 251  # The numbers are below it, so float32 adds them exactly in any order.


def outcomes(program: Program) -> Iterator[Outcome]:
    """Yields an outcome for each mesh axis. Every host must call this, and each gets the same outcomes."""
    rules = program.model.target.rules
    everywhere = rules.sharding(rules.mesh.axis_names)
    zeros = jax.make_array_from_callback((rules.mesh.size,), everywhere, lambda index: np.zeros(1, np.int32))
    for axis, size in rules.mesh.shape.items():
        if size == 1:
            continue
        on_devices = rules.shard_map(partial(_wrong_results, axis), [everywhere.spec], everywhere.spec)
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


def _wrong_results(axis: str, zero: Array) -> dict[str, Array]:
    """Returns, inside shard_map, whether each collective gave this device a wrong result.

    Every device can work out what all others hold, but the compiler cannot, as it does not know that `zero` is 0.
    """
    count, own = lax.axis_size(axis), lax.axis_index(axis)
    everyone, columns = jnp.arange(count), jnp.arange(max(NUMBERS // count, 1))

    def piece(sender: Array, receiver: Array) -> Array:
        return jnp.float32(((7 * sender + 3 * receiver)[..., None] + columns + zero) % MODULUS)

    ring = [(device, (device + 1) % count) for device in range(count)]
    for_all, from_all = piece(own, everyone), piece(everyone, own)
    mine, all_own = piece(own, own), piece(everyone, everyone)
    results = {
        "all-reduce": (lax.psum(mine, axis), all_own.sum(0)),
        "all-gather": (lax.all_gather(mine, axis), all_own),
        "reduce-scatter": (lax.psum_scatter(for_all, axis), from_all.sum(0)),
        "all-to-all": (lax.all_to_all(for_all, axis, 0, 0), from_all),
        "permute": (lax.ppermute(mine, axis, ring), all_own[(own - 1) % count]),
    }
    return {name: (found != expected).any()[None] for name, (found, expected) in results.items()}
