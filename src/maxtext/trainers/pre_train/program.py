"""Builds a job's model, the shapes of its state, and the steps that run on its devices."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from maxtext import optimizers
from maxtext.checkpoint.frozen import FrozenSource, frozen_sources
from maxtext.configs.budget import with_batch
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch, assemble, with_sources
from maxtext.data.instance_filter import rank_weights, weighs_ranks
from maxtext.kernels import transformer_engine
from maxtext.kernels.target import Target
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, declared, initial_values
from maxtext.optimizers import ema, muon
from maxtext.optimizers.amax_history import with_amax_history
from maxtext.optimizers.load_history import with_load_history
from maxtext.optimizers.schedules import Rates
from maxtext.parallel.feed import Feed
from maxtext.parallel.mesh import build_mesh, count_slices
from maxtext.parallel.rules import Rules
from maxtext.planner.memory import RESERVED
from maxtext.planner.shape import Shape, shape_of
from maxtext.planner.trainer import tunings
from maxtext.runtime.cores import mesh_of
from maxtext.specs import mup
from maxtext.specs.balancing import sequences_at_once
from maxtext.specs.cores import cores
from maxtext.specs.groups import groups_of
from maxtext.specs.hardware import chip_of
from maxtext.specs.kernels import Tuning
from maxtext.specs.layout import BATCH_AXES, layout
from maxtext.specs.model import ModelSpec, model_spec
from maxtext.specs.tuning import tune
from maxtext.trainers.diloco import replicas
from maxtext.trainers.diloco import state as diloco_state
from maxtext.trainers.diloco.sync import PendingSync
from maxtext.trainers.objectives.frozen import Frozen
from maxtext.trainers.objectives.loss import StepLoss
from maxtext.trainers.pre_train import compiler, description
from maxtext.trainers.pre_train.driver_stand_ins import described_tpu
from maxtext.trainers.pre_train.hyperparameters import Hyperparameters
from maxtext.trainers.pre_train.shardings import on_device, shardings_of, state_shardings, weight_shapes, with_sharding
from maxtext.trainers.state import TrainState
from maxtext.trainers.step import eval_params, eval_step, train_step

State = Any  # A TrainState, or under DiLoCo a DiLoCoTrainState of them.


@dataclass
class FrozenModel:
    """A model that the objective runs and does not train."""

    program: "Program"
    source: FrozenSource
    shapes: Params  # Its weights as the training step takes them.
    params: Params | None = None  # Their values, once they are loaded.


class Program:
    """A job's model, optimizer and steps on some devices. Building one allocates nothing on those devices."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[jax.Device],
        slices: int | None = None,
        stand_ins: bool = False,
        offered: Sequence[jax.Device] = (),
        capacity: int | None = None,
        trains: bool = True,
    ) -> None:
        """Builds the program for `devices`, each of which has `capacity` bytes of memory.

        `offered` has a device for each core, if `devices` is one CPU. Only one that `trains` has frozen models.
        """
        self.config = config = with_batch(config, len(devices))
        compiler.check_file(config, devices[0].platform)
        self.spec = model_spec(config)
        sources = frozen_sources(config) if trains else []
        self.frozen_specs: list[ModelSpec] = [model_spec(source.config) for source in sources]
        self.pending_sync: PendingSync | None = None  # See `with_pending_sync`.
        self.groups = groups_of(config, self.spec)
        self.layout = layout(config, len(devices), slices or count_slices(config, devices))
        self.chip, replica = chip_of(devices[0].device_kind), self.layout.replica
        at_once = sequences_at_once(config, replica)
        # The last batch of an epoch can leave one of DiLoCo's replicas with nothing but padding.
        can_be_empty = config.masks_targets or (config.enable_diloco and config.dataset_type != "synthetic")
        skips = can_be_empty and config.skip_steps_without_targets is not False
        self.loss = StepLoss(config, self.spec, replica, skips)
        count = cores(config, self.spec, replica, at_once, len(offered))
        on = devices[0].platform, at_once, replica, count, self.chip, bool(find_spec("tokamax"))
        self.capacity = capacity or (self.chip.usable_bytes if self.chip else None)
        self.tuning, *self._leaner = self._tunings(lambda config: tune(config, self.spec, *on))
        apart = tuple(axis for axis, size in zip(self.layout.axes, self.layout.ici, strict=True) if size == 1)
        plan = self.tuning.pipeline
        in_runs = bool(plan and plan.repeats == 1 and not plan.first_layer and not self.spec.mtp_depth)
        wide = config.gradient_reduce_dtype == "float32" and config.dtype != "float32" and len(devices) > 1
        rules = Rules(
            build_mesh(config, self.layout, devices), apart=apart, stages_hold_runs=in_runs, float32_sums=wide
        )
        by_core = mesh_of(offered[:count]) if count > 1 else None
        self.rules = Rules(by_core) if by_core else rules  # For the state and the batch.
        self.model = Transformer(self.spec, Target(self.tuning, rules, stand_ins, by_core))
        # The shapes of one copy of the weights, as they are loaded and evaluated.
        self.weights = weight_shapes(self.model, self.rules)
        self.optimizer = self._optimizer(Rates.of(config))
        unsharded = {name: weight.get_value() for name, weight in declared(self.model).items()}
        self.shardings = state_shardings(config, self.model, self.rules, jax.eval_shape(self._new_replica, unsharded))
        self.shapes = jax.tree.map(with_sharding, jax.eval_shape(self._new_state, unsharded), self.shardings)
        self.frozen_models = {source.name: self._frozen_model(source, devices, slices) for source in sources}

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def shape(self) -> Shape:
        """The sizes of the model and of the frozen ones, as the planner takes them."""
        return shape_of(self.spec).beside(self.frozen_specs)

    @property
    def frozen_weights(self) -> dict[str, Params]:
        """The shapes of each frozen model's weights, as the training step takes them."""
        return {name: each.shapes for name, each in self.frozen_models.items()}

    @property
    def tunings(self) -> list[Tuning]:
        """The choices of kernels for the model, and for each frozen one."""
        return [self.tuning, *(each.program.tuning for each in self.frozen_models.values())]

    def __str__(self) -> str:
        unknown = None if self.chip else self.rules.mesh.devices.flat[0].device_kind
        lines = list(description.lines(self.config, self.spec, self.layout, self.tuning, unknown))
        lines += [description.of_frozen(name, each.program.spec) for name, each in self.frozen_models.items()]
        return "\n".join(lines)

    @property
    def policy(self) -> str:
        """The remat policy in use, as the value of remat_policy and any keys that it needs."""
        kept = self.tuning.remat
        if self.tuning.remat_policy != "custom" or kept is None:
            return self.tuning.remat_policy
        keys = [f"{name}=device" for name in kept.device if name != "decoder_layer_input"]
        return " ".join(["custom", *keys, *(f"{name}=offload" for name in kept.host)])

    def with_remat_fallback(self) -> "Program | None":
        """Returns this program with the next policy of remat_policy=auto, which saves less, if there is one."""
        if not self._leaner:
            return None
        leaner = copy.copy(self)
        leaner.tuning, *leaner._leaner = self._leaner
        leaner.model = Transformer(self.spec, replace(self.model.target, tuning=leaner.tuning))
        vars(leaner).pop("_trained_model", None)  # It is cached.
        return leaner

    def without_adapters(self) -> "Program":
        """Returns this program with a model that has no LoRA adapters. It serves only to load that model's weights."""
        base = copy.copy(self)
        base.spec = replace(self.spec, lora=None)
        base.model = Transformer(base.spec, self.target)
        base.weights = {name: self.weights[name] for name in declared(base.model)}
        return base

    def with_pending_sync(self, sync: PendingSync) -> "Program":
        """Returns this program with a step that also makes these transfers of streaming DiLoCo. See overlap.py."""
        other = copy.copy(self)
        other.pending_sync = sync
        return other

    def bootstrap(self) -> None:
        """Connects the processes of Transformer Engine's collective GEMMs, before anything is traced."""
        if self.config.te_overlap:
            transformer_engine.bootstrap(self.layout.size("tensor_sequence"))

    def initial_params(self, only: Callable[[str], bool] = lambda name: True) -> Params:
        """Draws the first weights, or `only` those with some names."""
        wanted = {name: shape for name, shape in self.weights.items() if only(name)}

        def draw(seed: jax.Array) -> Params:
            values = initial_values(self.model, seed, mup.initial_factors(self.spec))
            return {name: values[name] for name in wanted}

        quickly = {"xla_backend_optimization_level": 1} if self.tuning.platform == "cpu" else None
        params = jax.jit(draw, out_shardings=shardings_of(wanted), compiler_options=quickly)(self.hyperparameters.seed)
        return jax.block_until_ready(params)  # This raises if memory ran out, where reading them would hang.

    def initial_state(self, params: Params) -> State:
        if self.config.opt_type == "muon" and self.config.use_muonh:
            muon.check_norms(self.config, {name: x for name, x in params.items() if name not in self.groups.frozen})
        donated = () if self.config.enable_diloco else 0  # There the state has no array of a weight's shape and place.
        build = jax.jit(self._new_state, out_shardings=self.shardings, donate_argnums=donated)
        return jax.block_until_ready(build(params))

    def with_new_average(self, state: State) -> State:
        """Starts the average of ema_decay anew, at the present weights."""

        def restarted(state: State) -> State:
            state = on_device(state, self.shardings)
            own = state.inner_state if self.config.enable_diloco else state
            own = own.replace(opt_state=ema.restarted(own.opt_state, own.params))
            return state.replace(inner_state=own) if self.config.enable_diloco else own

        return jax.jit(restarted, out_shardings=self.shardings, donate_argnums=0)(state)

    @property
    def evaluates_other_weights(self) -> bool:
        """Whether evaluation needs more than `state.params` where they are."""
        return self.optimizer.averages or self.config.enable_diloco

    def for_evaluation(self, state: State) -> TrainState:
        """Returns the state that the evaluation step takes, whose `params` are the weights to score."""
        return TrainState(state.step, self._eval_params(state), None) if self.evaluates_other_weights else state

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters.of(self.config)

    def trace_train_step(self, with_hyperparameters: bool = False) -> jax.stages.Traced:
        """Traces the step as a function of the state, the batch and, optionally, the `Hyperparameters`.

        If the objective has frozen models, their weights are the keyword argument `frozen`.
        """

        def step(
            state: State, batch: Batch, given: Hyperparameters = self.hyperparameters, frozen: Any = None
        ) -> tuple[State, Any]:
            models = self.frozen_models.items()
            bound = {name: Frozen.of(each.program._trained_model, frozen[name]) for name, each in models}
            parts = self._trained_model, replace(self.loss, frozen_models=bound), self._optimizer(given.rates)
            inner = partial(train_step, *parts, self.config, frozen=self.groups.frozen, peak_rate=given.rates.peak)
            # The key follows from the seed and the step's number, so a resumed run draws the same.
            key = jax.random.fold_in(jax.random.key(given.seed, impl="threefry2x32"), state.step)
            if weighs_ranks(self.config):
                batch = batch._replace(weight=rank_weights(batch.share, self.config))
            state = on_device(state, self.shardings)
            if self.config.enable_diloco:
                return replicas.train_step(self.config, inner, state, batch, key, self.pending_sync)
            return inner(state, batch, key)

        arguments = [self.shapes, self._batch_shapes(self.layout.global_batch, training=True)]
        if with_hyperparameters:
            arguments.append(self._replicated(self.hyperparameters))
        frozen = self.frozen_weights
        jitted = jax.jit(step, out_shardings=(self.shardings, self.rules.sharding()), donate_argnums=0)
        with self.tracing():
            return jitted.trace(*arguments, frozen=frozen) if frozen else jitted.trace(*arguments)

    def trace_eval_step(self, weights_only: bool = False) -> jax.stages.Traced:
        alone = weights_only or self.evaluates_other_weights
        state = TrainState(self.shapes.step, self.weights, None) if alone else self.shapes
        as_they_are = optimizers.Optimizer(self.optimizer.transformation)
        batch = self._batch_shapes(self.layout.eval_batch, training=False)
        with self.tracing():
            return jax.jit(partial(eval_step, self.model, as_they_are)).trace(state, batch)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Sets the precision and the kernels' state. Whatever traces the model must do so inside this."""
        if self.tuning.quantization.by_transformer_engine:
            transformer_engine.check(self.model.target)
        by_tokamax = any(tuning.delta_kernel == "tokamax" for tuning in self.tunings)
        elsewhere = by_tokamax and jax.default_backend() != "tpu"  # In train_compile.
        with (
            jax.default_matmul_precision(self.config.matmul_precision),
            transformer_engine.scope(self.model.target),
            described_tpu(self.rules.mesh.abstract_mesh) if elsewhere else nullcontext(),
        ):
            yield

    @property
    def compiler_options(self) -> dict[str, Any]:
        given, deterministic = self.config.compile_xla_flags, self.config.deterministic
        return compiler.options(self.chip, self.tuning, given, bool(self.pending_sync), deterministic)

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        with transformer_engine.scope(self.model.target):
            return compiler.compiled(lowered, self.compiler_options, self.config.compile_xla_flags)

    def place(self, batch: Batch, training: bool = True) -> Batch:
        """Puts a batch on the devices as [micro-batch, sequence, token], in DiLoCo's training for each replica."""
        return self.feed(len(batch.inputs), training).put_all(batch)

    def feed(self, rows: int, training: bool = True) -> Feed:
        """Returns how a batch of so many sequences is split and sharded. An evaluation's may get padding."""
        rows += -rows % (self.min_sequences * self.tuning.cores)
        size = math.gcd(rows // self.tuning.cores, self.tuning.rows_per_pass * self.layout.size(*BATCH_AXES))
        if training and self.config.enable_diloco:
            count, sharding = self.layout.size("diloco"), self.rules.sharding("diloco", None, self.rules.batch[1:])
            return Feed((count, rows // size, size // count), sharding)
        return Feed((rows // size, size), self.rules.sharding(self.rules.axes("core") or None, self.rules.batch))

    @property
    def min_sequences(self) -> int:
        """The number of sequences of which every input of the model must be a multiple."""
        plan = self.tuning.pipeline
        return self.layout.size(*BATCH_AXES) * (math.lcm(plan.stages, plan.microbatches) if plan else 1)

    @cached_property
    def _trained_model(self) -> Transformer:
        rules = self.rules.within("diloco") if self.config.enable_diloco else self.model.target.rules
        delayed = self.config.quantization == "te_fp8_delayedscaling"
        reports: Any = {"reports_logits": self.config.use_qk_clip, "reports_activations": True}
        spec = replace(self.spec, delayed_scaling=delayed, **reports)
        return Transformer(spec, replace(self.model.target, rules=rules))

    def _optimizer(self, rates: Rates) -> optimizers.Optimizer:
        built = optimizers.build(self.config, self.groups.undecayed, shardings_of(self.weights), self.groups, rates)
        if self.spec.moe and self.config.balances_by_previous_step and (routed := self.spec.owners.get("moe")):
            built = with_load_history(built, len(routed), self.spec.moe.experts)
        ranges = {name: x.shape for name, x in declared(self._trained_model).items() if name not in self.weights}
        return with_amax_history(built, ranges) if ranges else built

    def _tunings(self, tuned: Callable[[Config], Tuning]) -> list[Tuning]:
        if not self.chip or not self.capacity:
            return [tuned(self.config)]
        # A driver's own reserve is within the planner's margin, and must not make `train` choose unlike `plan`.
        usual = math.isclose(self.capacity, self.chip.usable_bytes, rel_tol=RESERVED)
        return tunings(self.config, self.shape, self.layout, self.chip, tuned, 0 if usual else self.capacity)

    @cached_property
    def _eval_params(self) -> Callable[[State], Params]:
        find: Any = replicas.global_eval_params if self.config.enable_diloco else eval_params
        return jax.jit(
            lambda state: find(self.optimizer, on_device(state, self.shardings)),
            out_shardings=shardings_of(self.weights),
        )

    def _batch_shapes(self, sequences: int, training: bool) -> Batch:
        one_sequence = assemble([], 1, self.config.max_target_length, self.config.packed)
        if training and self.config.mixes_sources:
            one_sequence = with_sources(one_sequence, [], [])
        return jax.tree.map(self.feed(sequences, training).shape, one_sequence)

    def _frozen_model(self, source: FrozenSource, devices: Sequence[jax.Device], slices: int | None) -> FrozenModel:
        config = source.beside(self.config, self.layout, self.tuning)
        with source.named_in_errors():
            program = Program(config, devices, slices, self.target.stand_ins, trains=False)
        # Each core runs micro-batches of its own, with all of these weights.
        return FrozenModel(program, source, self._replicated(program.weights) if self.target.cores else program.weights)

    def _replicated(self, shapes: Any) -> Any:
        return jax.tree.map(lambda shape: with_sharding(shape, self.rules.sharding()), shapes)

    def _new_replica(self, params: Params) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), params, self.optimizer.transformation.init(params))

    def _new_state(self, params: Params) -> State:
        if not self.config.enable_diloco:
            return self._new_replica(params)
        return diloco_state.initial(self.shardings, self.layout.size("diloco"), self._new_replica(params))
