"""Checks the smaller batches with which a run begins, and finds the step at which each of them ends."""

import itertools
from typing import TypeVar

from maxtext.configs.schema import Batching, Config
from maxtext.errors import InputError

B = TypeVar("B", bound=Batching)
EXAMPLE = "global_batch_size=2048 batch_phase_sizes=[512,1024] batch_phase_tokens=[250M,100B]"


def check(config: Config) -> None:
    """Refuses phases that are incomplete or out of order, or that another key rules out."""
    sizes = config.batch_phase_sizes
    key = "batch_phase_steps" if config.batch_phase_steps and not config.batch_phase_tokens else "batch_phase_tokens"
    ends = getattr(config, key)
    if len(sizes) != len(ends):
        raise InputError(
            f"batch_phase_sizes has {len(sizes)} size(s) and {key} has {len(ends)} end(s). Give each batch before "
            f"the full one its end, as in {EXAMPLE}."
        )
    for name, values in (("batch_phase_sizes", sizes), (key, ends)):
        if any(earlier >= later for earlier, later in itertools.pairwise(values)):
            raise InputError(f"{name}={list(values)} must rise from each phase to the next, as in {EXAMPLE}.")
    if sizes and config.enable_rampup_batch_size:
        raise InputError("batch_phase_sizes and enable_rampup_batch_size=true both set the first batches. Keep one.")
    if sizes and config.compiled_trainstep_file:
        raise InputError("compiled_trainstep_file holds a step of one batch size. Remove it, or batch_phase_sizes.")


def check_below(config: Batching, full_batch: int) -> None:
    """Refuses phases that do not lead up to the job's full batch."""
    if config.batch_phase_sizes and config.batch_phase_sizes[-1] >= full_batch:
        raise InputError(
            f"batch_phase_sizes={list(config.batch_phase_sizes)} must stay below the full batch of {full_batch} "
            f"sequences, which follows them. Give the last and largest batch as global_batch_size, as in {EXAMPLE}."
        )


def with_ends(config: B, since: tuple[int, int] = (0, 0)) -> B:
    """Converts batch_phase_tokens to steps. A phase ends before the first step that has its tokens behind it.

    `since` is the step at which a run continues and the tokens trained on before it, perhaps in other batches.
    """
    if not config.batch_phase_tokens:
        return config

    def ends(step: int, tokens: int) -> list[int]:
        found = []
        for size, until in zip(config.batch_phase_sizes, config.batch_phase_tokens, strict=True):
            steps = max(-((tokens - until) // (size * config.max_target_length)), 0)
            step, tokens = step + steps, tokens + steps * size * config.max_target_length
            found.append(step)
        return found

    phases = zip(config.batch_phase_tokens, ends(0, 0), ends(*since), strict=True)
    steps = [min(unbroken, end) if until <= since[1] else end for until, unbroken, end in phases]
    if steps[-1] >= 2**31:
        raise InputError("batch_phase_tokens takes over 2^31 steps, the limit. Use fewer tokens, or larger batches.")
    return config.updated({"batch_phase_steps": steps})


def sizes_by_step(config: Batching, full_batch: int) -> dict[int, int]:
    """Returns each global batch size by its first step. A phase that has no step is left out."""
    return dict(zip([0, *config.batch_phase_steps], [*config.batch_phase_sizes, full_batch], strict=True))
