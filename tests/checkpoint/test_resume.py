import errno
import itertools
import json
import os
import re
import shutil
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

from maxtext import export
from maxtext.checkpoint.arrays import Arrays
from maxtext.errors import Damaged, InputError, RunError, Unavailable
from maxtext.storage import lease
from maxtext.trainers.pre_train.start import load_params
from tests.utils import storage_faults as faults
from tests.utils.test_helpers import (
    GOLDENS,
    column,
    maths,
    program,
    records,
    saved_steps,
    text_settings,
    tiny_config,
    train,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Trains an unbroken run of six steps, with a checkpoint after steps 0, 2, 4 and 5."""
    folder = tmp_path_factory.mktemp("finished")
    settings = text_settings(folder) | {"checkpoint_period": 2}
    train(folder, **settings)
    return folder, settings


@pytest.fixture
def interrupted(finished, tmp_path):
    """Returns the settings of a copy, in tmp_path, whose newest checkpoint is that of step 2."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    for step in (4, 5):
        shutil.rmtree(tmp_path / f"run/checkpoints/{step}")
    return finished[1]


def test_three_steps_and_three_more_are_six_bit_for_bit(finished, interrupted, tmp_path):
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "learning/lo')
    assert maths(train(tmp_path, **interrupted)) == maths(records(finished[0]))
    assert saved_steps(tmp_path) == saved_steps(finished[0]) == [0, 2, 4, 5]
    built = program(tiny_config())
    ours, unbroken = (load_params(built, str(folder / "run")) for folder in (tmp_path, finished[0]))
    jax.tree.map(np.testing.assert_array_equal, ours, unbroken)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_run_moves_between_meshes_and_layer_layouts(finished, interrupted, tmp_path, four_devices):
    mesh = {"ici_data_parallelism": 2, "ici_pipeline_parallelism": 2, "per_device_batch_size": 1, "scan_layers": True}
    mesh |= {"shard_optimizer_over_data": True, "optimizer_memory_host_offload": True}
    four_devices(train, tmp_path, **interrupted | mesh, steps=5, learning_rate_schedule_steps=6)
    for name in ("learning/loss", "learning/param_norm"):
        wanted = column(records(finished[0]), name)
        np.testing.assert_allclose(column(train(tmp_path, **interrupted), name), wanted, rtol=1e-5)


def test_a_finished_run_does_nothing(interrupted, tmp_path, capsys):
    with pytest.raises(InputError, match=r"steps=2 leaves nothing to train: .* has done 3 steps"):
        train(tmp_path, **interrupted, steps=2)
    train(tmp_path, **interrupted, steps=3)
    assert "done 3 steps already" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [0, 2]


def test_a_new_run_takes_the_weights_or_the_whole_state(finished, tmp_path):
    folder, settings = finished
    items = folder / "run/checkpoints/2/items"
    rows = train(tmp_path / "full", **settings, load_full_state_path=items, max_num_checkpoints_to_keep=1)
    assert maths(rows) == maths(records(folder))[3:]
    assert saved_steps(tmp_path / "full") == [5]
    (row,) = train(tmp_path / "weights", **settings, load_parameters_path=items, steps=1, learning_rate=0)
    assert (row["step"], row["learning/param_norm"]) == (0, pytest.approx(records(folder)[2]["learning/param_norm"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_mlp_dim": 128}, r"base_mlp_dim=48 \(here 128\)"),
        ({"base_num_decoder_layers": 1}, "base_num_decoder_layers=2"),
        ({"rope_max_timescale": 500}, "rope_max_timescale"),
        ({"fold_query_scale": False}, "fold_query_scale"),
        ({"data_shuffle_seed": 1}, r"data_shuffle_seed \(was 0\)"),
        ({"add_bos": False}, "the tokenizer"),
        ({"per_device_batch_size": 2}, "global batch"),
        ({"dataset_type": "synthetic"}, "dataset_type"),
    ],
)
def test_a_resume_with_another_model_or_stream_is_refused(change, message, interrupted, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **interrupted | change)
    assert len(records(tmp_path)) == 6


def test_a_resume_on_other_text_is_refused(interrupted, tmp_path):
    with pytest.raises(InputError, match=r"other data.*grain_train_files.*load_parameters_path"):
        train(tmp_path, **interrupted | text_settings(tmp_path, seed=1))


def test_a_missing_array_is_named(interrupted, tmp_path):
    items = tmp_path / "run/checkpoints/2/items"
    arrays = ocp.PyTreeCheckpointer().restore(items)
    del arrays["params.final_norm.scale"]
    ocp.PyTreeCheckpointer().save(items, arrays, force=True)
    with pytest.raises(InputError, match=r"nothing for the array params\.final_norm\.scale"):
        train(tmp_path, **interrupted)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, interrupted, tmp_path, capsys):
    faults.flip_a_bit(faults.largest_file(tmp_path / "run/checkpoints/2"))
    assert maths(train(tmp_path, **interrupted)) == maths(records(finished[0]))
    assert re.search(r"warning: .*/2 is damaged: [\w. ,]*\. Using step 0", capsys.readouterr().err)
    assert saved_steps(tmp_path) == [0, 2, 4, 5]
    assert len(list(tmp_path.glob("run/damaged/2-*/items"))) == 1


def test_damaged_weights_are_neither_loaded_nor_exported(interrupted, tmp_path):
    step = tmp_path / "run/checkpoints/2"
    norm = Arrays(step).open("params.final_norm.scale").spec()
    ts.open(norm, write=True).result()[3] = 2.0  # Every file is still well formed.
    with pytest.raises(Damaged, match=r"params\.final_norm\.scale does not match its checksum"):
        load_params(program(tiny_config()), str(step))
    with pytest.raises(Damaged, match=r"params\.final_norm\.scale does not match its checksum"):
        export.main([None, step, tmp_path / "exported"])
    assert not (tmp_path / "exported").exists()


def test_a_run_with_only_damaged_or_newer_checkpoints_is_refused(interrupted, tmp_path):
    for folder in tmp_path.glob("run/checkpoints/*/items/ocdbt.process_0"):
        shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"damaged.*No earlier step"):
        train(tmp_path, **interrupted)
    (tmp_path / "run/checkpoints/2/manifest/metadata").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train(tmp_path, **interrupted)
    assert saved_steps(tmp_path) == [0, 2]


@pytest.mark.parametrize(
    "place", ["checkpoints", "2/commit_success.txt", "2/manifest/metadata", "2/items/_METADATA", ".lease"]
)
def test_a_store_that_gives_no_answer_condemns_no_checkpoint(place, interrupted, tmp_path, monkeypatch):
    before = sorted(tmp_path.glob("run/checkpoints/**/*"))
    with monkeypatch.context() as patch:
        for owner, name in ((os, "stat"), (os, "listdir"), (Path, "read_bytes")):
            patch.setattr(owner, name, faults.failing(getattr(owner, name), lambda path: str(path).endswith(place)))
        with pytest.raises(Unavailable, match="Input/output error"):
            train(tmp_path, **interrupted, storage_retry_seconds=0)
    assert sorted(tmp_path.glob("run/checkpoints/**/*")) == before
    assert len(records(tmp_path)) == 6


def test_a_run_does_not_start_below_a_step_that_a_listing_left_out(interrupted, tmp_path, monkeypatch):
    monkeypatch.setattr("maxtext.checkpoint.manifest.committed_steps", lambda folder: [])
    with pytest.raises(Unavailable, match="has step 2"):
        train(tmp_path, **interrupted, max_num_checkpoints_to_keep=1)
    assert (saved_steps(tmp_path), len(records(tmp_path))) == ([0, 2], 6)


def test_two_jobs_cannot_write_one_run(interrupted, tmp_path):
    with closing(lease.Lease(tmp_path / "run")), pytest.raises(InputError, match=r"Another job on .* is writing"):
        train(tmp_path, **interrupted)
    assert len(records(tmp_path)) == 6


def test_format_1_stays_readable(tmp_path):
    """tests/goldens/format1 was written once, and must never be written again."""
    shutil.copytree(GOLDENS / "format1", tmp_path, dirs_exist_ok=True)
    unbroken = column(records(tmp_path), "learning/loss")
    data = {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_train_files": tmp_path / "text0.jsonl"}
    resumed = train(tmp_path, **data, tokenizer_type="bytes", base_emb_dim=8, base_mlp_dim=8, head_dim=2)
    np.testing.assert_allclose(column(resumed, "learning/loss"), unbroken, rtol=1e-5)
    assert saved_steps(tmp_path) == [2, 5]


@pytest.mark.parametrize("step", [4, 5])
def test_a_full_disk_fails_the_run(step, interrupted, tmp_path, monkeypatch):
    faults.fail_saves(monkeypatch, errno.ENOSPC, lambda saved: saved == step)
    with pytest.raises(RunError, match="No space left") as raised:
        train(tmp_path, **interrupted)
    assert raised.value.exit_code == 1
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["0", "2", "4"][: step - 2]


def test_a_save_that_fails_in_the_background_is_made_up_for(finished, interrupted, tmp_path, monkeypatch, capsys):
    attempts = itertools.count()
    faults.fail_saves(monkeypatch, errno.EIO, lambda step: next(attempts) == 0)
    rows = train(tmp_path, **interrupted | {"checkpoint_period": 3}, save_checkpoint_on_completion=False)
    assert maths(rows) == maths(records(finished[0]))
    stand_in = re.search(r"warning: Saving step 3 .* failed.* Saving step (\d) now", capsys.readouterr().err)[1]
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["0", "2", stand_in]
