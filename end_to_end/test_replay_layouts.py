"""Replays every recorded PyTorch run in every layout. The quick tests take a sample of these."""

import json

import pytest

from tests.trainers.test_replay import assert_replays
from tests.utils import replay
from tests.utils.test_helpers import GOLDENS, train

CASES = sorted(path.parent.name for path in GOLDENS.glob("replay/*/run.json"))
ON_FOUR = {"gradient_accumulation_steps": 1}
DENSE = {
    "accumulated": (1, {"gradient_accumulation_steps": 4}),
    "data and fsdp": (4, {"gradient_accumulation_steps": 2, "ici_data_parallelism": 2}),
}
ROUTED = {f"expert {ways}": (4, ON_FOUR | {"ici_expert_parallelism": ways}) for ways in (2, 4)}
AXES = ("tensor", "tensor_sequence", "context", "pipeline", "fsdp_transpose")
SPLIT = {axis: (4, ON_FOUR | {f"ici_{axis}_parallelism": 2}) for axis in AXES}
SPLIT["ring"] = 4, ON_FOUR | {"ici_tensor_sequence_parallelism": 2, "use_collective_matmul": True}
LAYOUTS = {"as it was": (1, {}), "fsdp": (4, ON_FOUR), **DENSE, **ROUTED, **SPLIT}


def layouts(case):
    routed = json.loads((GOLDENS / "replay" / case / "run.json").read_text())["router"]
    if "diloco" in case:
        return [(case, layout) for layout in ("fsdp", "tensor", "pipeline")]
    unfit = [*(DENSE if routed else ROUTED), *(() if case in ("llama3", "qwen3_moe") else SPLIT)]
    return [(case, layout) for layout in LAYOUTS if layout not in unfit]


# The replay with KDA is slow, and sensitive to rounding (docs/olmo_replay.md), so it is compiled as users do.
@pytest.mark.optimized
@pytest.mark.on_request(
    "there are over 150", except_for=["olmoe3_hybrid_ranks-as it was-scanned", "llama3-pipeline-scanned"]
)
@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize(("case", "layout"), [pair for case in CASES for pair in layouts(case)])
def test_replay(case, layout, scan, tmp_path, four_devices):
    devices, settings = LAYOUTS[layout]
    if settings:
        batch = json.loads((GOLDENS / "replay" / case / "run.json").read_text())["global_batch_size"]
        settings = settings | {"per_device_batch_size": batch // devices // settings["gradient_accumulation_steps"]}
    words = [*replay.settings(GOLDENS / "replay" / case), f"scan_layers={scan}"]
    rows = train(tmp_path, *words, **settings) if devices == 1 else four_devices(train, tmp_path, *words, **settings)
    assert_replays(case, rows)
