import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from maxtext import average, export
from maxtext.checkpoint import mean
from maxtext.errors import InputError
from tests.utils.test_helpers import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average")
    train(folder, checkpoint_period=1)
    return folder / "run"


def tensors(source, out):
    export.main([None, source, out])
    return load_file(*out.glob("*.safetensors"))


def test_the_mean_exports_loads_and_does_not_resume(run, tmp_path, monkeypatch):
    monkeypatch.setattr(mean, "block_sides", lambda store, *_: [max(side // 3, 1) for side in store.shape])
    average.main([None, tmp_path / "mean", run / "checkpoints/4", "--last", "3"])
    parts = [tensors(run / f"checkpoints/{step}", tmp_path / str(step)) for step in (2, 3, 4)]
    for name, found in tensors(tmp_path / "mean", tmp_path / "hf").items():
        np.testing.assert_allclose(found, np.mean([part[name] for part in parts], 0), atol=1e-6)
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "mean/checkpoints/4/items")["params.head"].shape == (264, 32)
    loaded = train(tmp_path / "next", load_parameters_path=tmp_path / "mean")
    assert loaded[0]["learning/loss"] < 5
    with pytest.raises(InputError, match="is an average"):
        train(tmp_path / "again", load_full_state_path=tmp_path / "mean")


def test_bad_sources_leave_nothing(run, tmp_path):
    train(tmp_path, rope_max_timescale=500, steps=1)
    damaged = shutil.copytree(run / "checkpoints/5", tmp_path / "5")
    for path in (damaged / "items").rglob("ocdbt.process_0/d/*"):
        path.write_bytes(b"")
    for words, message in [
        ([tmp_path / "out", run, tmp_path / "run"], "rope_max_timescale=500"),
        ([tmp_path / "out", run, tmp_path / "none"], "holds no checkpoint"),
        ([tmp_path / "out", run, "--last", "9"], "only 6"),
        ([tmp_path / "out", run, damaged], "damaged"),
        ([run, tmp_path / "run"], "OUT comes first"),
    ]:
        with pytest.raises(InputError, match=message):
            average.main([None, *words])
        assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
