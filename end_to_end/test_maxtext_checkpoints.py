"""Checks that a run which the real MaxText began resumes here with MaxText's losses.

MAXTEXT_PYTHON is the Python of an environment with maxtext[tpu]==0.2.7. MAXTEXT_RUNS can name a folder in which to
keep its runs from one time to the next.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from end_to_end.maxtext_checkpoints import CASES, make
from tests.utils.maxtext_cases import losses, read_case

pytestmark = pytest.mark.needs_variable("MAXTEXT_PYTHON")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = Path(os.environ.get("MAXTEXT_RUNS") or tmp_path_factory.mktemp("maxtext")).absolute()
    make(os.environ["MAXTEXT_PYTHON"], folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_run_goes_on_with_maxtexts_losses(name, runs, tmp_path):
    got = losses(runs / name, tmp_path, load_full_state_path=runs / name, save_checkpoint_on_completion=False)
    wanted = read_case(runs / name)["losses"]
    print(f"{name}: largest gap {np.abs(np.subtract(got, wanted)).max():.1e}")
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)


def test_a_notice_says_where_maxtext_has_yarn(runs, tmp_path, capsys):
    run = runs / "olmo3-scanned"
    (loss,) = losses(run, tmp_path, load_parameters_path=run, local_rope_scaling=False, steps=1)
    assert "set local_rope_scaling=true" in capsys.readouterr().err
    assert abs(loss - read_case(run)["losses"][0]) > 1e-4
