"""Lets any host tell all others of trouble through the devices, so that none waits for a message at every step."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Alarm:
    """A flag that any host can raise. Each sends before a step and reads before the next, long after the answer.

    The same message says how long each host's data kept its devices waiting.
    """

    waits: jax.Array  # Those seconds from the last `send`, in the order of the hosts' ranks.

    def __init__(self, mesh: Mesh) -> None:
        self.size, self.by_device = mesh.size, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        everywhere = NamedSharding(mesh, PartitionSpec())
        _, one_of_each_host = np.unique([device.process_index for device in mesh.devices.flat], return_index=True)

        def gathered(messages: jax.Array) -> tuple[jax.Array, jax.Array]:
            flags, waits = jax.lax.with_sharding_constraint(messages, everywhere)[one_of_each_host].T
            return flags.max(), waits

        self.gathered = jax.jit(gathered, out_shardings=everywhere)

    def send(self, trouble: bool, waited: float) -> None:
        """Dispatches this host's message, without waiting. Every host must call this."""
        message = np.array([[trouble, waited]], np.float32)
        messages = jax.make_array_from_callback((self.size, 2), self.by_device, lambda _: message)
        self.answer, self.waits = self.gathered(messages)

    def raised(self) -> bool:
        """Returns whether any host reported trouble in the last `send`."""
        return bool(self.answer)
