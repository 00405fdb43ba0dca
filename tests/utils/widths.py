"""One model at several widths, and the coordinate check of muP."""

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.data.loader import Loader
from maxtext.models.weights import bind
from tests.utils.test_helpers import program, tiny_config

BASE = 32
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2}
MUON = {"opt_type": "muon", "muon_consistent_rms": 0.2}


def at_width(width, parametrization="mup"):
    heads = width // 16
    sizes = {
        "base_emb_dim": width,
        "base_mlp_dim": 2 * width,
        "base_num_query_heads": heads,
        "base_num_kv_heads": heads,
    }
    mup = {"parametrization": "mup", "mup_base_emb_dim": BASE} if parametrization == "mup" else {}
    return sizes | mup | {"head_dim": 16}


def changes(width, parametrization, **settings):
    """How far three steps move the targets' logits and the last layer's output, as root mean squares."""
    steps = {"lr_schedule_type": "constant", "warmup_steps": 0, "max_target_length": 16, "per_device_batch_size": 2}
    built = program(tiny_config(**at_width(width, parametrization) | steps | settings))
    batch, _ = next(Loader(built.config, "train", 2).batches({}))

    @jax.jit
    def activations(params):
        model, seen = bind(built.model, params), []
        finish = model._finish_stream
        vars(model)["_finish_stream"] = lambda *given: seen.append(finish(*given)) or seen[-1]
        logits = model.logits(model(jnp.asarray(batch.inputs))[0])
        return jnp.take_along_axis(logits, batch.targets[..., None], -1), seen[0]

    state, step = built.initial_state(built.initial_params()), built.compile(built.trace_train_step().lower())
    before = jax.device_get(activations(state.params))
    for _ in range(3):
        state, _ = step(state, built.place(batch))
    return np.array(
        [np.sqrt(np.mean((new - old) ** 2)) for new, old in zip(activations(state.params), before, strict=True)]
    )


def check_coordinates(**settings):
    narrow = changes(BASE, "mup", **settings)  # Which is the standard run too.
    ratios = {kind: changes(8 * BASE, kind, **settings) / narrow for kind in ("mup", "standard")}
    print(settings, ratios)
    assert (np.abs(np.log(ratios["mup"])) < np.log(1.5)).all()
    assert (ratios["standard"] > 1.5).all()
