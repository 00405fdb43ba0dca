"""From a config and some devices to the model, the shapes of its state, and the steps that run on them."""

import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext import optimizers
from maxtext.configs.schema import Config, Splash
from maxtext.data.batch import Batch, assemble
from maxtext.errors import InputError, RunError, brief
from maxtext.kernels.target import Target
from maxtext.models.transformer import Transformer
from maxtext.models.weights import Params, declared, initial_values
from maxtext.parallel.mesh import build_mesh, count_slices
from maxtext.parallel.rules import BATCH, Rules
from maxtext.specs import counts
from maxtext.specs.balancing import balancing
from maxtext.specs.hardware import chip_of
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.specs.names import undecayed
from maxtext.specs.tuning import tune
from maxtext.trainers.loss import Loss
from maxtext.trainers.state import TrainState
from maxtext.trainers.step import eval_step, train_step


class Program:
    """Building one allocates nothing on the devices."""

    def __init__(
        self, config: Config, devices: Sequence[jax.Device], slices: int | None = None, stand_ins: bool = False
    ) -> None:
        self.config, self.spec = config, model_spec(config)
        self.layout = layout(config, len(devices), slices or count_slices(config, devices))
        self.chip = chip_of(devices[0].device_kind)
        groups = balancing(config, self.layout) if self.spec.moe else None
        self.loss = Loss(config.z_loss_multiplier, groups)
        self.tuning = tune(config, self.spec, devices[0].platform, len(devices), groups.rows_at_once if groups else 1)
        if not self.spec.moe and self.layout.sizes["expert"] > 1:
            raise InputError("ici_expert_parallelism and dcn_expert_parallelism need num_experts above 1. Use fsdp.")
        self.rules = Rules(build_mesh(config, self.layout, devices))
        self.model = Transformer(self.spec, Target(self.tuning, self.rules, stand_ins))
        self.optimizer = optimizers.build(config, undecayed(self.spec, config.adamw_mask))
        self.shapes = self._state_shapes()
        self.shardings = jax.tree.map(lambda shape: shape.sharding, self.shapes)

    def __str__(self) -> str:
        return (
            f"{counts.parameters(self.spec):,} parameters on {self.layout.devices} {self.tuning.platform} device(s) "
            f"({self.layout}), {self.layout.global_batch} rows of {self.config.max_target_length} tokens a step\n"
            f"{self.tuning}{self._idle_tiles()}"
        )

    def initial_params(self) -> Params:
        draw = partial(initial_values, self.model, self.config.init_weights_seed)
        return jax.jit(draw, out_shardings=self.shardings.params)()

    def initial_state(self, params: Params) -> TrainState:
        return jax.jit(self._new_state, out_shardings=self.shardings, donate_argnums=0)(params)

    def trace_train_step(self) -> jax.stages.Traced:
        def step(state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
            # The key follows from the seed and the step's number, so a resumed run draws the same.
            key = jax.random.fold_in(jax.random.key(self.config.init_weights_seed, impl="threefry2x32"), state.step)
            return train_step(self.model, self.loss, self.optimizer, self.config, self._on_device(state), batch, key)

        options = {"out_shardings": (self.shardings, self.rules.sharding()), "donate_argnums": 0}
        return self._trace(step, self.layout.global_batch, **options)

    def trace_eval_step(self) -> jax.stages.Traced:
        def step(state: TrainState, batch: Batch) -> Any:
            return eval_step(self.model, self.optimizer, self._on_device(state), batch)

        return self._trace(step, self.layout.eval_batch)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The chip's flags, less those that the environment sets, and then the user's."""
        variables = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
        taken = re.findall(r"--(\w+)", variables)
        ours = dict(self.chip.flags) if self.chip else {}
        if self.chip and self.chip.large_vmem_kib and self.tuning.splash and self.tuning.splash.multiple > 1024:
            ours["xla_tpu_scoped_vmem_limit_kib"] = str(self.chip.large_vmem_kib)
        flags = {name: value for name, value in ours.items() if name not in taken}
        flags |= re.findall(r"--(\w+)=(\S+)", self.config.compile_xla_flags)
        return {name: _typed_flag(value) for name, value in flags.items()}

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        try:
            return lowered.compile(self.compiler_options)
        except jax.errors.JaxRuntimeError as error:
            if any(name in str(error) for name in re.findall(r"--(\w+)=", self.config.compile_xla_flags)):
                raise InputError(f"compile_xla_flags: {brief(error)} Correct or remove it.") from error
            if "vmem" in str(error).lower() and "RESOURCE_EXHAUSTED" in str(error):
                raise RunError(
                    f"A kernel's tiles overflow on-chip memory. Lower the sa_block_ keys. {brief(error)}"
                ) from error
            raise

    def place(self, batch: Batch) -> Batch:
        """A batch of the loader, on the devices as [pass, row, token]."""
        passes = jax.tree.map(lambda array: array.reshape(self._passes(len(array), array)), batch)
        return jax.device_put(passes, self.rules.sharding(None, BATCH))

    def _idle_tiles(self) -> str:
        given = [key for key in Splash.model_fields if getattr(self.config, key) not in (None, False, "head_dim_minor")]
        return f"\nwithout effect here: {', '.join(given)} (for Splash)" if given and not self.tuning.splash else ""

    def _on_device(self, state: TrainState) -> TrainState:
        if not self.config.optimizer_memory_host_offload:
            return state
        shardings = jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), self.shardings.opt_state)
        return state._replace(opt_state=jax.device_put(state.opt_state, shardings))

    def _passes(self, rows: int, array: np.ndarray) -> tuple[int, ...]:
        size = math.gcd(rows, self.tuning.rows_per_pass * self.layout.devices)
        return rows // size, size, *array.shape[1:]

    def _trace(self, step: Callable[..., Any], rows: int, **options: Any) -> jax.stages.Traced:
        def shape(array: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                self._passes(rows, array), array.dtype, sharding=self.rules.sharding(None, BATCH)
            )

        batch = jax.tree.map(shape, assemble([], 1, self.config.max_target_length, self.config.packed))
        with jax.default_matmul_precision(self.config.matmul_precision):
            return jax.jit(step, **options).trace(self.shapes, batch)

    def _new_state(self, params: Params) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), params, self.optimizer.transformation.init(params))

    def _state_shapes(self) -> TrainState:
        """An optimizer's array for a weight is sharded like that weight. Its other arrays are on every device."""
        weights = declared(self.model)

        def with_sharding(path: tuple[Any, ...], array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            name, sharding = getattr(path[-1], "key", ""), self.rules.sharding()
            if name in weights and weights[name].shape == array.shape:
                of_optimizer = path[0].name == "opt_state"
                over_data = of_optimizer and self.config.shard_optimizer_over_data
                sharding = self.rules.weight(name, array.shape, weights[name].logical_axes, over_data)
                if of_optimizer and self.config.optimizer_memory_host_offload:
                    sharding = sharding.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        params = {name: weight.get_value() for name, weight in weights.items()}
        return jax.tree.map_with_path(with_sharding, jax.eval_shape(self._new_state, params))


def _typed_flag(text: str) -> bool | int | str:
    return text.lower() == "true" if text.lower() in ("true", "false") else int(text) if text.isdecimal() else text
