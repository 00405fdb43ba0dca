"""`maxtext eval`: loads one set of weights, or each checkpoint of a run, and gives them to the evaluator."""

import json
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from maxtext import registry
from maxtext.checkpoint import manifest
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import Record as RunRecord
from maxtext.checkpoint.record import step_of
from maxtext.checkpoint.weights_source import ARITHMETIC
from maxtext.configs.data_settings import named_files
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.config_json import MODEL_KEYS
from maxtext.errors import InputError, note
from maxtext.evaluation.evaluator import Evaluator
from maxtext.evaluation.score_store import ScoreStore
from maxtext.metrics.report import Record
from maxtext.resume import tokenization
from maxtext.runtime import peers
from maxtext.storage import access, lease
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.inference import inference_program
from maxtext.trainers.pre_train.start import load_params
from maxtext.trainers.state import TrainState


def score_weights(config: Config, source: str) -> dict[str, Record]:
    """Evaluates the weights at `source`. Returns the metrics by the path of the weights, on the first host only."""
    with peers.ending_on_peer_failure(), registry.plugin_errors(), memory_check.running_out():
        program = inference_program(config)
        with peers.synchronized_errors():
            steps = _checkpoints_of_run(source) if config.eval_every_checkpoint else []
            evaluator = Evaluator(program, weights_only=True)
        peers.check_same({"the data to score": evaluator.fingerprints})
        if config.eval_every_checkpoint:
            names = peers.from_first_host([step.name for step in steps])
            results = _evaluate_run(evaluator, [steps[0].parent / name for name in names])
        else:
            records = _evaluate_weights(evaluator, source, list(evaluator.evaluations))
            results = {source: {name: value for record in records.values() for name, value in record.items()}}
        peers.gather(None)
    return results if jax.process_index() == 0 else {}


def _checkpoints_of_run(source: str) -> list[Path]:
    """Returns all checkpoints of the run that `source` is in, the oldest first."""
    path = step_of(source)
    if not path or path.parent.name != "checkpoints" or not access.exists(path / "manifest"):
        raise InputError(f"eval_every_checkpoint=true needs a run of this trainer, and {source} is none. Remove one.")
    return [*manifest.committed_steps(path.parent)][::-1]


def _evaluate_run(evaluator: Evaluator, steps: Sequence[Path]) -> dict[str, Record]:
    """Computes the scores that a run's checkpoints lack, and adds them to the run's metrics."""
    config, is_first_host = evaluator.program.config, jax.process_index() == 0
    with peers.synchronized_errors():
        newest = manifest.read(steps[-1])
        store = _open_store(evaluator, steps[0].parents[1], newest)
    for path in steps:
        try:
            with peers.synchronized_errors():
                weights = _digest(manifest.checksums(path))
                missing = store.missing(int(path.name), weights) if is_first_host else []
                if missing and RunRecord(manifest.read(path)).tokenizer != RunRecord(newest).tokenizer:
                    tokenization.check_reading(config, str(path))
            missing = peers.from_first_host(missing)
            new = _evaluate_weights(evaluator, str(path), missing) if missing else {}
        except InputError:
            if peers.from_first_host(access.exists(path / "manifest")):
                raise
            note(f"{path} has been pruned in the meantime")
            continue
        with peers.synchronized_errors():
            if is_first_host and new:
                store.write(int(path.name), weights, new)
            elif is_first_host:
                note(f"step {path.name} is done already")
    with peers.synchronized_errors():
        records = store.publish(int(steps[-1].name)) if is_first_host else {}
    return {str(steps[0].parent / str(step)): record for step, record in records.items()}


def _open_store(evaluator: Evaluator, run: Path, newest: Checkpoint) -> ScoreStore:
    """Opens a run's stored scores. Refuses an evaluation whose name the run itself uses for other data."""
    config, fingerprints = evaluator.program.config, evaluator.fingerprints
    clashes = [name for name, data in newest.evaluations.items() if fingerprints.get(name, data) != data]
    if clashes:
        raise InputError(
            f"{run} has its own scores of {clashes[0]}, on other data or sequences. Rename yours, or remove it."
        )
    settings = _digest(config.model_dump(mode="json", include=MODEL_KEYS | ARITHMETIC | {"quantization"}))
    asked = {name: f"{data} under {settings}" for name, data in fingerprints.items()}
    for name in named_files("eval_sets", config.eval_sets) if config.eval_position_bounds else ():
        asked[name] += f" at {list(config.eval_position_bounds)}"
    run_file = newest.metrics_file or newest.config.metrics_file
    return ScoreStore(run, newest.config.run_name, config.metrics_file, run_file, lease.is_held(run), asked)


def _evaluate_weights(evaluator: Evaluator, source: str, names: Sequence[str]) -> dict[str, Record]:
    """Loads the weights at `source`, and returns their metrics for each named evaluation."""
    program, console = evaluator.program, Console(stderr=True)
    step = jax.make_array_from_callback((), program.shapes.step.sharding, lambda _: np.int32(0))
    state = TrainState(step, load_params(program, source), None)
    records = {}
    for name in names:
        evaluation = evaluator.evaluations[name]
        if not console.is_terminal:
            note(f"scoring {source} on {name}")
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(f"{source}: {name}", total=evaluation.batch_count)
            records[name] = evaluation.evaluate(state, partial(bar.advance, task))
        if not np.isfinite(list(records[name].values())).all():
            raise InputError(f"The weights of {source} give scores that are not finite. Use an earlier checkpoint.")
    return records


def _digest(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
