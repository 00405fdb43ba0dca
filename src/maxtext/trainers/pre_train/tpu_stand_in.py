"""Answers the questions that Pallas kernels put to this machine's TPU, for compiling where there is none."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import jax
from jax.sharding import AbstractMesh


@contextmanager
def described_tpu(mesh: AbstractMesh) -> Iterator[None]:
    """Trace inside this. The mesh names the chip, and Tokamax would interpret its kernels if it found a CPU."""
    with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(jax, "default_backend", return_value="tpu"):
        yield
