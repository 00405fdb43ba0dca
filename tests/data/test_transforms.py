"""Document transforms, and the fill-in-the-middle example."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from maxtext import inspect_data
from maxtext.configs.pyconfig import initialize
from maxtext.data import cursors
from maxtext.data.data_change import after_change
from maxtext.data.loader import Loader
from maxtext.errors import InputError
from tests.utils.sources import BOS, EOS, TEXT, inputs, loader, mixture, read
from tests.utils.test_helpers import TINY, arguments, column, tiny_config, train, write_documents

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/fill_in_the_middle"
PRE, SUF, MID = 258, 259, 260
FIM = {"plugins": f"[{EXAMPLE}/plugin.py]", "document_transforms": "[fill_in_the_middle]"}
FIM |= {"fim_prefix_id": PRE, "fim_suffix_id": SUF, "fim_middle_id": MID}
TEXTS = [f"{number:03}abcdefghijkl" for number in range(200)]


@pytest.fixture
def files(tmp_path):
    return {"grain_train_files": write_documents(tmp_path / "a", TEXTS)}


def documents(batches):
    """Returns the ids of each document, which must fit in a sequence."""
    found = []
    for batch, _ in batches:
        for ids, targets, segments in zip(batch.inputs, batch.targets, batch.segments, strict=True):
            for number in range(1, segments.max() + 1):
                found.append([*ids[segments == number].tolist(), targets[segments == number][-1]])
    return found


def restored(ids):
    """Returns the text of a document, whichever of the three orders it has."""
    assert (ids[0], ids[-1]) == (BOS, EOS)
    if PRE not in ids:
        return bytes(ids[1:-1]).decode()
    suf, mid = ids.index(SUF), ids.index(MID)
    return bytes(ids[2:suf] + ids[mid + 1 : -1] + ids[suf + 1 : mid]).decode()


def plugin(folder, body):
    header = "from maxtext import plugins\n\n\n@plugins.document_transform('mine')\ndef mine(ids, random):\n"
    (folder / "mine.py").write_text(f"{header}    {body}\n")
    return {"plugins": f"[{folder}/mine.py]", "document_transforms": "[mine]"}


def test_the_example_matches_a_plain_numpy_version(monkeypatch):
    monkeypatch.setattr("maxtext.registry.register", lambda kind: None)
    example = runpy.run_path(str(EXAMPLE / "plugin.py"))
    options = example["Options"](fim_rate=0.8, fim_prefix_id=PRE, fim_suffix_id=SUF, fim_middle_id=MID)
    config = SimpleNamespace(bos_token_id=BOS, eos_token_id=EOS)
    for seed in range(60):
        text, random = np.arange(seed % 9), np.random.default_rng(seed)
        wanted = text
        if random.random() < 0.8:
            prefix, middle, suffix = np.split(text, sorted(random.integers(len(text) + 1, size=2)))
            psm, spm = np.r_[PRE, prefix, SUF, suffix, MID, middle], np.r_[PRE, SUF, suffix, MID, prefix, middle]
            wanted = spm if random.random() < 0.5 else psm
        found = example["fill_in_the_middle"](np.r_[BOS, text, EOS], np.random.default_rng(seed), options, config, None)
        assert found.tolist() == [BOS, *wanted, EOS]


def test_every_document_is_read_once_an_epoch_and_cut_anew(files):
    found = documents(read(loader(4, **files, **FIM, fim_rate=0.75, num_epoch=2)))
    first, second = ({restored(ids): ids for ids in epoch} for epoch in (found[:200], found[200:]))
    assert len(found) == 400 and sorted(first) == sorted(second) == TEXTS
    assert np.mean([PRE in ids for ids in found]) == pytest.approx(0.75, abs=0.08)
    assert sum(first[text] == second[text] for text in TEXTS) < 30  # About 200 / 16 stay unchanged twice.
    for other in ({"document_streams": 4}, {"enable_data_shuffling": False}):
        again = documents(read(loader(4, **files, **FIM, fim_rate=0.75, **other)))
        assert {restored(ids): ids for ids in again} == first
    reseeded = documents(read(loader(4, **files, **FIM, fim_rate=0.75, data_shuffle_seed=5)))
    assert sum(ids == first[restored(ids)] for ids in reseeded) < 30


@pytest.mark.parametrize("unit", ["documents", "tokens"])
def test_resumes_hosts_and_workers_change_no_batch(unit, files, tmp_path):
    other = write_documents(tmp_path / "b", [text.upper() * 5 for text in TEXTS[:9]])
    settings = FIM | {"grain_train_files": f"{files['grain_train_files']},3;{other},1", "num_epoch": 5}
    settings |= {"mixture_unit": unit, "document_streams": 2 if unit == "tokens" else 1}
    whole = read(loader(4, **settings), 20)
    workers = 2 if unit == "tokens" else 0
    assert inputs(read(loader(4, **settings, grain_worker_count=workers), 13, whole[6][1])) == inputs(whole[7:])
    assert inputs(read(loader(4, **settings), 10, own=[2, 3])) == [batch[2:] for batch in inputs(whole[:10])]


def test_a_run_resumes_with_the_same_losses_and_refuses_other_options(files, tmp_path):
    settings = TEXT | files | FIM | {"steps": 4, "learning_rate_schedule_steps": 4}
    whole = column(train(tmp_path / "whole", **settings), "learning/loss")
    train(tmp_path / "parts", **settings | {"steps": 2})
    with pytest.raises(InputError, match="These changed: document_transforms, or their keys"):
        train(tmp_path / "parts", **settings, fim_rate=0.1)
    assert column(train(tmp_path / "parts", **settings), "learning/loss") == whole


def test_adding_a_transform_with_allow_data_change_loses_no_document(files):
    plain, transformed = loader(4, **files), loader(4, **files, **FIM)
    assert transformed.identity.keys() - plain.identity.keys() == {cursors.TRANSFORMS}
    before = read(plain, 5)
    after = read(transformed, None, after_change(plain.identity, before[-1][1], transformed.identity))
    assert sorted(map(restored, documents(before + after))) == TEXTS


def test_held_out_data_is_not_transformed(files, tmp_path):
    held_out = {"grain_eval_files": write_documents(tmp_path / "b", TEXTS[:8]), "eval_interval": 2}
    data = Loader(tiny_config(**TEXT | files | FIM | held_out, fim_rate=1), "eval", 4)
    assert documents(read(data)) == [[BOS, *text.encode(), EOS] for text in TEXTS[:8]]


def test_a_transform_can_drop_a_document_or_write_to_its_ids(tmp_path):
    (tmp_path / "ids").write_text("".join(json.dumps({"text": [n, 7, 8]}) + "\n" for n in range(4)))
    mine = plugin(tmp_path, "ids[1] = 9; return ids if ids[0] % 2 else []")
    data = loader(1, grain_train_files=tmp_path / "ids", tokenize_train_data=False, **mine)
    assert sorted(documents(read(data))) == [[1, 9, 8], [3, 9, 8]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "line 4: mine: it must return a list or a 1-D array of token ids, and returned None"),
        ("return ids / 2", "line 4: .* an array of float64"),
        ("return [ids, ids]", r"line 4: .* with the shape \(2, 17\)"),
        ("return [ids, [1]]", "line 4: mine: it must return a list"),
        ("return [1, 264]", "line 4: mine: it returned the id 264, outside vocab_size=264"),
        ("return [1, -1]", "line 4: mine: it returned the id -1"),
        ("return ids[99]", "line 6: IndexError"),
    ],
)
def test_a_faulty_transform_is_named_by_file_and_line(body, message, files, tmp_path):
    with pytest.raises(InputError, match=f"mine.py, {message}"):
        read(loader(1, **files, **plugin(tmp_path, body)), 1)


def test_data_without_plain_documents_is_refused(files, tmp_path):
    np.arange(200, dtype="<u2").tofile(tmp_path / "tokens")
    web = {"path": files["grain_train_files"], "weight": 1}
    cases = {
        "has none with dataset_type=synthetic": {"dataset_type": "synthetic"},
        "has none with dataset_type=olmo_grain": {
            "dataset_type": "olmo_grain",
            "olmo_train_files": tmp_path / "tokens",
        },
        "cannot rewrite chats, which has conversations": mixture(tmp_path, web=web, chats=web | {"use_sft": True}),
    }
    for message, settings in cases.items():
        with pytest.raises(InputError, match=rf"document_transforms=\[fill_in_the_middle\] .*{message}"):
            loader(1, **settings, **FIM)


def test_inspect_data_counts_and_shows_the_transformed_documents(files, tmp_path, capsys):
    settings = TINY | TEXT | files | FIM | {"fim_rate": 1, "report_file": tmp_path / "report.json"}
    inspect_data.main([None, *arguments(**settings, inspect_step=0)])
    assert "<258>" in capsys.readouterr().out
    (source,) = json.loads((tmp_path / "report.json").read_text())["sources"].values()
    assert source["tokens"] == 200 * (15 + 3 + 1)  # The bytes, the sentinels and EOS are predicted.


def test_the_examples_config_reads_data_from_the_repositorys_root(monkeypatch):
    monkeypatch.chdir(ROOT)
    batches = read(Loader(initialize([None, str(EXAMPLE / "run.yml")]), "train", 4))
    assert len(batches) > 20 and any(MID in batch.inputs for batch, _ in batches)
