"""Checks a job, shows its cost, and submits it to GKE or to Slurm."""

import json
import math
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from maxtext.checkpoint import record
from maxtext.configs.files import Settings
from maxtext.configs.pyconfig import announced, given_by
from maxtext.configs.schema import Config
from maxtext.errors import CommandError, InputError, RunError, note, quietly, warn
from maxtext.planner.report import memory_needed
from maxtext.planner.shape import shape_of
from maxtext.planner.trainer import check_frozen_models, plan, shape_of_job
from maxtext.specs import runnable
from maxtext.specs.model import model_spec
from maxtext.tools.launch import containers, environment, gke, mistakes, slurm, workload
from maxtext.tools.launch.machines import Machines, machines, slices_or_nodes
from maxtext.tools.launch.options import LaunchOptions
from maxtext.tools.preflight import checkpoints
from maxtext.tools.preflight.inputs import reads_remotely
from maxtext.tools.preflight.job import check_files, show_storage
from maxtext.tools.preflight.view import VisibleFiles
from maxtext.trainers.pre_train.train import trainable

RESTARTS, GRACE_SECONDS = 20, 300


def submit(options: LaunchOptions) -> None:
    """Checks and submits the job of `options.settings`."""
    given, beside = given_by([None, *options.settings])
    submit_job = _prepared(given, beside, options)
    submit_job()


def submit_all(jobs: Sequence[Settings], beside: Path, options: LaunchOptions) -> dict[str, str]:
    """Checks all of a sweep's jobs and then submits them. Returns the scheduler's refusals, by run_name."""
    if options.settings or {"--workload", "--output-manifest-file"} & options.scheduler.keys():
        raise InputError(
            "Settings come before --launch, and each run has its own --workload and manifest. Remove them."
        )
    prepared = {given["run_name"].value: _prepared(given, beside, options) for given in jobs}
    refusals = {}
    for name, submit_job in prepared.items():
        try:
            submit_job()
        except RunError as error:  # As for a run that is still in the queue.
            refusals[name] = str(error)
    return refusals


def _prepared(given: Settings, beside: Path, options: LaunchOptions) -> Callable[[], None]:
    """Makes every check, and returns the function that submits the job."""
    config = trainable(announced(given, beside, ()))
    return (_for_slurm if options.slurm else _for_xpk)(config, given, beside, options)


def _for_xpk(config: Config, given: Settings, beside: Path, options: LaunchOptions) -> Callable[[], None]:
    """Checks a job for GKE, and returns the function that runs xpk."""
    target = machines(config, options.device_type, options.count)
    workload.check_outputs(config, mounts=bool(options.storage))
    command = gke.prelude(target, options.env) + workload.command(config, given, beside)
    environment.check_pod(config, options.env)
    runnable.check(config, target.topology.chip, target.devices, target.slices)
    step_seconds = _check_fit(config, target, options)
    show_storage(config, target.devices, target.slices)
    view = VisibleFiles(online=not options.dry_run)
    check_files(config, target.devices, target.slices, view)
    _warn_of_mistakes(config, given, target.devices, view, options)
    pairs = [*_scheduler_options(config, step_seconds, options).items()]
    pairs += [("--env", pair) for pair in gke.variables(target, options.env)]
    pairs += [("--storage", name) for name in options.storage]
    arguments = ["xpk", "workload", "create", *target.arguments, *(word for pair in pairs for word in pair)]
    return partial(run_xpk, [*arguments, *options.passed_through, "--command", command], options.dry_run)


def _for_slurm(config: Config, given: Settings, beside: Path, options: LaunchOptions) -> Callable[[], None]:
    """Checks a job for Slurm, and returns the function that submits or prints its batch script."""
    on_cpus = config.hardware == "cpu" and not (config.compile_topology or options.device_type)
    target = None if on_cpus else machines(config, options.device_type, options.count, for_xpk=False)
    nodes = target.slices if target else slices_or_nodes(config, options.count)
    allocation = slurm.allocation(target, nodes, options.tasks_per_node)
    words = workload.serialized_settings(config, given, beside)
    if config.skip_jax_distributed_system and allocation.nodes * allocation.tasks > 1:
        raise InputError("skip_jax_distributed_system=true keeps the tasks from joining. Remove it.")
    devices, slices = (target.devices, target.slices) if target else slurm.cpus(config, allocation, options.env)
    runnable.check(config, target.topology.chip if target else None, devices, slices)
    step_seconds = _check_fit(config, target, options) if target else 0
    show_storage(config, devices, slices)
    site = _site(config, options)
    shared = site.container.shared if site.container else [Path("/")]
    view = VisibleFiles([] if options.ignore_missing else shared, online=not options.dry_run)
    try:
        check_files(config, devices, slices, view)
    except InputError as error:
        if not view.misses_a_file:
            raise
        raise InputError(f"{error} If only the nodes will have it, add --ignore-missing.") from error
    _warn_of_mistakes(config, given, devices, view, options)
    chosen = _scheduler_options(config, step_seconds, options)
    script = slurm.script(config, allocation, words, chosen, site)
    if options.passed_through:
        note(f"sbatch also gets {shlex.join(options.passed_through)}")
    if options.dry_run:
        return partial(print, script, end="")
    return partial(slurm.submit, config, chosen["--workload"], script, options.passed_through)


def _site(config: Config, options: LaunchOptions) -> slurm.Site:
    """Returns how the tasks are started.

    It checks this environment too, unless a container or --setup gives them another.
    """
    image, container = options.container_image, None
    if image:
        container = containers.container(config, image, options.container_mounts)
        for mistake in mistakes.of_mounts(config, container):
            warn(mistake)
    elif not options.setup:
        for missing in environment.missing_requirements(config, options.env, online=not options.dry_run):
            if not options.dry_run:  # A script may be written for another machine.
                raise InputError(missing)
            warn(missing)
    return slurm.Site(options.env, options.setup, container, options.passed_through)


def _scheduler_options(config: Config, step_seconds: float, options: LaunchOptions) -> dict[str, str]:
    """Returns the options for xpk or sbatch. The user's win over those that follow from the job."""
    derived = {
        "--workload": workload.name_of(config.run_name),
        "--max-restarts": str(RESTARTS if config.enable_checkpointing else 0),  # Without, it would start from step 0.
        "--termination-grace-period-seconds": str(GRACE_SECONDS + math.ceil(2 * step_seconds)),
    }
    return derived | options.scheduler


def run_xpk(arguments: list[str], dry_run: bool) -> None:
    """Runs the xpk command, or in a dry run prints it as a JSON list."""
    if dry_run:
        print(json.dumps(arguments))
    elif not shutil.which("xpk"):
        raise InputError("xpk is not on the PATH. It pins many packages, so install it apart: pipx install xpk")
    elif code := subprocess.run(arguments).returncode:
        raise RunError(f"xpk ended with the code {code}. Its own message is above.")


def _check_fit(config: Config, target: Machines, options: LaunchOptions) -> float:
    """Refuses a job that does not fit unless --ignore-fit, prints its cost, and returns the seconds of a step."""
    teacher, described = config.distill_teacher_path, "model_name" in config.teacher_overrides
    if teacher and not described and not VisibleFiles(online=not options.dry_run).sees("", teacher):
        warn(
            "these figures leave out the teacher, which is not here. teacher_overrides='{model_name: NAME}' counts it."
        )
        shape = shape_of(model_spec(config))
    else:
        shape = shape_of_job(config)
    found = plan(config, shape, target.topology, target.slices)
    if shape.frozen:
        check_frozen_models(found)
    memory = memory_needed(found)
    usual = found.analysis.memory_breakdown.with_usual_margin_gb * 1e9 <= found.job.capacity_bytes
    if usual and not found.analysis.feasible:
        warn(f"the job needs {memory}, and a TPU's figure is less sure. Ask train_compile whether it fits.")
    elif not found.analysis.feasible and not options.ignore_fit:
        raise RunError(
            f"The job does not fit, or not surely: it needs {memory}. plan --search finds settings that do. "
            "If train_compile says that it fits, add --ignore-fit."
        )
    cost = f"{found.days:.3g} days, {found.chip_hours:,.0f} chip-hours, give or take {found.spread:.0%}"
    if target.topology.chip.platform == "gpu" and target.slices > 1:
        cost += f", at {target.topology.chip.scale_out_gb_per_s:g} GB/s a GPU between nodes"
    note(f"run {config.run_name} on {found.layout} needs {memory}")
    note(f"it takes {cost}")
    if waste := mistakes.of_checkpoints(found):
        warn(waste)
    return found.analysis.throughput.step_time_s


def _warn_of_mistakes(
    config: Config, given: Settings, devices: int, view: VisibleFiles, options: LaunchOptions
) -> None:
    for mistake in mistakes.likely(config, given, in_pod=not options.slurm):
        warn(mistake)
    if config.dataset_type != "synthetic":
        _check_data(config, devices, view)


def _check_data(config: Config, devices: int, view: VisibleFiles) -> None:
    """Warns if the data would run out. Text in a bucket is not checked, as it would have to be read whole."""
    cheap = config.dataset_type == "olmo_grain" and view.online
    try:
        if reads_remotely(config) and not cheap:
            raise InputError("it is not on this machine.")
        seen = checkpoints.as_seen(config, view)
        if config.load_full_state_path and not record.starting_point(seen).path:
            raise InputError("load_full_state_path is not on this machine.")
        from maxtext.tools.inspect_data.preview import Preview

        with quietly():  # The checks of the files have said all else.
            shortfall = Preview(seen, devices).summary().shortfall
        if shortfall:
            warn(shortfall)
    except CommandError as error:
        note(f"whether the data lasts was not checked, and inspect_data tells: {error}")
