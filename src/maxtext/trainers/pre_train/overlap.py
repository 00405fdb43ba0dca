"""Runs streaming DiLoCo's transfers beside the step that follows a sync.

Replicas take up a fragment only num_communication_overlapping_steps after it was synced. So its merge can wait for the
next step, which still has the same weights as its input. The compiler overlaps no conditional with other work, so each
combination of transfers has its own compiled variant of the step, and the host picks one. The results are the same.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax

from maxtext.configs.derived import syncs
from maxtext.configs.schema import Config
from maxtext.trainers.diloco.sync import FragmentKind, PendingSync, apply_sync
from maxtext.trainers.pre_train.program import Program, State

NO_PENDING_MERGE = PendingSync(FragmentKind.NONE, None)  # This variant serves any step that has no merge to make.


def step_variants(program: Program) -> dict[PendingSync, Program]:
    """Returns each variant of the step that a run compiles. Without overlap, there is one."""
    config = program.config
    if not _overlaps(config):
        return {NO_PENDING_MERGE: program}
    steps = range(2 * syncs(config).period)  # The first period has fewer restarts than all later ones.
    needed = [transfers_in_step(config, step, fragment_synced_after(config, step - 1)) for step in steps]
    return {transfers: program.with_pending_sync(transfers) for transfers in dict.fromkeys([NO_PENDING_MERGE, *needed])}


def transfers_in_step(config: Config, step: int, pending_merge: FragmentKind) -> PendingSync:
    """Returns the transfers that run beside a step, given the merge that the step before has left to it."""
    restart = fragment_synced_after(config, step - config.num_communication_overlapping_steps)
    return PendingSync(pending_merge, restart) if pending_merge or restart else NO_PENDING_MERGE


def fragment_synced_after(config: Config, step: int) -> FragmentKind:
    """Returns the kind of fragment whose merge a step leaves to the next one."""
    if not _overlaps(config) or step < 0:
        return FragmentKind.NONE
    interval, fragments = syncs(config)
    if (step + 1) % interval:
        return FragmentKind.NONE
    return FragmentKind.LAYERS if (step + 1) // interval % fragments else FragmentKind.OUTSIDE_LAYERS


@lru_cache(maxsize=1)
def merge_function(program: Program) -> Callable[[State], State]:
    """Returns a function that makes a pending merge alone, for an evaluation or a save before the next step."""
    only_merge = PendingSync(merge=None, restart=FragmentKind.NONE)
    merge = partial(apply_sync, program.config, mesh=program.rules.mesh, pending=only_merge)
    return jax.jit(merge, out_shardings=program.shardings, donate_argnums=0)


def _overlaps(config: Config) -> bool:
    """Returns whether the run overlaps its transfers. It cannot with a compiled_trainstep_file, which has one step."""
    delayed = config.enable_streaming_diloco and config.num_communication_overlapping_steps > 0
    return delayed and not config.compiled_trainstep_file
