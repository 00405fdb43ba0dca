"""The schedule of a pipeline: which layers each stage runs, and in how many micro-batches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Pipeline:
    stages: int
    repeats: int
    layers_per_stage: int  # In one repeat.
    microbatches: int
    first_layer: int  # Those before it run outside the pipeline, on sequences that the stages share out.
    branches: bool = False  # Whether stages with different mixers at one place each compute only their own.

    @property
    def bubble(self) -> float:
        """The share of the time in which a stage is idle."""
        return (self.stages - 1) / (self.microbatches * self.repeats + self.stages - 1)

    def layers_of(self, stage: int) -> list[int]:
        starts = ((repeat * self.stages + stage) * self.layers_per_stage for repeat in range(self.repeats))
        return [self.first_layer + start + layer for start in starts for layer in range(self.layers_per_stage)]

    def differ(self, layers: Sequence[Hashable]) -> bool:
        """Returns whether two stages have different values, of one for each layer, at the same place."""
        own = layers[self.first_layer :]
        return any(one != other for one, other in zip(own, own[self.layers_per_stage :], strict=False))

    def __str__(self) -> str:
        return (
            f"{self.stages} stages of {self.repeats} x {self.layers_per_stage} layer(s), "
            f"{self.microbatches} micro-batches, {self.bubble:.0%} bubble"
        )
