"""Kills the hosts of a job at each stage of a rewind. The run must end with the bits of one that never saw the junk."""

import signal

import numpy as np
import pytest

from maxtext.checkpoint import manifest
from tests.utils.hosts import Hosts
from tests.utils.spikes import batches, results, rewinds_of, token_settings
from tests.utils.test_helpers import records, run_arguments, saved_steps

pytestmark = pytest.mark.cpu_only
JUNK = range(20, 24)
SETTINGS = {"per_device_batch_size": 2, "checkpoint_period": 7}  # So a checkpoint is saved within the spike.
# The first argument names a host, and the function at whose first call within a rewind it is killed.
KILLED = """
import os, pkgutil, signal, sys
from maxtext.trainers.pre_train import rewinder
from maxtext.trainers.pre_train.train import main

rank, owner, name = sys.argv.pop(1).split(" ")
rewind = rewinder.rewind

def fatal(*arguments):
    if rank == os.environ["JAX_PROCESS_ID"]:
        setattr(pkgutil.resolve_name(owner), name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    rewind(*arguments)

rewinder.rewind = fatal
main(sys.argv)
"""
# Each has whether the rewind is recorded by then.
KILLS = {
    "as_it_removes_a_checkpoint": ("0 maxtext.checkpoint.steps:Steps sweep", False),
    "before_the_record": ("0 maxtext.resume.rewinds write", False),
    "as_it_restores": ("1 maxtext.checkpoint.restoring restore", True),
    "as_it_saves_again": ("0 maxtext.checkpoint.steps:Steps commit", True),
}


def finish(folder, settings):
    with Hosts(2, run_arguments(folder, **settings), folder / "logs") as job:
        assert job.codes() == [0, 0], job.outputs()
    return results(records(folder)), manifest.checksums(folder / "run/checkpoints/29")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return finish(folder, token_settings(folder / "ids", np.delete(batches(), JUNK, axis=0), **SETTINGS))


@pytest.mark.on_request("each case starts two hosts twice", except_for=["as_it_restores"])
@pytest.mark.parametrize("when", ["never", *KILLS])
def test_two_hosts_end_with_the_same_bits_wherever_one_is_killed(when, clean, tmp_path):
    settings = token_settings(tmp_path / "ids", batches(junk=JUNK), **SETTINGS)
    settings |= {"rewind_on_spikes": True, "max_rewinds": 1, "max_num_checkpoints_to_keep": 1}
    if when in KILLS:
        place, recorded = KILLS[when]
        # A save that is still under way would reach the function first.
        words = [place, *run_arguments(tmp_path, **settings, async_checkpointing=False)]
        with Hosts(2, words, tmp_path / "killed", program=("-c", KILLED)) as job:
            assert job.processes[int(place[0])].wait(200) == -signal.SIGKILL, job.outputs()
        assert (tmp_path / "run/rewinds.json").exists() == recorded and saved_steps(tmp_path)[-1] == 14
    assert finish(tmp_path, settings) == clean
    assert rewinds_of(tmp_path) == ("20-23", [(20, 4)])
