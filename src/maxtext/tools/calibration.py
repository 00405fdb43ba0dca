"""Corrects a plan by a measurement: a report of `check`, a short run's folder, or its metrics."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path

from maxtext.errors import InputError, brief
from maxtext.metrics import records
from maxtext.planner.duration import Conditions
from maxtext.planner.trainer import Plan, plan, shape_of_job
from maxtext.specs.hardware import Topology
from maxtext.storage import access
from maxtext.storage.paths import user_path
from maxtext.storage.text import parse_json, read_text

WARM_UP = 2  # Steps.


def calibrated(conditions: Conditions, source: str, own: Callable[[], Plan], target: Topology) -> Conditions:
    """Returns the conditions with the ratio of the measured speed to the planned one.

    What was measured may be a smaller job on the same chips. A bare metrics file has no settings, so it must come from
    the job whose plan `own` returns.
    """
    path = user_path(source)
    if path.suffix.lower() == ".json":
        return conditions._replace(speed=_from_check(path, target))

    from maxtext.tools.compare.runs import read_run  # It imports NumPy, which a plan does not need otherwise.

    run = read_run(path)
    tokens = run.get("perf/per_device_tokens", {})
    full, timed = max(tokens.values(), default=None), sorted(run.get("perf/step_time_seconds", {}).items())
    times = [seconds for step, seconds in timed if full and tokens.get(step) == full][WARM_UP:]  # After any ramp-up.
    if not times or not all(seconds > 0 for seconds in times):
        raise InputError(
            f"--calibrate={source} needs the perf/ metrics of more than {WARM_UP} steps. Give a longer run."
        )
    planned = _plan_of(path, target) if access.is_folder(path) else own()
    if full != planned.job.tokens_per_step / planned.layout.devices:
        raise InputError(
            f"--calibrate={source} had another batch on each device than this job, or ended in its ramp-up. "
            "Give the folder of a run that reached its full batch."
        )
    speed = planned.analysis.throughput.step_time_s / statistics.median(times)
    return conditions._replace(speed=speed)


def _from_check(path: Path, target: Topology) -> float:
    """Returns the ratio of measured to planned speed in a report of `check`."""
    try:
        facts = parse_json(read_text(path))
        _check_chip(path, facts["device_kind"], target)
        ratio = facts["tokens_per_second_per_chip"] / facts["planned_tokens_per_second_per_chip"]
        if 0 < ratio < math.inf:
            return ratio
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        pass
    raise InputError(f"--calibrate={path} is no report of a check that timed its steps. Run check with report_file.")


def _plan_of(run: Path, target: Topology) -> Plan:
    """Returns the plan for the settings and devices that a run's folder records."""
    config, machine = records.config_of(run), records.read_status(run)
    if not config or not {"devices", "device_kind", "slices"} <= machine.keys():
        raise InputError(f"--calibrate={run} has no record of its settings and devices. Give its metrics file.")
    _check_chip(run, machine["device_kind"], target)
    chips = max(machine["devices"] // machine["slices"] // target.chip.devices, 1)
    return plan(config, shape_of_job(config), Topology(target.chip, (chips,)), machine["slices"])


def _check_chip(source: Path, kind: str, target: Topology) -> None:
    if kind not in target.chip.device_kinds:
        own = "" if target.chip.device_kinds else ", or add that name to device_kinds in the chip's file"
        raise InputError(f"--calibrate={source} was measured on {brief(kind)}. Measure on the {target.chip.name}{own}.")
