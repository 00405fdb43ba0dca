"""Flips a bit on one device of a real run. The saves before it must pass on any mesh, and the one after it must not."""

import socket
from unittest import mock

import pytest

from maxtext.errors import Corrupted
from maxtext.trainers.pre_train.stepper import Stepper
from tests.utils import bit_flips
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import maths, run_arguments, saved_steps, text_settings, train

pytestmark = pytest.mark.cpu_only
SMALL = {"per_device_batch_size": 2, "base_num_decoder_layers": 1, "num_epoch": 99}
WEIGHT = "params.head"


@pytest.mark.on_request("each starts two hosts", except_for=["go on-2"])
@pytest.mark.parametrize(("ending", "period"), [("go on", 2), ("stop", 99)])
def test_two_hosts_name_the_corrupt_one_save_nothing_and_exit_42(ending, period, tmp_path):
    """With `stop`, the save is the one that SIGTERM asks for."""
    settings = text_settings(tmp_path) | SMALL | {"ici_data_parallelism": 4, "checkpoint_period": period, "steps": 9}
    program = ("-m", bit_flips.__name__, "4", WEIGHT, ending)
    with Hosts(2, run_arguments(tmp_path, **settings), tmp_path, devices=2, program=program) as job:
        assert job.codes() == [42, 42], job.outputs()
    for rank in range(2):
        (error,) = [line for line in job.output(rank).splitlines() if line.startswith("error: ")]
        assert WEIGHT in error and f"host {socket.gethostname()} (process 1)" in error and "(process 0)" not in error
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["0", "2"][: 1 + (period == 2)]
    assert "Traceback" not in job.outputs()


def with_a_flip(folder, name, **settings):
    """Trains with a flip after step 4, and returns the error."""
    with (
        mock.patch.object(Stepper, "step", bit_flips.with_a_flip(Stepper.step, 4, name)),
        pytest.raises(Corrupted) as e,
    ):
        train(folder, **settings)
    return str(e.value)


@pytest.mark.on_request("it trains three times")
def test_the_restart_has_the_bits_of_a_healthy_run(tmp_path, four_devices):
    settings = text_settings(tmp_path) | SMALL | {"ici_data_parallelism": 4, "checkpoint_period": 3, "steps": 8}
    four_devices(with_a_flip, tmp_path, WEIGHT, **settings)
    assert saved_steps(tmp_path) == [0, 3]
    resumed, healthy = (four_devices(train, folder, **settings) for folder in (tmp_path, tmp_path / "healthy"))
    assert maths(resumed) == maths(healthy)


DILOCO = {"enable_diloco": True, "diloco_sync_period": 2}
STREAMING = DILOCO | {"enable_streaming_diloco": True, "num_diloco_fragments": 2}
EXPERTS = {"decoder_block": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
MESHES = {
    "DiLoCo": ("diloco data", DILOCO),
    "streaming DiLoCo": ("diloco tensor", STREAMING),
    "Muon": ("data tensor", {"opt_type": "muon"}),
    "experts": ("expert context", EXPERTS),
    "a pipeline": ("pipeline tensor_sequence", {"base_num_decoder_layers": 2, "dtype": "bfloat16"}),
    "offloading": ("data fsdp", {"optimizer_memory_host_offload": True, "shard_optimizer_over_data": True}),
    "averaged weights": ("fsdp_transpose context", {"ema_decay": 0.9}),
}


@pytest.mark.on_request("each compiles a step", except_for=["DiLoCo"])
@pytest.mark.parametrize("case", MESHES)
def test_only_the_flip_stops_a_run_on_any_mesh(case, tmp_path, four_devices):
    """The step's number is flipped, as every mesh replicates it."""
    axes, more = MESHES[case]
    settings = text_settings(tmp_path) | SMALL | {f"ici_{axis}_parallelism": 2 for axis in axes.split()} | more
    error = four_devices(with_a_flip, tmp_path, "step", **settings, checkpoint_period=1)
    assert saved_steps(tmp_path) == [0, 1, 2, 3]
    assert "the array step on device 3 of" in error and "also differ" not in error
