"""Tells the user what a DiLoCo job keeps of a checkpoint that has another number of replicas."""

import math

from maxtext.checkpoint.carry_over import REPLICA_KEYS
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.configs.data_settings import skipped_batches
from maxtext.configs.derived import pace, syncs
from maxtext.configs.schema import Config
from maxtext.errors import note, warn
from maxtext.resume import rewinds
from maxtext.resume.length import steps_done
from maxtext.specs.layout import Layout


def saved_count(saved: Checkpoint) -> int:
    """Returns the number of replicas in a checkpoint of a DiLoCo run."""
    sizes = [getattr(saved.config, key) for key in REPLICA_KEYS]
    if -1 not in sizes:
        return math.prod(sizes)
    from maxtext.checkpoint.arrays import Arrays  # It loads NumPy, which only a size of -1 needs.

    return Arrays(saved.path).open("inner_state.step").shape[0]


def announce(saved: Checkpoint, before: int, config: Config, layout: Layout) -> None:
    """Says what changes if the job continues with fewer or more replicas than `before`. `config` must be sized."""
    if before == (now := layout.size("diloco")):
        return
    step = steps_done(saved.path)
    note(
        f"DiLoCo goes from {before} replica(s) to {now} at step {step}, with the same global weights and outer "
        f"momentum. {_of_replicas(saved.config, step, before, now)} {_of_batch(saved, config, layout.global_batch)}"
    )
    if saved.global_batch != layout.global_batch:
        _warn_of_skips(saved, config, step)


def _warn_of_skips(saved: Checkpoint, config: Config, step: int) -> None:
    """Warns if batches are to be skipped from `step` on, by the user's wish or after one of the run's rewinds."""
    is_own = config.run_name and saved.path.parent == config.checkpoint_dir
    skipped = rewinds.skip_batches(config.skip_batches, rewinds.read(config.run_directory) if is_own else ())
    if ahead := [each for each in skipped_batches(skipped) if each.start >= step]:
        warn(
            f"the skipped batches {rewinds.as_text(ahead)} now have the new size, so they hold other documents. "
            f"Check them with inspect_data, or set global_batch_size={saved.global_batch}."
        )


def _of_replicas(stored: Config, step: int, before: int, now: int) -> str:
    kept = f"The first {min(before, now)} keep their own weights and optimizer state"
    if now > before:
        return f"{kept}. The other {now - before} start from the global weights, with copies of that optimizer state."
    interval, fragments = syncs(stored)
    # The fragment whose turn is next has waited longest.
    unsynced = min(step % interval + (fragments - 1) * interval, step)
    if not unsynced:
        return f"{kept}, and the global weights have all that the other {before - now} learned."
    steps = f"{'up to ' if fragments > 1 else ''}{unsynced} step(s)"
    return f"{kept}. What the other {before - now} learned since the last sync is dropped: {steps}."


def _of_batch(saved: Checkpoint, config: Config, batch: int) -> str:
    if batch == saved.global_batch:
        return f"The global batch stays at {batch} sequences."
    changed = f"The global batch goes from {saved.global_batch} sequences to {batch}"
    if config.length_key == "steps":
        fewer = "fewer" if batch < saved.global_batch else "more"
        return f"{changed}, so steps={config.steps} trains on {fewer} tokens. global_batch_size would keep the batch."
    step, place, rate = pace(config)
    return (
        f"{changed}, so {config.length_key} now ends at steps={config.steps}. The schedule follows the tokens, with "
        f"lr_schedule_pace=[{step},{place},{rate}]."
    )
