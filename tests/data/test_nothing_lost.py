"""No document is lost, or read twice, without a word."""

import contextlib
import errno
import glob
import itertools
import json
import os
import shutil
import time

import numpy as np
import pytest

from maxtext.data.loader import Loader
from maxtext.data.readers import arrayrecord, blocks, megatron, paths
from maxtext.errors import InputError, Unavailable
from maxtext.storage import access, globs, hub
from maxtext.trainers.pre_train.stored_settings import with_stored_settings
from tests.data.test_formats import FILES, ids, read, rows, texts
from tests.utils.storage_faults import failing
from tests.utils.test_helpers import GOLDENS, tiny_config, write_documents

IDS = {"tokenize_train_data": False}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in ("a/1.x", "a/.2.x", "a/b/3 [1].x", "a.x", "a-b/1.x", ".hidden/1.x", "c/4.y", "with,comma"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_globs_match_as_pythons_do(tree):
    (tree / "link").symlink_to("a")
    (tree / "broken.x").symlink_to("nowhere")
    parts = ["*", "**", "a", "?.x", ".*", "[!b]*", "*.x", "1.x", "*[[]1].x"]
    for count in (1, 2, 3):
        for pattern in map("/".join, itertools.product(parts, repeat=count)):
            wanted = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
            assert [*map(str, globs.matches(pattern))] == wanted, pattern
    assert globs.matches(f"{tree}/c/../*.x") == [tree / "c/../a.x"]


def test_a_shard_whose_link_is_broken_is_not_passed_over(tree):
    (tree / "broken.x").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"files: \*\.x matches .*broken\.x, which is a broken link"):
        paths.expand("files", "*.x")
    assert [*map(str, paths.expand("files", "a.x*"))] == ["a.x"]


def test_a_folder_that_gives_no_answer_is_not_empty(tree, monkeypatch):
    monkeypatch.setattr(access, "retry_seconds", 0)
    monkeypatch.setattr(os, "scandir", failing(os.scandir, lambda folder: str(folder) == "a-b"))
    with pytest.raises(Unavailable, match="a-b: Input/output error"):
        paths.expand("files", "*/*.x")


@pytest.mark.parametrize(
    ("patterns", "repeat", "wanted", "said"),
    [
        ("a/*,*/1.x", False, "a/1.x a-b/1.x", "1 file(s) (a/1.x) again"),
        ("a/1.x,c/../a/1.x,link/*", False, "a/1.x", "2 file(s) (c/../a/1.x, link/1.x) again"),
        ("a/*,*/1.x", True, "a/1.x a-b/1.x a/1.x", "read as often"),
        ("a.x,a.x", False, "a.x a.x", "read as often"),
        ("with,comma", False, "with,comma", ""),
        (",".join(["a.x"] * 99), False, " ".join(["a.x"] * 99), "read as often"),
    ],
    ids=range(6),
)
def test_overlapping_patterns_list_a_file_once(patterns, repeat, wanted, said, tree, capsys):
    if "link" in patterns:
        (tree / "link").symlink_to("a")
    assert [*map(str, paths.expand("files", patterns, repeat=repeat))] == wanted.split()
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("patterns", "repeat"), [("a.idx,a.idx", False), ("a.idx,*.idx", True)])
def test_a_megatron_file_that_is_named_twice_is_read_once_as_the_note_says(patterns, repeat, tree, capsys):
    (tree / "a.idx").touch()
    assert [(str(index), str(data)) for index, data in megatron.pairs("files", patterns, repeat)] == [
        ("a.idx", "a.bin")
    ]
    assert capsys.readouterr().err == "note: files matches 1 file(s) (a.idx) again. Each file is read once\n"


def test_a_run_that_the_first_release_began_still_reads_a_file_twice(tree):
    settings = {"dataset_type": "grain", "grain_file_type": "text", "grain_train_files": "a.x,*.x"}
    settings |= {"tokenizer_type": "bytes", "base_output_directory": tree, "run_name": "run"}
    assert len(Loader(with_stored_settings(tiny_config(**settings)), "train", 1).sources[0]) == 1
    shutil.copytree(GOLDENS / "format1/run", tree / "run")
    assert len(Loader(with_stored_settings(tiny_config(**settings)), "train", 1).sources[0]) == 2


def test_a_name_that_stands_twice_is_refused(tmp_path):
    source = json.dumps({"path": str(write_documents(tmp_path / "a", ["a"])), "weight": 1})
    (tmp_path / "mix").write_text(f'{{"web": {source}, "web": {source}}}')
    with pytest.raises(InputError, match="'web' is given twice"):
        rows(grain_file_type="jsonl", grain_train_mixture_config_path=tmp_path / "mix")
    (tmp_path / "a").write_text('{"text": "a", "id": 1, "id": 2}\n{"text": "b", "text": "c"}\n')
    with pytest.raises(InputError, match="line 2, would lose a document"):
        rows(grain_file_type="jsonl", grain_train_files=tmp_path / "a")


@pytest.mark.parametrize("name", FILES)
def test_an_empty_shard_is_named(name, tmp_path, capsys):
    kind, write = FILES[name]
    write(tmp_path / name, [[1, 2]])
    write(tmp_path / f"empty{name}", [])
    assert len(rows(grain_file_type=kind, grain_train_files=f"{tmp_path}/*{name}", **IDS)) == 1
    assert f"gets nothing from 1 file(s) ({tmp_path}/empty{name})" in capsys.readouterr().err


def token_loader(files):
    return Loader(tiny_config(dataset_type="olmo_grain", olmo_train_files=files), "train", 1)


def test_a_token_file_without_a_row_is_named(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.arange(32))
    np.save(tmp_path / "b.npy", np.arange(31))
    (tmp_path / "c.npy").touch()
    token_loader(f"{tmp_path}/*")
    assert f"({tmp_path}/b.npy, {tmp_path}/c.npy), with fewer than 32 tokens" in capsys.readouterr().err


def edit(path, old, new, keep_time):
    before, content = path.stat(), path.read_bytes()
    time.sleep(0.02)  # A disk's clock moves in ticks.
    path.write_bytes(content.replace(old, new))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_that_keeps_size_and_time_is_indexed_again(tmp_path):
    path = write_documents(tmp_path / "a", ["ab", "c"])
    rows(grain_file_type="jsonl", grain_train_files=path)
    edit(path, b'ab"}\n{"text": "c', b'a"}\n{"text": "bc', keep_time=True)
    wanted = rows(grain_file_type="jsonl", grain_train_files=write_documents(tmp_path / "b", ["a", "bc"]))
    assert rows(grain_file_type="jsonl", grain_train_files=path) == wanted


@pytest.mark.parametrize(("keep_time", "code"), [(False, 2), (True, 42)])
@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.idx"])
def test_token_files_are_watched(name, keep_time, code, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(64))
    megatron.write(tmp_path / "a.idx", tmp_path / "a.bin", [np.array([1, 2, 3])], 264)
    config = tiny_config(dataset_type="grain", grain_file_type="mmap", grain_train_files=tmp_path / "a")
    loader = token_loader(tmp_path / name) if name == "a.npy" else Loader(config, "train", 1)
    edit(tmp_path / name, b"\2", b"\5", keep_time)
    with pytest.raises(InputError, match=f"{name} has changed since the run began") as raised:
        next(loader.batches({}))
    assert raised.value.exit_code == code


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_reset_in_any_read_is_tried_again_and_then_exits_42(name, large, tmp_path, monkeypatch):
    FILES[name][1](tmp_path / name, ids(texts(0, count=5)))
    monkeypatch.setattr(blocks, "SMALL_BYTES", 0 if large else 2**20)
    monkeypatch.setattr(access, "FIRST_PAUSE", 0)
    wanted, calls, pread, opened = read(name, tmp_path, **IDS), itertools.count(), os.pread, arrayrecord._open

    def fail(when):
        def flaky(file):
            if when(file):
                raise RuntimeError("read() failed: Input/output error")
            return opened(file)

        monkeypatch.setattr(os, "pread", failing(pread, when, errno.ECONNRESET))
        monkeypatch.setattr(arrayrecord, "_open", flaky)
        (tmp_path / name).touch()  # So that it is indexed again.

    fail(lambda _: next(calls) % 2 == 0)
    assert read(name, tmp_path, **IDS) == wanted and next(calls) > 1
    fail(lambda _: True)
    monkeypatch.setattr(access, "retry_seconds", 0)  # So that it is put back.
    with pytest.raises(Unavailable, match=r"reset by peer|Input/output error"):
        read(name, tmp_path, **IDS, storage_retry_seconds=0)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(503, Unavailable), ("reset", Unavailable), (403, InputError), ("offline", InputError), (404, None)],
)
def test_only_a_hub_that_gives_no_answer_is_worth_a_restart(fault, raised, monkeypatch):
    import huggingface_hub
    from huggingface_hub import errors

    def download(*arguments, **options):
        reason = {"offline": errors.OfflineModeIsEnabled, "reset": ConnectionResetError}.get(fault, OSError)()
        reason.response = type("Response", (), {"status_code": fault}) if isinstance(fault, int) else None
        raise errors.LocalEntryNotFoundError("not in the cache") from reason

    monkeypatch.setattr(access, "retry_seconds", 0)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(raised) if raised else contextlib.nullcontext():
        assert hub.locate("hf://org/name", "config.json") is None
