"""The scan over a pattern's period, and the stages of a pipeline that differ."""

import random

import jax
import numpy as np
import pytest

from maxtext.errors import InputError
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.specs.periods import runs
from maxtext.specs.tuning import tune
from maxtext.trainers.pre_train.program import Program
from tests.parallel.test_layouts import PACKED, assert_same, loss_and_gradients
from tests.utils.test_helpers import program, tiny_config

HYBRID = {"attention_pattern": "LG", "sliding_window_size": 5, "global_head_dim": 16, "global_num_kv_heads": 1}
IN_TURN = {"num_experts": 4, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2, "load_balance_loss_weight": 0.1}


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("G", [(0, 1, 1)]),
        ("GGGG", [(0, 1, 4)]),
        ("LLLG" * 8, [(0, 4, 8)]),
        ("LLLLLG" * 4 + "LL", [(0, 6, 4), (24, 1, 2)]),
        ("ddd" + "m" * 58, [(0, 1, 3), (3, 1, 58)]),
        ("dKKG" + "KKKG" * 3, [(0, 1, 1), (1, 4, 3), (13, 1, 2), (15, 1, 1)]),
    ],
)
def test_runs(pattern, wanted):
    assert runs(pattern) == wanted


def test_runs_give_back_any_pattern():
    draws = random.Random(0)
    for _ in range(200):
        pattern = "".join("".join(draws.choices("ab", k=draws.randint(1, 4))) * draws.randint(1, 5) for _ in range(3))
        assert "".join(pattern[start : start + period] * repeats for start, period, repeats in runs(pattern)) == pattern


def equations(jaxpr, looped=False):
    """Each, with whether it is inside a scan."""
    for equation in jaxpr.eqns:
        yield equation, looped
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner, looped or equation.primitive.name == "scan")


def test_depth_adds_no_operation_and_no_layer_makes_an_array_as_large_as_a_stack():
    def traced(depth):
        settings = {"scan_layers": True, "remat_policy": "full", "attention": "dot_product", "num_vocab_tiling": 1}
        built = program(tiny_config(**HYBRID | settings | {"attention_pattern": "LLG"}, base_num_decoder_layers=depth))
        return built, list(equations(built.trace_train_step().jaxpr.jaxpr))

    (built, deep), (_, shallow) = traced(40), traced(10)
    assert len(deep) == len(shallow)
    stacks = {x.shape for name, x in built.weights.items() if name.startswith("layers.") and name.endswith("kernel")}
    makers = {each.primitive.name for each, looped in deep if looped for x in each.outvars if x.aval.shape in stacks}
    assert "dynamic_update_slice" in makers and not makers & {"add", "add_any", "broadcast_in_dim", "pad"}


@pytest.mark.slow
def test_layers_of_several_shapes_have_the_same_gradients_scanned_and_unrolled():
    settings = PACKED | HYBRID | IN_TURN | {"base_num_decoder_layers": 5, "attention": "dot_product"}
    settings |= {"sparse_matmul": False}
    assert model_spec(tiny_config(**settings)).owners["moe"] == (1, 3)
    scanned = loss_and_gradients(settings | {"remat_policy": "full"}, 1)
    assert scanned[0]["layers.global_attention.key.kernel"].shape == (2, 32, 16)
    assert_same(scanned, loss_and_gradients(settings | {"scan_layers": False}, 1))


UNLIKE = PACKED | HYBRID | {"base_num_decoder_layers": 2, "attention": "dot_product", "remat_policy": "full"}
STAGES = {"ici_pipeline_parallelism": 2, "ici_fsdp_parallelism": 2, "ici_data_parallelism": 2}


def branches_in_a_pipeline():
    built = Program(tiny_config(**UNLIKE | STAGES | {"per_device_batch_size": 1}), jax.devices())
    found = (each for each, _ in equations(built.trace_train_step().jaxpr.jaxpr) if each.primitive.name == "cond")
    products = [[str(branch).count("dot_general") for branch in each.params["branches"]] for each in found]
    return [each for each in products if min(each) >= 6]  # Query, key, value, scores, context and out.


@pytest.mark.cpu_only
@pytest.mark.slow
def test_stages_with_different_mixers_each_compute_their_own(eight_devices):
    """A branch that is mapped over the stages would be gone from the program, and both of its cases there."""
    assert eight_devices(branches_in_a_pipeline)
    assert_same(eight_devices(loss_and_gradients, UNLIKE | STAGES, 8), loss_and_gradients(UNLIKE, 1))


def test_stages_that_cannot_branch_say_so():
    def tuned(**settings):
        config = tiny_config(**UNLIKE | {"ici_pipeline_parallelism": 2} | settings)
        return str(tune(config, model_spec(config), "cpu", layout=layout(config, 8, 1)))

    assert "each other's mixers" in tuned(ici_tensor_parallelism=2)
    assert "each other's mixers" not in tuned() + tuned(ici_tensor_parallelism=2, base_num_decoder_layers=4)
    with pytest.raises(InputError, match="multiple of interleave_moe_layer_step"):
        tuned(**IN_TURN, base_num_decoder_layers=6)


def test_heads_of_their_own_size_are_those_of_a_model_with_that_size():
    settings = {"fold_query_scale": False, "base_num_decoder_layers": 1, "attention": "dot_product"}
    own = loss_and_gradients(settings | {"global_head_dim": 16, "global_num_kv_heads": 1}, 1)
    usual = loss_and_gradients(settings | {"head_dim": 16, "base_num_kv_heads": 1}, 1)
    np.testing.assert_allclose(own[1]["cross_entropy"], usual[1]["cross_entropy"], rtol=1e-6)
