import base64
import io
import json
from functools import partial

import numpy as np
import pytest
import sentencepiece

from maxtext.data.loader import Loader
from maxtext.data.readers import blocks
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.utils import formats
from tests.utils.test_helpers import tiny_config

BOS, EOS = 256, 257
FILES = {
    "a b.JSONL.GZ": ("jsonl", formats.jsonl),
    "a.jsonl.zst": ("jsonl", formats.jsonl),
    "a.parquet": ("parquet", formats.parquet),
    "a.tfrecord": ("tfrecord", formats.tfrecord),
    "a.array_record": ("arrayrecord", formats.arrayrecord),
    "grouped.array_record": ("arrayrecord", partial(formats.arrayrecord, group=4)),
    "a.bin": ("mmap", formats.mmap),
}


def texts(seed, count=14):
    """Some are empty, and some longer than a row."""
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list('ab é\n"\\字😀'), size)) for size in random.integers(0, 25, count)]


def ids(documents):
    return [[BOS, *text.encode(), EOS] for text in documents if text]


def rows(cursor=None, **settings):
    loader = Loader(tiny_config(**{"dataset_type": "grain", "tokenizer_type": "bytes"} | settings), "train", 1)
    return [(x.targets[x.loss_mask].tolist(), x.segments.tolist(), after) for x, after in loader.batches(cursor or {})]


def read(name, folder, **settings):
    return rows(grain_file_type=FILES[name][0], grain_train_files=folder / name, **settings)


def from_plain_lines(folder, documents):
    formats.jsonl(folder / "plain.jsonl", documents)
    return rows(grain_file_type="jsonl", grain_train_files=folder / "plain.jsonl")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FILES)
def test_the_same_documents_give_the_same_rows_as_text_or_ids(name, seed, tmp_path):
    kind, write = FILES[name]
    wanted = from_plain_lines(tmp_path, texts(seed))
    assert sorted(x for row, *_ in wanted for x in row) == sorted(x for each in ids(texts(seed)) for x in each[1:])
    write(tmp_path / name, ids(texts(seed)), "ids")
    assert read(name, tmp_path, tokenize_train_data=False, train_data_columns="ids") == wanted
    if kind != "mmap":
        write(tmp_path / name, texts(seed), "body")
        assert read(name, tmp_path, train_data_columns="body") == wanted


def test_tfds_and_hugging_face_data_sets_give_them_too(tmp_path):
    import datasets

    documents = texts(0)
    wanted = from_plain_lines(tmp_path, documents)
    formats.tfds(tmp_path / "tf", documents)
    formats.tfds(tmp_path / "array", documents, formats.arrayrecord, "array_record")
    assert rows(dataset_type="tfds", dataset_path=tmp_path / "tf") == wanted
    assert rows(dataset_type="tfds", dataset_path=tmp_path / "array", dataset_name="c4/en") == wanted
    with pytest.raises(InputError, match=r"train_split=test .*\['train'\]"):
        rows(dataset_type="tfds", dataset_path=tmp_path / "tf", train_split="test")

    (tmp_path / "set").mkdir()
    formats.parquet(tmp_path / "set/train-0.parquet", documents)
    (tmp_path / "list.json").write_text(json.dumps([{"text": text} for text in documents]))
    datasets.Dataset.from_dict({"text": documents}).save_to_disk(tmp_path / "saved")
    for path, files in [
        ("parquet", tmp_path / "set/*"),
        ("json", tmp_path / "plain.jsonl"),
        ("json", tmp_path / "list.json"),
        (tmp_path / "set", ""),
        (tmp_path / "saved", ""),
    ]:
        assert rows(dataset_type="hf", hf_path=path, hf_train_files=files) == wanted
    with pytest.raises(InputError, match=r"hf_path=.*split test"):
        rows(dataset_type="hf", hf_path=tmp_path / "set", train_split="test")
    for problem, settings in [
        ("takes a slice", {"hf_path": "parquet", "hf_train_files": tmp_path / "set/*", "train_split": "train[:50%]"}),
        ("takes a slice", {"train_split": "train[:5]"}),
        ("hf_train_files cannot choose", {"hf_train_files": "data-0*"}),
        ("single split", {"hf_eval_split": "test", "eval_interval": 1}),
    ]:
        with pytest.raises(InputError, match=problem):
            rows(**{"dataset_type": "hf", "hf_path": tmp_path / "saved"} | settings)


@pytest.mark.parametrize("name", ["a.parquet", "a.array_record", "grouped.array_record"])
def test_a_large_set_is_read_in_blocks_whole_and_resumably(name, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SMALL_BYTES", 0)
    monkeypatch.setattr(blocks, "TOGETHER", 2)
    monkeypatch.setattr("maxtext.data.streams.WINDOW_DOCUMENTS", 1)
    FILES[name][1](tmp_path / name, [chr(65 + number) for number in range(20)])
    whole = read(name, tmp_path, num_epoch=2)
    order = [row[0] - 65 for row, *_ in whole]
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20)) != order[:20] != order[20:]
    assert read(name, tmp_path, num_epoch=2, cursor=whole[24][2]) == whole[25:]


@pytest.mark.parametrize("name", FILES)
def test_damage_is_named_or_harmless_and_never_a_traceback(name, tmp_path):
    FILES[name][1](tmp_path / name, ids(texts(0)), "ids")
    settings, random = {"tokenize_train_data": False, "train_data_columns": "ids"}, np.random.default_rng(0)
    wanted, file = read(name, tmp_path, **settings), tmp_path / name.replace(".bin", ".idx")
    whole = file.read_bytes()
    for place in random.integers(1, min(len(whole), 1500), 12):
        file.write_bytes(whole[:place])
        with pytest.raises(InputError, match=file.stem):
            read(name, tmp_path, **settings)
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x50]) + whole[place + 1 :])
        try:
            found = read(name, tmp_path, **settings)
        except InputError as error:
            assert file.stem in str(error)
        else:
            assert found == wanted or name in ("a.parquet", "a.bin", "a.jsonl.zst")  # These carry no checksum.


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet", "a.tfrecord", "a.array_record"])
def test_a_wrong_column_or_id_is_named_with_its_record(name, tmp_path):
    FILES[name][1](tmp_path / name, [[1, 2], [3, 264]], "ids")
    with pytest.raises(InputError, match=r"no field 'text'.*\['url', 'ids'\]; train_data_columns"):
        read(name, tmp_path)
    with pytest.raises(InputError, match="tokenize_train_data=false"):
        read(name, tmp_path, train_data_columns="ids")
    with pytest.raises(InputError, match=rf"{name}, \w+ 2, has the id 264, outside vocab_size=264"):
        read(name, tmp_path, train_data_columns="ids", tokenize_train_data=False)


@pytest.mark.parametrize(
    ("field", "message"),
    [("[" * 101 + "]" * 101, "nested more than 100"), ("[" * 10**6, "nested"), ("[1.5]", "ids"), ("[-1]", "id -1")],
    ids=range(4),
)
def test_records_past_the_limits_are_refused(field, message, tmp_path):
    (tmp_path / "a").write_text(f'{{"text": {field}}}')
    with pytest.raises(InputError, match=f"line 1, .*{message}"):
        rows(grain_file_type="jsonl", grain_train_files=tmp_path / "a", tokenize_train_data=False)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "<i8"])
def test_a_numpy_header_gives_the_type_and_is_no_token(dtype, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 11, dtype=dtype).reshape(2, 5))
    settings = {"olmo_train_files": tmp_path / "a.npy", "max_target_length": 5, "enable_data_shuffling": False}
    ((batch, _),) = Loader(tiny_config(dataset_type="olmo_grain", **settings), "train", 2).batches({})
    assert batch.inputs.tolist() == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    with pytest.raises(InputError, match="header lists"):
        Loader(tiny_config(dataset_type="olmo_grain", **settings), "train", 2)


def test_sentencepiece(tmp_path):
    model = io.BytesIO()
    options = {"model_type": "char", "vocab_size": 7, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["aaa bbc"]), model_writer=model, **options)
    (tmp_path / "model").write_bytes(model.getvalue())
    inner = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("ab c")
    assert Tokenizer(tiny_config(tokenizer_path=tmp_path / "model")).documents(["ab c"])[0].tolist() == [1, *inner, 2]
    spelled = Tokenizer(tiny_config(tokenizer_path=tmp_path / "model", split_special_tokens=False))
    assert spelled.documents(["ab c</s>ab c"])[0].tolist() == [1, *inner, 2, *inner, 2]
    with pytest.raises(InputError, match=r"model makes ids up to 6, beyond vocab_size=5"):
        Tokenizer(tiny_config(tokenizer_path=tmp_path / "model", vocab_size=5))
    with pytest.raises(InputError, match="not a whole tiktoken file"):
        Tokenizer(tiny_config(tokenizer_path=tmp_path / "model", tokenizer_type="tiktoken"))


def test_tiktoken_splits_numbers_as_its_style_does(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"34"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens))
    (tmp_path / "ranks").write_text("\ufeff" + "".join(lines) + "\r\n", "utf-8")
    settings = {"tokenizer_type": "tiktoken", "tokenizer_path": tmp_path / "ranks"}
    for style, wanted in {"gpt2": [49, 50, 256, 257], "llama3": [257, 49, 50, 51, 52, 258]}.items():
        assert Tokenizer(tiny_config(**settings, tiktoken_style=style)).documents(["1234"])[0].tolist() == wanted
    spelled = Tokenizer(tiny_config(**settings, tiktoken_style="gpt2", split_special_tokens=False))
    assert spelled.documents(["34<|endoftext|>1"])[0].tolist() == [256, 257, 49, 257]
    (blank,) = Tokenizer(tiny_config(**settings, tiktoken_style="gpt2")).documents(["a" + " " * 1_100_000 + "b"])
    assert len(blank) == 1_100_003
    with pytest.raises(InputError, match=r"257 ranks.*tiktoken_style"):
        Tokenizer(tiny_config(**settings))
