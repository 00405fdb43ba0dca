"""Builds a program for weights alone, with no optimizer state: for `eval`, `generate` and lm-evaluation-harness."""

from collections.abc import Sequence

import jax

from maxtext import command
from maxtext.configs.budget import with_batch
from maxtext.configs.schema import Config
from maxtext.parallel.mesh import count_slices
from maxtext.runtime import allocator, peers
from maxtext.specs.layout import BATCH_AXES, layout
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.run_setup import start_devices


def inference_program(config: Config, embedded: bool = False) -> Program:
    """Starts the devices, and returns a program whose batch is one evaluation batch. Every host must call this.

    `embedded` lets a job inside the user's own program set up JAX as the command does.
    """
    if embedded or command.owns_process.is_set():
        allocator.advise_huge_pages()
    devices, cpu_cores = start_devices(config, embedded)
    config = config if config.per_device_batch_size else with_batch(config, len(devices))
    config = config.updated({"global_batch_size": None, "batch_phase_sizes": ()})
    if not 0 < config.eval_per_device_batch_size < 1:
        batch_size = config.eval_per_device_batch_size or config.sequences_per_device
        config = config.updated({"per_device_batch_size": batch_size, "gradient_accumulation_steps": 1})
    with peers.synchronized_errors():
        program = Program(_with_divisible_batch(config, devices), devices, offered=cpu_cores, trains=False)
    memory_check.for_weights(program)
    program.bootstrap()
    return program


def _with_divisible_batch(config: Config, devices: Sequence[jax.Device]) -> Config:
    """Rounds the micro-batch up to a size that the mesh can split, as it can come from a run on other devices."""
    one_per_device = config.updated({"per_device_batch_size": 1, "olmo_data_parallel_ranks": 1})
    shards = layout(one_per_device, len(devices), count_slices(config, devices)).size(*BATCH_AXES, "stage")
    sequences = max(int(len(devices) * config.sequences_per_device + 1e-6), 1)
    return config.updated({"per_device_batch_size": (sequences + -sequences % shards) / len(devices)})
