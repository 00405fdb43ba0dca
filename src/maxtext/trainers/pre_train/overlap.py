"""Runs streaming DiLoCo's transfers beside the step that follows a sync.

Replicas take up a fragment only num_communication_overlapping_steps after it was synced. So its merge can wait for the
next step, which still has the same weights as its input. The compiler overlaps no conditional with other work, so there
is a compiled step for each kind of transfer, there and back, and the host picks.
The results are the same.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax

from maxtext.configs.derived import syncs
from maxtext.configs.schema import Config
from maxtext.trainers.diloco.sync import LAYERS, NOTHING, TABLES, PendingSync, synced
from maxtext.trainers.pre_train.program import Program, State

PLAIN = PendingSync(NOTHING, None)  # It serves any step that owes no merge.


def forms(program: Program) -> dict[PendingSync, Program]:
    """Those of the first period's steps, which have fewer restarts, and of any later one's."""
    if not _overlaps(config := program.config):
        return {PLAIN: program}
    found = (due_in(config, step, owed_after(config, step - 1)) for step in range(2 * syncs(config).period))
    return {due: program.with_pending_sync(due) for due in dict.fromkeys([PLAIN, *found])}


def due_in(config: Config, step: int, pending_sync: int) -> PendingSync:
    restart = owed_after(config, step - config.num_communication_overlapping_steps)
    return PendingSync(pending_sync, restart) if pending_sync or restart else PLAIN


def owed_after(config: Config, step: int) -> int:
    """The kind of fragment that is synced after this step."""
    if not _overlaps(config) or step < 0:
        return NOTHING
    interval, fragments = syncs(config)
    if (step + 1) % interval:
        return NOTHING
    return LAYERS if (step + 1) // interval % fragments else TABLES


@lru_cache(maxsize=1)
def merging(program: Program) -> Callable[[State], State]:
    """Makes the merge by itself, for an evaluation or a checkpoint that comes first."""
    merge = partial(synced, program.config, mesh=program.rules.mesh, due=PendingSync(None, NOTHING))
    return jax.jit(merge, out_shardings=program.shardings, donate_argnums=0)


def _overlaps(config: Config) -> bool:
    """A compiled_trainstep_file holds one step."""
    delayed = config.enable_streaming_diloco and config.num_communication_overlapping_steps > 0
    return delayed and not config.compiled_trainstep_file
