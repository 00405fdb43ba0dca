"""The devices that a program is built for, which need not be those of this process."""

from dataclasses import dataclass

from jax.sharding import Mesh

from maxtext.parallel.rules import Rules
from maxtext.specs.kernels import Tuning


@dataclass(frozen=True)
class Target:
    """The kernels that a program uses, and how its arrays are sharded."""

    tuning: Tuning
    rules: Rules
    # Replaces the kernels that can be compiled only on a real device by stand-ins with the same buffers.
    stand_ins: bool = False
    cores: Mesh | None = None  # The CPU cores among which one device's micro-batches are divided.
