"""Runs in gs:// and s3:// buckets, with the real clients, against emulators whose requests fail.

    python -m end_to_end.test_buckets [--every-fault] [pytest's options]

That starts pytest where loopback is the only network. Each kind of request meets every short fault, and one lasting
fault in one of the stores. With --every-fault it meets them all in both, which takes half an hour.
"""

import itertools
import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from maxtext import average, control, launch
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError, Unavailable
from maxtext.metrics import weights_and_biases
from maxtext.metrics.mirror import Mirror
from maxtext.monitoring import heartbeat
from maxtext.storage import access, bucket_clients, lease
from maxtext.storage.paths import user_path
from maxtext.trainers.pre_train.train import main
from tests.utils import emulators, formats, offline, sources
from tests.utils.bucket_requests import RUNNING, STARTING
from tests.utils.damage import DAMAGES, committed_steps, damage, flipped_bit, stored_arrays
from tests.utils.proxy import KINDS, Fault, FirstOfEach
from tests.utils.test_helpers import command, run_arguments, text_settings, train, wherever

if __name__ == "__main__":
    os.environ["EVERY_FAULT"] = "yes" if "--every-fault" in sys.argv else ""
    code = offline.run("pytest", __file__, *(word for word in sys.argv[1:] if word != "--every-fault"))
    if code is None:
        print(f"warning: the bucket tests are skipped, as {offline.NO_NAMESPACES}.", file=sys.stderr)
    sys.exit(code)

pytestmark = pytest.mark.needs_loopback
EVERY_FAULT = bool(os.environ.get("EVERY_FAULT"))
SCHEMES, BRIEFLY = ("gs", "s3"), 0.2
NUMBERS = itertools.count()


def cases(names, kinds=KINDS):
    """Pairs each name with a store and a fault in rotation. The slow stalls are left to --every-fault."""
    if EVERY_FAULT:
        return list(itertools.product(names, SCHEMES, kinds))
    quick = [kind for kind in kinds if kind != "stall"]
    return list(zip(names, itertools.cycle(SCHEMES), itertools.cycle(quick)))


class Run:
    """A run in a bucket that has saved steps 0 and 2, and is to go on to step 4, keeping two checkpoints."""

    def __init__(self, store, folder, settings):
        self.store, self.folder, self.prefix = store, folder, f"case{next(NUMBERS)}/"
        base = f"{store.url}/{self.prefix}"
        self.settings = settings | {"base_output_directory": base, "metrics_file": f"{base}metrics.jsonl"}
        self.settings |= {"grain_train_files": f"{store.url}/data/*.jsonl", "storage_retry_seconds": 30}

    def words(self, **settings):
        return run_arguments(self.folder, **self.settings | settings)

    def train(self, **settings):
        main([None, *self.words(**settings)])

    def failing(self, fault):
        return self.store.proxy.failing(fault)

    def result(self):
        records = map(json.loads, self.store.get(f"{self.prefix}metrics.jsonl").splitlines())
        return wherever(records), stored_arrays(f"{self.store.url}/{self.prefix}", 4)

    def steps(self):
        return committed_steps(self.store, f"{self.prefix}run")

    def files(self, folder=""):
        found = self.store.contents(self.prefix + folder)
        return {name: data for name, data in found.items() if not re.search(r"\.lease$|\.control/", name)}


@pytest.fixture(scope="module", autouse=True)
def short_waits(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        patch.setattr(access, "FIRST_PAUSE", 0.02)
        patch.setattr(access, "LONGEST_PAUSE", 0.02)
        patch.setattr(bucket_clients, "TRIES", 9)
        patch.setattr(bucket_clients, "MAX_STALL_SECONDS", 1)
        patch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.02)
        patch.setattr(lease, "EXPIRY_SECONDS", 0)
        yield


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    saving = {"checkpoint_period": 2, "max_num_checkpoints_to_keep": 2, "learning_rate_schedule_steps": 5}
    return text_settings(tmp_path_factory.mktemp("text"), 30) | saving | {"steps": 5, "base_num_decoder_layers": 1}


@pytest.fixture(scope="module")
def uninterrupted(settings, tmp_path_factory):
    """Returns the records and the last state of the same run on a disk, without faults."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    return wherever(train(folder, **settings)), stored_arrays(folder, 4)


@pytest.fixture(scope="module")
def begun(settings, tmp_path_factory):
    """Returns each emulated store, with the files of a run of three steps in it."""
    found = {}
    for scheme in SCHEMES:
        store = emulators.start(scheme)
        store.put("data/text.jsonl", settings["grain_train_files"].read_bytes())
        first = Run(store, tmp_path_factory.mktemp(scheme), settings)
        first.train(steps=3)
        found[scheme] = store, first.files()
    return found


@pytest.fixture
def run(scheme, begun, settings, tmp_path):
    store, files = begun[scheme]
    run = Run(store, tmp_path, settings)
    store.fill(run.prefix, files)
    assert run.steps() == [0, 2]
    yield run
    store.clear(run.prefix)


def check_finished(run, uninterrupted):
    assert run.result() == uninterrupted
    assert run.steps() == [2, 4]
    assert {name.split("/")[0] for name in run.files("run/checkpoints/")} == {"2", "4"}
    assert not run.files("run/damaged/")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_launch_checks_what_is_in_a_bucket(run, monkeypatch, capsys):
    def launched(**settings):
        where = ["compile_topology=a100-40gb-1", "--cluster", "c", "--docker-image", "i"]
        launch.main([None, *run.words(**settings), *where])

    monkeypatch.setattr("maxtext.tools.launch.submit.run_xpk", lambda *_: None)
    launched()
    for message, settings in {
        "which has base_mlp_dim=48": {"base_mlp_dim": 40},
        "no file matches": {"grain_train_files": f"{run.store.url}/absent/*"},
        "holds no checkpoint": {"run_name": "new", "load_parameters_path": f"{run.store.url}/absent"},
    }.items():
        with pytest.raises(InputError, match=message):
            launched(**settings)
    launched(run_name="new", load_parameters_path=f"{run.store.url}-of-others/run")
    assert "does not see their files: load_parameters_path" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["gs"])
def test_an_offline_log_of_weights_and_biases_reaches_the_bucket(run, monkeypatch):
    run.store.put("key", b"0123456789" * 4)
    monkeypatch.setenv("WANDB_API_KEY_FILE", f"{run.store.url}/key")
    monkeypatch.setenv("WANDB_MODE", "offline")
    mirror = Mirror(initialize([None, *run.words()]), with_metrics=False)
    with closing(mirror), weights_and_biases.writer(mirror.config) as write:
        write(0, {"learning/loss": 1.5})
    (log,) = run.files("run/wandb/").values()
    assert b"learning/loss" in log and b"0123456789" * 4 not in log


@pytest.mark.on_request("the same code serves both stores", except_for=["gs"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_run_in_a_bucket_saves_and_stops_on_request(run, monkeypatch, capsys):
    monkeypatch.setattr(heartbeat, "PERIOD_SECONDS", 0.1)
    folder = f"{run.store.url}/{run.prefix}run"

    def is_training():
        return (found := heartbeat.read(user_path(folder))) and found.activity == "training"

    control.main([None, folder, "status"])  # The copy has no heartbeat.
    fault = Fault(503, r"(write|list) .*\.control/", times=4)
    with run.failing(fault), ThreadPoolExecutor() as pool:
        training = pool.submit(run.train, steps=10**6, num_epoch=10**6, checkpoint_period=10**6)
        while not (training.done() or (fault.over() and is_training())):
            time.sleep(0.05)
        for action in ("status", "save", "stop"):
            control.main([None, folder, action])
        assert training.exception().exit_code == 0
    saved, last = run.steps()
    lines = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    wanted = ["finished", "running", f"Saved step {saved}.", "running", f"Saved step {last}, and stopped.", "stopped"]
    assert lines == wanted and json.loads(run.files()["run/last_status.json"])["status"] == "stopped"


@pytest.mark.parametrize("kind", [kind for kind in KINDS if EVERY_FAULT or kind != "stall"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_request_fails_once(run, uninterrupted, kind, capsys):
    with run.failing(FirstOfEach(kind)) as fault:
        run.train()
    missed = [name for name, kind in (STARTING | RUNNING).items() if not any(re.search(kind, x) for x in fault.struck)]
    assert not missed
    assert re.search(r"resuming from \S+/2\b", capsys.readouterr().err)
    check_finished(run, uninterrupted)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_client_gives_up_on_a_stalled_request_and_asks_again(run, uninterrupted):
    ours, orbax, tensorstore = "listing the steps", "writing the list of arrays", "writing arrays"
    patterns = STARTING[ours], STARTING["reading arrays"], RUNNING[orbax], RUNNING[tensorstore]
    faults = [Fault("stall", pattern, times=1) for pattern in patterns]
    with run.store.proxy.failing(*faults):
        run.train()
    assert all(fault.struck for fault in faults)
    check_finished(run, uninterrupted)


@pytest.mark.parametrize(("request_", "scheme", "kind"), cases(STARTING))
def test_a_lasting_fault_at_the_start_changes_nothing(run, request_, kind):
    before = run.files()
    with run.failing(Fault(kind, STARTING[request_])), pytest.raises(Unavailable):
        run.train(storage_retry_seconds=BRIEFLY)
    assert run.files() == before


@pytest.mark.parametrize(("request_", "scheme", "kind"), cases(RUNNING))
def test_a_lasting_fault_on_the_way_costs_no_checkpoint(run, uninterrupted, request_, kind):
    newest = run.files("run/checkpoints/2/")
    fault = Fault(kind, RUNNING[request_], once_seen="read .*metrics")
    with run.failing(fault):
        try:
            run.train(storage_retry_seconds=BRIEFLY)
        except Unavailable:
            pass
        else:  # What is done without an answer can be found done.
            assert kind in ("lost", "cut") and request_.startswith(("withdrawing", "deleting"))
    assert fault.struck and run.files("run/checkpoints/2/") == newest and len(run.steps()) >= 2
    run.train()
    assert run.result() == uninterrupted and run.steps()[-2:] == [2, 4] and not run.files("run/damaged/")


@pytest.mark.parametrize(("upload", "scheme", "kind"), cases(["metrics", "tensorboard"], (503, 403, "reset")))
def test_uploads_that_fail_cost_neither_a_checkpoint_nor_the_run(run, upload, kind):
    with run.failing(Fault(kind, f"write .*{upload}")) as fault:
        run.train(storage_retry_seconds=BRIEFLY, enable_tensorboard=True)
    assert fault.struck and run.steps() == [2, 4]


OUTAGES = [("gs", 502, "run/checkpoints"), ("gs", 503, "/manifest/metadata")]


@pytest.mark.parametrize(("scheme", "status", "names"), OUTAGES)
def test_the_command_exits_42_in_an_outage_and_outlives_a_shorter_one(run, uninterrupted, status, names):
    before = run.files()
    with run.failing(Fault(status, names)):
        ended = command("maxtext.train", *run.words(storage_retry_seconds=1), timeout=200)
    assert ended.returncode == 42 and "Traceback" not in ended.stderr, ended.stderr
    assert "Start the job again" in ended.stderr.splitlines()[-1] and "completed step" not in ended.stdout
    assert run.files() == before
    with run.failing(Fault(status, names, seconds=1)) as fault:
        run.train()
    assert len(fault.struck) > 1
    check_finished(run, uninterrupted)


@pytest.mark.on_request("waits out real pauses")
@pytest.mark.skipif(not EVERY_FAULT, reason="needs --every-fault")
@pytest.mark.parametrize(("scheme", "status", "names"), OUTAGES)
def test_the_default_settings_outlive_an_outage_that_gcsfs_does_not(run, uninterrupted, status, names):
    del run.settings["storage_retry_seconds"]
    with run.failing(Fault(status, names, seconds=45)):
        ended = command("maxtext.train", *run.words(), timeout=400)
    assert ended.returncode == 0 and "Trying again" in ended.stderr, ended.stderr
    check_finished(run, uninterrupted)


@pytest.mark.parametrize(("change", "scheme", "kind"), cases(DAMAGES if EVERY_FAULT else [flipped_bit] * 2, (503, 403)))
def test_a_damaged_step_is_moved_aside_intact_while_requests_fail(run, uninterrupted, change, kind):
    damage(run.store, f"{run.prefix}run/checkpoints/2/", change, random.Random(0), largest=True)
    damaged = run.files("run/checkpoints/2/")
    with run.failing(FirstOfEach(kind, "^(copy|delete) .*/2/")) as fault:
        run.train()
    assert fault.struck and run.result() == uninterrupted and run.steps() == [2, 4]
    assert {name.partition("/")[2]: data for name, data in run.files("run/damaged/").items()} == damaged


@pytest.mark.parametrize("scheme", ["s3"])
def test_only_our_own_temporary_checkpoints_are_removed_and_a_run_needs_no_commit_files(run, uninterrupted):
    files = {name: data for name, data in run.files().items() if not name.endswith("commit_success.txt")}
    files |= {"run/checkpoints/1/model.pt": b"theirs"}
    run.store.clear(run.prefix)
    run.store.fill(run.prefix, files | {"run/checkpoints/1000/model.pt": b"theirs"})
    with pytest.raises(InputError, match="1000 is not a checkpoint"):
        run.train()
    assert run.files() == files | {"run/checkpoints/1000/model.pt": b"theirs"}
    run.store.clear(f"{run.prefix}run/checkpoints/1000/")
    run.train()
    assert run.result() == uninterrupted and run.files("run/checkpoints/1/") == {"model.pt": b"theirs"}
    assert {name.split("/")[0] for name in run.files("run/checkpoints/")} == {"1", "2", "4"}
    average.main([None, f"{run.store.url}/{run.prefix}mean", f"{run.store.url}/{run.prefix}run", "--last", "2"])
    assert committed_steps(run.store, f"{run.prefix}mean") == [4]


@pytest.mark.parametrize("kind", [503, "reset"])
def test_arrayrecord_in_gs_is_read_in_place_while_requests_fail(begun, tmp_path, kind):
    store, documents = begun["gs"][0], [f"{number} " * (1 + number % 7) for number in range(60)]
    formats.arrayrecord(tmp_path / "records", documents)
    store.put(f"data/{kind}.array_record", (tmp_path / "records").read_bytes())
    settings = {"grain_file_type": "arrayrecord", "data_cache_dir": tmp_path / "cache"}
    wanted = sources.read(sources.loader(2, **settings, grain_train_files=tmp_path / "records"))
    with store.proxy.failing(Fault(kind, "read .*array_record", times=2)) as fault:
        found = sources.read(sources.loader(2, **settings, grain_train_files=f"{store.url}/data/{kind}.array_record"))
    assert fault.struck and sources.inputs(found) == sources.inputs(wanted)
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
