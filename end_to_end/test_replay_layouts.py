"""Every replay case in every layout. The quick tests take a sample of these."""

import pytest

from tests.conftest import four_devices  # noqa: F401
from tests.trainers.test_replay import assert_replays
from tests.utils import replay
from tests.utils.test_helpers import GOLDENS, train

CASES = sorted(path.parent.name for path in GOLDENS.glob("replay/*/run.json"))
LAYOUTS = {
    "whole": (1, {}),
    "accumulated": (1, {"per_device_batch_size": 2, "gradient_accumulation_steps": 4}),
    "fsdp": (4, {"per_device_batch_size": 2}),
    "data and fsdp": (4, {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "ici_data_parallelism": 2}),
}


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_replay(case, layout, scan, tmp_path, four_devices):  # noqa: F811
    devices, settings = LAYOUTS[layout]
    words = [*replay.settings(GOLDENS / "replay" / case), f"scan_layers={scan}"]
    rows = train(tmp_path, *words, **settings) if devices == 1 else four_devices(train, tmp_path, *words, **settings)
    assert_replays(case, rows)
