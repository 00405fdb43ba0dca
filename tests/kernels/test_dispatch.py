from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from maxtext.kernels.dispatch import across_devices
from tests.reference.collectives import ragged_all_to_all

EXPERTS, TOKENS, WIDTH = 8, 96, 4


def exchanged(exchange, x, scales, weights, loads):
    """Expert e multiplies by scales[e]. For each load: the output, its gradients, and the rounds of each device."""
    calls = []

    def on_device(x, scales, weights, choices):
        def compute(rows, sizes):
            jax.debug.callback(lambda sizes: calls.append(sizes), sizes)
            groups = (jnp.arange(len(rows))[:, None] >= sizes.cumsum()).sum(1)
            return jnp.where(groups[:, None] < len(scales), rows * scales.at[groups].get(mode="clip"), jnp.nan)

        return across_devices(compute, EXPERTS, x, choices, weights, ("expert",), exchange)

    mesh = Mesh(np.array(jax.devices()[:4]), ("expert",))
    layer = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False))
    results = []
    with mock.patch.object(jax.lax, "ragged_all_to_all", ragged_all_to_all):
        for choices in loads:
            calls.clear()
            output, pull_back = jax.vjp(lambda *operands: layer(*operands, choices), x, scales, weights)  # noqa: B023
            jax.block_until_ready(output)
            jax.effects_barrier()
            results.append((len(calls) // 4, jax.device_get((output, *pull_back(jnp.cos(output))))))
    return results


@pytest.mark.cpu_only
@pytest.mark.parametrize(("exchange", "rounds"), [("padded", [1, 4, 2, 1]), ("ragged", [1, 3, 2, 1])])
def test_any_load_is_exchanged_whole_and_an_even_one_in_one_round(exchange, rounds, four_devices):
    random = np.random.default_rng(0)
    x, scales, weights = (random.normal(size=s).astype("f") for s in ((TOKENS, WIDTH), (EXPERTS, WIDTH), (TOKENS, 2)))
    even = (np.arange(TOKENS)[:, None] + [0, 3]) % EXPERTS
    on_one_device = np.tile([3, 2], (TOKENS, 1))
    # Half of all choices are for one expert, and some of the rest are unused.
    mixed = np.stack([np.full(TOKENS, 7), random.choice([0, 1, 2, 5, EXPERTS], TOKENS)], 1)
    loads = [load.astype(np.int32) for load in (even, on_one_device, mixed, np.full((TOKENS, 2), EXPERTS))]

    results = four_devices(exchanged, exchange, x, scales, weights, loads)
    # A device has 48 choices. A padded round has 15 rows for each pair of devices, and a ragged one 72 for each device.
    assert [taken for taken, _ in results] == rounds
    for choices, (_, found) in zip(loads, results, strict=True):
        chosen = np.eye(EXPERTS + 1)[choices][..., :EXPERTS]
        factor = np.einsum("tk,tke,ew->tw", weights, chosen, scales)
        d_output = np.cos(x * factor)
        d_scales = np.einsum("tk,tke,tw->ew", weights, chosen, x * d_output)
        d_weights = np.einsum("tke,ew,tw->tk", chosen, scales, x * d_output)
        for ours, wanted in zip(found, (x * factor, factor * d_output, d_scales, d_weights), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=1e-4)
