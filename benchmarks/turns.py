"""Times several trainers in short turns, so that a host whose speed drifts slows them all alike. It needs Linux.

All stay alive, and only one runs at a time. A ratio of speeds is taken within each round of turns.
"""

import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from peer import STEP, Command

WARM_UP, TIMED = 2, 2  # Steps after the first that are not timed, and steps that are timed in each turn.
FEWEST_ROUNDS = 6  # Fewer give no 95% interval.
Name = TypeVar("Name")


@dataclass
class Timing:
    first_step_seconds: float
    step_seconds: list[float] = field(default_factory=list)  # One mean for each round.
    peak_mib: float = math.nan


def steps_needed(rounds: int) -> int:
    """Returns the steps that a trainer must be given, so that it does not end during its last turn."""
    return 1 + WARM_UP + rounds * (1 + TIMED) + 5


def in_turns(commands: Mapping[Name, Command], rounds: int) -> dict[Name, Timing]:
    """Starts each trainer while the others are paused, and then times them, in an order that reverses each round."""
    with ExitStack() as stack:
        processes, timings = {}, {}
        for name, command in commands.items():
            start = time.perf_counter()
            process = processes[name] = stack.enter_context(command.started())
            timings[name] = Timing(_after_steps(process, 1) - start)
            _after_steps(process, WARM_UP)
            os.killpg(process.pid, signal.SIGSTOP)
        for number in range(rounds):
            for name, process in [*processes.items()][:: -1 if number % 2 else 1]:
                os.killpg(process.pid, signal.SIGCONT)
                start = _after_steps(process, 1)  # The step that the pause cut in two is not timed.
                timings[name].step_seconds.append((_after_steps(process, TIMED) - start) / TIMED)
                os.killpg(process.pid, signal.SIGSTOP)
        for name, process in processes.items():
            timings[name].peak_mib = _peak_mib(process.pid)
    return timings


def speedup(ours: Timing, theirs: Timing) -> str:
    """Formats the median ratio of two trainers' speeds, with its 95% interval."""
    ratios = [slow / fast for fast, slow in zip(ours.step_seconds, theirs.step_seconds, strict=True)]
    low, high = median_interval(ratios)
    return f"{statistics.median(ratios):.2f} ({low:.2f} to {high:.2f})"


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns the sign test's 95% interval for the median, which assumes nothing of the values' distribution."""
    count, ordered, outside = len(values), sorted(values), 0
    while 2 * sum(math.comb(count, below) for below in range(outside + 2)) <= 0.05 * 2**count:
        outside += 1
    return ordered[outside], ordered[-1 - outside]


def _after_steps(process: subprocess.Popen[str], count: int) -> float:
    """Waits until a trainer has logged so many more steps, and returns the time."""
    last: deque[str] = deque(maxlen=20)
    for line in process.stdout or ():
        last.append(line)
        if not (count := count - (STEP in line)):
            return time.perf_counter()
    sys.exit(f"{process.args!r} ended early:\n{''.join(last)}")


def _peak_mib(group: int) -> float:
    """Returns the highest resident memory that any living process of a group has had."""
    peaks = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if os.getpgid(int(status.parent.name)) == group:
                peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", status.read_text()))
    return max(peaks) / 1024
