"""Runs two hosts, of which one reads its data slowly. As a program, this file is such a host."""

import socket
import sys
import time

import pytest

from maxtext.monitoring import heartbeat, stragglers
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import column, records, run_arguments

DELAY = 0.03


@pytest.mark.cpu_only
def test_the_first_host_names_the_slow_one_and_counts_its_delay_as_waiting_for_data(tmp_path):
    words = run_arguments(tmp_path, steps=18, base_num_decoder_layers=1, enable_checkpointing=False)
    with Hosts(2, words, tmp_path, program=("-m", "end_to_end.test_slow_host")) as job:
        assert job.codes() == [0, 0], job.outputs()
    name, last = f"host {socket.gethostname()} (process 1)", heartbeat.read(tmp_path / "run")
    assert job.output().count(f"warning: {name} keeps the others waiting") == 1 and name in last.slow_host
    waits = column(records(tmp_path), "perf/data_wait_seconds")
    assert min(waits[:-1]) >= DELAY  # In the last step, no host reads ahead.
    assert last.account.seconds["waiting for data"] == pytest.approx(sum(waits), rel=0.01)
    assert "steps done twice" in job.output(0) and "steps done twice" not in job.output(1)


if __name__ == "__main__":
    import jax

    from maxtext.command import run
    from maxtext.trainers.pre_train.batch_reader import BatchReader
    from maxtext.trainers.pre_train.train import main

    def slow_read(reader, step, read=BatchReader._read):
        if jax.process_index() == 1:
            reader._outputs.log.flush()  # So no step hides the delay. It grows with the step, for a busy machine.
            time.sleep(DELAY + min(reader._outputs.last_record.get("perf/step_time_seconds", 0) / 2, 1))
        return read(reader, step)

    BatchReader._read, stragglers.WINDOW_STEPS = slow_read, 4
    run(main, sys.argv)
