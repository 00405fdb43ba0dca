"""A DiLoCo run goes on from its checkpoint with fewer or more replicas."""

import json
import re
import shutil
from contextlib import closing, redirect_stderr
from io import StringIO
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from maxtext import inspect_data, launch
from maxtext.checkpoint import manifest, record, restoring, suitability
from maxtext.checkpoint.arrays import Arrays
from maxtext.checkpoint.store import Store
from maxtext.configs import budget
from maxtext.configs.pyconfig import initialize
from maxtext.data.loader import Loader
from maxtext.errors import Damaged, InputError
from maxtext.metrics.records import config_of
from maxtext.optimizers.schedules import learning_rate_schedule
from maxtext.resume import length, position, rewinds
from maxtext.tools.explain.history import History
from maxtext.trainers.pre_train.batch_reader import BatchReader
from tests.checkpoint.test_later_stage import stored
from tests.utils.hosts import Hosts
from tests.utils.sources import TEXT, inputs, numbered, read, texts
from tests.utils.test_helpers import TINY, arguments, column, records, run_arguments, tiny_config, train

pytestmark = pytest.mark.cpu_only
ROWS = np.random.default_rng(0).normal(size=(3, 4, 6)).astype("f")
NAME = "inner_state.params.w"


def diloco(replicas, **settings):
    return {"enable_diloco": True, "dcn_diloco_parallelism": replicas, "per_device_batch_size": 2} | settings


@pytest.fixture(scope="module")
def three_replicas(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("three"), tiny_config()
    with closing(Store(folder, config, manifest.describe(config, {}, 1))) as store:
        store.save(0, {NAME: ROWS}, {}, wait=True)
    return folder / "0"


def restored_rows(path, replicas):
    """Returns the restored array, and the most elements that were read at once."""
    mesh = Mesh(np.array(jax.devices()).reshape(replicas, -1), ("diloco", "fsdp"))
    shape = jax.ShapeDtypeStruct((replicas, 4, 6), "f", sharding=NamedSharding(mesh, P("diloco", "fsdp")))
    with mock.patch.object(Arrays, "read", autospec=True, side_effect=Arrays.read) as reads:
        rows = restoring.restore(path, {NAME: shape})[NAME]
    assert rows.sharding == shape.sharding
    return np.asarray(rows), max(sum(part.size for part in call.args[1:]) for call in reads.call_args_list)


def with_manifest(path, folder, change):
    """Returns a copy of a step, whose manifest is the result of `change`."""
    copy = shutil.copytree(path, folder / "0")
    content = json.loads((copy / manifest.MANIFEST).read_text())
    checksums = content.pop("array_checksums")
    del content["checksum"], content["cursor_checksum"]
    (copy / manifest.MANIFEST).write_bytes(change(content, checksums))
    return copy


FORMATS = {
    1: lambda content, _: json.dumps(content | {"format_version": 1}).encode(),
    2: lambda content, checksums: manifest.sealed(content | {"format_version": 2}, checksums, {}),
    3: lambda content, checksums: manifest.sealed(content, checksums, {}),
}


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("sources", [[0], [0, 1], [0, 1, 2, 0]])
def test_each_replica_reads_only_its_own_row(sources, version, three_replicas, tmp_path, four_devices):
    rows, most = four_devices(restored_rows, with_manifest(three_replicas, tmp_path, FORMATS[version]), len(sources))
    np.testing.assert_array_equal(rows, ROWS[sources])
    assert most == rows.size


@pytest.mark.parametrize("replicas", [2, 4])
def test_the_checksum_is_still_verified(replicas, three_replicas, tmp_path, four_devices):
    path = with_manifest(
        three_replicas, tmp_path, lambda content, sums: manifest.sealed(content, {NAME: sums[NAME] ^ 1}, {})
    )
    with pytest.raises(Damaged, match=f"{NAME} does not match its checksum"):
        four_devices(restored_rows, path, replicas)


class Run:
    """A run of which only the manifests and cursors are written, on one device for each replica."""

    def __init__(self, folder, **settings):
        self.settings = {"base_output_directory": folder, "run_name": "run"} | settings
        self.step = self.tokens = 0

    def start(self, replicas, **changes):
        settings = TINY | self.settings | diloco(replicas) | changes
        config = initialize([None, *arguments(**{key: value for key, value in settings.items() if value is not None})])
        self.start_point = record.starting_point(config)
        self.config = length.sized(config, replicas, self.start_point)
        self.batches = budget.batches(self.config, replicas)
        return self.config

    def advance(self, steps, identity=(), cursor=()):
        for step in range(self.step, self.step + steps):
            self.tokens += 32 * self.batches[max(first for first in self.batches if first <= step)]
        self.step += steps
        path, cursor = self.config.checkpoint_dir / str(self.step - 1), dict(cursor) | {"tokens": self.tokens}
        described = manifest.describe(self.config, dict(identity), max(self.batches.values()))
        files = {
            manifest.MANIFEST: manifest.sealed(described, {}, cursor),
            manifest.CURSOR: json.dumps(cursor).encode(),
        }
        for name, content in (files | {"items/_METADATA": b"", "commit_success.txt": b""}).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)

    def read(self, steps):
        """Returns the next batches, and saves after them."""
        *smaller, size = self.batches.values()
        data = Loader(self.config, "train", size, smaller)
        start = position.at_start(self.config, self.start_point, data, self.batches)
        batches = read(data, steps, start.cursor | {"step": start.step, "tokens": start.tokens})
        self.advance(len(batches), position.identity_of(data, self.batches), batches[-1][1])
        return batches


@pytest.mark.parametrize(
    "settings",
    [
        {"document_streams": 1},
        {"document_streams": 4},  # They do not divide the batch of 6.
        {"document_streams": 4, "global_batch_size": 24},
        {"document_streams": 2, "skip_batches": "900"},
    ],
)
def test_every_document_is_read_once_through_three_changes(settings, tmp_path):
    files = numbered(tmp_path / "documents", range(900), width=7)
    run, found = Run(tmp_path, **TEXT | settings, grain_train_files=files, steps=999), []
    for replicas, steps in [(4, 2), (3, 3), (3, 1), (1, 2), (6, 999)]:
        run.start(replicas)
        found += texts(run.read(steps))
    assert sorted(map(int, found)) == list(range(900))


@pytest.mark.parametrize("order", ["grain", "olmo_core"])
def test_every_sequence_of_a_token_file_is_read_once_through_two_changes(order, tmp_path):
    np.arange(32 * 60, dtype="<u2").tofile(tmp_path / "ids")
    data = {"dataset_type": "olmo_grain", "olmo_train_files": tmp_path / "ids", "token_order": order}
    run, found = Run(tmp_path, **data, vocab_size=2000, steps=99), []
    for replicas, steps in [(4, 2), (3, 3), (1, 99)]:
        run.start(replicas)
        found += [row[0] for batch in inputs(run.read(steps)) for row in batch]
    assert sorted(found) == list(range(0, 32 * 60, 32))


def test_only_the_batch_may_change_with_the_replicas(tmp_path):
    run = Run(tmp_path, **TEXT, grain_train_files=numbered(tmp_path / "documents", range(900)), steps=99)
    run.start(4)
    run.read(1)
    run.start(4, per_device_batch_size=1)
    with pytest.raises(InputError, match=r"These changed: the global batch.*allow_data_change"):
        run.read(1)
    run.start(2, data_shuffle_seed=5)
    with pytest.raises(InputError, match=r"These changed: data_shuffle_seed \(was 0\)\. Change"):
        run.read(1)


def test_a_size_of_minus_one_and_batch_phases_follow_the_devices(tmp_path):
    run = Run(tmp_path, batch_phase_sizes=[2], batch_phase_steps=[1], dataset_type="synthetic")
    config = run.start(4, dcn_diloco_parallelism=-1, dcn_data_parallelism=1)
    run.advance(2, {"the ramp-up": [[0, 2], [1, 8]]})
    saved, config = record.starting_point(config).saved, config.updated({"dataset_type": "grain"})
    assert "was 8, is 6" in suitability.changed_data(saved, {"the ramp-up": [[0, 2], [1, 6]]}, 6, config, own=True)
    with pytest.raises(InputError, match="the ramp-up"):
        suitability.changed_data(saved, {}, 6, config, own=True)


TOTAL = 256_000  # 1,000 steps of four replicas.
SCHEDULES = {  # The settings, and the factor on the peak rate after a share of the tokens.
    "cosine": ({}, lambda x: np.minimum(x / 0.1, 0.55 + 0.45 * np.cos(np.pi * np.maximum(x - 0.1, 0) / 0.9))),
    "in steps": (
        {"lr_schedule_type": "linear", "warmup_steps": 200},
        lambda x: np.interp(x, [0, 0.2, 1], [0, 1, 0.1]),
    ),
    "in tokens": (
        {"lr_schedule_type": "wsd", "warmup_tokens": 25_600, "wsd_decay_tokens": 128_000},
        lambda x: np.interp(x, [0, 0.1, 0.5, 1], [0, 1, 1, 0.1]),
    ),
    "schedule-free": ({"opt_type": "schedule_free_adamw"}, lambda x: np.minimum(x / 0.1 + 0.01, 1)),
}


def rates(run, stretches, **settings):
    """Returns the tokens before each step and its rate, when a run goes on with these (replicas, steps) to its end."""
    tokens, found = [], []
    for replicas, steps in stretches:
        config = run.start(replicas, **settings)
        count = steps or config.steps - run.step
        tokens += [run.tokens + 64 * replicas * number for number in range(count)]
        found += np.asarray(learning_rate_schedule(config)(run.step + np.arange(2000)))[:count].tolist()
        run.advance(count)
    return np.array(tokens), np.array(found)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_schedule_follows_the_tokens(name, tmp_path):
    settings, expected = SCHEDULES[name]
    run = Run(tmp_path, steps=None, total_tokens=TOTAL, learning_rate=1, **settings)
    tokens, found = rates(run, [(4, 50), (2, 40), (2, 460), (3, 400), (8, 50), (8, None)])
    assert run.tokens == TOTAL and run.step == 50 + 500 + 400 + 200
    np.testing.assert_allclose(found, expected(tokens / TOTAL), atol=0.011)  # That is one step of the warm-up.
    assert found[-1] == pytest.approx(expected(1), abs=0.005)


def test_a_restart_changes_no_rate_after_a_change(tmp_path):
    settings = SCHEDULES["in tokens"][0] | {"steps": None, "total_tokens": TOTAL}
    whole = rates(Run(tmp_path / "whole", **settings), [(4, 50), (3, None)])
    broken = rates(Run(tmp_path / "broken", **settings), [(4, 50), (3, 7), (3, 100), (3, 800), (3, None)])
    np.testing.assert_array_equal(broken, whole)


def test_an_anneal_follows_the_tokens_too(tmp_path):
    run = Run(tmp_path, steps=None, total_tokens=TOTAL, lr_schedule_type="constant")
    rates(run, [(4, 200), (2, 100)])
    run.settings = {"base_output_directory": tmp_path, "run_name": "anneal", "steps": None, "anneal_tokens": TOTAL}
    settings = {"load_full_state_path": tmp_path / "run", "learning_rate": 1, "learning_rate_final_fraction": 0}
    tokens, found = rates(run, [(4, 400), (2, 400), (2, 200), (4, None)], **settings)
    np.testing.assert_allclose(found, 1 - (tokens - tokens[0]) / TOTAL, atol=0.003)
    assert run.tokens - tokens[0] == TOTAL


def test_a_length_in_steps_keeps_its_schedule(tmp_path):
    changed, plain = (rates(Run(tmp_path / str(n), steps=100), [(4, 30), (n, None)])[1] for n in (2, 4))
    np.testing.assert_array_equal(changed, plain)


def test_launch_says_what_will_happen(tmp_path, capsys):
    files = numbered(tmp_path / "documents", range(900))
    settings = TEXT | {"grain_train_files": files, "steps": 20, "skip_batches": "9", "diloco_sync_period": 2}
    run = Run(tmp_path, **settings)
    run.start(4)
    run.read(3)
    rewinds.write(run.config, [rewinds.Rewind(step=5, batches=2, spike_first_step=5, spike_last_step=6, reason="")])
    words = run_arguments(tmp_path, **settings | diloco(3), hardware="cpu")
    launch.main([None, *words, "--slurm", "--num-nodes", "3", "--dry-run"])
    said = capsys.readouterr().err
    assert (
        "from 4 replica(s) to 3 at step 3" in said
        and "other 1 learned since the last sync is dropped: 1 step(s)" in said
    )
    assert "from 8 sequences to 6, so steps=20 trains on fewer tokens" in said
    assert "warning: the skipped batches 9-9,5-6 now have the new size" in said


def trained(folder, **settings):
    """Trains, and returns the notes and the documents of each step that the loop took."""
    taken, next_batch = {}, BatchReader.next

    def spy(self, step):
        found = next_batch(self, step)
        taken[step] = [int(text) for text in texts([found[:2]])]
        return found

    with mock.patch.object(BatchReader, "next", spy), redirect_stderr(StringIO()) as notes:
        train(folder, **settings)
    return notes.getvalue(), taken


def small_job(folder, **settings):
    data = TEXT | {"grain_train_files": numbered(folder / "documents", range(24), width=20), "document_streams": 2}
    model = {"base_num_decoder_layers": 1, "per_device_batch_size": 1, "checkpoint_period": 1, "warmup_steps": 0}
    outer = {"diloco_sync_period": 2, "diloco_outer_lr": 0.7, "diloco_outer_momentum": 0.5}
    return diloco(4) | data | model | outer | {"lr_schedule_type": "constant"} | settings


def check_outer_step(before, after, replicas, names):
    """Checks a sync after a step at a rate of 0, in which the replicas keep the weights that they resumed with."""
    for name in names:
        shared, local = before[f"params.{name}"], before[f"inner_state.params.{name}"]
        gradient = shared - np.mean([local[n] if n < len(local) else shared for n in range(replicas)], 0)
        momentum = 0.5 * before[f"outer_momentum.{name}"] + gradient
        assert gradient.any()
        np.testing.assert_allclose(after[f"outer_momentum.{name}"], momentum, atol=1e-6)
        np.testing.assert_allclose(after[f"params.{name}"], shared - 0.7 * (gradient + 0.5 * momentum), atol=1e-6)


@pytest.mark.slow
def test_a_run_shrinks_to_one_replica_and_grows_again_between_syncs(tmp_path, four_devices, capsys):
    """The devices go from four to one and back, and each sequence is one document."""
    job, steps = small_job(tmp_path, ema_decay=0.5), tmp_path / "run/checkpoints"
    _, taken = four_devices(trained, tmp_path, **job | {"steps": 3})
    alone = job | {"dcn_diloco_parallelism": 1, "steps": 4, "learning_rate": 0}
    inspect_data.main([None, *run_arguments(tmp_path, **alone, inspect_step=3)])
    foreseen = capsys.readouterr().out
    notes, more = trained(tmp_path, **alone)
    assert "from 4 replica(s) to 1 at step 3" in notes and "from 4 sequences to 1" in notes
    assert foreseen.count("=== Sequence") == 1 and re.search(rf"(?<!\d){more[3][0]} {{18}}", foreseen)
    before, after = stored(steps / "2"), stored(steps / "3")
    check_outer_step(before, after, 1, ["embedding", "layers.mlp.down.kernel"])
    name = "inner_state.opt_state.0.nu.head"  # Without its history, it would have only 1 - 0.95 of a squared gradient.
    assert (after[name] >= 0.9499 * before[name][:1]).all()

    taken |= more | trained(tmp_path, **alone | {"steps": 5, "learning_rate": 0.01})[1]
    notes, more = four_devices(trained, tmp_path, **job | {"steps": 6, "learning_rate": 0})
    assert "The other 3 start from the global weights" in notes
    check_outer_step(stored(steps / "4"), stored(steps / "5"), 4, ["embedding", "layers.mlp.down.kernel"])
    assert stored(steps / "5")["inner_state.opt_state.0.count"].tolist() == [6] * 4

    data = Loader(tiny_config(**job), "train", 4)
    seen = [number for numbers in (taken | more).values() for number in numbers]
    assert len(set(seen)) == 18 and set(seen) <= {int(text) for text in texts(read(data, 5))}
    assert column(records(tmp_path), "perf/total_tokens") == [128, 256, 384, 416, 448, 576]

    history = History(tmp_path / "run", config_of(tmp_path / "run"), 4, None)
    for chosen, expected in [(None, {1}), (0, {4, 1})]:  # So one device can explain a step of one replica.
        assert {stretch.layout.size("diloco") for stretch in history.stretches(chosen)} == expected


@pytest.mark.slow
@pytest.mark.on_request("It compiles the steps of two runs.")
def test_the_replicas_that_remain_train_as_if_none_had_left(tmp_path, four_devices):
    """With one stream, the first two replicas get the same two sequences each in the last step of either run."""
    job = small_job(tmp_path, document_streams=1, diloco_sync_period=3, steps=5, num_epoch=2)
    four_devices(train, tmp_path, **job | {"per_device_batch_size": 2})
    whole = stored(shutil.move(tmp_path / "run/checkpoints/4", tmp_path / "4"))
    four_devices(train, tmp_path, **job | {"dcn_diloco_parallelism": 2})
    fewer = stored(tmp_path / "run/checkpoints/4")
    assert fewer.keys() == whole.keys() and fewer["outer_momentum.embedding"].any()
    for name, array in whole.items():
        expected = array[:2] if name.startswith("inner_state.") else array
        np.testing.assert_allclose(fewer[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


STREAMING = {"enable_streaming_diloco": True, "num_diloco_fragments": 2, "diloco_sync_period": 4}
STREAMING |= {"num_communication_overlapping_steps": 1, "communication_overlapping_alpha": 0.25}


@pytest.mark.slow
@pytest.mark.on_request("Each case compiles the steps of two runs.")
@pytest.mark.parametrize(("first", "second"), [(4, 2), (2, 4)])
def test_a_streaming_schedule_free_branch_takes_up_a_delayed_fragment(first, second, tmp_path, four_devices):
    """The layers are merged after two steps, and the branch's replicas take them up after the third."""
    job = small_job(tmp_path, **STREAMING, opt_type="schedule_free_adamw", steps=4)
    four_devices(train, tmp_path, **job | {"dcn_diloco_parallelism": first})
    job |= {"dcn_diloco_parallelism": second, "load_full_state_path": tmp_path / "run/checkpoints/1"}
    four_devices(train, tmp_path / "branch", **job, learning_rate=0)
    before = stored(tmp_path / "run/checkpoints/1")
    third, fourth = (stored(tmp_path / f"branch/run/checkpoints/{step}") for step in (2, 3))
    name, sources = "layers.mlp.down.kernel", np.arange(second) % first
    shared, local = before[f"params.{name}"], before[f"inner_state.params.{name}"]
    resumed = np.stack([local[n] if n < first else shared for n in range(second)])
    np.testing.assert_allclose(third[f"inner_state.params.{name}"], 0.25 * resumed + 0.75 * shared, atol=1e-6)
    for kept in (f"inner_state.opt_state.z.{name}", "inner_state.opt_state.total_weight"):
        np.testing.assert_array_equal(third[kept], before[kept][sources])
    check_outer_step(before, fourth, second, ["embedding"])


@pytest.mark.slow
@pytest.mark.on_request("It starts two pairs of hosts.")
def test_hosts_that_come_and_go_train_as_one_process_does(tmp_path, four_devices):
    job = small_job(tmp_path, steps=3)
    four_devices(train, tmp_path, **job | {"dcn_diloco_parallelism": 2, "ici_fsdp_parallelism": 2})
    shutil.copytree(tmp_path / "run", tmp_path / "alone/run")
    for replicas, steps in [(1, 4), (4, 5)]:  # With one replica, both hosts hold all of it.
        settings = job | {"dcn_diloco_parallelism": replicas, "steps": steps}
        settings |= {"ici_data_parallelism": 2} if replicas == 1 else {}
        with Hosts(2, run_arguments(tmp_path, **settings), tmp_path / f"logs{steps}", devices=2) as hosts:
            four_devices(train, tmp_path / "alone", **settings)
            assert hosts.codes() == [0, 0], hosts.outputs()
    ours, alone = (stored(folder / "run/checkpoints/4") for folder in (tmp_path, tmp_path / "alone"))
    for name in alone:
        np.testing.assert_allclose(ours[name], alone[name], atol=1e-4, err_msg=name)
