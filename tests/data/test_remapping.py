"""Files that change between runs, bad records, and files as people have them."""

import bz2
import json
import lzma
import re
from collections import Counter

import pytest

from maxtext.data.data_change import after_change
from maxtext.data.mixing import remapping
from maxtext.data.readers import blocks
from maxtext.data.readers.files import zstd
from maxtext.errors import DataRanOut, InputError
from tests.utils import formats
from tests.utils.sources import TEXT, loader, numbered, read, texts
from tests.utils.test_helpers import column, records, train, write_documents


class Run:
    """Reads on from where it was, as a resume with allow_data_change=true does."""

    def __init__(self, size, **settings):
        self.size, self.settings, self.saved, self.cursor, self.seen = size, settings, None, {}, []

    def read(self, count=None):
        data = loader(self.size, **self.settings)
        if self.saved:
            identity, cursor = remapping.carried_over(*self.saved, self.cursor, data)
            self.cursor = after_change(identity, cursor, data.identity)
        self.saved = json.loads(json.dumps([data.identity, remapping.described(data)]))
        batches = read(data, count, self.cursor)
        self.cursor, self.seen = batches[-1][1], self.seen + [int(text) for text in texts(batches)]
        return self.seen


@pytest.mark.parametrize("deleted", [39_000, 70])
@pytest.mark.slow
def test_a_file_that_lost_a_line_goes_on_from_where_it_was(deleted, tmp_path):
    run = Run(1024, grain_train_files=numbered(tmp_path / "a", range(40_000)), packing=False, max_target_length=8)
    before = set(run.read(33))
    numbered(tmp_path / "a", (number for number in range(40_000) if number != deleted))
    after = run.read()[len(before) :]
    # The order is kept, so only the documents around the deleted one can be mistaken for their neighbours.
    assert len(before & set(after)) <= 20 and len(before | set(after)) >= 40_000 - 20 and deleted not in after


@pytest.mark.parametrize(
    "settings",
    [{}, {"document_streams": 2}, {"grain_file_type": "parquet"}, {"grain_file_type": "parquet", "large": True}],
)
def test_a_glob_that_gains_shards_reads_each_document_once_an_epoch(settings, tmp_path, monkeypatch, capsys):
    def shard(name, numbers):
        write = formats.parquet if "grain_file_type" in settings else formats.jsonl
        write(tmp_path / name, [f"{number:7}" for number in numbers])

    if settings.pop("large", False):
        monkeypatch.setattr(blocks, "SMALL_BYTES", 0)
    shard("b", range(1000, 1300))
    run = Run(4, grain_train_files=tmp_path / "?", num_epoch=2, max_target_length=16, **settings)
    run.read(3)
    shard("a", range(2000, 2100))
    run.read(3)
    shard("c", range(3000, 3050))
    run.read(2)
    assert "keeps its place in epoch 1. 0 of its documents or sequences are gone, and 50 new" in capsys.readouterr().err
    assert Counter(run.read()) == Counter([*range(1000, 1300), *range(2000, 2100), *range(3000, 3050)] * 2)


def test_one_source_of_a_mixture_is_edited_and_the_batches_stay_the_same(tmp_path):
    a, b = numbered(tmp_path / "a", range(1000, 1300)), numbered(tmp_path / "b", range(2000, 2300))
    settings = {"grain_train_files": f"{a},1;{b},1", "mixture_unit": "tokens"}
    wanted, run = Run(4, **settings).read(), Run(4, **settings)
    done = len(run.read(5))
    wrong = next(number for number in wanted[done:] if number >= 2000)
    numbered(b, (9999 if number == wrong else number for number in range(2000, 2300)))
    assert run.read() == [9999 if number == wrong else number for number in wanted]


def test_a_file_that_was_replaced_starts_from_its_beginning_and_the_run_says_so(tmp_path, capsys):
    run = Run(4, grain_train_files=numbered(tmp_path / "a", range(1000, 1100)))
    done = len(run.read(2))
    numbered(tmp_path / "a", range(2000, 2100))
    assert sorted(run.read()[done:]) == list(range(2000, 2100))
    assert "is new to this run, and starts from its beginning" in capsys.readouterr().err


def test_a_run_whose_data_ran_out_goes_on_with_a_new_shard_and_another_batch(tmp_path):
    numbered(tmp_path / "a.jsonl", range(8), width=31)
    settings = TEXT | {"grain_train_files": tmp_path / "*.jsonl", "base_num_decoder_layers": 1, "document_streams": 2}
    settings |= {"metrics_file": tmp_path / "metrics"}
    with pytest.raises(DataRanOut):
        train(tmp_path, **settings)
    numbered(tmp_path / "b.jsonl", range(10, 19), width=31)
    settings |= {"metrics_file": tmp_path / "out/metrics.jsonl", "document_streams": "auto", "per_device_batch_size": 3}
    with pytest.raises(InputError, match="allow_data_change=true"):
        train(tmp_path, **settings)
    with pytest.raises(DataRanOut, match="after 5 of 6"):
        train(tmp_path, **settings, allow_data_change=True)
    assert column(records(tmp_path / "out"), f"data/{tmp_path}/*.jsonl/epochs") == [11 / 17, 14 / 17, 1]


def test_bad_records_are_skipped_and_counted_up_to_the_limit(tmp_path, capsys):
    lines = ['{"text": "1"}', "{", '{"text": null}', '{"txt": "2"}', '{"text": "\\ud83d"}', '{"text": "3"}']
    (tmp_path / "a").write_text("\n".join(lines))
    for _ in ("indexing", "with the index"):
        assert sorted(texts(read(loader(1, grain_train_files=tmp_path / "a", max_bad_records=3)))) == ["1", "3"]
        assert re.findall(r"bad record (\d) of max_bad_records=3: .*line (\d)", capsys.readouterr().err) == [
            *zip("123", "245", strict=True)
        ]
    with pytest.raises(InputError, match=r"line 5, has the escape \\ud83d .* more than max_bad_records=2"):
        loader(1, grain_train_files=tmp_path / "a", max_bad_records=2)
    with pytest.raises(InputError, match=r"line 2, is not valid JSON.* max_bad_records skips it"):
        loader(1, grain_train_files=tmp_path / "a")


def test_a_large_set_meets_its_nulls_and_bad_records_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SMALL_BYTES", 0)
    formats.parquet(tmp_path / "a", [b"1", None, b"\xff", b"2"])
    settings = {"grain_train_files": tmp_path / "a", "grain_file_type": "parquet", "num_epoch": 2}
    data = loader(1, **settings, max_bad_records=1)
    assert sorted(texts(read(data))) == ["1", "1", "2", "2"] and len(data.sources.bad_records.problems) == 1


def long_window(content):
    """Written as a stream, a frame states the window that it was asked for."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(content) + compressor.flush()


@pytest.mark.parametrize(("suffix", "pack"), [("XZ", lzma.compress), ("bz2", bz2.compress), ("zst", long_window)])
def test_compressed_files_are_read_and_a_cut_one_is_named(suffix, pack, tmp_path):
    content, path = pack(numbered(tmp_path / "plain", range(50)).read_bytes()), tmp_path / f"a.jsonl.{suffix}"
    path.write_bytes(content)
    assert texts(read(loader(1, grain_train_files=path))) == texts(
        read(loader(1, grain_train_files=tmp_path / "plain"))
    )
    for damaged in (content[:-9], b"nothing of the kind"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"is not a whole (xz|bzip2|zstd) file"):
            loader(1, grain_train_files=path)


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("length", [4, 60])
def test_an_edit_inside_the_open_window_moves_no_other_document(streams, length, tmp_path):
    documents = [str(number).ljust(5 + number * 7 % 50) for number in range(600)]
    path = write_documents(tmp_path / "a", documents)
    run = Run(4, grain_train_files=path, document_streams=streams, max_target_length=64)
    run.read(30)
    write_documents(path, [*documents[:100], "100".ljust(length), *documents[101:]])
    assert sorted(run.read()) == [*range(600)]


def test_documents_that_got_shorter_in_the_open_window_get_a_warning(tmp_path, capsys):
    path = numbered(tmp_path / "a", range(40), width=15)  # With BOS and EOS, each fills a sequence.
    run = Run(4, grain_train_files=path, max_target_length=16)
    run.read(1)
    run.read(1)
    assert "changed in length" not in capsys.readouterr().err
    write_documents(path, [str(number).ljust(3 if number in (20, 30) else 15) for number in range(40)])
    assert sorted(run.read()) == [*range(40)]
    assert re.search(r"2 document\(s\) have changed in length.* next 32 sequence", capsys.readouterr().err)
