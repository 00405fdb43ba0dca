import numpy as np
import pytest

from maxtext.errors import InputError
from maxtext.layers.moe.balancing import RouterSums, router_stats
from maxtext.specs.balancing import balancing
from maxtext.trainers.pre_train.start import load_params
from tests.utils.test_helpers import column, maths, program, text_settings, tiny_config, train

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 12}


# Two layers, four rows of two tokens, two experts, top 1. In the first layer, even rows put all on expert 0 and odd
# rows all on expert 1. The second is the other way round. Each group's term is E * (f . p): 2 if pure, 1 if mixed.
@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, 2),  # Each row alone, and the mean over rows and layers.
        ({"load_balance_group_seqs": 2}, 1),
        ({"load_balance_form": "deepseek"}, 2 * 2),  # The sum over layers.
        ({"load_balance_form": "switch"}, 2),  # Each layer alone, unlike the next.
        ({"load_balance_form": "huggingface", "load_balance_group_seqs": 1}, 1),  # Pooling the layers mixes them.
        ({"load_balance_form": "olmo_global"}, 2 * 1 * 8 / 5),  # The sum over layers, by 8 tokens, over the divisor.
        ({"load_balance_form": "olmo_local", "olmo_data_parallel_ranks": 2}, 2 * 2 * 8 / 5),  # Ranks are strided.
    ],
)
def test_each_form_by_hand(settings, total):
    built = program(tiny_config(num_experts=2, **settings))
    load = 2.0 * np.array([np.eye(2)[[0, 1, 0, 1]], np.eye(2)[[1, 0, 1, 0]]])
    sums = RouterSums(load, load, np.ones((2, 4)), np.zeros((2, 4)))
    stats = router_stats(sums, np.full(4, 2), np.array(5), built.spec.moe, balancing(built.config, built.layout))
    assert stats["balance"].sum() == pytest.approx(total)
    assert stats["imbalance"].tolist() == [built.config.olmo_data_parallel_ranks] * 2
    assert stats["global_imbalance"].tolist() == [1, 1]


@pytest.mark.parametrize(("form", "total"), [("maxtext", 1), ("switch", 2), ("huggingface", 2), ("deepseek", 3)])
def test_an_even_load_gives_one_or_top_k_or_the_number_of_layers(form, total):
    built = program(tiny_config(**MOE, load_balance_form=form))
    even = np.ones((3, 4, 4))  # Three layers, and four rows of eight tokens.
    sums = RouterSums(4 * even, 2 * even, np.ones((3, 4)), np.zeros((3, 4)))
    stats = router_stats(sums, np.full(4, 8), np.array(32), built.spec.moe, balancing(built.config, built.layout))
    assert stats["balance"].sum() == pytest.approx(total)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_neither_accumulation_nor_the_mesh_changes_losses_gradients_or_sampled_pools(tmp_path, four_devices):
    pools = {"emo_min_document_expert_pool": 2, "emo_max_document_expert_pool": 4}
    losses = {"load_balance_loss_weight": 1, "router_z_loss_weight": 0.1, "enable_checkpointing": False, "steps": 3}
    settings = MOE | pools | losses | text_settings(tmp_path)
    whole = four_devices(train, tmp_path, **settings, per_device_batch_size=1, scan_layers=True)
    split = train(tmp_path, **settings, per_device_batch_size=1, gradient_accumulation_steps=4)
    for name in ("loss", "moe_lb_loss", "router_z_loss", "raw_grad_norm", "load_imbalance"):
        np.testing.assert_allclose(column(split, f"learning/{name}"), column(whole, f"learning/{name}"), rtol=2e-5)
    assert 0.9 < whole[0]["learning/moe_lb_loss"] < 1.5


@pytest.mark.slow
def test_the_bias_steps_towards_balance_and_resumes_with_the_pools(tmp_path, capsys):
    settings = MOE | {"routed_bias": True, "routed_bias_update_rate": 0.25, "learning_rate_schedule_steps": 6}
    settings |= {"emo_min_document_expert_pool": 2, "emo_max_document_expert_pool": 4, "base_num_decoder_layers": 1}
    whole = train(tmp_path / "whole", **settings)
    assert ", moe_lb_loss: 0.000000\n" in capsys.readouterr().err
    assert whole[0]["learning/load_balancing_loss_unscaled"] > 0.9  # With a weight of 0.

    train(tmp_path, **settings, steps=1)
    bias = load_params(program(tiny_config(**settings)), str(tmp_path / "run"))["layers.moe.router.bias"]
    assert {-0.25, 0.25} <= set(bias.ravel().tolist()) <= {-0.25, 0, 0.25}
    assert maths(train(tmp_path, **settings)) == maths(whole)


def test_the_bias_update_favours_the_least_loaded():
    from maxtext.layers.moe.balancing import bias_update

    counts = np.array([[[3.0, 0, 1], [2, 1, 2]]])
    assert bias_update(RouterSums(counts, None, None, None), 0.5).tolist() == [[-0.5, 0.5, 0]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_experts_per_tok": 5}, "num_experts_per_tok=5 must not exceed num_experts=4"),
        ({"emo_min_document_expert_pool": 1, "emo_max_document_expert_pool": 4}, "emo_min_document_expert_pool=1"),
        ({"conventions": "huggingface", "gradient_accumulation_steps": 2}, "split one. Set load_balance_group_seqs"),
        ({"load_balance_group_seqs": 4, "rows_per_pass": 2}, "rows_per_pass=2 would split"),
        ({"router_metrics_group_seqs": 3}, "router_metrics_group_seqs"),
    ],
)
def test_bad_routing_is_refused_by_key(settings, message):
    with pytest.raises(InputError, match=message):
        program(tiny_config(**MOE | settings, load_balance_loss_weight=0.1))


@pytest.mark.cpu_only
def test_experts_that_the_mesh_does_not_divide_are_refused(four_devices, tmp_path):
    with pytest.raises(InputError, match=r"ici_expert_parallelism.*must divide num_experts=6"):
        four_devices(train, tmp_path, num_experts=6, ici_expert_parallelism=4)


def test_router_metrics_add_nothing_to_the_step():
    off, on = (program(tiny_config(**MOE, olmoe3_router_metrics=flag)).trace_train_step().lower() for flag in (0, 1))
    assert on.as_text() == off.as_text()
