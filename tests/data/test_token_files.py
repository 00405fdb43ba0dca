import json

import numpy as np
import pytest

from maxtext.data.loader import Loader
from maxtext.data.readers import token_files
from maxtext.errors import InputError
from tests.utils.test_helpers import GOLDENS, tiny_config

ORDERS = json.loads((GOLDENS / "replay/order.json").read_text())["settings"]


def loader(files, size=2, **settings):
    return Loader(tiny_config(dataset_type="olmo_grain", olmo_train_files=files, **settings), "train", size)


@pytest.mark.parametrize("case", ORDERS)
def test_the_order_is_that_of_olmo_cores_loader(case, tmp_path):
    for index, count in enumerate(case["file_tokens"]):
        (10000 * index + np.arange(count)).astype(case["token_dtype"]).tofile(tmp_path / f"{index}.npy")
    source = loader(
        tmp_path / "*.npy",
        case["global_batch_size"],
        conventions="olmo_core",
        vocab_size=65536,
        olmo_token_dtype=case["token_dtype"],
        max_target_length=case["sequence_length"],
        data_shuffle_seed=case["seed"],
        enable_data_shuffling=case["shuffle"],
        olmo_max_target_sequence_length=case["max_target_sequence_length"],
        num_epoch=case["epoch"],
    )
    firsts = [batch.inputs[:, 0].tolist() for batch, _ in source.batches({})]
    assert len(firsts) == case["epoch"] * len(case["first_tokens"])
    assert firsts[-len(case["first_tokens"]) :] == case["first_tokens"]


def test_rows_are_shifted_within_themselves_and_resume_from_a_cursor(tmp_path):
    np.arange(14, dtype="<u2").tofile(tmp_path / "a.npy")
    settings = {"max_target_length": 4, "enable_data_shuffling": False}
    (first, cursor), _ = loader(tmp_path / "a.npy", **settings).batches({})
    assert first.targets[first.loss_mask].tolist() == [1, 2, 3, 5, 6, 7]
    ((last, _),) = loader(tmp_path / "a.npy", **settings).batches(cursor)
    assert last.targets[last.loss_mask].tolist() == [9, 10, 11]


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (np.arange(200, dtype="<u2").tobytes(), "uint32", r"a.npy read as uint32 has the id \d+ .*olmo_token_dtype"),
        (np.arange(200, dtype="<u4").tobytes(), "uint16", "wider olmo_token_dtype"),
        (np.arange(300, dtype="<u2").tobytes(), "auto", "id 299 at token 299, beyond vocab_size=264"),
        (b"abc", "uint16", "whole number"),
        (b"some plain text " * 30, "uint16", "holds text"),
        (b"", "uint16", "no file of max_target_length"),
    ],
    ids=range(6),
)
def test_bad_files_are_refused_at_the_start(content, dtype, message, tmp_path):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(InputError, match=message):
        loader(tmp_path / "a.npy", olmo_token_dtype=dtype)


def test_a_bad_id_between_the_samples_is_caught_in_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "SAMPLE_TOKENS", 4)
    np.where(np.arange(640) == 630, 999, 7).astype("<u2").tofile(tmp_path / "a.npy")
    source = loader(tmp_path / "a.npy")
    with pytest.raises(InputError, match="id 999 at token 630"):
        list(source.batches({}))
