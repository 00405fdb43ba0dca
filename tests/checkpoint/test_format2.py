"""tests/goldens/format2 was written once, by a6e3449, and must never be written again.

Each run there took six steps, and has only its checkpoint of step 2.
"""

import shutil

import numpy as np
import pytest

from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays
from maxtext.trainers.pre_train.train import main
from tests.utils.test_helpers import GOLDENS, maths, records

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("run", ["dense", "routed"])
def test_a_run_of_format_2_goes_on_as_it_began(run, tmp_path, monkeypatch, capsys):
    shutil.copytree(GOLDENS / "format2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    unbroken = maths(records(run))
    main([None, f"{run}.yml"])
    assert "completed step: 2," not in (output := capsys.readouterr().err) and "completed step: 3," in output
    for found, wanted in zip(maths(records(run)), unbroken, strict=True):
        for name, value in wanted.items():
            assert found[name] == (pytest.approx(value, rel=1e-4, abs=1e-7) if isinstance(value, float) else value)

    # Its next checkpoint carries the same behaviour on.
    later = manifest.read(tmp_path / run / "checkpoints/5")
    assert later.config.weight_patterns_version == 1 and later.config.balancing_recipe == "none"
    if run == "dense":
        arrays = Arrays(later.path)
        assert np.all(arrays.read(arrays.open("opt_state.ema_discount_history.product"))[0] == 0)
