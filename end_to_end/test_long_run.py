"""A long run's memory stays flat, and saving in the background costs less than a step. Run with -s for the figures."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.utils.test_helpers import column, run_arguments, text_settings, train


@pytest.mark.optimized
def test_memory_is_flat_over_5000_steps(tmp_path):
    settings = text_settings(tmp_path, 2000) | {"steps": 5000, "num_epoch": 999, "enable_tensorboard": True}
    settings |= {"eval_interval": 50, "eval_steps": 2, "grain_eval_files": settings["grain_train_files"]}
    settings |= {"train_on_eval_files": True, "eval_global_batch_size": 4}
    settings |= {"checkpoint_period": 50, "max_num_checkpoints_to_keep": 2}
    command, resident = [sys.executable, "-m", "maxtext.train", *run_arguments(tmp_path, **settings)], []
    # Every save starts threads, and glibc's arena for each thread would add freed memory to what is measured.
    variables = os.environ | {"MALLOC_ARENA_MAX": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        for line in process.stderr:
            if line.startswith("completed step") and "90," in line[:24]:
                resident.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) / 256)
    early, late = statistics.median(resident[10:15]), statistics.median(resident[-5:])
    print(f"resident MiB: {early:.0f} at step 1,300 and {late:.0f} at step 4,800")
    assert process.returncode == 0 and len(resident) == 50 and late < 1.03 * early


@pytest.mark.exclusive
@pytest.mark.on_request("compares wall times, which a shared machine makes unreliable")
def test_a_save_stalls_the_loop_for_less_than_a_step(tmp_path):
    sizes = {"base_emb_dim": 256, "base_mlp_dim": 1024, "base_num_decoder_layers": 4, "head_dim": 64}
    sizes |= {"vocab_size": 8192, "max_target_length": 512, "per_device_batch_size": 8}
    rows = train(tmp_path, **sizes, steps=21, checkpoint_period=4)
    step = statistics.median(column(rows, "perf/step_time_seconds"))
    stalls = column(rows[::4], "perf/checkpoint_save_seconds")
    print(f"a step takes {step:.2f} s, and the saves stall for {[round(stall, 2) for stall in stalls]} s")
    assert max(stalls) < step
