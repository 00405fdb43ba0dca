"""Experts on several slices of CPU devices give the results of NumPy and of one device, however uneven the load."""

from unittest import mock

import numpy as np
import pytest

from maxtext.layers.moe import kernels
from maxtext.layers.moe.forward import Experts
from tests.kernels.test_dispatch import checked_rounds
from tests.parallel.test_layouts import MODELS, assert_same, loss_and_gradients
from tests.reference.collectives import as_on_an_accelerator

EXPERTS, TOKENS, K = 16, 256, 3


@pytest.mark.parametrize("how", [("ragged", 4, 0.5), ("padded", 2, 0.75), ("padded", 8, 0.25)], ids=str)
def test_any_load_crosses_without_loss(how, eight_devices):
    random, tokens = np.random.default_rng(1), np.arange(TOKENS)[:, None]

    def drawn(favour):
        return np.argsort(random.gumbel(size=(TOKENS, EXPERTS)) + favour)[:, -K:]

    on_one_device = np.where(np.arange(K) < 2, (2 * tokens + np.arange(K)) % EXPERTS, EXPERTS)  # Each in turn.
    loads = [
        on_one_device,
        drawn(0),
        drawn(2 * random.normal(size=EXPERTS)),
        np.tile([0, 1, 2], (TOKENS, 1)),  # All tokens for one node or two.
        np.where(tokens < 32, [15, 14, 13], EXPERTS),  # One sender alone.
        np.where(random.random((TOKENS, K)) < 0.3, EXPERTS, drawn(np.arange(EXPERTS))),
        np.full((TOKENS, K), EXPERTS),
    ]
    rounds = checked_rounds(eight_devices, how, EXPERTS, loads)
    assert rounds[0] == rounds[-1] == 1 and rounds[3] > 1


def as_on_gpus(settings, devices):
    with (
        as_on_an_accelerator(),
        mock.patch.object(kernels, "_exchange", return_value="ragged"),
        mock.patch.object(Experts, "_joins_gate_and_up", return_value=True),
    ):
        return loss_and_gradients(settings, devices)


def test_a_pipeline_of_grouped_experts(eight_devices):
    job = MODELS["moe"] | {"num_experts": 8, "n_routing_groups": 4, "topk_routing_group": 1}
    job |= {"base_num_decoder_layers": 2, "base_moe_mlp_dim": 8, "remat_policy": "minimal"}
    mesh = {"dcn_expert_parallelism": 2, "ici_expert_parallelism": 2, "ici_pipeline_parallelism": 2}
    assert_same(eight_devices(as_on_gpus, job | mesh, 8), loss_and_gradients(job | {"sparse_matmul": False}, 1))
