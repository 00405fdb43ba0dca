"""Repeats a step of start-up for as long as its fault may pass, and the other hosts wait."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from maxtext.configs.schema import Run
from maxtext.errors import Unavailable, note

T = TypeVar("T")
PAUSE_SECONDS = 5


def with_retries(config: Run, attempt: Callable[[], T], advice: str) -> T:
    """Repeats `attempt` while it raises `Unavailable`, for as long as the other hosts wait."""
    seconds = config.jax_distributed_initialization_timeout

    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            limit = f"jax_distributed_initialization_timeout={seconds} s"
            note(f"{state.outcome.exception()}. Trying again for up to {limit}")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(min(PAUSE_SECONDS, seconds)),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Unavailable as error:
        raise Unavailable(restart_message(str(error), advice)) from error.__cause__


def restart_message(problem: str, advice: str) -> str:
    return f"{problem}. Start the job again, and if this lasts, {advice}."
