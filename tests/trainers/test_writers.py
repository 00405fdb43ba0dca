from pathlib import Path

import pytest
from tensorboardX import event_file_writer
from tensorboardX.proto.event_pb2 import Event, SessionLog

from maxtext.errors import RunError
from maxtext.metrics.writers import all_writers
from tests.utils.test_helpers import tiny_config


def writers(folder, first_step):
    config = tiny_config(enable_tensorboard=True, base_output_directory=folder, run_name="run", log_period=10**6)
    return all_writers(config, first_step, 1)


def test_a_resumed_runs_events_replace_those_from_its_first_step(tmp_path):
    with writers(tmp_path, 7) as write:
        write(7, {"perf/seconds": 1.5})
    (file,) = (tmp_path / "run/tensorboard").iterdir()
    data, events = file.read_bytes(), []
    while data:  # A TFRecord is 8 bytes of length, a checksum, the message and another checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12:end]))
        data = data[end + 4 :]
    version, start, scalar = events
    assert (version.file_version, start.step, start.session_log.status) == ("brain.Event:2", 7, SessionLog.START)
    assert [(scalar.step, each.tag, each.simple_value) for each in scalar.summary.value] == [(7, "perf/seconds", 1.5)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("steps", [1, 5000], ids=["at the end", "between flushes"])
def test_a_full_disk_under_tensorboard_is_an_error(steps, tmp_path, monkeypatch):
    original = event_file_writer.RecordWriter
    monkeypatch.setattr(event_file_writer, "RecordWriter", lambda path: original("/dev/full"))
    with pytest.raises(RunError, match="No space left"), writers(tmp_path, 1) as write:
        for step in range(1, 1 + steps):
            write(step, {"perf/seconds": 1.5})
