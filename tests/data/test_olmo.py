import gzip
import json

import numpy as np
import pytest

from maxtext.data.instance_filter import is_repetitive
from maxtext.data.loader import Loader
from maxtext.errors import InputError
from maxtext.evaluation.perplexity_sets import PerplexitySets
from tests.utils.test_helpers import GOLDENS, tiny_config

EOS = 9


def test_the_filter_agrees_with_a_search_for_repeats():
    random = np.random.default_rng(0)
    verdicts = set()
    for row in random.integers(3, size=(300, 20)):
        text = bytes(row.tolist())
        found = any(len(text[i : i + p]) == p and text[i : i + p] * 3 in text for p in (2, 3, 4) for i in range(20))
        assert is_repetitive(row, 2, 4, 3) == found
        verdicts.add(found)
    assert verdicts == {True, False}


# Row 0 of four rows of 8 is masked. Two dense ranks have 8 + 7 and 7 + 7 positions, and each weighs a half.
@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1 / 21] * 4),
        ({"loss_divisor": "olmo_core", "num_experts": 2}, [1 / 28] * 4),
        ({"loss_divisor": "olmo_core", "olmo_data_parallel_ranks": 2}, [1 / 30, 1 / 28, 1 / 30, 1 / 28]),
    ],
)
def test_the_divisors_of_masked_rows(settings, factors, tmp_path):
    np.concatenate([np.full(8, 5), np.arange(24)]).astype("<u2").tofile(tmp_path / "a.npy")
    data = {"dataset_type": "olmo_grain", "olmo_train_files": tmp_path / "a.npy", "enable_data_shuffling": False}
    config = tiny_config(**data, **settings, max_target_length=8, olmo_ngram_max_count=4)
    ((batch, _),) = Loader(config, "train", 4).batches({})
    assert batch.loss_mask.sum(1).tolist() == [0, 7, 7, 7]
    np.testing.assert_allclose(batch.weight / batch.share.sum(), factors, rtol=1e-6)


def test_maxtexts_index_with_remapped_paths(tmp_path):
    np.arange(70, dtype="<u4").tofile(tmp_path / "a.npy")
    index = {"format_version": "1", "sequence_length": 32, "dtype": "uint32"}
    (tmp_path / "index.json").write_text(json.dumps(index | {"files": [{"path": "gs://b/a.npy", "n_tokens": 70}]}))
    data = {"dataset_type": "olmo_grain", "olmo_index_path": tmp_path / "index.json", "enable_data_shuffling": False}
    with pytest.raises(InputError, match=r"gs://b/a\.npy.*olmo_path_remap_from"):
        Loader(tiny_config(**data), "train", 2)
    data |= {"olmo_path_remap_from": "gs://b", "olmo_path_remap_to": tmp_path}
    ((batch, _),) = Loader(tiny_config(**data), "train", 2).batches({})
    assert batch.inputs.ravel().tolist() == list(range(64))
    with pytest.raises(InputError, match="Set max_target_length=32"):
        Loader(tiny_config(**data, max_target_length=16), "train", 2)
    np.arange(69, dtype="<u4").tofile(tmp_path / "a.npy")
    with pytest.raises(InputError, match="lists 70 tokens"):
        Loader(tiny_config(**data), "train", 2)
    (tmp_path / "index.json").write_text(json.dumps(index | {"files": [{"path": None, "n_tokens": 70}]}))
    with pytest.raises(InputError, match="is not an index"):
        Loader(tiny_config(dataset_type="olmo_grain", olmo_index_path=tmp_path / "index.json"), "train", 2)


def sets(files, **settings):
    defaults = {"olmo_ppl_eval_interval": 1, "eos_token_id": EOS, "max_target_length": 4}
    return PerplexitySets(tiny_config(olmo_ppl_eval_files=files, **defaults | settings), 2)


def test_documents_end_at_eos_or_where_the_sidecar_says(tmp_path):
    path = tmp_path / "web" / "val" / "part-0.npy"
    path.parent.mkdir(parents=True)
    np.array([1, EOS, EOS, 2, 3, 4, 5, 6, EOS, 7, 8], "<u2").tofile(path)
    found = sets(path)
    assert [document.tolist() for document in found.sets["web"]] == [[1, EOS], [EOS], [2, 3, 4, 5]]
    assert [(batch.loss_mask.sum(), batch.share.sum()) for batch in found.batches("web")] == [(1, 3), (3, 4)]

    path.with_suffix(".csv.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf0,3,id,x\r\n\r\n3,11,id,y\r\n"))
    whole = sets(f"mine={path}", max_target_length=8).sets["mine"]
    assert [len(document) for document in whole] == [3, 8]
    assert len(sets(path, olmo_ppl_eval_boundaries="eos").sets["web"]) == 3
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(b"0,12\n"))
    with pytest.raises(InputError, match=r"csv\.gz, line 1"):
        sets(path)


def test_olmo_cores_last_batch_is_dropped_only_on_request():
    case = GOLDENS / "replay/olmo3"
    left_out = json.loads((case / "expected.json").read_text())["eval_with_batch_of_10"]["documents_left_out"]

    def documents(**settings):
        found = sets(case / "eval/*.npy", eos_token_id=255, max_target_length=64, **settings)
        return [document.tolist() for name in ("alpha", "beta") for document in found.sets[name]]

    assert len(documents()) == 24
    wanted = [document for index, document in enumerate(documents()) if index not in left_out]
    assert documents(olmo_ppl_eval_drop_last_batch=10) == wanted


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (None, "no file matches"),
        (np.array([], "<u2"), "has 0 tokens"),
        (np.array([1, 2, 3], "<u2"), "no EOS"),
        (np.tile(np.array([1, EOS], "<u4"), 20), "wider olmo_token_dtype"),
        (np.tile(np.array([1, EOS], "u1"), 20), "correct olmo_token_dtype"),
    ],
)
def test_bad_sets_are_refused(tokens, message, tmp_path):
    if tokens is not None:
        tokens.tofile(tmp_path / "a.npy")
    with pytest.raises(InputError, match=message):
        sets(tmp_path / "a.npy")
