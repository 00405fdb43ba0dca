"""Dense matmuls. `nn`, `nt` and `tn` say which operand is transposed, and all three accumulate in float32."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.target import Target


def nn(a: Array, b: Array) -> Array:
    """Returns a @ b in float32."""
    return jnp.einsum("...ik,...kj->...ij", a, b, preferred_element_type=jnp.float32)


def nt(a: Array, b: Array) -> Array:
    """Returns a @ b.mT in float32."""
    return jnp.einsum("...ik,...jk->...ij", a, b, preferred_element_type=jnp.float32)


def tn(a: Array, b: Array) -> Array:
    """Returns a.mT @ b in float32."""

    def plain(a: Array, b: Array) -> Array:
        return jnp.einsum("...ki,...kj->...ij", a, b, preferred_element_type=jnp.float32)

    def on_cpu(a: Array, b: Array) -> Array:
        """XLA's float32 kernels are slow on a transposed left operand, so the narrower one is transposed in memory."""
        if widened(a).dtype == widened(b).dtype == jnp.bfloat16:
            return plain(a, b)  # After a barrier, XLA would multiply in float32, at half the speed.
        if a.shape[-1] <= b.shape[-1]:
            return nn(jax.lax.optimization_barrier(widened(a).mT), b)
        # Without this barrier, XLA would swap the operands again, to spare transposing the result.
        return jax.lax.optimization_barrier(on_cpu(b, a)).mT

    return jax.lax.platform_dependent(a, b, cpu=on_cpu, default=plain)


SUBSCRIPTS: dict[Any, str] = {nn: "...ik,...kj->...ij", nt: "...ik,...jk->...ij", tn: "...ki,...kj->...ij"}


def rounded(matmul: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Applies `nn`, `nt` or `tn`, and returns the result in the operands' dtype.

    An accelerator rounds as it stores the result, but a CPU's fast matmul gives only float32.
    """
    directly = partial(jnp.einsum, SUBSCRIPTS[matmul])
    return jax.lax.platform_dependent(a, b, cpu=lambda a, b: matmul(a, b).astype(a.dtype), default=directly)


def exact_matmul(a: Array | np.ndarray, b: Array | np.ndarray) -> Array:
    """Returns a @ b at the full precision of float32, which an accelerator does not use by default."""
    return jnp.matmul(a, b, precision="highest")


def widened(x: Array) -> Array:
    """Casts a bfloat16 operand to float32 on a CPU without bfloat16 instructions, where that multiplies faster."""
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 and _lacks_bfloat16() else x


@cache
def _lacks_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and b"bf16" not in features.read_bytes()


def project(x: Array, weight: Array, target: Target) -> Array:
    """Gathers a stored weight [in, out], and returns x [batch, token, in] times it, in the dtype of x."""
    return target.rules.place_stream(matmul(target, x, target.rules.gather(weight, x.dtype)))


def matmul(target: Target, x: Array, weight: Array) -> Array:
    """Returns x [batch, token, in] @ weight [in, out], quantized if the target's tuning says so."""
    if target.tuning.quantization.name:
        from maxtext.kernels.quantized import quantized_matmul  # Qwix is slow to import.

        return quantized_matmul(target.tuning.quantization, x, weight)
    if target.tuning.platform != "cpu" or target.rules.stream[1]:  # Sharded tokens cannot merge with the batch.
        return x @ weight
    return cpu_matmul(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def cpu_matmul(x: Array, weight: Array) -> Array:
    """Returns x [token, in] @ weight, and computes the weight's gradient with `tn`."""
    return nn(x, widened(weight)).astype(x.dtype)


def _cpu_matmul_backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = operands
    return nt(gradient, widened(weight)).astype(x.dtype), tn(x, gradient).astype(weight.dtype)


cpu_matmul.defvjp(lambda x, weight: (cpu_matmul(x, weight), (x, weight)), _cpu_matmul_backward)
