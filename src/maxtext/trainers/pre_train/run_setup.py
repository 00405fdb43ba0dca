"""Builds a run's programs, opens its data, and checks that every host has the same."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from maxtext.checkpoint import suitability
from maxtext.configs import plugin_keys
from maxtext.configs.budget import described_batches
from maxtext.configs.derived import Stage, stages
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.errors import note
from maxtext.evaluation.evaluator import Evaluator
from maxtext.parallel.feed import Feed
from maxtext.resume import position
from maxtext.runtime import cores, gpus, hosts, peers
from maxtext.specs import lora, runnable
from maxtext.specs.groups import unused_when_frozen
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.program import Program

# Hosts may differ in the keys that end in these. The data is compared by its contents.
HOST_LOCAL_SUFFIXES = (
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


class RunSetup(NamedTuple):
    """The parts of a run that follow from its config and devices, before any state is allocated."""

    programs: dict[int, Program]  # By their first step. There is one for each batch size.
    data: Loader
    evaluator: Evaluator

    @property
    def program(self) -> Program:
        """The program of the full batch size."""
        return self.programs[max(self.programs)]

    @property
    def batch_sizes(self) -> dict[int, int]:
        """Each global batch size of the run, by its first step."""
        return {step: program.layout.global_batch for step, program in self.programs.items()}

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that decides which batch each step gets, as checkpoints store it."""
        return position.identity_of(self.data, self.batch_sizes)

    def program_at(self, step: int) -> Program:
        """Returns the program that trains a given step."""
        return self.programs[max(first for first in self.programs if first <= step)]

    def stages_from(self, step: int) -> Iterator[tuple[Program, range]]:
        """Yields each program that has steps left to train from `step` on, with those steps."""
        total = self.program.config.steps
        ends = [*self.programs, total][1:]
        for (first, program), end in zip(self.programs.items(), ends, strict=True):
            if steps := range(max(first, step), min(end, total)):
                yield program, steps

    def training_feed(self, program: Program) -> Feed:
        """Returns the feed that puts a program's training batches on the devices."""
        feed = program.feed(program.layout.global_batch)
        return feed.contiguous() if self.data.shards > 1 else feed


def start_devices(config: Config, embedded: bool = False) -> tuple[Sequence[jax.Device], Sequence[jax.Device]]:
    """Starts JAX. Returns the job's devices and, if they are one CPU, a device for each of its cores.

    `embedded` lets a job inside the user's own program set up JAX as the command does.
    """
    has_core_devices = cores.make_core_devices(config.cpu_cores, embedded)
    devices = hosts.start(config)
    if has_core_devices and devices[0].platform == "cpu":
        return devices[:1], devices
    return devices, ()


def set_up_run(
    config: Config, devices: Sequence[jax.Device], cpu_cores: Sequence[jax.Device] = (), writes: bool = True
) -> RunSetup:
    """Builds the programs and opens the data. Every host must call this, with the batch and the length resolved.

    `writes` says whether the job will write to the run's folder.
    """
    config = config.updated({"run_name": peers.from_first_host(config.run_name)})  # It can come from the clock.
    capacity = gpus.offered_bytes(devices)
    with peers.synchronized_errors():
        if writes and not config.enable_checkpointing and jax.process_index() == 0:
            suitability.check_name_is_free(config)
        *smaller, last = stages(config, len(devices))
        program = Program(config, devices, offered=cpu_cores, capacity=capacity)
        programs = {stage.first_step: _smaller_program(program, stage, devices, cpu_cores) for stage in smaller}
        programs[last.first_step] = program
    memory_check.for_batches(program)
    with peers.synchronized_errors():
        sizes = [stage.layout.global_batch for stage in programs.values()]
        setup = RunSetup(programs, Loader(config, "train", sizes[-1], sizes[:-1]), Evaluator(program))
    _check_hosts_agree(setup)
    _describe(setup)
    return setup


def _smaller_program(
    full: Program, stage: Stage, devices: Sequence[jax.Device], cpu_cores: Sequence[jax.Device]
) -> Program:
    """Returns the program of a batch size before the full one. It takes the same state, on the same cores."""
    with runnable.ramping(full.config, stage, len(devices)) as smaller:
        on_same_cores = smaller.updated({"cpu_cores": full.tuning.cores})
        return Program(on_same_cores, devices, offered=cpu_cores, capacity=full.capacity)


def _check_hosts_agree(setup: RunSetup) -> None:
    config = setup.program.config
    values = {key: value for key, value in config if not key.endswith(HOST_LOCAL_SUFFIXES)}
    values["the training data"] = setup.identity
    values["the held-out data"] = setup.evaluator.fingerprints
    values["the code of plugins"] = [kind.digest for kind in plugin_keys.in_use(config)]
    values["what remat_policy=auto chose"] = [program.policy for program in setup.programs.values()]
    peers.check_same(values)


def _describe(setup: RunSetup) -> None:
    """Prints the run's model and devices, and the values that were derived from its settings."""
    program = setup.program
    config, groups, streams = program.config, program.groups, setup.data.shards
    note(f"run {config.run_directory}\n{program}")
    if config.total_tokens or config.global_batch_size:
        note(
            f"that is steps={config.steps} per_device_batch_size={config.sequences_per_device:g} "
            f"gradient_accumulation_steps={config.gradient_accumulation_steps}"
        )
    if groups.frozen:
        if adapted := lora.adapters(program.spec):
            note(f"only {lora.parameters(program.spec):,} parameters train, in the adapters of: {', '.join(adapted)}")
        else:
            note(f"frozen: {', '.join(sorted(groups.frozen))}")
        if unused := unused_when_frozen(config, program.spec):
            key = "lora_rank" if adapted else "trainable_parameters_mask"
            note(f"without effect here: {', '.join(unused)} (for weights that {key} freezes)")
    if config.learning_rate_multipliers:
        factors = (f"{name} {factor:.3g}" for name, factor in sorted(groups.rates.items()) if name not in groups.frozen)
        note(f"factors on the learning rate: {', '.join(factors)}")
    if len(setup.programs) > 1:
        note(f"the batch has {described_batches(setup.batch_sizes)}")
        if max(setup.programs) >= config.steps:
            note(f"the run ends after {config.steps:,} steps, before it reaches its full batch")
    if peers.is_multi_process() and config.reads_documents:
        if streams == 1 or program.layout.global_batch % streams:
            note("every host reads all of the documents, as document_streams is 1 or does not divide the batch")
        else:
            note(f"the documents are read in {streams} streams, and each host reads only those of its sequences")
