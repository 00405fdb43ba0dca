"""Checks that programs for H100s hold nothing that could differ between runs. It needs the cuda extra, and no GPU."""

import os
import re
import subprocess
import sys

import pytest

from end_to_end.test_gpu_programs import SMALL, compiled
from maxtext.errors import InputError

pytestmark = pytest.mark.needs_cuda
# A program that is compiled with no options of its own, as the first weights and DiLoCo's merge are.
PLAIN = """
import jax
from jax.sharding import SingleDeviceSharding
from maxtext.runtime import determinism
from maxtext.runtime.topologies import described_devices
from maxtext.specs.hardware import topology

determinism.make_process_deterministic()
place = SingleDeviceSharding(described_devices(topology("h100-1"), 1)[0])
x, rows = (jax.ShapeDtypeStruct(*each, sharding=place) for each in (((256, 256), "bfloat16"), ((256,), "int32")))
print(jax.jit(lambda x, rows: jax.ops.segment_sum((x @ x)[0], rows, 9)).lower(x, rows).compile().as_text())
"""


def assert_nothing_varies(text):
    scatters = [line for line in text.splitlines() if " scatter(" in line and not re.search(r" = [su]\d+\[", line)]
    assert scatters and all("unique_indices=true" in line for line in scatters)  # So none needs atomic adds.
    assert "__cublas$lt$matmul" in text and "gemm_fusion" not in text
    assert max(map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', text)), default=0) < 64  # None is over tokens.


def test_a_step_has_no_atomic_adds_and_no_matmul_that_needs_timing(tmp_path):
    dense = "decoder_block=qwen3 num_experts=1 num_experts_per_tok=1 ici_expert_parallelism=1 base_mlp_dim=256"
    _, text = compiled(tmp_path, f"{SMALL} {dense}")
    assert_nothing_varies(text)
    assert not re.search(r"\[262144[,\]].* sort\(", text)  # The embedding's gradient is not sorted by element.


def test_the_flags_reach_every_program_of_the_process():
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert_nothing_varies(subprocess.check_output([sys.executable, "-c", PLAIN], env=variables, text=True))


def test_no_file_is_written_with_kernels_that_were_never_timed(tmp_path):
    with pytest.raises(InputError, match="deterministic=false chooses kernels by timing"):
        compiled(tmp_path, f"{SMALL} deterministic=false compiled_trainstep_file={tmp_path}/step")
    assert not list(tmp_path.iterdir())
