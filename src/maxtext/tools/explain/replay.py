"""Trains a run's steps again with the trainer's own step and data, and writes nothing."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np

from maxtext.configs.data_settings import mixture_phase
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch
from maxtext.data.cursors import TOKENS, Cursor
from maxtext.data.loader import Read
from maxtext.errors import quietly
from maxtext.kernels.cross_entropy import token_scores
from maxtext.metrics.report import Record, Reporter, Timing
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, bind
from maxtext.runtime.watchdog import Watchdog
from maxtext.tools.inspect_data.batches import by_step
from maxtext.trainers.objectives.loss import Prediction
from maxtext.trainers.pre_train import frozen_weights, memory_check
from maxtext.trainers.pre_train.run_setup import set_up_run
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.start import restore
from maxtext.trainers.pre_train.step_compiler import StepCompiler
from maxtext.trainers.pre_train.stepper import Stepper
from maxtext.trainers.step import over_micro_batches


class Replay:
    """A training state and its position in the data. Every host must call each method, and reads whole batches."""

    def __init__(
        self, config: Config, devices: Sequence[jax.Device], cpu_cores: Sequence[jax.Device], resources: ExitStack
    ) -> None:
        """Opens the data, and loads what the config starts from."""
        with quietly():  # The run has printed these notes already.
            self.setup = setup = set_up_run(config, devices, cpu_cores, writes=False)
            program, compiler = setup.program, StepCompiler(SharedSteps(), Watchdog())
            memory_check.for_state(program)
            program.bootstrap()
            compiler.before_allocating_state(program)
            restored = restore(program, setup.identity, setup.data)
            frozen_weights.load(program, *setup.programs.values())
        self._stepper = Stepper(program, compiler, restored, resources)
        self.step = self._stepper.steps_done  # The next one to train.
        tokens_per_step = program.layout.global_batch * config.max_target_length
        self._cursor: Cursor = {TOKENS: self.step * tokens_per_step} | (restored.cursor if restored else {})

        score = over_micro_batches(partial(_token_losses, program.model), program.model)
        self._score = jax.jit(lambda params, batch: score(params, batch)[1], out_shardings=program.rules.sharding())
        self._of_replica = jax.jit(
            lambda params, replica: jax.tree.map(lambda weight: weight[replica], params),
            out_shardings=jax.tree.map(lambda shape: shape.sharding, program.weights),
        )

    @property
    def beginning_phase(self) -> int | None:
        """The index of the one of mixture_phases that begins with the next step, if any does."""
        program, tokens = self.setup.program_at(max(self.step - 1, 0)), self._cursor[TOKENS]
        earlier = tokens - program.layout.global_batch * program.config.max_target_length
        begun = mixture_phase(program.config, self.step, tokens)
        return begun - 1 if begun > mixture_phase(program.config, self.step - 1, earlier) else None

    def ahead(self) -> Generator[tuple[int, Read]]:
        """Yields the next steps with their batches. Only `train` moves the position on."""
        setup = self.setup
        return by_step(setup.data, setup.batch_sizes, setup.program.config.skip_batches, self.step, self._cursor)

    def train(self, read: Read) -> Record:
        """Trains the next step on its batch, and returns its record."""
        step, program = self.step, self.setup.program_at(self.step)
        self._stepper.use(program)
        stats = self._stepper.step(step, program.place(read.batch))
        self.step, self._cursor = step + 1, read.cursor | {TOKENS: self._cursor[TOKENS] + read.batch.inputs.size}
        values = jax.tree.map(lambda value: value.tolist(), jax.device_get(stats))
        reporter = Reporter(program.config, program.spec, program.layout, program.chip)
        return reporter.training(step, values, Timing(1, 0))

    def token_losses(self, batch: Batch) -> np.ndarray:
        """Returns each target's cross-entropy [sequence, token] under the present weights, and 0 for other tokens."""
        program, state = self.setup.program, self._stepper.state
        replicas, parts = program.layout.size("diloco"), []
        for replica, rows in enumerate(np.array_split(np.arange(len(batch.inputs)), replicas)):
            diloco = program.config.enable_diloco
            params = self._of_replica(state.inner_state.params, replica) if diloco else state.params
            own = program.place(jax.tree.map(partial(np.take, indices=rows, axis=0), batch), training=False)
            with program.tracing():
                losses = np.asarray(self._score(params, own))
            parts.append(losses.reshape(-1, losses.shape[-1])[: len(rows)])
        return np.where(batch.loss_mask, np.concatenate(parts), 0).astype(float)

    def mean_loss(self, batch: Batch) -> float:
        """Returns a batch's cross-entropy under the present weights."""
        return float(self.token_losses(batch).sum() / max(batch.loss_mask.sum(), 1))


def _token_losses(model: Transformer, params: Params, batch: Batch) -> tuple[tuple[()], Any]:
    bound = bind(model, params)
    hidden = Prediction(bound, batch).hidden
    return (), -token_scores(hidden, bound.output_matrix, batch.targets, model.spec.logits_cap, model.target)[0]
