"""Runs the job's first step twice, and compares the bits of its results."""

from contextlib import closing
from typing import Any

import jax

from maxtext.checkpoint import checksums
from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.runtime import peers
from maxtext.trainers.pre_train.program import Program


def differences(program: Program, step: Any, data: Loader) -> list[str]:
    """Returns the names of the arrays that differ on any host.

    The data must have a batch, and every host must call this.
    """
    batch_size = program.layout.global_batch
    feed = program.feed(batch_size)
    with closing(data.batches({}, batch_size, feed.own)) as read, peers.synchronized_errors():
        own = next(read)[0]
    first, second = (_checksums(program, step, feed.put_own(own)) for _ in range(2))
    differing = [name for name in first if first[name] != second[name]]
    return next(iter(peers.gather(differing or None)), [])


def _checksums(program: Program, step: Any, batch: Batch) -> dict[str, list[int]]:
    """Runs one step from new weights, and returns its results' checksums.

    The weights are initialized again, as the devices may lack the memory for a copy of the state.
    """
    state, metrics = step(program.initial_state(program.initial_params()), batch)
    arrays = jax.tree.leaves_with_path({"state": state, "metrics": metrics})
    return {jax.tree_util.keystr(path, simple=True, separator="/"): checksums.on_devices(x) for path, x in arrays}
