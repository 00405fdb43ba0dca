"""grad_dtype, and the other keys of MaxText's published recipes for Ironwood."""

from types import SimpleNamespace

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.optimizers import Optimizer
from maxtext.trainers import step
from maxtext.trainers.state import TrainState
from tests.utils.test_helpers import tiny_config


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float32", np.float32)])
def test_the_mean_gradient_is_rounded_before_it_is_clipped(name, dtype, monkeypatch):
    summed = np.random.default_rng(0).normal(0, 9, 50).astype(np.float32)
    monkeypatch.setattr(step, "summed_gradients", lambda *_: ({"w": jnp.array(summed)}, {}, {}))
    monkeypatch.setattr(step, "health", lambda *_: SimpleNamespace(weight_squares=jnp.zeros(1)))
    loss = SimpleNamespace(totals=lambda batch: SimpleNamespace(divisor=jnp.float32(3)), skips_empty=False)
    batch = SimpleNamespace(padding_mask=np.ones((1, 3), bool), loss_mask=np.ones((1, 3), bool))
    config, sgd = tiny_config(grad_dtype=name, gradient_clipping_threshold=2), optax.scale(-1)
    state = TrainState(jnp.int32(0), {"w": jnp.zeros(50)}, sgd.init(None))
    model = SimpleNamespace(spec=SimpleNamespace(weight_dtype="float32"))
    state, metrics = step.train_step(model, loss, Optimizer(sgd), config, state, batch, None)
    mean = (summed / 3).astype(dtype).astype(np.float64)
    assert metrics["raw_grad_norm"] == pytest.approx(np.linalg.norm(mean), 1e-6)
    np.testing.assert_allclose(state.params["w"], -2 * mean / np.linalg.norm(mean), 2e-6)


def test_the_keys_of_the_deepseek_recipes_load(capsys):
    older = "fsdp_shard_on_exp=True tile_batch_seq=512 tile_embed_dim=1024 tile_mlp_dim=2048"
    config = initialize([None, "model_name=deepseek3-671b", "grad_dtype=bfloat16", *older.split()])
    said = "".join(capsys.readouterr())
    assert config.grad_dtype == "bfloat16" and all(word.partition("=")[0] in said for word in older.split())
