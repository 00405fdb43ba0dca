"""The planner's inputs for one job, with the sizes that all of its formulas share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from maxtext.layers.moe.kernels import EXCHANGE_HEADROOM, node_share
from maxtext.planner.inputs import Cluster, Parallelism, Training
from maxtext.planner.placement import Placement, size_of
from maxtext.planner.shape import Shape
from maxtext.specs.hardware import Chip
from maxtext.specs.remat import RematPolicy


@dataclass(frozen=True)
class Workload:
    """A model that trains on a cluster, with its parallelism and the placement of its axes."""

    shape: Shape
    training: Training
    cluster: Cluster
    parallelism: Parallelism
    placement: Placement

    @cached_property
    def chip(self) -> Chip:
        return self.cluster.hardware

    @cached_property
    def frozen(self) -> list["Workload"]:
        """The workload of each frozen model, which is not quantized and recomputes nothing."""
        if not self.shape.frozen:
            return []
        precision = "fp32" if self.activation_bytes == 4 else "bf16"
        training = replace(self.training, precision=precision, remat_policy="none", layer_work=1.0, reduce_bytes=0)
        training = replace(training, adapters=0, optimized_adapters=0)
        parallelism = replace(self.parallelism, virtual_stages=1)
        return [replace(self, shape=shape, training=training, parallelism=parallelism) for shape in self.shape.frozen]

    @property
    def jax(self) -> bool:
        return self.training.framework == "jax"

    @property
    def capacity_bytes(self) -> int:
        return self.chip.usable_bytes if self.jax else self.chip.memory_bytes

    @cached_property
    def ways(self) -> dict[str, int]:
        return {axis: size_of(digits) for axis, digits in self.placement.items()}

    @property
    def dp(self) -> int:
        return self.ways["fsdp"] * self.ways["dp"] * self.ways["diloco"]

    @property
    def zero_stage(self) -> int:
        return max(self.parallelism.zero_stage, self.parallelism.distributed_optimizer)

    @property
    def tokens_per_step(self) -> int:
        return self.dp * self.training.grad_accum_steps * self.training.micro_batch_size * self.training.seq_length

    @cached_property
    def tokens(self) -> float:
        """A device's tokens of a micro-batch between layers. Inside them it has tp times as many, but narrower."""
        return self.training.micro_batch_size * self.training.seq_length / (self.ways["tp"] * self.ways["cp"])

    @property
    def activation_bytes(self) -> int:
        return 4 if self.training.precision == "fp32" else 2

    @cached_property
    def stage_layers(self) -> float:
        """The layers of the busiest stage. This trainer's stages share the sequences of any layers left over."""
        even = self.shape.layers / self.ways["pp"]
        return even if self.jax else math.ceil(even)

    @property
    def microbatches(self) -> float:
        """The micro-batches between two flushes of the pipeline."""
        return self.training.grad_accum_steps / self.parallelism.pipeline_passes

    @property
    def expert_ways(self) -> int:
        return self.ways["ep"] * (self.ways["tp"] if self.parallelism.expert_tp else 1)

    @property
    def headroom(self) -> float:
        """The capacity of a device's experts, as a multiple of an even load."""
        return EXCHANGE_HEADROOM.get(self.training.exchange, 1) if self.ways["ep"] > 1 else 1

    @property
    def crossing_width(self) -> float:
        """The elements that a token sends to each node of its experts in the mean layer, with spare capacity."""
        moe, nodes = self.shape.model.moe, self.training.expert_nodes
        if not moe or nodes == 1:
            return 0.0
        return node_share(moe, nodes) * self.shape.dispatched / (1 if moe.weights_on_input else moe.top_k)

    @cached_property
    def held(self) -> tuple[float, float]:
        """The weights that a device of the busiest stage computes with: the others, and the routed ones."""
        shape, pp = self.shape, self.ways["pp"]
        tables = shape.tables / pp if self.jax or pp == 1 else shape.model.vocab_size * shape.model.emb_dim
        share = self.stage_layers / shape.layers
        return (shape.in_layers * share + tables) / self.ways["tp"], shape.routed * share / self.expert_ways

    @property
    def ngram_weights(self) -> float:
        """A device's part of the n-gram tables, which `held` and `sharded` leave out."""
        return self.shape.ngram_tables / math.prod(self.ways[axis] for axis in ("tp", "cp", "fsdp", "dp", "pp"))

    @property
    def gradient_share(self) -> float:
        """The gradient's size as a share of the model's, which is small under LoRA."""
        return self.training.trained_share if self.training.adapters else 1.0

    def shards(self, ranks: int) -> tuple[float, float]:
        """Returns into how many shards this many ranks of dp, with their cp, split each of `held`."""
        return ranks * self.ways["cp"], max(ranks * self.ways["cp"] * self.ways["tp"] / self.expert_ways, 1)

    def sharded(self, ranks: int | None) -> float:
        """Returns the weights whose state a device keeps, if it is split over `ranks`, or with None not split."""
        shards = (1, 1) if ranks is None else self.shards(ranks)
        return sum(weights / count for weights, count in zip(self.held, shards, strict=True))

    @property
    def stored_weights(self) -> float:
        """The weights that a device stores, with its part of the n-gram tables."""
        return self.sharded(self.state_ranks["weights"]) + self.ngram_weights

    @cached_property
    def state_ranks(self) -> dict[str, int | None]:
        """The ranks that split each kind of state."""
        given, stage, group = self.parallelism, self.zero_stage, self.ways["fsdp"]
        everyone = group * self.ways["dp"]
        if stage == 1:
            group = min(given.fsdp_shard_group_size or everyone, everyone)
        return {
            "weights": group if stage == 3 else None,
            "gradients": group if stage >= 2 else None,
            "optimizer": everyone if given.distributed_optimizer else group if stage else None,
        }

    @cached_property
    def remat(self) -> RematPolicy | None:
        return self.training.remat

    @cached_property
    def recomputed(self) -> tuple[str, ...]:
        if self.remat is None:
            return ()
        # XLA drops a layer's last matmul, as nothing in the backward pass reads it.
        spared = (*self.remat.device, *self.remat.host, *["mlpwo"] * (self.jax and not self.shape.model.post_mlp_norm))
        return tuple(name for name in self.shape.widths if name not in spared)
