"""Checks Tokamax's TPU kernel for the delta rule, as we call it, in interpret mode on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.kernels.delta_rule import delta_rule
from tests.kernels.test_delta_rule import operands, tuning, with_gradients

pytest.importorskip("tokamax")
pytestmark = [pytest.mark.cpu_only, pytest.mark.optimized]
SEGMENTS = np.stack([np.repeat([1, 2, 3, 4, 5, 0], [3, 1, 1, 27, 30, 8]), np.repeat([1, 2], [41, 29])])


@pytest.fixture(autouse=True)
def interpret(monkeypatch):
    monkeypatch.setenv("PALLAS_INTERPRET", "1")  # Tokamax 0.0.17 does not look at the device.


def stacked(**settings):
    """Returns the delta rule with its gradients, vmapped over sequences as pipeline stages and DiLoCo replicas are."""
    rule = jax.vmap(partial(delta_rule, tuning=tuning(**settings)))
    function = with_gradients(lambda *inputs: rule(*(x[:, None] for x in (*inputs, SEGMENTS)))[:, 0])
    v6e = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")

    @jax.jit
    def run(*inputs):
        with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=v6e)):
            return function(*inputs)

    return run


KERNEL, REFERENCE = stacked(use_tokamax_kda=True), stacked(kda_chunk_size=1)
*VECTORS, SPREAD, BETA = operands(2, 70, 2, 128, 256, 1.0)
QUERY, KEY, VALUE = (array.astype(jnp.bfloat16) for array in VECTORS)


# Given the last two as they are, the kernel returns NaN.
@pytest.mark.parametrize("log_decay", [0.05 * SPREAD, 300 * SPREAD, 0 * SPREAD - 7.9], ids=["weak", "strong", "floor"])
def test_the_output_and_its_gradients_match_the_recurrence_on_packed_sequences(log_decay):
    inputs = QUERY, KEY, VALUE, log_decay, BETA
    for ours, reference in zip(KERNEL(*inputs), REFERENCE(*inputs), strict=True):
        ours, reference = np.asarray(ours, "f4"), np.asarray(reference, "f4")
        assert np.linalg.norm(ours - reference) < 0.005 * np.linalg.norm(reference)


def test_a_document_leaves_nothing_to_the_next():
    """With no decay and no values of their own, later documents show all that is left of the first."""
    value = jnp.where(SEGMENTS[:, :, None, None] == 1, VALUE, 0)
    output = np.abs(KERNEL(QUERY, KEY, value, 0 * SPREAD, BETA)[0])
    assert output[SEGMENTS != 1].max() < 1e-6 * output.max()
