"""Answers the questions that kernel libraries put to this machine's accelerator, for compiling where there is none.

Only a described topology needs this.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import jax.extend.backend
from jax.sharding import AbstractMesh

from maxtext.kernels.transformer_engine import library


@contextmanager
def described_driver(compute_capability: int) -> Iterator[None]:
    """Answers Transformer Engine's queries as a GPU of this compute capability would."""
    library("jax")
    answers = {
        "get_device_compute_capability": compute_capability,
        "get_cgemm_num_max_streams": 3,  # The defaults of the bootstrap, which needs real GPUs.
        "is_collective_gemm_with_cublasmp": False,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("transformer_engine")]
    with ExitStack() as stack:
        for module in modules:
            for name in answers.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, return_value=answers[name]))
        yield


@contextmanager
def described_gpu(device: jax.Device) -> Iterator[None]:
    """Makes a described GPU the default device, for which Mosaic GPU builds kernels. Trace and lower inside this.

    A process can use only one kind of GPU this way.
    """
    with mock.patch.object(jax.extend.backend, "get_default_device", return_value=device):
        yield


@contextmanager
def described_tpu(mesh: AbstractMesh) -> Iterator[None]:
    """Makes libraries see the mesh's TPU, as Tokamax would interpret its kernels on a CPU. Trace inside this."""
    with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(jax, "default_backend", return_value="tpu"):
        yield
