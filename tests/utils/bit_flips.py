"""Flips a bit in one device's memory. As a program, it runs `train` with such a flip after a step."""

import os
import signal
import sys

import jax
import numpy as np


def flipped(array, device_id, bit=0):
    """Returns the array with one bit changed in the copy on one device, if this process has that device."""
    copies = []
    for shard in array.addressable_shards:
        values = np.array(shard.data)
        if shard.device.id == device_id:
            values.reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
        copies.append(jax.device_put(values, shard.data.sharding))
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, copies)


def with_a_flip(step_function, after_step, name, stop=False):
    """Wraps `Stepper.step`, so that the array `name` is corrupt on the last device. With `stop`, SIGTERM follows."""
    from maxtext.checkpoint.restoring import by_name

    def step(stepper, number, batch):
        stats = step_function(stepper, number, batch)
        if number == after_step:
            target = by_name(stepper.state)[name]
            last = max(device.id for device in target.devices())
            stepper.state = jax.tree.map(lambda x: flipped(x, last, 20) if x is target else x, stepper.state)
            if stop:
                os.kill(os.getpid(), signal.SIGTERM)
        return stats

    return step


if __name__ == "__main__":
    from maxtext.command import run
    from maxtext.trainers.pre_train.stepper import Stepper
    from maxtext.trainers.pre_train.train import main

    _, after_step, name, ending, *words = sys.argv
    Stepper.step = with_a_flip(Stepper.step, int(after_step), name, ending == "stop")
    run(main, ["train", *words])
