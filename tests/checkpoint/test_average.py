import shutil
from contextlib import closing

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from maxtext import average, export
from maxtext.checkpoint import manifest, mean
from maxtext.errors import InputError, RunError
from maxtext.storage import lease
from maxtext.tools import average as average_tool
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
    monkeypatch.setattr(mean, "block_lengths", lambda store, *_: [max(side // 3, 1) for side in store.shape])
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
    train(tmp_path / "other", init_weights_seed=1, checkpoint_period=1)
    damaged = shutil.copytree(run / "checkpoints/4", tmp_path / "4")
    for path in (damaged / "items").rglob("ocdbt.process_0/d/*"):
        path.write_bytes(b"")
    for words, message in [
        ([tmp_path / "out", run, tmp_path / "run"], "rope_max_timescale=500"),
        ([tmp_path / "out", run, tmp_path / "none"], "holds no checkpoint"),
        ([tmp_path / "out", run, "--last", "9"], "only 6"),
        ([tmp_path / "out", run, tmp_path / "other/run"], "began from different weights"),
        ([tmp_path / "out", run, damaged], "damaged"),
        ([run, tmp_path / "run"], "OUT comes first"),
    ]:
        with pytest.raises(InputError, match=message):
            average.main([None, *words])
        assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_a_checkpoint_counts_once_under_any_name(run, tmp_path):
    copy = shutil.copytree(run / "checkpoints/5", tmp_path / "copy")
    average.main([None, tmp_path / "mean", run / "checkpoints/1", copy, run, run / "checkpoints/5/items"])
    assert manifest.read(tmp_path / "mean/checkpoints/1").mean_of == [str(run / "checkpoints/1"), str(copy)]


def test_an_output_that_is_anothers_is_left_alone(run, tmp_path):
    with closing(lease.Lease(tmp_path / "busy")), pytest.raises(InputError, match=r"Another job .* another OUT"):
        average.main([None, tmp_path / "busy", run])
    (theirs := tmp_path / "out/checkpoints/5/model.pt").parent.mkdir(parents=True)
    theirs.write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        average.main([None, tmp_path / "out", run])
    assert theirs.read_text() == "mine"


def test_a_second_writer_that_no_lock_kept_out_is_noticed(run, tmp_path, monkeypatch):
    (tmp_path / "out/checkpoints").mkdir(parents=True)
    (tmp_path / "out/checkpoints/.written_in_place").touch()
    write = mean._mean

    def overwritten(sources, weight, folder):
        checksum = write(sources, weight, folder)
        write(sources[:1], weight, folder)
        return checksum

    monkeypatch.setattr(mean, "_mean", overwritten)
    with pytest.raises(RunError, match="Another job has written"):
        average.main([None, tmp_path / "out", run, "--last", "2"])
    assert manifest.find(tmp_path / "out") is None


@pytest.mark.parametrize(("module", "moment"), [(average_tool, "_distinct"), (mean, "_mean")])
def test_a_pruned_checkpoint_is_not_called_damaged(run, tmp_path, monkeypatch, module, moment):
    step, proceed = shutil.copytree(run / "checkpoints/5", tmp_path / "5"), getattr(module, moment)
    monkeypatch.setattr(module, moment, lambda *given: shutil.rmtree(step, ignore_errors=True) or proceed(*given))
    with pytest.raises(InputError, match="5 was pruned"):
        average.main([None, tmp_path / "out", step])


def test_a_trial_without_checkpoints_does_not_take_the_runs_name(run):
    before = (run / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="another run_name"):
        train(run.parent, enable_checkpointing=False)
    assert (run / "metrics.jsonl").read_bytes() == before
