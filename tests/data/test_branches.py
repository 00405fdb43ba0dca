"""A branch goes on from each source's place, or is refused. No step is compiled: the checkpoints hold no arrays."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from maxtext import inspect_data, prepare_data
from maxtext.checkpoint import auto_keys, manifest, record
from maxtext.configs import budget
from maxtext.configs.pyconfig import initialize
from maxtext.data import cursors
from maxtext.data.loader import Loader
from maxtext.data.mixing import remapping
from maxtext.data.mixing.usage import Meter
from maxtext.data.readers import blocks
from maxtext.errors import InputError
from maxtext.resume import length, position
from maxtext.tools.preflight.job import check_files
from maxtext.tools.preflight.view import VisibleFiles
from maxtext.trainers.pre_train.stored_settings import with_stored_settings
from tests.utils import formats
from tests.utils.sources import BOS, EOS, TEXT, lettered, mixture
from tests.utils.test_helpers import TINY, arguments, tiny_config

IDS = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenize_train_data": False, "vocab_size": 60_000}


@pytest.fixture(autouse=True)
def little_prefetch(monkeypatch):
    monkeypatch.setattr("maxtext.data.loader.PREFETCH_BATCHES", 2)


class Lineage:
    """Runs that each branch from the one before. `seen` has the id at every position that they have trained on."""

    def __init__(self, folder, **settings):
        self.folder, self.settings, self.seen, self.runs = folder, {"steps": 10**6} | settings, [], 0

    def read(self, steps=None, **changes):
        self.settings, self.runs = self.settings | changes, self.runs + 1
        config = tiny_config(**self.settings)
        start = record.starting_point(config)
        config = length.sized(config.model_copy(update=auto_keys.resolve(config, start.continued)), 1, start)
        (size,) = (batches := budget.batches(config, 1)).values()
        data = Loader(config, "train", size)
        step, tokens, cursor = position.at_start(config, start, data, batches)
        meter, first = Meter(data.sources, cursor.get(cursors.USED, {})), len(self.seen)
        cursor = json.loads(json.dumps(cursor | {cursors.STEP: step, cursors.TOKENS: tokens}))
        for read in itertools.islice(data.reads(cursor), steps):
            meter.add(read.usage)
            self.seen += read.batch.inputs[read.batch.padding_mask].tolist()
            step, tokens, cursor = step + 1, tokens + read.batch.padding_mask.size, read.cursor
        if steps and cursors.HISTORY in cursor and changes:  # The same rows follow after a resume.
            ahead = [batch.inputs.tolist() for batch, _ in itertools.islice(data.batches(cursor), 3)]
            again = next(data.batches(cursor))[1]
            assert [batch.inputs.tolist() for batch, _ in itertools.islice(data.batches(again), 2)] == ahead[1:]
        path, cursor = self.folder / f"run{self.runs}/checkpoints/{step - 1}", cursor | {cursors.TOKENS: tokens}
        cursor[cursors.USED] = meter.saved
        described = manifest.describe(config, data.identity, size) | {"sources": remapping.described(data)}
        for name in ("items", "manifest", "iter"):
            (path / name).mkdir(parents=True)
        (path / manifest.MANIFEST).write_bytes(manifest.sealed(described, {}, cursor))
        (path / manifest.CURSOR).write_text(json.dumps(cursor))
        self.settings["load_full_state_path"], self.epochs = path, meter.epochs
        return self.seen[first:]


def shard(path, first, documents=150):
    """Documents of up to three rows, in which no id occurs twice. Returns the ids that are read as inputs."""
    ends = first + np.random.default_rng(first).integers(2, 90, documents).cumsum()
    ids = [[*range(start, end)] for start, end in itertools.pairwise([first, *ends.tolist()])]
    path.write_text("".join(json.dumps({"text": own}) + "\n" for own in ids))
    return [id for own in ids for id in own[:-1]]


CHANGES = {
    "batch": [{"per_device_batch_size": 3}],
    "length": [{"max_target_length": 50}, {"max_target_length": 20}],
    "streams": [{"document_streams": 4}, {"document_streams": 3}, {"document_streams": 1}],
    "seed": [{"data_shuffle_seed": 7}, {"enable_data_shuffling": False}],
    "packing": [{"packing": False}, {"packing": True, "packing_window": "fixed", "max_target_length": 64}],
}


@pytest.mark.parametrize(("change", "streams"), [*zip(CHANGES, [2, 1, 2, 2, 1], strict=True)])
def test_each_token_is_read_once_an_epoch_whatever_changes(change, streams, tmp_path):
    ids = shard(tmp_path / "a", 1000)
    runs = Lineage(tmp_path, **IDS, grain_train_files=tmp_path / "a", document_streams=streams, num_epoch=2)
    runs.read(10)
    for changes in CHANGES[change]:
        runs.read(4, **changes)
    assert len(set(runs.seen)) > 0.9 * len(runs.seen)  # A window can reach a little into the next epoch.
    runs.read(15 if change == "packing" else 45)
    runs.read(**CHANGES[change][0])
    assert Counter(runs.seen) == Counter(2 * ids) and runs.epochs == pytest.approx([2])


@pytest.mark.parametrize("settings", [{}, {"mixture_unit": "tokens"}, {"document_streams": 2}])
def test_sources_come_and_go_and_none_repeats_or_loses_a_token(settings, tmp_path):
    ids = {name: shard(tmp_path / name, first) for name, first in (("a", 1000), ("b", 20_000))}
    a, b = (tmp_path / name for name in ids)
    runs = Lineage(tmp_path, **IDS, **settings)
    runs.read(6, grain_train_files=a)
    runs.read(6, grain_train_files=f"{a},1;{b},1")
    runs.read(6, grain_train_files=f"{a},1;{b},3", per_device_batch_size=2)
    runs.read(6, grain_train_files=b, document_streams=4, per_device_batch_size=4)
    runs.read(grain_train_files=a, max_target_length=40)
    runs.read(grain_train_files=b)
    assert sorted(runs.seen) == ids["a"] + ids["b"]


@pytest.mark.parametrize("changes", [{}, {"per_device_batch_size": 6, "document_streams": 3, "max_target_length": 48}])
def test_a_shard_is_removed_and_another_added(changes, tmp_path):
    good, bad = shard(tmp_path / "a.jsonl", 1000), shard(tmp_path / "b.jsonl", 20_000)
    runs = Lineage(tmp_path, **IDS, grain_train_files=tmp_path / "*.jsonl", document_streams=2)
    runs.read(50)
    (tmp_path / "b.jsonl").unlink()
    later = runs.read(5, **changes)
    assert runs.epochs == pytest.approx([len(set(runs.seen) & set(good)) / len(good)], abs=0.08)
    new = shard(tmp_path / "c.jsonl", 40_000)
    later += runs.read()
    assert not set(later) & set(bad) and sorted(id for id in runs.seen if not 20_000 <= id < 40_000) == good + new


def test_a_large_set_that_is_read_in_blocks_changes_its_streams_but_not_its_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SMALL_BYTES", 0)
    for number in range(5):
        formats.parquet(tmp_path / f"{number}.parquet", [chr(20 * number + x + 20) for x in range(20)])
    settings = TEXT | {"grain_file_type": "parquet", "grain_train_files": tmp_path / "*.parquet", "packing": False}
    runs = Lineage(tmp_path, **settings, document_streams=1)
    runs.read(5)
    with pytest.raises(InputError, match=r"cannot be shuffled again.*restart_data=true"):
        runs.read(data_shuffle_seed=5)
    runs.read(data_shuffle_seed=0, document_streams=4)
    assert sorted(id for id in runs.seen if id not in (BOS, EOS)) == [*range(20, 120)]


def test_sources_that_are_split_or_joined_are_refused(tmp_path):
    shard(a := tmp_path / "a.jsonl", 1000), shard(b := tmp_path / "b.jsonl", 20_000)
    for number, (before, after) in enumerate(itertools.permutations([f"{a},{b}", f"{a},1;{b},1"])):
        runs = Lineage(tmp_path / str(number), **IDS)
        runs.read(2, grain_train_files=before)
        with pytest.raises(InputError, match=r"b\.jsonl, which the checkpoint has read as a part of another source"):
            runs.read(grain_train_files=after)


@pytest.fixture
def token_files(tmp_path):
    np.arange(64 * 23, dtype="<u2").tofile(tmp_path / "ids")
    return {"dataset_type": "olmo_grain", "olmo_train_files": tmp_path / "ids", "vocab_size": 2000}


def test_token_files_refuse_another_length_unless_the_data_is_restarted(token_files, tmp_path):
    runs = Lineage(tmp_path, **token_files)
    runs.read(2)
    runs.read(2, data_shuffle_seed=3)
    with pytest.raises(InputError, match=r"cannot keep its place.* with max_target_length=32.*restart_data=true"):
        runs.read(max_target_length=64)
    runs.read(max_target_length=32)
    assert sorted(runs.seen) == [*range(64 * 23)]
    assert sorted(runs.read(max_target_length=64, restart_data=True)) == [*range(64 * 23)]


@pytest.mark.parametrize(
    "changes", [{"per_device_batch_size": 2}, {"max_target_length": 64, "per_device_batch_size": 1}]
)
def test_olmo_cores_order_goes_on_in_a_later_epoch(changes, token_files, tmp_path):
    """Batches of 4 leave out 2 of the 46 rows, and the later batches none."""
    runs = Lineage(tmp_path, **token_files, token_order="olmo_core", olmo_max_target_sequence_length=64, num_epoch=2)
    second = runs.read(11 + 3)[44 * 32 :]
    assert sorted(second + runs.read(**changes)) == [*range(64 * 23)]


def test_a_mixtures_json_of_token_files_keeps_its_place_in_other_streams(token_files, tmp_path):
    source = {"path": tmp_path / "ids", "weight": 1, "dataset_type": "olmo_grain"}
    runs = Lineage(tmp_path, **TEXT, **mixture(tmp_path, ids=source), vocab_size=2000, document_streams=2)
    runs.read(3)
    runs.read(document_streams=1, per_device_batch_size=1)
    assert sorted(runs.seen) == [*range(64 * 23)]


@pytest.fixture
def phased(tmp_path):
    """A parent of 5 steps, whose second phase reads 90% a. A document fills a row."""
    a, b = (lettered(tmp_path, letter, [31] * 400) for letter in "ab")
    phases = json.dumps([{"step": 2, "weights": {str(a): 9, str(b): 1}}])
    runs = Lineage(tmp_path, **TEXT, grain_train_files=f"{a},1;{b},1", mixture_phases=phases)
    runs.read(5)
    return runs, f"{a},1;{b},9"


def share_of_a(ids):
    return ids.count(ord("a")) / (ids.count(ord("a")) + ids.count(ord("b")))


def test_an_anneals_own_mixture_wins_and_lasts_through_its_resume(phased, tmp_path):
    runs, weights = phased
    with pytest.raises(InputError, match=r"would override them. Add mixture_phases=\[\]"):
        runs.read(grain_train_files=weights)
    assert share_of_a(runs.read(10, anneal_tokens=12_800)) == pytest.approx(0.1, abs=0.1)
    own = runs.settings["load_full_state_path"]
    (own / "commit_success.txt").touch()
    resumed = runs.read(10, base_output_directory=tmp_path, run_name=own.parents[1].name)
    assert share_of_a(resumed) == pytest.approx(0.1, abs=0.1)


def test_an_anneal_that_names_only_the_mixture_from_before_the_phases_is_refused(phased):
    runs, _ = phased
    del runs.settings["mixture_phases"]
    with pytest.raises(InputError, match="names the mixture from before them"):
        runs.read(10, anneal_tokens=12_800)
    assert share_of_a(runs.read(10, mixture_phases="[]")) == pytest.approx(0.5, abs=0.2)


def test_a_branch_onto_shards_of_the_documents_that_were_read_is_refused(tmp_path):
    runs = Lineage(tmp_path, **TEXT, grain_train_files=lettered(tmp_path, "a", [31] * 40))
    prepare_data.main([None, *arguments(**runs.settings, prepared_data_dir=tmp_path / "shards")])
    runs.read(2)
    with pytest.raises(InputError, match="was prepared from documents that the checkpoint has read"):
        runs.read(2, grain_file_type="mmap", grain_train_files=tmp_path / "shards/*.idx")


def test_a_branch_from_a_live_run_names_one_step(tmp_path):
    runs = Lineage(tmp_path, **TEXT, grain_train_files=lettered(tmp_path, "a", [31] * 40))
    runs.read(2)
    (runs.settings["load_full_state_path"] / "commit_success.txt").touch()
    config = with_stored_settings(tiny_config(**runs.settings | {"load_full_state_path": tmp_path / "run1"}))
    assert config.load_full_state_path == f"{tmp_path}/run1/checkpoints/1"


def test_an_anneal_keeps_the_phases_unless_it_names_a_mixture_over_their_file(phased, tmp_path):
    runs, weights = phased
    (tmp_path / "job.yml").write_text(f"mixture_phases: {runs.settings['mixture_phases']}")
    words = [None, tmp_path / "job.yml", *arguments(**TEXT, grain_train_files=weights)]
    assert initialize(words).mixture_phases
    assert not initialize([*words, "anneal_tokens=1k", "load_full_state_path=parent"]).mixture_phases
    assert share_of_a(runs.read(10, anneal_tokens=12_800)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("asked", [{"steps": 5}, {"steps": 2}, {"steps": None, "total_tokens": 600}])
def test_a_branch_with_nothing_to_train_is_refused_before_its_launch(asked, phased):
    settings = {key: value for key, value in (TINY | phased[0].settings | asked).items() if value is not None}
    with pytest.raises(InputError, match=r"leaves nothing to train: .* has done (5 steps|640 tokens)"):
        check_files(initialize([None, *arguments(**settings)]), 1, 1, VisibleFiles())


@pytest.mark.parametrize("counted", [True, False])
def test_inspect_data_of_an_anneal_starts_where_its_parent_stopped(counted, tmp_path, monkeypatch, capsys):
    """100 documents fill a row each. The parent read 60, so 5 steps of 8 are left."""
    monkeypatch.setattr("maxtext.tools.inspect_data.preview.COUNTED_SEQUENCES", 2**15 * counted)
    runs = Lineage(tmp_path, **TEXT, grain_train_files=lettered(tmp_path, "a", [31] * 100), enable_data_shuffling=False)
    runs.read(15)
    anneal = {"anneal_tokens": 12 * 8 * 32, "per_device_batch_size": 8, "report_file": tmp_path / "report.json"}
    words = [None, *arguments(**TINY | runs.settings | anneal)]
    inspect_data.main([*words, "inspect_step=15"])
    found, printed = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr()
    assert (found["first_step"], found["last_step"], found["runs_out"]) == (15, 19, True)
    assert "after about 20 of 27 steps" in printed.err and "document 61\n" in printed.out
    with pytest.raises(InputError, match="inspect_step=14 comes before this branch"):
        inspect_data.main([*words, "inspect_step=14"])


@pytest.mark.parametrize(
    "settings",
    [
        {"document_streams": "1e9", "per_device_batch_size": "1e9"},
        {"per_device_batch_size": "1e300"},
        {"gradient_accumulation_steps": "1e9"},
        {"per_device_batch_size": "1e7", "inspect_step": 0},
        {"num_epoch": "1e9", "inspect_step": "2e9"},
        {"num_epoch": "1e9", "skip_batches": "0-999999999", "inspect_step": 0},
    ],
)
def test_inspect_data_refuses_sizes_past_its_limits(settings, tmp_path):
    words = arguments(**TINY | TEXT | settings, grain_train_files=lettered(tmp_path, "a", [5] * 9))
    with pytest.raises(InputError, match=r"the limit|up to 1,048,576"):
        inspect_data.main([None, *words])
