"""Answers the questions that Transformer Engine puts to a GPU driver, for compiling where there is none.

Only `train_compile` imports this, and only for a described topology.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from maxtext.kernels.transformer_engine import library


@contextmanager
def described_driver(compute_capability: int) -> Iterator[None]:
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
