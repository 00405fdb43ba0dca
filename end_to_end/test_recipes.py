"""Every recipe in configs/runs/ that names a cluster compiles for it and fits. Needs the tpu and cuda extras."""

import json

import pytest

from maxtext.configs.files import CONFIGS
from tests.utils.test_helpers import command

RECIPES = sorted(path.name for path in (CONFIGS / "runs").glob("*.yml") if "compile_topology" in path.read_text())


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_fits(recipe, tmp_path):
    result = command("maxtext.train_compile", CONFIGS / "runs" / recipe, f"report_file={tmp_path}/report.json")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["fits"]
    assert ("cudnn" in report["kernels"]) == any("stand-in" in note for note in report["notes"])
