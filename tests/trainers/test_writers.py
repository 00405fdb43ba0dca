import json
import os
from pathlib import Path

import pytest
from tensorboardX import event_file_writer
from tensorboardX.proto.event_pb2 import Event, SessionLog

from maxtext.errors import InputError, RunError
from maxtext.metrics.json_lines import MetricsFile, json_lines
from maxtext.metrics.writers import all_writers
from tests.utils.storage_faults import failing
from tests.utils.test_helpers import tiny_config


def writers(folder, first_step):
    config = tiny_config(enable_tensorboard=True, base_output_directory=folder, run_name="run", log_period=10**6)
    return all_writers(config, first_step, 1)


def test_a_resumed_runs_events_replace_those_from_its_first_step(tmp_path):
    with writers(tmp_path, 7) as write:
        write(7, {"time": 1798765432.125, "perf/seconds": 1.5})
    (file,) = (tmp_path / "run/tensorboard").iterdir()
    data, events = file.read_bytes(), []
    while data:  # A TFRecord is 8 bytes of length, a checksum, the message and another checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12:end]))
        data = data[end + 4 :]
    version, start, scalar = events
    assert (version.file_version, start.step, start.session_log.status) == ("brain.Event:2", 7, SessionLog.START)
    assert [(scalar.step, each.tag, each.simple_value) for each in scalar.summary.value] == [(7, "perf/seconds", 1.5)]
    assert scalar.wall_time == 1798765432.125


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("steps", [1, 5000], ids=["at the end", "between flushes"])
def test_a_full_disk_under_tensorboard_is_an_error(steps, tmp_path, monkeypatch):
    original = event_file_writer.RecordWriter
    monkeypatch.setattr(event_file_writer, "RecordWriter", lambda path: original("/dev/full"))
    with pytest.raises(RunError, match="No space left"), writers(tmp_path, 1) as write:
        for step in range(1, 1 + steps):
            write(step, {"perf/seconds": 1.5})


def record(step, name="run"):
    return json.dumps({"step": step, "run_name": name, "time": 1798765432.125, "loss": 1.5}) + "\n"


def metrics(path, first_step):
    return json_lines(tiny_config(run_name="run", metrics_file=path), first_step)


@pytest.mark.parametrize("first_step", [0, 1, 9])
@pytest.mark.parametrize(
    "content",
    [
        record(0, "other") + record(1, "other"),
        record(0) + record(1) + record(0, "other"),
        record(0, "run2")[:-9],
        '{"step": 1, "text": "a document"}\n',
        '{"step": 1, "text": "a docum',
        "\nmy only copy of a book\n",
        record(0) + record(1) + "my own remark\n",
    ],
)
def test_what_this_run_did_not_write_is_never_cut(content, first_step, tmp_path):
    (path := tmp_path / "m").write_text(content)
    with pytest.raises(InputError, match="Give another path"), metrics(path, first_step):
        pass
    assert path.read_text() == content and len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("tail", ["", "\n", "\0\0\0", '{"st', record(3)[:-1], record(3)[:-4], record(3)[:20] + "\0"])
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_resume_cuts_its_own_file_back(tail, start, newline, tmp_path):
    lines = [record(step).replace("\n", newline) for step in range(3)]
    (path := tmp_path / "m").write_bytes((start + "".join(lines) + tail).encode())
    with metrics(path, 2) as write:
        write(2, {"time": 1798765432.125, "loss": 1.5})
    assert path.read_bytes().decode() == start + lines[0] + lines[1] + record(2)
    assert len(os.listdir(tmp_path)) == 1


def test_a_run_that_starts_again_keeps_a_copy_and_a_live_one_is_left_alone(tmp_path):
    (path := tmp_path / "m").write_text(record(0) + record(1))
    with metrics(path, 0) as write:
        write(0, {"time": 1798765432.125, "loss": 1.5})
        with pytest.raises(InputError, match="Another job"), metrics(path, 0):
            pass
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == [record(0), record(0) + record(1)]


def test_records_that_a_mount_did_not_take_go_with_later_ones(tmp_path, monkeypatch, capsys):
    with metrics(tmp_path / "m", 0) as write:
        write(0, {"a": 1})
        file = write.__self__.file
        with monkeypatch.context() as patch:
            patch.setattr(file, "write", failing(file.write, bool))
            for step, values in ((0, {"b": 2}), (1, {"a": 3}), (1, {"b": 4})):
                write(step, values)
    found = [json.loads(line) for line in (tmp_path / "m").read_text().splitlines()]
    assert [(row["step"], row["a"], row["b"]) for row in found] == [(0, 1, 2), (1, 3, 4)]
    assert all(row["time"] > 1e9 for row in found)
    assert capsys.readouterr().err.count("warning") == 1


def test_tensorboard_goes_on_in_a_new_file_after_a_failed_upload(tmp_path, monkeypatch, capsys):
    with writers(tmp_path, 0) as write:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing(os.fsync, bool))
            write(0, {"perf/lost": 1.5})
        write(10**6, {"perf/kept": 1.5})
    _, later = sorted((tmp_path / "run/tensorboard").iterdir())
    assert b"perf/kept" in later.read_bytes() and "TensorBoard will lack" in capsys.readouterr().err


def test_another_programs_metrics_in_the_runs_folder_stay(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text(theirs := '{"step": 1, "loss": 2.5}\n')
    with pytest.raises(InputError, match="something other than metrics"):
        MetricsFile(path, "run", 0, in_run=True)
    assert path.read_text() == theirs
    path.write_text('{"step": 0, "run_name": "renam')  # Our own, as a kill leaves it.
    MetricsFile(path, "run", 0, in_run=True).close()
    assert not path.read_text()
