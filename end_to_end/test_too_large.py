"""Real jobs that are far too large end at once. `ulimit -v` keeps them from the machine's memory if they do not."""

import os
import subprocess
import sys

import pytest

from tests.utils.test_helpers import run_arguments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit -v")
UNCHECKED = """
import sys
from maxtext.command import run
from maxtext.runtime import host_memory
from maxtext.trainers.pre_train.train import main
host_memory.limits = lambda: [host_memory.Limit("", 2**60)]
run(main, sys.argv)
"""


def limited(*words):
    """Runs Python under `ulimit -v`, on at most two cores, as each core's threads take address space."""
    shell = ["bash", "-c", 'ulimit -v 6000000 && exec "$@"', "-", sys.executable]
    cores = sorted(os.sched_getaffinity(0))[:2]
    options = {"capture_output": True, "text": True, "timeout": 90}
    return subprocess.run([*shell, *words], preexec_fn=lambda: os.sched_setaffinity(0, cores), **options)


def test_an_8b_model_is_refused(tmp_path):
    result = limited("-m", "maxtext.train", *run_arguments(tmp_path, "model_name=llama3.1-8b"))
    # 8,030,261,248 weights and their two moments, of 4 bytes each.
    assert result.returncode == 1 and "would take 89.75 GiB, and ulimit -v leaves" in result.stderr, result.stderr


def test_an_allocation_that_fails_unforeseen_does_not_hang(tmp_path):
    result = limited("-c", UNCHECKED, *run_arguments(tmp_path, vocab_size=10**9))
    assert result.returncode == 1 and "does not fit: RESOURCE_EXHAUSTED" in result.stderr, result.stderr
