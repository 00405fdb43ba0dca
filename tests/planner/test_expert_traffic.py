"""The exchange between experts, against arithmetic."""

import pytest

from maxtext.configs.files import CONFIGS
from maxtext.configs.pyconfig import initialize
from maxtext.planner.shape import shape_of
from maxtext.planner.trainer import plan
from maxtext.specs.hardware import topology
from maxtext.specs.model import model_spec

RECIPE = str(CONFIGS / "runs/deepseek3-671b-h100-1024.yml")
STREAM_GB = 59 * 8192 * 7168 * 2 / 1e9  # A device's tokens, in 58 layers with experts and one for prediction.


def planned(nodes=None, *settings):
    mesh = [f"dcn_expert_parallelism={nodes}", f"dcn_fsdp_parallelism={128 // nodes}"] if nodes else []
    config = initialize([None, RECIPE, *mesh, *settings])
    return plan(config, shape_of(model_spec(config)), topology(config.compile_topology), 128)


@pytest.mark.parametrize(
    ("nodes", "settings", "exchanges", "within", "across"),
    [
        (1, "remat_policy=none", 4, 7, 0),  # Of a token's 8 copies, 7 leave its device.
        (2, "remat_policy=full", 5, 7, 1),
        (8, "remat_policy=full", 5, 7, 7 * 1.25 * 4 / 8),  # A token keeps to 4 of the 8 nodes.
        (8, "remat_policy=full use_ragged_all_to_all=false", 5, 7 * 1.25, 7 * 1.25 * 4 / 8),
    ],
)
def test_a_token_is_priced_once_for_each_node(nodes, settings, exchanges, within, across):
    found = planned(nodes, *settings.split())
    traffic, chip = found.analysis.communication.ep, found.job.chip
    assert traffic.total_volume_per_step_gb == pytest.approx(exchanges * STREAM_GB * (within + across))
    seconds = exchanges * STREAM_GB * (within / chip.link_gb_per_s + across / chip.scale_out_gb_per_s) / 0.8
    assert traffic.seconds == pytest.approx(seconds, 0.01)
    assert traffic.uses_inter_node == bool(across)


def test_the_deepseek_recipe_has_the_fastest_mesh_for_its_batch():
    speeds = [planned(nodes).analysis.throughput.tokens_per_second for nodes in (None, 1, 2, 4, 8, 16)]
    assert speeds[0] == max(speeds)
