"""Tests that a save finds a flipped bit in one replica, names its device, and keeps nothing of that state."""

import io
import re
import socket
from contextlib import redirect_stderr

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.checkpoint import manifest, restoring, store
from maxtext.checkpoint.replicas import ReplicaCheck
from maxtext.errors import Corrupted
from maxtext.runtime import determinism
from maxtext.specs.layout import layout
from maxtext.trainers.pre_train.checkpointer import has_exact_replicas
from tests.checkpoint.test_store import plain_checksum
from tests.utils.bit_flips import flipped
from tests.utils.test_helpers import saved_steps, tiny_config

pytestmark = pytest.mark.cpu_only
VALUES = np.random.default_rng(0).normal(size=(8, 12)).astype("f")
HOST = f"host {socket.gethostname()} (process 0)"


def placed(values, *axes):
    """The mesh is [[3, 1], [2, 0]], so that a device's id is not its place."""
    mesh = Mesh(np.array(jax.devices())[[3, 1, 2, 0]].reshape(2, 2), ("a", "b"))
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))


def verdict(**arrays):
    try:
        return ReplicaCheck(stops=True).checksums(arrays)
    except Corrupted as error:
        return error.problem


def on_healthy_arrays():
    layouts = [(), ("a",), ("b", "a"), (None, ("b", "a"))]
    return [verdict(x=placed(VALUES, *axes)) for axes in layouts]


def test_equal_replicas_give_the_documented_checksum_on_any_mesh(four_devices):
    assert four_devices(on_healthy_arrays) == [{"x": plain_checksum(VALUES)}] * 4


def with_each_bit_flipped(dtype):
    array = placed(np.array([0.0, -1.5, np.inf, np.nan]).astype(jnp.dtype(dtype)))
    return {verdict(x=flipped(array, 2, bit)) for bit in range(8 * array.nbytes)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_one_bit_shows_and_the_minority_is_named(dtype, four_devices):
    (problem,) = four_devices(with_each_bit_flipped, dtype)
    assert f"the array x on device 2 of {HOST} differs from its 3 other replicas. Nothing" in problem


def with_two_replicas():
    pairs, everywhere = flipped(placed(VALUES, "a"), 0), flipped(placed(VALUES), 0)
    return verdict(good=placed(VALUES), x=pairs), verdict(x=pairs, y=everywhere)


def test_both_of_two_replicas_are_named_unless_another_array_has_a_majority(four_devices):
    alone, together = four_devices(with_two_replicas)
    assert f"array x differ, and no majority tells which is right: device 2 of {HOST}, device 0 of {HOST}. No" in alone
    assert re.findall(r"device \d", together) == ["device 0"] and "also differ in x." in together


def saves(folder, exact):
    """Saves a good state, a corrupt one and a good one, and returns the exit codes, the warnings and the last array."""
    config, good, codes = tiny_config(async_checkpointing=False), placed(VALUES), []
    saving = store.Store(folder / "run/checkpoints", config, manifest.describe(config, {}, 1), exact_replicas=exact)
    bad = flipped(good, 0, 8 * VALUES.nbytes - 1)
    with redirect_stderr(io.StringIO()) as warnings:
        for step, array in enumerate([good, bad, good if exact else bad]):
            try:
                saving.save(step, {"x": array}, {})
            except Corrupted as error:
                codes.append(error.exit_code)
    last = folder / f"run/checkpoints/{saved_steps(folder)[-1]}"
    return codes, warnings.getvalue(), np.asarray(restoring.restore(last, {"x": good})["x"])


def test_nothing_is_saved_after_a_mismatch(tmp_path, four_devices):
    codes, _, restored = four_devices(saves, tmp_path, True)
    assert codes == [42, 42] and [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["0"]
    np.testing.assert_array_equal(restored, VALUES)


def test_where_replicas_may_differ_the_first_is_saved_with_one_warning(tmp_path, four_devices):
    codes, warnings, restored = four_devices(saves, tmp_path, False)
    assert (codes, saved_steps(tmp_path), warnings.count("device 0 of")) == ([], [0, 1, 2], 1)
    np.testing.assert_array_equal(restored, VALUES)


@pytest.mark.parametrize(
    ("platform", "settings", "exact"),
    [
        ("tpu", {"deterministic": False}, True),
        ("tpu", {"stop_on_replica_mismatch": False}, False),
        ("gpu", {}, True),
        ("gpu", {"deterministic": False}, False),
        ("gpu", {"deterministic": False, "stop_on_replica_mismatch": True}, True),
        ("gpu", {"compile_xla_flags": "--xla_gpu_autotune_level=4"}, False),
        ("gpu", {"quantization": "te_nvfp4", "dtype": "bfloat16"}, True),
        ("gpu", {"quantization": "te_nvfp4", "dtype": "bfloat16", "ici_tensor_parallelism": 2}, False),
    ],
)
def test_kernels_that_may_differ_never_stop_a_run_by_default(platform, settings, exact, monkeypatch):
    monkeypatch.setattr(determinism, "_autotuning_off", True)
    for name, value in determinism.VARIABLES.items():
        monkeypatch.setenv(name, value)
    config = tiny_config(**settings)
    assert has_exact_replicas(config, platform, layout(config, 2, 1)) == exact
