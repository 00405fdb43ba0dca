"""A pipeline whose stages have different kinds of layer at the same place changes no result."""

import pytest

from tests.parallel.test_layouts import MODELS, assert_same, loss_and_gradients

STAGES = {"ici_pipeline_parallelism": 2, "ici_expert_parallelism": 2, "ici_data_parallelism": 2, "remat_policy": "full"}


@pytest.mark.cpu_only
def test_layers_of_one_part_and_of_two(eight_devices):
    layers = {"attention_pattern": "-GLG", "feed_forward_pattern": "E-DE", "sliding_window_size": 5}
    settings = MODELS["moe"] | layers | {"attention": "dot_product", "router_z_loss_weight": 0.1}
    assert_same(eight_devices(loss_and_gradients, settings | STAGES, 8), loss_and_gradients(settings, 1))
