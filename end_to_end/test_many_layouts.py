"""Compares more layouts with one device than the quick tests have time for."""

import pytest

from tests.parallel import test_layouts
from tests.parallel.test_layouts import PACKED, assert_same, loss_and_gradients, on_one_device  # noqa: F401
from tests.test_plugins import ALL


@pytest.mark.on_request("there are 16, of about 10 seconds each", except_for=["0"])
@pytest.mark.parametrize("seed", [0, 4, 5, *range(7, 20)])
def test_drawn_layouts(seed, on_one_device, eight_devices):  # noqa: F811
    test_layouts.test_drawn_layouts(seed, on_one_device, eight_devices)


PLUGGED = PACKED | ALL
SEVERAL_SHAPES = PACKED | {"attention_pattern": "KLG", "sliding_window_size": 5, "global_head_dim": 16}
SEVERAL_SHAPES |= {"base_num_decoder_layers": 9, "num_experts": 4, "first_num_dense_layers": 1, "kda_chunk_size": 8}


@pytest.mark.on_request("each takes about 15 seconds", except_for=["model2-expert fsdp pipeline-more2"])
@pytest.mark.parametrize(
    ("model", "axes", "more"),
    [
        (PLUGGED, "data fsdp fsdp_transpose", {}),
        (PLUGGED, "tensor_sequence context pipeline", {"use_collective_matmul": True}),
        (PLUGGED, "expert fsdp pipeline", {"num_pipeline_repeats": 2, "remat_policy": "minimal"}),
        (PLUGGED, "data tensor pipeline", {"num_pipeline_repeats": 2}),
        (SEVERAL_SHAPES, "expert fsdp pipeline", {"remat_policy": "full"}),
        (SEVERAL_SHAPES, "fsdp tensor context", {"remat_policy": "minimal_with_context"}),
    ],
)
def test_plug_ins_and_layers_of_several_shapes(model, axes, more, eight_devices):
    mesh = {f"ici_{axis}_parallelism": 2 for axis in axes.split()}
    assert_same(eight_devices(loss_and_gradients, model | mesh | more, 8), loss_and_gradients(model, 1))
