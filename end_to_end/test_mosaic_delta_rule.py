"""Checks the delta rule's GPU kernels in interpret mode on the CPU, and compiles them for GPUs that are not present."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.kernels import mosaic_delta_rule
from maxtext.kernels.delta_rule import delta_rule
from maxtext.runtime.topologies import described_devices
from maxtext.specs.hardware import topology
from maxtext.trainers.pre_train.driver_stand_ins import described_gpu
from tests.kernels.test_delta_rule import operands, tuning, with_gradients

pytestmark = pytest.mark.needs_cuda
SEGMENTS = np.stack([np.repeat([1, 2, 3, 4, 0], [3, 1, 135, 3, 8]), np.repeat([1, 2], [64, 86])])


@pytest.fixture
def interpreted(monkeypatch):
    """Turns on interpret mode, and supplies what it lacks: a pipeline's conditional copies, and Blackwell's `mma`."""
    copy = gpu_callbacks.copy_smem_to_gmem

    def always(*arguments, predicate, **options):
        assert predicate  # Each chunk has its own place.
        return copy(*arguments, predicate=None, **options)

    monkeypatch.setattr(gpu_callbacks, "copy_smem_to_gmem", always)
    monkeypatch.setattr(mosaic_delta_rule.plgpu, "mma", lambda total, a, b: total + a.astype("f") @ b.astype("f"))
    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)):
        yield
    assert not gpu_callbacks.get_races().races_found


@pytest.mark.cpu_only
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("by_head", "sequences", "heads", "key_dim", "value_dim", "hopper"),
    [(True, 2, 2, 96, 40, True), (False, 1, 1, 160, 128, False)],
    ids=["Gated DeltaNet on Hopper", "KDA with wide keys on Blackwell"],
)
def test_the_output_and_its_gradients_match_the_recurrence_on_packed_sequences(
    by_head, sequences, heads, key_dim, value_dim, hopper, monkeypatch
):
    monkeypatch.setattr(mosaic_delta_rule, "_has_wgmma", lambda: hopper)
    query, key, value, log_decay, beta = operands(sequences, 150, heads, key_dim, value_dim, 1.0)
    if by_head:  # One head remembers across chunks, and the other forgets within a few tokens.
        query, key, log_decay = query[:, :, :1], key[:, :, :1], log_decay[..., :1] * np.float32([[0.02], [30]])
    else:
        log_decay *= np.geomspace(0.01, 300, key_dim, dtype="f4")
    inputs = *(x.astype(jnp.bfloat16) for x in (query, key, value)), log_decay, beta
    assert tuning("h100").delta_kernel == "mosaic"
    segments = SEGMENTS[:sequences]
    rules = (partial(delta_rule, segments=segments, tuning=tuning("h100", kda_chunk_size=n)) for n in (64, 1))
    for ours, reference in zip(*(with_gradients(rule)(*inputs) for rule in rules), strict=True):
        ours, reference = np.asarray(ours, "f4"), np.asarray(reference, "f4")
        assert np.linalg.norm(ours - reference) < 0.008 * np.linalg.norm(reference)


def compiled_text(gpus, key_dim):
    """Compiles the delta rule's gradient under a vmap, as in a pipeline or DiLoCo, and returns the program's text."""
    device = described_devices(topology(gpus), 1)[0]
    replicated = NamedSharding(Mesh([device], ("x",)), PartitionSpec())
    arrays = (key_dim, "bfloat16"), (key_dim, "bfloat16"), (128, "bfloat16"), (1, "float32"), (1, "float32")
    inputs = (jax.ShapeDtypeStruct((2, 1, 512, 2, dim), dtype, sharding=replicated) for dim, dtype in arrays)
    rule = jax.vmap(partial(delta_rule, segments=None, tuning=tuning("h100")))
    with described_gpu(device):
        return jax.jit(jax.grad(lambda *x: rule(*x).var(), range(5))).lower(*inputs).compile().as_text()


@pytest.mark.parametrize(("gpus", "key_dim"), [("h100-8", 256), ("b200-8", 128)])
def test_each_direction_compiles_to_one_kernel_and_no_loop(gpus, key_dim):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # Each is for one kind of GPU.
        text = process.submit(compiled_text, gpus, key_dim).result()
    calls = [line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    assert [re.search("delta_rule_(forward|backward)", line)[1] for line in calls] == ["forward", "backward"]
    assert " while(" not in text
