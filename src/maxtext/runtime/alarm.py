"""Lets any host tell all others of trouble through the devices, so that none waits for a message at every step."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Alarm:
    """A flag that any host can raise. Each sends before a step and reads before the next, long after the answer."""

    def __init__(self, mesh: Mesh) -> None:
        self.size, self.by_device = mesh.size, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self.largest = jax.jit(lambda flags: flags.max(), out_shardings=NamedSharding(mesh, PartitionSpec()))

    def send(self, trouble: bool) -> None:
        """Dispatches this host's flag, without waiting. Every host must call this."""
        flags = jax.make_array_from_callback((self.size,), self.by_device, lambda _: np.full(1, trouble, np.int32))
        self.answer = self.largest(flags)

    def raised(self) -> bool:
        """Returns whether any host reported trouble in the last `send`."""
        return bool(self.answer)
