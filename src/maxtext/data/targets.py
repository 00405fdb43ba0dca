"""Finds data that leaves the model nothing to predict before the first step, and says why."""

import itertools
from collections.abc import Sequence
from contextlib import closing, suppress

from maxtext.configs.schema import Data
from maxtext.data import source_sizes
from maxtext.data.cursors import Cursor
from maxtext.data.loader import Loader
from maxtext.errors import CommandError, InputError

MOST_STEPS_WITHOUT = 100  # After so many steps in a row with no target, a run fails.


def check_held_out(data: Loader) -> None:
    """Refuses held-out data that has no target in the part that is scored, or whose answers mostly do not fit."""
    source_sizes.check_conversations(data.sources)
    with closing(data.batches({})) as batches:
        if not any(batch.loss_mask.any() for batch, _ in batches):
            key = "The data of eval_fraction" if data.config.holds_out_documents else data.config.files_key("eval")
            part = f" in its first eval_steps={data.limit} batches" if data.limit else ""
            raise InputError(f"{key} has no token to predict{part}. {advice(data.config, False)}")


def are_lacking(data: Loader, cursor: Cursor, steps: int, size: int, own: Sequence[int]) -> bool:
    """Returns whether a host's `own` sequences have no target in the next batches. It leaves bad data for the run."""
    with suppress(CommandError), closing(data.batches(cursor, size, own)) as batches:
        found = (batch.loss_mask.any() for batch, _ in itertools.islice(batches, steps))
        return not next(found, True) and not any(found)
    return False


def advice(config: Data, training: bool = True) -> str:
    """Returns the likely causes of data without targets, each with its fix."""
    causes = []
    if config.use_sft or (training and config.grain_train_mixture_config_path):
        causes.append(
            "Check that conversations have an assistant's answer, which the chat template marks and max_target_length "
            "leaves room for."
        )
    if training and config.olmo_label_mask_files:
        causes.append("Check that olmo_label_mask_files are not all 0.")
    if training and config.filtered:
        causes.append("The n-gram filter masks repetitive sequences, unless olmo_apply_ngram_filter=false.")
    return " ".join(causes) or "Give documents of two or more tokens."
