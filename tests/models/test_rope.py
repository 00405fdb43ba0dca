import jax
import numpy as np
import pytest

from maxtext.layers.attention.rope import Rotation


@pytest.mark.parametrize("branch", ["cuda", "default"])
def test_the_gradient_of_rope_is_the_opposite_rotation(branch, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **branches: branches[branch](x))
    random = np.random.default_rng(0)
    angles, gradient = random.normal(size=(1, 5, 1, 3)), random.normal(size=(2, 5, 4, 8)).astype("f4")
    rotation = Rotation(np.cos(angles).astype("f4"), np.sin(angles).astype("f4"))
    pairs = (gradient[..., :3] + 1j * gradient[..., 3:6]) * np.exp(-1j * angles)
    wanted = np.concatenate([pairs.real, pairs.imag, gradient[..., 6:]], axis=-1)
    np.testing.assert_allclose(jax.vjp(rotation.__call__, gradient)[1](gradient)[0], wanted, atol=1e-6)
