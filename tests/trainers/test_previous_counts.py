"""Checks load_balance_counts=previous_step, which balances the global batch under any accumulation."""

import jax
import numpy as np
import pytest

from maxtext import export
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.optimizers import load_history
from maxtext.plan import main as plan
from tests.reference import decoder, experts
from tests.utils.test_helpers import column, maths, program, text_settings, tiny_config, train

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 12, "load_balance_loss_weight": 1}
PREVIOUS = MOE | {"load_balance_counts": "previous_step", "load_balance_form": "switch"}


def routing(config, params, documents):
    """Returns each layer's counts of choices and mean probabilities over the documents, both [layer, expert]."""
    norm, found = decoder.norm_of(config), [[] for _ in range(config.num_decoder_layers)]
    for document in documents:
        x = params["embedding"][document[:-1]]
        for layer, probabilities in enumerate(found):
            own = {name[7:]: value[layer] for name, value in params.items() if name.startswith("layers.")}
            x = x + decoder.attention_block(config, own, norm(x, own, "pre_attention_norm"), layer)
            normed, moe = norm(x, own, "pre_mlp_norm"), {name[4:]: own[name] for name in own if name[:4] == "moe."}
            probabilities.extend(decoder.softmax(normed @ moe["router.kernel"]))
            x = x + experts.mixture(config, moe, normed)[0]
    chosen = np.argsort(-np.array(found))[..., : config.num_experts_per_tok]
    return (chosen[..., None] == np.arange(config.num_experts)).sum((1, 2)), np.mean(found, 1)


def test_the_loss_its_gradient_and_the_counts_are_numpys():
    sgd = {"opt_type": "sgd", "lr_schedule_type": "constant", "warmup_steps": 0, "gradient_clipping_threshold": 0}
    config = tiny_config(**PREVIOUS | sgd, per_device_batch_size=1, gradient_accumulation_steps=3, learning_rate=1)
    built, random = program(config), np.random.default_rng(0)
    first = {name: random.normal(0, 0.3, x.shape).astype("f4") for name, x in built.weights.items()}
    first["head"] *= 0  # The cross-entropy then gives the layers no gradient, and the balancing loss is alone.
    documents = [random.integers(264, size=size) for size in (5, 20, 11)]
    batch = built.place(assemble([[each] for each in documents], 3, 32, config.packed))
    step = built.compile(built.trace_train_step().lower())

    def stepped(previous):
        state = built.initial_state(jax.tree.map(jax.numpy.array, first))
        state, stats = step(state._replace(opt_state=load_history.recorded(state.opt_state, previous)), batch)
        return state, float(stats["aux"]["routers"].values["balance"].sum())

    params = {name: x.astype(np.float64) for name, x in first.items()}
    state, loss = stepped(np.zeros((2, 4), "f4"))  # As in a run's first step.
    assert loss == pytest.approx(2)
    np.testing.assert_allclose(state.params["layers.moe.router.kernel"], first["layers.moe.router.kernel"], atol=1e-6)
    np.testing.assert_array_equal(load_history.counts(state.opt_state), routing(config, params, documents)[0])

    previous = np.array([[9, 1, 0, 6], [2, 2, 11, 1]], "f4")  # Eight tokens chose two experts each.

    def wanted(change=0):
        moved = params | {"layers.moe.router.kernel": params["layers.moe.router.kernel"] + change}
        return 4 * (previous / 8 * routing(config, moved, documents)[1]).sum(1).mean()

    state, loss = stepped(previous)
    assert loss == pytest.approx(wanted(), rel=1e-5)
    gradient = first["layers.moe.router.kernel"] - np.asarray(state.params["layers.moe.router.kernel"])
    direction = 1e-7 * random.normal(size=gradient.shape)
    assert (gradient * direction).sum() == pytest.approx((wanted(direction) - wanted(-direction)) / 2, rel=1e-3)


MESHES = {
    "experts and data": {"ici_expert_parallelism": 2, "ici_data_parallelism": 2, "ici_fsdp_parallelism": 1},
    "pipeline": {"ici_pipeline_parallelism": 2, "ici_fsdp_parallelism": 2},
    "tensor and context": {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "ici_fsdp_parallelism": 1},
}


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.on_request("each trains on four devices")
@pytest.mark.parametrize("mesh", MESHES)
def test_no_mesh_changes_it(mesh, tmp_path, four_devices):
    settings = PREVIOUS | text_settings(tmp_path) | {"learning_rate_schedule_steps": 4, "steps": 4}
    whole = train(tmp_path / "whole", **settings, per_device_batch_size=8)
    split = settings | MESHES[mesh] | {"per_device_batch_size": 1, "gradient_accumulation_steps": 2}
    four_devices(train, tmp_path, **split | {"steps": 2})
    resumed = train(tmp_path, **settings, per_device_batch_size=8)
    for name in ("loss", "moe_lb_loss", "raw_grad_norm"):
        np.testing.assert_allclose(column(resumed, f"learning/{name}"), column(whole, f"learning/{name}"), rtol=2e-5)
    assert whole[0]["learning/moe_lb_loss"] == pytest.approx(2) != whole[2]["learning/moe_lb_loss"]


@pytest.mark.slow
def test_a_resume_under_other_accumulation_changes_nothing_and_the_run_exports(tmp_path):
    settings = PREVIOUS | {"base_num_decoder_layers": 1, "attention": "dot_product", "sparse_matmul": False, "steps": 4}
    settings |= {"learning_rate_schedule_steps": 4}
    whole = train(tmp_path / "whole", **settings)
    train(tmp_path, **settings | {"steps": 2})
    resumed = train(tmp_path, **settings, per_device_batch_size=1, gradient_accumulation_steps=4)
    for name in ("loss", "moe_lb_loss", "raw_grad_norm"):
        np.testing.assert_allclose(column(resumed, f"learning/{name}"), column(whole, f"learning/{name}"), rtol=2e-5)
    assert whole[0]["learning/moe_lb_loss"] == pytest.approx(2) != whole[2]["learning/moe_lb_loss"]
    export.main([None, tmp_path / "run", tmp_path / "hf"])


@pytest.mark.slow
@pytest.mark.on_request("it trains three models")
def test_a_resumed_run_can_turn_it_on_and_off(tmp_path):
    settings = PREVIOUS | {"base_num_decoder_layers": 1, "ema_decay": 0.5, "skip_step_on_spikes": True}
    train(tmp_path, **settings | {"load_balance_counts": "this_step"}, steps=1)
    assert train(tmp_path, **settings, steps=3)[1]["learning/moe_lb_loss"] == pytest.approx(2)
    assert len(train(tmp_path, **settings | {"load_balance_counts": "this_step"}, steps=4)) == 4


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.on_request("it trains on four devices")
def test_dilocos_replicas_keep_their_counts_over_a_resume(tmp_path, four_devices):
    settings = PREVIOUS | {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 2}
    settings |= {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate_schedule_steps": 4}
    whole = four_devices(train, tmp_path / "whole", **settings, steps=4)
    four_devices(train, tmp_path, **settings, steps=3)
    assert maths(four_devices(train, tmp_path, **settings, steps=4)) == maths(whole)
    assert whole[3]["learning/moe_lb_loss"] != pytest.approx(2)


def test_the_refusals_name_their_cure():
    with pytest.raises(InputError, match="or load_balance_counts=previous_step"):
        program(tiny_config(**MOE, load_balance_form="huggingface", gradient_accumulation_steps=2))
    with pytest.raises(InputError, match="Set load_balance_form=olmo_global"):
        tiny_config(**PREVIOUS | {"load_balance_form": "olmo_local"})


@pytest.mark.slow
def test_a_search_says_what_it_would_gain(capsys):
    job = "model_name=olmoe-1b-7b compile_topology=h100-8 max_target_length=4096 global_batch_size=128"
    plan([None, *job.split(), "load_balance_form=huggingface", "--search"])
    assert "load_balance_counts=previous_step balances the global batch" in capsys.readouterr().err
