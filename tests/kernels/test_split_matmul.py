import jax
import numpy as np

from maxtext.kernels.split_matmul import split_matmul


def test_bfloat16_parts_give_the_precision_of_float32():
    random = np.random.default_rng(0)
    x = random.normal(size=(2, 9, 64)).astype("bfloat16")
    matrix, d_logits = (random.normal(size=shape).astype("f") for shape in ((64, 7), (2, 9, 7)))

    @jax.jit
    def run(x, matrix):
        logits, pull_back = jax.vjp(split_matmul, x, matrix)
        return logits, *pull_back(d_logits)

    wide = x.astype("d")
    wanted = wide @ matrix, d_logits.astype("d") @ matrix.T, np.einsum("rti,rto->io", wide, d_logits)
    for ours, theirs, bits in zip(run(x, matrix), wanted, (21, 7, 15), strict=True):
        assert np.abs(np.asarray(ours, "d") - theirs).max() < 2**-bits * np.abs(theirs).max()
