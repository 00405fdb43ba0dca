"""Runs the scripts that users and contributors run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def output_of(*words, **options):
    """Runs a command that must succeed, and returns its standard output."""
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.usefixtures("user_home")
def test_an_installed_wheel_trains_a_preset_and_the_examples():
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output = output_of(ROOT / "end_to_end/install.sh", "wheel", sys.executable, env=variables)
    assert output.endswith("installed and trained\n")


@pytest.mark.optimized
@pytest.mark.usefixtures("user_home")
def test_the_quickstart_trains_and_prints_a_sample(tmp_path):
    assert "A sample:" in output_of(ROOT / "scripts/quickstart.sh", "steps=20", cwd=tmp_path)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "parts",
    [
        "imports",
        pytest.param(
            "imports check-dense check-experts tests replay speed qwen",  # The part "torch" needs PyTorch beside JAX.
            marks=pytest.mark.on_request("takes up to ten minutes"),
        ),
    ],
)
def test_the_script_for_offline_gpus_can_be_rehearsed(parts, tmp_path):
    script = ROOT / "end_to_end/offline_gpu.py"
    output_of(sys.executable, script, tmp_path / "report.md", "--rehearse", "--only", *parts.split())
    assert "| imports | passed |" in (tmp_path / "report.md").read_text()


@pytest.mark.exclusive  # Its hosts give up on a peer after 4 seconds.
@pytest.mark.parametrize(("store", "faults"), [("disk", 4), ("gs", 6)])
def test_a_run_that_meets_faults_ends_as_an_uninterrupted_one(store, faults):
    campaign = "-m", "end_to_end.fault_campaign", f"--store={store}", f"--faults={faults}"
    assert output_of(sys.executable, *campaign, cwd=ROOT).endswith("identical\n")
