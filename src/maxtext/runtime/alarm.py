"""Lets any host tell all others of trouble through the devices, so that none waits for a message at every step."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Alarm:
    """Every host sends before a step, and asks before the next one. By then the devices have long answered."""

    def __init__(self, mesh: Mesh) -> None:
        self.size, self.by_device = mesh.size, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self.largest = jax.jit(lambda flags: flags.max(), out_shardings=NamedSharding(mesh, PartitionSpec()))

    def send(self, trouble: bool) -> None:
        flags = jax.make_array_from_callback((self.size,), self.by_device, lambda _: np.full(1, trouble, np.int32))
        self.answer = self.largest(flags)

    def raised(self) -> bool:
        return bool(self.answer)
