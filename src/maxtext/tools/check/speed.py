"""Times the job's own step on its own data, and asks the planner what it expected."""

import itertools
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from maxtext.data.loader import Loader
from maxtext.errors import RunError
from maxtext.metrics.report import Record, Reporter
from maxtext.planner.trainer import plan
from maxtext.runtime import peers
from maxtext.runtime.watchdog import Watchdog
from maxtext.specs.hardware import Topology
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.step_log import StepLog

WARM_UP, FEWEST_TIMED, MOST_TIMED = 2, 2, 20  # Steps.
SECONDS = 15  # After this time, no step beyond FEWEST_TIMED is begun.


@dataclass(frozen=True)
class Speed:
    """The measured and the planned speed. A figure is None if it is not known, and MFU is a fraction."""

    timed_steps: int = 0
    step_seconds: float | None = None
    tokens_per_second_per_chip: float | None = None
    mfu: float | None = None
    planned_tokens_per_second_per_chip: float | None = None
    planned_mfu: float | None = None


def measure(program: Program, step: Any, data: Loader) -> Speed:
    """Times the compiled `step`. A step that is not finite raises a RunError on every host."""
    records = _train(program, step, data)[WARM_UP:]

    def median(name: str) -> float:
        return statistics.median(record[f"perf/{name}"] for record in records)

    tokens = median("per_device_tokens_per_sec") * (program.chip.devices if program.chip else 1)
    mfu = median("mfu") / 100 if "perf/mfu" in records[0] else None
    planned = planned_speed(program)
    planned_mfu = mfu * planned / tokens if mfu and planned else None  # Of the same peak, by the same count of FLOPs.
    return Speed(len(records), median("step_time_seconds"), tokens, mfu, planned, planned_mfu)


def _train(program: Program, step: Any, data: Loader) -> list[Record]:
    """Trains some steps, and returns their metrics.

    As the training loop does, it reads a batch and logs a step while another runs. Short data is used again.
    """
    config, batch_size, records = program.config, program.layout.global_batch, []
    state, feed = program.initial_state(program.initial_params()), program.feed(batch_size)
    describe = Reporter(config, program.spec, program.layout, program.chip, frozen=program.frozen_specs).training
    start = time.perf_counter()
    with (
        closing(data.batches({}, batch_size, feed.own)) as read,
        closing(StepLog(lambda number, record: records.append(record), describe)) as log,
        closing(Watchdog(config.hung_step_timeout)) as watchdog,
    ):
        batches = itertools.cycle(read)
        for number in range(WARM_UP + MOST_TIMED):
            watchdog.progress(number)
            began = time.perf_counter()
            if number >= WARM_UP + FEWEST_TIMED and peers.from_first_host(began - start > SECONDS):
                break
            with peers.synchronized_errors():
                if (item := next(batches, None)) is None:
                    raise RunError("The data has too few sequences for one batch. Give more, or a smaller batch.")
            loaded = time.perf_counter()
            state, stats = step(state, feed.put_own(item[0]))
            log.add(number, stats, began, loaded)
        log.flush()
    return records


def planned_speed(program: Program) -> float | None:
    """Returns the planner's tokens a second and chip, or None for a chip that is not in hardware.yml."""
    if not (chip := program.chip):
        return None
    slices = program.layout.slices
    topology = Topology(chip, (program.layout.devices // slices // chip.devices,))
    if topology.devices * slices != program.layout.devices:  # Some cores of a chip.
        return None
    return plan(program.config, program.shape, topology, slices).analysis.throughput.tokens_per_second_per_chip
