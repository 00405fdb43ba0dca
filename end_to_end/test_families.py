"""Checks that each model family trains as it does in transformers, and exports the tensors that it loaded."""

import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.specs.model import model_spec
from tests.utils.families import FAMILIES, FOLDER, check_prefixes, check_replay

MESHES = {
    "fsdp": {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2},
    "pipeline": {"ici_fsdp_parallelism": 1, "ici_pipeline_parallelism": 2, "ici_tensor_sequence_parallelism": 2}
    | {"ici_context_parallelism": 2, "context_parallel_strategy": "all_gather"},
    "expert": {"ici_fsdp_parallelism": 1, "ici_expert_parallelism": 2, "ici_tensor_parallelism": 4},
}
CONFIGS = {family: initialize([None, f"model_name={FOLDER / family / 'hf'}"]) for family in FAMILIES}
ROUTED = [family for family, config in CONFIGS.items() if config.num_experts > 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_on_one_device(family, tmp_path):
    check_replay(FOLDER / family, tmp_path, scan_layers=FAMILIES.index(family) % 2 == 0)
    check_prefixes(family)


@pytest.mark.on_request("each takes about 45 seconds", except_for=["gpt_oss-expert", "qwen3_next-fsdp"])
@pytest.mark.parametrize(
    ("family", "mesh"),
    [(family, mesh) for family in FAMILIES for mesh in MESHES if mesh != "expert" or family in ROUTED],
)
def test_on_a_mesh(family, mesh, tmp_path, four_devices, eight_devices):
    more = {"per_device_batch_size": 0.25, "scan_layers": True, "remat_policy": "minimal_with_context"}
    if mesh == "pipeline" and model_spec(CONFIGS[family]).repeating_layers % 2:
        more["pipeline_parallel_layers"] = 2
    devices = eight_devices
    if family == "olmo_hybrid":  # Its two heads cannot be split four ways.
        more |= {"ici_context_parallelism" if mesh == "pipeline" else "ici_tensor_parallelism": 1}
        more["per_device_batch_size"], devices = 0.5, four_devices
    devices(check_replay, FOLDER / family, tmp_path, **MESHES[mesh] | more)
    devices(check_prefixes, family, **MESHES[mesh] | more)
