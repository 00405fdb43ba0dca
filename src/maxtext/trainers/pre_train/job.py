"""All that is opened and checked before a run starts: the programs, the data, and that every host has the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from maxtext.checkpoint import suitability
from maxtext.configs import plugin_keys
from maxtext.configs.derived import stages
from maxtext.configs.schema import Config
from maxtext.data.cursors import RAMP_UP
from maxtext.data.loader import Loader
from maxtext.errors import note
from maxtext.evaluation.evaluator import Evaluation
from maxtext.runtime import cores, gpus, hosts, peers
from maxtext.specs import runnable
from maxtext.specs.groups import idle_when_frozen
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.program import Program

# Settings that hosts are free to give other values. The data is compared by its contents.
LOCAL = (
    "_dir",
    "_directory",
    "_file",
    "_files",
    "_path",
    "_timeout",
    "worker_count",
    "wandb",
    "profiler",
    "log_config",
    "plugins",
    "eval_sets",
    "eval_tasks",
)


class Job(NamedTuple):
    programs: dict[int, Program]  # By their first step. A ramp-up has one for each batch size.
    data: Loader
    evaluation: Evaluation

    @property
    def program(self) -> Program:
        """That of the full batch."""
        return self.programs[max(self.programs)]

    @property
    def identity(self) -> dict[str, Any]:
        sizes = [[step, program.layout.global_batch] for step, program in self.programs.items()]
        return self.data.identity | ({RAMP_UP: sizes} if len(sizes) > 1 else {})


def devices_here(config: Config, in_any_program: bool = False) -> tuple[Sequence[jax.Device], Sequence[jax.Device]]:
    """Starts JAX. Gives the job's devices, and if that is one CPU, a device for each of its cores."""
    offered, devices = cores.offer(config.cpu_cores, in_any_program), hosts.start(config)
    return (devices[:1], devices) if offered and devices[0].platform == "cpu" else (devices, ())


def open_job(
    config: Config, devices: Sequence[jax.Device], offered: Sequence[jax.Device] = (), writes: bool = True
) -> Job:
    """`config` has been through `budget.sized`. `writes` says whether the job will write to the run's folder."""
    config = config.updated({"run_name": peers.first_hosts(config.run_name)})  # It can come from the clock.
    capacity = gpus.offered_bytes(devices)
    with peers.synchronized_errors():
        if writes and not config.enable_checkpointing and jax.process_index() == 0:
            suitability.check_name_is_free(config)
        *ramp, last = stages(config, len(devices))
        program = Program(config, devices, offered=offered, capacity=capacity)
        programs = {step: _ramping(config, size, devices, capacity) for step, size in ramp}
        programs[last.first_step] = program
    memory_check.for_batches(program)
    with peers.synchronized_errors():
        sizes = [each.layout.global_batch for each in programs.values()]
        job = Job(programs, Loader(config, "train", sizes[-1], sizes[:-1]), Evaluation(program))
    _check_same_everywhere(job)
    _describe(job)
    return job


def _ramping(config: Config, size: float, devices: Sequence[jax.Device], capacity: int | None) -> Program:
    with runnable.ramping(config, size) as smaller:
        return Program(smaller, devices, capacity=capacity)


def _check_same_everywhere(job: Job) -> None:
    ours = {key: value for key, value in job.program.config if not key.endswith(LOCAL)}
    ours |= {"the training data": job.identity, "the held-out data": job.evaluation.fingerprints}
    ours["the code of plugins"] = [kind.digest for kind in plugin_keys.in_use(job.program.config)]
    ours["what remat_policy=auto chose"] = [program.policy for program in job.programs.values()]
    peers.check_same(ours)


def _describe(job: Job) -> None:
    config, lanes = job.program.config, job.data.lanes
    note(f"run {config.run_directory}\n{job.program}")
    if config.total_tokens or config.global_batch_size:
        note(
            f"that is steps={config.steps} per_device_batch_size={config.per_device_batch_size:g} "
            f"gradient_accumulation_steps={config.gradient_accumulation_steps}"
        )
    if (groups := job.program.groups).frozen:
        note(f"frozen: {', '.join(sorted(groups.frozen))}")
        if idle := idle_when_frozen(config, job.program.spec):
            note(f"without effect here: {', '.join(idle)} (for weights that trainable_parameters_mask freezes)")
    if config.learning_rate_multipliers:
        factors = (f"{name} {factor:.3g}" for name, factor in sorted(groups.rates.items()) if name not in groups.frozen)
        note(f"factors on the learning rate: {', '.join(factors)}")
    if ramp := job.identity.get(RAMP_UP):
        note(f"the batch has {', '.join(f'{rows} rows from step {step}' for step, rows in ramp)}")
    if peers.several() and config.reads_documents:
        if lanes == 1 or job.program.layout.global_batch % lanes:
            note("every host reads all of the documents, as document_streams is 1 or does not divide the batch")
        else:
            note(f"the documents are read in {lanes} streams, and each host reads only those of its rows")
