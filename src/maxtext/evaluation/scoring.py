"""`maxtext eval`: scores one set of weights, or each checkpoint of a run."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from maxtext import command, registry
from maxtext.checkpoint import manifest
from maxtext.checkpoint.record import Record as RunRecord
from maxtext.checkpoint.record import step_of
from maxtext.checkpoint.weights_source import ARITHMETIC
from maxtext.configs.budget import with_batch
from maxtext.configs.schema import Config
from maxtext.continuing import tokenization
from maxtext.convert.huggingface.weights.write_config import MODEL_KEYS
from maxtext.errors import InputError, note
from maxtext.evaluation import scores
from maxtext.evaluation.evaluator import Evaluation
from maxtext.metrics.report import Record
from maxtext.parallel.mesh import count_slices
from maxtext.runtime import allocator, peers
from maxtext.specs.layout import ROWS, layout
from maxtext.storage import access, lease
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.job import devices_here
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.start import load_params
from maxtext.trainers.state import TrainState


def program_for(config: Config, in_any_program: bool = False) -> Program:
    """On the devices here, for weights alone."""
    if in_any_program or command.owns_process.is_set():
        allocator.advise_huge_pages()
    devices, offered = devices_here(config, in_any_program)
    config = config if config.per_device_batch_size else with_batch(config, len(devices))
    config = config.updated({"global_batch_size": None})
    if not 0 < config.eval_per_device_batch_size < 1:
        rows = config.eval_per_device_batch_size or config.per_device_batch_size
        config = config.updated({"per_device_batch_size": rows, "gradient_accumulation_steps": 1})
    with peers.synchronized_errors():
        config = _with_even_rows(config, devices)
        program = Program(config, devices, offered=offered)
    memory_check.for_weights(program)
    program.bootstrap()
    return program


def _with_even_rows(config: Config, devices: Sequence[jax.Device]) -> Config:
    """With the micro-batch rounded up to what the mesh can split. It can come from a run on other devices."""
    one_each = config.updated({"per_device_batch_size": 1, "olmo_data_parallel_ranks": 1})
    ways = layout(one_each, len(devices), count_slices(config, devices)).size(*ROWS, "stage")
    rows = max(int(len(devices) * config.per_device_batch_size + 1e-6), 1)
    return config.updated({"per_device_batch_size": (rows + -rows % ways) / len(devices)})


def scored(config: Config, source: str) -> dict[str, Record]:
    """By the path of the weights, on the first host."""
    with peers.ending_on_peer_failure(), registry.plugin_errors(), memory_check.running_out():
        program = program_for(config)
        with peers.synchronized_errors():
            steps = _checkpoints(source) if config.eval_every_checkpoint else []
            evaluation = Evaluation(program, weights_only=True)
        peers.check_same({"the data to score": evaluation.fingerprints})
        if config.eval_every_checkpoint:
            results = _of_a_run(
                evaluation, [steps[0].parent / name for name in peers.first_hosts([x.name for x in steps])]
            )
        else:
            parts = _records(evaluation, source, [*evaluation.fingerprints])
            results = {source: {name: value for record in parts.values() for name, value in record.items()}}
        peers.gather(None)
    return results if jax.process_index() == 0 else {}


def _checkpoints(source: str) -> list[Path]:
    """All of the run that `source` is in, the oldest first."""
    path = step_of(source)
    if not path or path.parent.name != "checkpoints" or not access.exists(path / "manifest"):
        raise InputError(f"eval_every_checkpoint=true needs a run of this trainer, and {source} is none. Remove one.")
    return [*manifest.whole_steps(path.parent)][::-1]


def _of_a_run(evaluation: Evaluation, steps: Sequence[Path]) -> dict[str, Record]:
    config, run, leads = evaluation.program.config, steps[0].parents[1], jax.process_index() == 0
    settings = _digest(config.model_dump(mode="json", include=MODEL_KEYS | ARITHMETIC | {"quantization"}))
    asked = {name: f"{data} under {settings}" for name, data in evaluation.fingerprints.items()}
    with peers.synchronized_errors():
        saved = manifest.read(steps[-1])
        for name in (
            name for name, data in saved.evaluations.items() if evaluation.fingerprints.get(name, data) != data
        ):
            raise InputError(f"{run} has its own scores of {name}, on other data or rows. Rename yours, or remove it.")
        own = saved.metrics_file or saved.config.metrics_file
        book = scores.Book(run, saved.config.run_name, config.metrics_file, own, lease.is_held(run), asked)
    for path in steps:
        try:
            with peers.synchronized_errors():
                weights = _digest(manifest.checksums(path))
                missing = book.missing(int(path.name), weights) if leads else []
                if missing and RunRecord(manifest.read(path)).tokenizer != RunRecord(saved).tokenizer:
                    tokenization.check_reading(config, str(path))
            new = _records(evaluation, str(path), missing) if (missing := peers.first_hosts(missing)) else {}
        except InputError:
            if peers.first_hosts(access.exists(path / "manifest")):
                raise
            note(f"{path} has been pruned in the meantime")
            continue
        with peers.synchronized_errors():
            if leads and new:
                book.write(int(path.name), weights, new)
            elif leads:
                note(f"step {path.name} is done already")
    with peers.synchronized_errors():
        records = book.published(int(steps[-1].name)) if leads else {}
    return {str(steps[0].parent / str(step)): record for step, record in records.items()}


def _digest(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def _records(evaluation: Evaluation, source: str, names: Sequence[str]) -> dict[str, Record]:
    program = evaluation.program
    step = jax.make_array_from_callback((), program.shapes.step.sharding, lambda _: np.int32(0))
    state, records, errors = TrainState(step, load_params(program, source), None), {}, Console(stderr=True)
    for name in names:
        if not errors.is_terminal:
            note(f"scoring {source} on {name}")
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
            task = bar.add_task(f"{source}: {name}", total=evaluation.batches(name))
            records[name] = evaluation.record(name, state, lambda: bar.advance(task))  # noqa: B023
        if not np.isfinite([*records[name].values()]).all():
            raise InputError(f"The weights of {source} give scores that are not finite. Use an earlier checkpoint.")
    return records
