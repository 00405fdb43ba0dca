"""Plans a job or searches for its best layout, and reports the result. It loads no JAX."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs.budget import batches, with_batch
from maxtext.configs.derived import sequences_balanced_at_once
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError, RunError, brief, note, warn
from maxtext.planner import report, storage
from maxtext.planner.duration import Conditions
from maxtext.planner.page import page
from maxtext.planner.report import Candidate
from maxtext.planner.search import Found, search
from maxtext.planner.shape import Shape
from maxtext.planner.trainer import Plan, check_frozen_models, plan, shape_of_job
from maxtext.specs import runnable
from maxtext.specs.hardware import Topology, own_topology, topology
from maxtext.storage.outputs import check_writable, write_report
from maxtext.storage.paths import user_path
from maxtext.tools.calibration import calibrated
from maxtext.tools.preflight.job import check_files
from maxtext.tools.preflight.view import VisibleFiles

RANKED, VERIFIED = 10, 3  # The number of layouts that --search lists, and that --verify compiles.
WORTH_NOTING = 0.99  # The share of the best layout's time below which a faster setting is pointed out.


class PlanOptions(NamedTuple):
    """The options of `maxtext plan`."""

    search: bool
    verify: bool
    chip_file: str | None
    calibration_path: str | None
    conditions: Conditions


def plan_job(settings: list[str], options: PlanOptions) -> None:
    """Prints the plan for a config file and key=value arguments. Raises a RunError if the job does not fit."""
    config = initialize([None, *settings])
    has_own_chip = options.chip_file is not None
    if bool(config.compile_topology) == has_own_chip:
        raise InputError("Set either compile_topology, such as v5p-8 or h100-8, or --chip=FILE.")
    if has_own_chip and options.verify:
        raise InputError("--verify needs a compile_topology. There is no compiler for a chip of --chip.")
    check_writable("report_file", config.report_file)
    slices, shape = max(config.compile_topology_num_slices, 1), shape_of_job(config)
    target = topology(config.compile_topology, slices) if options.chip_file is None else own_topology(options.chip_file)

    conditions = options.conditions
    if options.calibration_path is not None:
        own_plan = partial(plan, config, shape, target, slices)
        conditions = calibrated(conditions, options.calibration_path, own_plan, target)

    if options.search:
        candidates = [
            Candidate(found, _command(settings, changes)) for found, changes in _best(config, shape, target, slices)
        ]
        _note_previous_step(config, shape, target, slices, candidates[0].plan if candidates else None, conditions)
        if not candidates:
            raise RunError(
                "No layout fits at this global batch. Use a larger compile_topology, or a global batch "
                "(per_device_batch_size x gradient_accumulation_steps) that more layouts divide."
            )
    else:
        runnable.check(config, target.chip, target.devices * slices, slices)
        candidates = [Candidate(plan(config, shape, target, slices), _command(settings, {}))]
        check_frozen_models(candidates[0].plan)
        if not candidates[0].fits and (whole := _balanced_at_once(config, target, slices)) > 1:
            note(f"{_holds_groups(whole)} load_balance_counts=previous_step lets you accumulate smaller ones")
    check_files(candidates[0].plan.config, target.devices * slices, slices, VisibleFiles(), reads_data=False)
    candidates = [candidate._replace(plan=candidate.plan.under(conditions)) for candidate in candidates]
    if options.verify:
        candidates[:VERIFIED] = [
            candidate._replace(compiled=_compiled(candidate)) for candidate in candidates[:VERIFIED]
        ]
    best = next((candidate for candidate in candidates if candidate.fits), candidates[0])
    ranked = candidates if options.search else []

    print(report.text(best, ranked), flush=True)
    if too_much := storage.warning(best.plan.config, best.plan.storage):
        warn(too_much)
    if config.report_file:
        as_page = config.report_file.lower().endswith(".html")
        facts = report.as_json(best) | {"ranked": [report.as_json(candidate) for candidate in ranked]}
        write_report(
            user_path(config.report_file), page(best, ranked) if as_page else json.dumps(facts, indent=2) + "\n"
        )
    if not best.fits:
        needed = report.memory_needed(best.plan)
        if best.compiled:
            needed = f"{report.gib(best.compiled['peak_bytes_per_device'])}, as the compiler counts"
        raise RunError(
            f"The job does not fit, or not surely: it needs {needed}. --search looks for a layout and a remat policy "
            "that do."
        )


def _best(config: Config, shape: Shape, target: Topology, slices: int) -> list[Found]:
    """Returns the best results of the search that `train` accepts. If it accepts none, this raises its reason."""
    runnable.check_quantization(config, target.chip)
    accepted: list[Found] = []
    refusals = []
    for found in search(config, shape, target, slices, sys.maxsize):
        try:
            runnable.check(found.plan.config, target.chip, target.devices * slices, slices)
            check_frozen_models(found.plan)
        except InputError as error:
            refusals.append(error)
            continue
        accepted.append(found)
        if len(accepted) == RANKED:
            break
    if refusals and not accepted:
        raise refusals[0]
    return accepted


def _note_previous_step(
    config: Config, shape: Shape, target: Topology, slices: int, best: Plan | None, conditions: Conditions
) -> None:
    """Says what load_balance_counts=previous_step would gain. It changes the maths, so the search does not set it."""
    if (whole := _balanced_at_once(config, target, slices)) == 1 or config.load_balance_form == "olmo_local":
        return
    found = search(config.updated({"load_balance_counts": "previous_step"}), shape, target, slices, 1)
    if found and (not best or found[0].plan.days < WORTH_NOTING * best.days):
        gain = f"{found[0].plan.under(conditions).days:,.1f} days"
        gain += f" instead of {best.under(conditions).days:,.1f}" if best else ""
        note(
            f"{_holds_groups(whole)} load_balance_counts=previous_step balances the global batch with any "
            f"accumulation, and its best layout takes {gain}"
        )


def _balanced_at_once(config: Config, target: Topology, slices: int) -> int:
    """Returns the number of sequences that the balancing loss needs in one micro-batch."""
    devices = target.devices * slices
    return sequences_balanced_at_once(config, max(batches(with_batch(config, devices), devices).values()))


def _holds_groups(sequences: int) -> str:
    return f"the balancing loss needs {sequences} sequences in one micro-batch."


def _command(words: list[str], changes: dict[str, Any]) -> str:
    """Returns the train command for the user's settings, with the search's `changes` in their place."""

    def typed(value: Any) -> str:
        return "auto" if value is None else str(value).lower().removesuffix(".0")

    if fixed := [key for key in changes if f"M_{key.upper()}" in os.environ]:
        raise InputError(f"--search changes {fixed[0]}. Unset M_{fixed[0].upper()}, and give it as an argument.")
    kept = [word for word in words if word.partition("=")[0] not in (*changes, "report_file")]
    return shlex.join(["python", "-m", "maxtext.train", *kept, *(f"{key}={typed(changes[key])}" for key in changes)])


def _compiled(candidate: Candidate) -> dict[str, Any]:
    """Returns the report of train_compile. That runs in a subprocess, which gives the compiler's memory back."""
    note(f"compiling {candidate.plan.layout}")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        settings = [*shlex.split(candidate.command)[3:], f"report_file={file}", "compiled_trainstep_file="]
        result = subprocess.run(
            [sys.executable, "-m", "maxtext.train_compile", *settings], capture_output=True, text=True
        )
        if not file.exists():
            raise InputError(f"--verify: {brief(result.stderr.rpartition('error: ')[2], 400)}")
        return json.loads(file.read_text())
