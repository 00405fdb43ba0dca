import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from maxtext.kernels.dispatch import across_devices
from tests.reference.collectives import as_on_an_accelerator

EXPERTS, TOKENS, WIDTH = 8, 96, 4


@jax.custom_vjp
def spoiled(x, used):
    """Puts NaN in the unused rows, and in their gradient."""
    return jnp.where(used, x, jnp.nan)


spoiled.defvjp(lambda x, used: (spoiled(x, used), used), lambda used, gradient: (spoiled(gradient, used), None))


def exchanged(how, x, scales, weights, loads):
    """Yields each load's rounds per device, output and gradients, where expert e multiplies by scales[e]."""
    calls = []

    def on_device(x, scales, weights, choices):
        def compute(rows, weights, sizes):
            jax.debug.callback(lambda sizes: calls.append(sizes), sizes)
            groups = (jnp.arange(len(rows))[:, None] >= sizes.cumsum()).sum(1)
            used = groups[:, None] < len(scales)
            own = scales.at[groups].get(mode="fill", fill_value=0)
            return spoiled(spoiled(rows, used) * spoiled(weights, used) * own, used)

        return across_devices(compute, len(scales) * mesh.size, x, choices, weights, ("expert",), *how)

    mesh = Mesh(np.array(jax.devices()), ("expert",))
    layer = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False))
    results = []
    with as_on_an_accelerator():
        for choices in loads:
            calls.clear()
            output, pull_back = jax.vjp(lambda *operands: layer(*operands, choices), x, scales, weights)  # noqa: B023
            jax.block_until_ready(output)
            jax.effects_barrier()
            results.append((len(calls) // mesh.size, jax.device_get((output, *pull_back(jnp.cos(output))))))
    return results


def checked_rounds(devices, how, experts, loads):
    """Checks each load's results against NumPy's, and returns the rounds that it took."""
    random, (tokens, k) = np.random.default_rng(0), loads[0].shape
    x, scales, weights = (random.normal(size=s).astype("f") for s in ((tokens, WIDTH), (experts, WIDTH), (tokens, k)))
    results = devices(exchanged, how, x, scales, weights, [load.astype(np.int32) for load in loads])
    for choices, (_, found) in zip(loads, results, strict=True):
        chosen = np.eye(experts + 1)[choices][..., :experts]
        factor = np.einsum("tk,tke,ew->tw", weights, chosen, scales)
        d_output = np.cos(x * factor)
        d_scales = np.einsum("tk,tke,tw->ew", weights, chosen, x * d_output)
        d_weights = np.einsum("tke,ew,tw->tk", chosen, scales, x * d_output)
        for ours, wanted in zip(found, (x * factor, factor * d_output, d_scales, d_weights), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=2e-4, equal_nan=False)
    return [taken for taken, _ in results]


# A device has 48 choices. A padded round has 15 rows for each pair of devices, and a ragged one 72 for each device.
# To each of two nodes, a turn takes 36 choices. One device's experts then need 2 turns of 3 rounds, as all choices do.
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("how", "rounds"), [(("padded",), [1, 4, 2, 1]), (("ragged",), [1, 3, 2, 1]), (("ragged", 2), [1, 6, 2, 1])]
)
def test_any_load_is_exchanged_whole_and_an_even_one_in_one_round(how, rounds, four_devices):
    even = (np.arange(TOKENS)[:, None] + [0, 3]) % EXPERTS
    on_one_device = np.tile([3, 2], (TOKENS, 1))
    # Half of all choices are for one expert, and some of the rest are unused.
    mixed = np.stack([np.full(TOKENS, 7), np.random.default_rng(0).choice([0, 1, 2, 5, EXPERTS], TOKENS)], 1)
    loads = even, on_one_device, mixed, np.full((TOKENS, 2), EXPERTS)
    assert checked_rounds(four_devices, how, EXPERTS, loads) == rounds
