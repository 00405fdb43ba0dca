"""Every recipe in configs/runs/ that names a cluster compiles for it and fits. Needs the tpu and cuda extras."""

import json

import pytest
import yaml

from maxtext.configs.files import CONFIGS
from tests.utils.test_helpers import command


def recipes():
    """Yields each recipe that names a cluster, with the marker of the compiler that it needs."""
    for path in sorted((CONFIGS / "runs").glob("*.yml")):
        cluster = yaml.safe_load(path.read_text()).get("compile_topology")
        if cluster:
            is_tpu = cluster.startswith(("v", "tpu"))
            yield pytest.param(path.name, marks=pytest.mark.needs_libtpu if is_tpu else pytest.mark.needs_cuda)


@pytest.mark.optimized
@pytest.mark.on_request("each takes minutes to compile", except_for=["llama3.1-8b-h100-8.yml"])
@pytest.mark.parametrize("recipe", list(recipes()))
def test_recipe_fits(recipe, tmp_path):
    result = command("maxtext.train_compile", CONFIGS / "runs" / recipe, f"report_file={tmp_path}/report.json")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["fits"]
    assert ("cudnn" in report["kernels"]) == any("stand-in" in note for note in report["notes"])
