"""Against an S3 server on this machine."""

import json
import os
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from moto.server import ThreadedMotoServer

from maxtext import export
from maxtext.checkpoint.steps import MARK
from maxtext.data.loader import Loader
from maxtext.data.readers import files as reading
from maxtext.errors import InputError, RunError, Unavailable
from maxtext.metrics import mirror
from maxtext.metrics.json_lines import json_lines
from maxtext.storage import access, globs, lease
from maxtext.storage.paths import user_path
from maxtext.trainers.pre_train.train import main
from tests.data.test_formats import FILES, ids, rows, texts
from tests.utils.storage_faults import failing
from tests.utils.test_helpers import maths, run_arguments, text_settings, tiny_config, train


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        user_path("s3://tests").fs.mkdir("tests")
        yield user_path("s3://tests")
    server.stop()


def upload(folder, target):
    for file in filter(os.path.isfile, folder.iterdir()):
        (target / file.name).write_bytes(file.read_bytes())


def test_every_format_is_read_from_a_bucket(bucket, tmp_path):
    files = FILES | {"plain.jsonl": FILES["a.jsonl.zst"]}
    for name, (_, write) in files.items():
        write(tmp_path / name, ids(texts(0)))
    np.save(tmp_path / "a.npy", np.arange(200))
    upload(tmp_path, bucket / "data")
    for name, (kind, _) in files.items():
        there, here = (
            rows(grain_file_type=kind, grain_train_files=f"{folder}/{name}*", tokenize_train_data=False)
            for folder in (bucket / "data", tmp_path)
        )
        assert there == here
    config = tiny_config(dataset_type="olmo_grain", olmo_train_files="s3://tests/data/*.npy")
    ((batch, _),) = Loader(config, "train", 6).batches({})
    assert sorted(batch.inputs.flat) == list(range(192))
    with pytest.raises(InputError, match="no file matches s3://tests/other"):
        rows(grain_train_files="s3://tests/other/*")


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_falls_back_and_exports(bucket, tmp_path):
    settings = text_settings(tmp_path) | {"learning_rate_schedule_steps": 6, "checkpoint_period": 2}
    whole = train(tmp_path, **settings)
    settings |= {"base_output_directory": bucket / "out", "metrics_file": bucket / "out/metrics.jsonl"}
    settings |= {"enable_tensorboard": True, "max_num_checkpoints_to_keep": 3}
    steps = bucket / "out/run/checkpoints"
    main([None, *run_arguments(tmp_path, **settings, steps=4)])
    (steps / "3/commit_success.txt").unlink()  # As if the job had died just before.
    (steps / "draft-3.txt").write_bytes(MARK)
    (steps / "2/items/manifest.ocdbt").write_bytes(b"cut")
    main([None, *run_arguments(tmp_path, **settings)])
    assert maths(map(json.loads, settings["metrics_file"].read_text().splitlines())) == maths(whole)
    assert sorted(path.name for path in steps.iterdir() if path.is_dir()) == ["2", "4", "5"]
    assert len(list((bucket / "out/run/tensorboard").iterdir())) == 2
    for name, run in (("there", bucket / "out/run"), ("here", tmp_path / "run")):
        export.main([None, str(run), tmp_path / name])
    there, here = (file.read_bytes() for file in tmp_path.glob("*here/*.safetensors"))
    assert there == here


def test_a_lease_keeps_a_second_job_out_until_it_expires(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with closing(lease.Lease(bucket / "leased")) as first:
        with pytest.raises(InputError, match="Another job"):
            lease.Lease(bucket / "leased")
        first.closed.set()  # It stands still.
        time.sleep(0.2)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
        with closing(lease.Lease(bucket / "leased")), pytest.raises(RunError, match="taken over"):
            first.check()


def test_a_metrics_file_in_a_bucket_is_replaced_only_by_its_own_run(bucket):
    (file := bucket / "kept/m").write_text(earlier := '{"step": 0, "run_name": "first", "a": 1}\n')
    with pytest.raises(InputError, match="s3://tests/kept/m holds the records of the run first"):
        mirror.Mirror(tiny_config(run_name="other", metrics_file=file), True)
    again = mirror.Mirror(tiny_config(run_name="first", metrics_file=file), True)
    with closing(again), json_lines(again.config, 0) as write:
        write(0, {"a": 2})
    new, kept = (path.read_text() for path in access.children(file.parent))
    assert maths([json.loads(new)]) == [{"step": 0, "run_name": "first", "a": 2}] and kept == earlier


def test_an_upload_that_fails_or_stalls_holds_nothing_up(bucket, monkeypatch, capsys):
    file, answered = bucket / "flaky/m", threading.Event()
    uploads = mirror.Mirror(tiny_config(run_name="run", metrics_file=file), True)

    def reset(*arguments):
        answered.wait()
        raise ConnectionResetError

    with json_lines(uploads.config, 0) as write:
        write(0, {"a": 1})
    with monkeypatch.context() as patch:
        patch.setattr(user_path(str(file)).fs, "pipe_file", reset)
        patch.setattr(mirror, "WAIT_SECONDS", 0)
        patch.setattr(access, "retry_seconds", 0)
        uploads.upload()
        answered.set()
        uploads.close()
    assert f"stays in {uploads.folder}" in capsys.readouterr().err and not access.exists(file)
    uploads.close()
    assert json.loads(file.read_text())["a"] == 1


def test_a_glob_in_a_bucket_matches_as_fsspecs_does_and_misses_no_folder(bucket, monkeypatch):
    for name in ("a/1.x", "a/.2.x", "a/b/3 #.x", "a.x", "c/1.x", "c/4.y"):
        bucket.fs.pipe_file(f"tests/tree/{name}", b"1")
    for pattern in ("*/*.x", "**/*.x", "[ab]*/1.x", "none/*"):
        theirs = bucket.fs.glob(f"tests/tree/{pattern}", detail=True)
        wanted = sorted(name for name, info in theirs.items() if info["type"] == "file")
        assert [path.path for path in globs.matches(f"s3://tests/tree/{pattern}")] == wanted
    monkeypatch.setattr(access, "retry_seconds", 0)
    system = user_path("s3://tests").fs  # Each retry limit has its own client.
    monkeypatch.setattr(system, "ls", failing(system.ls, lambda folder: folder.endswith("/c/")))
    with pytest.raises(Unavailable, match="tree/c"):
        globs.matches("s3://tests/tree/*/*.x")


def test_an_object_that_is_replaced_in_mid_run_is_noticed(bucket, monkeypatch):
    (path := bucket / "watched").write_bytes(b"1234")
    monkeypatch.setattr(reading, "WATCH_SECONDS", 0)
    (watch := reading.Unchanged(path)).check()
    path.write_bytes(b"1235")
    with pytest.raises(InputError, match="has changed since"):
        watch.check()
