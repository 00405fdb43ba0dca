"""Runs streaming DiLoCo's transfers beside the step that follows a sync.

Replicas take up a fragment only num_communication_overlapping_steps after it was synced. So its merge can wait for the
next step, which still has the same weights as its input. The compiler overlaps no conditional with other work, so there
is a compiled step for each merge that can be owed, and the host picks. The results are the same.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax

from maxtext.configs.derived import syncs
from maxtext.configs.schema import Config
from maxtext.trainers.diloco.sync import LAYERS, MERGE, TABLES, synced
from maxtext.trainers.pre_train.program import Program, State

MERGES = ("", TABLES, LAYERS)


def forms(program: Program) -> dict[str, Program]:
    """By the merge that is owed when each runs."""
    return {merge: program.owing(merge) for merge in MERGES} if _overlaps(program.config) else {"": program}


def owed_after(config: Config, step: int) -> str:
    interval, fragments = syncs(config)
    if not _overlaps(config) or (step + 1) % interval:
        return ""
    return LAYERS if (step + 1) // interval % fragments else TABLES


@lru_cache(maxsize=1)
def merging(program: Program) -> Callable[[State], State]:
    """Makes the merge by itself, for an evaluation or a checkpoint that comes first."""
    merge = partial(synced, program.config, mesh=program.rules.mesh, only=MERGE)
    return jax.jit(merge, out_shardings=program.shardings, donate_argnums=0)


def _overlaps(config: Config) -> bool:
    """A compiled_trainstep_file holds one step."""
    delayed = config.enable_streaming_diloco and config.num_communication_overlapping_steps > 0
    return delayed and not config.compiled_trainstep_file
